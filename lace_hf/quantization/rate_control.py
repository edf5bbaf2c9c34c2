"""Rate control: LACE's loop within a `bandwidth`. `encode_items` is the way into the quantizer for any options.

The rates come first, from the options or from a search for the rate penalty (Lagrange multiplier) that spends the
budget. The loop then runs once at those rates, and its last layers give up segments if they must.

The items of a batch go through each trial and each layer together, so the batch waits for the device as often as its
slowest item would.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from .lace import Layer, LayerSegmenter, segment_layer
from .options import Options
from .quantizer import Quantizer, split_frames
from .segments import Bools, CodeScorer, Floats, Ints, Plan, Segments, cap_durations
from .vbr import Item, Steps, choose_steps, measure_speech_errors

# Under `vbr`, the least penalty for a segment, as a fraction of the squared error of plain RVQ on speech.
_SEGMENT_PENALTY = 0.07
# Under `vbr` at a fixed rate, speech takes segments from the pauses around it. Where it cannot, it gets this much more.
_SPEECH_BONUS = 1.15

# The search for a penalty ends this near to the budget. The last layer then takes up the difference.
_TOLERANCE = 0.015
_MOST_TRIALS = 16
# On Mimi, doubling the penalty saves about a quarter of the bits.
_ELASTICITY = 0.4
_LONGEST_LOG_STEP = 4.0


@torch.no_grad()
def encode_items(
    quantizer: Quantizer, latents: torch.Tensor, items: Sequence[Item], options: Options, is_chunk: bool = False
) -> list[Layer]:
    """The layers for `(frames, dim)` latents, in which these items lie end to end.

    Args:
        is_chunk: The items are chunks of streams, so short that a fixed rate must be rounded over all layers together.
    """
    lengths = np.array([item.num_frames for item in items])
    if options.vbr:
        return _encode_variably(quantizer, latents, items, options)

    rates = np.array(options.rates) if options.rates else None
    if is_chunk and rates is not None:
        rates = np.stack([_in_whole_segments(rates, length, options.layerwise) for length in lengths], 1)
    if options.bandwidth is None:
        return quantizer.encode(latents, options, lengths, rates)

    steps = Steps.of_frames(latents, items, options)
    if options.rate_control == "search":
        rates = _search_rates(quantizer, steps, np.zeros(len(items)))
    return quantizer.quantize(latents, _CappedSegmenter(options, lengths, rates, steps=steps))


def _encode_variably(
    quantizer: Quantizer, latents: torch.Tensor, items: Sequence[Item], options: Options
) -> list[Layer]:
    """Merge the pauses into steps, and code the steps within the budget."""
    lengths = np.array([item.num_frames for item in items])
    if lengths.max() == 1:
        # In the shortest chunks there is nothing to merge, and so nothing to measure.
        errors = np.ones(len(items))
        step_ends = np.ones(len(latents), bool)
    else:
        errors = measure_speech_errors(quantizer, latents, items, options)
        step_ends = choose_steps(quantizer, latents, items, errors, options)
    layers = _encode_steps(quantizer, latents, items, step_ends, errors, options)

    # Near the lowest bitrate that `max_duration` allows, only frames can be shared out finely enough.
    item_ends = split_frames([layer.ends for layer in layers], lengths)
    is_over = np.repeat([item.budget.excess(ends) > 0 for item, ends in zip(items, item_ends, strict=True)], lengths)
    if not step_ends[is_over].all():
        layers = _encode_steps(quantizer, latents, items, step_ends | is_over, errors, options)
    return layers


def _encode_steps(
    quantizer: Quantizer,
    latents: torch.Tensor,
    items: Sequence[Item],
    step_ends: Bools,
    errors: Floats,
    options: Options,
) -> list[Layer]:
    """Code the steps that end where `(frames,)` `step_ends` is true, and give the layers in frames."""
    # Mimi's semantic layer, which is a stack of its own, has a code for every step.
    num_semantic = sum(len(stack.codebooks) for stack in quantizer.stacks[:-1]) if options.layerwise else 0
    steps = Steps.pooled(latents, items, step_ends, options, num_semantic)
    if options.rate_control == "search":
        rates = _search_rates(quantizer, steps, _SEGMENT_PENALTY * errors)
    else:
        rates = np.stack([_fixed_rates(steps.options, ends) for ends in steps.item_ends], 1)
    segmenter = _CappedSegmenter(steps.options, steps.lengths, rates, weights=steps.weights, steps=steps)
    layers = steps.spread(quantizer.quantize(steps.vectors, segmenter))

    # A semantic layer that may not merge at all has each frame's own code, and not that of its step.
    if depth := min(num_semantic, options.full_rate_layers):
        plain = options.with_control(compression_rate=1.0, num_quantizers=depth)
        layers[:depth] = quantizer.encode(latents, plain, np.array([item.num_frames for item in items]))
    return layers


def _fixed_rates(options: Options, step_ends: Bools) -> Floats:
    """`(layers,)` segments per step, for an item whose steps end where `(frames,)` `step_ends` is true.

    Each frame earns the options' rate, and no step takes more than one segment.
    """
    durations = np.diff(np.flatnonzero(step_ends), prepend=-1)
    earned = (_SPEECH_BONUS * options.rates[0] * durations).clip(1 / options.max_duration, 1).sum()
    rate = min(earned, options.rates[0] * len(step_ends)) / len(durations)
    return _in_whole_segments(np.full(options.num_quantizers, rate), len(durations), options.layerwise)


def _in_whole_segments(rates: Floats, length: int, layerwise: bool) -> Floats:
    """`(layers,)` rates for an item so short that rounding each layer's segments down would show.

    The first layers round up and the others down, so that together they keep the rate.
    """
    wanted = rates * length
    if not layerwise:
        return np.round(wanted) / length
    counts = np.floor(wanted + 1e-6)
    num_spare = int((wanted - counts).sum() + 1e-6)
    counts[np.flatnonzero(wanted > counts + 1e-6)[:num_spare]] += 1
    return counts / length


@dataclass(frozen=True, kw_only=True)
class _CappedSegmenter(LayerSegmenter):
    """Gives each item the segments of the layer's rate, or else the most that leave each later layer its fewest."""

    steps: Steps

    def segment(self, residual: torch.Tensor, codebook: CodeScorer, earlier: Sequence[Bools]) -> Segments:
        plan = self.plan(earlier)
        segments = segment_layer(residual, codebook, plan)
        if self.merges(len(earlier)):
            segments = self._within_budget(residual, codebook, earlier, plan, segments)
        is_joint = self.options.segmenter == "joint" and self.options.layerwise
        if is_joint and segments.scores is None and self.weights is not None:
            # An item gets the same codes whether or not the others in its batch left the segmenter a choice.
            return segments._replace(scores=codebook.scores(residual) * self.weights[:, None])
        return segments

    def _within_budget(
        self, residual: torch.Tensor, codebook: CodeScorer, earlier: Sequence[Bools], plan: Plan, segments: Segments
    ) -> Segments:
        """Take segments from each item that is over its budget, until it fits or has no more to give."""
        num_sharing = 1 if self.options.layerwise else self.options.num_quantizers
        segment_bits = num_sharing * self.steps.items[0].budget.segment_bits
        is_over = np.ones(len(self.lengths), bool)
        while is_over.any():
            excess = self._least_excess([*earlier, segments.ends], is_over)
            fewer = np.minimum(plan.counts, plan.count(segments.ends)) - (excess // segment_bits).clip(min=1)
            plan = replace(plan, counts=np.where(excess > 0, fewer.astype(np.int64), plan.counts))
            is_exhausted = plan.counts * plan.max_duration < self.lengths
            is_over = (excess > 0) & ~is_exhausted
            if is_over.any():
                segments = segment_layer(residual, codebook, plan, segments)
        if not is_exhausted.any():
            return segments
        # The layer before this one left room for just these.
        return Segments(np.where(is_exhausted.repeat(self.lengths), self._sparsest(earlier), segments.ends))

    def _least_excess(self, chosen: list[Bools], is_wanted: Bools) -> Floats:
        """`(batch,)` bits over budget, if all layers after the chosen ones are as sparse as they can be."""
        later = self._sparsest(chosen) if self.options.layerwise else chosen[-1]
        item_ends = split_frames(chosen + [later] * (self.options.num_quantizers - len(chosen)), self.lengths)
        excess = np.zeros(len(item_ends))
        for index in np.flatnonzero(is_wanted).tolist():
            excess[index] = self.steps.items[index].budget.excess(self.steps.to_frames(index, item_ends[index]))
        return excess

    def _sparsest(self, earlier: Sequence[Bools]) -> Bools:
        """The fewest segments that any later layer may have."""
        ends = np.zeros(self.lengths.sum(), bool)
        ends[self.lengths.cumsum() - 1] = True
        is_anchored = self.options.free_layers < self.options.num_quantizers and len(earlier) > 0
        anchors = np.any(earlier, 0) if is_anchored else np.ones_like(ends)
        return cap_durations(ends, anchors, self.options.max_duration)


def _search_rates(quantizer: Quantizer, steps: Steps, least_penalties: Floats) -> Floats:
    """The `(layers, batch)` rates at the one penalty that spends each item's budget.

    If one of the `(batch,)` `least_penalties` is above 0 and stays within its budget, it is taken as it is. The trials
    are greedy, so a beam runs only once, at the rates that they find.
    """
    greedy = replace(steps.options, beam_size=1)
    searches = [_PenaltySearch(steps, index, least) for index, least in enumerate(least_penalties.tolist())]
    while unfinished := [search for search in searches if search.rates is None]:
        indices = [search.index for search in unfinished]
        penalties = np.array([math.exp(search.log_penalty) for search in unfinished])
        weights = None if steps.weights is None else _rows_of(indices, steps.weights, steps.lengths)
        segmenter = LayerSegmenter(greedy, steps.lengths[indices], penalties=penalties, weights=weights)
        layers = quantizer.quantize(_rows_of(indices, steps.vectors, steps.lengths), segmenter)
        item_ends = split_frames([layer.ends for layer in layers], segmenter.lengths)
        for search, ends in zip(unfinished, item_ends, strict=True):
            search.update(ends)
    return np.array([search.rates for search in searches]).T


def _rows_of(indices: list[int], packed: torch.Tensor, lengths: Ints) -> torch.Tensor:
    """The rows of these items in a packed batch."""
    items = packed.split(lengths.tolist())
    return torch.cat([items[index] for index in indices])


@dataclass(frozen=True)
class _Trial:
    """What one penalty gave: the bits over the budget, and the `(layers,)` rates."""

    log_penalty: float
    excess: float
    rates: Floats


class _PenaltySearch:
    """One item's search. Its `(layers,)` `rates` are None until it has ended, and `log_penalty` is the next to try."""

    def __init__(self, steps: Steps, index: int, least_penalty: float) -> None:
        self.steps = steps
        self.index = index
        self.least_penalty = least_penalty
        self.budget = steps.items[index].budget
        self.allowed = max(self.budget.allowed(steps.items[index].num_frames), 1)
        self.tolerance = max(_TOLERANCE * self.allowed, self.budget.segment_bits)
        self.trials: list[_Trial] = []
        self.log_penalty = math.log(least_penalty or steps.options.initial_penalty or 1.0)
        self.rates: Floats | None = np.ones(steps.options.num_quantizers) if steps.lengths[index] == 1 else None

    def update(self, ends: Bools) -> None:
        """Take the `(layers, steps)` segment ends that the last penalty gave."""
        frame_ends = self.steps.to_frames(self.index, ends)
        excess = self.budget.excess(frame_ends)
        self.trials.append(_Trial(self.log_penalty, excess, ends.mean(1)))
        cannot_spend_more = excess < 0 and ends.all()
        if self.least_penalty and len(self.trials) == 1 and excess <= 0:
            self.rates = self.trials[0].rates
        elif abs(excess) <= self.tolerance or cannot_spend_more or len(self.trials) == _MOST_TRIALS:
            self.rates = self._best_rates()
        else:
            self.log_penalty = self._next_guess(frame_ends)

    def _next_guess(self, frame_ends: Bools) -> float:
        """Between the latest trials on either side of the budget, or until there are both, in growing steps."""
        over = [trial for trial in self.trials if trial.excess > 0]
        under = [trial for trial in self.trials if trial.excess <= 0]
        if over and under:
            # Bits are far from linear in the penalty at either extreme, so the guess keeps off the ends.
            fraction = min(max(over[-1].excess / (over[-1].excess - under[-1].excess), 0.1), 0.9)
            return over[-1].log_penalty + fraction * (under[-1].log_penalty - over[-1].log_penalty)
        step = math.log(self.budget.spent(frame_ends) / self.allowed) / _ELASTICITY * 2 ** (len(self.trials) - 1)
        return self.log_penalty + min(max(step, -_LONGEST_LOG_STEP), _LONGEST_LOG_STEP)

    def _best_rates(self) -> Floats:
        best = min(self.trials, key=lambda trial: abs(trial.excess))
        rates = best.rates
        if not self.steps.options.layerwise:
            return np.ones_like(rates)
        if best.excess < -self.tolerance:
            # Even free segments went unused, which a codebook that does not pick the nearest codeword can cause.
            unmerged = np.ones((len(rates), self.steps.lengths[self.index]), bool)
            room = self.budget.excess(self.steps.to_frames(self.index, unmerged)) - best.excess
            if room > 0:
                rates = rates + (1 - rates) * min(-best.excess / room, 1)
        # The last layer gets all the bits that are left.
        return np.append(rates[:-1], 1.0)
