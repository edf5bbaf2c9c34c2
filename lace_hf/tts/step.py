"""One step of generation: the model, guidance, sampling and the next state.

`take_step` is a pure function that reads nothing from the device. Its shapes are fixed but for those of a dynamic
cache, which is also all that it changes in place. Eager torch, `torch.compile` and the ONNX export all run it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F
from transformers import Cache

from .sampling import Noise, Sampling, sample_codes, sample_durations, sample_transitions
from .sequences import Logits, Prompt, SpeechInputs

ScoreProcessor = Callable[[torch.Tensor], torch.Tensor]
"""Changes a step's `(batch, layers, size + 1)` scores before they are sampled."""

UNKNOWN_LENGTH = 2**31
# For each frame that a code repeats past `max_duration`. Two real segments in a row can have one code, so it is finite.
_REPEAT_PENALTY = 0.25


class Limits(NamedTuple):
    """Where each item's first layer ends. All are `(batch,)`.

    Attributes:
        max_frames, max_segments: It is cut off once it has this many frames, or segments.
        num_states: A model that tracks phonemes ends when it has passed this many states, and not before.
    """

    max_frames: torch.Tensor
    max_segments: torch.Tensor
    num_states: torch.Tensor


class StepState(NamedTuple):
    """All that a step needs of those before it, beside the decoder's cache. The default shape is `(batch,)`.

    Attributes:
        step: `(1,)`: how many steps were taken.
        codes: `(batch, layers, window)`: the latest steps in the delay pattern, the newest last.
        durations: `(batch, layers)`: those of the segments that the layers' newest codes belong to.
        run_frames: `(batch, layers)`: how long each layer's code has lasted.
        frames: The frames of all segments so far.
        lengths: The number of segments, or `UNKNOWN_LENGTH` until the first layer ends.
        was_cut_off: Whether a limit ended it.
        phoneme, phoneme_frames: With `track_phonemes`, the HMM state and the frames spent in it.
        survival: The probability of all self-loops in that state.
    """

    step: torch.Tensor
    codes: torch.Tensor
    durations: torch.Tensor
    run_frames: torch.Tensor
    frames: torch.Tensor
    lengths: torch.Tensor
    was_cut_off: torch.Tensor
    phoneme: torch.Tensor
    phoneme_frames: torch.Tensor
    survival: torch.Tensor

    @classmethod
    def first(cls, batch: int, layers: int, end_token: int, sampling: Sampling, device: torch.device) -> "StepState":
        """Before the first step."""

        def full(value: float, *shape: int) -> torch.Tensor:
            return torch.full((batch, *shape), value, device=device)

        return cls(
            step=torch.zeros(1, dtype=torch.long, device=device),
            codes=full(end_token + 1, layers, max(layers + 1, sampling.repetition_window)),
            durations=full(0, layers),
            run_frames=full(0, layers),
            frames=full(0),
            lengths=full(UNKNOWN_LENGTH),
            was_cut_off=full(False),
            phoneme=full(0),
            phoneme_frames=full(0),
            survival=full(1.0).float(),
        )


class StepOutput(NamedTuple):
    """The next state, and the `(batch, layers, size + 1)` logits of the codes, before and after guidance."""

    state: StepState
    logits: torch.Tensor
    scores: torch.Tensor


def take_step(
    model: Any,
    sampling: Sampling,
    prompt: Prompt,
    limits: Limits,
    state: StepState,
    noise: Noise,
    mask: torch.Tensor | None,
    positions: torch.Tensor,
    cache: Cache | None,
    process: ScoreProcessor | None = None,
) -> StepOutput:
    """Sample one code for each layer, and a duration.

    Args:
        model: A `LaceTTSForCausalLM`.
        prompt: Its `embeddings` are those that are not yet in the cache, so only the first step has any. For guidance,
            its rows are the items, and then the same items with blank texts.
        mask, positions, cache: As for `predict_steps`.
        process: The caller's logits processors.
    """
    batch = state.codes.shape[0]
    is_guided = prompt.embeddings.shape[0] > batch
    speech = _speech_inputs(model, prompt, state, is_guided)
    logits: Logits = model.predict_steps(prompt, speech, mask, positions, cache).logits

    code_logits = logits.codes[:, -1].float()
    scores = code_logits
    if is_guided:
        with_text, blank = code_logits.log_softmax(-1).chunk(2)
        scores = blank + sampling.guidance_scale * (with_text - blank)
    if process is not None:
        scores = process(scores)

    duration_logits = logits.durations[:batch, -1].float()
    duration = sample_durations(duration_logits, sampling, noise)
    # Each layer now begins the segment that the layer above it began in the last step.
    durations = torch.cat([duration[:, None], state.durations[:, :-1]], 1)

    tracks_phonemes = logits.transitions is not None
    layers = torch.arange(scores.shape[1], device=scores.device)
    allowed = _restrict_end_token(scores, state, layers, tracks_phonemes)
    if sampling.limit_holds:
        allowed = _penalize_long_repeats(allowed, state, durations, layers, max_duration=duration_logits.shape[-1])
    if tracks_phonemes:
        # Such a model has no use for the end token, so the step need not sample it.
        noise = noise._replace(end=None)
    codes = sample_codes(allowed, state.codes, sampling, noise)

    wants_to_end = state.phoneme >= limits.num_states if tracks_phonemes else codes[:, 0] == model.end_token
    state = _next_state(state, codes, durations, wants_to_end, limits, layers, model.end_token)
    if logits.transitions is not None:
        state = _next_phoneme(state, logits.transitions[:batch, -1].float(), duration, sampling, noise)
    return StepOutput(state, code_logits[:batch], scores)


