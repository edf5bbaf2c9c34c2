"""The bundled weights. docs/results/bundled-codecs.md has their figures; the clip here is synthetic."""

from pathlib import Path

import pytest
import soxr
import torch
from pesq import pesq
from pystoi import stoi
from safetensors.torch import load_file

import lace_hf
from lace_hf.quantization.segments import pool
from tests.helpers.signals import speech

CLIP = speech(144_000, start=0)


def scores(mini, gain=1.0, **options):
    decoded = mini(gain * CLIP[None, None], **options).audio_values[0, 0].numpy() / gain
    narrow = [soxr.resample(audio, 24_000, 16_000) for audio in (CLIP.numpy(), decoded)]
    return pesq(16_000, *narrow, "wb"), stoi(CLIP.numpy(), decoded, 24_000)


def test_the_weights_are_small_stored_in_half_precision_and_run_in_float32(mini):
    folder = Path(lace_hf.MINI_CODEC)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 15_000_000
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.float16}
    assert {tensor.dtype for tensor in mini.state_dict().values()} == {torch.float32}
    assert (mini.config.sampling_rate, mini.config.frame_rate) == (24_000, 75)
    assert [len(layer.embed.unique(dim=0)) for layer in mini.codebooks] == [1024] * 32


def test_speech_comes_back_well_at_any_level(mini):
    assert mini.bitrate(mini.encode(CLIP[None, None])) <= 8700
    quality, intelligibility = scores(mini)
    assert quality >= 3.2
    assert intelligibility >= 0.95
    assert scores(mini, gain=10 ** (-30 / 20))[0] >= quality - 0.15


def test_silence_stays_silent(mini):
    assert mini(torch.zeros(1, 1, 24_000)).audio_values.abs().max() < 2**-15


def test_at_equal_bitrate_joint_beats_dp_which_beats_single_compression(mini):
    settings = [{"layerwise": False}, {"segmenter": "dp"}, {"segmenter": "joint"}]
    outputs = [mini(CLIP[None, None], **mini.config.options_for_bitrate(8640, **options)) for options in settings]
    assert outputs[0].quantization_error > outputs[1].quantization_error > outputs[2].quantization_error


@pytest.mark.parametrize("segmenter", ["dp", "joint"])
def test_only_layerwise_boundaries_go_below_the_pooling_floor(mini, segmenter):
    with torch.no_grad():
        latents = mini.backbone.encode(CLIP[None])
    codebooks = torch.stack([layer.embed for layer in mini.codebooks])

    def run(**options):
        out = lace_hf.quantize(latents, codebooks, compression_rate=0.3, segmenter=segmenter, **options)
        return (out.quantized - latents).square().mean(), out.durations[0, 0]

    durations = run(layerwise=False)[1]
    floor = (pool(latents[0], durations).repeat_interleave(durations, 0) - latents[0]).square().mean()
    shared = [run(layerwise=False, num_quantizers=depth)[0] for depth in range(1, 33)]
    assert min(shared) >= floor
    assert shared[-1] < 1.3 * floor
    assert run()[0] < 0.8 * floor


@pytest.mark.parametrize(
    ("segmenter", "layerwise"), [("cosine", True), ("cosine", False), ("density", True), ("dp", True), ("joint", True)]
)
def test_a_calibrated_threshold_gives_its_mean_rate(mini, segmenter, layerwise):
    options, clips = {"segmenter": segmenter, "layerwise": layerwise, "num_quantizers": 6}, CLIP.view(3, -1)
    threshold, rate = lace_hf.calibrate_threshold(mini, list(clips.numpy()), 0.5, **options)
    durations = mini.encode(clips[:, None], threshold=threshold, **options).durations
    assert rate == pytest.approx(0.5, abs=0.005)
    assert float(durations.count_nonzero() / durations.sum()) == pytest.approx(rate, abs=0.002)
