"""Registers our classes with transformers' Auto classes, without importing either.

`import lace_hf` must stay fast, as every `lace` command runs it, and `register` takes only classes. So:

- Each Auto class is given its rows by a hook, once its module has been imported by someone else.
- Until one of our classes has been imported, a row holds a placeholder that imports it when it is used. A second hook
  then puts the real class in.

The hooks cannot import our classes themselves. They run in the middle of other imports, ours among them, where that
would be circular or could deadlock two threads.
"""

import threading
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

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
