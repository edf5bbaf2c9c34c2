"""Variable bitrate: speech gets the quality of its bandwidth, and pauses cost almost nothing.

Frames are first merged into *steps* that all layers share, so a pause shortens the aligned sequence too. Each step's
mean then goes through rate control as if it were a frame.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ..devices import to_device
from .bitrate import expected_bitrate, longest_in_speech
from .dp import cheapest_ends, pooling_costs
from .lace import Layer
from .options import Options
from .quantizer import Quantizer, split_frames
from .rate_control import Budget, encode_at_rates, encode_capped, search_rates, whole_segments
from .segments import Bools, Floats, Ints, Plan, cap_durations, pool, to_durations

# The penalties for a step and for a layer's segment, as fractions of the squared error of plain RVQ on speech.
_STEP_PENALTY = 0.3
_SEGMENT_PENALTY = 0.07
# Layers that merge at a fixed rate need steps only for the pauses.
_FIXED_RATE_STEP_PENALTY = 0.03
# At a fixed rate, speech takes segments from the pauses around it. It gets this much more where it can no longer.
_SPEECH_BONUS = 1.15
# A pause counts this much, so that its steps end where its latents jump. They do beside a word, as the encoder sees it
# coming, and a step across that would blur the word's start.
_PAUSE_IMPORTANCE = 0.03
_MOST_MEASURED_FRAMES = 400
_MEMORY_SECONDS, _MEMORY_FRAMES = 30.0, 4000
# A frame's error counts up to this multiple of the upper quartile.
_OUTLIER = 4.0


@dataclass
class SpeechError:
    """The squared error of plain RVQ on one stream's speech. It has a memory, for windows that hold little speech."""

    _errors: Floats = field(default_factory=lambda: np.zeros(0))
    _weights: Floats = field(default_factory=lambda: np.zeros(0))

    def update(self, errors: Floats, weights: Floats, seconds: float) -> float:
        """The error so far, after a window of this length whose frames have these errors and count this much."""
        kept = np.exp(-seconds / _MEMORY_SECONDS)
        self._errors = np.append(self._errors, errors[weights > 0])[-_MEMORY_FRAMES:]
        self._weights = np.append(kept * self._weights, weights[weights > 0])[-_MEMORY_FRAMES:]
        return max(_typical(self._errors, self._weights) if len(self._errors) else float(errors.mean()), 1e-12)


def _typical(errors: Floats, weights: Floats) -> float:
    """Σe² / Σe of each frame's squared error e, which is that of the speech whatever the fraction of pauses."""
    # One pop or click could make that so large that all speech merges.
    errors = errors.clip(max=_OUTLIER * np.quantile(errors, 0.75, method="inverted_cdf", weights=weights))
    return float(weights @ errors**2) / max(float(weights @ errors), 1e-30)


def encode_within(
    quantizer: Quantizer, latents: torch.Tensor, budget: Budget, lengths: Ints | None = None
) -> list[Layer]:
    """`Quantizer.encode` of bare latents with the budget's options. If they have a bandwidth, each item keeps to it."""
    lengths = np.array([len(latents)]) if lengths is None else lengths
    if budget.options.bandwidth is None:
        return quantizer.encode(latents, budget.options, lengths)
    if not budget.options.vbr:
        return encode_capped(quantizer, latents, lengths, [budget] * len(lengths))
    # With no audio to listen to, a pause is where the latents hardly change.
    memories = [SpeechError() for _ in lengths]
    importance = np.ones(len(latents))
    item_ends = np.isin(np.arange(len(latents)), lengths.cumsum() - 1)
    return encode_variably(quantizer, latents, lengths, [budget] * len(lengths), memories, importance, item_ends)


@torch.no_grad()
def encode_variably(
    quantizer: Quantizer,
    latents: torch.Tensor,
    lengths: Ints,
    budgets: Sequence[Budget],
    memories: Sequence[SpeechError],
    importance: Floats,
    step_ends: Bools,
) -> list[Layer]:
    """The layers for `(frames, dim)` latents, in which each item of `(batch,)` frames has a budget and a memory.

    Args:
        importance: `(frames,)` weights of the frames' errors: 0 in a pause, and 1 in ordinary speech.
        step_ends: `(frames,)`, true where a step must end, which includes the end of each item.
    """
    options = budgets[0].options
    if lengths.max() == 1:  # In the shortest live chunks there is nothing to merge, and so nothing to measure.
        return _encode_steps(quantizer, latents, lengths, budgets, lengths > 0, importance, np.ones(len(lengths)))
    with torch.autocast(latents.device.type, enabled=False):
        vectors = quantizer.stacks[-1].project_in(latents.float())
        errors = _speech_errors(quantizer, latents, lengths, budgets[0], memories, importance)
    importance = importance.clip(min=_PAUSE_IMPORTANCE)
    at_fixed_rate = options.rate_control == "fixed" and options.nominal_rate != 1
    penalties = (_FIXED_RATE_STEP_PENALTY if at_fixed_rate else _STEP_PENALTY) * errors.repeat(lengths)
    steps = _choose_steps(vectors, importance, step_ends, penalties, options.max_duration)
    layers = _encode_steps(quantizer, latents, lengths, budgets, steps, importance, errors)
    items = split_frames([layer.ends for layer in layers], lengths)
    is_over = (np.array(list(map(Budget.excess, budgets, items))) > 0).repeat(lengths)
    if steps[is_over].all():
        return layers
    # Near the lowest bitrate that `max_duration` allows, only frames can be shared out finely enough.
    return _encode_steps(quantizer, latents, lengths, budgets, steps | is_over, importance, errors)


