"""lace-small's weights. docs/results/bundled-codecs.md has their figures; the clip here is synthetic."""

from math import inf
from pathlib import Path

import pytest
import soxr
import torch
from pesq import pesq
from transformers import AutoModel

import lace_hf
from tests.helpers.signals import speech
from tests.helpers.tones import errors, sines, sounds

SOUNDS = sounds(tones=48)
SOUNDS["round tones"] = [sines((hertz,), -12) for hertz in (440, 1000, 1500, 3000, 6000, 6420, 7050)]
LOWEST_ROOT_HZ = 260


@pytest.fixture(scope="module")
def small():
    return AutoModel.from_pretrained(lace_hf.SMALL_CODEC)


def test_it_is_small_and_frozen(small):
    assert sum(path.stat().st_size for path in Path(lace_hf.SMALL_CODEC).iterdir()) <= 20_000_000
    assert (small.origin, small.dtype, small.config.texture) == ("lace-small", torch.float32, 1)
    assert small.fingerprint() == "03ec0710d5b749407ada4916"


@pytest.mark.parametrize("kind", SOUNDS)
def test_sounds_keep_their_level_and_pitch(small, kind):
    found = {(index, sound.hertz): errors(small, sound) for index, sound in enumerate(SOUNDS[kind])}
    assert {key: each for key, each in found.items() if abs(each.level) > 3} == {}
    # Notes under 60 Hz apart share one peak of the spectrum, and blur in the lowest chords, as the results say.
    apart = {key: each for key, each in found.items() if min(key[1], default=inf) > LOWEST_ROOT_HZ or len(key[1]) == 1}
    # 2.9% is a quarter tone, past which a note is nearer to its neighbour.
    assert {key: each for key, each in apart.items() if abs(each.sine_level) > 3 or abs(each.pitch) > 2.9} == {}


def test_speech_is_as_faithful_as_through_lace_mini_at_any_level(small, mini):
    clip = speech(96_000, start=0)

    def quality(codec, gain=1.0):
        decoded = codec.decode(**codec.encode(gain * clip[None, None])).audio_values[0, 0] / gain
        return pesq(16_000, *(soxr.resample(audio.numpy(), 24_000, 16_000) for audio in (clip, decoded)), "wb")

    assert min(quality(small), quality(small, gain=10 ** (-30 / 20))) >= quality(mini) - 0.2


def test_silence_stays_silent_also_after_a_tone(small):
    audio = torch.cat([torch.from_numpy(SOUNDS["tones"][12].samples), torch.zeros(24_000)])
    assert small(torch.zeros(1, 1, 24_000)).audio_values.abs().max() < 2**-15
    assert small(audio[None, None]).audio_values[0, 0, 33_600:].abs().max() < 2**-15


@pytest.mark.parametrize("samples", [1, 321])
def test_the_shortest_clips(small, samples):
    decoded = small(speech(samples)[None, None]).audio_values
    assert decoded.shape == (1, 1, samples)
    assert decoded.abs().max() < 1
