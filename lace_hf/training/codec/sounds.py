"""Synthetic sounds to train on beside speech: tones, chords, noise and hum, alone or with a talker in a room."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torchaudio.functional import fftconvolve

from ...audio.samples import Samples

Synthesizer = Callable[[np.random.Generator, int, int], Samples]
"""Takes a generator, a length in samples and a sampling rate."""

KEYPAD_ROWS = (697, 770, 852, 941)
KEYPAD_COLUMNS = (1209, 1336, 1477, 1633)
_LOWEST_HZ = 60.0


@dataclass
class SoundsRecipe:
    """The probability of each change to a crop.

    Attributes:
        replace: It is replaced by tones, keypad tones, chords, noise or hum.
        background: One of those is added, 5 to 35 dB under the speech.
        talker: Another crop of the batch is added, up to 15 dB under it.
        room: It gets reverberation that lasts 0.15 to 1 s.
    """

    replace: float = 0.0
    background: float = 0.0
    talker: float = 0.0
    room: float = 0.0

    def __post_init__(self) -> None:
        for name, probability in asdict(self).items():
            if not 0 <= probability <= 1:
                raise ValueError(f"data.sounds.{name} is a probability from 0 to 1, not {probability}.")


def mix_in_sounds(crops: Samples, recipe: SoundsRecipe, rate: int, rng: np.random.Generator) -> Samples:
    """`(batch, samples)` crops of speech, each changed with the recipe's probabilities."""
    mixed = crops.copy()
    length = crops.shape[1]
    for index, crop in enumerate(mixed):
        if rng.random() < recipe.replace:
            crop[:] = _at_level(_any_sound(rng, length, rate, _ALONE), 1.0, rng.uniform(-55, -3))
            if rng.random() < 0.4:
                crop += _at_level(noise(rng, length, rate), crop.std(), rng.uniform(-70, -20))
            continue
        if rng.random() < recipe.talker:
            crop += _at_level(crops[index - 1], crop.std(), rng.uniform(-15, 0))
        if rng.random() < recipe.room:
            crop[:] = _at_level(_reverberate(crop, rng, rate), crop.std(), 0)
        if rng.random() < recipe.background:
            crop += _at_level(_any_sound(rng, length, rate, _BEHIND_SPEECH), crop.std(), rng.uniform(-35, -5))
    return mixed


def tone(rng: np.random.Generator, length: int, rate: int) -> Samples:
    """One sine, steady or gliding."""
    glide = rng.normal(0, 0.15) if rng.random() < 0.25 else 0.0
    return _sines(rng, length, rate, np.array([_pitch(rng, rate)]), np.ones(1), glide)


def keypad(rng: np.random.Generator, length: int, rate: int) -> Samples:
    """A telephone key's two sines, or any other two."""
    if rng.random() < 0.5:
        hertz = [rng.choice(KEYPAD_ROWS), rng.choice(KEYPAD_COLUMNS)]
    else:
        hertz = [_pitch(rng, rate), _pitch(rng, rate)]
    return _sines(rng, length, rate, np.array(hertz), rng.uniform(0.6, 1, 2))


def chord(rng: np.random.Generator, length: int, rate: int) -> Samples:
    """One to four notes within an octave and a half, as sines or with overtones."""
    semitones = rng.choice(18, rng.choice([1, 2, 3, 3, 3, 4]), replace=False)
    notes = 100 * 2 ** (rng.uniform(0, 4) + semitones / 12)
    overtones = np.arange(1, rng.choice([1, 1, 4, 12]) + 1)
    hertz = np.outer(notes, overtones)
    amplitudes = rng.uniform(0.5, 1, hertz.shape) * overtones ** -rng.uniform(0.7, 2.5)
    return _sines(rng, length, rate, hertz.ravel(), amplitudes.ravel())


