"""The clips to evaluate on."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..audio import Samples, read_mono
from ..data.speech import has_libritts_splits, hub_id_of, load_speech

_log = logging.getLogger(__name__)


class Clip(NamedTuple):
    """A row of a corpus, with `(samples,)` audio at the system's sampling rate."""

    id: str
    speaker_id: str
    text: str
    audio: Samples


class BadClip(NamedTuple):
    """A row that has no usable audio. Neither field holds a local path."""

    id: str
    reason: str


class Corpus:
    """A LibriTTS split (the paper's test-clean by default) or a folder of audio.

    Args:
        source, split: As for `load_speech`.
        limit: Take this many clips, spread evenly over the corpus.
    """

    def __init__(self, source: str | os.PathLike[str], split: str | None = None, limit: int | None = None) -> None:
        if limit is not None and limit < 1:
            raise ValueError(f"The limit must be at least 1 clip, not {limit}.")
        self.source, self.split = source, split or ("test.clean" if has_libritts_splits(source) else None)
        self.all_rows = load_speech(source, self.split)
        self.rows = self.all_rows.select(_spread(len(self.all_rows), limit))
        self._logged: set[str] = set()

    def describe(self) -> dict[str, Any]:
        """Results get published, so a folder is known by its last name alone."""
        hub_id = hub_id_of(self.source)
        name, split = hub_id or Path(self.source).resolve().name, self.split and _without_place(self.split)
        return {"name": name, "hub_id": hub_id, "split": split, "clips": len(self.rows), "of": len(self.all_rows)}

    def ids(self) -> list[str]:
        """The id that `read` gives each of `all_rows`."""
        return [_without_place(name) for name in self.all_rows["id"]]

    def files(self) -> Iterator[Path]:
        """The files on this machine that the clips and their texts come from."""
        yield from (path for pattern in ("metadata.*", "data/*/*.parquet") for path in Path(self.source).rglob(pattern))
        yield from (Path(row["audio"]["path"]) for row in self.all_rows if row["audio"]["bytes"] is None)

    def clips(self, sampling_rate: int, limit: int | None = None) -> Iterator[Clip]:
        """The good clips in order, or those among `limit` that are spread evenly."""
        found = False
        for clip in self.clips_at(_spread(len(self.rows), limit).tolist(), sampling_rate):
            found = True
            yield clip
        if not found:
            raise self.nothing_readable()

    def clips_at(self, indices: Iterable[int], sampling_rate: int) -> Iterator[Clip]:
        """The good clips among these rows."""
        return (clip for index in indices if isinstance(clip := self.read(self.rows[index], sampling_rate), Clip))

    def read(self, row: dict[str, Any], sampling_rate: int) -> Clip | BadClip:
        """One of `rows` or `all_rows`. The whole cause of a bad one goes to the log, once."""
        name = _without_place(row["id"])
        try:
            audio = read_mono(row["audio"], sampling_rate)
        except (ValueError, OSError) as error:
            return self._bad(name, "missing" if isinstance(error, FileNotFoundError) else "unreadable", error)
        if len(audio) == 0:
            return self._bad(name, "empty", "It is empty.")
        if not np.isfinite(audio).all():
            return self._bad(name, "not finite", "It holds NaN or infinite samples.")
        return Clip(name, row["speaker_id"], row["text_normalized"], audio)

    def nothing_readable(self) -> ValueError:
        return ValueError(f"None of the clips taken from {self.source} can be read.")

    def _bad(self, name: str, reason: str, cause: object) -> BadClip:
        if (message := f"Passing over clip {name}. {cause}") not in self._logged:
            self._logged.add(message)
            _log.warning(message)
        return BadClip(name, reason)


def _without_place(name: str) -> str:
    """A table may list clips outside its folder, and their ids then tell where they lie on this machine."""
    return Path(name).name if Path(name).is_absolute() or ".." in Path(name).parts else name


def _spread(total: int, limit: int | None) -> np.ndarray:
    count = min(limit or total, total)
    return np.arange(count) * total // count
