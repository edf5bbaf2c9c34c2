"""A pointer that walks through the text, so that the decoder need not learn to find its place by attention.

A text of n symbols has n + 2 places: the silence before it, the symbols, and the silence after it. Each segment belongs
to one place, and then moves on by 0 to `MAX_MOVE` places. The speech ends when it moves past the last.
"""

import torch
from torch import nn
from torch.nn import functional as F

# Spaces, stress marks and punctuation may take no time, and a few of them can stand in a row.
MAX_MOVE = 4
_LONGEST_STAY = 31
_KERNEL = 5
_DEPTH = 3


class PhonemeTracker(nn.Module):
    """Tells each step which symbol it is on, amid its neighbours, and for how many frames it has been there."""

    def __init__(self, width: int, max_duration: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(_DEPTH + 1))
        self.widen = nn.ModuleList(nn.Linear(_KERNEL * width, width) for _ in range(_DEPTH))
        self.narrow = nn.ModuleList(nn.Linear(width, width) for _ in range(_DEPTH))
        self.project = nn.Linear(width, width)
        self.hear = nn.Linear(width, width)
        self.embed_stays = nn.Embedding(_LONGEST_STAY + 1, width)
        self.head = nn.Linear(width, max_duration * (MAX_MOVE + 1))

    def read(self, embeddings: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """`(batch, places, hidden)` embeddings of `places_of`, each mixed with its neighbours. Padding becomes 0."""
        hidden, mask = embeddings, mask[..., None]
        for norm, widen, narrow in zip(self.norms, self.widen, self.narrow, strict=False):
            windows = F.pad(norm(hidden) * mask, (0, 0, _KERNEL // 2, _KERNEL // 2)).unfold(1, _KERNEL, 1)
            hidden = hidden + narrow(F.gelu(widen(windows.flatten(2))))
        return self.project(self.norms[-1](hidden)) * mask

    def guide(self, places: torch.Tensor, moves: torch.Tensor, durations: torch.Tensor) -> torch.Tensor:
        """`(batch, steps + 1, hidden)`: the state before and after each of the `(batch, steps)` moves."""
        moves, frames = F.pad(moves, (1, 0)), F.pad(durations, (1, 0)).cumsum(-1)
        stays = frames - (frames * (moves > 0)).cummax(-1).values
        rows = torch.arange(len(places), device=places.device)[:, None]
        here = places[rows, moves.cumsum(-1).clamp(max=places.shape[1] - 1)]
        return here + self.embed_stays(stays.clamp(max=_LONGEST_STAY))

    def predict(self, hidden: torch.Tensor) -> torch.Tensor:
        """`(..., max_duration, MAX_MOVE + 1)` logits of the move, for each duration that the segment may get."""
        return self.head(hidden).unflatten(-1, (-1, MAX_MOVE + 1))


def places_of(input_ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`(batch, symbols + 3)` ids and their mask. Id 0 is the silences', and the last column is always padding."""
    # A stable sort moves padding from either side to the right.
    ids = (input_ids * mask).gather(-1, mask.argsort(dim=-1, descending=True, stable=True))
    ids = F.pad(ids, (1, 2))
    return ids, torch.arange(ids.shape[1], device=ids.device) < mask.sum(-1, keepdim=True) + 2
