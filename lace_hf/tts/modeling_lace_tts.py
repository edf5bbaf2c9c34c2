"""The TTS model of the paper's section III-E."""

import inspect
import os
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, Cache, PreTrainedModel
from transformers.utils import ModelOutput

from ..auto_map import InstalledCode
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import check_tokens, union_align
from ..names import check_names
from .configuration_lace_tts import LaceTTSConfig
from .delay import apply_delay
from .generation_lace_tts import LaceGenerationMixin, generation_config_for

IGNORED = -100

Reference = tuple[torch.Tensor, torch.Tensor] | None
"""Aligned `(batch, layers, segments)` codes and `(batch, segments)` durations."""


@dataclass
class LaceTTSOutput(ModelOutput):
    """The output of `LaceTTSForCausalLM.forward`. At step t, layer l predicts its code of segment t - l.

    Attributes:
        loss: `code_loss` plus the config's weight times `duration_loss`.
        logits: `(batch, steps, layers, codebook_size + 1)`. The last choice is the first layer's end token.
        duration_logits: `(batch, steps, max_duration)`, for the durations 1 and up of segment t.
        code_loss: The mean cross-entropy over all codes and the end token.
        duration_loss: The mean focal loss over all durations.
    """

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    duration_logits: torch.Tensor | None = None
    code_loss: torch.Tensor | None = None
    duration_loss: torch.Tensor | None = None


