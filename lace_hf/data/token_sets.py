"""Speech as a parquet data set of tokens. See docs/reference/data.md."""

import functools
import glob
import itertools
import json
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow.compute as pc
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from ..audio.reader import Span
from ..codec.fingerprint import VBR_VERSION
from ..codec.flat_ids import IDS_VERSION, FlatIds
from ..codec.loading import load_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..devices import processes
from ..migrations import EARLIER_COLUMNS, may_have_earlier_columns
from .batches import ClipCoder, default_batch_size
from .rows import Columns, Row
from .speech import Source, Speech, hub_id_of, load_speech
from .token_files import (
    RECORD,
    VERSIONS,
    claim,
    file_at,
    files_of,
    finished_record,
    is_done,
    options_for,
    read_record,
    unreadable_in,
    upgrade_ids,
    write_file,
    write_record,
)

# A file is the unit of work and of memory, so it takes no more than this of a stream, or of recordings to cut.
_BYTES_PER_FILE = 2**26
_BYTES_PER_SECOND = 32_000


class Report(NamedTuple):
    """How many clips a token set has, how many of those lack text, and the id and fault of each that it omits."""

    clips: int
    without_text: int
    unreadable: list[tuple[str, str]]


def tokenize_corpus(
    speech: Source,
    folder: str | os.PathLike[str],
    codec: LaceCodecModel | str | os.PathLike[str],
    split: str | None = None,
    *,
    columns: Columns | None = None,
    streaming: bool = False,
    align: bool | None = None,
    flat: bool = False,
    max_seconds: float | None = None,
    clips_per_file: int = 500,
    batch_size: int | None = None,
    **options: Any,
) -> Report:
    """Tokenize speech into `folder`. Run again after an interruption, it keeps the files that are done.

    A clip that cannot be read is left out and reported, so that it does not cost the hours before it, and the next run
    tries it again. Under `accelerate launch`, every process must call this with the same folder.

    Args:
        speech, split, columns, streaming: As for `load_speech`, whose result is a source too. Channels are mixed down.
        folder: A new folder, or that of the same job.
        codec: The model, or a name for `load_codec`.
        align: Whether to union-align the tokens, as TTS needs. By default they are, unless `flat`.
        flat: Whether to store `flatten_tokens` of each clip too, as `input_ids`.
        max_seconds: A longer clip that has no text is cut at its pauses, into rows of at most this length.
        clips_per_file: A file is the unit of work and of memory.
        batch_size: Up to this many clips of like length are coded together, and 1 is exact. By default a GPU takes
            batches by their seconds of audio, a CPU takes one clip at a time, and a resumed set goes on as it began.
        options: As for `LaceCodecModel.encode`. The defaults are those of `lace tokenize`, which suit a new TTS model.
            With `flat`, or for the `codec` of a TTS model, they are the codec's own.
    """
    for name, number in [("clips_per_file", clips_per_file), ("batch_size", batch_size), ("max_seconds", max_seconds)]:
        if number is not None and not 1 <= number < math.inf:
            raise ValueError(f"{name} must be at least 1, not {number}.")
    folder = Path(folder)
    state = processes()
    align = not flat if align is None else align
    codec = codec if isinstance(codec, LaceCodecModel) else load_codec(codec)
    chosen = options_for(folder, codec, options, flat)
    before = read_record(folder) if (folder / RECORD).exists() else {}
    if batch_size is None:
        batch_size = (None if before["batched"] else 1) if before else default_batch_size(codec)
    with state.main_process_first():
        if flat:
            upgrade_ids(folder)
        clips = _as_begun(functools.partial(load_speech, speech, split, streaming=streaming), columns, before)
    is_stream = isinstance(clips, datasets.IterableDataset)
    layout = FlatIds(codec.config.codebook_size, chosen.num_quantizers, chosen.max_duration)
    record = {
        "version": VERSIONS[bool(chosen.normalize or flat or max_seconds or is_stream)],
        "codec": codec.origin,
        "fingerprint": codec.fingerprint(),
        "options": asdict(chosen),
        "vbr_version": VBR_VERSION if chosen.vbr else None,
        "aligned": align,
        "vocab_size": len(layout) if flat else None,
        "ids_version": IDS_VERSION if flat else None,
        # Not the size, so that a run that ran out of memory can go on with smaller batches.
        "batched": batch_size != 1,
        "streamed": is_stream,
        "max_seconds": max_seconds,
        "data": {"hub_id": hub_id_of(speech), "split": split} | _describe(clips),
        "clips_per_file": clips_per_file,
    } | _plan_files(clips, clips_per_file, max_seconds, before)
    if state.is_main_process:
        claim(folder, json.loads(json.dumps(record)), codec, [speech] if isinstance(speech, str | os.PathLike) else [])
    state.wait_for_everyone()
    if not (folder / RECORD).exists():
        raise FileNotFoundError(f"{folder} must be on a file system that all the machines share.")
    coder = ClipCoder(codec, chosen, align, batch_size, flat, max_seconds)
    label = "Tokenizing" if state.num_processes == 1 else f"Tokenizing, process 1 of {state.num_processes}"
    with tqdm(desc=label, unit="clip", delay=2, disable=not state.is_main_process) as progress:
        (_write_stream if is_stream else _write_missing_files)(clips, folder, record, coder, progress)
    state.wait_for_everyone()
    return _report(files_of(folder, read_record(folder)))


