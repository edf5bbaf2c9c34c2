"""Variable bitrate: speech gets the quality of its bandwidth, and pauses cost almost nothing.

Frames are first merged into *steps* that all layers share, so a pause shortens the aligned sequence too. The layers
then merge steps as they would merge frames.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ..devices import to_device
from .bitrate import expected_bitrate, longest_in_speech
from .budget import Budget
from .dp import cheapest_ends, pooling_costs
from .lace import Layer
from .options import Options
from .quantizer import Quantizer
from .segments import Bools, Floats, Ints, Plan, cap_durations, pool, to_durations

# The penalty for a step, as a fraction of the squared error of plain RVQ on speech.
_STEP_PENALTY = 0.3
# Layers that merge at a fixed rate need steps only for the pauses.
_FIXED_RATE_STEP_PENALTY = 0.03
# A pause counts this much, so that its steps end where its latents jump. They do beside a word, as the encoder sees it
# coming, and a step across that would blur the word's start.
PAUSE_IMPORTANCE = 0.03

# The error on speech is measured on at most this many frames of a window, and remembered for this long.
_MOST_MEASURED_FRAMES = 400
_MEMORY_SECONDS = 30.0
_MEMORY_FRAMES = 4000
# A frame's error counts up to this multiple of the upper quartile.
_OUTLIER = 4.0


@dataclass
class SpeechError:
    """The squared error of plain RVQ on one stream's speech. It has a memory, for windows that hold little speech."""

    _errors: Floats = field(default_factory=lambda: np.zeros(0))
    _weights: Floats = field(default_factory=lambda: np.zeros(0))

    def update(self, errors: Floats, weights: Floats, seconds: float) -> float:
        """The error so far, after a window of this length whose frames have these errors and count this much."""
        decay = np.exp(-seconds / _MEMORY_SECONDS)
        self._errors = np.append(self._errors, errors[weights > 0])[-_MEMORY_FRAMES:]
        self._weights = np.append(decay * self._weights, weights[weights > 0])[-_MEMORY_FRAMES:]
        return max(self._typical() if len(self._errors) else float(errors.mean()), 1e-12)

    def _typical(self) -> float:
        """Σe² / Σe of each frame's squared error e, which is that of the speech whatever the fraction of pauses."""
        # One pop or click could make that so large that all speech merges.
        order = self._errors.argsort()
        below = self._weights[order].cumsum()
        upper_quartile = self._errors[order[below.searchsorted(0.75 * below[-1])]]
        errors = self._errors.clip(max=_OUTLIER * upper_quartile)
        return float(self._weights @ errors**2) / max(float(self._weights @ errors), 1e-30)


@dataclass(frozen=True)
class Item:
    """What the quantizer knows of one item beside its latents. Without `vbr`, it reads only the length and the budget.

    Attributes:
        importance: `(frames,)` weights of the frames' errors: 0 in a pause, and 1 in ordinary speech.
        step_ends: `(frames,)`, true where a step must end, which includes the last frame.
        speech_error: That of the item's stream, which this item updates.
    """

    budget: Budget
    importance: Floats
    step_ends: Bools
    speech_error: SpeechError = field(default_factory=SpeechError)

    @classmethod
    def without_audio(cls, budget: Budget, num_frames: int) -> "Item":
        """With no audio to listen to, all frames count alike, and a pause is where the latents hardly change."""
        return cls(budget, np.ones(num_frames), np.arange(num_frames) == num_frames - 1)

    @property
    def num_frames(self) -> int:
        return len(self.importance)


