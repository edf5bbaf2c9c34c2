"""One parquet file of a token set: its columns, and notes on the clips and the audio that it was made from."""

import functools
import json
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from ..atomic import atomic_file
from ..audio.cells import encoded_audio, file_of, holds_audio
from ..audio.reader import Span
from .batches import ClipCoder
from .rows import COLUMNS, Row, without_folders

_TOKEN_COLUMNS = {
    "id": pa.string(),
    "speaker_id": pa.string(),
    "text": pa.string(),
    "audio_codes": pa.list_(pa.list_(pa.int32())),
    "durations": pa.list_(pa.list_(pa.uint8())),
    "num_segments": pa.int64(),
    "num_samples": pa.int64(),
    "input_ids": pa.list_(pa.int32()),
    "audio_scales": pa.list_(pa.float32()),
    "source_id": pa.string(),
    "recording": pa.string(),
    "channels": pa.list_(pa.int64()),
    "start": pa.float64(),
    "end": pa.float64(),
    "fingerprint": pa.string(),
}
# The trainers and the processor give these a meaning too.
_RESERVED = {*_TOKEN_COLUMNS, *COLUMNS, "labels", "attention_mask", "audio_ids", "voice", "voice_ids", "speed"}
_DTYPES = {bool: "bool", int: "int64", float: "float64"}

_UNREADABLE = b"lace_unreadable"
_LABELS = b"lace_labels_crc32"
_STAMPS = b"lace_stamps_crc32"
_CONTENTS = b"lace_contents_crc32"
_STAMPS_IN_SECONDS = b"lace_audio_crc32"
_BLOCK_BYTES = 2**20


def schema_of(record: Mapping[str, Any]) -> pa.Schema:
    """The columns of a set that has this record."""
    optional = {
        "input_ids": record["vocab_size"],
        "audio_scales": record["options"]["normalize"],
        "source_id": record["max_seconds"],
    }
    own = {name: kind for name, kind in _TOKEN_COLUMNS.items() if optional.get(name, True)}
    return pa.schema(own | {_column_name(name): pa.type_for_alias(dtype) for name, dtype in record["columns"].items()})


def widen(dtypes: dict[str, str], other: Mapping[str, Any]) -> None:
    """Make the `dtypes` of a source's own columns hold one more row. What is neither a number nor a flag is text."""
    for name, value in other.items():
        before = dtypes.get(name)
        if value is None or before == "string":
            continue
        dtype = "string" if isinstance(value, int) and abs(value) >= 2**63 else _DTYPES.get(type(value), "string")
        if before not in (None, dtype):
            dtype = "float64" if {before, dtype} == {"int64", "float64"} else "string"
        dtypes[name] = dtype


def write_file(path: Path, clips: Sequence[Row], coder: ClipCoder, record: Mapping[str, Any], progress: tqdm) -> bool:
    """Write the rows of some clips whole or not at all. Of a file that exists, only those that it lacks are coded.

    Return whether anything changed.
    """
    kept = pq.read_table(path).to_pylist() if path.exists() else []
    lacking = {name for name, _ in unreadable_in(path)} if path.exists() else None
    rows, unreadable = coder.rows([clip for clip in clips if lacking is None or clip["id"] in lacking], progress)
    if lacking is not None and unreadable == unreadable_in(path):
        return False
    if lacking is None and path.exists():
        tqdm.write(f"Another process has coded {path} too, as locks do not reach its machine.", sys.stderr)

    by_id = {clip["id"]: clip for clip in clips}
    for row in rows:
        clip = by_id[row["source_id"]]
        row |= {"recording": clip["recording"], "channels": clip["audio"].get("channels")}
        row["fingerprint"] = record["fingerprint"]
        for name, value in clip.get("other", {}).items():
            row[_column_name(name)] = _as_text(value) if record["columns"].get(name) == "string" else value
    order = {name: index for index, name in enumerate(by_id)}
    rows = sorted(kept + rows, key=lambda row: order[row.get("source_id", row["id"])])

    cells = _readable_cells(clips, unreadable)
    notes = {
        _UNREADABLE: json.dumps(unreadable),
        _LABELS: _labels(clips),
        _STAMPS: _stamps(cells),
        _CONTENTS: _contents(cells),
    }
    table = pa.Table.from_pylist(rows, schema_of(record).with_metadata(notes))
    write_table(path, table, {file for cell in cells if (file := file_of(cell))})
    return True


