"""Paths and binary file objects, pipes included, behind one interface."""

import hashlib
import io
import math
import os
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .interrupts import held_interrupt, wait_for

PathOrFile = str | os.PathLike[str] | BinaryIO

_HASH_BYTES = 8
_CHUNK = 2**16
_LARGEST_PIPE = 2**20
_STANDARD_STREAMS = {"<stdin>": "standard input", "<stdout>": "standard output"}


def is_path(place: object) -> bool:
    """Whether `place` names a file, and is not an open one."""
    return isinstance(place, str | os.PathLike)


def name_of(place: PathOrFile) -> str:
    """What messages call a path or a file object."""
    name = place if is_path(place) else getattr(place, "name", None)
    return _STANDARD_STREAMS.get(str(name), str(name)) if is_path(name) else "the data"


def status_of(place: PathOrFile) -> os.stat_result | None:
    """The file system's record of a path or a file object, if it has one."""
    try:
        return Path(place).stat() if isinstance(place, str | os.PathLike) else os.fstat(place.fileno())
    except (OSError, AttributeError):
        return None


class Input:
    """A binary stream that starts at the position where it was handed over.

    While interrupts are held, one ends a pipe after the bytes that had reached it.

    Attributes:
        label: What messages call it.
        patience: For how many seconds after an interrupt a pipe may still bring its end.
    """

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.label = name
        self.patience = 0.0
        self._stream = stream
        self._start = stream.tell() if self.seekable() else 0
        self._position = 0
        self._hash = hashlib.blake2b(digest_size=_HASH_BYTES)
        self._interrupted_at = math.inf
        self._last_bytes: io.BytesIO | None = None
        self._size = self.size() if self.seekable() else 0
        self.seek(0)

    @property
    def bytes_known(self) -> int:
        """The size of a file, or what has been read of a pipe."""
        return max(self._size, self._position)

    def seekable(self) -> bool:
        return hasattr(self._stream, "seekable") and self._stream.seekable()

    def read(self, size: int) -> bytes:
        """`size` bytes, or fewer at the end. On a pipe it does not wait for more than have arrived."""
        if self.seekable():
            data = self._read(size)
            while len(data) < size and (more := self._read(size - len(data))):
                data += more
        else:
            data = self._read_pipe(size)
            self._hash.update(data)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """The new position, or -1 as in C: FFmpeg tries positions that do not exist."""
        if not self.seekable():
            return -1
        if whence == os.SEEK_SET:
            offset += self._start
        try:
            self._position = self._stream.seek(offset, whence) - self._start
        except (OSError, ValueError, OverflowError):
            return -1
        return self._position

    def read_at(self, position: int, size: int) -> bytes:
        """`size` bytes of a file, or fewer at its end. A pipe gives none. This moves the position."""
        return self.read(size) if self.seek(position) >= 0 else b""

    def tell(self) -> int:
        return self._position

    def size(self) -> int:
        """The number of bytes. This moves to the end."""
        if self.seekable():
            return self.seek(0, os.SEEK_END)
        while self.read(_CHUNK):
            pass
        return self._position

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

    def _read(self, size: int) -> bytes:
        data = getattr(self._stream, "read1", self._stream.read)(size)
        if not isinstance(data, bytes):
            raise ValueError(f"Cannot read {self.label} as bytes. Open the file in binary mode.")
        return data

    def _read_pipe(self, size: int) -> bytes:
        if self._last_bytes is None:
            data = None if held_interrupt() else wait_for(lambda: self._read(size), None)
            if data is not None:
                return data
            self._interrupted_at = min(self._interrupted_at, time.monotonic())
            left = max(self._interrupted_at + self.patience - time.monotonic(), 0)
            data = wait_for(lambda: self._read_if_ready(size if left else _LARGEST_PIPE, left), b"")
            if left and data:
                return data
            self._last_bytes = io.BytesIO(data)
        return self._last_bytes.read(size)

    def _read_if_ready(self, size: int, seconds: float) -> bytes:
        with suppress(OSError, TypeError, ValueError):  # Not every stream can say whether a read would wait.
            if select.select([self._stream], [], [], seconds)[0]:
                return self._read(size)
        return b""


@contextmanager
def open_input(source: PathOrFile | Input, name: str | None = None) -> Iterator[Input]:
    """Read a path or a binary file object. The second stays open."""
    opened: Any = Path(source).open("rb") if isinstance(source, str | os.PathLike) else nullcontext(source)  # noqa: SIM115
    with opened as stream:
        yield source if isinstance(source, Input) else Input(stream, name or name_of(source))


def hash_file(path: str | os.PathLike[str]) -> str:
    """The `content_hash` of a file."""
    with open_input(path) as stream:
        return stream.content_hash()


def write_all(stream: BinaryIO, data: bytes) -> None:
    """Write every byte, although an unbuffered stream may take only some at a time."""
    while data:
        taken = stream.write(data)
        data = data[len(data) if taken is None else taken :]
