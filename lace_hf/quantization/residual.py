"""The layer-wise residual loop of the paper's section III-A. Inference and training both run it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..segmentation import SEGMENTERS, Plan, Segments, segment_counts
from ..segmentation.durations import pool, stack_padded, to_durations
from ..segmentation.joint import best_codes
from ..segmentation.plan import Floats, Ints
from .codebooks import Codebook
from .options import MAX_FRAMES, Options


@dataclass(frozen=True)
class Draw:
    """What a training step draws at random for each item.

    Attributes:
        rates: `(layers, batch)` compression rates, or None for those of the options.
        depths: `(batch,)` how many layers reach the output and the losses, or None for all. The deeper layers still
            run, so that their codebooks learn and all processes make the same collective calls.
    """

    rates: Floats | None = None
    depths: Ints | None = None


@dataclass(frozen=True)
class Quantized:
    """The result for a packed batch. The losses are means over frames, summed over layers.

    Attributes:
        codes, durations: Per item, `(layers, segments)`. A duration of 0 is padding.
        latents: `(frames, dim)` sum of the codewords, with gradients to the input.
        quantization_error: Mean square of the residual after the last layer.
    """

    codes: list[torch.Tensor]
    durations: list[torch.Tensor]
    latents: torch.Tensor
    commitment_loss: torch.Tensor
    codebook_loss: torch.Tensor
    quantization_error: torch.Tensor


def quantize_layers(
    latents: torch.Tensor,
    lengths: Ints,
    codebooks: Sequence[Codebook],
    options: Options,
    draw: Draw = Draw(),
    decay: float | None = None,
    with_losses: bool = False,
) -> Quantized:
    """Segment and quantize the residual, layer after layer.

    Args:
        latents: `(frames, dim)`, the items of a batch end to end.
        lengths: `(batch,)` frames per item.
        codebooks: At least `options.num_quantizers` layers.
        options: How to segment.
        draw: Rates and depths per item, for training.
        decay: If given, moving-average codebooks learn from this batch. It needs `with_losses`.
        with_losses: Whether to compute the commitment and codebook losses, which are 0 otherwise.
    """
    if lengths.max() > MAX_FRAMES:
        raise ValueError(f"{lengths.max():,} frames are too many for one pass (the limit is {MAX_FRAMES:,}).")
    with torch.autocast(latents.device.type, enabled=False):
        used = codebooks[: options.num_quantizers]
        return _quantize_layers(latents.float(), lengths, used, options, draw, decay, with_losses)


def _quantize_layers(
    latents: torch.Tensor,
    lengths: Ints,
    codebooks: Sequence[Codebook],
    options: Options,
    draw: Draw,
    decay: float | None,
    with_losses: bool,
) -> Quantized:
    num_frames, device = len(latents), latents.device
    depths = None if draw.depths is None else torch.from_numpy(draw.depths.repeat(lengths)).to(device)
    anywhere, anchors = np.ones(num_frames, dtype=bool), np.zeros(num_frames, dtype=bool)
    residual = latents if with_losses else latents.detach().clone()
    total, losses = torch.zeros_like(latents), latents.new_zeros(2)
    all_codes, all_durations = [], []

    for layer, codebook in enumerate(codebooks):
        is_free = layer < options.free_layers
        if options.layerwise or layer == 0:
            rates = options.rates[layer] if draw.rates is None else draw.rates[layer]
            plan = _plan(lengths, anywhere if is_free else anchors, rates, options)
            ends, codes = _segment(residual.detach(), plan, codebook, options)
            anchors = anchors | ends if is_free else anchors
            durations, counts = to_durations(ends, device), plan.count(ends).tolist()
        else:
            codes = None

        if codes is None or with_losses:
            means = pool(residual, durations)
        if codes is None:
            with torch.no_grad():
                codes = best_codes(codebook.scores(means))
        is_used = None if depths is None else layer < depths
        if with_losses:
            codewords, *errors = codebook(means, codes)
            weights = durations if is_used is None else durations * is_used[durations.cumsum(0) - 1]
            losses = losses + (torch.stack(errors) * weights).sum(-1) / num_frames
        else:
            codewords = codebook.decode(codes)
        if decay is not None:
            codebook.update(means.detach(), codes, durations, decay)

        step = codewords.repeat_interleave(durations, 0, output_size=num_frames)
        residual = residual - step if with_losses else residual.sub_(step)
        total += step if is_used is None else step * is_used[:, None]
        all_codes.append(codes.split(counts))
        all_durations.append(durations.split(counts))

    error = (latents - total.detach()).square().mean()
    if not codebooks[0].passes_gradients and latents.requires_grad:
        # Shared segments can never carry what varies inside them, so there the gradient passes through the pooling.
        target = latents if options.layerwise else pool(latents, durations).repeat_interleave(durations, 0)
        total = total + (target - target.detach())
    return Quantized(
        codes=[stack_padded(list(item)) for item in zip(*all_codes, strict=True)],
        durations=[stack_padded(list(item)) for item in zip(*all_durations, strict=True)],
        latents=total,
        commitment_loss=losses[0],
        codebook_loss=losses[1],
        quantization_error=error,
    )


def _plan(lengths: Ints, anchors: np.ndarray, rates: Floats | float, options: Options) -> Plan:
    return Plan(
        lengths=lengths,
        anchors=anchors,
        counts=segment_counts(rates, lengths, options.max_duration),
        max_duration=options.max_duration,
        threshold=options.threshold,
        density_neighbors=options.density_neighbors,
        density_penalty=options.density_penalty,
    )


@torch.no_grad()
def _segment(frames: torch.Tensor, plan: Plan, codebook: Codebook, options: Options) -> Segments:
    if plan.threshold is None and (plan.counts >= plan.count(plan.anchors)).all():
        return Segments(plan.anchors)
    # Shared segments serve all layers, so the first layer's codewords must not decide them.
    name = "dp" if options.segmenter == "joint" and not options.layerwise else options.segmenter
    return SEGMENTERS[name](frames, plan, codebook)
