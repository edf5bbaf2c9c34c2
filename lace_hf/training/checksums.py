"""Checksums of a run's data, by the names that a refusal to resume gives them.

They hold no path, id or file time, and no speaker's name, as all of those can change when a corpus is moved.
"""

import itertools
import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import datasets

from ..audio.cells import encoded_audio, file_of
from ..audio.reader import Span
from ..data.speech import Speech

# These limits keep a start quick, however large the corpus and however slow its disk.
_CLIPS_READ = 100
_BYTES_READ = 2**20
_CLIPS_MEASURED = 10_000


def speech_checksums(speech: Speech) -> dict[str, int]:
    """Those of rows that have `audio`. A stream cannot seek, so only its first clips count."""
    if isinstance(speech, datasets.IterableDataset):
        first = (row["audio"] for row in itertools.islice(speech, _CLIPS_READ))
        return {"number of shards": speech.num_shards, "audio": _crc32(map(_content, first))}
    extents = map(_extent, _spread(speech, _CLIPS_MEASURED)["audio"])
    contents = map(_content, _spread(speech, _CLIPS_READ)["audio"])
    return {"number of clips": len(speech), "audio": _crc32([*extents, *contents])}


def utterance_checksums(rows: datasets.Dataset, with_tokens: bool) -> dict[str, int]:
    """Those of rows of tokens, which may have `audio`. Tokens that each start makes anew differ between machines."""
    columns = rows.with_format("arrow")
    speakers = columns["speaker_id"].combine_chunks().dictionary_encode().indices
    checksums = {"texts": _crc32(columns["text"].to_pylist()), "speakers": _crc32(speakers.to_pylist())}
    if with_tokens:
        some = _spread(rows.select_columns(["audio_codes", "durations"]), _CLIPS_READ)
        checksums["tokens"] = _crc32([columns["num_segments"].to_pylist(), some["audio_codes"], some["durations"]])
    if "audio" in rows.column_names:
        checksums |= speech_checksums(rows.select_columns("audio"))
    return {"number of clips": len(rows)} | checksums


def _spread(rows: datasets.Dataset, most: int) -> dict[str, list[Any]]:
    """The columns of evenly spaced rows."""
    count = min(len(rows), most)
    return dict(rows[[index * len(rows) // count for index in range(count)]])


def _extent(cell: Mapping[str, Any]) -> tuple[Span, int | None]:
    """A clip's span, and the size of its file or shard."""
    try:
        file = file_of(cell)
        return Span.of(cell), file.stat().st_size if file else None
    except OSError:  # Training skips such a clip.
        return Span.of(cell), None


def _content(cell: Mapping[str, Any]) -> int | None:
    """A checksum of a clip's bytes, or of the middle of a long file."""
    try:
        if (content := encoded_audio(cell)) is not None:
            return zlib.crc32(content)
        path = Path(cell["path"])
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _BYTES_READ, 0) // 2)
            return zlib.crc32(file.read(_BYTES_READ))
    except (OSError, ValueError):
        return None


def _crc32(values: Iterable[Any]) -> int:
    return zlib.crc32(json.dumps(list(values)).encode())
