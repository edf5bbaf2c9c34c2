"""The TTS model's decoding loop, for a batch of utterances or for a long text part after part."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.nn import functional as F
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..codec.modeling_lace_codec import LaceCodecModel
from .configuration_lace_tts import LaceTTSConfig
from .decoders import max_positions
from .processing_lace_tts import REFERENCE_SECONDS
from .sampling import Sampling, Settings
from .sequences import Prompt, Reference, undo_delay
from .step import UNKNOWN_LENGTH, Limits, State, Stepped


class GenerationState:
    """Records the `State` after each step, and reads tokens from those records.

    An export gives states of NumPy arrays. They become tensors only when they are read, as that would slow each step.
    """

    def __init__(self, first: State) -> None:
        self.latest, self.step, self.num_layers = first, 0, first.codes.shape[1]
        self.was_stopped = torch.zeros_like(first.was_cut_off)
        self._codes: list[torch.Tensor] = []
        self._durations: list[torch.Tensor] = []
        self._phonemes = [first.phoneme]
        self._longest, self._next_look = UNKNOWN_LENGTH, 1
        # Each step's, if the caller asked for them.
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []

    @property
    def now(self) -> State:
        """The latest state, as tensors."""
        return State._make(map(torch.as_tensor, self.latest))

    def advance(self, state: State) -> None:
        """Record one step."""
        self.latest, self.step = state, self.step + 1
        self._codes.append(state.codes[..., -1])
        self._durations.append(state.durations)
        self._phonemes.append(state.phoneme)

    def stop(self, items: torch.Tensor) -> None:
        """End the `(batch,)` items after the segment that was just begun. Their deeper layers still finish."""
        stops = items & (self.now.lengths == UNKNOWN_LENGTH)
        self.was_stopped = self.was_stopped | stops
        self.latest = self.now._replace(lengths=self.now.lengths.masked_fill(stops, self.step))

    def mark_cut_off(self) -> None:
        """Give all items the stop reason of a limit."""
        self.latest = self.now._replace(was_cut_off=torch.ones_like(self.now.was_cut_off))

    def is_done(self) -> bool:
        """Whether every layer of every item has all its segments.

        This alone waits for the device, and seldom: the last layer ends `layers - 1` steps after the first.
        """
        if self._longest == UNKNOWN_LENGTH and self.step >= self._next_look:
            self._longest, self._next_look = max(self.latest.lengths.tolist()), self.step + max(self.num_layers - 1, 1)
        return self._longest + self.num_layers - 1 <= self.step

    def delayed_codes(self) -> torch.Tensor:
        """`(batch, layers, steps)`: all that was sampled."""
        return _stack(self._codes) if self._codes else self.now.codes[..., :0]

    def tokens(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Codes and durations, both `(batch, layers, segments)`, once it `is_done`."""
        codes = undo_delay(self.delayed_codes(), self.now.lengths)
        return codes, _stack(self._durations)[:, :1, : codes.shape[-1]].expand_as(codes).contiguous()

    def transitions(self) -> torch.Tensor:
        """`(batch, segments)`, once it `is_done`."""
        return _stack(self._phonemes).diff()[:, : self._longest]

    def newest_segment(self) -> torch.Tensor | None:
        """`(batch, layers + 1)`: the codes and the duration of the segment that the last step made whole, if any."""
        if self.step < self.num_layers or (self.is_done() and self.step - self.num_layers >= self._longest):
            return None
        codes = torch.as_tensor(self.latest.codes[..., -self.num_layers :]).diagonal(0, 1, 2)
        durations = torch.as_tensor(self.latest.durations[:, -1:])
        return torch.cat([codes * durations.sign(), durations], -1)

    def stop_reasons(self) -> list[str]:
        """For each item, as in `LaceSpeechOutput`."""
        flags = zip(self.was_stopped.tolist(), self.now.was_cut_off.tolist(), strict=True)
        return ["stopped" if was_stopped else "length" if was_cut_off else "end" for was_stopped, was_cut_off in flags]


