"""`text_dropout` and `guidance_scale`: classifier-free guidance of the codes by the text.

In guided generation, the batch is the items and then the same items with blank texts.
"""

import torch
from torch import nn

from ..steps import Logits, Prompt


class TextDropout(nn.Module):
    """In training, picks a `share` of the utterances whose text is to be blank. The paper's share is 0."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, batch_size: int) -> torch.Tensor:
        """`(batch,)`: whether each item keeps its text."""
        return torch.rand(batch_size) >= self.share if self.training else torch.ones(batch_size, dtype=torch.bool)


def join_prompts(own: Prompt, blank: Prompt) -> Prompt:
    """The items of both, in one batch."""
    for_aids = {name: torch.cat([kept, blank.for_aids[name]]) for name, kept in own.for_aids.items()}
    embeddings, mask = torch.cat([own.embeddings, blank.embeddings]), torch.cat([own.mask, blank.mask])
    return Prompt(embeddings, mask, own.codewords, for_aids)


def apply_guidance(logits: Logits, scale: float) -> Logits:
    """The items' own logits, with those of the codes pushed away from the blank texts'."""
    own, blank = logits.codes.float().log_softmax(-1).chunk(2)
    moves = None if logits.moves is None else logits.moves[: len(own)]
    return Logits(blank + scale * (own - blank), logits.durations[: len(own)], moves)
