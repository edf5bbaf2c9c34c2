"""The TTS model's objective."""

import torch
from torch.nn import functional as F

from .delay import apply_delay

IGNORED = -100


def code_loss(logits: torch.Tensor, labels: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """The mean cross-entropy of `(batch, layers, segments)` labels, and of the end token after `(batch,)` `lengths`."""
    targets = apply_delay(labels, lengths, IGNORED, IGNORED)[..., : logits.shape[1]].transpose(0, 1)
    targets[0, torch.arange(len(lengths)), lengths] = logits.shape[-1] - 1
    # Tied heads lay their logits out layer by layer, so this order spares them a copy.
    return F.cross_entropy(logits.permute(2, 0, 1, 3).flatten(0, 2).float(), targets.flatten(), ignore_index=IGNORED)


def focal_loss(logits: torch.Tensor, targets: torch.Tensor, gamma: float) -> torch.Tensor:
    """The mean over `(n, choices)` logits and `(n,)` targets, or 0 of none. A `gamma` of 0 is the cross-entropy."""
    surprise = F.cross_entropy(logits.float(), targets, reduction="none")
    # The floor keeps the gradient finite for an exponent under 1.
    doubt = (-torch.expm1(-surprise)).clamp(min=1e-12)
    return (doubt**gamma * surprise).sum() / max(len(targets), 1)
