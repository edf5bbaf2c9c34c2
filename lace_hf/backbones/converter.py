"""What a converter of published checkpoints is and gives, and what those of transformers' own codecs share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..hub.source import Source


class Converted(NamedTuple):
    """Fields of `LaceCodecConfig`, and the state dict of its backbone."""

    config: dict[str, Any]
    weights: dict[str, torch.Tensor]


class Reader(NamedTuple):
    """One kind of published checkpoint.

    Attributes:
        description: What it reads, for the error that lists the supported codecs.
        read: Converts a source of this kind.
        convert_model: Converts a live model of transformers, if it has this kind.
    """

    description: str
    read: Callable[[Source], Converted]
    convert_model: Callable[[Any], Converted] | None = None


class UnsupportedCodec(ValueError):
    """A codec that no backbone can run."""


def codebook_weights(embeds: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """The state of `EuclideanCodebook` layers with these codewords.

    Stored counts belong to another batch size, and may be zero. Even usage keeps every codeword alive and steady.
    """
    weights = {f"codebooks.{layer}.embed": embed for layer, embed in enumerate(embeds)}
    return weights | {f"codebooks.{layer}.usage": torch.ones(len(embed)) for layer, embed in enumerate(embeds)}


def network_weights(model: PreTrainedModel, unused: tuple[str, ...] = ("quantizer",)) -> dict[str, torch.Tensor]:
    """All but the `unused` modules, as the `network` of a backbone."""
    state = model.state_dict()
    return {f"network.{name}": tensor for name, tensor in state.items() if name.split(".")[0] not in unused}


def pick_fields(config: PreTrainedConfig, names: tuple[str, ...]) -> dict[str, Any]:
    """These fields, as JSON would give them back."""
    values = {name: getattr(config, name) for name in names}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
