"""Versions 2 and 3: a row of records, each of which can be found and checked on its own.

Unpacking a record whose content makes no sense is a `ValueError`.
"""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from ..byte_io import write_all
from .bits import Ends, Fields, bit_width, number, pack, pack_ends, packed_size, sized, text, unpack, unpack_ends
from .contents import (
    DEPTHS,
    MAGIC,
    MAX_EXPANSION,
    MAX_GAIN,
    NO_CODE,
    STEREO_BANDS,
    Block,
    Damage,
    Header,
    StereoParameters,
    Trailer,
    most_samples,
)
from .scanner import Scanner

VERSIONS = (2, 3)

_FINGERPRINT_BYTES = 12
_ANOTHER_GAIN = 0x80
_MOST_SETTINGS_BYTES = 2**16
_NUMBERS = (
    "sampling_rate",
    "channels",
    "model_sampling_rate",
    "hop_length",
    "codebook_size",
    "num_quantizers",
    "max_duration",
    "layerwise",
    "chunk_frames",
)


def pack_header(header: Header) -> bytes:
    numbers = [
        VERSIONS[header.has_gains],
        *(int(getattr(header, name)) for name in _NUMBERS),
        DEPTHS.index(header.depth),
    ]
    names = bytes.fromhex(header.fingerprint) + text(header.model) + text(header.layout)
    return b"".join(map(number, numbers)) + names + sized(b"".join(map(bytes, header.pairs)))


def unpack_header(payload: bytes) -> Header:
    fields = Fields(payload)
    if (version := fields.number()) not in VERSIONS:
        raise ValueError(f"It has format version {version}, which needs a newer lace-hf.")
    numbers = {name: fields.number() for name in _NUMBERS} | {"has_gains": version == 3}
    if (depth := fields.number()) >= len(DEPTHS):
        raise ValueError(f"There is no sample depth number {depth}.")
    fingerprint, model, layout = fields.take(_FINGERPRINT_BYTES).hex(), fields.text(), fields.text()
    paired = fields.sized()[:256]
    pairs = tuple(zip(paired[::2], paired[1::2], strict=True))
    return Header(**numbers, fingerprint=fingerprint, model=model, layout=layout, depth=DEPTHS[depth], pairs=pairs)  # type: ignore[arg-type]


def pack_tags(tags: Mapping[str, str]) -> bytes:
    return b"".join(text(name) + text(value) for name, value in tags.items())


def unpack_tags(payload: bytes) -> dict[str, str]:
    fields, tags = Fields(payload), {}
    while fields.left:
        name = fields.text()
        tags[name] = fields.text()
    return tags


def pack_trailer(trailer: Trailer) -> bytes:
    settings = json.dumps(trailer.settings, separators=(",", ":"))
    return number(trailer.num_samples) + sized(bytes.fromhex(trailer.source_hash)) + text(settings)


def unpack_trailer(payload: bytes) -> Trailer:
    fields = Fields(payload[:_MOST_SETTINGS_BYTES])
    num_samples, source_hash = fields.number(), fields.sized().hex()
    try:
        settings = json.loads(fields.text())
    except RecursionError as error:
        raise ValueError("the settings are nested too deeply") from error
    if not isinstance(settings, dict):
        raise ValueError("the settings are not a JSON object")
    return Trailer(num_samples, source_hash, settings)


def pack_block(block: Block, header: Header) -> bytes:
    is_coded = block.codes[:, 0, 0] != NO_CODE
    codes, ends = block.codes[is_coded], block.ends[is_coded]
    return b"".join(
        [
            number(block.start),
            number(block.stop - block.start),
            np.packbits(is_coded).tobytes() if header.channels > 1 else b"",
            *(_pack_stereo(changes) for changes in block.stereo),
            *(map(_pack_gains, block.gains[is_coded]) if block.gains is not None else ()),
            sized(pack_ends(ends if header.layerwise else ends[:, :1], header.max_duration)),
            pack(codes[_starts(ends)], bit_width(header.codebook_size)),
        ]
    )


