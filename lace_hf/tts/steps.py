"""What goes into the model's steps, and what comes out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Reference = tuple[torch.Tensor, torch.Tensor] | None
"""Aligned `(batch, layers, segments)` codes and `(batch, segments)` durations."""


class PromptParts(NamedTuple):
    """What a prompt is made of. Embeddings are `(batch, positions, hidden)`, and ids and masks `(batch, positions)`.

    Attributes:
        voice_mark, text_mark: The embeddings, of one position each, that announce the reference and the text.
        voice, voice_mask: The embedded reference. It may have no positions.
        input_ids, text_mask: The phonemes.
        embed_text: Phoneme ids to embeddings, which are zeros for an item whose text is blank.
    """

    voice_mark: torch.Tensor
    voice: torch.Tensor
    voice_mask: torch.Tensor
    text_mark: torch.Tensor
    input_ids: torch.Tensor
    text_mask: torch.Tensor
    embed_text: Callable[[torch.Tensor], torch.Tensor]


class Prompt(NamedTuple):
    """What stays the same through an utterance.

    Attributes:
        embeddings, mask: `(batch, positions, hidden)` and `(batch, positions)`, which come before the first step.
        codewords: The result of `CodeLayers.prepare`.
        for_aids: `(batch, ...)` tensors that aids keep for the steps, by name.
    """

    embeddings: torch.Tensor
    mask: torch.Tensor
    codewords: Any
    for_aids: dict[str, torch.Tensor]


class Steps(NamedTuple):
    """The decoder's inputs after the prompt. Each step is given what the step before it predicted.

    Attributes:
        codes: `(batch, layers, steps)` in the delay pattern. They may start some steps before the others.
        durations: `(batch, steps)` in frames, and 0 before the first segment and after the last.
        hints: The `(batch, steps, hidden)` embeddings that aids add.
    """

    codes: torch.Tensor
    durations: torch.Tensor
    hints: list[torch.Tensor]


class Logits(NamedTuple):
    """The logits of `(batch, steps)`, as in `LaceTTSOutput`."""

    codes: torch.Tensor
    durations: torch.Tensor
    moves: torch.Tensor | None = None
