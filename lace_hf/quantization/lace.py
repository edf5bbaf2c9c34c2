"""LACE, as in section III of the paper: the layer-wise loop, the boundary anchor and union alignment.

A batch is packed: its items lie end to end, so a residual is `(frames, dim)` and nothing here sees padding. The ways
to choose one layer's boundaries are in `dp.py`, which has the paper's dynamic programme, and in `similarity.py`.
The paper's method is therefore `segmenter="dp"`, and not the default, `"joint"`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .codebooks import Codebook
from .dp import best_codes, segment_dp, segment_joint
from .options import Options
from .segments import (
    Bools,
    CodeScorer,
    Floats,
    Ints,
    Plan,
    Segmenter,
    Segments,
    expand,
    pool,
    segment_counts,
    to_durations,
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


Segment = Callable[[torch.Tensor, CodeScorer, Sequence[Bools]], Segments]
"""Chooses a layer's segments, given its residual, its codebook and the `ends` of the layers before it."""


def quantize_layers(
    latents: torch.Tensor, codebooks: Sequence[Codebook], segment: Segment, earlier: Sequence[Bools] = ()
) -> list[Layer]:
    """Each layer segments what the layers before it left, gives each segment's mean a code, and subtracts that.

    This is layer-wise compression (section III-A). At layer l, `residual` is the paper's Rˡ and `ends` marks its Bˡ.
    """
    residual, earlier, layers = latents.clone(), list(earlier), []
    for codebook in codebooks:
        ends, codes, _ = segment(residual, codebook, earlier)
        durations = to_durations(ends, residual.device)
        if codes is None:
            codes = best_codes(codebook.scores(pool(residual, durations)))
        residual -= codebook.decode(codes).repeat_interleave(durations, 0, output_size=len(residual))
        layers.append(Layer(codes, durations, ends))
        earlier.append(ends)
    return layers


def segment_layer(
    residual: torch.Tensor,
    codebook: CodeScorer,
    earlier: Sequence[Bools],
    options: Options,
    lengths: Ints,
    rates: Floats | None = None,
    penalties: Floats | None = None,
) -> Segments:
    """The `Segment` of these options, for items of `(batch,)` frames.

    `rates`, of shape `(layers,)` or `(layers, batch)`, take the place of the options' control. `(batch,)` `penalties`
    take that of their threshold.
    """
    layer, allowed = len(earlier), allowed_ends(earlier, options, len(residual))
    if layer < options.full_rate_layers or (layer > 0 and not options.layerwise):
        return Segments(allowed)
    threshold = penalties.repeat(lengths) if penalties is not None else options.threshold if rates is None else None
    rate = 1.0 if threshold is not None else (options.rates if rates is None else rates)[layer]
    counts = segment_counts(rate, lengths, options.max_duration)
    plan = Plan(lengths, allowed, counts, options.max_duration, threshold, vars(options))
    if threshold is None and (counts >= plan.count(allowed)).all():
        return Segments(allowed)
    # Shared segments serve all layers, so the first layer's codewords must not decide them.
    name = "dp" if options.segmenter == "joint" and not options.layerwise else options.segmenter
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
