"""`generate` for the TTS model, with transformers' contract.

The way down to one sampled step is the same for `generate` and for `speak`:

1. `make_request` (request.py) merges the settings.
2. `Speaker.say` (speaker.py) cuts a long text into parts, and keeps one voice. A batch of short texts skips it.
3. `generate_steps` (loop.py) embeds the prompt, and adds step after step to a `History`.
4. The model's stepper (stepper.py, or onnx_model.py for an export) keeps the decoder's cache, and runs `take_step`.
5. `take_step` (step.py) runs the decoder once, and samples with the functions of sampling.py.
"""

from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer

from ..quantization.segments import stack_padded
from .loop import SpeechTokens, generate_steps, run_to_end
from .request import Request, make_request, merge_settings
from .sampling import Sampling
from .sequences import LaceSpeechOutput, Reference
from .speaker import Speaker


class LaceGenerationMixin(GenerationMixin):
    """`generate` for `LaceTTSForCausalLM`. It inherits only so that transformers saves its generation config."""

    takes_batches = True

    def sampling(self, generation_config: GenerationConfig | None = None, **settings: Any) -> Sampling:
        """The settings that `generate` would use, given the same keywords."""
        return merge_settings(self.generation_config, generation_config, settings).sampling  # type: ignore[attr-defined]

    @torch.no_grad()
    def generate(  # type: ignore[override]
        self: Any,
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
        request = make_request(self, settings, seed, generation_config, logits_processor, stopping_criteria)
        reference = self.reference_tokens(reference_values, reference_mask, reference_codes, reference_durations)
        if reference is not None and len(reference[0]) != len(input_ids):
            raise ValueError(f"There are {len(reference[0])} references for {len(input_ids)} texts.")
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)

        items = torch.arange(len(input_ids)).repeat_interleave(request.num_return_sequences)
        input_ids = input_ids[items]
        attention_mask = attention_mask[items]
        reference = _select(reference, items)

        is_long = int(attention_mask.sum(-1).max()) > self.config.max_phonemes
        one_by_one = is_long or (len(items) > 1 and not self.takes_batches)
        reports_steps = streamer is not None or request.output_scores or request.output_logits
        if one_by_one and len(items) > 1 and reports_steps:
            which = f"of over {self.config.max_phonemes} symbols" if is_long else "for an ONNX export"
            raise ValueError(f"With a streamer, scores or logits, a text {which} must come alone.")

        if streamer is not None:
            streamer.put(input_ids.to("cpu", copy=True))
        try:
            if one_by_one:
                speech = _generate_one_by_one(self, request, input_ids, attention_mask, reference, streamer)
            else:
                max_segments = request.max_segments(input_ids.shape[1])
                steps = generate_steps(self, request, input_ids, attention_mask, reference, max_segments)
                speech = run_to_end(steps, streamer)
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


def _generate_one_by_one(
    model: Any,
    request: Request,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    reference: Reference,
    streamer: BaseStreamer | None,
) -> SpeechTokens:
    """Say each text by itself, without its padding, and stack the results. Only a lone text has scores or logits."""
    items = []
    for index, ids in enumerate(input_ids):
        speaker = Speaker(model, request, _select(reference, slice(index, index + 1)))
        items.append(run_to_end(speaker.say(ids[attention_mask[index].bool()]), streamer))
    return items[0]._replace(
        codes=stack_padded([item.codes[0] for item in items]),
        durations=stack_padded([item.durations[0] for item in items]),
        transitions=stack_padded([item.transitions[0] for item in items]),
        stop_reasons=[item.stop_reasons[0] for item in items],
    )


def _select(reference: Reference, items: torch.Tensor | slice) -> Reference:
    if reference is None:
        return None
    codes, durations = reference
    return codes[items], durations[items]
