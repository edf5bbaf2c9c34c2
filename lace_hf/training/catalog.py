"""The bundled recipes, and which of the two tasks a recipe is for."""

import dataclasses
import re
from pathlib import Path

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
    return max(reversed(_KINDS), key=lambda kind: len(written & _keys(_KINDS[kind])))


def listing() -> str:
    """Each bundled recipe's name and kind, with the first sentence of its file."""
    lines = []
    for path in sorted(RECIPES.glob("*.yaml"), key=lambda path: (kind_of(path, []).lower(), path.stem)):
        summary = re.split(r"(?<=\.) ", path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# "))[0]
        lines.append(f"{path.stem:<22} {kind_of(path, []):<6} {summary}")
    return "\n".join([*lines, "", f"Run one with `lace train NAME [key=value ...]`. The files are in {RECIPES}."])


def _keys(schema: type[AnyRecipe]) -> set[str]:
    kinds = {field.name: field.type for field in dataclasses.fields(schema)}
    return {*kinds, *(f"data.{field.name}" for field in dataclasses.fields(kinds["data"]))}  # type: ignore[arg-type]
