"""The clips to evaluate on."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..audio import read_mono
from ..data.speech import has_libritts_splits, hub_id_of, load_speech
from .systems import Clip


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

    def describe(self) -> dict[str, Any]:
        """Results get published, so a folder is known by its last name alone."""
        hub_id = hub_id_of(self.source)
        name = hub_id or Path(self.source).resolve().name
        return {"name": name, "hub_id": hub_id, "split": self.split, "clips": len(self.rows), "of": len(self.all_rows)}

    def clips(self, sampling_rate: int, limit: int | None = None) -> Iterator[Clip]:
        """The clips in order, or `limit` of them spread evenly."""
        for row in self.rows.select(_spread(len(self.rows), limit)):
            audio = read_mono(row["audio"], sampling_rate)
            if len(audio) == 0 or not np.isfinite(audio).all():
                raise ValueError(f"Clip {row['id']} is empty, or holds NaN or infinite samples.")
            yield Clip(row["id"], row["speaker_id"], row["text_normalized"], audio)


def _spread(total: int, limit: int | None) -> np.ndarray:
    count = min(limit or total, total)
    return np.arange(count) * total // count
