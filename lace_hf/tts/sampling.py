"""The settings of generation, and sampling one step's codes and duration. Nothing here waits for the device."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import torch
from transformers import CompileConfig, GenerationConfig

from ..utils import check_names

NUMBERS = ("temperature", "top_p", "guidance_scale", "stay_quantile", "repetition_share")
"""The fields of `Sampling` that a graph takes as inputs. The others choose between branches, so they are traced in."""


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
        if min(self.top_k, self.repetition_window, self.max_seconds_per_phoneme, self.max_new_tokens - 1) < 0:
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
        """For a graph of the step: a copy whose `NUMBERS` are these `(1,)` tensors."""
        traced = copy.copy(self)
        vars(traced).update({name: tensors[name] for name in NUMBERS})
        return traced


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


class Noise(NamedTuple):
    """The uniform random numbers of one step. They are drawn outside it, so that it is pure. Unused ones are None.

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

    @classmethod
    def draw(
        cls, sampling: Sampling, like: torch.Tensor, tracks: bool, is_first: bool, generator: torch.Generator | None
    ) -> "Noise":
        """What these settings use, for a `(batch, layers)` tensor's shape and device. Seeds depend on this order."""

        def uniform(is_used: object, dimensions: int) -> torch.Tensor | None:
            if not (sampling.do_sample and is_used):
                return None
            return torch.rand(like.shape[:dimensions], device=like.device, generator=generator)

        return cls(
            duration=uniform(sampling.samples_timing, 1),
            repeat=uniform(sampling.protect_timing and not is_first, 2),
            code=uniform(True, 2),
            retry=uniform(sampling.repetition_window, 2),
            end=uniform(sampling.protect_end, 2),
            self_loop=uniform(sampling.samples_timing and tracks, 1),
            move=uniform(sampling.samples_timing and tracks, 1),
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
    end = logits.shape[-1] - 1
    if noise.repeat is not None:
        # A layer that has not started has nothing to repeat. Like one that has ended, it points at the end token.
        previous, has_code = recent[..., -1:].clamp(max=end), recent[..., -1] < end
        repeats = has_code & (noise.repeat < logits.softmax(-1).gather(-1, previous)[..., 0])
        others = logits.scatter(-1, previous, logits.gather(-1, previous).masked_fill(has_code[..., None], -torch.inf))
        return torch.where(
            repeats, recent[..., -1], sample_codes(others, recent, sampling, noise._replace(repeat=None))
        )
    choices = logits[..., :end] if sampling.protect_end else logits
    codes = sample(choices, sampling, noise.code)
    if sampling.repetition_window:
        count = (recent[..., -sampling.repetition_window :] == codes[..., None]).sum(-1)
        is_stuck = count > sampling.repetition_share * sampling.repetition_window
        codes = torch.where(is_stuck, _categorical((choices / sampling.temperature).softmax(-1), noise.retry), codes)
    if sampling.protect_end:
        codes = codes.masked_fill(noise.end < (logits / sampling.temperature).softmax(-1)[..., end], end)
    return codes


def sample_transitions(logits: torch.Tensor, survival: torch.Tensor, sampling: Sampling, noise: Noise) -> torch.Tensor:
    """`(batch, choices)` logits to `(batch,)` transitions. The self-loop keeps its probability, which sets the pace.

    `survival` is the `(batch,)` probability of the self-loops that the state has had so far. At each step another is
    likelier than not, so where timing is not sampled, a state ends at a quantile of its whole length.
    """
    self_loop = logits.softmax(-1)[..., 0]
    if not sampling.samples_timing:
        return (1 + logits[..., 1:].argmax(-1)) * (survival * self_loop <= 1 - sampling.stay_quantile)
    return (1 + sample(logits[..., 1:], sampling, noise.move)).masked_fill(noise.self_loop < self_loop, 0)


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


_SAMPLING = [field.name for field in fields(Sampling)]
_OF_THE_CALL = ["num_return_sequences", "max_length", "cache_implementation", "compile_config"]
_OF_THE_CALL += ["output_scores", "output_logits"]
# `pipeline` passes the first two to any model. The output here is always a mapping, and padding has no id.
_WITHOUT_EFFECT = ("return_dict_in_generate", "pad_token_id", "use_cache")
_OF_FORWARD = ("output_attentions", "output_hidden_states")
# These would change the result in transformers' own loop, unless they have this value. To ignore them would mislead.
_UNSUPPORTED = {
    **dict.fromkeys(["num_beams", "repetition_penalty", "typical_p"], 1),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["min_p", "max_time", "suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"]),
}


@dataclass(frozen=True)
class Settings:
    """How speech is sampled, and the fields of transformers' `GenerationConfig` that shape the call."""

    sampling: Sampling
    num_return_sequences: int = 1
    max_length: int | None = None
    output_scores: bool = False
    output_logits: bool = False
    cache_implementation: str = "dynamic"
    compile_config: CompileConfig | None = None

    def __post_init__(self) -> None:
        check_names([self.cache_implementation], ["dynamic", "static"], "cache_implementation")
        if self.num_return_sequences < 1 or (self.num_return_sequences > 1 and not self.sampling.do_sample):
            raise ValueError("num_return_sequences must be at least 1, and more than 1 needs do_sample=True.")

    def max_segments(self, symbols: int) -> int:
        """The limit that `max_length` or `max_new_tokens` sets, for `input_ids` of this length."""
        if self.max_length is None:
            return self.sampling.max_new_tokens
        if self.max_length <= symbols:
            raise ValueError(
                f"max_length={self.max_length} leaves no room after the text's {symbols} symbols. "
                "Raise it, or set max_new_tokens."
            )
        return self.max_length - symbols


def resolve(saved: GenerationConfig, passed: GenerationConfig | None, keywords: dict[str, Any]) -> Settings:
    """Merge the three. A value of None sets nothing."""
    given = {name: value for name, value in keywords.items() if name not in _WITHOUT_EFFECT}
    layers = [vars(saved), vars(passed) if passed else {}, given]
    merged: dict[str, Any] = {}
    for layer in layers:
        chosen = {name: value for name, value in layer.items() if value is not None}
        # As in transformers, `max_new_tokens` wins where both limits are set together.
        merged |= chosen | ({"max_length": None} if "max_new_tokens" in chosen else {})
    if refused := [name for name, neutral in _UNSUPPORTED.items() if merged.get(name, neutral) != neutral]:
        raise ValueError(f"This model has no {refused[0]}. A logits_processor or stopping_criteria may do the same.")
    if refused := list(filter(merged.get, _OF_FORWARD)):
        raise ValueError(f"generate has no {refused[0]}. Pass its tokens to the model with {refused[0]}=True.")
    check_names(given, [*_SAMPLING, *_OF_THE_CALL, *_UNSUPPORTED, *_OF_FORWARD], "generation setting")
    sampling = Sampling(**{name: merged[name] for name in _SAMPLING if name in merged})
    return Settings(sampling, **{name: merged[name] for name in _OF_THE_CALL if name in merged})


def generation_config_for(**settings: Any) -> GenerationConfig:
    """A generation config with the defaults of `Sampling`, under `settings`."""
    check_names(settings, _SAMPLING, "generation setting")
    sampling = asdict(Sampling(**settings))
    # transformers refuses to save settings that greedy decoding does not read.
    unread = () if sampling["do_sample"] else ("temperature", "top_p", "top_k")
    return GenerationConfig(**{name: value for name, value in sampling.items() if name not in unread})
