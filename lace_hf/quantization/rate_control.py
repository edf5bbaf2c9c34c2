"""Rate control: LACE's loop within a `bandwidth`, at a fixed rate or at a rate penalty (Lagrange multiplier).

A batch is packed, and each item has a budget of its own. The items go through each trial and each layer together, so
the batch waits for the device as often as its slowest item would.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from .bitrate import Sizes, duration_bits, expected_bitrate
from .dp import best_codes
from .lace import Layer, Segment, segment_layer
from .options import MAX_FRAMES, Options
from .quantizer import Quantizer, split_frames
from .segments import Bools, CodeScorer, Floats, Ints, Segments, cap_durations, pool, segment_counts, to_durations

# The search for a penalty ends this near to the budget. The last layer then takes up the difference.
_TOLERANCE = 0.015
_MOST_TRIALS = 16
# On Mimi, doubling the penalty saves about a quarter of the bits.
_ELASTICITY = 0.4
_LONGEST_STEP = 4.0
# Bits are counted over spans of this length. At low bitrates they are longer, so that each holds enough bits.
_SPAN_SECONDS = 4.8
_LONGEST_SPAN_SECONDS = 15.0
_LEAST_SPAN_BITS = 12_000


def span_frames(options: Options, sizes: Sizes) -> int:
    """The frames of the spans over which bits are counted. Tokens depend on it, so it must not change."""
    seconds = min(max(_SPAN_SECONDS, _LEAST_SPAN_BITS / expected_bitrate(options, sizes)), _LONGEST_SPAN_SECONDS)
    return min(max(round(seconds * sizes.frame_rate), 1), MAX_FRAMES)


@dataclass(frozen=True)
class Budget:
    """The bits that a bandwidth allows one window of one item.

    Attributes:
        count_bits: The cost of one span's codes and durations, from its `(layers, frames)` segment ends.
        first_frame: Where the window starts in its audio, which decides where the spans cut it.
        window_frames: The length of a whole window, or None if there is only one.
        reserved_bits: What the window spends on other things.
        earlier: The `(layers, frames)` segment ends that windows before this one have in its first span, if any.
        in_frames: If the quantizer is given steps of several frames, what turns their ends into those of frames.
    """

    options: Options
    sizes: Sizes
    count_bits: Callable[[Bools], int]
    first_frame: int = 0
    window_frames: int | None = None
    reserved_bits: int = 0
    earlier: Bools | None = None
    in_frames: Callable[[Bools], Bools] = np.asarray

    @property
    def segment_bits(self) -> int:
        """The paper's cost of a segment. An entropy coder mostly takes less."""
        return self.sizes.code_bits + duration_bits(self.options)

    def allowed(self, num_frames: int) -> float:
        """The bits for a window of this length."""
        # A last window of a few frames cannot do with its part, as each layer needs a segment. The first saves for it.
        savings = self.options.num_quantizers * self.segment_bits + 16
        is_whole = num_frames == self.window_frames
        moved = savings * (-is_whole if self.first_frame == 0 else not is_whole) - self.reserved_bits
        return round(expected_bitrate(self.options, self.sizes) * num_frames / self.sizes.frame_rate + moved, 6)

    def spent(self, ends: Bools) -> int:
        """The bits that `(layers, frames)` segment ends take, with their codes."""
        size, ends = span_frames(self.options, self.sizes), self.in_frames(ends)
        spans = np.split(ends, range(size - self.first_frame % size, ends.shape[1], size), 1)
        bits = list(map(self.count_bits, spans))
        if self.earlier is not None:
            # The two parts of a span are stored as one. That mostly saves bits, but costs some if they are unlike.
            bits[0] = max(bits[0], self.count_bits(np.hstack([self.earlier, spans[0]])) - self.count_bits(self.earlier))
        return sum(bits)

    def open_span(self, ends: Bools) -> Bools | None:
        """The next window's `earlier`, once this one has these `(layers, frames)` segment ends."""
        frames = (self.first_frame + ends.shape[1]) % span_frames(self.options, self.sizes)
        return np.hstack([ends] if self.earlier is None else [self.earlier, ends])[:, -frames:] if frames else None

    def excess(self, ends: Bools) -> float:
        """The bits by which `(layers, frames)` segment ends are over the budget, or under it if negative."""
        return self.spent(ends) - self.allowed(self.in_frames(ends[:1]).shape[1])


