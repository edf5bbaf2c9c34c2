"""From one step's logits to its codes and duration. Nothing here waits for the device."""

from dataclasses import dataclass, replace

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Sampling:
    """How speech is drawn. These are fields of the saved generation config, and keywords of `generate`.

    Union alignment splits a segment into runs of one code, so a model learns to repeat and can get stuck doing it. The
    three guards against that are on by default. `PAPER_SAMPLING` turns them off.

    Attributes:
        do_sample: False takes the likeliest code and duration.
        temperature, top_p, top_k: For codes and durations alike. A `top_k` of 0 is no limit.
        guidance_scale: Above 1, codes are pushed away from those of a blank text (classifier-free guidance).
        limit_holds: Below the first layer, a code gets less likely the longer it lasts past `max_duration`.
        protect_end: The end token is drawn at its own probability, so the nucleus cannot cut it off.
        protect_timing: Durations, and whether a layer repeats its code, are drawn at their own probabilities too. A low
            temperature then makes the codes surer, without making the speech drone.
        steady_timing: Only the codes are drawn. Durations and moves are chosen as with `do_sample=False`, because a
            small model is unsure of them, and a sound that is drawn too short or too long is often misheard.
        stay_quantile: With `track_phonemes`, where timing is not drawn, a symbol lasts this quantile of the lengths
            that the model predicts for it. Higher is slower.
        repetition_window, repetition_share: Repetition-aware sampling, after VALL-E 2. A code that fills more than
            this share of the layer's last steps is drawn again, from the whole distribution. A window of 0 is off.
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
    def draws_timing(self) -> bool:
        """Whether durations and moves are left to chance."""
        return self.do_sample and not self.steady_timing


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


def draw(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator | None) -> torch.Tensor:
    """`(..., choices)` logits to `(...)` choices, by nucleus sampling."""
    if not sampling.do_sample:
        return logits.argmax(-1)
    scores, no_ids = logits.flatten(0, -2) / sampling.temperature, torch.LongTensor()
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(no_ids, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(no_ids, scores)
    return _categorical(scores, generator).view(logits.shape[:-1])


def draw_durations(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator | None) -> torch.Tensor:
    """`(batch, max_duration)` logits to `(batch,)` frames."""
    if not sampling.draws_timing:
        return 1 + logits.argmax(-1)
    return 1 + (_categorical(logits, generator) if sampling.protect_timing else draw(logits, sampling, generator))


def draw_codes(
    logits: torch.Tensor, recent: torch.Tensor, sampling: Sampling, generator: torch.Generator | None
) -> torch.Tensor:
    """`(batch, layers, size + 1)` logits to `(batch, layers)` codes. The last choice is the end token.

    `recent` is `(batch, layers, steps)`: what each layer has drawn so far.
    """
    if not sampling.do_sample:
        return logits.argmax(-1)
    if sampling.protect_timing and recent.shape[-1]:
        is_repeat = torch.arange(logits.shape[-1], device=logits.device) == recent[..., -1:]
        repeats = _bernoulli((logits.softmax(-1) * is_repeat).sum(-1), generator)
        others = logits.masked_fill(is_repeat, -torch.inf)
        new = draw_codes(others, recent, replace(sampling, protect_timing=False), generator)
        return torch.where(repeats, recent[..., -1], new)
    end, tempered = logits.shape[-1] - 1, logits / sampling.temperature
    choices = slice(end if sampling.protect_end else None)
    codes = draw(logits[..., choices], sampling, generator)
    if sampling.repetition_window:
        repeats = (recent[..., -sampling.repetition_window :] == codes[..., None]).sum(-1)
        is_stuck = repeats > sampling.repetition_share * sampling.repetition_window
        codes = torch.where(is_stuck, _categorical(tempered[..., choices], generator), codes)
    if sampling.protect_end:
        codes = codes.masked_fill(_bernoulli(tempered.softmax(-1)[..., end], generator), end)
    return codes


def draw_moves(
    logits: torch.Tensor, stay_chance: torch.Tensor, sampling: Sampling, generator: torch.Generator | None
) -> torch.Tensor:
    """`(batch, moves)` logits to `(batch,)` moves. Whether to stay is not sharpened, as that would change the pace.

    `stay_chance` is `(batch,)`: the chance of having stayed on the symbol until now. Each further step is likelier to
    stay than not, so a stay that is not drawn ends at a quantile of its whole length.
    """
    chance = logits.softmax(-1)[..., 0]
    if not sampling.draws_timing:
        return (1 + logits[..., 1:].argmax(-1)) * (stay_chance * chance <= 1 - sampling.stay_quantile)
    stays = _bernoulli(chance, generator)
    return (1 + draw(logits[..., 1:], sampling, generator)) * ~stays


def _bernoulli(chances: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    return torch.rand(chances.shape, device=chances.device, generator=generator) < chances


def _categorical(scores: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    # One uniform number per row is much cheaper than the noise per choice that `torch.multinomial` draws.
    cumulative = scores.softmax(-1).cumsum(-1)
    point = 1 - torch.rand(*scores.shape[:-1], 1, device=scores.device, generator=generator)
    return (cumulative < point * cumulative[..., -1:]).sum(-1)