def check_unchanged(path: Path, clips: Sequence[Row]) -> None:
    """Raise unless a file was made of these very clips."""
    notes = pq.read_schema(path).metadata
    if _LABELS in notes:
        has_same_labels = notes[_LABELS] == _labels(clips)
    else:  # 0.2 noted none, and read no spans.
        texts = {clip["id"]: clip["text_normalized"] for clip in clips if Span.of(clip["audio"]) == Span()}
        rows = pq.read_table(path, columns=["id", "text"]).to_pylist()
        has_same_labels = all(texts.get(row["id"]) == row["text"] for row in rows)
    if not has_same_labels:
        raise FileExistsError(f"{path.parents[1]} holds tokens that differ in data. Choose another folder.")

    cells = _readable_cells(clips, unreadable_in(path))
    try:
        if _STAMPS in notes:
            # A copy has other times, so those only spare us from reading the audio.
            has_same_audio = notes[_STAMPS] == _stamps(cells) or notes[_CONTENTS] == _contents(cells)
        else:
            has_same_audio = notes[_STAMPS_IN_SECONDS] in (b"", _crc32(list(map(_stamp_in_seconds, cells))))
    except FileNotFoundError as error:
        raise FileExistsError(f"{path.parents[1]} holds tokens of {error.filename}, which is gone.") from error
    if not has_same_audio:
        raise FileExistsError(f"{path.parents[1]} holds tokens of audio that has changed since. Choose another folder.")


def unreadable_in(path: Path) -> list[tuple[str, str]]:
    """The id and the fault of each clip that a file omits."""
    return [(name, reason) for name, reason in json.loads(pq.read_schema(path).metadata[_UNREADABLE])]


def clip_ids_in(path: Path) -> set[str]:
    """Those of the clips that a file was made of, whether or not they could be read."""
    column = "source_id" if "source_id" in pq.read_schema(path).names else "id"
    return {*pq.read_table(path, columns=[column])[column].to_pylist(), *(name for name, _ in unreadable_in(path))}


def write_table(path: Path, table: pa.Table, sources: Iterable[Path] = ()) -> None:
    with atomic_file(path, True, sources) as partial, pq.ParquetWriter(partial, table.schema) as writer:
        # `datasets` cannot read a group of no rows.
        if len(table):
            writer.write_table(table)


def _column_name(name: str) -> str:
    return f"corpus_{name}" if name in _RESERVED else name


def _as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return without_folders(value)
    if isinstance(value, list | dict):
        strings_cleaned = json.loads(json.dumps(value, default=str), object_hook=_without_folders)
        return json.dumps(strings_cleaned, ensure_ascii=False)
    return None if value is None else str(value)


def _without_folders(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: without_folders(value) if isinstance(value, str) else value for name, value in fields.items()}


def _readable_cells(clips: Sequence[Row], unreadable: list[tuple[str, str]]) -> list[Mapping[str, Any]]:
    left_out = {name for name, _ in unreadable}
    return [clip["audio"] for clip in clips if clip["id"] not in left_out]


def _labels(clips: Sequence[Row]) -> bytes:
    return _crc32([[*(clip[name] for name in COLUMNS[1:]), Span.of(clip["audio"])] for clip in clips])


def _stamps(cells: Sequence[Mapping[str, Any]]) -> bytes:
    """The size and time of each cell's file. Audio that is in no file has to be read."""
    stamps = []
    for cell in cells:
        if file := file_of(cell):
            status = file.stat()
            stamps.append([file.name, status.st_size, status.st_mtime_ns])
        else:
            stamps.append([zlib.crc32(encoded_audio(cell) or b"")])
    return _crc32(stamps)


def _stamp_in_seconds(cell: Mapping[str, Any]) -> list[int]:
    """What releases before 0.4 noted."""
    if (file := file_of(cell)) is None:
        return [zlib.crc32(encoded_audio(cell) or b"")]
    return [file.stat().st_size] if holds_audio(cell) else [file.stat().st_size, int(file.stat().st_mtime)]


def _contents(cells: Sequence[Mapping[str, Any]]) -> bytes:
    of_file = functools.cache(_file_crc32)  # A recording may have many spans.
    return _crc32(
        [zlib.crc32(encoded_audio(cell) or b"") if holds_audio(cell) else of_file(cell["path"]) for cell in cells]
    )


def _file_crc32(path: str) -> int:
    checksum = 0
    with Path(path).open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _crc32(value: Any) -> bytes:
    return b"%d" % zlib.crc32(json.dumps(value).encode())
