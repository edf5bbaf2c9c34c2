"""The tag by which a folder's decoding knows its own outputs, and whether they have changed since.

It holds an id for what was decoded and how, and then the file's size and checksums. Editors copy tags, so the id alone
would claim the user's edits as ours. Tags come before the audio, so the rest is filled in once the file is written.
The record is in the file, and not beside it, so that both appear in one step and stay together when they are moved.
"""

import hashlib
import mmap
import re
import zlib
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO

# `head` is the checksum of the bytes before the size, and `whole` that of the bytes after the tag as well.
_TAG = re.compile(rb"lace-hf (?P<id>[0-9a-f]{16})-(?P<size>[0-9a-f]{12})(?P<head>[0-9a-f]{8})(?P<whole>[0-9a-f]{12})")
_OGG_PAGE = b"OggS"
_OGG_CRC_OFFSET = 22
_OGG_HEADER_BYTES = 27
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class State(Enum):
    """What has become of a file since it was decoded. One without the tag never was."""

    WHOLE = auto()
    CUT_SHORT = auto()
    EDITED = auto()
    UNTAGGED = auto()


def provenance_tags(decoding_id: str) -> dict[str, str]:
    """The tags to write for an id of 16 hexadecimal digits, with room for `write_checksum`."""
    return {"encoded_by": f"lace-hf {decoding_id}-{'0' * 32}"}


def write_checksum(stream: BinaryIO) -> None:
    """Complete the tag of a file that has been written with `provenance_tags`, if its format kept them."""
    stream.flush()
    with mmap.mmap(stream.fileno(), 0) as data:
        if match := _TAG.search(data):
            start = match.start("size")
            stop = match.end()
            data[start:stop] = b"%012x%b%b" % (len(data), *_checksums(data, start, stop))
            if data[:4] == _OGG_PAGE:
                _update_ogg_crc(data, start)


def read_provenance(path: Path) -> tuple[str | None, State]:
    """The id in a file's tag, and the file's state."""
    if path.stat().st_size == 0:
        return None, State.CUT_SHORT
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        match = _TAG.search(data)
        if not match:
            return None, State.UNTAGGED
        decoding_id = match["id"].decode()
        head, whole = _checksums(data, match.start("size"), match.end())
        if head == match["head"] and whole == match["whole"]:
            return decoding_id, State.WHOLE
        if head == match["head"] and len(data) < int(match["size"], 16):
            return decoding_id, State.CUT_SHORT
        return decoding_id, State.EDITED


def _checksums(data: mmap.mmap, start: int, stop: int) -> tuple[bytes, bytes]:
    """Of the bytes before `start`, and with those after `stop`. An Ogg page's CRC covers the tag, so it is left out."""
    crc = data.rfind(_OGG_PAGE, 0, start) + _OGG_CRC_OFFSET if data[:4] == _OGG_PAGE else start
    with memoryview(data) as view:
        digest = hashlib.blake2b(view[:crc])
        digest.update(view[crc + 4 : start])
        head = digest.hexdigest()[:8]
        digest.update(view[stop:])
    return head.encode(), digest.hexdigest()[:12].encode()


def _update_ogg_crc(data: mmap.mmap, position: int) -> None:
    """Ogg's CRC is zlib's with the bits of each byte, and of the result, in the other order."""
    start = data.rfind(_OGG_PAGE, 0, position)
    table = start + _OGG_HEADER_BYTES
    body = table + data[table - 1]
    field = slice(start + _OGG_CRC_OFFSET, start + _OGG_CRC_OFFSET + 4)
    data[field] = bytes(4)
    page = data[start : body + sum(data[table:body])]
    crc = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    data[field] = crc.to_bytes(4).translate(_REVERSED_BITS)
