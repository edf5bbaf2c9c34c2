"""The adversarial side of a codec's objective: when its discriminator learns, and the weights that it starts from."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ...utils import check_names
from .discriminators import DISCRIMINATORS, Discriminator
from .losses import feature_matching, least_squares

GENERATOR_TERMS = ("adversarial_loss", "feature_matching_loss")

_WEIGHT_NORM = {"weight_g": "g", "weight_v": "v", "original0": "g", "original1": "v"}


@dataclass
class AdversaryRecipe:
    """The discriminator.

    Attributes:
        name: `"dac"`, `"encodec"` or `"soundstream"`. None trains without one.
        width: Scales its channels.
        warmup_steps: A new discriminator trains for this long before the generator gets its losses.
        skip: The fraction of its updates that it skips after the warm-up.
    """

    name: str | None = None
    width: float = 1.0
    warmup_steps: int = 2000
    skip: float = 0.0


class Adversary(nn.Module):
    """A discriminator, with its own loss and those that it gives the generator.

    Args:
        published: The discriminator's tensors from an ESPnet checkpoint. If they fit, there is no warm-up.
    """

    def __init__(self, recipe: AdversaryRecipe, seed: int, published: dict[str, torch.Tensor]) -> None:
        super().__init__()
        check_names([str(recipe.name)], DISCRIMINATORS, "discriminator")
        self.discriminator = DISCRIMINATORS[str(recipe.name)](recipe.width)
        self.is_pretrained = load_published(self.discriminator, published)
        self.warmup_steps = 0 if self.is_pretrained else recipe.warmup_steps
        self.skip = recipe.skip
        self.seed = seed

    def forward(self, decoded: torch.Tensor, audio: torch.Tensor, step: int) -> dict[str, torch.Tensor]:
        """The terms of this step, for `(batch, samples)` signals. Each has gradients for its own side only."""
        is_warm = step >= self.warmup_steps
        # All processes must agree on this, so it does not come from their own random state.
        learns = not is_warm or np.random.default_rng([self.seed, step]).random() >= self.skip
        with torch.set_grad_enabled(learns):
            real = self.discriminator(audio)
        terms = {}
        if learns:
            fake = self.discriminator(decoded.detach())
            terms["discriminator_loss"] = least_squares(real, 1.0) + least_squares(fake, 0.0)
        if is_warm:
            frozen = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
            fake = torch.func.functional_call(self.discriminator, frozen, (decoded,))
            terms["adversarial_loss"] = least_squares(fake, 1.0)
            terms["feature_matching_loss"] = feature_matching(fake, real)
        return terms


@torch.no_grad()
def load_published(discriminator: Discriminator, published: dict[str, torch.Tensor]) -> bool:
    """Take ESPnet's weights if they are this architecture's, layer for layer. Otherwise change nothing."""
    ours = _layers(discriminator.state_dict())
    theirs = _layers(published)

    def shapes(layers: dict[str, dict[str, torch.Tensor]]) -> list[dict[str, torch.Size]]:
        return [{name: tensor.shape for name, tensor in layer.items()} for layer in layers.values()]

    if shapes(ours) != shapes(theirs):
        return False
    for path, tensors in zip(ours, theirs.values(), strict=True):
        module = discriminator.get_submodule(path)
        for name, tensor in tensors.items():
            if nn.utils.parametrize.is_parametrized(module, name):
                setattr(module, name, tensor.clone())
            else:
                module.get_parameter(name).copy_(tensor)
    return True


def _layers(state: dict[str, torch.Tensor]) -> dict[str, dict[str, torch.Tensor]]:
    """Each layer's tensors, in order, with weight norm folded in. ESPnet's versions differ in where they apply it."""
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in state.items():
        path, _, name = re.sub(r"\.parametrizations\.weight\.", ".", key).rpartition(".")
        # torchaudio's spectrogram stores its window, which is no layer.
        if name != "window":
            layers[path][_WEIGHT_NORM.get(name, name)] = tensor
    for layer in layers.values():
        if "g" in layer:
            direction = layer.pop("v")
            layer["weight"] = layer.pop("g") * F.normalize(direction.flatten(1)).view_as(direction)
    return layers
