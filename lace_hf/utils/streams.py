"""Paths and binary file objects, pipes included, behind one interface."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

PathOrFile = str | os.PathLike[str] | BinaryIO

HASH_BYTES = 8
_CHUNK = 2**16


def is_path(place: object) -> bool:
    """Whether `place` names a file, and is not an open one."""
    return isinstance(place, str | os.PathLike)


def name_of(place: PathOrFile) -> str:
    """What messages call a path or a file object."""
    name = place if is_path(place) else getattr(place, "name", None)
    return (
        {"<stdin>": "standard input", "<stdout>": "standard output"}.get(str(name), str(name))
        if is_path(name)
        else "the data"
    )


def status_of(place: PathOrFile) -> os.stat_result | None:
    """The file system's record of a path or a file object, if it has one."""
    try:
        return Path(place).stat() if isinstance(place, str | os.PathLike) else os.fstat(place.fileno())
    except (OSError, AttributeError):
        return None


class Input:
    """A binary stream that starts at the position where it was handed over.

    Attributes:
        label: What messages call it.
        watcher: If set, it gets the position and the bytes of each read.
    """

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.label, self._stream = name, stream
        self._start = stream.tell() if self.seekable() else 0
        self.watcher: Callable[[int, bytes], None] | None = None
        self._position, self._hash = 0, hashlib.blake2b(digest_size=HASH_BYTES)

    def seekable(self) -> bool:
        return hasattr(self._stream, "seekable") and self._stream.seekable()

    def read(self, size: int) -> bytes:
        """Up to `size` bytes, and none only at the end. On a pipe it does not wait for more than have arrived."""
        data = getattr(self._stream, "read1", self._stream.read)(size)
        if not isinstance(data, bytes):
            raise ValueError(f"Cannot read {self.label} as bytes. Open the file in binary mode.")
        if self.watcher:
            self.watcher(self._position, data)
        self._position += len(data)
        if not self.seekable():
            self._hash.update(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """The new position, or -1 as in C: FFmpeg tries positions that do not exist."""
        if not self.seekable():
            return -1
        try:
            self._position = self._stream.seek(offset + self._start * (whence == os.SEEK_SET), whence) - self._start
        except (OSError, ValueError, OverflowError):
            return -1
        return self._position

    def tell(self) -> int:
        return self._position

    def size(self) -> int:
        """The number of bytes. This moves to the end."""
        if self.seekable():
            return self.seek(0, os.SEEK_END)
        self.skip_to_end()
        return self._position

    def skip_to_end(self) -> None:
        while self.read(_CHUNK):
            pass

    def content_hash(self) -> str:
        """A short hash of all the bytes, in hexadecimal. This moves to the end."""
        if not self.seekable():
            self.size()
            return self._hash.hexdigest()
        self.seek(0)
        whole = self._hash.copy()
        while data := self.read(_CHUNK):
            whole.update(data)
        return whole.hexdigest()


@contextmanager
def open_input(source: PathOrFile, name: str | None = None) -> Iterator[Input]:
    """Read a path or a binary file object. The second stays open."""
    opened: Any = Path(source).open("rb") if isinstance(source, str | os.PathLike) else nullcontext(source)  # noqa: SIM115
    with opened as stream:
        yield Input(stream, name or name_of(source))


def hash_file(path: str | os.PathLike[str]) -> str:
    """The `content_hash` of a file."""
    with open_input(path) as stream:
        return stream.content_hash()


def write_all(stream: BinaryIO, data: bytes) -> None:
    """Write every byte, although an unbuffered stream may take only some at a time."""
    while data:
        taken = stream.write(data)
        data = data[len(data) if taken is None else taken :]
