"""A beam search over a stack's codes, through merged layers too.

Each frame keeps several candidates: the residuals of different choices of codes so far. A code's score at a frame
is that of the candidate that suits it best, and segments are chosen on those scores. A segment of several frames gives
all their candidates its one code. In a segment of one frame, the candidates branch and the best go on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .codebooks import Codebook
from .lace import Layer, LayerSegmenter
from .segments import Bools, best_codes, pool, to_durations, unpool

# Candidates are scored this many at a time, so that their scores stay in the cache.
_ROWS = 256


def search_layers(
    latents: torch.Tensor, codebooks: Sequence[Codebook], segmenter: LayerSegmenter, earlier: Sequence[Bools]
) -> list[Layer]:
    """`quantize_layers`, but the codes are settled only after the last layer."""
    beam = Beam(latents, segmenter.options.beam_size)
    layer_ends: list[Bools] = []
    layer_durations = []
    for codebook in codebooks:
        choices = beam.choices(codebook)
        ends = segmenter.segment(beam.best_residuals(), choices, [*earlier, *layer_ends]).ends
        durations = to_durations(ends, latents.device)
        beam.advance(codebook, choices, durations)
        layer_ends.append(ends)
        layer_durations.append(durations)
    rows = zip(beam.best_codes(), layer_durations, layer_ends, strict=True)
    return [Layer(frame_codes[durations.cumsum(0) - 1], durations, ends) for frame_codes, durations, ends in rows]


class Choices(NamedTuple):
    """What one layer offers a beam. It stands in for the codebook before a segmenter.

    Attributes:
        best_scores: `(frames, size)`: minus half the least squared error that each code leaves any candidate.
        parents, codes: `(frames, beam)`: the best pairs of a candidate and a code, the best first.
    """

    best_scores: torch.Tensor
    parents: torch.Tensor
    codes: torch.Tensor

    def scores(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.best_scores

    def gains(self, vectors: torch.Tensor) -> None:
        return None


class Beam:
    """The candidates for `(frames, dim)` vectors, at most `size` for each frame."""

    def __init__(self, vectors: torch.Tensor, size: int) -> None:
        self.size = size
        self.residuals = vectors[:, None]
        self.codes = vectors.new_zeros(len(vectors), 1, 0, dtype=torch.long)
        self._frames = torch.arange(len(vectors), device=vectors.device)

    def choices(self, codebook: Codebook) -> Choices:
        """Score the next layer's codes."""
        frames = max(_ROWS // self.residuals.shape[1], 1) if self.residuals.is_cpu else 16 * _ROWS // self.size
        parts = [_choices(part, codebook, self.size) for part in self.residuals.split(frames)]
        return Choices(*map(torch.cat, zip(*parts, strict=True)))

    def advance(self, codebook: Codebook, choices: Choices, durations: torch.Tensor) -> None:
        """Take the layer, with segments of these `(segments,)` durations."""
        segment_codes = best_codes(pool(choices.best_scores, durations))
        shared = unpool(segment_codes, durations, len(self._frames))
        is_merged = unpool(durations > 1, durations, len(self._frames))
        self.take(codebook, choices, shared.where(is_merged, -1))

    def take(self, codebook: Codebook, choices: Choices, shared: torch.Tensor) -> None:
        """Give all candidates of each frame its `(frames,)` shared code. Where that is -1, they branch."""
        is_merged = shared[:, None] >= 0
        # While the beam is still filling, a merged frame repeats its candidates.
        kept = torch.arange(choices.codes.shape[1], device=shared.device) % self.residuals.shape[1]
        parents = self._frames[:, None], torch.where(is_merged, kept, choices.parents)
        codes = torch.where(is_merged, shared[:, None], choices.codes)
        self.residuals = self.residuals[parents] - codebook.decode(codes)
        self.codes = torch.cat([self.codes[parents], codes[..., None]], -1)

    def best_residuals(self) -> torch.Tensor:
        """`(frames, dim)`, of each frame's best candidate."""
        return self.residuals[self._best()]

    def best_codes(self) -> torch.Tensor:
        """`(layers, frames)`, of each frame's best candidate."""
        return self.codes[self._best()].T

    def _best(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._frames, torch.linalg.vector_norm(self.residuals, dim=-1).argmin(1)


def _choices(residuals: torch.Tensor, codebook: Codebook, size: int) -> Choices:
    """For `(frames, candidates, dim)` residuals."""
    rows = residuals.flatten(0, 1)
    gains = codebook.gains(rows)
    if gains is None:
        gains = codebook.scores(rows)
    errors = residuals.square().sum(-1)
    # A repeated candidate would fill the beam with copies of its branches. Errors alone may be equal by rounding.
    keys = torch.stack([errors, residuals[..., 0]], -1)
    is_repeat = (keys[:, :, None] == keys[:, None]).all(-1).tril(-1).any(-1)
    pair_scores = gains.unflatten(0, errors.shape).sub_(errors.masked_fill(is_repeat, torch.inf)[..., None] / 2)
    best_scores = pair_scores.amax(1)
    # The best pairs can only have the best codes, and searching those alone is several times faster.
    shortlist = best_scores.topk(min(size, best_scores.shape[1])).indices
    pairs = pair_scores.gather(2, shortlist[:, None].expand(-1, errors.shape[1], -1)).flatten(1)
    best = pairs.topk(min(size, pairs.shape[1])).indices
    return Choices(best_scores, best // shortlist.shape[1], shortlist.gather(1, best % shortlist.shape[1]))