class LaceTTSForCausalLM(InstalledCode, LaceGenerationMixin, PreTrainedModel):  # type: ignore[misc]
    """A decoder that reads a reference utterance's tokens and phonemes, and goes on with codes and durations.

    It holds its codec, frozen. The sequence is: a mark, the reference, a mark, the phonemes, and the speech in the
    delay pattern. The reference is never predicted, so it is not delayed.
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
        self.embed_marks = nn.Embedding(2, width)
        self.embed_codes = nn.Embedding(self.num_layers * (self.end_token + 2), width)
        self.embed_durations = nn.Embedding(self.max_duration + 1, width)
        self.code_heads = nn.Linear(width, self.num_layers * (self.end_token + 1))
        self.duration_head = nn.Linear(width, self.max_duration)
        # transformers 5.17 knows only the second name, and swallows the first without using the cache.
        takes_cache = "cache" in inspect.signature(self.decoder.forward).parameters
        self._cache_keyword = "cache" if takes_cache else "past_key_values"
        self.generation_config = generation_config_for()
        self.post_init()
        self.train()

    @classmethod
    def from_codec(cls, codec: LaceCodecModel, **config_fields: Any) -> "LaceTTSForCausalLM":
        """A new, untrained model with a copy of `codec`. The codec's default options become those of its tokens."""
        check_names(config_fields, LaceTTSConfig.__annotations__.keys() - {"codec_config"}, "config field")
        model = cls(LaceTTSConfig(codec_config=codec.config, **config_fields))
        model.codec.load_state_dict(codec.state_dict())
        return model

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
        labels: torch.Tensor | None = None,
    ) -> LaceTTSOutput:
        """Predict each step of some speech from the steps before it.

        Args:
            input_ids, attention_mask: `(batch, phonemes)`.
            reference_values, reference_mask: The voice as audio, `(batch, 1, samples)` and `(batch, samples)`.
            reference_codes, reference_durations: Or as aligned tokens. An item whose durations are all 0 has none.
            audio_codes, durations: The speech as aligned tokens, `(batch, layers, segments)`. Without them, the
                logits are those of the first step.
            labels: For the loss: `audio_codes` again, with -100 for any code that is to add none. Where that is the
                first layer's, its duration adds none either.
        """
        reference = self.reference_tokens(reference_values, reference_mask, reference_codes, reference_durations)
        embeddings, mask = self.embed_prompt(input_ids, attention_mask, reference)
        first_step = mask.shape[1] - 1
        if audio_codes is not None or durations is not None or labels is not None:
            check_tokens(audio_codes, durations)  # type: ignore[arg-type]
            codes, spans = self._aligned(audio_codes, durations)
            lengths = (spans > 0).sum(-1)
            # The last layer's last code is predicted after this many inputs. A single layer needs one for its end.
            num_inputs = codes.shape[-1] + max(self.num_layers - 2, 0)
            delayed = apply_delay(codes, lengths, self.end_token + 1, self.end_token)[..., :num_inputs]
            spans = F.pad(spans, (0, num_inputs - spans.shape[-1]))
            embeddings = torch.cat([embeddings, self.embed_steps(delayed.mT, spans)], 1)
            mask = F.pad(mask, (0, num_inputs), value=1)

        logits, duration_logits = self.heads(self.run_decoder(embeddings, mask, mask.cumsum(-1) - 1)[:, first_step:])
        losses = {} if labels is None else self._losses(logits, duration_logits, labels.to(codes), spans, lengths)
        return LaceTTSOutput(logits=logits, duration_logits=duration_logits, **losses)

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
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, reference: Reference
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`(batch, positions, hidden)` embeddings and their mask, up to the input of the first step."""
        input_ids = input_ids.to(self.device)
        text_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.to(input_ids)
        if (longest := int(text_mask.sum(-1).max())) > self.config.max_phonemes:
            raise ValueError(
                f"The text has {longest:,} phoneme symbols, and the model takes {self.config.max_phonemes}. "
                "Split it into sentences, as `lace speak` and lace_hf.speak do."
            )
        if reference is not None and len(reference[0]) != len(input_ids):
            raise ValueError(f"There are {len(reference[0])} references for {len(input_ids)} texts.")
        ones = input_ids.new_ones(len(input_ids), 1)
        not_started = (self.end_token + 1) * ones[..., None].expand(-1, -1, self.num_layers)
        parts = [
            (self.embed_marks(0 * ones), ones),
            *([] if reference is None else [(self.embed_steps(reference[0].mT, reference[1]), reference[1].sign())]),
            (self.embed_marks(ones), ones),
            (self.get_input_embeddings()(input_ids), text_mask),
            (self.embed_steps(not_started, 0 * ones), ones),
        ]
        embeddings, masks = zip(*parts, strict=True)
        return torch.cat(embeddings, 1), torch.cat(masks, 1)

    def embed_steps(self, codes: torch.Tensor, durations: torch.Tensor) -> torch.Tensor:
        """`(..., layers)` codes and `(...)` durations to the sum of their embeddings, `(..., hidden)`."""
        rows = codes + (self.end_token + 2) * torch.arange(self.num_layers, device=codes.device)
        return self.embed_codes(rows).sum(-2) + self.embed_durations(durations)

    def run_decoder(
        self, embeddings: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cache: Cache | None = None
    ) -> torch.Tensor:
        """The decoder's last hidden states. `mask` covers the cached positions too."""
        inputs = {"inputs_embeds": embeddings, "attention_mask": mask, "position_ids": positions}
        return self.decoder(**inputs, use_cache=cache is not None, **{self._cache_keyword: cache}).last_hidden_state

    def heads(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`(..., hidden)` to code logits `(..., layers, codebook_size + 1)` and duration logits."""
        return self.code_heads(hidden).unflatten(-1, (self.num_layers, -1)), self.duration_head(hidden)

    def decode_step(
        self, codes: torch.Tensor, durations: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cache: Cache
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits after one more step of `(batch, layers)` codes and `(batch,)` durations. It compiles whole."""
        return self.heads(self.run_decoder(self.embed_steps(codes, durations)[:, None], mask, positions, cache)[:, 0])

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

    def _losses(
        self,
        logits: torch.Tensor,
        duration_logits: torch.Tensor,
        labels: torch.Tensor,
        durations: torch.Tensor,
        lengths: torch.Tensor,
    ) -> dict[str, Any]:
        targets = apply_delay(labels, lengths, IGNORED, IGNORED)[..., : logits.shape[1]].mT
        is_timed = targets[..., 0] != IGNORED
        targets[torch.arange(len(lengths)), lengths, 0] = self.end_token
        code_loss = F.cross_entropy(logits.flatten(0, 2).float(), targets.flatten(), ignore_index=IGNORED)

        wanted = F.pad(durations, (0, 1))[is_timed] - 1
        surprise = F.cross_entropy(duration_logits[is_timed].float(), wanted, reduction="none")
        # The floor keeps the gradient finite for an exponent under 1.
        doubt = (-torch.expm1(-surprise)).clamp(min=1e-12)
        duration_loss = (doubt**self.config.focal_gamma * surprise).sum() / max(len(wanted), 1)
        loss = code_loss + self.config.duration_loss_weight * duration_loss
        return {"loss": loss, "code_loss": code_loss, "duration_loss": duration_loss}