def measure_speech_errors(
    quantizer: Quantizer, latents: torch.Tensor, items: Sequence[Item], options: Options
) -> Floats:
    """`(batch,)`: each item's `speech_error`, once its latents have gone through plain RVQ at the options' bitrate."""
    strides = [-(-item.num_frames // _MOST_MEASURED_FRAMES) for item in items]
    item_latents = latents.split([item.num_frames for item in items])
    measured = [frames[::stride] for frames, stride in zip(item_latents, strides, strict=True)]
    counts = np.array([len(frames) for frames in measured])

    sizes = items[0].budget.sizes
    depth = min(max(round(expected_bitrate(options, sizes) / sizes.layer_bitrate), 1), sizes.num_codebooks)
    plain = options.with_control(compression_rate=1.0, num_quantizers=depth, beam_size=1)
    errors = _last_stack_errors(quantizer, torch.cat(measured).float(), plain, counts)

    speech_errors = []
    for item, stride, own in zip(items, strides, np.split(errors, counts.cumsum()[:-1]), strict=True):
        weights = stride * item.importance[::stride].clip(max=1)
        speech_errors.append(item.speech_error.update(own, weights, item.num_frames / sizes.frame_rate))
    return np.array(speech_errors)


def _last_stack_errors(quantizer: Quantizer, latents: torch.Tensor, plain: Options, lengths: Ints) -> Floats:
    """The `(frames,)` squared errors that plain RVQ leaves in the last stack that it uses."""
    *_, (first, stack) = quantizer.first_layers(plain.num_quantizers)
    layers = quantizer.encode(latents, plain, lengths)[first:]
    with torch.autocast(latents.device.type, enabled=False):
        decoded = sum(codebook.decode(layer.codes) for codebook, layer in zip(stack.codebooks, layers, strict=True))
        errors = (stack.project_in(latents) - decoded).square().sum(-1)
    return errors.cpu().double().numpy()


def choose_steps(
    quantizer: Quantizer, latents: torch.Tensor, items: Sequence[Item], speech_errors: Floats, options: Options
) -> Bools:
    """`(frames,)`, true where a step ends. It is the paper's dynamic programme, between the items' own `step_ends`."""
    with torch.autocast(latents.device.type, enabled=False):
        vectors = quantizer.stacks[-1].project_in(latents.float())
    longest = options.max_duration

    # A step counts as much as its most important frame.
    padded = np.pad(_importance(items), (longest - 1, 0))
    looking_back = sliding_window_view(padded, longest)[:, ::-1]
    costs = pooling_costs(vectors, longest) * np.maximum.accumulate(looking_back, 1).T ** 2

    at_fixed_rate = options.rate_control == "fixed" and options.nominal_rate != 1
    fraction = _FIXED_RATE_STEP_PENALTY if at_fixed_rate else _STEP_PENALTY
    penalties = fraction * speech_errors.repeat([item.num_frames for item in items])
    runs = np.diff(np.flatnonzero(np.concatenate([item.step_ends for item in items])), prepend=-1)
    return cheapest_ends(costs, Plan(runs, np.ones(len(vectors), bool), runs, longest, penalties))


def _importance(items: Sequence[Item]) -> Floats:
    return np.concatenate([item.importance for item in items]).clip(min=PAUSE_IMPORTANCE)


@dataclass(frozen=True)
class Steps:
    """A packed batch as rate control sees it. Without `vbr`, each frame is a step.

    Attributes:
        vectors: `(steps, dim)`, the mean of each step's latents.
        lengths: `(batch,)` steps per item.
        options: How the layers merge steps, so its `max_duration` counts steps. Each item's budget counts frames.
        item_ends: For each item, `(frames,)` that are true where a step ends.
        weights: `(steps,)`, how much each step's error counts. None if all count alike.
    """

    vectors: torch.Tensor
    lengths: Ints
    items: Sequence[Item]
    options: Options
    item_ends: Sequence[Bools]
    weights: torch.Tensor | None = None

    @classmethod
    def of_frames(cls, latents: torch.Tensor, items: Sequence[Item], options: Options) -> "Steps":
        """A step for each frame of `(frames, dim)` latents."""
        lengths = np.array([item.num_frames for item in items])
        return cls(latents, lengths, items, options, [np.ones(length, bool) for length in lengths])

    @classmethod
    def pooled(
        cls, latents: torch.Tensor, items: Sequence[Item], ends: Bools, options: Options, num_semantic: int
    ) -> "Steps":
        """The steps that end where `(frames,)` `ends` is true. A search does not merge them in the semantic layers."""
        means = pool(latents.float(), to_durations(ends, latents.device))
        item_ends = np.split(ends, np.cumsum([item.num_frames for item in items])[:-1])
        lengths = np.array([own.sum() for own in item_ends])

        unmerged = max(num_semantic if options.rate_control == "search" else 0, options.full_rate_layers)
        in_steps = replace(options, max_duration=longest_in_speech(options), full_rate_layers=unmerged)

        # A step that was worth its penalty weighs no less than a frame of speech.
        starts = np.flatnonzero(np.roll(ends, 1))
        weights = torch.from_numpy(np.add.reduceat(_importance(items), starts).clip(min=1)).float()
        return cls(means, lengths, items, in_steps, item_ends, to_device(weights, means.device))

    def to_frames(self, index: int, ends: Bools) -> Bools:
        """One item's `(layers, steps)` segment ends as `(layers, frames)`."""
        return self._to_frames(self.item_ends[index], ends) if self.options.vbr else ends

    def spread(self, layers: Sequence[Layer]) -> list[Layer]:
        """The batch's layers, which count in steps, as layers that count in frames."""
        step_ends = np.concatenate(self.item_ends)
        step_of_frame = step_ends.cumsum() - step_ends
        frame_ends = self._to_frames(step_ends, np.stack([layer.ends for layer in layers]))
        device = self.vectors.device
        spread = []
        for layer, ends in zip(layers, frame_ends, strict=True):
            segment_of_step = layer.ends.cumsum() - layer.ends
            segments = to_device(torch.from_numpy(segment_of_step[step_of_frame[ends]]), device)
            spread.append(Layer(layer.codes[segments], to_durations(ends, device), ends))
        return spread

    def _to_frames(self, step_ends: Bools, ends: Bools) -> Bools:
        """A segment that is too long in frames is split between two of its steps."""
        options = self.items[0].budget.options
        rows = np.zeros((len(ends), len(step_ends)), bool)
        rows[:, step_ends] = ends
        rows[: options.full_rate_layers] = True
        for layer, row in enumerate(rows):
            anchors = step_ends | row if layer < options.free_layers else rows[: options.free_layers].any(0)
            rows[layer] = cap_durations(row, anchors, options.max_duration)
        return rows
