"""The TTS model's configuration."""

import copy
import os
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig

from ..codec.configuration_lace_codec import LaceCodecConfig
from ..codec.feature_extraction_lace import LaceFeatureExtractor
from ..hub.auto import InstalledCode, auto_map, write_loader
from .decoders import decoder_config_from, dropout_fields, paper_decoder_config
from .processing_lace_tts import LaceTTSProcessor
from .tokenization_lace import SYMBOLS, LacePhonemeTokenizer

_AUTO_CLASSES = {
    "AutoConfig": "LaceTTSConfig",
    "AutoModel": "LaceTTSForCausalLM",
    "AutoModelForCausalLM": "LaceTTSForCausalLM",
    "AutoModelForTextToWaveform": "LaceTTSForCausalLM",
}
DECODER_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
DECODER_FIELDS = (*DECODER_SIZES, "dropout")
"""Keywords and attributes of `LaceTTSConfig` that its `decoder_config` holds."""


def _of_the_decoder(name: str) -> Any:
    return property(
        lambda self: getattr(self.decoder_config, name), lambda self, value: setattr(self.decoder_config, name, value)
    )


@strict
class LaceTTSConfig(InstalledCode, PreTrainedConfig):
    """The architecture of a `LaceTTSForCausalLM`. The defaults are the paper's.

    Args:
        codec_config: The codec that the model holds. Its default options are those of the model's tokens.
        decoder_config: That of any causal language model of transformers. By default it is the paper's decoder.
        hidden_size, num_hidden_layers, num_attention_heads, intermediate_size, dropout: Short for those of
            `decoder_config`.
        bundled_codec: In a saved folder that lacks the codec's weights, the bundled codec that has them.
        base_voice: The bundled TTS model that these weights were fine-tuned from, if any. The card credits its data.
        base_decoder, decoder_license: The Hub id and the licence of the language model that the decoder started from.
        decoder_license_terms: If that licence is `other`, the `license_name` and `license_link` that say what it is.
        language: The espeak-ng language of the text.
        symbols: The phoneme symbols, as for `LacePhonemeTokenizer`.
        max_phonemes: The longest text, in symbols.
        duration_loss_weight: The weight of the durations' focal loss. That of the codes' cross-entropy is 1.
        focal_gamma: The focal loss's exponent. 0 makes it a cross-entropy.
        layer_loss_decay: In the codes' cross-entropy, each layer counts this many times the one before it. Under 1, a
            small model spends more of itself on the first layers, which carry the words.
        track_phonemes: Each step is given its phoneme and predicts when to move on, so no word is lost or looped.
        tie_codewords: Codes enter and leave as the codec's codewords, not through free tables.
        hold_token: Repeating a layer's last code is a choice with a logit of its own.
        attend_to_reference: Each phoneme attends to the reference, and does not only get its mean. That needs
            `track_phonemes` and `tie_codewords`. The reference is then hidden whenever the text is.
        reference_level: If set, a reference that comes as audio is brought to this RMS level, in dB under full scale.
        text_dropout: The fraction of training utterances whose text is hidden. `guidance_scale` needs some.
    """

    model_type = "lace_tts"
    sub_configs = {"codec_config": LaceCodecConfig, "decoder_config": AutoConfig}  # noqa: RUF012 (transformers' convention)
    keys_to_ignore_at_inference = ["code_loss", "duration_loss", "move_loss", "prior_loss", "past_key_values"]  # noqa: RUF012

    codec_config: Any = None
    decoder_config: Any = None
    bundled_codec: str | None = None
    base_voice: str | None = None
    base_decoder: str | None = None
    decoder_license: str | None = None
    decoder_license_terms: dict[str, str] | None = None
    language: str = "en-us"
    symbols: str = SYMBOLS
    max_phonemes: int = 600
    duration_loss_weight: float | int = 3.0
    focal_gamma: float | int = 2.0
    layer_loss_decay: float | int = 1.0
    track_phonemes: bool = False
    tie_codewords: bool = False
    hold_token: bool = False
    attend_to_reference: bool = False
    reference_level: float | int | None = None
    text_dropout: float | int = 0.0

    hidden_size = _of_the_decoder("hidden_size")
    num_hidden_layers = _of_the_decoder("num_hidden_layers")
    num_attention_heads = _of_the_decoder("num_attention_heads")
    intermediate_size = _of_the_decoder("intermediate_size")

    def __post_init__(self, **kwargs: Any) -> None:
        # Nesting a config changes it, so a live model's own must not be shared.
        if isinstance(self.codec_config, LaceCodecConfig):
            self.codec_config = copy.deepcopy(self.codec_config)
        else:
            self.codec_config = LaceCodecConfig.from_dict(dict(self.codec_config or {}))
        decoder = self.decoder_config or paper_decoder_config(1 + len(self.symbols))
        self.decoder_config = decoder_config_from(decoder if isinstance(decoder, dict) else decoder.to_dict())
        # transformers saves a nested config's local path, though not the outer one's.
        self.codec_config.name_or_path = ""
        super().__post_init__(**kwargs)

    @property
    def dropout(self) -> float:
        """The largest of the decoder's dropouts. Setting it sets them all."""
        return max((getattr(self.decoder_config, name) for name in dropout_fields(self.decoder_config)), default=0.0)

    @dropout.setter
    def dropout(self, value: float) -> None:
        names = dropout_fields(self.decoder_config)
        if value and not names:
            raise ValueError(f"A {self.decoder_config.model_type} decoder has no dropout.")
        self.decoder_config.update(dict.fromkeys(names, value))

    def check(self) -> None:
        """Raise a `ValueError` unless a model can be built from this config."""
        if self.decoder_config.model_type == "gpt_neox" and self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError(f"hidden_size {self.hidden_size} must be an even multiple of num_attention_heads.")
        if self.attend_to_reference and not (self.track_phonemes and self.tie_codewords):
            raise ValueError("attend_to_reference needs track_phonemes and tie_codewords.")
        if self.decoder_config.vocab_size <= len(self.symbols):
            raise ValueError(
                f"The decoder embeds {self.decoder_config.vocab_size} ids, too few for {len(self.symbols)} symbols and "
                "padding. After adding symbols, call model.resize_token_embeddings(1 + len(model.config.symbols))."
            )

    def get_text_config(self, *args: Any, **kwargs: Any) -> PreTrainedConfig:
        """The decoder's config, which is where transformers looks for the vocabulary and the layers."""
        return self.decoder_config

    def processor(self) -> LaceTTSProcessor:
        """The processor that makes this model's inputs."""
        extractor = LaceFeatureExtractor(self.codec_config.sampling_rate)
        return LaceTTSProcessor(extractor, LacePhonemeTokenizer(self.symbols, self.language))

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the config with the processor and the loader file, so that any saved folder is complete."""
        self.auto_map = auto_map(_AUTO_CLASSES)
        processor = self.processor()
        processor.save_pretrained(save_directory)
        parts = (processor, processor.tokenizer, processor.feature_extractor)
        write_loader(save_directory, *set(_AUTO_CLASSES.values()), *(type(part).__name__ for part in parts))
        super().save_pretrained(save_directory, *args, **kwargs)