def read_tokens(folder: str | os.PathLike[str]) -> tuple[datasets.Dataset, dict[str, Any]]:
    """The rows and the record of a finished token set."""
    record = finished_record(Path(folder))
    paths = files_of(Path(folder).resolve(), record)
    return datasets.load_dataset(
        "parquet", data_files=[glob.escape(str(path)) for path in paths], split="train"
    ), record


def _as_begun(load: Callable[[Columns | None], Speech], columns: Columns | None, before: dict[str, Any]) -> Speech:
    """A set of 0.1 or 0.2 goes on with the clips that it began with, where the corpus is now read otherwise."""
    if before and may_have_earlier_columns(before) and not columns:
        for reading in ({}, *EARLIER_COLUMNS):
            with suppress(ValueError, OSError):
                if _describe(clips := load(reading)).items() <= before["data"].items():
                    if reading:
                        print("This set goes on without some texts or speakers, as it began.", file=sys.stderr)
                    return clips
    return load(columns)


def _describe(clips: Speech) -> dict[str, int | None]:
    """The checksum changes with any clip's id, speaker, text or span. A stream has only those of its files."""
    if isinstance(clips, datasets.IterableDataset):
        return {"clips": None, "crc32": None}
    checksum = 0
    spans = [name for name in Span._fields if name in clips.features["audio"]]
    for table in clips.with_format("arrow").iter(1000):
        batch = table.drop_columns("audio").to_pydict() | {
            n: pc.struct_field(table["audio"], n).to_pylist() for n in spans
        }
        checksum = zlib.crc32(json.dumps(batch, sort_keys=True).encode(), checksum)
    return {"clips": len(clips), "crc32": checksum}


def _plan_files(
    clips: Speech, clips_per_file: int, max_seconds: float | None, before: dict[str, Any]
) -> dict[str, Any]:
    if isinstance(clips, datasets.IterableDataset):
        return {"files": None}
    if not max_seconds:
        return {"files": -(-len(clips) // clips_per_file)}
    # The plan is kept, as it would change with the size of a damaged recording that is repaired.
    sizes = map(len, _in_files(clips, clips_per_file, _bytes_to_cut))
    starts = before.get("file_starts") or list(itertools.accumulate(sizes, initial=0))[:-1]
    return {"files": len(starts), "file_starts": starts}


def _in_files(clips: Iterable[Row], clips_per_file: int, size_of: Callable[[Row], float]) -> Iterator[list[Row]]:
    held: list[Row] = []
    size = 0.0
    for clip in clips:
        held.append(clip)
        if (size := size + size_of(clip)) >= _BYTES_PER_FILE or len(held) == clips_per_file:
            yield held
            held = []
            size = 0.0
    if held:
        yield held


def _bytes_to_cut(clip: Row) -> float:
    cell = clip["audio"]
    span = Span.of(clip["audio"])
    with suppress(OSError, ValueError):
        if span.end and not clip["text_normalized"]:
            return (span.end - (span.start or 0)) * _BYTES_PER_SECOND
        if not clip["text_normalized"]:
            return Path(cell["path"]).stat().st_size if (content := cell["bytes"]) is None else len(content)
    return 0


def _write_missing_files(
    clips: datasets.Dataset, folder: Path, record: dict[str, Any], coder: ClipCoder, progress: tqdm
) -> None:
    state = processes()
    starts = record.get("file_starts") or range(0, len(clips), record["clips_per_file"])
    files = zip(
        files_of(folder, record), itertools.starmap(range, itertools.pairwise([*starts, len(clips)])), strict=True
    )
    missing = [(path, rows) for path, rows in files if not (path.exists() and is_done(path, clips.select(rows)))]
    # All must have seen the same files before any of them adds one.
    state.wait_for_everyone()
    own = dict(missing[state.process_index :: state.num_processes])
    progress.total = None if coder.max_seconds else sum(map(len, own.values()))
    for path, rows in own.items():
        write_file(path, list(clips.select(rows)), coder, progress)


def _write_stream(
    clips: datasets.IterableDataset, folder: Path, record: dict[str, Any], coder: ClipCoder, progress: tqdm
) -> None:
    def size_of(clip: Row) -> float:
        return len(clip["audio"]["bytes"] or b"") or (_bytes_to_cut(clip) if coder.max_seconds else 0)

    state = processes()
    count = 0
    for count, group in enumerate(_in_files(clips, record["clips_per_file"], size_of), 1):
        path = file_at(folder, record, count - 1)
        if (count - 1) % state.num_processes == state.process_index and not is_done(path, group):
            write_file(path, group, coder, progress)
    state.wait_for_everyone()
    if file_at(folder, record, count).exists():
        raise FileExistsError(f"{folder} holds tokens of a longer stream. Choose another folder.")
    if state.is_main_process:
        write_record(folder, record | {"files": count})


def _report(paths: list[Path]) -> Report:
    lengths = [len(text) for path in paths for text in pq.read_table(path, columns=["text"])["text"].to_pylist()]
    unreadable = [each for path in paths for each in unreadable_in(path)]
    if not lengths:
        raise ValueError(" ".join(["None of the clips could be read.", *(reason for _, reason in unreadable[:1])]))
    return Report(len(lengths), lengths.count(0), unreadable)
