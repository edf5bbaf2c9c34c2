"""The clips to evaluate on."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..audio.cells import file_of
from ..audio.reader import read_mono
from ..audio.samples import Samples
from ..data.columns import Columns
from ..data.rows import Row
from ..data.speech import hub_id_of, load_speech, splits_of
from ..data.splits import choose_splits, matching_splits
from ..data.tables import TABLE_SUFFIXES, lists_clips
from ..data.unreadable import SkippedClip, try_read, warn_skipped


class Clip(NamedTuple):
    """A row of a corpus, with `(samples,)` audio at the system's sampling rate."""

    id: str
    speaker_id: str
    text: str
    audio: Samples


class Corpus:
    """Speech to evaluate on. The default split is the corpus's own for testing, such as LibriTTS's test-clean.

    Args:
        source, split, columns: As for `load_speech`.
        limit: Take this many clips, spread evenly over the corpus.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        split: str | None = None,
        limit: int | None = None,
        columns: Columns | None = None,
    ) -> None:
        if limit is not None and limit < 1:
            raise ValueError(f"The limit must be at least 1 clip, not {limit}.")
        self.source = source
        self.split = split or _default_split(source, columns)
        self.all_rows = load_speech(source, self.split, columns)
        self.rows = self.all_rows.select(_spread(len(self.all_rows), limit))

    def describe(self) -> dict[str, Any]:
        """Results get published, so a folder is known by its last name alone."""
        hub_id = hub_id_of(self.source)
        name = hub_id or Path(self.source).resolve().name
        split = self.split and _public_name(self.split)
        return {"name": name, "hub_id": hub_id, "split": split, "clips": len(self.rows), "of": len(self.all_rows)}

    def ids(self) -> list[str]:
        """Those of `all_rows`."""
        return list(self.all_rows["id"])

    def files(self) -> Iterator[Path]:
        """The files on this machine that the clips and their texts come from."""
        source = Path(self.source)
        tables = (path for path in source.rglob("*") if path.name.endswith(TABLE_SUFFIXES))
        yield from (path for path in tables if path.stem == "metadata" or lists_clips(path, {}))
        yield from filter(None, [source, *(file_of(row["audio"]) for row in self.all_rows)])

    def clips(self, sampling_rate: int, limit: int | None = None) -> Iterator[Clip]:
        """The readable clips in order, or those among `limit` that are spread evenly."""
        read = (read_clip(row, sampling_rate) for row in self.rows.select(_spread(len(self.rows), limit)))
        clips = (clip for clip in read if isinstance(clip, Clip))
        first = next(clips, None)
        if first is None:
            raise self.nothing_readable()
        return itertools.chain([first], clips)

    def nothing_readable(self) -> ValueError:
        return ValueError(f"None of the clips taken from {self.source} can be read.")


def read_clip(row: Row, sampling_rate: int) -> Clip | SkippedClip:
    """A row of a corpus with its audio, or else a warning and the reason."""
    audio = try_read(row, read_mono, sampling_rate)
    if isinstance(audio, SkippedClip):
        warn_skipped(audio.id, audio.detail)
        return audio
    return Clip(row["id"], row["speaker_id"], row["text_normalized"], audio)


def _default_split(source: str | os.PathLike[str], columns: Columns | None) -> str | None:
    """Of several splits, only that for testing is taken unasked. Results name LibriTTS's as `test.clean`."""
    names = splits_of(source, columns)
    if len(names) > 1 or matching_splits(names, "test"):
        return "+".join(choose_splits(names, "test", source)).replace("-", ".")
    return None


def _public_name(name: str) -> str:
    """A subfolder may be given by a path that tells where it lies on this machine."""
    return Path(name).name if Path(name).is_absolute() or ".." in Path(name).parts else name


def _spread(total: int, limit: int | None) -> np.ndarray:
    count = min(limit or total, total)
    return np.arange(count) * total // count
