"""`generate` for the TTS model, with transformers' contract."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer

from ..quantization.segments import stack_padded
from .loop import Call, GenerationState, Narration, SpeechModel, generate_steps, overall_reason
from .sampling import Sampling, resolve
from .sequences import LaceSpeechOutput, Reference


class _Speech(NamedTuple):
    codes: torch.Tensor
    durations: torch.Tensor
    transitions: torch.Tensor
    stop_reasons: list[str]
    scores: tuple[torch.Tensor, ...] = ()
    logits: tuple[torch.Tensor, ...] = ()


class LaceGenerationMixin(GenerationMixin):
    """`generate` for `LaceTTSForCausalLM`. It inherits only so that transformers saves its generation config."""

    takes_batches = True

    def sampling(self, generation_config: GenerationConfig | None = None, **settings: Any) -> Sampling:
        """The settings that `generate` would use, given the same keywords."""
        return resolve(self.generation_config, generation_config, settings).sampling  # type: ignore[attr-defined]

    @torch.no_grad()
    def generate(  # type: ignore[override,misc]
        self: SpeechModel,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        reference_values: torch.Tensor | None = None,
        reference_mask: torch.Tensor | None = None,
        reference_codes: torch.Tensor | None = None,
        reference_durations: torch.Tensor | None = None,
        *,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        streamer: BaseStreamer | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> LaceSpeechOutput:
        """Speak a batch of texts. The inputs are those of `forward`, as the processor makes them.

        A text of more than `config.max_phonemes` symbols is said part after part, in one voice.

        Args:
            generation_config: What it sets takes the place of the model's own settings, and the rest stay.
            logits_processor: Each gets `(batch * layers, symbols + steps)` ids and `(batch * layers, size + 1)` scores,
                after guidance and before the temperature.
            stopping_criteria: Each gets `(batch, symbols + steps)`: the `input_ids`, and then the first layer's codes.
            streamer: It is given the `input_ids`, and then each whole segment as `(batch, layers + 1)`: the codes, and
                last the duration, which is 0 for an item that has ended.
            seed: Makes this call repeatable. Without it, torch's global random state is used.
            settings: For this call, any field of `Sampling`, `num_return_sequences`, `max_length` (symbols plus
                segments), `output_scores`, `output_logits`, `cache_implementation` (`"dynamic"` or `"static"`) and
                `compile_config`.
        """
        chosen = resolve(self.generation_config, generation_config, settings)
        call = Call.of(self, chosen, seed, logits_processor, stopping_criteria)
        reference = self.reference_tokens(reference_values, reference_mask, reference_codes, reference_durations)
        if reference is not None and len(reference[0]) != len(input_ids):
            raise ValueError(f"There are {len(reference[0])} references for {len(input_ids)} texts.")
        items = torch.arange(len(input_ids)).repeat_interleave(chosen.num_return_sequences)
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask)[items]
        is_long = int(mask.sum(-1).max()) > self.config.max_phonemes
        in_turn = is_long or (len(items) > 1 and not self.takes_batches)
        if in_turn and len(items) > 1 and (streamer is not None or chosen.output_scores or chosen.output_logits):
            which = f"of over {self.config.max_phonemes} symbols" if is_long else "for an ONNX export"
            raise ValueError(f"With a streamer, scores or logits, a text {which} must come alone.")
        if streamer is not None:
            streamer.put(input_ids[items].cpu())
        try:
            if in_turn:
                texts = (ids[is_real.bool()] for ids, is_real in zip(input_ids[items], mask, strict=True))
                runs = (
                    Narration(call, _rows(reference, item[None])).say(ids)
                    for item, ids in zip(items, texts, strict=True)
                )
                speech = _stacked([_finish(run, streamer) for run in runs])
            else:
                limit = chosen.max_segments(input_ids.shape[1])
                speech = _finish(generate_steps(call, input_ids[items], mask, _rows(reference, items), limit), streamer)
        finally:
            # A reader in another thread would otherwise wait for ever.
            if streamer is not None:
                streamer.end()

        decoded = self.codec.decode(speech.codes, speech.durations)
        return LaceSpeechOutput(
            audio=[clip[0, :length] for clip, length in zip(decoded.audio_values, decoded.audio_lengths, strict=True)],
            audio_codes=speech.codes,
            durations=speech.durations,
            audio_lengths=decoded.audio_lengths,
            phoneme_moves=speech.transitions if self.config.track_phonemes else None,
            stop_reasons=speech.stop_reasons,
            scores=speech.scores or None,
            logits=speech.logits or None,
        )


def _rows(reference: Reference, items: torch.Tensor) -> Reference:
    return None if reference is None else (reference[0][items], reference[1][items])


def _finish(steps: Iterable[GenerationState], streamer: BaseStreamer | None) -> _Speech:
    """Run to the end, and join the parts."""
    parts: list[GenerationState] = []
    for state in steps:
        if state.step == 1:
            parts.append(state)
        if streamer is not None and (segment := state.newest_segment()) is not None:
            streamer.put(segment.cpu())
    codes, durations = (torch.cat(each, -1) for each in zip(*(part.tokens() for part in parts), strict=True))
    transitions = torch.cat([part.transitions() for part in parts], -1)
    reasons = zip(*(part.stop_reasons() for part in parts), strict=True)
    scores, logits = (tuple(step for part in parts for step in getattr(part, name)) for name in ("scores", "logits"))
    return _Speech(codes, durations, transitions, list(map(overall_reason, reasons)), scores, logits)


def _stacked(items: list[_Speech]) -> _Speech:
    *tensors, reasons = ([each[0] for each in field] for field in zip(*(item[:4] for item in items), strict=True))
    codes, durations, transitions = map(stack_padded, tensors)
    return items[0]._replace(codes=codes, durations=durations, transitions=transitions, stop_reasons=reasons)
