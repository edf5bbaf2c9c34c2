"""The files of a token set: the record of how it was made, and its parquet files with notes on their audio."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from ..atomic import PARTIAL_PREFIX, atomic_file, keep_private
from ..audio.reader import Span
from ..codec.defaults import token_set_options
from ..codec.flat_ids import IDS_VERSION, FlatIds
from ..codec.modeling_lace_codec import LaceCodecModel
from ..migrations import earlier_meanings, is_recorded_as, token_set_fault, upgrade_token_record
from ..quantization.options import Options, Overrides
from ..quantization.resolution import from_record
from .batches import ClipCoder
from .cells import StoredAudio, file_of
from .rows import COLUMNS, Row

# A set is of version 2 if it has what 0.2 would misread: `audio_scales`, flat ids that name their layer, pieces of
# recordings, or the files of a stream.
VERSIONS = (1, 2)
RECORD = "lace_tokens.json"


def read_record(folder: Path) -> dict[str, Any]:
    """How a token set was made, with the keys of today's records."""
    if not (folder / RECORD).is_file():
        raise FileNotFoundError(f"{folder} is not a token set: it has no {RECORD}. Make one with `lace tokenize`.")
    record: dict[str, Any] = json.loads((folder / RECORD).read_bytes())
    if record.get("version") not in VERSIONS:
        raise ValueError(f"{folder} has format version {record.get('version')}, which needs a newer lace-hf.")
    options = _as_json(from_record(record["options"]))
    return upgrade_token_record(record | {"options": options})


def _as_json(options: Options) -> dict[str, Any]:
    return dict(json.loads(json.dumps(asdict(options))))


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Replace a set's record, whole or not at all."""
    with atomic_file(folder / RECORD, overwrite=True) as partial:
        partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def recorded_codec(folder: Path) -> str | None:
    """The name of the codec that a token set was begun with, empty for a local one. None if there is no set."""
    return read_record(folder)["codec"] if (folder / RECORD).is_file() else None


def file_at(folder: Path, record: dict[str, Any], index: int) -> Path:
    """With these names, `datasets.load_dataset(folder)` finds the files. Nobody knows how many a stream will fill."""
    total = "" if record["streamed"] else f"-of-{record['files']:05}"
    return folder / "data" / f"train-{index:05}{total}.parquet"


def files_of(folder: Path, record: dict[str, Any]) -> list[Path]:
    """The paths that a finished set has."""
    if record["files"] is None:
        raise ValueError(f"{folder} lacks the end of its stream. Run the same `lace tokenize` again.")
    return [file_at(folder, record, index) for index in range(record["files"])]


def count_missing_files(folder: Path) -> int:
    """How many of a set's files are yet to be written."""
    return sum(not path.exists() for path in files_of(folder, read_record(folder)))


def finished_record(folder: Path) -> dict[str, Any]:
    """`read_record`, unless the set lacks some of its files."""
    record = read_record(folder)
    if missing := count_missing_files(folder):
        raise ValueError(
            f"{folder} lacks {missing} of its {record['files']} files. Run the same `lace tokenize` again."
        )
    return record


def options_for(folder: Path, codec: LaceCodecModel, overrides: Overrides, flat: bool) -> Options:
    """Those of a new set. One that exists goes on as it began, if its release meant that by the same call."""
    for_new_tts = not (flat or codec.belongs_to_tts)
    options = token_set_options(codec.config, overrides, for_new_tts)
    if not (folder / RECORD).exists():
        return options
    recorded = read_record(folder)["options"]
    for meaning, has_tts_defaults in earlier_meanings(overrides):
        with suppress(ValueError):
            meant = token_set_options(codec.config, meaning, for_new_tts and has_tts_defaults)
            if is_recorded_as(recorded, _as_json(meant)):
                return from_record(recorded)
    return options


