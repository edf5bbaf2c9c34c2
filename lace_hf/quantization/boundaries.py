"""Where each layer's segments end."""

import numpy as np
import torch

from ..segmentation import SEGMENTERS, Plan, Segments, segment_counts
from ..segmentation.plan import Bools, Floats, Ints
from .codebooks import Codebook
from .options import Options


class Boundaries:
    """Segments one packed batch layer after layer, and keeps what the earlier layers impose on the later ones.

    Args:
        lengths: `(batch,)` frames per item.
        rates: `(layers, batch)` compression rates, in place of those of the options.
    """

    def __init__(self, lengths: Ints, options: Options, rates: Floats | None = None) -> None:
        self.lengths, self.options = lengths, options
        self.rates = options.rates if rates is None else rates
        self.anywhere: Bools = np.ones(lengths.sum(), dtype=bool)
        self.anchors: Bools = ~self.anywhere

    def choose(self, layer: int, residual: torch.Tensor, codebook: Codebook) -> Segments:
        """The segments of layer number `layer`, for its `(frames, dim)` input."""
        if layer > 0 and not self.options.layerwise:
            return Segments(self.anchors)
        if layer >= self.options.free_layers:
            return self._segment(layer, residual, codebook, self.anchors)
        segments = self._segment(layer, residual, codebook, self.anywhere)
        self.anchors = self.anchors | segments.ends
        return segments

    def _segment(self, layer: int, residual: torch.Tensor, codebook: Codebook, allowed: Bools) -> Segments:
        options = self.options
        counts = segment_counts(self.rates[layer], self.lengths, options.max_duration)
        plan = Plan(self.lengths, allowed, counts, options.max_duration, options.threshold, vars(options))
        if options.threshold is None and (counts >= plan.count(allowed)).all():
            return Segments(allowed)
        # Shared segments serve all layers, so the first layer's codewords must not decide them.
        name = "dp" if options.segmenter == "joint" and not options.layerwise else options.segmenter
        return SEGMENTERS[name](residual, plan, codebook)