def _speech_errors(
    quantizer: Quantizer,
    latents: torch.Tensor,
    lengths: Ints,
    budget: Budget,
    memories: Sequence[SpeechError],
    importance: Floats,
) -> Floats:
    """`(batch,)`: each memory's error, once it has heard its item in plain RVQ at the budget's bitrate."""
    options, sizes, strides = budget.options, budget.sizes, (-(-lengths // _MOST_MEASURED_FRAMES)).tolist()
    items = [item[::stride] for item, stride in zip(latents.split(lengths.tolist()), strides, strict=True)]
    measured, counts = torch.cat(items).float(), np.array(list(map(len, items)))
    depth = min(max(round(expected_bitrate(options, sizes) / sizes.layer_bitrate), 1), sizes.num_codebooks)
    plain = options.with_control(compression_rate=1.0, num_quantizers=depth, beam_size=1)
    *_, (first, stack) = quantizer.first_layers(depth)
    layers = quantizer.encode(measured, plain, counts)[first:]
    decoded = sum(codebook.decode(layer.codes) for codebook, layer in zip(stack.codebooks, layers, strict=True))
    errors = (stack.project_in(measured) - decoded).square().sum(-1).cpu().double().numpy()
    rows = zip(_split(importance, lengths), strides, strict=True)
    weights = [stride * row[::stride].clip(max=1) for row, stride in rows]
    return np.array(
        list(map(SpeechError.update, memories, _split(errors, counts), weights, lengths / sizes.frame_rate))
    )


def _choose_steps(
    vectors: torch.Tensor, importance: Floats, ends: Bools, penalties: Floats, max_duration: int
) -> Bools:
    """The paper's dynamic programme between these `ends`. A step counts as much as its most important frame."""
    runs = np.diff(np.flatnonzero(ends), prepend=-1)
    earlier = sliding_window_view(np.pad(importance, (max_duration - 1, 0)), max_duration)[:, ::-1]
    costs = pooling_costs(vectors, max_duration) * np.maximum.accumulate(earlier, 1).T ** 2
    return cheapest_ends(costs, Plan(runs, np.ones(len(vectors), bool), runs, max_duration, penalties))


def _encode_steps(
    quantizer: Quantizer,
    latents: torch.Tensor,
    lengths: Ints,
    budgets: Sequence[Budget],
    steps: Bools,
    importance: Floats,
    errors: Floats,
) -> list[Layer]:
    """Quantize the means of the steps that end where `(frames,)` `steps` is true, and give the layers in frames."""
    options, means = budgets[0].options, pool(latents.float(), to_durations(steps, latents.device))
    # Mimi's semantic layer, which is a stack of its own, has a code for every step.
    semantic = sum(len(stack.codebooks) for stack in quantizer.stacks[:-1]) * options.layerwise
    unmerged = max(semantic * (options.rate_control == "search"), options.full_rate_layers)
    inner = replace(options, max_duration=longest_in_speech(options), full_rate_layers=unmerged)
    items = _split(steps, lengths)
    counts = np.array([item.sum() for item in items])
    within = [
        replace(budget, options=inner, in_frames=functools.partial(_in_frames, item, options))
        for budget, item in zip(budgets, items, strict=True)
    ]
    # A step that was worth its penalty weighs no less than a frame of speech.
    summed = np.add.reduceat(importance, np.flatnonzero(np.roll(steps, 1)))
    weights = to_device(torch.from_numpy(summed.clip(min=1)).float(), means.device)
    if options.rate_control == "search":
        rates = search_rates(quantizer, means, counts, within, _SEGMENT_PENALTY * errors, weights)
    else:
        rates = np.stack([_fixed_rates(inner, item) for item in items], 1)
    layers = _spread(encode_at_rates(quantizer, means, counts, within, rates, weights), steps, options)
    if own := min(semantic, options.full_rate_layers):
        layers[:own] = quantizer.encode(
            latents, options.with_control(compression_rate=1.0, num_quantizers=own), lengths
        )
    return layers


def _fixed_rates(options: Options, steps: Bools) -> Floats:
    """`(layers,)` segments per step, for an item whose steps end where `(frames,)` `steps` is true.

    Each frame earns the options' rate, and no step takes more than one segment.
    """
    durations = np.diff(np.flatnonzero(steps), prepend=-1)
    wanted = (_SPEECH_BONUS * options.rates[0] * durations).clip(1 / options.max_duration, 1).sum()
    rate = min(wanted, options.rates[0] * len(steps)) / len(durations)
    return whole_segments(np.full(options.num_quantizers, rate), len(durations), options.layerwise)


def _in_frames(steps: Bools, options: Options, ends: Bools) -> Bools:
    """`(layers, steps)` segment ends to `(layers, frames)`, with what is then too long split between steps."""
    rows = np.zeros((len(ends), len(steps)), bool)
    rows[:, steps], rows[: options.full_rate_layers] = ends, True
    for layer, row in enumerate(rows):
        anchors = steps | row if layer < options.free_layers else rows[: options.free_layers].any(0)
        rows[layer] = cap_durations(row, anchors, options.max_duration)
    return rows


def _spread(layers: Sequence[Layer], steps: Bools, options: Options) -> list[Layer]:
    """Layers that count in steps, as layers that count in frames."""
    step_of_frame, device, result = steps.cumsum() - steps, layers[0].codes.device, []
    for layer, ends in zip(layers, _in_frames(steps, options, np.stack([each.ends for each in layers])), strict=True):
        segments = torch.from_numpy((layer.ends.cumsum() - layer.ends)[step_of_frame[ends]])
        result.append(Layer(layer.codes[to_device(segments, device)], to_durations(ends, device), ends))
    return result


def _split(values: np.ndarray, lengths: Ints) -> list[np.ndarray]:
    return np.split(values, lengths.cumsum()[:-1])
