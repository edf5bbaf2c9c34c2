"""Resampling a stream to an exact length."""

from collections.abc import Iterable, Iterator

import numpy as np
import soxr

from .properties import Samples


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
