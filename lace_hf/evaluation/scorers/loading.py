"""Loading a scorer's packages and model, and saying why that failed.

Reasons get published and errors hold local paths, so the reason names the cause and the log gets the whole error.
"""

import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_log = logging.getLogger(__name__)


class Unavailable(OSError):
    """A metric's package or model could not be loaded."""


def public_name(model: str) -> str:
    """A Hub id as it is, and a path by its last name alone. Results get published."""
    return Path(model).resolve().name if Path(model).is_absolute() or Path(model).exists() else model


def import_package(name: str) -> Any:
    """A package that only some metrics need, so that the others work without it."""
    # Its usual fault is a CUDA build beside a CPU build of torch, and its own error does not say so.
    with loading("torchaudio, whose build must match torch's," if name == "torchaudio" else f"the package {name}"):
        return importlib.import_module(name)


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn a failure in the block into `Unavailable`. `what` must be fit to publish."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or what).partition(".")[0]
        _log.warning("%s could not be loaded: %s", what, error)
        raise Unavailable(f'{package} is not installed; in a clone of lace-hf, run pip install ".[eval]"') from error
    except (OSError, ImportError, RuntimeError, ValueError) as error:
        _log.warning("%s could not be loaded: %s", what, error)
        source = f" in {error.name}" if isinstance(error, ImportError) and error.name else ""
        raise Unavailable(f"{what} could not be loaded ({type(error).__name__}{source})") from error
