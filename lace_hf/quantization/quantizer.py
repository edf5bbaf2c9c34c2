"""The layer-wise residual loop of the paper's section III-A. Inference and training both run it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from ..segmentation.durations import pool, stack_padded, to_durations
from ..segmentation.joint import best_codes
from ..segmentation.plan import Bools, Floats, Ints
from .beam import Beam
from .boundaries import Boundaries
from .budget import Budget
from .codebooks import Codebook
from .options import MAX_FRAMES, Options

Projection = Callable[[torch.Tensor], torch.Tensor]


def _unchanged(vectors: torch.Tensor) -> torch.Tensor:
    return vectors


@dataclass(frozen=True)
class Stack:
    """Layers that refine one residual, between projections of `(frames, dim)` float32 vectors."""

    codebooks: Sequence[Codebook]
    project_in: Projection = _unchanged
    project_out: Projection = _unchanged


class Layer(NamedTuple):
    """One layer's tokens for a packed batch: `(segments,)` codes and durations, and the `(frames,)` ends."""

    codes: torch.Tensor
    durations: torch.Tensor
    ends: Bools


class ItemTokens(NamedTuple):
    """One item's codes and durations, both `(layers, segments)`. A duration of 0 is padding."""

    codes: torch.Tensor
    durations: torch.Tensor


@dataclass(frozen=True)
class Quantizer:
    """Stacks that each quantize the same latents, and whose outputs are summed. Layers count on through all stacks.

    It only refers to its codebooks and projections. Their weights belong to the backbone.
    """

    stacks: Sequence[Stack]

    @property
    def codebooks(self) -> list[Codebook]:
        """Every layer, in order."""
        return [codebook for stack in self.stacks for codebook in stack.codebooks]

    def first_layers(self, depth: int) -> Iterator[tuple[int, Stack]]:
        """The stacks, cut to `depth` layers in all. Each comes after the number of its first layer."""
        first = 0
        for stack in self.stacks:
            if first < depth:
                yield first, replace(stack, codebooks=stack.codebooks[: depth - first])
            first += len(stack.codebooks)

    @torch.no_grad()
    def encode(
        self,
        latents: torch.Tensor,
        options: Options,
        lengths: Ints | None = None,
        rates: Floats | None = None,
        budget: Budget | None = None,
    ) -> list[Layer]:
        """Segment and quantize the residual, layer after layer.

        Args:
            latents: `(frames, dim)`, the items of a batch end to end.
            options: How to segment, and how many layers to use.
            lengths: `(batch,)` frames per item. None is one item.
            rates: `(layers, batch)` compression rates, in place of the options' rates or threshold.
            budget: For one item, the bits that it must fit. `bandwidth.py` passes it.
        """
        lengths = np.array([len(latents)]) if lengths is None else lengths
        if lengths.max() > MAX_FRAMES:
            raise ValueError(f"{lengths.max():,} frames are too many for one pass (the limit is {MAX_FRAMES:,}).")
        boundaries, layers = Boundaries(lengths, options, rates, budget), []
        with torch.autocast(latents.device.type, enabled=False):
            for first, stack in self.first_layers(options.num_quantizers):
                search = _greedy if options.beam_size == 1 or len(stack.codebooks) == 1 else _with_beam
                layers += search(stack.project_in(latents.float()), stack.codebooks, first, boundaries)
        return layers

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """`(layers, frames)` codes, one for each frame, to `(frames, dim)` latents."""
        outputs = []
        for first, stack in self.first_layers(len(codes)):
            total = stack.codebooks[0].decode(codes[first])
            for layer, codebook in enumerate(stack.codebooks[1:], first + 1):
                total += codebook.decode(codes[layer])
            outputs.append(stack.project_out(total))
        return sum(outputs[1:], outputs[0])


def _greedy(vectors: torch.Tensor, codebooks: Sequence[Codebook], first: int, boundaries: Boundaries) -> list[Layer]:
    """The paper's loop: segment the residual, quantize each segment's mean, and subtract."""
    residual, layers = vectors.clone(), []
    for layer, codebook in enumerate(codebooks, first):
        ends, codes = boundaries.choose(layer, residual, codebook)
        durations = to_durations(ends, vectors.device)
        if codes is None:
            codes = best_codes(codebook.scores(pool(residual, durations)))
        residual -= codebook.decode(codes).repeat_interleave(durations, 0, output_size=len(vectors))
        layers.append(Layer(codes, durations, ends))
    return layers


def _with_beam(vectors: torch.Tensor, codebooks: Sequence[Codebook], first: int, boundaries: Boundaries) -> list[Layer]:
    """The same, but the codes are settled only after the last layer."""
    beam, segments = Beam(vectors, boundaries.options.beam_size), []
    for layer, codebook in enumerate(codebooks, first):
        choices = beam.choices(codebook)
        ends = boundaries.choose(layer, beam.best_residuals(), choices).ends
        durations = to_durations(ends, vectors.device)
        beam.advance(codebook, choices, durations)
        segments.append((durations, ends))
    rows = zip(beam.best_codes(), segments, strict=True)
    return [Layer(codes[durations.cumsum(0) - 1], durations, ends) for codes, (durations, ends) in rows]


def split_items(layers: Sequence[Layer], lengths: Ints | None = None) -> list[ItemTokens]:
    """The tokens of each item of a packed batch, whose items have these `(batch,)` frames. None is one item."""
    starts = [0] if lengths is None else lengths.cumsum() - lengths
    counts = [np.add.reduceat(layer.ends, starts, dtype=np.int64).tolist() for layer in layers]
    codes = zip(*(layer.codes.split(each) for layer, each in zip(layers, counts, strict=True)), strict=True)
    durations = zip(*(layer.durations.split(each) for layer, each in zip(layers, counts, strict=True)), strict=True)
    return [ItemTokens(*(stack_padded(list(rows)) for rows in item)) for item in zip(codes, durations, strict=True)]
