"""Looking ahead in a stream that may be a pipe."""

import re
from typing import Protocol

from .contents import MAGIC, LaceFileError

_CHUNK = 2**16
_KEPT_BEHIND = 8
# The start of a file of any version so far, or of the next few.
_LEAD = re.compile(MAGIC + rb"[\1-\7]\0")
_FAILED_BYTES_ALLOWED = 2**26
_FAILED_BYTES_PER_BYTE = 16


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Scanner:
    """A stream's bytes by their position. They are held from when they are read until they are released.

    Attributes:
        second_file: Where another file starts, once that has been read. The stream ends there.
    """

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self._held = bytearray()
        self._start = 0
        self._failed = 0
        self.second_file: int | None = None
        self._has_begun = False

    @property
    def bytes_read(self) -> int:
        return self._start + len(self._held)

    def reaches(self, position: int) -> bool:
        """Whether the stream has this many bytes."""
        while self.bytes_read < position and self.second_file is None and (data := self._stream.read(_CHUNK)):
            self._held += data
            self._stop_at_lead(max(len(self._held) - len(data) - len(MAGIC) - 1, 0))
        return self.bytes_read >= position

    def get(self, position: int, size: int) -> bytes:
        """`size` bytes, or fewer at the end of the stream."""
        self.reaches(position + size)
        return bytes(self._held[position - self._start : position - self._start + size])

    def find(self, marker: bytes, position: int, limit: int | None = None) -> int | None:
        """Where `marker` next starts. With no `limit` on the search, the bytes before it are released on the way."""
        while (found := self._held.find(marker, position - self._start)) < 0:
            position = max(position, self.bytes_read - len(marker) + 1)
            if limit is None:
                self.release(position)
            if (limit is not None and position > limit) or not self.reaches(self.bytes_read + 1):
                return None
        return self._start + found

    def release(self, position: int) -> None:
        """Forget the bytes before `position`, but for a few."""
        count = min(max(position - _KEPT_BEHIND - self._start, 0), len(self._held))
        del self._held[:count]
        self._start += count

    def begin(self, position: int) -> None:
        """Say that the file has begun by here, so that the start of a file further on is another's."""
        self._has_begun = True
        self._stop_at_lead(position - self._start)

    def _stop_at_lead(self, offset: int) -> None:
        if self._has_begun and (match := _LEAD.search(self._held, offset)):
            self.second_file = self._start + match.start()
            offset = match.start()
            del match  # It keeps the array from being resized.
            del self._held[offset:]

    def count_failure(self, size: int) -> None:
        """Count bytes that were checked in vain, and give up if they are too many. False starts can overlap."""
        self._failed += size
        if self._failed > _FAILED_BYTES_ALLOWED + _FAILED_BYTES_PER_BYTE * self.bytes_read:
            raise LaceFileError("It has too many false starts of blocks to be searched.")
