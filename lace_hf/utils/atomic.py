"""Output that appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".lace-partial-"


def check_free(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raise unless `path` can be written: its folder exists, and it is new or may be replaced."""
    target = Path(path)
    if not target.absolute().parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {target}: it is not a regular file.")
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} already exists. To replace it, pass --force (in Python, overwrite=True).")


@contextmanager
def atomic_file(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield a path to write, and move it to `path` if the block succeeds."""
    target = Path(path)
    check_free(target, overwrite)
    with _beside(target.resolve()) as partial:
        yield partial
        check_free(target, overwrite)
        partial.replace(target.resolve())


@contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder to fill, and move it to `path`, which must be new or empty, if the block succeeds."""
    target = Path(path).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{path} already exists and is not an empty folder. Remove it, or choose another.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with _beside(target) as partial:
        partial.mkdir()
        yield partial
        partial.replace(target)


@contextmanager
def _beside(target: Path) -> Iterator[Path]:
    # A rename is atomic only within one file system. The file gets a folder of its own because temporary files are
    # created private, and the result should have the user's usual permissions.
    scratch = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=target.parent))
    try:
        yield scratch / target.name
    finally:
        shutil.rmtree(scratch)