def claim(
    folder: Path, record: dict[str, Any], codec: LaceCodecModel, sources: Iterable[str | os.PathLike[str]]
) -> None:
    """Begin a set, which is no more open to others than its `sources`. Raise if the folder holds anything else."""
    if (folder / RECORD).exists() and _came_to_nothing(folder):
        for path in files_of(folder, read_record(folder)):
            path.unlink()
        write_record(folder, record)
    elif (folder / RECORD).exists():
        before = read_record(folder)
        if fault := token_set_fault(before):
            raise FileExistsError(
                f"{folder} {fault}, so it cannot go on. "
                "To redo it, remove it or choose another folder, and run the same command again."
            )
        if before["fingerprint"] in codec.fingerprints():
            record = record | {"fingerprint": before["fingerprint"]}
        free = ("version", "ids_version", "files") if record["streamed"] else ("version", "ids_version")
        changed = [key for key in record if key not in free and before.get(key) != record[key]]
        if changed == ["batched"]:
            how = "in batches" if before["batched"] else "clip by clip"
            raise FileExistsError(f"{folder} was coded {how}. Drop --batch-size, or choose another folder.")
        if "options" in changed and not set(changed) - {"options", "vbr_version", "vocab_size"}:
            old = (f"{name}={value}" for name, value in before["options"].items() if record["options"][name] != value)
            raise FileExistsError(
                f"{folder} holds tokens that differ in options: {', '.join(old)}. Give those, or choose another folder."
            )
        if "clips_per_file" in changed and not set(changed) - {"clips_per_file", "files", "file_starts"}:
            raise FileExistsError(f"To go on with {folder}, give --clips-per-file {before['clips_per_file']}.")
        if changed:
            changed = ["flat ids" if key == "vocab_size" else key for key in changed if key != "file_starts"]
            raise FileExistsError(f"{folder} holds tokens that differ in {', '.join(changed)}. Choose another folder.")
    elif folder.exists() and any(not path.name.startswith(PARTIAL_PREFIX) for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty and holds no tokens. Choose another folder.")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        keep_private(folder, sources)
        write_record(folder, record)
    (folder / "data").mkdir(exist_ok=True)
    for left_by_a_kill in (folder / "data").glob(f"{PARTIAL_PREFIX}*"):
        shutil.rmtree(left_by_a_kill)


def _came_to_nothing(folder: Path) -> bool:
    """Whether a run has ended here without a single row, so that another loses nothing by replacing it."""
    paths = files_of(folder, record) if (record := read_record(folder))["files"] else []
    return bool(paths) and all(path.exists() and not pq.read_metadata(path).num_rows for path in paths)


_UNREADABLE = b"lace_unreadable"
_AUDIO = b"lace_audio_crc32"
_LABELS = b"lace_labels_crc32"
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


def write_file(path: Path, clips: list[Row], coder: ClipCoder, progress: tqdm) -> None:
    """Code some clips, and write their rows whole or not at all."""
    rows, unreadable = coder.rows(clips, progress)
    extras = {"input_ids": pa.list_(pa.int32())} if coder.flat else {}
    extras |= {"audio_scales": pa.list_(pa.float32())} if coder.options.normalize else {}
    extras |= {"source_id": pa.string(), "start": pa.float64(), "end": pa.float64()} if coder.max_seconds else {}
    notes = {
        _UNREADABLE: json.dumps(unreadable),
        _AUDIO: _audio_checksum(clips, unreadable),
        _LABELS: _label_checksum(clips),
    }
    table = pa.Table.from_pylist(rows, pa.schema([*_SCHEMA, *extras.items()], notes))
    _write_table(path, table, {file for clip in clips if (file := file_of(clip["audio"]))})


def is_done(path: Path, clips: Iterable[Row]) -> bool:
    """Whether a file has the tokens of all these clips. It is an error if it has those of others."""
    if not path.exists():
        return False
    notes = pq.read_schema(path).metadata
    unreadable = unreadable_in(path)
    clips = list(clips)
    # 0.2 noted nothing of the labels, nor of the audio in parquet files.
    if notes[_AUDIO] not in (b"", _audio_checksum(clips, unreadable)):
        raise FileExistsError(f"{path.parents[1]} holds tokens of audio that has changed since. Choose another folder.")
    if notes.get(_LABELS) not in (None, _label_checksum(clips)):
        raise FileExistsError(f"{path.parents[1]} holds tokens that differ in data. Choose another folder.")
    return not unreadable


def unreadable_in(path: Path) -> list[tuple[str, str]]:
    """The id and the fault of each clip that a file omits."""
    return [(name, reason) for name, reason in json.loads(pq.read_schema(path).metadata[_UNREADABLE])]


def upgrade_ids(folder: str | os.PathLike[str]) -> bool:
    """Rewrite the flat ids of a set that 0.2 made, from its codes. Return whether the folder holds such a set."""
    folder = Path(folder)
    if not (folder / RECORD).is_file() or (record := read_record(folder))["ids_version"] != 1:
        return False
    layers = record["options"]["num_quantizers"]
    longest = record["options"]["max_duration"]
    layout = FlatIds(record["vocab_size"] // longest, layers, longest)
    for path in tqdm(list(filter(Path.exists, files_of(folder, record))), "Rewriting ids", unit="file", delay=2):
        table = pq.read_table(path)
        rows = zip(table["audio_codes"].to_pylist(), table["durations"].to_pylist(), strict=True)
        ids = [layout.flatten(np.array(codes), np.array(durations)) for codes, durations in rows]
        column = table.schema.get_field_index("input_ids")
        table = table.set_column(column, table.field(column), pa.array(ids, table.field(column).type))
        _write_table(path, table)
    # The record changes last, so that an interrupted upgrade is done again.
    write_record(folder, record | {"version": VERSIONS[-1], "vocab_size": len(layout), "ids_version": IDS_VERSION})
    return True


def _label_checksum(clips: list[Row]) -> bytes:
    return _crc32([[*(clip[name] for name in COLUMNS[1:]), Span.of(clip["audio"])] for clip in clips])


def _audio_checksum(clips: list[Row], unreadable: list[tuple[str, str]]) -> bytes:
    """Changes with the audio of any clip that could be read."""
    left_out = {name for name, _ in unreadable}
    return _crc32([_stamp(clip["audio"]) for clip in clips if clip["id"] not in left_out])


def _stamp(cell: Mapping[str, Any]) -> list[int]:
    if (file := file_of(cell)) is None:
        return [zlib.crc32(cell["bytes"])]
    # A shard that is downloaded again has another time.
    return [file.stat().st_size] + [int(file.stat().st_mtime)] * (not isinstance(cell, StoredAudio))


def _crc32(value: Any) -> bytes:
    return b"%d" % zlib.crc32(json.dumps(value).encode())


def _write_table(path: Path, table: pa.Table, sources: Iterable[Path] = ()) -> None:
    with atomic_file(path, True, sources) as partial, pq.ParquetWriter(partial, table.schema) as writer:
        # `datasets` cannot read a group of no rows.
        if len(table):
            writer.write_table(table)
