"""What pauses are good for, apart from encoding: to cut a long recording, and to shorten stored codes."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..audio.reader import AudioSource, check_channels, mix_down, open_audio, resampled
from ..audio.samples import Samples
from ..quantization.holding import SETTLING_SECONDS
from .activity import NOTE_SECONDS, ActivityDetector, Floats, nearby
from .gain import frame_levels
from .windows import runs

_FRAME_RATE = 50
_LEAST_FRACTION = 0.25
# A decoder hears a word coming by this long.
_LEAD_SECONDS = 0.08


class Piece(NamedTuple):
    """Samples, and the seconds of the audio at which they begin and end. Audio that was not cut `is_whole`."""

    samples: Samples
    start: float
    end: float
    is_whole: bool


def cut_at_pauses(
    source: AudioSource,
    sampling_rate: int,
    max_seconds: float,
    channels: int = 1,
    turns: Sequence[tuple[float, float]] = (),
) -> Iterator[Piece]:
    """The audio in pieces of a quarter of `max_seconds` up to that. Shorter audio is one piece.

    The audio is decoded once, and little more than one piece of it is held.

    Args:
        channels: 1 gives `(samples,)`, as `read_mono` does. More give `(channels, samples)`, cut where all pause.
        turns: The starts and ends, in seconds, of what must not be cut. A piece is longer if they leave no other way.
    """
    with open_audio(source) as audio:
        rate = audio.properties.sampling_rate
        check_channels(audio, channels)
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
            spans = np.reshape(turns, (-1, 2)) * rate - start
            length: int | None = len(samples)
            if len(samples) > longest:
                length = _best_cut(samples if channels > 1 else mix_down(samples)[:, None], rate, longest, spans)
            if length is None:
                held = [samples]
                longest *= 1 + _LEAST_FRACTION
                continue
            piece = resampled(samples[:length], rate, sampling_rate, channels)
            is_whole = start == 0 and length == len(samples)
            yield Piece(piece, start / rate, (start + length) / rate, is_whole)
            if length == len(samples):
                return
            held = [samples[length:]]
            start = start + length
            longest = max_seconds * rate


def _best_cut(samples: Samples, rate: int, longest: float, turns: Floats) -> int | None:
    """Where to cut `(samples, channels)`, outside of the `(turns, 2)` spans of samples. None if they cover it all.

    That is the middle of the longest pause that leaves enough on both sides, or without a pause the quietest frame.
    """
    channels = torch.from_numpy(np.nan_to_num(samples, posinf=0, neginf=0)).T
    frame = rate // _FRAME_RATE
    least = longest * _LEAST_FRACTION
    allowed = np.arange(math.ceil(least / frame), int(min(longest, len(samples) - least) / frame))
    is_free = ~((turns[:, :1] < (allowed + 1) * frame) & (allowed * frame < turns[:, 1:])).any(0)
    if not is_free.any():
        return None

    importance = np.max([_importance(audio, rate, frame) for audio in channels], 0)
    is_pause = (importance[allowed] < 0.5) & is_free
    pauses = [(start, stop) for start, stop in runs(is_pause) if is_pause[start]]
    if pauses:
        # Of pauses that are equally long, the last gives the fewest pieces.
        start, stop = max(pauses, key=lambda pause: (pause[1] - pause[0], pause[0]))
        return int(allowed[(start + stop) // 2]) * frame
    levels = np.max([frame_levels(audio, _FRAME_RATE, frame) for audio in channels], 0)
    latest_first = allowed[is_free][::-1]
    return int(latest_first[levels[latest_first].argmin()]) * frame


def _importance(audio: torch.Tensor, rate: int, frame: int) -> np.ndarray:
    """That of each frame. The audio's mirror image goes first, or its background would count as a sound that starts."""
    lead = math.ceil(NOTE_SECONDS * rate / frame)
    mirrored = np.pad(audio.numpy(), (lead * frame, 0), "reflect")
    return ActivityDetector(rate, frame)(torch.from_numpy(mirrored)).importance[lead:]


def hold_pauses(
    codes: torch.Tensor, latents: torch.Tensor, importance: Floats, frame_rate: float, max_duration: int
) -> torch.Tensor:
    """`(layers, frames)` codes as `frame_starts` gives them, once each pause holds those of its most typical frame.

    `latents` are the codes' `(frames, dim)`, and `importance` is that of their audio.
    """
    before = round(SETTLING_SECONDS * frame_rate)
    after = round(_LEAD_SECONDS * frame_rate)
    is_pause = nearby(np.maximum, importance, before, after) == 0
    held = codes.clone()
    is_renewed = torch.zeros(codes.shape[1], dtype=torch.bool)
    for start, stop in runs(is_pause):
        is_renewed[start:stop:max_duration] = True
        for first in range(start, stop, max_duration) if is_pause[start] else ():
            frames = slice(first, min(first + max_duration, stop))
            typical = (latents[frames] - latents[frames].mean(0)).square().sum(-1).argmin()
            held[:, frames] = codes[:, first + typical, None]
    is_start = (held != held.roll(1, 1)) | is_renewed
    return held.where(is_start, -1)
