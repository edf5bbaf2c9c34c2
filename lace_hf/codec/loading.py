"""A codec from the name that a user or a .lace file gives. No code from the model's folder ever runs."""

import os
from dataclasses import replace
from pathlib import Path

from ..hub.bundled import BUNDLED_CODECS
from ..hub.credits import credit_repository
from ..hub.source import NotCachedError, Source
from ..hub.weights import load_strictly, own_config
from .configuration_lace_codec import LaceCodecConfig
from .modeling_lace_codec import LaceCodecModel


def load_codec(name: str | os.PathLike[str]) -> LaceCodecModel:
    """Load a bundled model by its name, a folder, or a Hub id with an optional `@revision`.

    A published codec that `LaceCodecModel.from_backbone` takes is converted on the way.
    """
    return _load(_bundled(str(name)) or Source.named(name))


def load_named_codec(name: str, owner: str) -> LaceCodecModel:
    """Load the model that the file or token set `owner` names, if it is bundled or in the Hub's cache.

    The name may be a stranger's, so it is never taken as a local path, and nothing is downloaded for it.
    """
    if not name:
        raise ValueError(f"{owner} was made with a local model. Name its folder with --model (in Python, pass codec).")
    if bundled := _bundled(name):
        return _load(bundled)
    if "/" not in name:
        raise ValueError(f"{owner} was made with {name}, which this lace-hf does not have. It may need a newer one.")
    try:
        return _load(replace(Source.on_hub(name), cached_only=True))
    except NotCachedError:
        raise FileNotFoundError(
            f"{owner} was made with {name}, which is not on this machine. "
            f"To download it, pass --model {name} (in Python, codec=lace_hf.load_codec({name!r}))."
        ) from None


def _bundled(name: str) -> Source | None:
    return Source(folder=Path(BUNDLED_CODECS[name])) if name in BUNDLED_CODECS else None


def _load(source: Source) -> LaceCodecModel:
    settings = source.settings("config.json") if source.has("config.json") else {}
    if settings.get("model_type") != LaceCodecConfig.model_type:
        return LaceCodecModel.from_backbone(source)
    codec = load_strictly(LaceCodecModel, own_config(LaceCodecConfig, settings), source)
    if source.origin:
        codec.origin = source.origin
        credit_repository(codec.config, source)
    return codec
