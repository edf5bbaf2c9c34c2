"""A TTS model from the name that a user gives. No code from the model's folder ever runs."""

import os
from typing import Any

from ..codec.configuration_lace_codec import LaceCodecConfig
from ..codec.loading import load_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..hub.bundled import BUNDLED_CODECS, BUNDLED_MODELS
from ..hub.credits import VOICE, credit_repository
from ..hub.source import Source
from ..hub.weights import load_strictly, own_config, own_fields
from ..utils import check_names
from .configuration_lace_tts import DECODER_FIELDS, LaceTTSConfig
from .modeling_lace_tts import LaceTTSForCausalLM
from .onnx_model import EXPORT_TYPE, ExportedTTS


def load_model(name: str | os.PathLike[str], **tts_fields: Any) -> LaceCodecModel | LaceTTSForCausalLM:
    """Load a TTS model by its bundled name, a folder or a Hub id, or else whatever `load_codec` takes."""
    source = None if name in BUNDLED_CODECS else Source.named(BUNDLED_MODELS.get(str(name), name))
    settings = source.settings("config.json") if source and source.has("config.json") else {}
    if source is None or settings.get("model_type") not in (LaceTTSConfig.model_type, EXPORT_TYPE):
        return load_codec(name)
    is_export = settings["model_type"] == EXPORT_TYPE
    if is_export and tts_fields:
        raise ValueError(f"{name} is an ONNX export, whose {min(tts_fields)} cannot change.")
    codec_config = own_config(LaceCodecConfig, settings.get("codec_config") or {})
    config = own_config(LaceTTSConfig, settings | tts_fields | {"codec_config": codec_config})
    # Before 0.3, the decoder's fields were saved beside the others.
    config.update({name: value for name, value in (settings | tts_fields).items() if name in DECODER_FIELDS})
    credit_repository(config.codec_config, source, VOICE)
    if is_export:
        return ExportedTTS(config, source)
    source.file("generation_config.json")  # From the Hub, this fetches it for `from_pretrained`.
    return load_strictly(LaceTTSForCausalLM, config, source)


def load_tts(name: str | os.PathLike[str], **config_fields: Any) -> LaceTTSForCausalLM:
    """Load a TTS model by its bundled name, a folder, or a Hub id with an optional `@revision`.

    A folder of `lace export` runs in ONNX Runtime.

    Args:
        config_fields: Fields of `LaceTTSConfig`, in place of the saved ones.
    """
    check_names(config_fields, [*own_fields(LaceTTSConfig), *DECODER_FIELDS], "config field")
    model = load_model(name, **config_fields)
    if not isinstance(model, LaceTTSForCausalLM):
        raise ValueError(f"{name} is a codec, not a text-to-speech model.")
    return model
