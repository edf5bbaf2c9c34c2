"""Seeded scenes in which a pause detector could lose something: a faint or brief sound over a background.

The speech is real. The whispers are made from it, and the tones, song, music and backgrounds are synthetic.
Levels are RMS in dB under full scale.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from pystoi import stoi
from scipy import signal

import lace_hf
from lace_hf.audio.samples import Samples

RATE = 24_000
MOST_STOI_LOSS = 0.05
Signal = NDArray[np.float64]
Sound = list[Signal]
"""The pieces of a sound, between which the scene pauses."""

# How far under each background a sound may lie and still be heard, in dB. A narrow one hides little.
BACKGROUNDS = {"digital silence": 0, "white noise": 3, "pink noise": 0, "brown noise": 10, "hiss": 10, "hum": 10}
_KEYPAD_ROWS, _KEYPAD_COLUMNS = (697, 770, 852, 941), (1209, 1336, 1477)
_MAJOR_SCALE = (0, 2, 4, 5, 7, 9, 11, 12)
_TRIAD_IN_TWO_OCTAVES = np.array([1, 2, 1.26, 2.52, 1.5, 3])
_LOWEST_LEVEL = -60
_TALKER_SECONDS = 3


class Scene(NamedTuple):
    """`(samples,)` of audio, and where in it the sound in question is. If it says a clip, `said` is its index."""

    name: str
    audio: Samples
    is_sound: NDArray[np.bool_]
    said: int | None = None


def at_level(samples: Signal, level: float) -> Signal:
    return samples * 10 ** (level / 20) / samples.std()


def silence(seconds: float) -> Signal:
    return np.zeros(round(seconds * RATE))


def sines(hertz: ArrayLike, seconds: float) -> Signal:
    time = np.arange(round(seconds * RATE)) / RATE
    return np.sin(2 * np.pi * np.outer(np.asarray(hertz), time)).sum(0)


def background(kind: str, length: int, level: float, random: Generator) -> Signal:
    """`(length,)` of one of the `BACKGROUNDS`."""
    if kind == "digital silence":
        return np.zeros(length)
    if kind == "hum":
        mains = random.choice([50, 60])
        return at_level(sines(mains * np.arange(1, 4), length / RATE), level)
    hertz = np.fft.rfftfreq(length, 1 / RATE).clip(min=40)
    shapes = {"white noise": 1, "pink noise": hertz**-0.5, "brown noise": 1 / hertz, "hiss": hertz > 5000}
    spectrum = np.fft.rfft(random.standard_normal(length))
    return at_level(np.fft.irfft(spectrum * shapes[kind], length), level)


def speech(clip: Signal, random: Generator) -> Sound:
    return [clip]


def whisper(clip: Signal, random: Generator) -> Sound:
    """Noise with the clip's formants and none of its pitch."""
    stft = signal.ShortTimeFFT(signal.windows.hann(512, sym=False), 128, RATE)
    cepstra = np.fft.irfft(np.log(np.abs(stft.stft(clip)) + 1e-9), axis=0)
    cepstra[36:-35] = 0  # What lies beyond 1.5 ms is the pitch.
    formants = np.exp(np.fft.rfft(cepstra, axis=0).real)
    breath = stft.stft(random.standard_normal(len(clip))) * (stft.f[:, None] > 300)
    return [stft.istft(formants * breath, k1=len(clip))]


def short_words(clip: Signal, random: Generator) -> Sound:
    """The loudest syllables of the clip's quarters. There are four, as one is too short for STOI."""
    words = []
    for quarter in np.array_split(clip, 4):
        length = round(random.uniform(0.25, 0.4) * RATE)
        start = signal.fftconvolve(quarter**2, np.ones(length), "valid").argmax()
        words.append(quarter[start : start + length] * signal.windows.tukey(length, 0.2))
    return words


def keypad(clip: Signal, random: Generator) -> Sound:
    seconds = random.uniform(0.07, 0.2)
    keys = [(random.choice(_KEYPAD_ROWS), random.choice(_KEYPAD_COLUMNS)) for _ in range(12)]
    return [np.concatenate([np.append(sines(key, seconds), silence(seconds)) for key in keys])]


def song(clip: Signal, random: Generator) -> Sound:
    """Eight notes with no break between them."""
    return [_sung(_melody(8, random), 0.5, random)]


def held_note(clip: Signal, random: Generator) -> Sound:
    return [_sung(_melody(1, random), random.uniform(2.5, 6), random)]