def encode_capped(
    quantizer: Quantizer, latents: torch.Tensor, lengths: Ints, budgets: Sequence[Budget], rates: Floats | None = None
) -> list[Layer]:
    """The layers of `(frames, dim)` latents, in which each item of `(batch,)` frames spends its budget.

    The budgets have the same options. `(layers, batch)` `rates` replace their fixed one.
    """
    options = budgets[0].options
    if options.rate_control == "search":
        rates = search_rates(quantizer, latents, lengths, budgets)
    return encode_at_rates(quantizer, latents, lengths, budgets, np.array(options.rates) if rates is None else rates)


def encode_at_rates(
    quantizer: Quantizer,
    latents: torch.Tensor,
    lengths: Ints,
    budgets: Sequence[Budget],
    rates: Floats,
    weights: torch.Tensor | None = None,
) -> list[Layer]:
    """The layers at these `(layers,)` or `(layers, batch)` rates. The last give up segments to stay within a budget.

    `(frames,)` `weights` say how much each frame's error counts, for the `joint` segmenter.
    """
    options = budgets[0].options

    def segment(residual: torch.Tensor, codebook: CodeScorer, earlier: Sequence[Bools]) -> Segments:
        scorer = codebook if weights is None else _Weighted(codebook, weights)
        ends, codes, _ = _segment_within(residual, scorer, earlier, lengths, budgets, rates)
        if codes is None and weights is not None and options.segmenter == "joint" and options.layerwise:
            # An item gets the same codes whether or not the others in its batch left the segmenter a choice.
            codes = best_codes(pool(scorer.scores(residual), to_durations(ends, residual.device)))
        return Segments(ends, codes)

    return quantizer.encode(latents, options, lengths, segment=segment)


def whole_segments(rates: Floats, frames: int, layerwise: bool) -> Floats:
    """`(layers,)` rates for so few frames that rounding each layer's segments down would show.

    The first layers round up and the others down, so that together they keep the rate.
    """
    wanted = rates * frames
    counts = np.floor(wanted + 1e-6)
    counts[np.flatnonzero(wanted > counts + 1e-6)[: int((wanted - counts).sum() + 1e-6)]] += 1
    return (counts if layerwise else np.round(wanted)) / frames


def search_rates(
    quantizer: Quantizer,
    latents: torch.Tensor,
    lengths: Ints,
    budgets: Sequence[Budget],
    least_penalties: Floats | None = None,
    weights: torch.Tensor | None = None,
) -> Floats:
    """The `(layers, batch)` rates at the one penalty that spends each item's budget.

    One of the `(batch,)` `least_penalties` that stays within its budget is taken as it is. The trials are greedy, so a
    beam runs only once, at the rates that they find. `weights` are those of `encode_at_rates`.
    """
    least = np.zeros(len(lengths)) if least_penalties is None else least_penalties
    searches = list(map(_PenaltySearch, budgets, lengths.tolist(), least.tolist()))
    greedy = budgets[0].options.with_control(threshold=1.0, beam_size=1)
    while left := [index for index, search in enumerate(searches) if search.rates is None]:
        penalties = np.array([math.exp(searches[index].log_penalty) for index in left])
        segment: Segment = functools.partial(segment_layer, options=greedy, lengths=lengths[left], penalties=penalties)
        if weights is not None:
            segment = _weighted(segment, _of_items(weights, lengths, left))
        layers = quantizer.encode(_of_items(latents, lengths, left), greedy, lengths[left], segment=segment)
        for index, ends in zip(left, split_frames([layer.ends for layer in layers], lengths[left]), strict=True):
            searches[index].update(ends)
    return np.array([search.rates for search in searches]).T


def _of_items(packed: torch.Tensor, lengths: Ints, chosen: list[int]) -> torch.Tensor:
    """The rows of the chosen items in a packed batch."""
    items = packed.split(lengths.tolist())
    return torch.cat([items[index] for index in chosen])


def _weighted(segment: Segment, weights: torch.Tensor) -> Segment:
    return lambda residual, codebook, earlier: segment(residual, _Weighted(codebook, weights), earlier)


