"""The phoneme-tracking architecture (`track_phonemes`): a monotonic alignment in place of attention to the text.

As in a left-to-right HMM, a text of n symbols has n + 2 states: the silence before it, the symbols, and the silence
after it. Each segment belongs to one state, and is followed by a transition of 0 to `MAX_MOVE` states, where 0 is a
self-loop. The speech ends when it leaves the last state. `forward` and `generate` call the transitions `phoneme_moves`.
"""

import torch
from torch import nn
from torch.nn import functional as F

from .sequences import stable_order, take_rows

# Spaces, stress marks and punctuation may take no time, and a few of them can stand in a row.
MAX_MOVE = 4
_MAX_FRAMES_IN_STATE = 31
_KERNEL = 5
_DEPTH = 3


class PhonemeTracker(nn.Module):
    """Conditions each step on its state and on the frames spent there, and predicts the next transition.

    A state is its symbol, encoded amid its neighbours, plus the mean of the reference.
    """

    def __init__(self, width: int, max_duration: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(_DEPTH + 1))
        self.widen = nn.ModuleList(nn.Linear(_KERNEL * width, width) for _ in range(_DEPTH))
        self.narrow = nn.ModuleList(nn.Linear(width, width) for _ in range(_DEPTH))
        self.project = nn.Linear(width, width)
        # These two project the reference's mean and embed the frames spent in a state. Saved weights fix their names.
        self.hear = nn.Linear(width, width)
        self.embed_stays = nn.Embedding(_MAX_FRAMES_IN_STATE + 1, width)
        self.head = nn.Linear(width, max_duration * (MAX_MOVE + 1))

    def encode_text(self, embeddings: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """`(batch, states, hidden)` embeddings, each mixed with its neighbours by convolutions. Padding becomes 0."""
        hidden = embeddings
        mask = mask[..., None]
        for norm, widen, narrow in zip(self.norms, self.widen, self.narrow, strict=False):
            windows = F.pad(norm(hidden) * mask, (0, 0, _KERNEL // 2, _KERNEL // 2)).unfold(1, _KERNEL, 1)
            hidden = hidden + narrow(F.gelu(widen(windows.flatten(2))))
        return self.project(self.norms[-1](hidden)) * mask

    def encode_voice(self, embeddings: torch.Tensor, mask: torch.Tensor, default: torch.Tensor) -> torch.Tensor:
        """The reference's `(batch, segments, hidden)` embeddings as `(batch, 1, hidden)`, or `default` without any."""
        mean = (embeddings * mask[..., None]).sum(1, True) / mask.sum(1).clamp(min=1)[:, None, None]
        return torch.where(mask.any(1)[:, None, None], self.hear(mean), default)

    def forward(self, states: torch.Tensor, durations: torch.Tensor, transitions: torch.Tensor) -> torch.Tensor:
        """The `(batch, segments + 1, hidden)` conditioning before the first segment and after each.

        `states` are `(batch, states, hidden)`. `durations` are `(batch, segments)`, and may have more padding than
        `transitions`.
        """
        transitions = F.pad(transitions, (1, durations.shape[1] - transitions.shape[1]))
        frames = F.pad(durations, (1, 0)).cumsum(-1)
        entered_at = frames.masked_fill(transitions == 0, 0).cummax(-1).values
        return self.condition(states, transitions.cumsum(-1), frames - entered_at)

    def condition(self, states: torch.Tensor, indices: torch.Tensor, frames: torch.Tensor) -> torch.Tensor:
        """The `(batch, steps, hidden)` conditioning after `(batch, steps)` `frames` in the states at `indices`."""
        current = take_rows(states, indices.clamp(max=states.shape[1] - 1))
        return current + self.embed_stays(frames.clamp(max=_MAX_FRAMES_IN_STATE))

    def predict(self, hidden: torch.Tensor) -> torch.Tensor:
        """`(batch, steps, max_duration, MAX_MOVE + 1)` logits of the transition, given each possible duration."""
        return self.head(hidden).unflatten(-1, (-1, MAX_MOVE + 1))


def with_silences(
    symbols: torch.Tensor, mask: torch.Tensor, silence: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The states' `(batch, symbols + 3, hidden)` embeddings and their mask, whose last column is always padding.

    `symbols` are `(batch, symbols, hidden)`, and `silence` is `(batch, 1, hidden)`.
    """
    # Padding moves from either side to the right.
    order = stable_order(1 - mask)
    rows = F.pad((order + 1) * mask.gather(1, order), (1, 2))
    states = take_rows(torch.cat([silence, symbols], 1), rows)
    return states, torch.arange(rows.shape[1], device=rows.device) < mask.sum(-1, keepdim=True) + 2


def checked_transitions(moves: torch.Tensor | None, durations: torch.Tensor) -> torch.Tensor:
    """The `phoneme_moves` of `forward`, on the device of the `(batch, segments)` `durations` and with 0 for padding."""
    if moves is None or moves.shape != durations.shape or ((moves < 0) | (moves > MAX_MOVE)).any():
        raise ValueError(
            f"This model tracks phonemes, so speech needs phoneme_moves: (batch, segments), from 0 to {MAX_MOVE}. "
            "`generate` returns them, and lace_hf.LaceTTSCollator finds them for recorded speech."
        )
    return moves.to(durations) * durations.sign()
