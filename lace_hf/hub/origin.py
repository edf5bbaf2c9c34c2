"""The name by which others can get a loaded model."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from .bundled import BUNDLED_CODECS


def origin_of(name: str | os.PathLike[str] | None, **load_arguments: Any) -> str:
    """A bundled name or `owner/name@commit` for what `from_pretrained` just loaded. A local path is never given."""
    if name is None or load_arguments.get("subfolder"):
        return ""
    if Path(name).is_dir():
        return next(
            (short for short, path in BUNDLED_CODECS.items() if Path(name).resolve() == Path(path).resolve()), ""
        )
    cached = try_to_load_from_cache(
        str(name), "config.json", cache_dir=load_arguments.get("cache_dir"), revision=load_arguments.get("revision")
    )
    return f"{name}@{Path(cached).parent.name}" if isinstance(cached, str) else ""
