"""The tag by which a decoded file is known again.

Editors copy tags, so a name alone would claim the user's edits as ours. The tag therefore ends in a seal over the
file's bytes, which is filled in once the file has been written.
"""

import hashlib
import mmap
import os
import re
import zlib
from enum import Enum
from pathlib import Path
from typing import BinaryIO

_MARK = re.compile(rb"lace-hf ([0-9a-f]{16})-([0-9a-f]{12})([0-9a-f]{8})([0-9a-f]{12})")
_OGG_PAGE = b"OggS"
_OGG_CHECKSUM = 22
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class State(Enum):
    WHOLE, CUT_SHORT, FOREIGN = range(3)


def mark_tags(name: str) -> dict[str, str]:
    """The tags to write, for a name of 16 hexadecimal digits."""
    return {"encoded_by": f"lace-hf {name}-{'0' * 32}"}


def seal(stream: BinaryIO) -> None:
    """Fill in the seal of a file that has been written with `mark_tags`, if its format kept them."""
    stream.flush()
    with mmap.mmap(stream.fileno(), 0) as data:
        if match := _MARK.search(data):
            start, stop = match.start(2), match.end()
            del match  # It holds the map open.
            data[start:stop] = b"%012x%b%b" % (len(data), *_hashes(data, start, stop))
            if data[:4] == _OGG_PAGE:
                _mend_ogg_page(data, start)


def read_mark(path: Path) -> tuple[str | None, State]:
    """The name in a file's mark, and what has become of the file since it was sealed."""
    with path.open("rb") as stream:
        if os.fstat(stream.fileno()).st_size == 0:
            return None, State.CUT_SHORT
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if not (match := _MARK.search(data)):
                return None, State.FOREIGN
            (name, size, head, whole), start, stop = match.groups(), match.start(2), match.end()
            del match
            found = _hashes(data, start, stop)
            if found == (head, whole):
                return name.decode(), State.WHOLE
            return name.decode(), State.CUT_SHORT if found[0] == head and len(data) < int(size, 16) else State.FOREIGN


def _hashes(data: mmap.mmap, start: int, stop: int) -> tuple[bytes, bytes]:
    """Of the bytes before the seal at `start`, and of all but the seal. An Ogg page's checksum depends on it."""
    gap = data.rfind(_OGG_PAGE, 0, start) + _OGG_CHECKSUM if data[:4] == _OGG_PAGE else start
    with memoryview(data) as view:
        digest = hashlib.blake2b(view[:gap])
        digest.update(view[gap + 4 : start])
        head = digest.hexdigest()[:8]
        digest.update(view[stop:])
    return head.encode(), digest.hexdigest()[:12].encode()


def _mend_ogg_page(data: mmap.mmap, position: int) -> None:
    """Ogg's checksum is zlib's with the bits of each byte, and of the result, in the other order."""
    start = data.rfind(_OGG_PAGE, 0, position)
    body = start + 27 + data[start + 26]
    field = slice(start + _OGG_CHECKSUM, start + _OGG_CHECKSUM + 4)
    data[field] = bytes(4)
    page = data[start : body + sum(data[start + 27 : body])]
    checksum = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    data[field] = checksum.to_bytes(4).translate(_REVERSED_BITS)
