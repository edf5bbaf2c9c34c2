"""The TTS model's objective."""

from typing import Any

import torch
from torch.nn import functional as F

from .configuration_lace_tts import LaceTTSConfig
from .delay import apply_delay
from .steps import Logits

IGNORED = -100


def speech_losses(
    logits: Logits, labels: torch.Tensor, durations: torch.Tensor, moves: torch.Tensor, config: LaceTTSConfig
) -> dict[str, Any]:
    """The losses of `LaceTTSOutput`. `durations` and `moves` are `(batch, segments)`, and may have more padding."""
    first_labels = F.pad(labels[:, 0], (0, durations.shape[1] - labels.shape[-1]))
    timed = ((durations > 0) & (first_labels != IGNORED)).nonzero(as_tuple=True)
    wanted = durations[timed] - 1
    terms = {
        "code_loss": _code_loss(logits.codes, labels, (durations > 0).sum(-1)),
        "duration_loss": _focal_loss(logits.durations[timed], wanted, config.focal_gamma),
    }
    if logits.moves is not None:
        terms["move_loss"] = _focal_loss(logits.moves[*timed, wanted], moves[timed], gamma=0)
    weights = {"duration_loss": config.duration_loss_weight}
    return terms | {"loss": sum(weights.get(name, 1) * term for name, term in terms.items())}


def _code_loss(logits: torch.Tensor, labels: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """The mean cross-entropy of `(batch, layers, segments)` labels, and of the end token after `(batch,)` `lengths`."""
    targets = apply_delay(labels, lengths, IGNORED, IGNORED)[..., : logits.shape[1]].transpose(0, 1)
    targets[0, torch.arange(len(lengths)), lengths] = logits.shape[-1] - 1
    # Tied heads lay their logits out layer by layer, so this order spares them a copy.
    return F.cross_entropy(logits.permute(2, 0, 1, 3).flatten(0, 2).float(), targets.flatten(), ignore_index=IGNORED)


def _focal_loss(logits: torch.Tensor, targets: torch.Tensor, gamma: float) -> torch.Tensor:
    """The mean over `(n, choices)` logits and `(n,)` targets, or 0 of none. A `gamma` of 0 is the cross-entropy."""
    surprise = F.cross_entropy(logits.float(), targets, reduction="none")
    # The floor keeps the gradient finite for an exponent under 1.
    doubt = (-torch.expm1(-surprise)).clamp(min=1e-12)
    return (doubt**gamma * surprise).sum() / max(len(targets), 1)