@dataclass
class _PenaltySearch:
    """One item's search. Its `(layers,)` `rates` are None until it has ended, and `log_penalty` is the next to try."""

    budget: Budget
    length: int
    least_penalty: float
    # Each trial's excess and rates, and the logs of the nearest penalties that spent too much and too little.
    trials: list[tuple[float, Floats]] = field(default_factory=list)
    low: tuple[float, float] | None = None
    high: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        budget, options = self.budget, self.budget.options
        self.rates: Floats | None = np.ones(options.num_quantizers) if self.length == 1 else None
        self.log_penalty = math.log(self.least_penalty or options.initial_penalty or 1.0)
        self.allowed = max(budget.allowed(budget.in_frames(np.ones((1, self.length), bool)).shape[1]), 1)
        self.tolerance = max(_TOLERANCE * self.allowed, budget.segment_bits)

    def update(self, ends: Bools) -> None:
        """Take the `(layers, frames)` segment ends that the last penalty gave."""
        self.trials.append((excess := self.budget.excess(ends), ends.mean(1)))
        if self.least_penalty and len(self.trials) == 1 and excess <= 0:
            self.rates = ends.mean(1)
        elif abs(excess) <= self.tolerance or (excess < 0 and ends.all()) or len(self.trials) == _MOST_TRIALS:
            self.rates = self._best_rates()
        else:
            self.log_penalty = self._next_guess(excess, ends)

    def _next_guess(self, excess: float, ends: Bools) -> float:
        tried = self.log_penalty, excess
        self.low, self.high = low, high = (tried, self.high) if excess > 0 else (self.low, tried)
        if low and high:
            # Bits are far from linear in the penalty at either extreme, so the guess keeps off the ends.
            return low[0] + min(max(low[1] / (low[1] - high[1]), 0.1), 0.9) * (high[0] - low[0])
        step = math.log(self.budget.spent(ends) / self.allowed) / _ELASTICITY * 2 ** (len(self.trials) - 1)
        return self.log_penalty + min(max(step, -_LONGEST_STEP), _LONGEST_STEP)

    def _best_rates(self) -> Floats:
        excess, rates = min(self.trials, key=lambda each: abs(each[0]))
        every_frame = np.ones((len(rates), self.length), bool)
        if excess < -self.tolerance and (room := self.budget.excess(every_frame) - excess) > 0:
            # Even free segments went unused, which a codebook that does not pick the nearest codeword can cause.
            rates = rates + (1 - rates) * min(-excess / room, 1)
        # The last layer gets all the bits that are left.
        return np.append(rates[:-1], 1.0) if self.budget.options.layerwise else np.ones_like(rates)


class _Weighted(NamedTuple):
    codebook: CodeScorer
    weights: torch.Tensor

    def scores(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.codebook.scores(vectors) * self.weights[:, None]

    def gains(self, vectors: torch.Tensor) -> torch.Tensor | None:
        return None if (gains := self.codebook.gains(vectors)) is None else gains * self.weights[:, None]


def _segment_within(
    residual: torch.Tensor,
    codebook: CodeScorer,
    earlier: Sequence[Bools],
    lengths: Ints,
    budgets: Sequence[Budget],
    rates: Floats,
) -> Segments:
    """For each item, the segments of the layer's own rate, or the most that leave each later layer its fewest."""
    options, layer = budgets[0].options, len(earlier)
    if layer < options.full_rate_layers or (layer > 0 and not options.layerwise):
        return segment_layer(residual, codebook, earlier, options, lengths)

    def cut(counts: Ints) -> Segments:
        return segment_layer(residual, codebook, earlier, options, lengths, np.tile(counts / lengths, (layer + 1, 1)))

    later = options.num_quantizers - layer - 1
    bits_each = budgets[0].segment_bits * (1 if options.layerwise else options.num_quantizers)
    counts = segment_counts(rates[layer], lengths, options.max_duration)
    segments, left = cut(counts), list(range(len(lengths)))
    while True:
        following = _sparsest([*earlier, segments.ends], options, lengths) if options.layerwise else segments.ends
        items = split_frames([*earlier, segments.ends, *[following] * later], lengths)
        over = {index: excess for index in left if (excess := budgets[index].excess(items[index])) > 0}
        for index, excess in over.items():
            counts[index] = min(counts[index], items[index][layer].sum()) - max(int(excess // bits_each), 1)
        is_full = counts * options.max_duration < lengths
        if not (left := [index for index in over if not is_full[index]]):
            break
        segments = (segments.recut or cut)(counts)
    if not is_full.any():
        return segments
    # The layer before this one left room for just these.
    return Segments(np.where(is_full.repeat(lengths), _sparsest(earlier, options, lengths), segments.ends))


def _sparsest(earlier: Sequence[Bools], options: Options, lengths: Ints) -> Bools:
    """The fewest segments that any later layer may have."""
    ends = np.zeros(lengths.sum(), bool)
    ends[lengths.cumsum() - 1] = True
    is_anchored = options.free_layers < options.num_quantizers and earlier
    return cap_durations(ends, np.any(earlier, 0) if is_anchored else np.ones_like(ends), options.max_duration)
