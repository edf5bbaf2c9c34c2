"""The TTS model's decoding loop."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any, Protocol

import torch
from torch.nn import functional as F
from transformers import CompileConfig, DynamicCache, GenerationConfig, GenerationMixin, StaticCache
from transformers.utils import ModelOutput

from ..codec.modeling_lace_codec import LaceCodecModel
from ..utils.names import check_names
from .aids.guidance import apply_guidance, join_prompts
from .codes import CodeLayers
from .configuration_lace_tts import LaceTTSConfig
from .generation_state import GenerationState
from .sampling import Sampling
from .steps import Logits, Prompt, Reference, Steps

_SETTINGS = [field.name for field in fields(Sampling)]
# What `pipeline` passes to any model. The output here is always a mapping, and padding has no id.
_PIPELINE_KEYWORDS = ("return_dict_in_generate", "pad_token_id")
# A static cache grows in these steps, so that texts of similar length share one compiled step.
_CACHE_STEP = 512


@dataclass
class LaceSpeechOutput(ModelOutput):
    """The output of `generate`.

    Attributes:
        audio: For each item, `(samples,)` float32 of exactly its length, at the codec's sampling rate.
        audio_codes, durations, audio_lengths: As in `LaceTokens`. All layers have the same durations.
        phoneme_moves: With `track_phonemes`, `(batch, segments)`: how many symbols each segment moved on.
        stop_reasons: For each item, `"end"` if the model ended it, or `"length"` if it was cut off.
    """

    audio: list[torch.Tensor] | None = None
    audio_codes: torch.Tensor | None = None
    durations: torch.Tensor | None = None
    audio_lengths: torch.Tensor | None = None
    phoneme_moves: torch.Tensor | None = None
    stop_reasons: list[str] | None = None


class SpeechModel(Protocol):
    """What generation needs of the model. `LaceTTSForCausalLM` describes each member."""

    config: LaceTTSConfig
    codec: LaceCodecModel
    decoder: Any
    codes: CodeLayers
    num_layers: int
    end_token: int
    training: bool

    @property
    def device(self) -> torch.device: ...
    def sampling(self, *args: Any, **kwargs: Any) -> Sampling: ...
    def reference_tokens(self, *args: Any, **kwargs: Any) -> Reference: ...
    def embed_prompt(self, *args: Any, **kwargs: Any) -> Prompt: ...
    def hints(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]: ...
    def predict_steps(self, *args: Any, **kwargs: Any) -> Logits: ...


def generation_config_for(**settings: Any) -> GenerationConfig:
    """A generation config with the defaults of `Sampling`, under `settings`."""
    check_names(settings, _SETTINGS, "generation setting")
    sampling = asdict(Sampling(**settings))
    # transformers refuses to save settings that greedy decoding does not read.
    unread = () if sampling["do_sample"] else ("temperature", "top_p", "top_k")
    return GenerationConfig(**{name: value for name, value in sampling.items() if name not in unread})


class LaceGenerationMixin(GenerationMixin):
    """`generate` for `LaceTTSForCausalLM`. It inherits only so that transformers saves its generation config."""

    def sampling(self, generation_config: GenerationConfig | None = None, **settings: Any) -> Sampling:
        """The settings that `generate` would use, given the same keywords."""
        given = {name: value for name, value in settings.items() if name not in _PIPELINE_KEYWORDS}
        check_names(given, _SETTINGS, "generation setting")
        saved = {name: getattr(generation_config or self.generation_config, name, None) for name in _SETTINGS}
        return Sampling(**{name: value for name, value in [*saved.items(), *given.items()] if value is not None})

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
        seed: int | None = None,
        cache_implementation: str | None = None,
        compile_config: CompileConfig | None = None,
        **settings: Any,
    ) -> LaceSpeechOutput:
        """Speak a batch of texts. The inputs are those of `forward`, as the processor makes them.

        Args:
            generation_config: In place of the model's own.
            seed: Makes this call repeatable. Without it, torch's global random state is used.
            cache_implementation: `"dynamic"` (the default) or `"static"`.
            compile_config: Compile the decoding step with these arguments. It implies a static cache.
            settings: Any field of `Sampling`, for this call.
        """
        if self.training:
            raise ValueError("The model is in training mode, where dropout would spoil the speech. Call model.eval().")
        sampling = self.sampling(generation_config, **settings)
        if (is_guided := sampling.guidance_scale != 1) and not self.config.text_dropout:
            raise ValueError("guidance_scale needs a model that was trained with text_dropout. This one was not.")
        reference = self.reference_tokens(reference_values, reference_mask, reference_codes, reference_durations)
        prompt = self.embed_prompt(input_ids, attention_mask, reference)
        if is_guided:
            blank = self.embed_prompt(input_ids, attention_mask, reference, has_text=torch.zeros(len(input_ids)))
            prompt = join_prompts(prompt, blank)
        phonemes = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).sum(-1).to(self.device)
        max_frames = (1 + sampling.max_seconds_per_phoneme * phonemes) * self.config.codec_config.frame_rate
        generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        state = GenerationState(self.num_layers, max_frames.long(), phonemes + 2, sampling, generator)
        check_names([cache_implementation or "dynamic"], ["dynamic", "static"], "cache_implementation")
        decoder = _CachedDecoder(self, prompt, state.max_steps, cache_implementation == "static", compile_config)

        while not state.is_done():
            logits = decoder.step(_next_step(self, prompt, state, is_guided))
            state.advance(apply_guidance(logits, sampling.guidance_scale) if is_guided else logits)

        codes, durations = state.tokens()
        decoded = self.codec.decode(codes, durations)
        return LaceSpeechOutput(
            audio=[clip[0, :length] for clip, length in zip(decoded.audio_values, decoded.audio_lengths, strict=True)],
            audio_codes=codes,
            durations=durations,
            audio_lengths=decoded.audio_lengths,
            phoneme_moves=state.moves[:, : codes.shape[-1]] if self.config.track_phonemes else None,
            stop_reasons=["length" if was_cut_off else "end" for was_cut_off in state.was_cut_off.tolist()],
        )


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
