"""Audio cells, which are what the rows of a corpus have in place of samples.

A cell is a mapping. It has encoded `bytes`, an `array` with its `sampling_rate`, or the `place` where a shard holds one
of those. With none of them, its `path` names a file. It may have the fields of a `Span` too.
"""

import functools
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

HOLDERS = ("bytes", "array", "place")
"""A cell that fills one of these fields holds its audio."""


def as_cell(value: Any, sampling_rate: int | None = None) -> dict[str, Any]:
    """A path, encoded audio, samples or a mapping that has one of those, as a cell."""
    if value is None or isinstance(value, bytes):
        return {"bytes": value or b"", "path": None}
    if isinstance(value, str | os.PathLike):
        return {"bytes": None, "path": os.fspath(value)}
    cell = {"bytes": None, "path": None, **(value if isinstance(value, Mapping) else {"array": value})}
    if sampling_rate and not cell.get("sampling_rate") and cell.get("bytes") is None:
        cell["sampling_rate"] = sampling_rate
    return cell


def holds_audio(cell: Mapping[str, Any]) -> bool:
    """Whether a cell has its audio, and does not only name a file."""
    return cell.get("path") is None or any(cell.get(name) is not None for name in HOLDERS)


def file_of(cell: Mapping[str, Any]) -> Path | None:
    """The file on this machine that a cell's audio is in, if any."""
    if isinstance(place := cell.get("place"), Mapping):
        return Path(place["file"])
    return None if holds_audio(cell) else Path(cell["path"])


def encoded_audio(cell: Mapping[str, Any]) -> bytes | None:
    """The audio that a cell holds, as the bytes of a file. None if it only names one."""
    if (place := cell.get("place")) is not None:
        stored = place() if callable(place) else _read_place(place)
        return encoded_audio(as_cell(stored, cell.get("sampling_rate"))) or b""
    if cell.get("array") is not None:
        return _encode(np.asarray(cell["array"]), cell.get("sampling_rate"))
    return (cell.get("bytes") or b"") if holds_audio(cell) else None


def _read_place(place: Mapping[str, Any]) -> Any:
    """A place in a tar file is an offset and a size. One in parquet is a row group, a column and a row."""
    path = Path(place["file"])
    if place.get("offset") is None:
        cells = _read_row_group(path, path.stat().st_mtime_ns, place["row_group"], place["column"])
        return cells[place["row"]].as_py()
    with path.open("rb") as archive:
        archive.seek(place["offset"])
        return archive.read(place["size"])


@functools.lru_cache(maxsize=2)
def _read_row_group(file: Path, modified: int, row_group: int, column: str) -> Any:
    """Parquet gives no less than a row group at a time, so neighbouring clips are far cheaper than scattered ones."""
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(file) as parquet:
            return parquet.read_row_group(row_group, [column], use_threads=False)[column]
    except (ValueError, OSError) as error:
        raise OSError(f"Cannot read {file}. {error}") from error


def _encode(samples: np.ndarray, sampling_rate: int | None) -> bytes:
    import soundfile

    if not sampling_rate:
        raise ValueError("An array of audio needs a sampling_rate, in its cell or in a column of that name.")
    # `datasets` puts the channels first, and soundfile puts them last.
    if samples.ndim == 2 and len(samples) < samples.shape[1]:
        samples = samples.T
    scale = 2**15 if samples.dtype == np.int16 else 1
    file = io.BytesIO()
    # Unlike a WAV header, that of AU has no time of writing, so the same samples give the same checksum.
    soundfile.write(file, samples.astype(np.float32) / scale, int(sampling_rate), "FLOAT", format="AU")
    return file.getvalue()
