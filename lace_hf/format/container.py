"""The .lace format, as docs/format.md specifies it. Nothing here needs a model."""

import math
import os
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .bitpacking import bit_width, pack, packed_size, unpack

MAGIC = b"LACE"
VERSION = 1

_LEAD = struct.Struct("<4sH")
_FIELDS = struct.Struct("<IHQIIIHBBH12sB")
_CHECKSUM = struct.Struct("<I")
_BLOCK = struct.Struct("<8sII")
_SEARCH_BYTES = 2**16
# A block is unpacked whole, and a few megabytes could otherwise stand for gigabytes of tokens.
_MAX_BLOCK_CODES = 2**23
_MODEL_NAME = re.compile(r"|[\w-]+|\w[\w.-]*/\w[\w.-]*(@[0-9a-f]{40})?", re.ASCII)
_LIMITS = {
    "sampling_rate": (1_000, 768_000),
    "channels": (1, 64),
    "num_samples": (1, 2**48),
    "model_sampling_rate": (1_000, 768_000),
    "hop_length": (1, 2**16),
    "codebook_size": (2, 2**24),
    "num_quantizers": (1, 256),
    "max_duration": (1, 255),
    "layerwise": (0, 1),
    "block_frames": (1, 2**15),
}


class LaceFileError(ValueError):
    """The bytes are not a whole .lace file that this release can read."""


