"""Speech as a parquet data set of tokens, with a record of how they were made. docs/tts.md gives the layout."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import torch
from tqdm.auto import tqdm

from .atomic import PARTIAL_PREFIX, atomic_file
from .codec.modeling_lace_codec import LaceCodecModel
from .codec.tokens import union_align
from .data.audio import read_mono
from .data.speech import hub_id_of, load_speech
from .extras import needs_extra
from .quantization.options import Overrides

with needs_extra("train"):
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq
    from accelerate import PartialState

VERSION = 1
_RECORD = "lace_tokens.json"
_UNREADABLE = b"lace_unreadable"
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "speaker_id": pa.string(),
        "text": pa.string(),
        "audio_codes": pa.list_(pa.list_(pa.int32())),
        "durations": pa.list_(pa.list_(pa.uint8())),
        "num_segments": pa.int64(),
        "num_samples": pa.int64(),
    }
)


class Report(NamedTuple):
    """How many clips a token set has, how many of those lack text, and why each clip that it leaves out is, by id."""

    clips: int
    without_text: int
    unreadable: list[tuple[str, str]]


def processes() -> PartialState:
    """The processes that `accelerate launch` started, or this one alone. Some may wait hours for the slowest."""
    return PartialState(timeout=timedelta(hours=24))


def write_tokens(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    codec: LaceCodecModel,
    split: str | None = None,
    align: bool = True,
    clips_per_file: int = 500,
    **options: Unpack[Overrides],
) -> Report:
    """Tokenize speech into `folder`. Run again after an interruption, it keeps the files that are done.

    A clip that cannot be read is left out and reported, so that it does not cost the hours before it. Under
    `accelerate launch`, every process must call this with the same folder, and they take the files in turn.

    Args:
        source, split: As for `load_speech`. Channels are mixed down.
        folder: A new folder, or that of the same job.
        codec: The model.
        align: Whether to union-align the tokens, as TTS needs.
        clips_per_file: A file is the unit of work and of memory.
        options: As for `LaceCodecModel.encode`.
    """
    if clips_per_file < 1:
        raise ValueError(f"clips_per_file must be at least 1, not {clips_per_file}.")
    chosen, state = codec.config.options(**options), processes()
    with state.main_process_first():
        speech = load_speech(source, split)
    record = {
        "version": VERSION,
        "codec": codec.origin,
        "fingerprint": codec.fingerprint(),
        "options": asdict(chosen),
        "aligned": align,
        "data": {"hub_id": hub_id_of(source), "split": split, "clips": len(speech), "crc32": _checksum(speech)},
        "clips_per_file": clips_per_file,
        "files": -(-len(speech) // clips_per_file),
    }
    if state.is_main_process:
        _claim(Path(folder), json.loads(json.dumps(record)))
    state.wait_for_everyone()
    if not (Path(folder) / _RECORD).exists():
        raise FileNotFoundError(f"{folder} must be on a file system that all the machines share.")
    paths = list(_files(Path(folder), record))
    missing = [index for index, path in enumerate(paths) if not path.exists()]
    # All must have seen the same files before any of them adds one.
    state.wait_for_everyone()
    own = missing[state.process_index :: state.num_processes]
    spans = [range(len(speech))[index * clips_per_file :][:clips_per_file] for index in own]
    label = "Tokenizing" if state.num_processes == 1 else f"Tokenizing, process 1 of {state.num_processes}"
    with tqdm(desc=label, total=sum(map(len, spans)), unit="clip", delay=2, disable=not state.is_main_process) as bar:

        def clips(span: range) -> Iterator[dict[str, Any]]:
            for row in span:
                yield speech[row]
                bar.update()

        for index, span in zip(own, spans, strict=True):
            _write_file(paths[index], clips(span), codec, align, options)
    state.wait_for_everyone()
    return _report(paths, source)


def read_tokens(folder: str | os.PathLike[str]) -> tuple[datasets.Dataset, dict[str, Any]]:
    """The rows and the record of a finished token set."""
    record = _read_record(Path(folder))
    paths = list(_files(Path(folder).resolve(), record))
    if missing := sum(not path.exists() for path in paths):
        raise ValueError(f"{folder} lacks {missing} of its {len(paths)} files. Run the same `lace tokenize` again.")
    return datasets.load_dataset("parquet", data_dir=str(paths[0].parent), split="train"), record


def _checksum(speech: datasets.Dataset) -> int:
    """Changes with any clip's id, speaker or text, and with the size or time of an audio file."""
    checksum = 0
    has_files = speech[0]["audio"]["bytes"] is None
    for batch in (speech if has_files else speech.remove_columns("audio")).iter(1000):
        stats = [Path(cell["path"]).stat() for cell in batch.pop("audio", [])]
        facts = [batch, [(stat.st_size, int(stat.st_mtime)) for stat in stats]]
        checksum = zlib.crc32(json.dumps(facts, sort_keys=True).encode(), checksum)
    return checksum


