"""A backbone's codebooks, in one or more stacks. Inference and training both choose their tokens here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from .beam import search_layers
from .codebooks import Codebook
from .lace import Layer, LayerSegmenter, quantize_layers
from .options import MAX_FRAMES, Options
from .segments import Bools, Floats, Ints, stack_padded, to_durations

Projection = Callable[[torch.Tensor], torch.Tensor]


def _unchanged(vectors: torch.Tensor) -> torch.Tensor:
    return vectors


@dataclass(frozen=True)
class Stack:
    """Layers that refine one residual, between projections of `(frames, dim)` float32 vectors."""

    codebooks: Sequence[Codebook]
    project_in: Projection = _unchanged
    project_out: Projection = _unchanged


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

    def encode(
        self, latents: torch.Tensor, options: Options, lengths: Ints | None = None, rates: Floats | None = None
    ) -> list[Layer]:
        """`quantize` at the options' own rate or threshold. It knows no budget, so see `encode_items` for a bandwidth.

        Args:
            latents: `(frames, dim)`, the items of a batch end to end.
            lengths: `(batch,)` frames per item. None is one item.
            rates: `(layers,)` or `(layers, batch)` compression rates, in place of the options' control.
        """
        lengths = np.array([len(latents)]) if lengths is None else lengths
        return self.quantize(latents, LayerSegmenter(options, lengths, rates))

    @torch.no_grad()
    def quantize(self, latents: torch.Tensor, segmenter: LayerSegmenter) -> list[Layer]:
        """Segment and quantize the residual of `(frames, dim)` latents, stack after stack and layer after layer."""
        if (longest := segmenter.lengths.max()) > MAX_FRAMES:
            raise ValueError(f"{longest:,} frames are too many for one pass (the limit is {MAX_FRAMES:,}).")
        options = segmenter.options
        layers: list[Layer] = []
        with torch.autocast(latents.device.type, enabled=False):
            for _, stack in self.first_layers(options.num_quantizers):
                vectors = stack.project_in(latents.float())
                earlier = [layer.ends for layer in layers]
                if options.beam_size == 1 or len(stack.codebooks) == 1:
                    layers += quantize_layers(vectors, stack.codebooks, segmenter, earlier)
                else:
                    layers += search_layers(vectors, stack.codebooks, segmenter, earlier)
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


def split_frames(ends: Sequence[Bools], lengths: Ints) -> list[Bools]:
    """Each item's `(layers, frames)` segment ends, from each layer's for a packed batch of `(batch,)` frames."""
    return np.split(np.stack(ends), lengths.cumsum()[:-1], 1)


def move_layers(layers: Sequence[Layer], device: torch.device | str) -> list[Layer]:
    """The layers on another device, in one transfer."""
    moved = torch.cat([layer.codes for layer in layers]).to(device)
    codes = moved.split([len(layer.codes) for layer in layers])
    return [
        Layer(own, to_durations(layer.ends, moved.device), layer.ends) for own, layer in zip(codes, layers, strict=True)
    ]


def split_layers(layers: Sequence[Layer], lengths: Ints) -> list[list[Layer]]:
    """The layers of each item of a packed batch, whose items have these `(batch,)` frames."""
    starts = lengths.cumsum() - lengths
    by_layer = []
    for codes, durations, ends in layers:
        counts = np.add.reduceat(ends, starts, dtype=np.int64).tolist()
        by_layer.append(map(Layer, codes.split(counts), durations.split(counts), np.split(ends, starts[1:])))
    return [list(item) for item in zip(*by_layer, strict=True)]


def split_items(layers: Sequence[Layer], lengths: Ints | None = None) -> list[ItemTokens]:
    """The same as padded tensors. No `lengths` is one item."""
    return [
        ItemTokens(stack_padded([layer.codes for layer in item]), stack_padded([layer.durations for layer in item]))
        for item in ([layers] if lengths is None else split_layers(layers, lengths))
    ]
