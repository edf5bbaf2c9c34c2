"""Integers of a fixed width, packed with the most significant bit first."""

import numpy as np
from numpy.typing import NDArray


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
