"""The TTS model's decoding loop."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional as F
from transformers import CompileConfig, DynamicCache, GenerationConfig, GenerationMixin, StaticCache
from transformers.utils import ModelOutput

from ..utils.names import check_names
from .sampling import Sampling
from .steps import Logits
from .unfolding import Unfolding

if TYPE_CHECKING:
    from .modeling_lace_tts import LaceTTSForCausalLM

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
        self: "LaceTTSForCausalLM",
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
            prompt = prompt.joined(blank)
        mask = F.pad(prompt.mask, (0, 1), value=1)
        phonemes = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).sum(-1).to(self.device)
        max_frames = (1 + sampling.max_seconds_per_phoneme * phonemes) * self.config.codec_config.frame_rate
        generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        unfolding = Unfolding(self.num_layers, max_frames.long(), phonemes + 2, sampling, generator)

        check_names([cache_implementation or "dynamic"], ["dynamic", "static"], "cache_implementation")
        is_static = cache_implementation == "static" or compile_config is not None
        seen, positions = mask.shape[1], mask.cumsum(-1) - 1
        capacity = -(-(seen + unfolding.max_steps) // _CACHE_STEP) * _CACHE_STEP
        mask = F.pad(mask, (0, capacity - seen), value=1)
        cache = StaticCache(self.decoder.config, capacity) if is_static else DynamicCache(config=self.decoder.config)
        step: Callable[..., Logits] = (
            self.decode_step if compile_config is None else torch.compile(self.decode_step, **compile_config.to_dict())
        )

        def inputs() -> list[Any]:
            moves, durations = unfolding.moves[:, : unfolding.step], unfolding.durations[:, : unfolding.step]
            codes = unfolding.last_codes(self.codes.memory, self.end_token + 1)
            if is_guided:
                codes, durations, moves = (torch.cat([each, each]) for each in (codes, durations, moves))
            guide = self.guide(prompt, moves, durations)
            latest = (codes, F.pad(durations, (1, 0))[:, -1:], None if guide is None else guide[:, -1:])
            # A slice has the strides of the growing history, and each new stride would compile the step again.
            return [None if each is None else each.clone(memory_format=torch.contiguous_format) for each in latest]

        first = inputs()
        embeddings = torch.cat([prompt.embeddings, self.embed_steps(prompt, *first)], 1)
        hidden = self.run_decoder(embeddings, mask if is_static else mask[:, :seen], positions, cache)
        unfolding.advance(self.heads(prompt, hidden[:, -1:], first[0]))
        while not unfolding.is_done():
            seen, positions = seen + 1, positions[:, -1:] + 1
            unfolding.advance(step(prompt, *inputs(), mask if is_static else mask[:, :seen], positions, cache))

        codes, durations = unfolding.tokens()
        decoded = self.codec.decode(codes, durations)
        return LaceSpeechOutput(
            audio=[clip[0, :length] for clip, length in zip(decoded.audio_values, decoded.audio_lengths, strict=True)],
            audio_codes=codes,
            durations=durations,
            audio_lengths=decoded.audio_lengths,
            phoneme_moves=None if self.tracker is None else unfolding.moves[:, : codes.shape[-1]],
            stop_reasons=["length" if was_cut_off else "end" for was_cut_off in unfolding.was_cut_off.tolist()],
        )
