"""Output that appears whole or not at all, and never in place of its own input."""

import os
import platform
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from .byte_io import PathOrFile, name_of, status_of
from .interrupts import interrupts_held

PARTIAL_PREFIX = ".lace-partial-"

# A lock may not reach another machine that shares the folder, so the name says whose it is.
_OWN_PREFIX = f"{PARTIAL_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"
_LOCK = "lock"
_CONTENT = "content"
_ABANDONED_SECONDS = 24 * 3600
# Listing a large folder for each file that goes into it would take quadratic time.
_SWEEP_SECONDS = 60
_swept: dict[Path, float] = {}


def check_free(path: str | os.PathLike[str], overwrite: bool, inputs: Iterable[PathOrFile] = ()) -> None:
    """Raise unless `path` can be written: its folder exists, and it is new or may be replaced. No input ever may."""
    target = Path(path)
    if not target.absolute().parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {target}: it is not a regular file.")
    check_not_an_input(target, inputs)
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} already exists. To replace it, pass --force (in Python, overwrite=True).")


def check_not_an_input(target: PathOrFile, inputs: Iterable[PathOrFile]) -> None:
    """Raise if `target` is one of these files, under any name."""
    own = status_of(target)
    if own is not None and stat.S_ISREG(own.st_mode):
        for other in map(status_of, inputs):
            if other is not None and os.path.samestat(own, other):
                raise ValueError(f"{name_of(target)} is an input too. Choose another name for the output.")


@contextmanager
def atomic_file(
    path: str | os.PathLike[str], overwrite: bool = False, sources: Iterable[PathOrFile] = ()
) -> Iterator[Path]:
    """Yield a path to write, and move it to `path` if the block succeeds.

    The result never replaces one of its `sources`, and is no more open to others than they are.
    """
    target = Path(path)
    sources = list(sources)
    check_free(target, overwrite, sources)
    with _beside(target.resolve()) as partial:
        yield partial
        # Some file systems report a full disk only now.
        with partial.open("r+b") as stream:
            os.fsync(stream.fileno())
        keep_private(partial, [*sources, target])
        check_free(target, overwrite, sources)
        partial.replace(target.resolve())


@contextmanager
def open_output(target: PathOrFile, overwrite: bool = False, sources: Iterable[PathOrFile] = ()) -> Iterator[BinaryIO]:
    """Write a path as `atomic_file` does, or a binary file object as it is."""
    if not isinstance(target, str | os.PathLike):
        check_not_an_input(target, sources)
        yield target
        return
    with atomic_file(target, overwrite, sources) as partial, partial.open("w+b") as stream:
        yield stream


@contextmanager
def open_recording(target: PathOrFile, overwrite: bool = False) -> Iterator[BinaryIO]:
    """As `open_output`, for what cannot be made again. If writing fails, the part that was written is kept."""
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    failure = None
    with atomic_file(target, overwrite) as partial:
        try:
            with partial.open("w+b") as stream:
                yield stream
        except OSError as error:
            if not (partial.exists() and partial.stat().st_size):
                raise
            failure = error
    if failure:
        failure.add_note(f"What came before is in {target}, which FFmpeg reads.")
        raise failure


@contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder to fill, and move it to `path`, which must be new or empty, if the block succeeds."""
    target = Path(path).resolve()
    if target.exists() and (not target.is_dir() or any(_in_use(target))):
        raise FileExistsError(f"{path} already exists and is not an empty folder. Remove it, or choose another.")
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with _beside(target) as partial:
            partial.mkdir()
            yield partial
            partial.rename(target)
        return
    # The user's own folder stays, with its permissions. It may be a mount point or the working directory, and Windows
    # cannot replace any folder.
    with _beside(target / _CONTENT) as partial:
        partial.mkdir()
        yield partial
        if any(_in_use(target)):
            raise FileExistsError(f"{path} is no longer empty. Choose another folder.")
        with interrupts_held():
            for each in list(partial.iterdir()):
                each.rename(target / each.name)


def keep_private(path: Path, sources: Iterable[PathOrFile]) -> None:
    """Close a file or folder to its group and to others, where any of these files or folders is closed to them.

    A source is closed too if a folder above it is, unless that folder is above `path` as well.
    """
    own = path.stat()
    shared = set(path.resolve().parents)
    closed = 0
    for source in sources:
        status = status_of(source)
        if status is None or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            continue
        above = set(Path(source).resolve().parents) - shared if isinstance(source, str | os.PathLike) else set()
        to_read = stat.S_IROTH | stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        for each, needed in [(status, to_read), *((folder.stat(), stat.S_IXOTH) for folder in above)]:
            for_others = each.st_mode & needed == needed
            for_group = each.st_mode >> 3 & needed == needed if each.st_gid == own.st_gid else for_others
            if not for_others:
                closed |= stat.S_IRWXO
            if not for_group:
                closed |= stat.S_IRWXG
    if own.st_mode & closed:
        path.chmod(stat.S_IMODE(own.st_mode) & ~closed)


def _in_use(folder: Path) -> Iterator[Path]:
    """What a folder holds, apart from the scratch folders of this module."""
    return (each for each in folder.iterdir() if not each.name.startswith(PARTIAL_PREFIX))


@contextmanager
def _beside(target: Path) -> Iterator[Path]:
    # A rename is atomic only within one file system. The scratch folder is private, and what is made inside it still
    # gets the user's usual permissions.
    _sweep(target.parent)
    scratch = Path(tempfile.mkdtemp(prefix=_OWN_PREFIX, dir=target.parent))
    try:
        with FileLock(scratch / _LOCK):
            (scratch / _CONTENT).mkdir()
            yield scratch / _CONTENT / target.name
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _sweep(folder: Path) -> None:
    """Remove what killed commands left. A living writer holds its lock from before it has any content."""
    if time.monotonic() < _swept.get(folder, 0):
        return
    _swept[folder] = time.monotonic() + _SWEEP_SECONDS
    for scratch in folder.glob(f"{PARTIAL_PREFIX}*"):
        with suppress(OSError):  # It is in use, or another user's.
            if scratch.name.startswith(_OWN_PREFIX) and (scratch / _CONTENT).exists():
                with FileLock(scratch / _LOCK, blocking=False):
                    pass
            elif time.time() < _last_change(scratch) + _ABANDONED_SECONDS:
                continue
            shutil.rmtree(scratch)


def _last_change(folder: Path) -> float:
    return max(each.stat().st_mtime for each in (folder, *folder.rglob("*")))
