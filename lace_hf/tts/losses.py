"""The TTS model's objective."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from .delay import apply_delay
from .steps import Logits

IGNORED = -100


class Targets(NamedTuple):
    """The speech that is to be predicted.

    Attributes:
        labels: `(batch, layers, segments)` codes, or `IGNORED`.
        durations: `(batch, segments)`, which may have more padding.
        moves: The `phoneme_moves` of `forward`.
    """

    labels: torch.Tensor
    durations: torch.Tensor
    moves: torch.Tensor | None

    def labelled_segments(self) -> tuple[torch.Tensor, ...]:
        """The item and the index of each segment whose first code has a label."""
        first_labels = F.pad(self.labels[:, 0], (0, self.durations.shape[1] - self.labels.shape[-1]))
        return ((self.durations > 0) & (first_labels != IGNORED)).nonzero(as_tuple=True)


def speech_losses(logits: Logits, targets: Targets, focal_gamma: float, layer_decay: float) -> dict[str, torch.Tensor]:
    """The paper's two terms: the codes' cross-entropy and the durations' focal loss."""
    segments = targets.labelled_segments()
    return {
        "code_loss": _code_loss(logits.codes, targets.labels, (targets.durations > 0).sum(-1), layer_decay),
        "duration_loss": focal_loss(logits.durations[segments], targets.durations[segments] - 1, focal_gamma),
    }


def _code_loss(logits: torch.Tensor, labels: torch.Tensor, lengths: torch.Tensor, layer_decay: float) -> torch.Tensor:
    """The mean cross-entropy of `(batch, layers, segments)` labels, and of the end token after `(batch,)` `lengths`."""
    targets = apply_delay(labels, lengths, IGNORED, IGNORED)[..., : logits.shape[1]].transpose(0, 1)
    targets[0, torch.arange(len(lengths)), lengths] = logits.shape[-1] - 1
    # Tied heads lay their logits out layer by layer, so this order spares them a copy.
    by_layer = logits.permute(2, 0, 1, 3).flatten(0, 2).float()
    losses = F.cross_entropy(by_layer, targets.flatten(), ignore_index=IGNORED, reduction="none").view(targets.shape)
    weights = layer_decay ** torch.arange(len(targets), device=logits.device)[:, None, None] * (targets != IGNORED)
    return (weights * losses).sum() / weights.sum()


def focal_loss(logits: torch.Tensor, targets: torch.Tensor, gamma: float) -> torch.Tensor:
    """The mean over `(n, choices)` logits and `(n,)` targets, or 0 of none. A `gamma` of 0 is the cross-entropy."""
    cross_entropy = F.cross_entropy(logits.float(), targets, reduction="none")
    # The floor keeps the gradient finite for an exponent under 1.
    miss_chance = (-torch.expm1(-cross_entropy)).clamp(min=1e-12)
    return (miss_chance**gamma * cross_entropy).sum() / max(len(targets), 1)