def music(clip: Signal, random: Generator) -> Sound:
    """Plucked triads, each of which rings until the next."""
    seconds = random.uniform(0.3, 0.8)
    chords = [sines(root * _TRIAD_IN_TWO_OCTAVES, seconds) for root in _melody(8, random)]
    decay = np.exp(-random.uniform(1, 4) * np.arange(len(chords[0])) / RATE)
    return [np.concatenate([chord * decay for chord in chords])]


def _melody(notes: int, random: Generator) -> Signal:
    """`(notes,)` pitches in Hz."""
    return random.uniform(160, 450) * 2 ** (random.choice(_MAJOR_SCALE, notes) / 12)


def _sung(pitches: Signal, seconds_each: float, random: Generator) -> Signal:
    pitch = pitches.repeat(round(seconds_each * RATE))
    vibrato = 1 + random.uniform(0.003, 0.02) * sines([5.5], len(pitch) / RATE)
    phase = 2 * np.pi * np.cumsum(pitch * vibrato) / RATE
    harmonics = np.arange(1, 9)[:, None]
    return (np.sin(harmonics * phase) / harmonics).sum(0) * signal.windows.tukey(len(phase), 0.02)


SOUNDS: dict[str, Callable[[Signal, Generator], Sound]] = {
    sound.__name__.replace("_", " "): sound for sound in (speech, whisper, short_words, keypad, song, held_note, music)
}


def scenes(clips: Sequence[Signal], seed: int) -> Iterator[Scene]:
    """Scenes without end, from clips of at least 2 s. Each sound has its turn, and speech has three."""
    for index, kind in enumerate(itertools.cycle(["speech", "speech", *SOUNDS])):
        random = np.random.default_rng([seed, index])
        talker, source = random.integers(len(clips), size=2).tolist()
        scene = _scene(kind, SOUNDS[kind](clips[source], random), clips[talker], random)
        yield scene._replace(said=source) if kind in ("speech", "whisper") else scene


def _scene(kind: str, sound: Sound, talker: Signal, random: Generator) -> Scene:
    """The sound opens the recording, follows a long wait, or answers a louder talker."""
    opening = random.choice(["at once", "after a wait", "after a talker"], p=[0.15, 0.25, 0.6])
    level = random.uniform(_LOWEST_LEVEL, -20)
    lead = silence(0 if opening == "at once" else random.uniform(8, 10))
    if opening == "after a talker":
        talker_level = random.uniform(-30, -17)
        level = max(talker_level - random.uniform(0, 38), _LOWEST_LEVEL)
        talker = at_level(talker[: _TALKER_SECONDS * RATE], talker_level)
        start = len(lead) - len(talker) - round(random.uniform(0.5, 4) * RATE)
        lead[start : start + len(talker)] = talker
        opening = f"{opening} at {talker_level:.0f}"

    parts = [lead]
    for piece in sound:
        parts += [at_level(piece, level), silence(random.uniform(0.6, 1.5))]
    audio = np.concatenate(parts)
    is_sound = np.concatenate([np.full(len(part), index % 2 == 1) for index, part in enumerate(parts)])

    noise = str(random.choice(list(BACKGROUNDS)))
    # Squaring puts most scenes near the limit of hearing, where a detector fails.
    noise_level = min(level + BACKGROUNDS[noise] - 40 * random.uniform() ** 2, -25)
    audio += background(noise, len(audio), noise_level, random)
    over = noise if noise == "digital silence" else f"{noise} at {noise_level:.0f}"
    name = f"{kind} at {level:.0f}, {opening}, over {over}"
    return Scene(name, audio.clip(-1, 1).astype(np.float32), is_sound)


def round_trip(codec: lace_hf.LaceCodecModel, audio: Samples, vbr: bool, chunk_seconds: float | None) -> Samples:
    """The audio as the codec gives it back, from a whole clip or from a stream's chunks."""
    if chunk_seconds is None:
        tokens = codec.encode(torch.from_numpy(audio)[None, None], vbr=vbr)
        return codec.decode(**tokens).audio_values[0, 0].numpy()
    encoder = codec.live_encoder(chunk_seconds, vbr=vbr)
    decoder = codec.live_decoder()
    chunks = [*encoder.push(audio), *encoder.flush()]
    return torch.cat([*map(decoder.push, chunks), decoder.flush()]).numpy()


def sound_scores(scene: Scene, decoded: Samples) -> dict[str, float]:
    """The STOI of the sound in question, and its change of level in dB, to which STOI is blind."""
    before, after = scene.audio[scene.is_sound], decoded[scene.is_sound]
    return {"stoi": float(stoi(before, after, RATE)), "level": float(20 * np.log10(after.std() / before.std()))}
