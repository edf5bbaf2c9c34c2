"""Where each layer's segments end."""

import numpy as np
import torch

from ..segmentation import SEGMENTERS, Plan, Segments, segment_counts
from ..segmentation.plan import Bools, CodeScorer, Floats, Ints, cap_durations
from .budget import Budget
from .options import Options


class Boundaries:
    """Segments one packed batch layer after layer, and keeps what the earlier layers impose on the later ones.

    Args:
        lengths: `(batch,)` frames per item.
        rates: `(layers, batch)` compression rates, in place of the options' rates or threshold.
        budget: For a batch of one, the bits that all layers together must fit.
    """

    def __init__(
        self, lengths: Ints, options: Options, rates: Floats | None = None, budget: Budget | None = None
    ) -> None:
        self.lengths, self.options, self.budget = lengths, options, budget
        self.rates = options.rates if rates is None else rates
        self.threshold = options.threshold if rates is None else None
        self.anywhere: Bools = np.ones(lengths.sum(), dtype=bool)
        self.anchors: Bools = ~self.anywhere
        self.chosen: list[Bools] = []

    def choose(self, layer: int, residual: torch.Tensor, codebook: CodeScorer) -> Segments:
        """The segments of layer number `layer`, for its `(frames, dim)` input."""
        if layer > 0 and not self.options.layerwise:
            return Segments(self.anchors)
        if layer < self.options.unmerged_layers:
            segments = Segments(self.anywhere)
        elif self.budget is None:
            segments = self._segment(layer, residual, codebook, self._counts(layer))
        else:
            segments = self._segment_within(self.budget, layer, residual, codebook)
        self.anchors = self.anchors | segments.ends
        self.chosen.append(segments.ends)
        return segments

    def _counts(self, layer: int) -> Ints:
        rate = self.rates[layer] if self.threshold is None else 1.0
        return segment_counts(rate, self.lengths, self.options.max_duration)

    def _segment(self, layer: int, residual: torch.Tensor, codebook: CodeScorer, counts: Ints) -> Segments:
        options = self.options
        allowed = self.anywhere if layer < options.free_layers else self.anchors
        plan = Plan(self.lengths, allowed, counts, options.max_duration, self.threshold, vars(options))
        if self.threshold is None and (counts >= plan.count(allowed)).all():
            return Segments(allowed)
        # Shared segments serve all layers, so the first layer's codewords must not decide them.
        name = "dp" if options.segmenter == "joint" and not options.layerwise else options.segmenter
        return SEGMENTERS[name](residual, plan, codebook)

    def _segment_within(self, budget: Budget, layer: int, residual: torch.Tensor, codebook: CodeScorer) -> Segments:
        """The layer's own count, or the most segments that leave each later layer its fewest."""
        options, later = self.options, self.options.num_quantizers - layer - 1
        takes_the_rest = options.is_priced and not (later and options.layerwise)
        count = int((self.lengths if takes_the_rest else self._counts(layer))[0])
        bits_each = budget.segment_bits * (1 if options.layerwise else options.num_quantizers)
        while count * options.max_duration >= len(residual):
            segments = self._segment(layer, residual, codebook, np.array([count]))
            following = self._sparsest(self.anchors | segments.ends) if options.layerwise else segments.ends
            if (excess := budget.excess(np.stack([*self.chosen, segments.ends, *[following] * later]))) <= 0:
                return segments
            count = min(count, int(segments.ends.sum())) - max(int(excess // bits_each), 1)
        # The layer before this one left room for just these.
        return Segments(self._sparsest(self.anchors))

    def _sparsest(self, anchors: Bools) -> Bools:
        """The fewest segments that any later layer may have."""
        is_anchored = self.options.free_layers < self.options.num_quantizers and anchors.any()
        last = np.arange(len(anchors)) == len(anchors) - 1
        return cap_durations(last, anchors if is_anchored else self.anywhere, self.options.max_duration)
