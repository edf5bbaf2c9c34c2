"""Tones, chords and noise, the errors of level and pitch with which a codec returns them, and a waveform's clicks."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lace_hf.audio.samples import Samples
from lace_hf.codec.modeling_lace_codec import LaceCodecModel


def jumps(audio: Samples, edges: Iterable[int], reach: int) -> np.ndarray:
    """The largest second difference within `reach` samples of each edge, in dB. A click is a peak in it."""
    return np.array([20 * np.log10(np.abs(np.diff(audio[at - reach : at + reach], 2)).max() + 1e-6) for at in edges])


def pitch(audio: Samples, sampling_rate: int) -> float:
    """In Hz, from 60 to 400: the median over the louder half of the 50 ms frames, each by its autocorrelation."""
    window, periods = sampling_rate // 20, range(sampling_rate // 400, sampling_rate // 60)
    frames = audio[: len(audio) // window * window].reshape(-1, window)
    correlations = np.fft.irfft(np.abs(np.fft.rfft(frames, 2 * window)) ** 2)
    loud = correlations[correlations[:, 0] >= np.median(correlations[:, 0])]
    return float(sampling_rate / np.median(periods.start + loud[:, periods].argmax(-1)))


RATE = 24_000
PEAKS_DB = (-3, -12, -25, -40)
# Major, minor, and the first inversion of major, in semitones.
TRIADS = ((0, 4, 7), (0, 3, 7), (0, 3, 8))
_STEPS_PER_HZ = 4
_BIN_HZ = 30


class Sound(NamedTuple):
    """One second of audio, and the frequencies of its sines."""

    samples: Samples
    hertz: tuple[float, ...]


class Errors(NamedTuple):
    """The change of level in dB, and the worst among the sines: of level in dB, and of pitch in percent."""

    level: float
    sine_level: float
    pitch: float


def sounds(tones: int) -> dict[str, list[Sound]]:
    """Half the tones are even in octaves. Half are even in hertz, and lie in turn on and between the spectra's bins."""
    bins = np.linspace(4, 266, tones // 2).round()
    pitches = [*np.geomspace(100, 8000, tones // 2), *_BIN_HZ * (bins + np.resize([0, 0.5, 0.02], len(bins)))]
    keys = itertools.product((697, 770, 852, 941), (1209, 1336, 1477, 1633))
    roots = zip(220 * 2 ** (np.arange(0, 24, 2) / 12), itertools.cycle(TRIADS))
    kinds: dict[str, Any] = {
        "tones": [(hertz,) for hertz in pitches],
        "keypad tones": keys,
        "chords": [tuple(root * 2 ** (step / 12) for step in triad) for root, triad in roots],
    }
    found = {kind: list(map(sines, each, itertools.cycle(PEAKS_DB))) for kind, each in kinds.items()}
    return found | {"noises": list(_noises())}


def errors(codec: LaceCodecModel, sound: Sound, **options: Any) -> Errors:
    """Each sine is looked for up to halfway to its neighbours, so a lone tone must be the loudest thing of all."""
    tokens = codec.encode(torch.from_numpy(sound.samples)[None, None], **options)
    pair = (sound.samples, codec.decode(**tokens).audio_values[0, 0].numpy())
    before, after = (abs(np.fft.rfft(each * np.hanning(RATE), _STEPS_PER_HZ * RATE)) ** 2 for each in pair)
    middles = (round(_STEPS_PER_HZ * (low + high) / 2) for low, high in itertools.pairwise(sound.hertz))
    edges = [0, *middles, len(before)]
    levels, pitches = [0.0], [0.0]
    for hertz, band in zip(sound.hertz, map(slice, edges, edges[1:]), strict=False):
        levels.append(10 * np.log10(after[band].sum() / before[band].sum()))
        pitches.append(100 * ((band.start + after[band].argmax()) / _STEPS_PER_HZ / hertz - 1))
    return Errors(20 * np.log10(pair[1].std() / pair[0].std()), max(levels, key=abs), max(pitches, key=abs))


def sines(hertz: tuple[float, ...], peak_db: float) -> Sound:
    return Sound(_at_peak(np.sin(2 * np.pi * np.outer(hertz, np.arange(RATE) / RATE)).sum(0), peak_db), hertz)


def _noises() -> Iterator[Sound]:
    """White, pink and brown, from 40 Hz up."""
    hertz, rng = np.fft.rfftfreq(RATE, 1 / RATE), np.random.default_rng(0)
    for slope, peak_db in itertools.product((0, 0.5, 1), PEAKS_DB):
        spectrum = np.fft.rfft(rng.standard_normal(RATE)) * (hertz >= 40) / hertz.clip(min=40) ** slope
        yield Sound(_at_peak(np.fft.irfft(spectrum), peak_db), ())


def _at_peak(samples: np.ndarray, decibels: float) -> Samples:
    return (samples * 10 ** (decibels / 20) / abs(samples).max()).astype(np.float32)
