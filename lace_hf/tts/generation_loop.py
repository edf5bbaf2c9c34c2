"""The TTS model's decoding loop."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn import functional as F
from transformers import (
    CompileConfig,
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    StaticCache,
    StoppingCriteriaList,
)

from ..codec.modeling_lace_codec import LaceCodecModel
from .aids.guidance import apply_guidance, join_prompts
from .codes import CodeLayers
from .configuration_lace_tts import LaceTTSConfig
from .generation_settings import Settings
from .generation_state import GenerationState
from .steps import Logits, Prompt, Reference, Steps

# A static cache grows in these steps, so that texts of similar length share one compiled step.
_CACHE_STEP = 512


class SpeechModel(Protocol):
    """What generation needs of the model. `LaceTTSForCausalLM` describes each member."""

    config: LaceTTSConfig
    codec: LaceCodecModel
    decoder: Any
    codes: CodeLayers
    num_layers: int
    end_token: int
    training: bool
    generation_config: GenerationConfig

    @property
    def device(self) -> torch.device: ...
    def reference_tokens(self, *args: Any, **kwargs: Any) -> Reference: ...
    def embed_prompt(self, *args: Any, **kwargs: Any) -> Prompt: ...
    def hints(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]: ...
    def predict_steps(self, *args: Any, **kwargs: Any) -> Logits: ...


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
        if settings.sampling.guidance_scale != 1 and not model.config.text_dropout:
            raise ValueError("guidance_scale needs a model that was trained with text_dropout. This one was not.")
        generator = None if seed is None else torch.Generator(model.device).manual_seed(seed)
        return cls(
            model, settings, generator, LogitsProcessorList(processors or []), StoppingCriteriaList(criteria or [])
        )


@torch.no_grad()
def draw_steps(
    call: Call, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, reference: Reference
) -> Iterator[GenerationState]:
    """Generate a batch, and give its one state after each step."""
    model, settings, input_ids = call.model, call.settings.for_text(input_ids.shape[1]), input_ids.to(call.model.device)
    sampling, prompt = settings.sampling, model.embed_prompt(input_ids, attention_mask, reference)
    if is_guided := sampling.guidance_scale != 1:
        blank = model.embed_prompt(input_ids, attention_mask, reference, has_text=torch.zeros(len(input_ids)))
        prompt = join_prompts(prompt, blank)
    phonemes = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).sum(-1).to(model.device)
    max_frames = (1 + sampling.max_seconds_per_phoneme * phonemes) * model.config.codec_config.frame_rate
    state = GenerationState(model.num_layers, max_frames.long(), phonemes + 2, sampling, call.generator)
    is_static = settings.cache_implementation == "static"
    decoder = _CachedDecoder(model, prompt, state.max_steps, is_static, settings.compile_config)

    while not state.is_done():
        # A small model's time is mostly that of calling torch, which inference mode cuts by a tenth. Its tensors refuse
        # gradients and changes in place, so none of them goes to the caller.
        with torch.inference_mode():
            logits = decoder.step(_next_step(model, prompt, state, is_guided))
            logits = apply_guidance(logits, sampling.guidance_scale) if is_guided else logits
        logits = _processed(logits, call, state, input_ids.shape[1]) if call.logits_processor else logits
        with torch.inference_mode():
            state.advance(logits)
        if call.stopping_criteria:
            sequences: Any = torch.cat([input_ids, state.codes[:, 0, : state.step]], -1)
            state.stop(call.stopping_criteria(sequences, None))  # type: ignore[arg-type]
        yield state


def _processed(logits: Logits, call: Call, state: GenerationState, text_length: int) -> Logits:
    """The processors see a row for each layer of each item. Phonemes are no codes, so end tokens stand in for them."""
    end, scores = call.model.end_token, logits.codes[:, -1].to(torch.float32, copy=True)
    history: Any = F.pad(state.codes[..., : state.step].clamp(max=end), (text_length, 0), value=end).flatten(0, 1)
    rows: Any = scores.flatten(0, 1)
    return logits._replace(codes=call.logits_processor(history, rows).view_as(scores)[:, None])


class _CachedDecoder:
    """Runs the model one step at a time. The first step reads the prompt too, and only the later ones are compiled."""

    def __init__(
        self, model: SpeechModel, prompt: Prompt, max_steps: int, is_static: bool, compile_config: CompileConfig | None
    ) -> None:
        self.prompt, self.is_static = prompt, is_static or compile_config is not None
        self.length = prompt.mask.shape[1] + 1
        capacity = -(-(self.length + max_steps) // _CACHE_STEP) * _CACHE_STEP
        self.mask = F.pad(prompt.mask, (0, capacity - prompt.mask.shape[1]), value=1)
        self.positions = self.mask[:, : self.length].cumsum(-1) - 1
        config = model.decoder.config
        self.cache = StaticCache(config, capacity) if self.is_static else DynamicCache(config=config)
        self.predict: Callable[..., Logits] = model.predict_steps
        self.predict_later = torch.compile(self.predict, **compile_config.to_dict()) if compile_config else self.predict
        batch_size, _, width = prompt.embeddings.shape
        self.cached_prompt = prompt._replace(embeddings=prompt.embeddings.new_empty(batch_size, 0, width))

    def step(self, step: Steps) -> Logits:
        """The logits after one more step."""
        mask = self.mask if self.is_static else self.mask[:, : self.length]
        logits = self.predict(self.prompt, step, mask, self.positions, self.cache)
        self.predict, self.prompt = self.predict_later, self.cached_prompt
        self.length, self.positions = self.length + 1, self.positions[:, -1:] + 1
        return logits


def _next_step(model: SpeechModel, prompt: Prompt, state: GenerationState, is_guided: bool) -> Steps:
    """The model's next input, from what has been drawn so far."""
    codes = state.last_codes(model.codes.context_steps, model.end_token + 1)
    durations, moves = state.durations[:, : state.step], state.moves[:, : state.step]
    if is_guided:
        codes, durations, moves = (torch.cat([each, each]) for each in (codes, durations, moves))
    hints = [hint[:, -1:] for hint in model.hints(prompt, durations, moves)]
    # A slice has the strides of the growing history, and each new stride would compile the step again.
    codes, durations, *hints = (
        each.clone(memory_format=torch.contiguous_format) for each in (codes, F.pad(durations, (1, 0))[:, -1:], *hints)
    )
    return Steps(codes, durations, hints)
