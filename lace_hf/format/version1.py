"""Version 1, which is still read: a header with the length, and numbered blocks."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .bits import bit_width, packed_size, unpack
from .contents import MAGIC, Block, Damage, Header, LaceFileError, Trailer
from .scanner import Scanner

LEAD = MAGIC + b"\1\0"

_FIELDS = struct.Struct("<6sIHQIIIHBBH12sB")
_MARKER = b"LBLK"
_BLOCK = struct.Struct("<4sIII")


class Version1:
    """Reads a file of version 1. Where its header is cut short or fails its checksum, `header` is None."""

    version = 1

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self.tags = dict[str, str]()
        self.header: Header | None = None
        self.trailer: Trailer | None = None
        fixed = scanner.get(0, _FIELDS.size)
        self.position = _FIELDS.size + fixed[-1] + 4
        data = scanner.get(0, self.position)
        if len(data) == self.position and zlib.crc32(data[:-4]) == int.from_bytes(data[-4:], "little"):
            _, rate, channels, num_samples, *sizes, self._block_frames, fingerprint, _ = _FIELDS.unpack(fixed)
            values: list[Any] = [rate, channels, *sizes, fingerprint.hex(), data[_FIELDS.size : -4].decode("ascii")]
            self.header = Header(*values)
            self.trailer = Trailer(num_samples)
            scanner.begin(self.position)
            self._num_frames = self.header.frames_of(num_samples)
            if not 1 <= self._block_frames <= self.header.max_block_frames:
                raise ValueError(f"Its blocks can have at most {self.header.max_block_frames:,} frames.")

    def contents(self, header: Header) -> Iterator[Block | Damage]:
        """Yield the blocks in order, and the damage between them."""
        scanner = self._scanner
        frame = 0
        search_from = self.position
        while frame < self._num_frames:
            # Going by the lengths, a damaged one would hide all the blocks after it.
            found = scanner.find(_MARKER, search_from)
            if found is None:
                yield Damage(frame, None, "it is truncated, or its end is damaged")
                return
            scanner.release(found)
            try:
                block, stop = self._read_block(found, frame, header)
            except LaceFileError:
                raise
            except ValueError:
                search_from = found + 1
                continue
            if block.start > frame or found != self.position:
                yield Damage(frame, block.start, "a block fails its checks")
            frame = block.stop
            self.position = stop
            search_from = stop
            yield block

    def _read_block(self, position: int, earliest: int, header: Header) -> tuple[Block, int]:
        _, index, size, checksum = _BLOCK.unpack(self._scanner.get(position, _BLOCK.size).ljust(_BLOCK.size, b"\xff"))
        start = index * self._block_frames
        stop = position + _BLOCK.size + size
        num_frames = min(self._block_frames, self._num_frames - start)
        if start < earliest or num_frames < 1 or size > _largest_payload(header, num_frames):
            raise ValueError("its number or its length is wrong")
        if not self._scanner.reaches(stop):
            raise ValueError("it is cut short")
        payload = self._scanner.get(position + _BLOCK.size, size)
        if zlib.crc32(payload, index) != checksum:
            self._scanner.count_failure(size)
            raise ValueError("its checksum is wrong")
        return _unpack_block(payload, start, num_frames, header), stop


def _largest_payload(header: Header, num_frames: int) -> int:
    segment_bits = bit_width(header.codebook_size) + bit_width(header.max_duration)
    return header.channels * header.num_quantizers * (4 + packed_size(num_frames, segment_bits))


def _unpack_block(payload: bytes, start: int, num_frames: int, header: Header) -> Block:
    code_bits = bit_width(header.codebook_size)
    duration_bits = bit_width(header.max_duration)
    shape = (header.channels, header.num_quantizers, num_frames)
    segmentations = header.num_quantizers if header.layerwise else 1
    codes_start = 2 * header.channels * segmentations
    counts = np.frombuffer(payload[:codes_start], "<u2").astype(np.int64).reshape(header.channels, segmentations)
    if counts.max() > num_frames or counts.min() * header.max_duration < num_frames:
        raise ValueError("a segment count is impossible")
    num_codes = int(np.broadcast_to(counts, shape[:2]).sum())
    num_durations = int(counts[counts < num_frames].sum())
    durations_start = codes_start + packed_size(num_codes, code_bits)
    if len(payload) != durations_start + packed_size(num_durations, duration_bits):
        raise ValueError("the segment counts do not fit the length")

    is_real = np.arange(counts.max()) < counts[..., None]
    durations = is_real.astype(np.int64)
    is_stored = is_real & (counts < num_frames)[..., None]
    durations[is_stored] += unpack(payload[durations_start:], num_durations, duration_bits)
    if durations.max() > header.max_duration or (durations.sum(-1) != num_frames).any():
        raise ValueError("the durations do not fit the frames")
    codes = unpack(payload[codes_start:durations_start], num_codes, code_bits)
    if codes.max() >= header.codebook_size:
        raise ValueError("a code is outside the codebook")
    durations = np.broadcast_to(durations, (*shape[:2], durations.shape[-1]))
    spans = durations[durations > 0]
    ends = np.zeros(shape, bool)
    ends.flat[spans.cumsum() - 1] = True
    return Block(start, codes.repeat(spans).reshape(shape), ends)
