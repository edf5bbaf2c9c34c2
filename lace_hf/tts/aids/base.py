"""The points at which an aid joins the paper's model."""

import torch
from torch import nn

from ..losses import Targets
from ..steps import Logits, Prompt, PromptParts


class Aid(nn.Module):
    """An addition to the paper's model, which calls these methods in this order. By default they change nothing.

    `durations` are `(batch, segments)`, and `moves` are the `phoneme_moves` of `forward` or those generated so far.
    """

    def edit_prompt(self, prompt: Prompt, parts: PromptParts) -> Prompt:
        """The prompt to use in place of `prompt`, which was made of `parts`."""
        return prompt

    def check_speech(self, durations: torch.Tensor, moves: torch.Tensor | None) -> None:
        """Raise a `ValueError` if the speech given to `forward` lacks what the aid needs."""

    def hints(self, prompt: Prompt, durations: torch.Tensor, moves: torch.Tensor | None) -> list[torch.Tensor]:
        """`(batch, segments + 1, hidden)` to add to the inputs: before the first segment, and after each."""
        return []

    def predict(self, hidden: torch.Tensor, codes: torch.Tensor, code_logits: torch.Tensor) -> dict[str, torch.Tensor]:
        """Fields of `Logits` to add or replace, given the steps' states and input `codes`. It must compile whole."""
        return {}

    def losses(self, logits: Logits, targets: Targets) -> dict[str, torch.Tensor]:
        """Terms to add to the loss, by their names in `LaceTTSOutput`."""
        return {}
