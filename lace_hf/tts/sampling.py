"""The settings of sampling, and sampling one step's codes and duration. Nothing here waits for the device."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from ..utils import check_names

GRAPH_INPUTS = ("temperature", "top_p", "guidance_scale", "stay_quantile", "repetition_share")
"""The fields of `Sampling` that a graph takes as inputs. The others choose between branches, so they are traced in."""

PAPER_SAMPLING = {
    "temperature": 1.0,
    "top_p": 0.8,
    "guidance_scale": 1.0,
    "limit_holds": False,
    "protect_end": False,
    "protect_timing": False,
    "steady_timing": False,
    "repetition_window": 0,
}


@dataclass(frozen=True)
class Sampling:
    """How speech is sampled. These are fields of the saved generation config, and keywords of `generate`.

    Union alignment splits a segment into runs of one code, so a model learns to repeat and can get stuck doing it.
    Three sampling constraints against that are on by default. `PAPER_SAMPLING` turns them off.

    Attributes:
        do_sample: False takes the likeliest code and duration.
        temperature, top_p, top_k: For codes and durations alike. A `top_k` of 0 is no limit.
        guidance_scale: Above 1, codes are pushed away from those of a blank text (classifier-free guidance).
        limit_holds: Below the first layer, a code gets less likely the longer it lasts past `max_duration`.
        protect_end: The end token is sampled at its own probability, so the nucleus cannot cut it off.
        protect_timing: Durations, and whether a layer repeats its code, are sampled at their own probabilities too. A
            low temperature then sharpens the codes, without making the speech drone.
        steady_timing: Only the codes are sampled. Durations and transitions are chosen as with `do_sample=False`,
            because a small model is unsure of them, and a phoneme that is too short or too long is often misheard.
        stay_quantile: With `track_phonemes`, where timing is not sampled, a symbol lasts this quantile of the lengths
            that the model predicts for it. Higher is slower.
        repetition_window, repetition_share: Repetition-aware sampling, after VALL-E 2. A code that fills more than
            this fraction of the layer's last steps is sampled again, from the whole distribution. A window of 0 is off.
        max_seconds_per_phoneme: Speech is cut off at this times the length of the text, plus a second.
        max_new_tokens: It is also cut off at this many segments.
    """

    do_sample: bool = True
    temperature: float = 1.0
    top_p: float = 0.8
    top_k: int = 0
    guidance_scale: float = 1.0
    limit_holds: bool = True
    protect_end: bool = True
    protect_timing: bool = False
    steady_timing: bool = False
    stay_quantile: float = 0.5
    repetition_window: int = 10
    repetition_share: float = 0.4
    max_seconds_per_phoneme: float = 0.2
    max_new_tokens: int = 10_000

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise ValueError(f"temperature must be above 0, not {self.temperature}. For none, pass do_sample=False.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 < self.stay_quantile < 1:
            raise ValueError(f"stay_quantile must be above 0 and below 1, not {self.stay_quantile}.")
        if min(self.top_k, self.repetition_window, self.max_seconds_per_phoneme) < 0 or self.max_new_tokens < 1:
            raise ValueError("top_k, repetition_window and the limits on length must not be negative or leave no room.")

    @property
    def samples_timing(self) -> bool:
        """Whether durations and transitions are sampled."""
        return self.do_sample and not self.steady_timing

    @property
    def is_guided(self) -> bool:
        """Whether classifier-free guidance is on."""
        return self.guidance_scale != 1

    def with_inputs(self, tensors: Mapping[str, torch.Tensor]) -> "Sampling":
        """For a graph of the step: a copy whose `GRAPH_INPUTS` are these `(1,)` tensors."""
        traced = copy.copy(self)
        vars(traced).update({name: tensors[name] for name in GRAPH_INPUTS})
        return traced


SAMPLING_FIELDS = [field.name for field in fields(Sampling)]


def generation_config_for(**settings: Any) -> GenerationConfig:
    """A generation config with the defaults of `Sampling`, under `settings`."""
    check_names(settings, SAMPLING_FIELDS, "generation setting")
    sampling = asdict(Sampling(**settings))
    # transformers refuses to save settings that greedy decoding does not read.
    unread = () if sampling["do_sample"] else ("temperature", "top_p", "top_k")
    return GenerationConfig(**{name: value for name, value in sampling.items() if name not in unread})


class Noise(NamedTuple):
    """The uniform random numbers of one step. They are made outside it, so that it is pure. Unused ones are None.

    Attributes:
        duration, self_loop, move: `(batch,)`, for the timing.
        repeat, code, retry, end: `(batch, layers)`: whether to repeat a code, which code, which in place of a stuck
            one, and whether to end.
    """

    duration: Any = None
    repeat: Any = None
    code: Any = None
    retry: Any = None
    end: Any = None
    self_loop: Any = None
    move: Any = None


def sample_noise(
    sampling: Sampling, like: torch.Tensor, tracks_phonemes: bool, is_first: bool, generator: torch.Generator | None
) -> Noise:
    """What these settings use, for a `(batch, layers)` tensor's shape and device. Seeds depend on this order."""
    if not sampling.do_sample:
        return Noise()

    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(shape, device=like.device, generator=generator)

    batch, layers = like.shape
    samples_transitions = sampling.samples_timing and tracks_phonemes
    return Noise(
        duration=uniform(batch) if sampling.samples_timing else None,
        repeat=uniform(batch, layers) if sampling.protect_timing and not is_first else None,
        code=uniform(batch, layers),
        retry=uniform(batch, layers) if sampling.repetition_window else None,
        end=uniform(batch, layers) if sampling.protect_end else None,
        self_loop=uniform(batch) if samples_transitions else None,
        move=uniform(batch) if samples_transitions else None,
    )


