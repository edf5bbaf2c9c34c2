"""The discriminators and losses against ESPnet's, and the two sides of the adversarial game."""

import pytest
import torch

from lace_hf.training.codec.adversary import Adversary, AdversaryRecipe, load_published
from lace_hf.training.codec.discriminators import DISCRIMINATORS
from lace_hf.training.codec.losses import MelLoss, feature_matching, least_squares
from tests.helpers.published import espnet_discriminator, espnet_module
from tests.helpers.signals import speech

AUDIO = speech(2501)[None]
DECODED = speech(2501, 40_000)[None]


def test_the_mel_loss_is_espnets():
    theirs = espnet_module("gan_codec.shared.loss.freq_loss").MultiScaleMelSpectrogramLoss(fs=24_000, log_base=None)
    torch.testing.assert_close(MelLoss(24_000)(DECODED, AUDIO), theirs(DECODED[None], AUDIO[None]), rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", DISCRIMINATORS)
@torch.no_grad()
def test_with_espnets_weights_a_discriminator_gives_espnets_losses(name):
    theirs = espnet_discriminator(name)
    ours = DISCRIMINATORS[name](1.0)
    losses = espnet_module("gan_tts.hifigan.loss")
    assert load_published(ours, theirs.state_dict())
    real = ours(AUDIO)
    fake = ours(DECODED)
    their_real = theirs(AUDIO[None])
    their_fake = theirs(DECODED[None])
    expected = [
        losses.GeneratorAdversarialLoss(False)(their_fake),
        *losses.DiscriminatorAdversarialLoss(False)(their_fake, their_real),
        losses.FeatureMatchLoss(False, False, True)(their_fake, their_real),
    ]
    found = [least_squares(fake, 1), least_squares(real, 1), least_squares(fake, 0), feature_matching(fake, real)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


def test_weights_of_another_architecture_are_left_out_and_a_warm_up_follows():
    recipe = AdversaryRecipe("encodec", width=0.1, warmup_steps=5)
    assert Adversary(recipe, 0, DISCRIMINATORS["encodec"](0.2).state_dict()).warmup_steps == 5
    assert Adversary(recipe, 0, DISCRIMINATORS["encodec"](0.1).state_dict()).warmup_steps == 0


@pytest.mark.parametrize("name", DISCRIMINATORS)
def test_each_term_reaches_its_own_side_only(name):
    adversary = Adversary(AdversaryRecipe(name, 0.03, warmup_steps=2), 0, {})
    decoded = DECODED.clone().requires_grad_()
    assert set(adversary(decoded, AUDIO, step=1)) == {"discriminator_loss"}
    with torch.autocast("cpu", torch.bfloat16):
        terms = adversary(decoded, AUDIO, step=2)
    (terms["adversarial_loss"] + terms["feature_matching_loss"]).backward()
    assert decoded.grad.abs().sum() > 0
    assert all(parameter.grad is None for parameter in adversary.parameters())
    decoded.grad = None
    terms["discriminator_loss"].backward()
    assert decoded.grad is None
    assert all(parameter.grad is not None for parameter in adversary.parameters())


def test_the_discriminator_skips_its_fraction_of_updates():
    adversary = Adversary(AdversaryRecipe("encodec", 0.03, warmup_steps=0, skip=0.3), 0, {})
    assert 18 < sum("discriminator_loss" in adversary(DECODED, AUDIO, step) for step in range(40)) < 36
