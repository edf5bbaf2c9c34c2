"""How the TTS model is made, loaded and saved, and how transformers and its neighbours find its parts."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel, initialization
from transformers.utils import SAFE_WEIGHTS_NAME

from ..codec.modeling_lace_codec import LaceCodecModel
from ..hub.auto import InstalledCode
from ..hub.bundled import BUNDLED_CODECS, MINI_TTS
from ..hub.credits import VOICE, credit_source
from ..hub.upload import PushesCard
from ..hub.weights import own_fields, share_weights_like_config
from ..quantization.options import OPTION_NAMES
from ..utils import check_names
from .configuration_lace_tts import DECODER_FIELDS, DECODER_SIZES, LaceTTSConfig
from .decoders import PretrainedDecoder, speed_up_linear_layers
from .heads import TiedCodes
from .tokenization_lace import SYMBOLS


class LaceTTSPreTrainedModel(InstalledCode, PushesCard):
    """The base of `LaceTTSForCausalLM`: a transformers decoder, to which all settings go, beside a frozen codec."""

    config: LaceTTSConfig
    codec: LaceCodecModel
    decoder: Any
    has_two_voices = False
    """Whether this is lace-mini-tts as it was loaded. Its copies may have learned other voices."""
    main_input_name = "input_ids"
    # The decoder refuses what it lacks of these.
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _keep_in_fp32_modules_strict = ["codec"]  # noqa: RUF012 (transformers' convention)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Load a saved model as transformers does. The result holds its codec, even if the folder only names it."""
        loaded: Any = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        if device_map := getattr(model, "hf_device_map", None):
            parts = {name: part for name, part in model.named_children() if part is not model.decoder}
            _keep_on_main_device(nn.ModuleDict(parts), device_map)
        if name := model.config.bundled_codec:
            check_names([name], BUNDLED_CODECS, "bundled_codec")
            model.codec.load_state_dict(load_file(Path(BUNDLED_CODECS[name], SAFE_WEIGHTS_NAME)))
            model.config.bundled_codec = None
        credit_source(model.config.codec_config, model.name_or_path, VOICE)
        model.has_two_voices = Path(model.name_or_path).resolve() == Path(MINI_TTS).resolve()
        # Only now, as a quantizer may look for torch's own class while the model loads.
        speed_up_linear_layers(model)
        return loaded

    @classmethod
    def from_codec(
        cls, codec: LaceCodecModel, decoder: str | os.PathLike[str] | PreTrainedModel | None = None, **fields: Any
    ) -> Self:
        """A new model with a copy of `codec`. The codec's default options become those of its tokens.

        Args:
            decoder: A causal language model to start from: a model, a folder, or a Hub id with an optional `@revision`.
                Its layers are copied, and phonemes take the place of its text tokens. The default is the paper's
                decoder, untrained.
            fields: Fields of `LaceTTSConfig`.
        """
        if options := sorted(fields.keys() & set(OPTION_NAMES)):
            raise ValueError(f"{options[0]} is an option of the codec. Set it on codec.config first.")
        settable = {*own_fields(LaceTTSConfig), *DECODER_FIELDS, "attn_implementation"}
        check_names(fields, settable - {"codec_config", "bundled_codec"} | {"decoder"}, "config field")
        pretrained = None if decoder is None else PretrainedDecoder.load(decoder)
        if pretrained is not None:
            if fixed := sorted(fields.keys() & {*DECODER_SIZES, "decoder_config"}):
                raise ValueError(f"A pretrained decoder has its own {fixed[0]}. Leave out one of the two.")
            credit = {
                "base_decoder": pretrained.name,
                "decoder_license": pretrained.license,
                "decoder_license_terms": pretrained.license_terms,
            }
            fields = credit | fields | {"decoder_config": pretrained.config(1 + len(fields.get("symbols", SYMBOLS)))}
        model = cls(LaceTTSConfig(codec_config=codec.config, **fields))
        model.codec.load_state_dict(codec.state_dict())
        if pretrained is not None:
            pretrained.copy_into(model.decoder)
        speed_up_linear_layers(model)
        return model

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        # transformers knows only torch's own layers, and `TiedCodes` has a bias beside those.
        if isinstance(module, TiedCodes):
            initialization.zeros_(module.bias)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of everything but the codec, which stays frozen."""
        super().train(mode)
        self.codec.eval().requires_grad_(False)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the model. The codec moves too, but stays in float32, or its tokens would change."""
        codec = self.codec
        self.codec = nn.Identity()  # type: ignore[assignment]
        try:
            super().to(*args, **kwargs)
            codec.to(self.device)
        finally:
            self.codec = codec
        return self

    @property
    def dtype(self) -> torch.dtype:
        """The decoder's. transformers would give that of the codec, which comes first."""
        return self.decoder.dtype

    def half(self) -> Self:
        """As `to(torch.float16)`."""
        return self.to(torch.float16)

    def bfloat16(self) -> Self:
        """As `to(torch.bfloat16)`."""
        return self.to(torch.bfloat16)

    def get_input_embeddings(self) -> nn.Module:
        """The phoneme embeddings."""
        return self.decoder.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        """Replace the phoneme embeddings."""
        self.decoder.set_input_embeddings(value)

    def set_attn_implementation(self, attn_implementation: str | dict[str, str], **kwargs: Any) -> None:  # type: ignore[override]
        """Choose the decoder's attention. The codec keeps its own."""
        if isinstance(attn_implementation, str):
            attn_implementation = dict.fromkeys(["", "decoder_config"], attn_implementation)
        super().set_attn_implementation(attn_implementation, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Without arguments, which is how peft and quantizers look for layers to replace, the codec's are left out.

        A model has no other way to keep them from a layer. torch's own walks, such as that of `parameters`, pass
        arguments and find all the layers, so the codec is still moved, saved and loaded with the rest.
        """
        modules = super().named_modules(*args, **kwargs)
        if args or kwargs:
            return modules
        return ((name, each) for name, each in modules if not (name.startswith("codec.") and hasattr(each, "weight")))

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save a folder that `AutoModelForCausalLM`, `AutoProcessor` and `pipeline` load."""
        self.codec.record_fingerprint()
        self.config.codec_config.update({"token_fingerprints": self.codec.fingerprints(), "fingerprints": None})
        super().save_pretrained(save_directory, *args, **kwargs)
        share_weights_like_config(save_directory)


def _keep_on_main_device(parts: nn.ModuleDict, device_map: dict[str, str | int]) -> None:
    """Fetch these children of a dispatched model, which use their weights where its hooks cannot see. Amend the map."""
    from accelerate.hooks import remove_hook_from_module
    from accelerate.utils.modeling import get_state_dict_offloaded_model

    device = next((place for place in device_map.values() if place not in ("cpu", "disk")), "cpu")
    weights = get_state_dict_offloaded_model(parts)
    remove_hook_from_module(parts, recurse=True)
    parts.load_state_dict(weights, assign=True)
    parts.to(device)
    for name in [name for name in device_map if name.partition(".")[0] in parts]:
        del device_map[name]
    device_map.update(dict.fromkeys(parts, device))
