"""The decoding loop for one batch, and the tokens that its steps add up to."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch.nn import functional as F
from transformers.generation import BaseStreamer

from .configuration_lace_tts import LaceTTSConfig
from .decoders import max_positions
from .request import Request
from .sequences import Prompt, Reference, undo_delay
from .step import UNKNOWN_LENGTH, Limits, StepState
from .stepper import Stepper


class SpeechModel(Protocol):
    """What the loop needs of a model, in torch or in ONNX. `LaceTTSForCausalLM` describes each member."""

    config: LaceTTSConfig
    num_layers: int
    end_token: int

    @property
    def device(self) -> torch.device: ...
    def generation_prompt(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, reference: Reference, is_guided: bool
    ) -> Prompt: ...
    def stepper(self, request: Request, prompt: Prompt, limits: Limits) -> Stepper: ...


@torch.no_grad()
def generate_steps(
    model: SpeechModel,
    request: Request,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None,
    reference: Reference,
    max_segments: int,
) -> Iterator["History"]:
    """Generate speech for `(batch, symbols)` ids. Yields the same history again after each step that it gains."""
    sampling = request.sampling
    input_ids = input_ids.to(model.device)
    prompt = model.generation_prompt(input_ids, attention_mask, reference, sampling.is_guided)

    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    symbols = mask.sum(-1).to(model.device, torch.long)
    max_frames = (1 + sampling.max_seconds_per_phoneme * symbols) * model.config.codec_config.frame_rate
    if positions := max_positions(model.config.decoder_config):
        room = positions - prompt.mask.shape[1] - model.num_layers
        max_segments = min(max_segments, max(room, 1))
    limits = Limits(max_frames.long(), torch.full_like(symbols, max_segments), num_states=symbols + 2)

    stepper = model.stepper(request, prompt, limits)
    history = History(StepState.first(len(input_ids), model.num_layers, model.end_token, sampling, model.device))
    process = partial(_process_scores, request, history, input_ids.shape[1]) if request.logits_processor else None
    while not history.is_done():
        output = stepper(history.state, process)
        history.append(output.state)
        if request.output_logits:
            history.logits.append(output.logits.clone())
        if request.output_scores:
            history.scores.append(output.scores.clone())
        if request.stopping_criteria:
            sequences = torch.cat([input_ids, history.delayed_codes()[:, 0]], -1)
            history.stop(request.stopping_criteria(sequences, None))
        yield history


@torch.inference_mode(False)
@torch.no_grad()
def _process_scores(request: Request, history: "History", text_length: int, scores: torch.Tensor) -> torch.Tensor:
    """The processors see a row for each layer of each item. Phonemes are no codes, so end tokens stand in for them."""
    end_token = scores.shape[-1] - 1
    ids = F.pad(history.delayed_codes().clamp(max=end_token), (text_length, 0), value=end_token)
    processed: torch.Tensor = request.logits_processor(ids.flatten(0, 1), scores.flatten(0, 1).clone())
    return processed.view_as(scores).float()


class History:
    """What the steps of one batch have sampled so far.

    An export gives states of NumPy arrays. They become tensors only when they are read, as that would slow each step.

    Attributes:
        state: That after the latest step.
        steps: How many were taken.
        was_stopped: `(batch,)`: whether a stopping criterion ended the item.
        scores, logits: Each step's, if the caller asked for them.
    """

    def __init__(self, first: StepState) -> None:
        self.state = first
        self.steps = 0
        self.was_stopped = torch.zeros_like(first.was_cut_off)
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []
        self._num_layers = first.codes.shape[1]
        self._codes: list[torch.Tensor] = []
        self._durations: list[torch.Tensor] = []
        self._phonemes = [first.phoneme]
        self._longest = UNKNOWN_LENGTH
        self._next_check = 1

    def append(self, state: StepState) -> None:
        """Record one step."""
        self.state = state
        self.steps += 1
        self._codes.append(state.codes[..., -1])
        self._durations.append(state.durations)
        self._phonemes.append(state.phoneme)

    def stop(self, items: torch.Tensor) -> None:
        """End the `(batch,)` items after the segment that was just begun. Their deeper layers still finish."""
        lengths = torch.as_tensor(self.state.lengths)
        stops = items & (lengths == UNKNOWN_LENGTH)
        self.was_stopped = self.was_stopped | stops
        self.state = self.state._replace(lengths=lengths.masked_fill(stops, self.steps))

    def mark_cut_off(self) -> None:
        """Give all items the stop reason of a limit."""
        self.state = self.state._replace(was_cut_off=torch.ones_like(self.was_stopped))

    def is_done(self) -> bool:
        """Whether every layer of every item has all its segments.

        This alone waits for the device, and seldom: the last layer ends `layers - 1` steps after the first.
        """
        delay = self._num_layers - 1
        if self._longest == UNKNOWN_LENGTH and self.steps >= self._next_check:
            self._longest = max(self.state.lengths.tolist())
            self._next_check = self.steps + max(delay, 1)
        return self.steps >= self._longest + delay

    def newest_segment(self) -> torch.Tensor | None:
        """`(batch, layers + 1)`: the codes and the duration of the segment that the last step made whole, if any."""
        segment = self.steps - self._num_layers
        if segment < 0 or (self.is_done() and segment >= self._longest):
            return None
        codes = torch.as_tensor(self.state.codes[..., -self._num_layers :]).diagonal(0, 1, 2)
        durations = torch.as_tensor(self.state.durations[:, -1:])
        return torch.cat([codes.masked_fill(durations == 0, 0), durations], -1)

    def delayed_codes(self) -> torch.Tensor:
        """`(batch, layers, steps)`: all that was sampled."""
        return _stack(self._codes) if self._codes else self.state.codes[..., :0]

    def tokens(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Codes and durations, both `(batch, layers, segments)`, once it `is_done`."""
        codes = undo_delay(self.delayed_codes(), torch.as_tensor(self.state.lengths))
        durations = _stack(self._durations)[:, :1, : codes.shape[-1]]
        return codes, durations.expand_as(codes).contiguous()

    def transitions(self) -> torch.Tensor:
        """`(batch, segments)`, once it `is_done`."""
        return _stack(self._phonemes).diff()[:, : self._longest]

    def stop_reason(self, item: int) -> str:
        """As in `LaceSpeechOutput`."""
        if self.was_stopped[item]:
            return "stopped"
        return "length" if self.state.was_cut_off[item] else "end"


