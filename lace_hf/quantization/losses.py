"""How the quantizer learns from tokens that it has chosen: losses, gradients and moving averages of its codebooks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import distributed
from torch.nn import functional as F

from .codebooks import Codebook, EuclideanCodebook
from .lace import Layer
from .quantizer import Quantizer
from .segments import Floats, Ints, pool, unpool


@dataclass(frozen=True)
class QuantizerSample:
    """The random rates and the quantizer dropout of each item in a training step.

    Attributes:
        rates: `(layers, batch)` compression rates, or None for those of the options.
        depths: `(batch,)` how many layers reach the output and the losses, or None for all. The deeper layers still
            run, so that their codebooks learn.
    """

    rates: Floats | None = None
    depths: Ints | None = None


class Assignment(NamedTuple):
    """What one codebook was given: `(segments, dim)` means, with their `(segments,)` codes and durations."""

    codebook: Codebook
    means: torch.Tensor
    codes: torch.Tensor
    durations: torch.Tensor


class Quantized(NamedTuple):
    """The result of `straight_through_pass`.

    Attributes:
        latents: `(frames, dim)` quantized, with gradients to the input.
        losses: `(3,)`, those that `LOSS_NAMES` names. Each is a mean over frames. The first two are summed over
            layers, and the last is the mean square of each stack's last residual, summed over stacks.
        assignments: One for every codebook. Those of the layers that did not run are empty.
    """

    latents: torch.Tensor
    losses: torch.Tensor
    assignments: list[Assignment]


LOSS_NAMES = ("commitment_loss", "codebook_loss", "quantization_error")


def straight_through_pass(
    quantizer: Quantizer,
    latents: torch.Tensor,
    layers: Sequence[Layer],
    layerwise: bool,
    depths: torch.Tensor | None = None,
) -> Quantized:
    """Walk down the residual of `(frames, dim)` latents again, this time with gradients.

    Args:
        layers: What `Quantizer.encode` made of the latents.
        layerwise: The option that it was given.
        depths: `(frames,)` how many layers count at each frame, or None for all.
    """
    num_frames = len(latents)
    outputs = []
    assignments = []
    depths = torch.full((num_frames,), len(layers), device=latents.device) if depths is None else depths
    distances = latents.new_zeros(2, dtype=torch.float32)
    error = latents.new_zeros(1, dtype=torch.float32)
    with torch.autocast(latents.device.type, enabled=False):
        for first, stack in quantizer.first_layers(len(layers)):
            inputs = residual = stack.project_in(latents.float())
            total = torch.zeros_like(inputs)
            for layer, codebook in enumerate(stack.codebooks, first):
                codes, durations, _ = layers[layer]
                counts = layer < depths
                means = pool(residual, durations)
                codewords, *errors = codebook(means, codes)
                weights = durations * counts[durations.cumsum(0) - 1]
                distances = distances + (torch.stack(errors) * weights).sum(-1) / num_frames
                step = unpool(codewords, durations, num_frames)
                # A later layer's losses move this one only through an estimator of its own.
                residual = residual - (step if codebook.passes_gradients else step.detach())
                total = total + step * counts[:, None]
                assignments.append(Assignment(codebook, means.detach(), codes, durations))
            error = error + (inputs - total.detach()).square().mean()
            if not stack.codebooks[0].passes_gradients:
                total = _straight_through(total, inputs, None if layerwise else durations)
            outputs.append(stack.project_out(total) * (first < depths)[:, None])
    # Processes may run different numbers of layers, and must still sum statistics of the same shape.
    none = depths.new_zeros(0)
    unused = quantizer.codebooks[len(layers) :]
    assignments += [Assignment(codebook, error.new_zeros(0, codebook.dim), none, none) for codebook in unused]
    return Quantized(sum(outputs[1:], outputs[0]), torch.cat([distances, error]), assignments)


def _straight_through(quantized: torch.Tensor, inputs: torch.Tensor, shared: torch.Tensor | None) -> torch.Tensor:
    """The values of `(frames, dim)` `quantized`, with the gradients of `inputs`.

    Segments that all layers share can never carry what varies inside them. So given their `(segments,)` durations as
    `shared`, the gradient passes through the pooling.
    """
    if not inputs.requires_grad:
        return quantized
    target = inputs if shared is None else unpool(pool(inputs, shared), shared, len(inputs))
    return quantized + (target - target.detach())


# A code is dead when its usage falls to this fraction of the mean. A fixed count would depend on the batch size, and
# could declare a whole pretrained codebook dead at the first step.
_DEAD_USAGE = 0.02
_REVIVED_USAGE = 0.25
# In many dimensions a data point is farther from other points than any centroid is, so a code placed on one is never
# picked again. A revived code goes this fraction of the way from a living codeword towards a point.
_REVIVAL_STEP = 0.3

# Which codes are dead is known only once the processes have summed their statistics, so the new places for them
# travel with those. This many for each codebook keep that message small.
_MOST_REVIVED = 256


@torch.no_grad()
def update_codebooks(assignments: Sequence[Assignment], decay: float) -> None:
    """Move each `EuclideanCodebook` towards its segments, over all processes.

    Every process must call this with the same codebooks, even those to which it gave no segment.
    """
    learners = [
        (each.codebook, _statistics(each))
        for each in assignments
        if isinstance(each.codebook, EuclideanCodebook) and not each.codebook.is_frozen
    ]
    if learners and distributed.is_initialized():
        message = torch.cat([statistics.flatten() for _, statistics in learners])
        distributed.all_reduce(message)
        for (_, statistics), summed in zip(learners, message.split([s.numel() for _, s in learners]), strict=True):
            statistics.copy_(summed.view_as(statistics))
    for codebook, statistics in learners:
        _learn(codebook, statistics, decay)


def _statistics(assignment: Assignment) -> torch.Tensor:
    """`(size + spares, dim + 1)`, which may be summed over processes.

    A code's row has its frames' summed offsets from the codeword, and then their number. A spare row has a new place
    for a dead code and then a 1, or zeros. Only the first process fills those.
    """
    codebook, means, codes, durations = assignment
    size = len(codebook.get_buffer("embed"))
    offsets = means - codebook.decode(codes)
    spares = min(size, _MOST_REVIVED)
    rows = means.new_zeros(size + spares, means.shape[1] + 1)
    rows.index_add_(0, codes, F.pad(offsets, (0, 1), value=1.0) * durations[:, None])
    if not distributed.is_initialized() or distributed.get_rank() == 0:
        picks = torch.randperm(len(means), device=means.device)[:spares]
        rows[size : size + len(picks)] = F.pad(means[picks] - (1 - _REVIVAL_STEP) * offsets[picks], (0, 1), value=1.0)
    return rows


def _learn(codebook: EuclideanCodebook, statistics: torch.Tensor, decay: float) -> None:
    size = len(codebook.embed)
    totals = statistics[:size]
    spares = statistics[size:]
    frames = totals[:, -1].sum()
    totals = totals * ((1 - decay) / (frames / size).clamp(min=1))
    usage = decay * _assumed_usage(codebook) + totals[:, -1]
    embed = codebook.embed.addcdiv(totals[:, :-1], usage[:, None].clamp(min=1e-12))

    is_dead = usage <= _DEAD_USAGE * usage.mean()
    turn = is_dead.cumsum(0) - 1
    fresh = spares[turn.clamp(0, len(spares) - 1)]
    is_revived = is_dead & (turn < len(spares)) & (fresh[:, -1] > 0)
    embed = torch.where(is_revived[:, None], fresh[:, :-1], embed)
    usage = torch.where(is_revived, _REVIVED_USAGE * usage.mean(), usage)
    # A batch teaches nothing if it diverged, or if no process ran this layer.
    learns = statistics.sum().isfinite() & (frames > 0)
    codebook.embed.copy_(torch.where(learns, embed, codebook.embed))
    codebook.usage.copy_(torch.where(learns, usage, codebook.usage))


def _assumed_usage(codebook: EuclideanCodebook) -> torch.Tensor:
    """The usage, in which codewords that were loaded without any count as used like the rest.

    Training gives usage to every codeword that it places, so one without usage came from outside, by whatever way.
    """
    usage = codebook.usage
    is_new = codebook.usage == 0
    is_loaded = is_new & (is_new & codebook.embed.any(-1)).any()
    mean = torch.where(is_new.all(), 1.0, usage.sum() / (~is_new).sum())
    return torch.where(is_loaded, mean, usage)
