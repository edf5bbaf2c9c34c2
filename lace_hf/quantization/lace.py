"""LACE, as in section III of the paper: the layer-wise loop, the boundary anchor and union alignment.

A batch is packed: its items lie end to end, so a residual is `(frames, dim)` and nothing here sees padding. The ways
to choose one layer's boundaries are in `dp.py`, which has the paper's dynamic programme, and in `similarity.py`.
The paper's method is therefore `segmenter="dp"`, and not the default, `"joint"`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .codebooks import Codebook
from .dp import cheapest_ends, segment_dp, segment_joint
from .options import Options
from .segments import (
    Bools,
    CodeScorer,
    Floats,
    Ints,
    Plan,
    Segmenter,
    Segments,
    best_codes,
    expand,
    pool,
    segment_counts,
    to_durations,
    unpool,
)
from .similarity import segment_cosine, segment_density

SEGMENTERS: dict[str, Segmenter] = {
    "joint": segment_joint,
    "dp": segment_dp,
    "cosine": segment_cosine,
    "density": segment_density,
}


class Layer(NamedTuple):
    """One layer's `(segments,)` codes and durations. `ends` is `(frames,)`, and true at each segment's last frame."""

    codes: torch.Tensor
    durations: torch.Tensor
    ends: Bools


def quantize_layers(
    latents: torch.Tensor, codebooks: Sequence[Codebook], segmenter: "LayerSegmenter", earlier: Sequence[Bools] = ()
) -> list[Layer]:
    """Each layer segments what the layers before it left, gives each segment's mean a code, and subtracts that.

    This is layer-wise compression (section III-A). At layer l, `residual` is the paper's Rˡ and `ends` marks its Bˡ.
    `earlier` has the ends of any layers before these.
    """
    residual = latents.clone()
    layers: list[Layer] = []
    for codebook in codebooks:
        segments = segmenter.segment(residual, codebook, [*earlier, *(layer.ends for layer in layers)])
        durations = to_durations(segments.ends, residual.device)
        if segments.scores is None:
            codes = best_codes(codebook.scores(pool(residual, durations)))
        else:  # Scores are affine, so a mean's scores are the mean of its frames' scores.
            codes = best_codes(pool(segments.scores, durations))
        residual -= unpool(codebook.decode(codes), durations, len(residual))
        layers.append(Layer(codes, durations, segments.ends))
    return layers


@dataclass(frozen=True)
class LayerSegmenter:
    """Chooses each layer's segments as the options say, for a packed batch.

    Attributes:
        lengths: `(batch,)` frames per item.
        rates: `(layers,)` or `(layers, batch)` compression rates, in place of the options' control.
        penalties: `(batch,)` rate penalties, in place of the options' control.
        weights: `(frames,)`, how much each frame's error counts for the `joint` segmenter.
    """

    options: Options
    lengths: Ints
    rates: Floats | None = None
    penalties: Floats | None = None
    weights: torch.Tensor | None = None

    def segment(self, residual: torch.Tensor, codebook: CodeScorer, earlier: Sequence[Bools]) -> Segments:
        """The next layer's segments, given its `(frames, dim)` residual and the ends of the layers before it."""
        return segment_layer(residual, codebook, self.plan(earlier))

    def plan(self, earlier: Sequence[Bools]) -> Plan:
        """Where the next layer's segments may end, and how many it wants or what each one costs."""
        options = self.options
        rate, threshold = self._control(len(earlier))
        anchors = allowed_ends(earlier, options, self.lengths.sum())
        counts = segment_counts(rate, self.lengths, options.max_duration)
        return Plan(self.lengths, anchors, counts, options.max_duration, threshold, vars(options), self.weights)

    def merges(self, layer: int) -> bool:
        """Whether this layer chooses segments. If not, it ends one wherever it may."""
        return layer >= self.options.full_rate_layers and (layer == 0 or self.options.layerwise)

    def _control(self, layer: int) -> tuple[Floats | float, Floats | float | None]:
        """A layer's rate, and the threshold that takes its place if there is one."""
        if not self.merges(layer):
            return 1.0, None
        if self.penalties is not None:
            return 1.0, self.penalties.repeat(self.lengths)
        if self.rates is not None:
            return self.rates[layer], None
        if self.options.threshold is not None:
            return 1.0, self.options.threshold
        return self.options.rates[layer], None


def segment_layer(residual: torch.Tensor, codebook: CodeScorer, plan: Plan, before: Segments | None = None) -> Segments:
    """Run the options' segmenter on a plan. If it has run `before` with other counts, its costs serve again."""
    if before is not None and before.costs is not None:
        return before._replace(ends=cheapest_ends(before.costs, plan))
    if plan.threshold is None and (plan.counts >= plan.count(plan.anchors)).all():
        return Segments(plan.anchors)
    name = plan.options["segmenter"]
    if name == "joint" and not plan.options["layerwise"]:
        name = "dp"  # Shared segments serve all layers, so the first layer's codewords must not decide them.
    return SEGMENTERS[name](residual, plan, codebook)


def allowed_ends(earlier: Sequence[Bools], options: Options, num_frames: int) -> Bools:
    """The boundary anchor (section III-C): past layer l*, a segment may end only where a layer up to l* ends one.

    Single compression, the paper's baseline, is anchored on the first layer.
    """
    anchor = options.free_layers if options.layerwise else 1
    return np.ones(num_frames, bool) if len(earlier) < anchor else np.any(earlier[:anchor], 0)


def align(codes: torch.Tensor, durations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Union alignment (section III-B) of one item: split every layer at the boundaries of all layers.

    Takes codes and durations of shape `(layers, segments)`, and returns both as `(layers, aligned segments)`.
    """
    stops = durations.cumsum(-1).unique()
    shared = stops.diff(prepend=stops.new_zeros(1))
    return expand(codes, durations)[:, stops - 1], shared.repeat(len(codes), 1)
