"""A codec from the name that a user or a .lace file gives. No code from the model's folder ever runs."""

import os
from pathlib import Path

from ..hub.bundled import BUNDLED_CODECS
from ..hub.loading import load_strictly, own_config
from ..hub.source import Source
from .configuration_lace_codec import LaceCodecConfig
from .modeling_lace_codec import LaceCodecModel


def load_codec(name: str | os.PathLike[str]) -> LaceCodecModel:
    """Load a bundled model by its name, a folder, or a Hub id with an optional `@revision`.

    A published codec that `LaceCodecModel.from_backbone` takes is converted on the way.
    """
    return _load(_bundled(str(name)) or Source.named(name))


def load_named_codec(name: str) -> LaceCodecModel:
    """Load the model that a .lace file names. That name is never taken as a local path."""
    return _load(_bundled(name) or Source.on_hub(name))


def _bundled(name: str) -> Source | None:
    return Source(folder=Path(BUNDLED_CODECS[name])) if name in BUNDLED_CODECS else None


def _load(source: Source) -> LaceCodecModel:
    settings = source.settings("config.json") if source.has("config.json") else {}
    if settings.get("model_type") != LaceCodecConfig.model_type:
        return LaceCodecModel.from_backbone(source)
    codec = load_strictly(LaceCodecModel, own_config(LaceCodecConfig, settings), source)
    codec.origin = source.origin or codec.origin
    return codec
