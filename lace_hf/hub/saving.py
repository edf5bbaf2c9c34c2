"""What `save_pretrained` leaves undone."""

import os
import shutil
from pathlib import Path

from transformers.utils import CONFIG_NAME


def share_weights_like_config(folder: str | os.PathLike[str]) -> None:
    """safetensors makes its files private. Give them the permissions that the rest of the saved model has."""
    if (config := Path(folder, CONFIG_NAME)).exists():
        for weights in Path(folder).glob("model*.safetensors"):
            shutil.copymode(config, weights)