def _stack(steps: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(steps, -1) if torch.is_tensor(steps[-1]) else torch.from_numpy(np.stack(steps, -1))


class SpeechTokens(NamedTuple):
    """All of `LaceSpeechOutput` but the audio. `transitions` are its `phoneme_moves`."""

    codes: torch.Tensor
    durations: torch.Tensor
    transitions: torch.Tensor
    stop_reasons: list[str]
    scores: tuple[torch.Tensor, ...]
    logits: tuple[torch.Tensor, ...]


def run_to_end(steps: Iterable[History], streamer: BaseStreamer | None = None) -> SpeechTokens:
    """Take all the steps, of one batch or of one text's parts in turn, and join their tokens."""
    parts = []
    for history in steps:
        if history.steps == 1:
            parts.append(history)
        if streamer is not None and (segment := history.newest_segment()) is not None:
            streamer.put(segment.cpu())
    codes, durations = zip(*(part.tokens() for part in parts), strict=True)
    return SpeechTokens(
        codes=torch.cat(codes, -1),
        durations=torch.cat(durations, -1),
        transitions=torch.cat([part.transitions() for part in parts], -1),
        stop_reasons=[overall_reason(parts, item) for item in range(len(codes[0]))],
        scores=tuple(step for part in parts for step in part.scores),
        logits=tuple(step for part in parts for step in part.logits),
    )


def overall_reason(parts: list[History], item: int = 0) -> str:
    """Why a text stopped: `"end"` only if all its parts ended by themselves."""
    for part in reversed(parts):
        reason = part.stop_reason(item)
        if reason != "end":
            return reason
    return "end"
