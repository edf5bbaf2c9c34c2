"""Noise substitution in the spectral decoder."""

import copy

import pytest
import torch

import lace_hf
from lace_hf.backbones.spectral.noise import noise_pattern, substitute_noise
from lace_hf.backbones.spectral.phase import Stft
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec

STFT = Stft(800, 160)
HISS = 0.05 * torch.randn(1, 1, 24_000, generator=torch.Generator().manual_seed(0))


def changed(codec, **fields):
    other = copy.copy(codec)
    other.config = codec.config.changed(**fields)
    return other


def high_band(audio):
    """The magnitudes from 6 to 9 kHz."""
    return STFT.analyse(audio.flatten()[None]).abs()[0, 10:-10, 200:300]


def test_the_noise_never_changes_and_loops_without_a_seam():
    assert noise_pattern(STFT, 7, 1)[0, 100:103].tolist() == pytest.approx([-0.524, 0.419, 0.148], abs=1e-3)
    steps = noise_pattern(STFT, 0, 3100).diff(dim=0).square().mean(1)
    assert steps.max() < 2 * steps.mean()


def test_each_band_keeps_its_energy_and_silence_stays_silent():
    magnitudes = torch.logspace(0, -4, 401).repeat(1, 200, 1)
    magnitudes[:, 100:] = 0
    textured = substitute_noise(magnitudes, noise_pattern(STFT, 0, 200))
    energies = [each[0, :100, :400].square().view(100, 10, 40).sum((0, 2)) for each in (textured, magnitudes)]
    assert (10 * (energies[0] / energies[1]).log10()).abs().max() < 0.7
    assert not textured[:, 100:].any()


def test_hiss_comes_back_as_rough_as_it_was(mini):
    def roughness(audio):
        return float(high_band(audio).log().diff().std())

    assert roughness(changed(mini, texture=0)(HISS).audio_values) < 0.85 * roughness(HISS)
    assert roughness(mini(HISS).audio_values) == pytest.approx(roughness(HISS), rel=0.1)


def test_it_is_deterministic_and_changes_neither_tokens_nor_fingerprint(mini):
    plain = changed(mini, texture=False)
    clip = speech()[None, None]
    tokens = mini.encode(clip)
    assert torch.equal(tokens.audio_codes, plain.encode(clip).audio_codes)
    assert plain.fingerprint() == mini.fingerprint()
    assert torch.equal(mini.decode(**tokens).audio_values, mini.decode(**tokens).audio_values)


def test_windows_have_the_noise_of_the_whole(mini):
    tokens = mini.encode(HISS)
    whole = high_band(mini.decode(**tokens).audio_values)
    windowed = high_band(changed(mini, window_seconds=0.3, context_seconds=0.3).decode(**tokens).audio_values)
    assert (windowed - whole).norm() < 0.25 * whole.norm()


def test_the_bundled_voice_substitutes_noise():
    assert lace_hf.load_tts(lace_hf.MINI_TTS).codec.config.texture == 1


@pytest.mark.parametrize(("backbone", "texture", "message"), [("spectral", 2, "from 0 to 1"), ("dac", 1, "has no")])
def test_a_bad_amount_of_noise_is_refused(backbone, texture, message):
    with pytest.raises(ValueError, match=message):
        tiny_codec(backbone, texture=texture)
