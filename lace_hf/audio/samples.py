"""Samples: their full scale, their resampling, and what a recording has beside them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]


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


# Unit noise, a common stand-in for audio, stays under this. Even a quiet recording in unscaled integers does not.
MAX_PEAK = 8.0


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


def resample_stream(chunks: Iterable[Samples], from_rate: int, to_rate: int, channels: int) -> Iterator[Samples]:
    """Resample `(samples, channels)` chunks. The output has `resampled_length` samples in all."""
    if from_rate == to_rate:
        yield from chunks
        return
    resampler = soxr.ResampleStream(from_rate, to_rate, channels)
    taken = given = 0
    for chunk in chunks:
        resampled = resampler.resample_chunk(np.ascontiguousarray(chunk))
        taken, given = taken + len(chunk), given + len(resampled)
        yield resampled
    # soxr rounds its length to the nearest sample, so one output sample's worth of silence makes sure of enough.
    silence = np.zeros((resampled_length(1, to_rate, from_rate), channels), dtype=np.float32)
    yield resampler.resample_chunk(silence, last=True)[: resampled_length(taken, from_rate, to_rate) - given]