def sample(logits: torch.Tensor, sampling: Sampling, uniform: torch.Tensor) -> torch.Tensor:
    """`(..., choices)` logits and `(...)` random numbers to `(...)` choices, by nucleus sampling."""
    scores = logits / sampling.temperature
    if 0 < sampling.top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[..., -1:], -torch.inf)
    probabilities = scores.softmax(-1)
    # A graph cannot branch on its input.
    if torch.is_tensor(sampling.top_p) or sampling.top_p < 1:
        probabilities = _nucleus(probabilities, sampling.top_p)
    return _categorical(probabilities, uniform)


def sample_durations(logits: torch.Tensor, sampling: Sampling, noise: Noise) -> torch.Tensor:
    """`(batch, max_duration)` logits to `(batch,)` frames."""
    if not sampling.samples_timing:
        return 1 + logits.argmax(-1)
    if sampling.protect_timing:
        return 1 + _categorical(logits.softmax(-1), noise.duration)
    return 1 + sample(logits, sampling, noise.duration)


def sample_codes(logits: torch.Tensor, recent: torch.Tensor, sampling: Sampling, noise: Noise) -> torch.Tensor:
    """`(batch, layers, size + 1)` logits to `(batch, layers)` codes. The last choice is the end token.

    `recent` is `(batch, layers, steps)`: what each layer has sampled of late.
    """
    if not sampling.do_sample:
        return logits.argmax(-1)
    if noise.repeat is None:
        return _sample_constrained(logits, recent, sampling, noise)

    # `protect_timing`: first whether to repeat the last code, at its own probability, and then which other to take.
    end = logits.shape[-1] - 1
    last = recent[..., -1]
    has_code = last < end
    # A layer that has not started has nothing to repeat. Like one that has ended, it points at the end token.
    index = last.clamp(max=end)[..., None]
    repeats = has_code & (noise.repeat < logits.softmax(-1).gather(-1, index)[..., 0])
    ruled_out = logits.gather(-1, index).masked_fill(has_code[..., None], -torch.inf)
    others = _sample_constrained(logits.scatter(-1, index, ruled_out), recent, sampling, noise)
    return torch.where(repeats, last, others)


def sample_transitions(logits: torch.Tensor, survival: torch.Tensor, sampling: Sampling, noise: Noise) -> torch.Tensor:
    """`(batch, choices)` logits to `(batch,)` transitions. The self-loop keeps its probability, which sets the pace.

    `survival` is the `(batch,)` probability of the self-loops that the state has had so far. At each step another is
    likelier than not, so where timing is not sampled, a state ends at a quantile of its whole length.
    """
    self_loop = logits.softmax(-1)[..., 0]
    if sampling.samples_timing:
        moves = 1 + sample(logits[..., 1:], sampling, noise.move)
        stays = noise.self_loop < self_loop
    else:
        moves = 1 + logits[..., 1:].argmax(-1)
        stays = survival * self_loop > 1 - sampling.stay_quantile
    return moves.masked_fill(stays, 0)


def _sample_constrained(logits: torch.Tensor, recent: torch.Tensor, sampling: Sampling, noise: Noise) -> torch.Tensor:
    """Nucleus sampling of codes, with repetition-aware sampling and `protect_end`."""
    end = logits.shape[-1] - 1
    choices = logits[..., :end] if sampling.protect_end else logits
    codes = sample(choices, sampling, noise.code)
    if sampling.repetition_window:
        count = (recent[..., -sampling.repetition_window :] == codes[..., None]).sum(-1)
        is_stuck = count > sampling.repetition_share * sampling.repetition_window
        retried = _categorical((choices / sampling.temperature).softmax(-1), noise.retry)
        codes = torch.where(is_stuck, retried, codes)
    if noise.end is not None:
        end_probability = (logits / sampling.temperature).softmax(-1)[..., end]
        codes = codes.masked_fill(noise.end < end_probability, end)
    return codes


def _nucleus(probabilities: torch.Tensor, top_p: float) -> torch.Tensor:
    """With 0 for the least likely choices that together have at most `1 - top_p`. Ties at the edge all stay."""
    # Choices under this floor are outside whatever their order, and a sort is much faster when they are all equal.
    floor = (1 - top_p) / (probabilities.shape[-1] + 1)
    ordered = (probabilities * (probabilities > floor)).topk(probabilities.shape[-1]).values
    last = _count(ordered.cumsum(-1) < top_p)[..., None].clamp(max=probabilities.shape[-1] - 1)
    return probabilities * (probabilities >= ordered.gather(-1, last))


def _categorical(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    # One uniform number per row is much cheaper than the noise per choice that `torch.multinomial` needs.
    cumulative = weights.cumsum(-1)
    return _count(cumulative < (1 - uniform[..., None]) * cumulative[..., -1:])


def _count(flags: torch.Tensor) -> torch.Tensor:
    # ONNX Runtime adds floats many times as fast as integers.
    return flags.float().sum(-1).long()
