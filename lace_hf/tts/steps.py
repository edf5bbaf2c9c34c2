"""What goes into the model's steps, and what comes out."""

from typing import Any, NamedTuple

import torch


class Prompt(NamedTuple):
    """What stays the same through an utterance.

    Attributes:
        embeddings, mask: `(batch, positions, hidden)` and `(batch, positions)`, which come before the first step.
        codewords: With `tie_codewords`, those of `scaled_codewords`.
        places: With `track_phonemes`, `(batch, places, hidden)` of the text and the voice.
    """

    embeddings: torch.Tensor
    mask: torch.Tensor
    codewords: Any
    places: Any

    def joined(self, other: "Prompt") -> "Prompt":
        """The items of both, in one batch."""
        places = None if self.places is None else torch.cat([self.places, other.places])
        embeddings, mask = torch.cat([self.embeddings, other.embeddings]), torch.cat([self.mask, other.mask])
        return Prompt(embeddings, mask, self.codewords, places)


class Logits(NamedTuple):
    """The logits of `(batch, steps)`, as in `LaceTTSOutput`."""

    codes: torch.Tensor
    durations: torch.Tensor
    moves: torch.Tensor | None

    def guided(self, scale: float) -> "Logits":
        """Classifier-free guidance of the codes. The batch is the items, and then the same with blank texts."""
        own, blank = self.codes.float().log_softmax(-1).chunk(2)
        moves = None if self.moves is None else self.moves[: len(own)]
        return Logits(blank + scale * (own - blank), self.durations[: len(own)], moves)