@dataclass(frozen=True)
class Header:
    """What a file says of itself. The first three fields describe the source audio.

    Attributes:
        fingerprint: That of the model, in hexadecimal.
        model: A bundled model's name, a Hub id as `owner/name@commit`, or empty for a local model.
    """

    sampling_rate: int
    channels: int
    num_samples: int
    model_sampling_rate: int
    hop_length: int
    codebook_size: int
    num_quantizers: int
    max_duration: int
    layerwise: bool
    block_frames: int
    fingerprint: str
    model: str

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"A .lace file holds {name} from {least:,} to {most:,}, not {getattr(self, name):,}.")
        if (codes := self.channels * self.num_quantizers * self.block_frames) > _MAX_BLOCK_CODES:
            raise ValueError(
                f"In a .lace file, channels times layers times frames per block is at most {_MAX_BLOCK_CODES:,}, "
                f"not {codes:,}. A shorter window_seconds in the model's config makes shorter blocks."
            )
        if not _MODEL_NAME.fullmatch(self.model) or len(self.model) > 255:
            raise ValueError(f"A .lace file names its model by a bundled name or a Hub id, not {self.model!r}.")

    @property
    def seconds(self) -> float:
        return self.num_samples / self.sampling_rate

    @property
    def frame_rate(self) -> float:
        return self.model_sampling_rate / self.hop_length

    @property
    def num_frames(self) -> int:
        return -(-self.num_samples * self.model_sampling_rate // (self.sampling_rate * self.hop_length))

    @property
    def num_blocks(self) -> int:
        return -(-self.num_frames // self.block_frames)


class Block(NamedTuple):
    """The tokens of one stretch of time, both `(channels, layers, segments)`. A duration of 0 is padding."""

    codes: NDArray[np.int64]
    durations: NDArray[np.int64]


def pack_header(header: Header) -> bytes:
    """The header's bytes. Their number depends only on the model's name."""
    *numbers, fingerprint, model = astuple(header)
    body = _LEAD.pack(MAGIC, VERSION) + _FIELDS.pack(*numbers, bytes.fromhex(fingerprint), len(model)) + model.encode()
    return body + _CHECKSUM.pack(zlib.crc32(body))


def pack_block(block: Block, index: int, header: Header) -> bytes:
    """The bytes of block number `index`."""
    durations = block.durations if header.layerwise else block.durations[:, :1]
    counts = (durations > 0).sum(-1)
    is_stored = (durations > 0) & (counts < durations.sum(-1))[..., None]
    payload = (
        counts.astype("<u2").tobytes()
        + pack(block.codes[block.durations > 0], bit_width(header.codebook_size))
        + pack(durations[is_stored] - 1, bit_width(header.max_duration))
    )
    return _BLOCK.pack(_marker(index), len(payload), zlib.crc32(payload, index)) + payload


class LaceReader:
    """Reads the header of an open file, and then its blocks one at a time. Errors call the file `name`."""

    def __init__(self, stream: BinaryIO, name: str | os.PathLike[str] = "The file") -> None:
        self._stream, self._name = stream, name
        self.size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        self.header = self._read_header()
        self._first_block = stream.tell()

    def blocks(self, start: int = 0) -> Iterator[Block]:
        """Yield the blocks from number `start` on. Damage to the earlier ones does not matter."""
        position = self._find(start) if start else self._first_block
        for index in range(start, self.header.num_blocks):
            self._stream.seek(position)
            block = self._read_block(index)
            position = self._stream.tell()
            yield block
        if position < self.size:
            raise LaceFileError(f"{self._name} is damaged: other bytes follow its last block.")

    def _find(self, index: int) -> int:
        """Where a block starts. Going by the lengths, a damaged one would hide all the rest."""
        marker = _marker(index)
        for position in range(self._first_block, self.size, _SEARCH_BYTES):
            self._stream.seek(position)
            if (offset := self._stream.read(_SEARCH_BYTES + len(marker)).find(marker)) >= 0:
                return position + offset
        raise LaceFileError(f"{self._name} is damaged or truncated: {self._place(index)} is missing.")

    def _read_block(self, index: int) -> Block:
        header, place = self.header, self._place(index)
        num_frames = min(header.block_frames, header.num_frames - index * header.block_frames)
        marker, size, checksum = _BLOCK.unpack(self._read(_BLOCK.size, place))
        try:
            if marker != _marker(index) or size > _largest_payload(header, num_frames):
                raise ValueError("the marker or the length is wrong")
            if zlib.crc32(payload := self._read(size, place), index) != checksum:
                raise ValueError("the checksum is wrong")
            return _unpack_block(payload, num_frames, header)
        except LaceFileError:
            raise
        except ValueError as error:
            raise LaceFileError(
                f"{self._name} is damaged: in {place}, {error}. `lace decode --start --end` can decode around it."
            ) from error

    def _place(self, index: int) -> str:
        """The times are rounded outwards, so that they can be given as the `end` and `start` of the rest."""
        start, end = (n * self.header.block_frames / self.header.frame_rate for n in (index, index + 1))
        end = min(end, self.header.seconds)
        return f"the block from {math.floor(100 * start) / 100:.2f} to {math.ceil(100 * end) / 100:.2f} s"

    def _read_header(self) -> Header:
        if self.size == 0 or not MAGIC.startswith(self._stream.read(len(MAGIC))):
            raise LaceFileError(f"{self._name} is not a .lace file: it does not start with {MAGIC.decode()}.")
        self._stream.seek(0)
        lead = self._read(_LEAD.size, "the header")
        if (version := _LEAD.unpack(lead)[1]) != VERSION:
            raise LaceFileError(
                f"{self._name} has format version {version}, and this release reads {VERSION}. "
                "It is damaged, or needs a newer lace-hf."
            )
        fields = self._read(_FIELDS.size, "the header")
        *numbers, fingerprint, name_size = _FIELDS.unpack(fields)
        model = self._read(name_size, "the header")
        if _CHECKSUM.unpack(self._read(_CHECKSUM.size, "the header"))[0] != zlib.crc32(lead + fields + model):
            raise LaceFileError(f"{self._name} is damaged: its header fails its checksum.")
        try:
            values: list[Any] = [*numbers, fingerprint.hex(), model.decode("ascii")]
            return Header(*values)
        except ValueError as error:
            raise LaceFileError(f"{self._name} has an invalid header. {error}") from error

    def _read(self, size: int, place: str) -> bytes:
        if self._stream.tell() + size > self.size:
            raise LaceFileError(f"{self._name} is truncated: it ends inside {place}.")
        return self._stream.read(size)


def _marker(index: int) -> bytes:
    return b"LBLK" + (index % 2**32).to_bytes(4, "little")


def _largest_payload(header: Header, num_frames: int) -> int:
    segment_bits = bit_width(header.codebook_size) + bit_width(header.max_duration)
    return header.channels * header.num_quantizers * (4 + packed_size(num_frames, segment_bits))


def _unpack_block(payload: bytes, num_frames: int, header: Header) -> Block:
    code_bits, duration_bits = bit_width(header.codebook_size), bit_width(header.max_duration)
    shape = (header.channels, header.num_quantizers)
    segmentations = header.num_quantizers if header.layerwise else 1
    codes_start = 2 * header.channels * segmentations
    if len(payload) < codes_start:
        raise ValueError("the segment counts are cut short")
    counts = np.frombuffer(payload[:codes_start], "<u2").astype(np.int64).reshape(header.channels, segmentations)
    if counts.max() > num_frames or counts.min() * header.max_duration < num_frames:
        raise ValueError("a segment count is impossible")
    num_codes, num_durations = int(np.broadcast_to(counts, shape).sum()), int(counts[counts < num_frames].sum())
    durations_start = codes_start + packed_size(num_codes, code_bits)
    if len(payload) != durations_start + packed_size(num_durations, duration_bits):
        raise ValueError("the segment counts do not fit the length")

    is_real = np.arange(counts.max()) < counts[..., None]
    durations = is_real.astype(np.int64)
    is_stored = is_real & (counts < num_frames)[..., None]
    durations[is_stored] += unpack(payload[durations_start:], num_durations, duration_bits)
    if durations.max() > header.max_duration or (durations.sum(-1) != num_frames).any():
        raise ValueError("the durations do not fit the frames")
    durations = np.broadcast_to(durations, (*shape, durations.shape[-1])).copy()
    codes = np.zeros_like(durations)
    codes[durations > 0] = unpack(payload[codes_start:durations_start], num_codes, code_bits)
    if codes.max() >= header.codebook_size:
        raise ValueError("a code is outside the codebook")
    return Block(codes, durations)
