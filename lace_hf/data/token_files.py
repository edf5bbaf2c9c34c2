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
from ..codec.fingerprint import coding_of
from .batches import ClipCoder
from .calls import TURN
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
    "turns": pa.list_(TURN),
    "fingerprint": pa.string(),
    "coding": pa.string(),
}
# The trainers and the processor give these a meaning too.
_RESERVED = {
    *_TOKEN_COLUMNS,
    *COLUMNS,
    "labels",
    "attention_mask",
    "audio_ids",
    "voice",
    "voice_ids",
    "speed",
    "messages",
}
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
        "turns": record["channels"] > 1,
        "coding": record["vocab_size"],
    }
    own = {name: kind for name, kind in _TOKEN_COLUMNS.items() if optional.get(name, True)}
    if record["channels"] > 1 and "audio_scales" in own:
        own["audio_scales"] = pa.list_(own["audio_scales"])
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
    existed = path.exists()
    kept = pq.read_table(path).to_pylist() if existed else []
    coded = _coded_in(path) if existed else {}
    rows, unreadable = coder.rows([clip for clip in clips if clip["id"] not in coded], progress)
    if existed and not rows and unreadable == unreadable_in(path):
        return False
    if not existed and path.exists():
        tqdm.write(f"Another process has coded {path} too, as locks do not reach its machine.", sys.stderr)

    by_id = {clip["id"]: clip for clip in clips}
    coding = coding_of(coder.options, coder.align, coder.chunk_seconds, coder.channels)
    for row in rows:
        clip = by_id[row["source_id"]]
        row |= {"recording": clip["recording"], "channels": clip["audio"].get("channels")}
        row |= {"fingerprint": record["fingerprint"], "coding": coding}
        for name, value in clip.get("other", {}).items():
            row[_column_name(name)] = _as_text(value) if record["columns"].get(name) == "string" else value
    order = {name: index for index, name in enumerate(by_id)}
    rows = sorted(kept + rows, key=lambda row: order[row.get("source_id", row["id"])])

    left_out = {name for name, _ in unreadable}
    readable = [clip for clip in clips if clip["id"] not in left_out]
    cells = [clip["audio"] for clip in readable]
    notes = {
        _UNREADABLE: json.dumps(unreadable),
        _LABELS: _labels(readable),
        _STAMPS: _stamps(cells),
        _CONTENTS: json.dumps(_contents(cells)),
    }
    table = pa.Table.from_pylist(rows, schema_of(record).with_metadata(notes))
    write_table(path, table, {file for cell in cells if (file := file_of(cell))})
    return True


def check_unchanged(path: Path, clips: Sequence[Row]) -> int:
    """Raise unless all the tokens in a file are of these very clips. Return how many of them it has."""
    notes = pq.read_schema(path).metadata
    texts = _coded_in(path)
    coded = [clip for clip in clips if clip["id"] in texts]
    change: str | None
    if gone := texts.keys() - {clip["id"] for clip in coded}:
        change = f"the corpus lacks {len(gone):,} of its clips, such as {min(gone)}"
    else:
        change = _changed_labels(notes, texts, clips) or _changed_audio(notes, coded)
    if change:
        raise FileExistsError(
            f"{path} holds tokens that differ in data: {change}. "
            "To code that file's clips again, delete it. For another corpus, choose another folder."
        )
    return len(coded)


def _changed_labels(notes: Mapping[bytes, bytes], texts: Mapping[str, str], clips: Sequence[Row]) -> str | None:
    coded = [clip for clip in clips if clip["id"] in texts]
    # 0.3 noted the labels of unreadable clips too. 0.2 noted none, and read no spans.
    if notes.get(_LABELS) in (_labels(coded), _labels(clips)):
        return None
    for clip in coded:
        if clip["text_normalized"] != texts[clip["id"]] and "turns" not in clip:
            return f"the text of {clip['id']} has changed"
    if _LABELS not in notes and all(Span.of(clip["audio"]) == Span() for clip in coded):
        return None
    return "a speaker, a span or a turn has changed"


def _changed_audio(notes: Mapping[bytes, bytes], clips: Sequence[Row]) -> str | None:
    cells = [clip["audio"] for clip in clips]
    try:
        if _STAMPS not in notes:
            is_same = notes[_STAMPS_IN_SECONDS] in (b"", _crc32(list(map(_stamp_in_seconds, cells))))
            return None if is_same else "it has audio that has changed since"
        # A copy has other times, so those only spare us from reading the audio.
        if notes[_STAMPS] == _stamps(cells):
            return None
        sums = zip(clips, json.loads(notes[_CONTENTS]), _contents(cells), strict=True)
    except FileNotFoundError as error:
        return f"it has {error.filename}, which is gone"
    return next((f"{clip['id']} is audio that has changed since" for clip, then, now in sums if then != now), None)


def unreadable_in(path: Path) -> list[tuple[str, str]]:
    """The id and the fault of each clip that a file omits."""
    return [(name, reason) for name, reason in json.loads(pq.read_schema(path).metadata[_UNREADABLE])]


def clip_ids_in(path: Path) -> set[str]:
    """Those of the clips that a file was made of, whether or not they could be read."""
    return {*_coded_in(path), *(name for name, _ in unreadable_in(path))}


def _coded_in(path: Path) -> dict[str, str]:
    """The id of each clip that a file has tokens of, and the text of its last row."""
    column = "source_id" if "source_id" in pq.read_schema(path).names else "id"
    return {row[column]: row["text"] for row in pq.read_table(path, columns=[column, "text"]).to_pylist()}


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


def _labels(clips: Sequence[Row]) -> bytes:
    return _crc32(
        [[*(clip[name] for name in COLUMNS[1:]), Span.of(clip["audio"]), *clip.get("turns", ())] for clip in clips]
    )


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


def _contents(cells: Sequence[Mapping[str, Any]]) -> list[int]:
    of_file = functools.cache(_file_crc32)  # A recording may have many spans.
    return [zlib.crc32(encoded_audio(cell) or b"") if holds_audio(cell) else of_file(cell["path"]) for cell in cells]


def _file_crc32(path: str) -> int:
    checksum = 0
    with Path(path).open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _crc32(value: Any) -> bytes:
    return b"%d" % zlib.crc32(json.dumps(value).encode())
