"""Codes, durations, numbers and texts as bytes, and how many bytes they take."""

import numpy as np
from numpy.typing import NDArray

from ..utils import jit

Ends = NDArray[np.bool_]

GAIN_BITS = 24
"""The most that a change of gain takes."""

_MOST_NUMBER_BYTES = 8
_LONGEST_RUN = 8
_MOST_COUNTED = 1024
# No choice is less likely than 1 in `_MOST_COUNTED`, and the interval may lose its precision once in a while.
_MOST_BYTES_PER_CHOICE = 4


def bit_width(num_values: int) -> int:
    """The whole bits that it takes to store one of `num_values` values."""
    return (num_values - 1).bit_length()


def packed_size(count: int, width: int) -> int:
    """The bytes that `count` values of `width` bits take."""
    return -(-count * width // 8)


def pack(values: NDArray[np.int64], width: int) -> bytes:
    """Pack `(count,)` values under 2 ** `width`, with zero bits up to a whole byte. `width` is at most 32."""
    bits = np.unpackbits(values.astype(">u4").view(np.uint8).reshape(-1, 4), axis=1)
    return np.packbits(bits[:, 32 - width :]).tobytes()


def unpack(data: bytes, count: int, width: int) -> NDArray[np.int64]:
    """The inverse of `pack`."""
    bits = np.zeros((count, 32), dtype=np.uint8)
    bits[:, 32 - width :] = np.unpackbits(np.frombuffer(data, np.uint8), count=count * width).reshape(count, width)
    return np.packbits(bits).view(">u4").astype(np.int64)


def pack_ends(ends: Ends, max_duration: int) -> bytes:
    """The bytes of `(streams, layers, frames)` segment ends, whose segments have at most `max_duration` frames.

    Whether each frame ends a segment goes through an adaptive binary arithmetic coder. That uses integers alone, so
    every machine gives the same bytes. Any bytes decode to valid segments.
    """
    data = np.zeros(_MOST_BYTES_PER_CHOICE * ends.size + 1, np.uint8)
    size = _code(np.array(ends, order="C"), data, max_duration, True)
    if size < 0:
        raise ValueError(f"A segment is longer than max_duration, {max_duration}.")
    return data[:size].tobytes().rstrip(b"\0")


def unpack_ends(data: bytes, shape: tuple[int, int, int], max_duration: int) -> Ends:
    """The inverse of `pack_ends`."""
    ends = np.zeros(shape, np.bool_)
    _code(ends, np.frombuffer(data, np.uint8).copy(), max_duration, False)
    return ends


@jit()
def _code(ends: Ends, data: NDArray[np.uint8], max_duration: int, is_packing: bool) -> int:
    """Fill `data` from `ends`, or `ends` from `data`. One function does both, so that their models cannot differ."""
    counts = np.ones((_LONGEST_RUN, 3, 2), np.int64)
    low = 0
    high = 0xFFFFFFFF
    value = 0
    size = 0
    for place in range(4):
        value = value << 8 | _byte(data, place)
    for stream in ends:
        # 0 where no layer so far has ended a segment, 2 where the last one did, and 1 where only an earlier one did.
        above = np.zeros(stream.shape[1], np.int64)
        for layer in stream:
            run = 0
            for frame in range(len(layer)):
                run += 1
                if run == max_duration:
                    if is_packing and not layer[frame]:
                        return -1
                    layer[frame] = True
                else:
                    seen = counts[min(run, _LONGEST_RUN) - 1, above[frame]]
                    middle = low + (high - low) * seen[1] // (seen[0] + seen[1])
                    if not is_packing:
                        layer[frame] = value <= middle
                    if layer[frame]:
                        high = middle
                    else:
                        low = middle + 1
                    seen[int(layer[frame])] += 2
                    if seen[0] + seen[1] > _MOST_COUNTED:
                        seen[0] = (seen[0] + 1) // 2
                        seen[1] = (seen[1] + 1) // 2
                    while low >> 24 == high >> 24:
                        if is_packing:
                            data[size] = low >> 24
                        low = (low & 0xFFFFFF) << 8
                        high = (high & 0xFFFFFF) << 8 | 0xFF
                        value = (value & 0xFFFFFF) << 8 | _byte(data, size + 4)
                        size += 1
                run = 0 if layer[frame] else run
                above[frame] = 2 if layer[frame] else min(above[frame], 1)
    if is_packing:
        data[size] = (low + 0xFFFFFF) >> 24
    return size + 1


@jit()
def _byte(data: NDArray[np.uint8], place: int) -> int:
    return int(data[place]) if place < len(data) else 0


def number(value: int) -> bytes:
    """Seven bits to a byte, the lowest first. The top bit says that another byte follows (LEB128)."""
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + number(value >> 7)


def sized(data: bytes) -> bytes:
    """`data` after its length."""
    return number(len(data)) + data


def text(value: str) -> bytes:
    return sized(value.encode(errors="replace"))


class Fields:
    """Reads such fields in turn. One that is cut short is a `ValueError`."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    @property
    def left(self) -> int:
        return len(self.data) - self.position

    def take(self, size: int) -> bytes:
        if size > self.left:
            raise ValueError("a field is cut short")
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self) -> int:
        value = 0
        for place in range(_MOST_NUMBER_BYTES):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")

    def sized(self) -> bytes:
        return self.take(self.number())

    def text(self) -> str:
        return self.sized().decode()


def token_bits(codebook_size: int, max_duration: int, layerwise: bool, ends: Ends) -> int:
    """What rate control counts for one stream's `(layers, frames)`. Tokens depend on it, so it stays version 2's."""
    return 8 * token_bytes(ends[None], codebook_size, max_duration, layerwise)


def token_bytes(ends: Ends, codebook_size: int, max_duration: int, layerwise: bool) -> int:
    """The bytes of codes and durations in a block that has these `(streams, layers, frames)` segment ends."""
    durations = sized(pack_ends(ends if layerwise else ends[:, :1], max_duration))
    codes = int(np.count_nonzero(ends[..., :-1])) + ends[..., 0].size
    # The first byte of the durations' length is there without any, so it counts as framing.
    return len(durations) - 1 + packed_size(codes, bit_width(codebook_size))