def _speech_inputs(model: Any, prompt: Prompt, state: StepState, is_guided: bool) -> SpeechInputs:
    """What the last step sampled, as the decoder's next input. Guidance gives it to the rows of blank texts too."""

    def rows(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor, tensor]) if is_guided else tensor

    conditioning = None
    if prompt.phoneme_states is not None:
        phoneme = rows(state.phoneme)[:, None]
        frames = rows(state.phoneme_frames)[:, None]
        conditioning = model.tracker.condition(prompt.phoneme_states, phoneme, frames)
    codes = state.codes[..., -model.codes.context_steps :]
    return SpeechInputs(rows(codes), rows(state.durations[:, :1]), conditioning)


def _restrict_end_token(
    scores: torch.Tensor, state: StepState, layers: torch.Tensor, tracks_phonemes: bool
) -> torch.Tensor:
    """Only the first layer ends the speech, and only after a segment. In a tracking model the transitions do."""
    if tracks_phonemes:
        return F.pad(scores[..., :-1], (0, 1), value=-torch.inf)
    must_go_on = (layers > 0) | (state.step == 0)
    end_scores = scores[..., -1:].masked_fill(must_go_on[:, None], -torch.inf)
    return torch.cat([scores[..., :-1], end_scores], -1)


def _penalize_long_repeats(
    scores: torch.Tensor, state: StepState, durations: torch.Tensor, layers: torch.Tensor, max_duration: int
) -> torch.Tensor:
    """`limit_holds`: in all layers but the first, the last code loses score for each frame past `max_duration`."""
    excess = (state.run_frames + durations - max_duration).clamp(min=0) * layers.sign()
    last = state.codes[..., -1:].clamp(max=scores.shape[-1] - 1)
    return scores.scatter_add(-1, last, -_REPEAT_PENALTY * excess[..., None].float())


def _next_state(
    state: StepState,
    codes: torch.Tensor,
    durations: torch.Tensor,
    wants_to_end: torch.Tensor,
    limits: Limits,
    layers: torch.Tensor,
    end_token: int,
) -> StepState:
    """Add the `(batch, layers)` codes and durations that were just sampled.

    An item's length is unknown until its first layer ends. The deeper layers then run on until each has as many
    segments, so the delayed tail is never cut.
    """
    is_at_limit = (state.frames >= limits.max_frames) | (state.step >= limits.max_segments)
    ends = (state.lengths == UNKNOWN_LENGTH) & (is_at_limit | wants_to_end)
    lengths = torch.where(ends, state.step, state.lengths)

    segments = state.step - layers
    is_over = segments >= lengths[:, None]
    durations = durations.masked_fill(is_over, 0)
    newest = codes.masked_fill(segments < 0, end_token + 1).masked_fill(is_over, end_token)
    return state._replace(
        step=state.step + 1,
        codes=torch.cat([state.codes[..., 1:], newest[..., None]], -1),
        durations=durations,
        run_frames=state.run_frames.masked_fill(codes != state.codes[..., -1], 0) + durations,
        frames=state.frames + durations[:, 0],
        lengths=lengths,
        was_cut_off=state.was_cut_off | (ends & ~wants_to_end),
    )


def _next_phoneme(
    state: StepState, logits: torch.Tensor, duration: torch.Tensor, sampling: Sampling, noise: Noise
) -> StepState:
    """Sample the HMM's transition from `(batch, max_duration, choices)` logits, given the `(batch,)` duration."""
    index = (duration - 1)[:, None, None].expand(-1, 1, logits.shape[-1])
    logits = logits.gather(1, index)[:, 0]
    frames = state.durations[:, 0]
    has_ended = frames == 0
    transitions = sample_transitions(logits, state.survival, sampling, noise).masked_fill(has_ended, 0)
    moves = transitions > 0
    return state._replace(
        phoneme=state.phoneme + transitions,
        phoneme_frames=(state.phoneme_frames + frames).masked_fill(moves, 0),
        survival=(state.survival * logits.softmax(-1)[:, 0]).masked_fill(moves, 1),
    )
