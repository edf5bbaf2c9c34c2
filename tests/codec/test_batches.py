"""`batched=True`: each clip gets what it gets alone, and the batch waits for a GPU as one clip does."""

import numpy as np
import pytest
import torch

import lace_hf
from lace_hf.quantization.dp import cheapest_ends, codeword_costs
from lace_hf.quantization.segments import Plan
from tests.helpers.signals import noise, speech
from tests.helpers.tiny_models import HOP, TINY, tiny_codec
from tests.helpers.waits import AsOnGPU

SEARCH = {"bandwidth": 1.1, "rate_control": "search", "initial_penalty": 0.1, "beam_size": 4}
CLIPS = [speech(1), speech(HOP + 1, 9000), speech(30 * HOP, 20_000), speech(21_001, 50_000), 0.01 * speech(15_555)]
CLIPS += [torch.cat([speech(9000, 30_000), noise(9000, -80)])]


def batch_of(clips):
    extractor = lace_hf.LaceFeatureExtractor(24_000)
    return extractor([clip.numpy() for clip in clips], sampling_rate=24_000, return_tensors="pt")


def assert_as_alone(backbone):
    with torch.no_grad():
        latents = backbone.encode_batch(CLIPS, HOP)
        for clip, own, audio in zip(CLIPS, latents, backbone.decode_batch(latents, 0.0), strict=True):
            alone = backbone.encode_window(clip[None], HOP, {})[0]
            torch.testing.assert_close(own, alone, atol=1e-4 * float(alone.abs().max()), rtol=0)
            alone = backbone.decode(own[None])[0]
            torch.testing.assert_close(audio, alone, atol=1e-4 * float(alone.abs().max()), rtol=0)


@pytest.mark.parametrize("name", [name for name in TINY if name != "spectral"])
def test_padding_reaches_no_clip(name):
    assert_as_alone(tiny_codec(name).backbone)


@pytest.mark.parametrize("pad_mode", ["reflect", "constant", "replicate"])
def test_nor_in_a_seanet_that_looks_ahead(pad_mode):
    network = TINY["seanet"]["backbone_config"] | {"use_causal_conv": False, "pad_mode": pad_mode}
    assert_as_alone(tiny_codec("seanet", backbone_config=network).backbone)


@pytest.mark.parametrize("name", ["spectral", "mimi"])
@pytest.mark.parametrize(
    "options",
    [
        {"compression_rate": 0.7, "anchor_layer": 2},
        {"bandwidth": 0.9},
        {"bandwidth": 0.9, "anchor_layer": 1, "vbr": False},
        {"bandwidth": 0.6, "layerwise": False},
        SEARCH,
        SEARCH | {"vbr": False},
    ],
    ids=str,
)
def test_a_batch_has_the_tokens_of_its_clips_in_any_number_of_windows(name, options):
    codec, inputs = tiny_codec(name, window_seconds=0.6, context_seconds=0.1), batch_of(CLIPS)
    alone, together = (codec.encode(**inputs, batched=batched, **options) for batched in (False, True))
    assert alone.audio_codes.unique().numel() > 10
    torch.testing.assert_close(dict(together), dict(alone), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["dac", "mimi"])
def test_clips_of_several_windows_decode_together_as_they_do_alone(name):
    codec = tiny_codec(name, window_seconds=0.6, context_seconds=0.1)
    tokens = codec.encode(**batch_of(CLIPS), bandwidth=0.9)
    alone, together = (codec.decode(**tokens, batched=batched).audio_values for batched in (False, True))
    torch.testing.assert_close(together, alone, atol=1e-4 * float(alone.abs().max()), rtol=0)


def test_short_clips_are_not_padded_to_a_long_one():
    codec, passes = tiny_codec("mimi"), []
    for network in (codec.backbone.encoder, codec.backbone.decoder):
        network.register_forward_hook(lambda _, given, __: passes.append(len(given[0])))
    tokens = codec.encode(**batch_of([speech(length) for length in (900, 20_000, 1000, 800)]), batched=True)
    codec.decode(**tokens, batched=True)
    assert passes == [3, 1, 3, 1]


@pytest.mark.parametrize("threshold", [None, 0.5])
def test_rounding_does_not_decide_between_equal_splits(threshold):
    generator, lengths, found = torch.Generator().manual_seed(0), np.array([60]), set()
    # Long runs in which one code wins, so that any split of a run costs the same.
    scores = torch.rand(60, 8, generator=generator) + 3 * torch.eye(8)[torch.arange(60) // 10]
    for _ in range(10):
        rounded = scores * (1 + 2e-7 * torch.randn(scores.shape, generator=generator))
        plan = Plan(lengths, np.ones(60, bool), np.array([20]), 4, threshold)
        found.add(cheapest_ends(codeword_costs(rounded, None, 4), plan).tobytes())
    assert len(found) == 1


@pytest.mark.parametrize("options", [{}, {"bandwidth": 0.9}, SEARCH, SEARCH | {"vbr": False}], ids=str)
def test_a_batch_of_16_waits_for_a_gpu_no_more_often_than_one_of_its_clips(options):
    codec, clips = tiny_codec("mimi"), [speech(9000 + 300 * index, 5000 * index) for index in range(16)]

    def waits(clips):
        with AsOnGPU(codec) as gpu:
            tokens = codec.encode(**batch_of(clips).to(codec.device), batched=True, **options)
            encoding = len(gpu.waits)
            codec.decode(**tokens, batched=True)
        return encoding, len(gpu.waits) - encoding

    alone = np.array([waits([clip]) for clip in clips])
    assert alone.min() > 0
    assert (waits(clips) <= alone.max(0)).all()
