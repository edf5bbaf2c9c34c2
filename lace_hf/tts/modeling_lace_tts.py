"""The TTS model of the paper's section III-E."""

import inspect
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, Cache, PreTrainedModel, initialization
from transformers.utils import SAFE_WEIGHTS_NAME, ModelOutput

from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import check_tokens, union_align
from ..hub.auto_map import InstalledCode
from ..hub.bundled import BUNDLED_CODECS
from ..utils.names import check_names
from .codes import CodeTables, TiedCodes, add_holds, scaled_codewords
from .configuration_lace_tts import LaceTTSConfig
from .delay import apply_delay
from .generation_lace_tts import LaceGenerationMixin, generation_config_for
from .losses import speech_losses
from .steps import Logits, Prompt
from .tracking import MAX_MOVE, PhonemeTracker, places_of

Reference = tuple[torch.Tensor, torch.Tensor] | None
"""Aligned `(batch, layers, segments)` codes and `(batch, segments)` durations."""


@dataclass
class LaceTTSOutput(ModelOutput):
    """The output of `LaceTTSForCausalLM.forward`. At step t, layer l predicts its code of segment t - l.

    Attributes:
        loss: `code_loss` plus the config's weight times `duration_loss`, plus any `move_loss`.
        logits: `(batch, steps, layers, codebook_size + 1)`. The last choice is the first layer's end token.
        duration_logits: `(batch, steps, max_duration)`, for the durations 1 and up of segment t.
        move_logits: With `track_phonemes`, `(batch, steps, max_duration, 5)`: the move, given each duration.
        code_loss: The mean cross-entropy over all codes and the end token.
        duration_loss: The mean focal loss over all durations.
        move_loss: The mean cross-entropy over all moves.
    """

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    duration_logits: torch.Tensor | None = None
    move_logits: torch.Tensor | None = None
    code_loss: torch.Tensor | None = None
    duration_loss: torch.Tensor | None = None
    move_loss: torch.Tensor | None = None


