"""What goes into the TTS model and what comes out, and the delay pattern.

In that pattern layer l runs l steps behind the first, so each code is predicted after the coarser ones.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import Cache
from transformers.utils import ModelOutput

Reference = tuple[torch.Tensor, torch.Tensor] | None
"""Aligned `(batch, layers, segments)` codes and `(batch, segments)` durations."""


class Prompt(NamedTuple):
    """What stays the same through an utterance.

    Attributes:
        embeddings, mask: `(batch, positions, hidden)` and `(batch, positions)`, which come before the first step.
        codewords: With `tie_codewords`, the result of `TiedCodes.prepare`.
        phoneme_states: With `track_phonemes`, the `(batch, states, hidden)` encoding of the text and the voice.
    """

    embeddings: torch.Tensor
    mask: torch.Tensor
    codewords: Any
    phoneme_states: torch.Tensor | None = None


class SpeechInputs(NamedTuple):
    """The speech as the decoder reads it, after the prompt. Each step is given what the step before it predicted.

    Attributes:
        codes: `(batch, layers, steps)` in the delay pattern. They may start some steps before the others.
        durations: `(batch, steps)` in frames, and 0 before the first segment and after the last.
        conditioning: With `track_phonemes`, the `(batch, steps, hidden)` embedding of each step's phoneme state.
    """

    codes: torch.Tensor
    durations: torch.Tensor
    conditioning: torch.Tensor | None


class Logits(NamedTuple):
    """The logits of `(batch, steps)`: the `logits`, `duration_logits` and `move_logits` of `LaceTTSOutput`."""

    codes: torch.Tensor
    durations: torch.Tensor
    transitions: torch.Tensor | None = None


class Decoded(NamedTuple):
    """The steps' logits, and the decoder's `hidden_states` and `attentions` if it was asked for them."""

    logits: Logits
    hidden_states: tuple[torch.Tensor, ...] | None
    attentions: tuple[torch.Tensor, ...] | None


@dataclass
class LaceTTSOutput(ModelOutput):
    """The output of `LaceTTSForCausalLM.forward`. At step t, layer l predicts its code of segment t - l.

    Attributes:
        loss: `code_loss` plus the config's weight times `duration_loss`, plus any `move_loss` and `prior_loss`.
        logits: `(batch, steps, layers, codebook_size + 1)`. The last choice is the first layer's end token.
        duration_logits: `(batch, steps, max_duration)`, for the durations 1 and up of segment t.
        move_logits: With `track_phonemes`, `(batch, steps, max_duration, 5)`: the transition, given each duration.
        code_loss: The mean cross-entropy over all codes and the end token.
        duration_loss: The mean focal loss over all durations.
        move_loss: The mean cross-entropy over all transitions.
        prior_loss: With `attend_to_reference`, the error of the latents as estimated from the text and the reference.
        past_key_values: With `use_cache`, the decoder's cache.
        hidden_states, attentions: The decoder's, over the prompt's positions and then the steps.
    """

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    duration_logits: torch.Tensor | None = None
    move_logits: torch.Tensor | None = None
    code_loss: torch.Tensor | None = None
    duration_loss: torch.Tensor | None = None
    move_loss: torch.Tensor | None = None
    prior_loss: torch.Tensor | None = None
    past_key_values: Cache | None = None
    hidden_states: tuple[torch.Tensor, ...] | None = None
    attentions: tuple[torch.Tensor, ...] | None = None

    @property
    def cache(self) -> Cache | None:
        """Newer transformers' name for `past_key_values`."""
        return self.past_key_values


@dataclass
class LaceSpeechOutput(ModelOutput):
    """The output of `generate`.

    Attributes:
        audio: For each item, `(samples,)` float32 of exactly its length, at the codec's sampling rate.
        audio_codes, durations, audio_lengths: As in `LaceTokens`. All layers have the same durations.
        phoneme_moves: With `track_phonemes`, `(batch, segments)`: how many symbols each segment moved on.
        stop_reasons: For each item, `"end"` if the model ended it, `"length"` if it was cut off at a limit, or
            `"stopped"` if a stopping criterion did.
        scores: With `output_scores`, `(batch, layers, codebook_size + 1)` for each step, after guidance and the logits
            processors. As in `LaceTTSOutput`, layer l is l steps behind.
        logits: With `output_logits`, the same as the model gave them.
    """

    audio: list[torch.Tensor] | None = None
    audio_codes: torch.Tensor | None = None
    durations: torch.Tensor | None = None
    audio_lengths: torch.Tensor | None = None
    phoneme_moves: torch.Tensor | None = None
    stop_reasons: list[str] | None = None
    scores: tuple[torch.Tensor, ...] | None = None
    logits: tuple[torch.Tensor, ...] | None = None


def positions_of(mask: torch.Tensor) -> torch.Tensor:
    """The position of each input in a `(batch, inputs)` mask, not counting padding."""
    return (mask.cumsum(-1) - 1).clamp(min=0)


def stable_order(is_last: torch.Tensor) -> torch.Tensor:
    """The `(batch, inputs)` indices that put the inputs with a 1 after those with a 0. ONNX has no stable sort."""
    count = is_last.shape[1]
    return (count * is_last + torch.arange(count, device=is_last.device)).sort().indices


def take_rows(embeddings: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Each item's `(batch, count)` rows of `(batch, inputs, hidden)` embeddings."""
    return embeddings[torch.arange(embeddings.shape[0], device=embeddings.device)[:, None], rows]


def apply_delay(codes: torch.Tensor, lengths: torch.Tensor, before: int, after: int) -> torch.Tensor:
    """`(batch, layers, segments)` to `(batch, layers, segments + layers)` steps.

    Each layer holds `before` until it starts, and `after` once its item's `(batch,)` `lengths` run out.
    """
    _, num_layers, num_segments = codes.shape
    steps = torch.arange(num_segments + num_layers)
    layers = torch.arange(num_layers)
    segments = (steps - layers[:, None]).to(codes.device).expand(len(codes), -1, -1)
    delayed = codes.gather(-1, segments.clamp(0, num_segments - 1))
    return delayed.masked_fill(segments < 0, before).masked_fill(segments >= lengths[:, None, None], after)


def undo_delay(delayed: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """The inverse of `apply_delay`: `(batch, layers, segments)` up to the longest item, with zeros as padding."""
    segments = torch.arange(int(lengths.max()), device=delayed.device)
    steps = segments + torch.arange(delayed.shape[1], device=delayed.device)[:, None]
    return delayed.gather(-1, steps.expand(len(delayed), -1, -1)).masked_fill(segments >= lengths[:, None, None], 0)
