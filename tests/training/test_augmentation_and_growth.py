"""What lace-small's recipes add to training: synthetic sounds, growth, rate penalties and the losses."""

import json

import numpy as np
import pytest
import torch

from lace_hf import LaceCodecModel
from lace_hf.backbones.spectral.backbone import Block
from lace_hf.backbones.spectral.magnitudes import compressed_magnitudes, missing_detail
from lace_hf.backbones.spectral.phase import Stft
from lace_hf.training.codec import sounds
from lace_hf.training.codec.model import grow
from lace_hf.training.codec.recipe import CodecRecipe
from lace_hf.training.codec.task import CodecTask
from lace_hf.training.recipe import read_recipe
from tests.helpers import ROOT
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec

CROPS = speech(8 * 4800).view(8, -1).numpy()


def mixed(rate=24_000, **probabilities):
    return sounds.mix_in_sounds(CROPS, sounds.SoundsRecipe(**probabilities), rate, np.random.default_rng(0))


@pytest.mark.parametrize("rate", [8000, 24_000])
@pytest.mark.parametrize("change", ["replace", "background", "talker", "room"])
def test_each_change_reaches_every_crop_and_follows_the_seed(change, rate):
    crops = mixed(rate, **{change: 1})
    assert (crops.shape, crops.dtype) == (CROPS.shape, np.float32)
    assert ((crops - CROPS).std(1) > 0.01 * CROPS.std(1)).all()
    assert (crops.std(1) < 1).all()
    np.testing.assert_array_equal(crops, mixed(rate, **{change: 1}))


def test_with_probabilities_of_0_nothing_changes():
    np.testing.assert_array_equal(mixed(), CROPS)


def test_the_tones_cover_the_spectrum():
    rng = np.random.default_rng(0)
    hertz = [10 * abs(np.fft.rfft(sounds.tone(rng, 2400, 24_000))).argmax() for _ in range(300)]
    assert np.histogram(hertz, [60, 120, 250, 500, *range(1000, 9000, 1000)])[0].min() >= 5


def resized(codec, **sizes):
    return LaceCodecModel(codec.config.changed(texture=0, backbone_config=codec.config.backbone_config | sizes)).eval()


def test_a_grown_codec_starts_where_the_smaller_one_is(mini):
    larger = resized(mini, hidden_size=272, intermediate_size=520, decoder_layers=5, envelope_bands=8, noise_bands=4)
    grow(mini, larger)
    clip = speech()[None, None]
    assert larger(clip).reconstruction_loss < 1.15 * mini(clip).reconstruction_loss


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"hidden_size": 4}, "narrower"), ({"decoder_layers": 0}, "fewer"), ({"window_length": 640}, "must keep")],
)
def test_a_codec_cannot_shrink(tiny, sizes, message):
    with pytest.raises(ValueError, match=message):
        grow(tiny, resized(tiny, **sizes))


@pytest.mark.parametrize("price_share", [0, 1])
def test_a_step_of_the_recipe_reaches_every_weight(openslr, tmp_path, request, price_share):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    smaller = tiny_codec()
    smaller.save_pretrained(tmp_path)
    sizes = {name: getattr(smaller.config, name) for name in ("latent_size", "num_codebooks", "codebook_size")}
    config = sizes | {"num_quantizers": 2, "backbone_config": smaller.config.backbone_config}
    overrides = [f"grow_from={tmp_path}", f"config={json.dumps(config)}", f"data.source={openslr}"]
    overrides += ["data.validation_speakers=[]", "data.batch_size=4", "draw.depths=[2]", "draw.prices=[1e6,1e6]"]
    recipe = ROOT / "training/configs/lace-small.yaml"
    task = CodecTask(read_recipe(CodecRecipe, recipe, [*overrides, f"draw.price_share={price_share}"])).train()
    outputs = []
    task.codec.register_forward_hook(lambda _, __, output: outputs.append(output))
    task(next(task.batches(0, 0, 1)), 0)["loss"].backward()
    assert task.codec.backbone.decoder[-1].weight.grad.abs().sum(1).all()
    assert all(weight.grad.isfinite().all() for weight in task.parameters())
    # At such a rate penalty, every segment is as long as it can be.
    assert (outputs[0].durations.shape[1], bool((outputs[0].durations == 4).all())) == (2, bool(price_share))


@pytest.mark.parametrize("kernel_size", [4, 5])
def test_a_block_has_the_same_gradients_in_training_mode(kernel_size):
    block = Block(6, 8, kernel_size)
    hidden = torch.randn(2, 9, 6, requires_grad=True)
    inputs = [hidden, *block.parameters()]
    by_hand, by_torch = (
        torch.autograd.grad(block.train(mode)(hidden).square().sum(), inputs) for mode in (True, False)
    )
    torch.testing.assert_close(by_hand, by_torch, atol=1e-4, rtol=1e-4)


def test_a_smooth_spectrum_misses_the_detail_of_noise_and_a_true_one_misses_none():
    noise = compressed_magnitudes(
        Stft(800, 160).analyse(torch.randn(1, 9600, generator=torch.Generator().manual_seed(0)))
    )
    assert missing_detail(torch.ones_like(noise), noise, 8).mean() > 0.75
    assert missing_detail(2 * noise, noise, 8).max() < 1e-3
