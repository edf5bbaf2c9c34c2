"""How transformers' Auto classes find ours from a saved folder, in a process that has not imported `lace_hf`.

transformers can copy a model's source into its folder, but only a flat set of files, and the copies are other classes
than the installed ones. So a folder gets one small file that imports from the installed package.
"""

import os
from pathlib import Path
from typing import Any

_MODULE = "lace_auto"
# Without the `try`, transformers scans the import and advises `pip install lace_hf`, which is not this project.
_SOURCE = '''"""Lets transformers' Auto classes load this folder with the installed lace-hf package."""

try:
    from lace_hf import {names}
except ModuleNotFoundError as error:
    raise ImportError(
        "This model needs the lace-hf package, which is not on PyPI. "
        "Install it with `pip install .` in a clone of its repository, or with `pip install git+URL`."
    ) from error
'''


def auto_map(classes: dict[str, str]) -> dict[str, str]:
    """The `auto_map` entry of a saved file, from Auto class names to ours."""
    return {auto_class: loader_reference(name) for auto_class, name in classes.items()}


def loader_reference(name: str) -> str:
    """How an `auto_map` names one of our classes."""
    return f"{_MODULE}.{name}"


def write_loader(folder: str | os.PathLike[str], *names: str) -> None:
    """Write the file that `auto_map` points to, for the classes with these names."""
    Path(folder, f"{_MODULE}.py").write_text(_SOURCE.format(names=", ".join(sorted(names))), encoding="utf-8")


class InstalledCode:
    """Keeps a class from counting as remote code, which would make the next save copy its source file."""

    @classmethod
    def register_for_auto_class(cls, *args: Any, **kwargs: Any) -> None:
        """Does nothing: saved folders already name this class in their `auto_map`."""
