import pytest
import torch

from lace_hf.backbones.spectral import phase
from lace_hf.backbones.spectral.phase import Stft, rebuild_waveform
from tests.helpers.signals import speech

STFT = Stft(800, 160)


@pytest.mark.parametrize("samples", [160, 1600])
def test_synthesis_inverts_analysis(samples):
    audio = speech(samples)[None]
    torch.testing.assert_close(STFT.synthesise(STFT.analyse(audio)), audio)


def test_the_rebuilt_waveform_has_the_magnitudes_asked_for():
    magnitudes = STFT.analyse(speech()[None]).abs()

    def miss(iterations):
        return (
            STFT.analyse(rebuild_waveform(magnitudes, STFT, iterations)).abs() - magnitudes
        ).norm() / magnitudes.norm()

    assert miss(0) < 0.15
    assert miss(32) < 0.03


@pytest.mark.parametrize(("stft", "frames"), [(STFT, 1), (STFT, 641), (Stft(512, 256), 40), (Stft(75, 25), 70)])
def test_the_step_for_cpus_gives_what_torch_does(stft, frames):
    clips = torch.stack([speech(frames * stft.hop_length, start) for start in (12_000, 30_000)])
    spectra = stft.analyse(clips)
    fused, plain = (phase.refine(spectra.abs(), spectra.angle().round(), stft, 3, fused) for fused in (True, False))
    assert fused.shape == clips.shape
    assert (fused - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_magnitudes_that_overflowed_give_no_numbers_and_no_crash(value):
    magnitudes = torch.ones(1, 4, 401).index_fill(2, torch.tensor(7), value)
    assert rebuild_waveform(magnitudes, STFT, 2).isnan().all()


def test_silence_stays_silent():
    assert not rebuild_waveform(torch.zeros(1, 4, 401), STFT, 2).any()