def _stack(steps: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(steps, -1) if torch.is_tensor(steps[-1]) else torch.from_numpy(np.stack(steps, -1))


Stepper = Callable[[State, torch.Generator | None, Callable[[torch.Tensor], torch.Tensor] | None], Stepped]
"""`take_step` for one batch, given the state, the source of noise and what processes scores. It keeps the cache."""


class SpeechModel(Protocol):
    """What generation needs of a model in torch or in ONNX. `LaceTTSForCausalLM` describes each member."""

    config: LaceTTSConfig
    codec: LaceCodecModel
    num_layers: int
    end_token: int
    training: bool
    takes_batches: bool
    generation_config: GenerationConfig

    @property
    def device(self) -> torch.device: ...
    def reference_tokens(self, *args: Any, **kwargs: Any) -> Reference: ...
    def generation_prompt(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, reference: Reference, is_guided: bool
    ) -> Prompt: ...
    def stepper(self, settings: Settings, prompt: Prompt, limits: Limits) -> Stepper: ...


class Call(NamedTuple):
    """What stays the same through a call of `generate` or `speak`."""

    model: SpeechModel
    settings: Settings
    generator: torch.Generator | None
    logits_processor: LogitsProcessorList
    stopping_criteria: StoppingCriteriaList

    @classmethod
    def of(
        cls, model: SpeechModel, settings: Settings, seed: int | None, processors: Any = None, criteria: Any = None
    ) -> "Call":
        """Raise unless the model can speak with these settings."""
        if model.training:
            raise ValueError("The model is in training mode, where dropout would spoil the speech. Call model.eval().")
        if settings.sampling.is_guided and not model.config.text_dropout:
            raise ValueError("guidance_scale needs a model that was trained with text_dropout. This one was not.")
        generator = None if seed is None else torch.Generator(model.device).manual_seed(seed)
        return cls(
            model, settings, generator, LogitsProcessorList(processors or []), StoppingCriteriaList(criteria or [])
        )


@torch.no_grad()
def generate_steps(
    call: Call, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, reference: Reference, max_segments: int
) -> Iterator[GenerationState]:
    """Generate a batch, and give its one state after each step."""
    model, sampling, input_ids = call.model, call.settings.sampling, input_ids.to(call.model.device)
    prompt = model.generation_prompt(input_ids, attention_mask, reference, sampling.is_guided)
    phonemes = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).sum(-1).to(model.device)
    max_frames = (1 + sampling.max_seconds_per_phoneme * phonemes) * model.config.codec_config.frame_rate
    if limit := max_positions(model.config.decoder_config):
        max_segments = min(max_segments, max(limit - prompt.mask.shape[1] - model.num_layers, 1))
    limits = Limits(max_frames.long(), torch.full_like(phonemes.long(), max_segments), phonemes.long() + 2)
    step = model.stepper(call.settings, prompt, limits)
    state = GenerationState(State.first(len(input_ids), model.num_layers, model.end_token, sampling, model.device))
    process = partial(_processed, call, state, input_ids.shape[1]) if call.logits_processor else None

    while not state.is_done():
        stepped = step(state.latest, call.generator, process)
        state.advance(stepped.state)
        if call.settings.output_logits:
            state.logits.append(stepped.logits.clone())
        if call.settings.output_scores:
            state.scores.append(stepped.scores.clone())
        if call.stopping_criteria:
            sequences: Any = torch.cat([input_ids, state.delayed_codes()[:, 0]], -1)
            state.stop(call.stopping_criteria(sequences, None))  # type: ignore[arg-type]
        yield state


@torch.inference_mode(False)
@torch.no_grad()
def _processed(call: Call, state: GenerationState, text_length: int, scores: torch.Tensor) -> torch.Tensor:
    """The processors see a row for each layer of each item. Phonemes are no codes, so end tokens stand in for them."""
    end = call.model.end_token
    history: Any = F.pad(state.delayed_codes().clamp(max=end), (text_length, 0), value=end).flatten(0, 1)
    rows: Any = scores.flatten(0, 1).clone()
    return call.logits_processor(history, rows).view_as(scores).float()


# About twelve seconds of speech.
_LONGEST_PART = 200
_GOOD_REFERENCE_SECONDS = 1.5
_SENTENCE_END = re.compile(r'[.!?…]["\)]* ')
_LESSER_CUTS = (re.compile(r'[,;:—]["\)]* '), re.compile(" "))


def split_symbols(symbols: str, longest: int) -> list[slice]:
    """Parts of at most `longest` symbols, cut after sentences, or else after clauses or words. Only spaces are lost."""
    parts, start = [], 0
    while len(symbols) - start > longest:
        window = symbols[start : start + longest + 1]
        cuts = [match.end() for match in _SENTENCE_END.finditer(window)][-1:]
        for pattern in _LESSER_CUTS:
            cuts = cuts or [match.end() for match in pattern.finditer(window, longest // 5)]
        # Near the end, aiming at the middle of what is left keeps a last word from standing alone.
        cut = min(cuts or [longest], key=lambda each: abs(each - (len(symbols) - start) / 2))
        parts.append(slice(start, start + len(window[:cut].rstrip(" "))))
        start += cut
    return [part for part in [*parts, slice(start, len(symbols))] if part.stop > part.start]


def overall_reason(reasons: Iterable[str]) -> str:
    """Why a text stopped, given why each of its parts did: `"end"` only if all ended by themselves."""
    return next((reason for reason in reversed(list(reasons)) if reason != "end"), "end")


class Narration:
    """Without a reference, the model picks a voice for the first part, which is then the reference of the next.

    A part of one word is a poor reference, so each longer one takes its place until one has lasted 1.5 s.
    """

    def __init__(self, call: Call, reference: Reference) -> None:
        self.call, self.reference = call, reference
        self.reference_seconds = 0.0 if reference is None else math.inf

    def say(self, input_ids: torch.Tensor) -> Iterator[GenerationState]:
        """Each step for `(symbols,)` ids. A part's last step `is_done`, and the next part has a new state."""
        config = self.call.model.config
        symbols = "".join(f" {config.symbols}"[index] for index in input_ids.tolist())
        longest = len(symbols) if len(symbols) <= config.max_phonemes else min(_LONGEST_PART, config.max_phonemes)
        # The default limit is only a backstop for one part. Any other is meant for the whole.
        left = self.call.settings.max_segments(len(input_ids))
        counts_down = left != Sampling.max_new_tokens
        parts = split_symbols(symbols, longest)
        for part in parts:
            for state in generate_steps(self.call, input_ids[None, part], None, self.reference, left):
                yield state
            self._learn_voice(*state.tokens())
            left -= counts_down * int(state.now.lengths)
            if not left and part is not parts[-1]:
                state.mark_cut_off()
            if not left or state.was_stopped.any():
                return

    def _learn_voice(self, codes: torch.Tensor, durations: torch.Tensor) -> None:
        ends = durations[0, 0].cumsum(0) / self.call.model.config.codec_config.frame_rate
        if self.reference_seconds < min(float(ends[-1]), _GOOD_REFERENCE_SECONDS):
            is_kept = ends <= REFERENCE_SECONDS
            self.reference, self.reference_seconds = (codes[..., is_kept], durations[:, 0, is_kept]), float(ends[-1])
