"""Optimizers, and a learning rate that is a function of the step alone."""

from collections.abc import Iterable
from typing import Any

import torch
from pytorch_optimizer import SOAP, Muon

from .recipe import OptimizerRecipe


def build_optimizer(parameters: Iterable[torch.nn.Parameter], recipe: OptimizerRecipe) -> torch.optim.Optimizer:
    """The optimizer that the recipe names."""
    first, second = recipe.betas
    if recipe.name == "adam":
        return torch.optim.AdamW(parameters, recipe.learning_rate, (first, second), weight_decay=recipe.weight_decay)
    if recipe.name == "soap":
        return SOAP(
            parameters,
            recipe.learning_rate,
            (first, second),
            weight_decay=recipe.weight_decay,
            precondition_frequency=20,
        )
    if recipe.name == "muon":
        weights = list(parameters)
        matrices = {"params": [each for each in weights if each.ndim == 2], "use_muon": True}
        others = {"params": [each for each in weights if each.ndim != 2], "use_muon": False}
        # The adjustment gives its steps the size of Adam's, so one learning rate serves both groups.
        groups: Any = [matrices | {"weight_decay": recipe.weight_decay, "use_adjusted_lr": True}, others]
        return Muon(groups, recipe.learning_rate, momentum=first, adamw_betas=(first, second))
    raise ValueError(f"Unknown optimizer {recipe.name!r}. Choose adam, soap or muon.")


def learning_rate(recipe: OptimizerRecipe, step: int, steps: int) -> float:
    """The learning rate of step `step`, counted from 0, in a run of `steps`."""
    rate = recipe.learning_rate * recipe.decay**step
    if recipe.cooldown:
        rate *= min(1.0, (steps - step) / (recipe.cooldown * steps))
    return max(rate, recipe.min_learning_rate) * min(1.0, (step + 1) / max(recipe.warmup_steps, 1))