class LaceTTSForCausalLM(InstalledCode, LaceGenerationMixin, PreTrainedModel):  # type: ignore[misc]
    """A decoder that reads a reference utterance's tokens and phonemes, and goes on with codes and durations.

    It holds its codec, frozen. The sequence is: a mark, the reference, a mark, the phonemes, and the speech in the
    delay pattern. The reference is never predicted, so it is not delayed. With `track_phonemes`, the speech follows
    the first mark, and each step is given its phoneme and the mean of the reference.
    """

    config: LaceTTSConfig
    main_input_name = "input_ids"
    _supports_sdpa = True
    _keep_in_fp32_modules_strict = ["codec"]  # noqa: RUF012 (transformers' convention)

    def __init__(self, config: LaceTTSConfig) -> None:
        super().__init__(config)
        options, width = config.codec_config.options(), config.hidden_size
        self.num_layers, self.max_duration = options.num_quantizers, options.max_duration
        # After a layer's codes come two more inputs: its end token, and one for the steps before it starts.
        self.end_token = config.codec_config.codebook_size
        self.codec = LaceCodecModel(config.codec_config)
        self.decoder = AutoModel.from_config(config.decoder_config())
        sizes = (self.num_layers, self.end_token, width)
        self.codes = TiedCodes(*sizes, config.codec_config.latent_size) if config.tie_codewords else CodeTables(*sizes)
        self.embed_marks = nn.Embedding(2, width)
        self.embed_durations = nn.Embedding(self.max_duration + 1, width)
        self.duration_head = nn.Linear(width, self.max_duration)
        self.hold_head = nn.Linear(width, self.num_layers) if config.hold_token else None
        self.tracker = PhonemeTracker(width, self.max_duration) if config.track_phonemes else None
        # transformers 5.17 knows only the second name, and swallows the first without using the cache.
        takes_cache = "cache" in inspect.signature(self.decoder.forward).parameters
        self._cache_keyword = "cache" if takes_cache else "past_key_values"
        if config.bundled_codec:
            self._keys_to_ignore_on_load_missing = {r"^codec\."}
        self.generation_config = generation_config_for()
        self.post_init()
        self.train()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Load a saved model as transformers does. The result holds its codec, even if the folder only names it."""
        loaded: Any = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        if name := model.config.bundled_codec:
            check_names([name], BUNDLED_CODECS, "bundled_codec")
            model.codec.load_state_dict(load_file(Path(BUNDLED_CODECS[name], SAFE_WEIGHTS_NAME)))
            model.config.bundled_codec = None
        return loaded

    @classmethod
    def from_codec(cls, codec: LaceCodecModel, **config_fields: Any) -> "LaceTTSForCausalLM":
        """A new, untrained model with a copy of `codec`. The codec's default options become those of its tokens."""
        settable = LaceTTSConfig.__annotations__.keys() - {"codec_config", "bundled_codec"}
        check_names(config_fields, settable, "config field")
        model = cls(LaceTTSConfig(codec_config=codec.config, **config_fields))
        model.codec.load_state_dict(codec.state_dict())
        return model

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, TiedCodes):
            initialization.zeros_(module.bias)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of everything but the codec, which stays frozen."""
        super().train(mode)
        self.codec.eval().requires_grad_(False)
        return self

    def get_input_embeddings(self) -> nn.Module:
        """The phoneme embeddings."""
        return self.decoder.get_input_embeddings()

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save a folder that `AutoModelForCausalLM`, `AutoProcessor` and `pipeline` load."""
        self.codec.record_fingerprint()
        self.config.codec_config.fingerprints = self.codec.config.fingerprints
        super().save_pretrained(save_directory, *args, **kwargs)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        reference_values: torch.Tensor | None = None,
        reference_mask: torch.Tensor | None = None,
        reference_codes: torch.Tensor | None = None,
        reference_durations: torch.Tensor | None = None,
        audio_codes: torch.Tensor | None = None,
        durations: torch.Tensor | None = None,
        phoneme_moves: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
    ) -> LaceTTSOutput:
        """Predict each step of some speech from the steps before it.

        Args:
            input_ids, attention_mask: `(batch, phonemes)`.
            reference_values, reference_mask: The voice as audio, `(batch, 1, samples)` and `(batch, samples)`.
            reference_codes, reference_durations: Or as aligned tokens. An item whose durations are all 0 has none.
            audio_codes, durations: The speech as aligned tokens, `(batch, layers, segments)`. Without them, the
                logits are those of the first step.
            phoneme_moves: With `track_phonemes`, `(batch, segments)`: how many symbols each segment moves on.
            labels: For the loss: `audio_codes` again, with -100 for any code that is to add none. Where that is the
                first layer's, its duration adds none either.
        """
        reference = self.reference_tokens(reference_values, reference_mask, reference_codes, reference_durations)
        has_text = torch.rand(len(input_ids)) >= self.config.text_dropout if self.training else None
        prompt = self.embed_prompt(input_ids, attention_mask, reference, has_text)
        if audio_codes is None and durations is None and labels is None:
            spans = prompt.mask.new_zeros(len(input_ids), 0)
            delayed, moves = spans[:, None].expand(-1, self.num_layers, -1), spans
        else:
            check_tokens(audio_codes, durations)  # type: ignore[arg-type]
            codes, spans = self._aligned(audio_codes, durations)
            lengths = (spans > 0).sum(-1)
            # The last layer's last code is predicted after this many inputs. A single layer needs one for its end.
            tail = max(self.num_layers - 2, 0)
            delayed = apply_delay(codes, lengths, self.end_token + 1, self.end_token)[..., : spans.shape[1] + tail]
            moves, spans = F.pad(self._moves(phoneme_moves, spans), (0, tail)), F.pad(spans, (0, tail))

        inputs = F.pad(delayed, (1, 0), value=self.end_token + 1)
        steps = self.embed_steps(prompt, inputs, F.pad(spans, (1, 0)), self.guide(prompt, moves, spans))
        mask = F.pad(prompt.mask, (0, steps.shape[1]), value=1)
        hidden = self.run_decoder(torch.cat([prompt.embeddings, steps], 1), mask, mask.cumsum(-1) - 1)
        logits = self.heads(prompt, hidden[:, -steps.shape[1] :], inputs)
        losses = {} if labels is None else speech_losses(logits, labels.to(codes), spans, moves, self.config)
        return LaceTTSOutput(logits=logits.codes, duration_logits=logits.durations, move_logits=logits.moves, **losses)

    def reference_tokens(
        self,
        values: torch.Tensor | None,
        mask: torch.Tensor | None,
        codes: torch.Tensor | None,
        durations: torch.Tensor | None,
    ) -> Reference:
        """The reference as tokens, however `forward` was given it."""
        if values is not None:
            if codes is not None or durations is not None:
                raise ValueError("Give the reference as audio or as tokens, not both.")
            tokens = union_align(self.codec.encode(values, mask))
            codes, durations = tokens.audio_codes, tokens.durations
        return None if codes is None and durations is None else self._aligned(codes, durations)

    def embed_prompt(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None,
        reference: Reference,
        has_text: torch.Tensor | None = None,
    ) -> Prompt:
        """The text and the voice, as the steps need them. Where `(batch,)` `has_text` is False, the text is blank."""
        input_ids = input_ids.to(self.device)
        text_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.to(input_ids)
        if (longest := int(text_mask.sum(-1).max())) > self.config.max_phonemes:
            raise ValueError(
                f"The text has {longest:,} phoneme symbols, and the model takes {self.config.max_phonemes}. "
                "Split it into sentences, as `lace speak` and lace_hf.speak do."
            )
        if reference is not None and len(reference[0]) != len(input_ids):
            raise ValueError(f"There are {len(reference[0])} references for {len(input_ids)} texts.")
        codewords: Any = None
        if self.config.tie_codewords:
            every_code = torch.arange(self.end_token, device=self.device)
            codewords = scaled_codewords(self.codec.codebooks[: self.num_layers], every_code)
        ones = input_ids.new_ones(len(input_ids), 1)

        def embed_text(ids: torch.Tensor) -> torch.Tensor:
            return self.get_input_embeddings()(ids) * (1 if has_text is None else has_text.to(ids)[:, None, None])

        opening, closing = self.embed_marks(0 * ones), self.embed_marks(ones)
        voice, voice_mask = opening[:, :0], ones[:, :0]
        if reference is not None and reference[1].shape[1]:
            voice = self.codes.embed(reference[0], codewords) + self.embed_durations(reference[1])
            voice_mask = reference[1].sign()

        if self.tracker is None:
            embeddings = torch.cat([opening, voice, closing, embed_text(input_ids)], 1)
            return Prompt(embeddings, torch.cat([ones, voice_mask, ones, text_mask], 1), codewords, None)
        ids, is_place = places_of(input_ids, text_mask)
        mean = (voice * voice_mask[..., None]).sum(1, True) / voice_mask.sum(1).clamp(min=1)[:, None, None]
        mean = torch.where(voice_mask.any(1)[:, None, None], self.tracker.hear(mean), closing)
        return Prompt(opening, ones, codewords, self.tracker.read(embed_text(ids), is_place) + mean)

    def guide(self, prompt: Prompt, moves: torch.Tensor, durations: torch.Tensor) -> torch.Tensor | None:
        """With `track_phonemes`, `(batch, steps + 1, hidden)`: where the speech is, before and after each step."""
        return None if self.tracker is None else self.tracker.guide(prompt.places, moves, durations)

    def embed_steps(
        self, prompt: Prompt, codes: torch.Tensor, durations: torch.Tensor, guide: torch.Tensor | None
    ) -> torch.Tensor:
        """`(batch, steps, hidden)` for `(batch, steps)` durations. `codes` may start some steps earlier."""
        sound = self.codes.embed(codes, prompt.codewords)[:, -durations.shape[1] :]
        return sound + self.embed_durations(durations) + (0 if guide is None else guide)

    def run_decoder(
        self, embeddings: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cache: Cache | None = None
    ) -> torch.Tensor:
        """The decoder's last hidden states. `mask` covers the cached positions too."""
        inputs = {"inputs_embeds": embeddings, "attention_mask": mask, "position_ids": positions}
        return self.decoder(**inputs, use_cache=cache is not None, **{self._cache_keyword: cache}).last_hidden_state

    def heads(self, prompt: Prompt, hidden: torch.Tensor, codes: torch.Tensor) -> Logits:
        """The logits after the last steps of the input `codes`, from their `(batch, steps, hidden)` states."""
        logits = self.codes.predict(hidden, codes, prompt.codewords)
        if self.hold_head is not None:
            logits = add_holds(logits, self.hold_head(hidden), codes)
        moves = None if self.tracker is None else self.tracker.predict(hidden)
        return Logits(logits, self.duration_head(hidden), moves)

    def decode_step(
        self,
        prompt: Prompt,
        codes: torch.Tensor,
        durations: torch.Tensor,
        guide: torch.Tensor | None,
        mask: torch.Tensor,
        positions: torch.Tensor,
        cache: Cache,
    ) -> Logits:
        """The logits after one more step, with the inputs of `embed_steps` and `run_decoder`. It compiles whole."""
        hidden = self.run_decoder(self.embed_steps(prompt, codes, durations, guide), mask, positions, cache)
        return self.heads(prompt, hidden, codes)

    def _aligned(self, codes: torch.Tensor | None, durations: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        if codes is None or durations is None or codes.shape != durations.shape or codes.ndim != 3:
            raise ValueError("Codes and durations come together, both as (batch, layers, segments).")
        if codes.shape[1] != self.num_layers:
            raise ValueError(f"The tokens have {codes.shape[1]} layers, but this model has {self.num_layers}.")
        if (durations != durations[:, :1]).any():
            raise ValueError("The layers' durations differ. Align the tokens with lace_hf.union_align.")
        codes, durations = codes.masked_fill(durations == 0, 0).to(self.device), durations[:, 0].to(self.device)
        if ((codes < 0) | (codes >= self.end_token)).any() or ((durations < 0) | (durations > self.max_duration)).any():
            raise ValueError(f"Codes must be from 0 to {self.end_token - 1}, and durations up to {self.max_duration}.")
        return codes.long(), durations.long()

    def _moves(self, moves: torch.Tensor | None, durations: torch.Tensor) -> torch.Tensor:
        if self.tracker is None:
            return torch.zeros_like(durations)
        if moves is None or moves.shape != durations.shape or ((moves < 0) | (moves > MAX_MOVE)).any():
            raise ValueError(
                f"This model tracks phonemes, so speech needs phoneme_moves: (batch, segments), from 0 to {MAX_MOVE}. "
                "`generate` returns them, and training/tts/aligner.py finds them for recorded speech."
            )
        return moves.to(durations) * durations.sign()