def _report(paths: list[Path], source: str | os.PathLike[str]) -> Report:
    lengths = [len(text) for path in paths for text in pq.read_table(path, columns=["text"])["text"].to_pylist()]
    if not lengths:
        raise ValueError(f"None of the clips of {source} could be read.")
    unreadable = [(name, why) for path in paths for name, why in json.loads(pq.read_schema(path).metadata[_UNREADABLE])]
    return Report(len(lengths), lengths.count(0), unreadable)


def _files(folder: Path, record: dict[str, Any]) -> Iterator[Path]:
    # With these names, `datasets.load_dataset(folder)` finds the files by itself.
    return (folder / "data" / f"train-{index:05}-of-{record['files']:05}.parquet" for index in range(record["files"]))


def _read_record(folder: Path) -> dict[str, Any]:
    if not (folder / _RECORD).is_file():
        raise FileNotFoundError(f"{folder} is not a token set: it has no {_RECORD}. Make one with `lace tokenize`.")
    record: dict[str, Any] = json.loads((folder / _RECORD).read_bytes())
    if record.get("version") != VERSION:
        raise ValueError(f"{folder} has format version {record.get('version')}, which needs a newer lace-hf.")
    return record


def _claim(folder: Path, record: dict[str, Any]) -> None:
    if (folder / _RECORD).exists():
        before = _read_record(folder)
        if changed := [key for key in record if before.get(key) != record[key]]:
            raise FileExistsError(f"{folder} holds tokens that differ in {', '.join(changed)}. Choose another folder.")
    elif folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty and holds no tokens. Choose another folder.")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_file(folder / _RECORD) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    (folder / "data").mkdir(exist_ok=True)
    for left_by_a_kill in (folder / "data").glob(f"{PARTIAL_PREFIX}*"):
        shutil.rmtree(left_by_a_kill)


def _write_file(
    path: Path, clips: Iterable[dict[str, Any]], codec: LaceCodecModel, align: bool, options: Overrides
) -> None:
    rows, unreadable = [], []
    for clip in clips:
        try:
            rows.append(_token_row(clip, codec, align, options))
        except (ValueError, OSError) as error:
            # A token set gets published, so it keeps the file's name but not its place on this machine.
            where = str(Path(clip["audio"]["path"] or "").parent) + os.sep
            unreadable.append((clip["id"], str(error).replace(where, "")))
    schema = _SCHEMA.with_metadata({_UNREADABLE: json.dumps(unreadable)})
    with atomic_file(path) as partial:
        pq.write_table(pa.Table.from_pylist(rows, schema), partial)


def _token_row(clip: dict[str, Any], codec: LaceCodecModel, align: bool, options: Overrides) -> dict[str, Any]:
    audio = torch.from_numpy(read_mono(clip["audio"], codec.config.sampling_rate))
    tokens = codec.encode(audio[None, None], **options)
    tokens = union_align(tokens) if align else tokens
    return {
        "id": clip["id"],
        "speaker_id": clip["speaker_id"],
        "text": clip["text_normalized"],
        "audio_codes": list(tokens.audio_codes[0].int().cpu().numpy()),
        "durations": list(tokens.durations[0].byte().cpu().numpy()),
        "num_segments": tokens.durations.shape[-1],
        "num_samples": len(audio),
    }
