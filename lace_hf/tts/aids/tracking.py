"""`track_phonemes`: a pointer walks through the text, so the decoder need not learn to find its place by attention.

A text of n symbols has n + 2 places: the silence before it, the symbols, and the silence after it. Each segment belongs
to one place, and then moves on by 0 to `MAX_MOVE` places. The speech ends when it moves past the last.
"""

import torch
from torch import nn
from torch.nn import functional as F

from ..configuration_lace_tts import LaceTTSConfig
from ..losses import Targets, focal_loss
from ..steps import Logits, Prompt, PromptParts
from .base import Aid

# Spaces, stress marks and punctuation may take no time, and a few of them can stand in a row.
MAX_MOVE = 4
_LONGEST_STAY = 31
_KERNEL = 5
_DEPTH = 3


class PhonemeTracker(Aid):
    """Tells each step which symbol it is on and for how many frames it has stayed there, and predicts the next move.

    The text and the reference leave the prompt. Each step gets its symbol, encoded amid its neighbours, and the mean of
    the reference.
    """

    def __init__(self, config: LaceTTSConfig) -> None:
        super().__init__()
        width, max_duration = config.hidden_size, config.codec_config.options().max_duration
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(_DEPTH + 1))
        self.widen = nn.ModuleList(nn.Linear(_KERNEL * width, width) for _ in range(_DEPTH))
        self.narrow = nn.ModuleList(nn.Linear(width, width) for _ in range(_DEPTH))
        self.project = nn.Linear(width, width)
        # It projects the reference's mean. Saved weights have it under this name.
        self.hear = nn.Linear(width, width)
        self.embed_stays = nn.Embedding(_LONGEST_STAY + 1, width)
        self.head = nn.Linear(width, max_duration * (MAX_MOVE + 1))

    def edit_prompt(self, prompt: Prompt, parts: PromptParts) -> Prompt:
        ids, is_place = _with_silences(parts.input_ids, parts.text_mask)
        mask = parts.voice_mask
        mean = (parts.voice * mask[..., None]).sum(1, True) / mask.sum(1).clamp(min=1)[:, None, None]
        # With no text in the prompt, its mark is free to stand for "no reference".
        voice = torch.where(mask.any(1)[:, None, None], self.hear(mean), parts.text_mark)
        for_aids = prompt.for_aids | {"places": self._encode_text(parts.embed_text(ids), is_place) + voice}
        return prompt._replace(embeddings=parts.voice_mark, mask=prompt.mask[:, :1], for_aids=for_aids)

    def check_speech(self, durations: torch.Tensor, moves: torch.Tensor | None) -> None:
        if moves is None or moves.shape != durations.shape or ((moves < 0) | (moves > MAX_MOVE)).any():
            raise ValueError(
                f"This model tracks phonemes, so speech needs phoneme_moves: (batch, segments), from 0 to {MAX_MOVE}. "
                "`generate` returns them, and training/tts/aligner.py finds them for recorded speech."
            )

    def hints(self, prompt: Prompt, durations: torch.Tensor, moves: torch.Tensor | None) -> list[torch.Tensor]:
        """The place that the speech has reached, and how long it has been there."""
        places = prompt.for_aids["places"]
        moves, frames = F.pad(_segment_moves(moves, durations), (1, 0)), F.pad(durations, (1, 0)).cumsum(-1)
        stays = frames - (frames * (moves > 0)).cummax(-1).values
        rows = torch.arange(len(places), device=places.device)[:, None]
        here = places[rows, moves.cumsum(-1).clamp(max=places.shape[1] - 1)]
        return [here + self.embed_stays(stays.clamp(max=_LONGEST_STAY))]

    def predict(self, hidden: torch.Tensor, codes: torch.Tensor, code_logits: torch.Tensor) -> dict[str, torch.Tensor]:
        """`(batch, steps, max_duration, MAX_MOVE + 1)` logits of the move, for each duration that a segment may get."""
        return {"moves": self.head(hidden).unflatten(-1, (-1, MAX_MOVE + 1))}

    def losses(self, logits: Logits, targets: Targets) -> dict[str, torch.Tensor]:
        assert logits.moves is not None
        segments, moves = targets.labelled_segments(), _segment_moves(targets.moves, targets.durations)
        given_duration = logits.moves[*segments, targets.durations[segments] - 1]
        return {"move_loss": focal_loss(given_duration, moves[segments], gamma=0)}

    def _encode_text(self, embeddings: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """`(batch, places, hidden)` embeddings, each mixed with its neighbours by convolutions. Padding becomes 0."""
        hidden, mask = embeddings, mask[..., None]
        for norm, widen, narrow in zip(self.norms, self.widen, self.narrow, strict=False):
            windows = F.pad(norm(hidden) * mask, (0, 0, _KERNEL // 2, _KERNEL // 2)).unfold(1, _KERNEL, 1)
            hidden = hidden + narrow(F.gelu(widen(windows.flatten(2))))
        return self.project(self.norms[-1](hidden)) * mask


def _segment_moves(moves: torch.Tensor | None, durations: torch.Tensor) -> torch.Tensor:
    """`moves` in the shape of `durations`, with 0 for padding. Only speech of no segments comes without any."""
    if moves is None:
        return torch.zeros_like(durations)
    return F.pad(moves.to(durations), (0, durations.shape[1] - moves.shape[1])) * durations.sign()


def _with_silences(input_ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`(batch, symbols + 3)` ids and their mask. Id 0 is the silences', and the last column is always padding."""
    # A stable sort moves padding from either side to the right.
    ids = (input_ids * mask).gather(-1, mask.argsort(dim=-1, descending=True, stable=True))
    ids = F.pad(ids, (1, 2))
    return ids, torch.arange(ids.shape[1], device=ids.device) < mask.sum(-1, keepdim=True) + 2
