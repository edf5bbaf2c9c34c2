"""LACE for transformers. Importing the package registers its classes with the Auto classes.

`__init__.pyi` lists the public names. Each is imported when it is first used, as torch and transformers take seconds.
"""

from importlib.util import find_spec as _find_spec

import lazy_loader as _lazy_loader

from .hub import registration as _registration

__version__ = "0.4.0"

_load, _, _names = _lazy_loader.attach_stub(__name__, __file__)
# These need `datasets`, which is an extra. `from lace_hf import *` and `help(lace_hf)` must work without it.
_NEED_DATASETS = {"load_speech", "tokenize_corpus", "LaceTTSCollator"}
__all__ = sorted(set(_names) - _NEED_DATASETS - {"backbones"})

_registration.register_auto_classes()


def __getattr__(name: str) -> object:
    if name not in _names:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _registration.IMPORT_LOCK:
        return _load(name)


def __dir__() -> list[str]:
    missing = set() if _find_spec("datasets") else _NEED_DATASETS
    return sorted({*globals(), *_names} - missing)