def unpack_block(payload: bytes, header: Header) -> Block:
    fields, code_bits = Fields(payload), bit_width(header.codebook_size)
    start, num_frames = fields.number(), fields.number()
    if not 1 <= num_frames <= header.max_block_frames or header.samples_of(start) > 2**48:
        raise ValueError("its place or its length is impossible")
    is_coded = np.ones(1, bool)
    if header.channels > 1:
        is_coded = unpack(fields.take(packed_size(header.channels, 1)), header.channels, 1).astype(bool)
    stereo = tuple(_unpack_stereo(fields, num_frames) for _ in header.pairs)
    gains = None
    if header.has_gains:
        gains = np.zeros((header.channels, num_frames), np.int64)
        for stream in np.flatnonzero(is_coded):
            gains[stream] = _unpack_gains(fields, num_frames)
    packed_ends, shape = fields.sized(), (int(is_coded.sum()), header.num_quantizers, num_frames)
    # This comes before any work that the numbers alone could ask for.
    if not 0 < packed_size(shape[0] * shape[1] * -(-num_frames // header.max_duration), code_bits) <= fields.left:
        raise ValueError("it has too few codes")

    stored_shape = shape if header.layerwise else (shape[0], 1, num_frames)
    ends = np.broadcast_to(unpack_ends(packed_ends, stored_shape, header.max_duration), shape)
    starts = _starts(ends)
    if packed_size(count := int(starts.sum()), code_bits) != fields.left:
        raise ValueError("its codes do not fit its durations")
    codes = unpack(fields.take(fields.left), count, code_bits)
    if codes.max() >= header.codebook_size:
        raise ValueError("a code is outside the codebook")
    whole = (header.channels, *shape[1:])
    block = Block(start, np.full(whole, NO_CODE), np.zeros(whole, bool), stereo, gains)
    block.codes[is_coded], block.ends[is_coded] = codes[starts.cumsum() - 1].reshape(shape), ends
    return block


def _starts(ends: Ends) -> Ends:
    """True where a code is stored. A block repeats the code of a segment that runs into it, and so stands alone."""
    return np.concatenate([np.ones_like(ends[..., :1]), ends[..., :-1]], -1)


def _pack_stereo(changes: tuple[StereoParameters, ...]) -> bytes:
    rows = (number(each.frame) + each.delay.to_bytes(1, signed=True) + each.angles + each.phases for each in changes)
    return number(len(changes)) + b"".join(rows)


def _unpack_stereo(fields: Fields, num_frames: int) -> tuple[StereoParameters, ...]:
    changes: list[StereoParameters] = []
    for _ in range(fields.number()):
        frame, delay = fields.number(), int.from_bytes(fields.take(1), signed=True)
        if not (changes[-1].frame < frame < num_frames if changes else frame == 0):
            raise ValueError("its stereo parameters are out of order")
        changes.append(StereoParameters(frame, delay, fields.take(STEREO_BANDS), fields.take(STEREO_BANDS)))
    return tuple(changes)


def _pack_gains(gains: np.ndarray) -> bytes:
    """Each run of one gain is a byte. Unless it is the last, its top bit is set and its length follows."""
    stops = np.flatnonzero(np.diff(gains)) + 1
    runs = zip(gains[stops - 1].tolist(), np.diff(stops, prepend=0).tolist(), strict=True)
    return b"".join(bytes([gain | _ANOTHER_GAIN]) + number(length) for gain, length in runs) + bytes([gains[-1]])


def _unpack_gains(fields: Fields, num_frames: int) -> np.ndarray:
    gains, start = np.empty(num_frames, np.int64), 0
    while start < num_frames:
        (byte,) = fields.take(1)
        length = fields.number() if byte & _ANOTHER_GAIN else num_frames - start
        if byte & ~_ANOTHER_GAIN > MAX_GAIN or (byte & _ANOTHER_GAIN and not 0 < length < num_frames - start):
            raise ValueError("its gains are impossible")
        gains[start : start + length], start = byte & ~_ANOTHER_GAIN, start + length
    return gains


LEADS = [MAGIC + version.to_bytes(2, "little") for version in VERSIONS]

_SYNC = b"\xac\xe2"
_HEADER, _TAGS, _BLOCK, _END, _FILLER = b"HTBEf"
_CHECKSUM_BYTES = 4
_MAX_PAYLOAD = 2**25
# How far a reader looks for a copy of a damaged header.
_HEADER_SEARCH = 2**26
_FIRST_SPARE_HEADER = 2**14


class LaceWriter:
    """Writes a file front to back, so `stream` may be a pipe. A file whose writer never finishes has no end."""

    def __init__(self, stream: BinaryIO, header: Header, tags: Mapping[str, str] | None = None) -> None:
        self.stream, self.header, self.size = stream, header, 0
        self._header = record(_HEADER, pack_header(header))
        self._tags = record(_TAGS, pack_tags(tags)) if tags else b""
        self._write(LEADS[header.has_gains] + self._header + self._tags)
        self._next_copy = 0

    def write(self, block: Block) -> None:
        """Add the block that follows the last."""
        # Silence in many channels at a high rate takes so few bytes that a reader would find the file absurd.
        if (excess := block.stop * self.header.samples_per_frame - most_samples(self.size)) > 0:
            self._write(record(_FILLER, bytes(math.ceil(excess / MAX_EXPANSION))))
        self._write(record(_BLOCK, pack_block(block, self.header)))
        # Damage to the header would cost everything. Its copies thin out, so they take next to no room.
        if self.size >= self._next_copy:
            self._write(self._header + self._tags)
            self._tags, self._next_copy = b"", max(4 * self.size, _FIRST_SPARE_HEADER)

    def finish(self, trailer: Trailer) -> None:
        self._write(record(_END, pack_trailer(trailer)))

    def _write(self, data: bytes) -> None:
        write_all(self.stream, data)
        self.stream.flush()
        self.size += len(data)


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
        self._scanner, self.position = scanner, 0
        self.trailer: Trailer | None = None
        self.header, self.tags = self._read_start()
        self.version = VERSIONS[self.header is not None and self.header.has_gains]

    def contents(self, header: Header) -> Iterator[Block | Damage]:
        """Yield the blocks in order, and the damage between them."""
        frame, reason = 0, None
        for kind, payload, stop, follows_damage in self._records([LEADS[header.has_gains]]):
            self.position = stop
            reason = reason or ("some bytes fail their checksum" if follows_damage else None)
            if kind == _HEADER and payload != pack_header(header):
                yield Damage(frame, None, "it is truncated, and what follows is of another file")
                return
            try:
                item = self._unpack(kind, payload, header, frame)
            except ValueError as error:
                item, reason = None, reason or f"a record is invalid, as {error}"
            if item is None:
                continue
            start = item.start if isinstance(item, Block) else header.frames_of(item.num_samples)
            if reason or start > frame:
                yield Damage(frame, start, reason or "a block is missing")
            if isinstance(item, Trailer):
                self.trailer = item
                return
            frame, reason = item.stop, None
            yield item
        yield Damage(frame, None, "it is truncated, or its end is damaged")

    def _unpack(self, kind: int, payload: bytes, header: Header, frame: int) -> Block | Trailer | None:
        """The record that comes after `frame` frames, if it is one that moves the audio on."""
        if kind == _BLOCK:
            if (block := unpack_block(payload, header)).start < frame:
                raise ValueError("it is out of order")
            return block
        if kind == _END:
            if header.frames_of((trailer := unpack_trailer(payload)).num_samples) < frame:
                raise ValueError("its length does not fit the blocks")
            return trailer
        if kind == _TAGS:
            unpack_tags(payload)
        elif kind != _HEADER and not bytes([kind]).islower():
            raise ValueError("its kind is unknown")
        return None

    def _read_start(self) -> tuple[Header | None, dict[str, str]]:
        header, tags, is_damaged, blocks = None, dict[str, str](), False, 0
        for kind, payload, stop, follows_damage in self._records(LEADS, _HEADER_SEARCH):
            self._scanner.begin(stop)
            is_damaged, blocks = is_damaged or follows_damage, blocks + (kind == _BLOCK)
            if kind == _HEADER and header is None:
                header = unpack_header(payload)
            elif kind == _TAGS and not tags:
                with suppress(ValueError):  # `contents` reports it.
                    tags = unpack_tags(payload)
            # The spare header and tags lie after the first block.
            if kind == _END or stop > _HEADER_SEARCH or (header and blocks > is_damaged):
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
                (kind,), size = fields.take(1), fields.number()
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
