"""Durations near their entropy: whether each frame ends a segment, through an adaptive binary arithmetic coder.

It uses integers alone, so every machine gives the same bytes. Any bytes decode to valid segments.
"""

import numpy as np
from numpy.typing import NDArray

from ..utils.jit import jit

Ends = NDArray[np.bool_]

_LONGEST_RUN = 8
_MOST_COUNTED = 1024
# No choice is less likely than 1 in `_MOST_COUNTED`, and the interval may lose its precision once in a while.
_MOST_BYTES_PER_CHOICE = 4


def pack_ends(ends: Ends, max_duration: int) -> bytes:
    """The bytes of `(streams, layers, frames)` segment ends, whose segments have at most `max_duration` frames."""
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
    low, high, value, size = 0, 0xFFFFFFFF, 0, 0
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
                    low, high = (low, middle) if layer[frame] else (middle + 1, high)
                    seen[int(layer[frame])] += 2
                    if seen[0] + seen[1] > _MOST_COUNTED:
                        seen[0], seen[1] = (seen[0] + 1) // 2, (seen[1] + 1) // 2
                    while low >> 24 == high >> 24:
                        if is_packing:
                            data[size] = low >> 24
                        low, high = (low & 0xFFFFFF) << 8, (high & 0xFFFFFF) << 8 | 0xFF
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