def hum(rng: np.random.Generator, length: int, rate: int) -> Samples:
    """The mains and its overtones."""
    overtones = np.arange(1, rng.integers(2, 16))
    amplitudes = rng.random(len(overtones)) * overtones ** -rng.uniform(0.5, 2)
    return _sines(rng, length, rate, rng.choice([50, 60]) * overtones, amplitudes)


def noise(rng: np.random.Generator, length: int, rate: int) -> Samples:
    """Noise from blue to brown, sometimes with one band raised."""
    octaves = np.log2(np.fft.rfftfreq(length, 1 / rate).clip(min=40))
    decibels = rng.uniform(-7, 2) * octaves
    if rng.random() < 0.4:
        height = rng.uniform(0, 40)
        centre = np.log2(_pitch(rng, rate))
        width = rng.uniform(0.2, 2)
        decibels += height * np.exp(-(((octaves - centre) / width) ** 2))
    white = np.fft.rfft(rng.standard_normal(length))
    return np.fft.irfft(white * 10 ** (decibels / 20), length).astype(np.float32)


_ALONE: dict[Synthesizer, float] = {tone: 0.48, keypad: 0.2, chord: 0.24, noise: 0.05, hum: 0.03}
_BEHIND_SPEECH: dict[Synthesizer, float] = {tone: 0.1, chord: 0.15, noise: 0.55, hum: 0.2}


def _any_sound(rng: np.random.Generator, length: int, rate: int, probabilities: dict[Synthesizer, float]) -> Samples:
    """Up to three sounds of one kind in a row. Each may fade, or stop early."""
    synthesize = list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]
    sound = np.zeros(length, np.float32)
    eighths = np.sort(rng.choice(np.arange(1, 8), rng.integers(3), replace=False))
    for part in np.split(sound, eighths * length // 8):
        held = len(part) if rng.random() < 0.8 else round(len(part) * rng.uniform(0.4, 1))
        steps = np.arange(held)
        ramp = rate * rng.uniform(0.0005, 0.02)
        fade = np.exp(-steps / rate * rng.uniform(0, 8)) if rng.random() < 0.2 else 1.0
        envelope = fade * (np.minimum(steps + 1, held - steps) / ramp).clip(max=1)
        part[:held] = _at_level(synthesize(rng, held, rate), 1.0, rng.uniform(-4, 0)) * envelope
    return sound


def _pitch(rng: np.random.Generator, rate: int) -> float:
    """Half are even in octaves, as music is, and half in hertz, so that every bin of a spectrum gets its turn."""
    if rng.random() < 0.5:
        return float(np.exp(rng.uniform(np.log(_LOWEST_HZ), np.log(0.48 * rate))))
    return rng.uniform(_LOWEST_HZ, 0.37 * rate)


def _sines(
    rng: np.random.Generator, length: int, rate: int, hertz: np.ndarray, amplitudes: np.ndarray, glide: float = 0.0
) -> Samples:
    """`glide` is the relative change of pitch per second. Sines that the rate cannot hold are left out."""
    seconds = np.arange(length) / rate
    fits = hertz < rate / 2
    turns = np.outer(hertz[fits], seconds + glide * seconds**2 / 2) + rng.random((fits.sum(), 1))
    return (amplitudes[fits] @ torch.from_numpy(2 * np.pi * turns).sin().numpy()).astype(np.float32)


def _reverberate(samples: Samples, rng: np.random.Generator, rate: int) -> Samples:
    """The direct sound, and a tail of noise that dies away by 60 dB."""
    length = round(rng.uniform(0.15, 1) * rate)
    response = rng.standard_normal(length) * np.logspace(0, -3, length)
    response *= 10 ** (rng.uniform(-15, 3) / 20) / np.linalg.norm(response)
    response[0] = 1
    reverberant = fftconvolve(torch.from_numpy(samples).double(), torch.from_numpy(response))
    return reverberant[: len(samples)].float().numpy()


def _at_level(samples: Samples, reference: float, decibels: float) -> Samples:
    return samples * np.float32(reference * 10 ** (decibels / 20) / (samples.std() + 1e-9))
