"""The bundled recipes, and which of the two tasks a recipe is for."""

import re
from pathlib import Path
from typing import get_type_hints

from .codec.recipe import CodecRecipe
from .codec.task import CodecTask
from .recipe import RECIPES, read_recipe, written_keys
from .trainer import Task
from .tts.recipe import TTSRecipe
from .tts.task import TTSTask

AnyRecipe = CodecRecipe | TTSRecipe

_KINDS: dict[str, type[AnyRecipe]] = {"codec": CodecRecipe, "TTS": TTSRecipe}


def read(name: str | Path, overrides: list[str]) -> AnyRecipe:
    """As `read_recipe`, for a recipe of either kind."""
    return read_recipe(_KINDS[kind_of(name, overrides)], name, overrides)  # type: ignore[return-value]


def task_of(recipe: AnyRecipe) -> Task:
    """Load the model and the data."""
    return CodecTask(recipe) if isinstance(recipe, CodecRecipe) else TTSTask(recipe)


def kind_of(name: str | Path, overrides: list[str]) -> str:
    """The kind that knows more of the recipe's keys, so that a misspelt one is blamed on the right kind.

    A codec's recipe must have `losses`, so one that fits both alike is for TTS.
    """
    written = written_keys(name, overrides)
    known_to_codec = len(written & _keys(CodecRecipe))
    known_to_tts = len(written & _keys(TTSRecipe))
    return "codec" if known_to_codec > known_to_tts else "TTS"


def listing() -> str:
    """Each bundled recipe's name and kind, with the first sentence of its file."""
    kinds = {path: kind_of(path, []) for path in RECIPES.glob("*.yaml")}
    lines = []
    for path in sorted(kinds, key=lambda path: (kinds[path].lower(), path.stem)):
        first_line = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        first_sentence = re.split(r"(?<=\.) ", first_line)[0]
        lines.append(f"{path.stem:<22} {kinds[path]:<6} {first_sentence}")
    return "\n".join([*lines, "", f"Run one with `lace train NAME [key=value ...]`. The files are in {RECIPES}."])


def _keys(schema: type[AnyRecipe]) -> set[str]:
    types = get_type_hints(schema)
    return {*types, *(f"data.{name}" for name in get_type_hints(types["data"]))}
