"""Samples: their full scale, their resampling, and what a recording has beside them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]

# Unit noise, a common stand-in for audio, stays under this. Even a quiet recording in unscaled integers does not.
MAX_PEAK = 8.0


@dataclass(frozen=True)
class AudioProperties:
    """What the reader finds and the writer keeps.

    Attributes:
        layout: FFmpeg's names of the channels, such as `"FL+FR+FC"`. Empty if the file does not say.
        depth: `"16"`, `"24"` or `"32"` bits, or `"float"`. Lossy and 8-bit audio count as 16.
        tags: Such as `title` and `artist`, by FFmpeg's names in lower case.
    """

    sampling_rate: int
    channels: int = 1
    layout: str = ""
    depth: str = "16"
    tags: Mapping[str, str] = field(default_factory=dict)


def check_peak(peak: float, name: str, limit: float = MAX_PEAK) -> None:
    """Raise if the largest magnitude in the audio called `name` is above the limit."""
    if peak > limit:
        raise ValueError(
            f"{name} has a sample of {peak:g}, where full scale is 1. "
            "Lower its level: 16-bit samples, for example, are divided by 32768."
        )


def resampled_length(num_samples: int, from_rate: int, to_rate: int) -> int:
    """Rounded up, so that there and back never gives fewer samples than there were."""
    return -(-num_samples * to_rate // from_rate)


class Resampler:
    """Resamples `(samples, channels)` chunks as they come.

    The output has `resampled_length` samples in all, or without `rounds_up`, as many as `soxr.resample` gives.
    """

    def __init__(self, from_rate: int, to_rate: int, channels: int, rounds_up: bool = True) -> None:
        self.rounds_up = rounds_up
        self.from_rate = from_rate
        self.to_rate = to_rate
        self.channels = channels
        self._stream = None if from_rate == to_rate else soxr.ResampleStream(from_rate, to_rate, channels)
        self._taken = 0
        self._given = 0

    def push(self, chunk: Samples) -> Samples:
        """Return the samples that this chunk completes."""
        if self._stream is None:
            return chunk
        resampled = self._stream.resample_chunk(np.ascontiguousarray(chunk))
        self._taken += len(chunk)
        self._given += len(resampled)
        return resampled

    def flush(self) -> Samples:
        """End the audio, and return the samples that are left."""
        if self._stream is None:
            return np.zeros((0, self.channels), np.float32)
        if not self.rounds_up:
            return self._stream.resample_chunk(np.zeros((0, self.channels), np.float32), last=True)
        # soxr rounds its length to the nearest sample, so one output sample's worth of silence makes sure of enough.
        silence = np.zeros((resampled_length(1, self.to_rate, self.from_rate), self.channels), np.float32)
        missing = resampled_length(self._taken, self.from_rate, self.to_rate) - self._given
        return self._stream.resample_chunk(silence, last=True)[:missing]
