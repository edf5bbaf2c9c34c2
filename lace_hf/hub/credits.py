"""What a model's weights come from. The codec's config keeps that as `credits`, through any loop that trains them."""

import json
import os
from pathlib import Path
from typing import Any

from .bundled import BUNDLED_MODELS
from .source import Source

TRAINING_RECORD = "training.json"
# A credit is the name of a codec, or one of these and then that of a data set, that of a TTS model, or some text.
DATASET = "dataset:"
VOICE = "voice:"
NOTE = "note:"


def add_credits(codec_config: Any, *names: str | None) -> None:
    """Add credits after the older ones. A name loses its revision."""
    plain = (name if name.startswith(NOTE) else name.partition("@")[0] for name in names if name)
    codec_config.credits = list(dict.fromkeys([*(codec_config.credits or ()), *plain])) or None


def credit_source(codec_config: Any, name_or_path: str | os.PathLike[str] | None, kind: str = "") -> None:
    """Credit what a model was just loaded from, and the data of the run that saved it. A local path is never kept."""
    if not name_or_path:
        return
    folder = Path(name_or_path)
    bundled = [name for name, path in BUNDLED_MODELS.items() if folder.resolve() == Path(path).resolve()]
    dataset = (training_record(folder) or {}).get("dataset")
    names = bundled if folder.exists() else [str(name_or_path)]
    add_credits(codec_config, codec_config.base_model, *(kind + name for name in names), dataset and DATASET + dataset)


def credit_repository(codec_config: Any, source: Source, kind: str = "") -> None:
    """Credit a model on the Hub, and take the licence on its card, where its owner may have changed it."""
    if source.repo_id:
        add_credits(codec_config, codec_config.base_model, kind + source.repo_id)
        if (named := source.license()) not in (None, "unknown"):
            codec_config.license = named
            codec_config.license_terms = source.license_terms()


def credits_of(codec_config: Any, kind: str = "") -> list[str]:
    """Those of one kind, oldest first."""
    everything = dict.fromkeys(filter(None, [*(codec_config.credits or ()), codec_config.base_model]))
    if kind:
        return [each.removeprefix(kind) for each in everything if each.startswith(kind)]
    return [each for each in everything if not each.startswith((DATASET, VOICE, NOTE))]


def training_record(folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    """What the trainer saved beside a model, if anything."""
    path = Path(folder, TRAINING_RECORD)
    return json.loads(path.read_bytes()) if path.is_file() else None
