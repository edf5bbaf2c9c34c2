"""How transformers' Auto classes find ours: from a saved folder, and by registration, which imports neither.

A hook runs when the module of an Auto class, or of one of ours, has been imported. The hooks import nothing: they may
run in the middle of any other import, where that could be circular or deadlock two threads. So until one of our classes
has been imported, the Auto classes hold a placeholder for it, which imports it when it is used.
"""

import os
import threading
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

# How the Auto classes find ours from a saved folder, in a process that has not imported `lace_hf`.
#
# transformers can copy a model's source into its folder, but only a flat set of files, and the copies are other classes
# than the installed ones. So a folder gets one small file that imports from the installed package.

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
    return {auto_class: f"{_MODULE}.{name}" for auto_class, name in classes.items()}


def write_loader(folder: str | os.PathLike[str], *names: str) -> None:
    """Write the file that `auto_map` points to, for the classes with these names."""
    Path(folder, f"{_MODULE}.py").write_text(_SOURCE.format(names=", ".join(sorted(names))), encoding="utf-8")


class InstalledCode:
    """Keeps a class from counting as remote code, which would make the next save copy its source file."""

    @classmethod
    def register_for_auto_class(cls, *args: Any, **kwargs: Any) -> None:
        """Does nothing: saved folders already name this class in their `auto_map`."""


IMPORT_LOCK = threading.RLock()
"""Held to import on first use. Of two threads that import transformers at once, one can get an empty module."""

_OUR_MODULES = {
    "LaceCodecConfig": "lace_hf.codec.configuration_lace_codec",
    "LaceCodecModel": "lace_hf.codec.modeling_lace_codec",
    "LaceFeatureExtractor": "lace_hf.codec.feature_extraction_lace",
    "LaceTTSConfig": "lace_hf.tts.configuration_lace_tts",
    "LaceTTSForCausalLM": "lace_hf.tts.modeling_lace_tts",
    "ExportConfig": "lace_hf.tts.onnx_model",
    "LaceTTSProcessor": "lace_hf.tts.processing_lace_tts",
    "LacePhonemeTokenizer": "lace_hf.tts.tokenization_lace",
    "LaceLMConfig": "lace_hf.lm.processing_lace_lm",
    "LaceLMProcessor": "lace_hf.lm.processing_lace_lm",
}
_AUTO_MODULES = {
    "AutoConfig": "transformers.models.auto.configuration_auto",
    "AutoFeatureExtractor": "transformers.models.auto.feature_extraction_auto",
    "AutoModel": "transformers.models.auto.modeling_auto",
    "AutoModelForAudioTokenization": "transformers.models.auto.modeling_auto",
    "AutoModelForCausalLM": "transformers.models.auto.modeling_auto",
    "AutoModelForTextToWaveform": "transformers.models.auto.modeling_auto",
    "AutoProcessor": "transformers.models.auto.processing_auto",
    "AutoTokenizer": "transformers.models.auto.tokenization_auto",
}
# Each row stands for `auto.register(key, value)`. A key is a model type or a config.
_ROWS = [
    ("AutoConfig", "lace_codec", "LaceCodecConfig"),
    ("AutoModel", "LaceCodecConfig", "LaceCodecModel"),
    ("AutoModelForAudioTokenization", "LaceCodecConfig", "LaceCodecModel"),
    ("AutoFeatureExtractor", "LaceCodecConfig", "LaceFeatureExtractor"),
    ("AutoProcessor", "LaceCodecConfig", "LaceFeatureExtractor"),
    ("AutoConfig", "lace_tts", "LaceTTSConfig"),
    ("AutoModel", "LaceTTSConfig", "LaceTTSForCausalLM"),
    ("AutoModelForCausalLM", "LaceTTSConfig", "LaceTTSForCausalLM"),
    ("AutoModelForTextToWaveform", "LaceTTSConfig", "LaceTTSForCausalLM"),
    ("AutoProcessor", "LaceTTSConfig", "LaceTTSProcessor"),
    ("AutoTokenizer", "LaceTTSConfig", "LacePhonemeTokenizer"),
    ("AutoConfig", "lace_tts_onnx", "ExportConfig"),
    ("AutoProcessor", "LaceLMConfig", "LaceLMProcessor"),
]


class _Placeholder(type):
    """A class that passes every use on to the class of the same name and module."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._real()(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        # `AutoModel.register` compares a `config_class` with its key if there is one, and must not cause the import.
        if name == "config_class" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(cls._real(), name)

    def _real(cls) -> Any:
        with IMPORT_LOCK:
            return getattr(import_module(cls.__module__), cls.__name__)


_PLACEHOLDERS = {name: _Placeholder(name, (), {"__module__": module}) for name, module in _OUR_MODULES.items()}
_imported: dict[str, Any] = {}
_registering = threading.Lock()


def register_auto_classes() -> None:
    """Register with each Auto class now if it has been imported, and otherwise as soon as it is."""
    for name, module in (_OUR_MODULES | _AUTO_MODULES).items():
        wrapt.register_post_import_hook(partial(_register, name), module)


def _register(name: str, module: ModuleType) -> None:
    """Bring up to date the rows that have the class `name`, whose module has been imported."""
    found = getattr(import_module(module.__name__), name)  # This waits if another thread is still running the module.
    with _registering:
        _imported[name] = found
        classes = _PLACEHOLDERS | _imported
        for auto, key, value in _ROWS:
            if name in (auto, key, value) and auto in _imported:
                # transformers also searches the values by name, so a placeholder's row gets the real value too.
                for each in {_PLACEHOLDERS.get(key, key), classes.get(key, key)}:
                    _imported[auto].register(each, classes[value], exist_ok=True)
