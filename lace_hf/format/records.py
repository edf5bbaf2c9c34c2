"""Versions 2 and 3: a row of records, each of which can be found and checked on its own."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from ..byte_io import write_all
from .bits import Fields, sized
from .contents import MAGIC, MAX_EXPANSION, Block, Damage, Header, Trailer, most_samples
from .payloads import (
    VERSIONS,
    pack_block,
    pack_header,
    pack_tags,
    pack_trailer,
    unpack_block,
    unpack_header,
    unpack_tags,
    unpack_trailer,
    version_of,
)
from .scanner import Scanner

LEADS = [MAGIC + version.to_bytes(2, "little") for version in VERSIONS]

_SYNC = b"\xac\xe2"
_HEADER, _TAGS, _BLOCK, _TRAILER, _FILLER = b"HTBEf"
_CHECKSUM_BYTES = 4
_MAX_PAYLOAD = 2**25
# How far a reader looks for a copy of a damaged header.
_HEADER_SEARCH = 2**26
_FIRST_SPARE_HEADER = 2**14


class LaceWriter:
    """Writes a file front to back, so `stream` may be a pipe. A file whose writer never finishes has no end."""

    def __init__(self, stream: BinaryIO, header: Header, tags: Mapping[str, str] | None = None) -> None:
        self.stream = stream
        self.header = header
        self.size = 0
        self._header = record(_HEADER, pack_header(header))
        self._tags = record(_TAGS, pack_tags(tags)) if tags else b""
        self._write(_lead(header) + self._header + self._tags)
        self._next_copy = 0

    def write(self, block: Block) -> None:
        """Add the block that follows the last."""
        # Silence in many channels at a high rate takes so few bytes that a reader would find the file absurd.
        excess = block.stop * self.header.samples_per_frame - most_samples(self.size)
        if excess > 0:
            self._write(record(_FILLER, bytes(math.ceil(excess / MAX_EXPANSION))))
        self._write(record(_BLOCK, pack_block(block, self.header)))
        # Damage to the header would cost everything. Its copies thin out, so they take next to no room.
        if self.size >= self._next_copy:
            self._write(self._header + self._tags)
            self._tags = b""
            self._next_copy = max(4 * self.size, _FIRST_SPARE_HEADER)

    def finish(self, trailer: Trailer) -> None:
        self._write(record(_TRAILER, pack_trailer(trailer)))

    def _write(self, data: bytes) -> None:
        write_all(self.stream, data)
        self.stream.flush()
        self.size += len(data)


def _lead(header: Header) -> bytes:
    return MAGIC + version_of(header).to_bytes(2, "little")


def record(kind: int, payload: bytes) -> bytes:
    """The bytes of one record."""
    if len(payload) > _MAX_PAYLOAD:
        raise ValueError(f"A .lace file holds at most {_MAX_PAYLOAD:,} bytes of tags, or in a block.")
    body = bytes([kind]) + sized(payload)
    return _SYNC + body + zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


class _Record(NamedTuple):
    kind: int
    payload: bytes
    stop: int
    follows_damage: bool


class Version2:
    """Reads a file of version 2 or 3. Where it finds no header, `header` is None."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self.position = 0
        self.trailer: Trailer | None = None
        self.header, self.tags = self._read_start()
        self.version = version_of(self.header) if self.header else 2

    def contents(self, header: Header) -> Iterator[Block | Damage]:
        """Yield the blocks in order, and the damage between them."""
        frame = 0
        reason = None
        for kind, payload, stop, follows_damage in self._records([_lead(header)]):
            self.position = stop
            if follows_damage and not reason:
                reason = "some bytes fail their checksum"
            if kind == _HEADER and payload != pack_header(header):
                yield Damage(frame, None, "it is truncated, and what follows is of another file")
                return
            try:
                item = self._unpack(kind, payload, header, frame)
            except ValueError as error:
                item = None
                reason = reason or f"a record is invalid, as {error}"
            if item is None:
                continue
            start = item.start if isinstance(item, Block) else header.frames_of(item.num_samples)
            if reason or start > frame:
                yield Damage(frame, start, reason or "a block is missing")
            if isinstance(item, Trailer):
                self.trailer = item
                return
            frame = item.stop
            reason = None
            yield item
        yield Damage(frame, None, "it is truncated, or its end is damaged")

    def _unpack(self, kind: int, payload: bytes, header: Header, frame: int) -> Block | Trailer | None:
        """The record that comes after `frame` frames, if it is one that moves the audio on."""
        if kind == _BLOCK:
            block = unpack_block(payload, header)
            if block.start < frame:
                raise ValueError("it is out of order")
            return block
        if kind == _TRAILER:
            trailer = unpack_trailer(payload)
            if header.frames_of(trailer.num_samples) < frame:
                raise ValueError("its length does not fit the blocks")
            return trailer
        if kind == _TAGS:
            unpack_tags(payload)
        elif kind != _HEADER and not bytes([kind]).islower():
            raise ValueError("its kind is unknown")
        return None

    def _read_start(self) -> tuple[Header | None, dict[str, str]]:
        header = None
        tags = dict[str, str]()
        is_damaged = False
        blocks = 0
        for kind, payload, stop, follows_damage in self._records(LEADS, _HEADER_SEARCH):
            self._scanner.begin(stop)
            is_damaged |= follows_damage
            if kind == _BLOCK:
                blocks += 1
            elif kind == _HEADER and header is None:
                header = unpack_header(payload)
            elif kind == _TAGS and not tags:
                with suppress(ValueError):  # `contents` reports it.
                    tags = unpack_tags(payload)
            # The spare header and tags lie after the first block.
            blocks_needed = 2 if is_damaged else 1
            if kind == _TRAILER or stop > _HEADER_SEARCH or (header and blocks >= blocks_needed):
                break
        return header, tags

    def _records(self, leads: list[bytes], limit: int | None = None) -> Iterator[_Record]:
        """The records that pass their checksums, from the start of a file that should have one of these leads."""
        scanner = self._scanner
        position = len(LEADS[0]) if scanner.get(0, len(LEADS[0])) in leads else 0
        expected = position or None
        while (found := scanner.find(_SYNC, position, limit)) is not None:
            position = found + 1
            if limit is None:
                scanner.release(found)
            # No more than the shortest record has, so that a pipe is not waited for in vain.
            fields = Fields(scanner.get(found + len(_SYNC), 2 + _CHECKSUM_BYTES))
            try:
                (kind,) = fields.take(1)
                size = fields.number()
            except ValueError:
                continue
            body_size = fields.position + size
            stop = found + len(_SYNC) + body_size + _CHECKSUM_BYTES
            if size > _MAX_PAYLOAD or not scanner.reaches(stop):
                continue
            body = scanner.get(found + len(_SYNC), body_size)
            if zlib.crc32(body) == int.from_bytes(scanner.get(stop - _CHECKSUM_BYTES, _CHECKSUM_BYTES), "little"):
                yield _Record(kind, body[fields.position :], stop, found != expected)
                position = expected = stop
            else:
                scanner.count_failure(body_size)
