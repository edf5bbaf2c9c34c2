"""Loading a transformers model strictly and without any code from its folder, and saving it."""

import os
import pickle
import shutil
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME

from .source import Source

Model = TypeVar("Model", bound=PreTrainedModel)


def own_fields(config_class: type[PreTrainedConfig]) -> list[str]:
    """The names of a config's fields, without those that every config of transformers has."""
    common = {field.name for field in fields(PreTrainedConfig)}
    return [field.name for field in fields(config_class) if field.name not in common]


def own_config(config_class: type[PreTrainedConfig], settings: dict[str, Any]) -> Any:
    """A config from the fields that its class declares. Others, such as `attn_implementation`, can fetch code."""
    try:
        return config_class.from_dict({name: settings[name] for name in own_fields(config_class) if name in settings})
    except StrictDataclassError as error:
        raise ValueError(f"Bad config.json: {' '.join(str(error).split())}") from error


def load_strictly(model_class: type[Model], config: PreTrainedConfig, source: Source) -> Model:
    """Load in float32, and raise where `from_pretrained` would log and fill in random weights."""
    try:
        loaded: Any = model_class.from_pretrained(
            source.transformers_folder(),
            config=config,
            dtype=torch.float32,
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(f"The weights of {source} are damaged, incomplete or a Git LFS pointer: {error}") from error
    model, report = loaded
    for kind in ("missing", "unexpected", "mismatched"):
        if keys := sorted(map(str, report[f"{kind}_keys"])):
            raise ValueError(f"The weights of {source} do not fit its config: {len(keys)} {kind}, such as {keys[0]}.")
    return model


def share_weights_like_config(folder: str | os.PathLike[str]) -> None:
    """safetensors makes its files private. Give them the permissions that the rest of the saved model has."""
    if (config := Path(folder, CONFIG_NAME)).exists():
        for weights in Path(folder).glob("model*.safetensors"):
            shutil.copymode(config, weights)
