"""A long recording in pieces that end in its pauses."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import soxr
import torch

from ..audio.reader import AudioSource, mix_down, open_audio
from ..audio.samples import Samples
from .activity import NOTE_SECONDS, ActivityDetector
from .gain import frame_levels

_FRAME_RATE = 50
_LEAST_FRACTION = 0.25


class Piece(NamedTuple):
    """`(samples,)`, and the seconds of the audio at which they begin and end. Audio that was not cut `is_whole`."""

    samples: Samples
    start: float
    end: float
    is_whole: bool


def cut_at_pauses(source: AudioSource, sampling_rate: int, max_seconds: float) -> Iterator[Piece]:
    """All that `read_mono` gives, in pieces of a quarter of `max_seconds` up to that. Shorter audio is one piece.

    The audio is decoded once, and little more than one piece of it is held.
    """
    with open_audio(source) as audio:
        rate = audio.properties.sampling_rate
        chunks = audio.chunks()
        longest = max_seconds * rate
        start = 0
        held = [np.zeros((0, audio.properties.channels), np.float32)]
        while True:
            # Reading on shows whether a cut would leave only a scrap.
            count = len(held[0])
            while count < longest * (1 + _LEAST_FRACTION) and (chunk := next(chunks, None)) is not None:
                held.append(chunk)
                count += len(chunk)
            samples = np.concatenate(held)
            length = len(samples) if len(samples) <= longest else _best_cut(mix_down(samples), rate, longest)
            mono = soxr.resample(mix_down(samples[:length]), rate, sampling_rate)
            yield Piece(mono, start / rate, (start + length) / rate, start == 0 and length == len(samples))
            if length == len(samples):
                return
            held = [samples[length:]]
            start = start + length


def _best_cut(samples: Samples, rate: int, longest: float) -> int:
    """The middle of the longest pause that leaves enough on both sides, or without a pause the quietest frame."""
    audio = torch.from_numpy(np.nan_to_num(samples, posinf=0, neginf=0))
    frame = rate // _FRAME_RATE
    least = longest * _LEAST_FRACTION
    allowed = slice(math.ceil(least / frame), int(min(longest, len(samples) - least) / frame))
    is_pause = _importance(audio, rate, frame)[allowed] < 0.5
    starts, stops = np.flatnonzero(np.diff(is_pause, prepend=False, append=False)).reshape(-1, 2).T
    if len(starts):
        # Of pauses that are equally long, the last gives the fewest pieces.
        start, stop = max(zip(starts, stops, strict=True), key=lambda pause: (pause[1] - pause[0], pause[0]))
        return int(allowed.start + (start + stop) // 2) * frame
    levels = frame_levels(audio, _FRAME_RATE, frame)[allowed]
    return int(allowed.stop - 1 - levels[::-1].argmin()) * frame


def _importance(audio: torch.Tensor, rate: int, frame: int) -> np.ndarray:
    """That of each frame. The audio's mirror image goes first, or its background would count as a sound that starts."""
    lead = math.ceil(NOTE_SECONDS * rate / frame)
    mirrored = np.pad(audio.numpy(), (lead * frame, 0), "reflect")
    return ActivityDetector(rate, frame)(torch.from_numpy(mirrored)).importance[lead:]
