"""A small .lace file of version 2, and its parts."""

import io

import numpy as np

from lace_hf.format.contents import NO_CODE, Block, Header, StereoParameters, Trailer
from lace_hf.format.records import LaceWriter

HEADER = Header(24_000, 2, 24_000, 320, 1024, 2, 4, True, "00112233445566778899aabb", "lace-mini", pairs=((0, 1),))
TAGS = {"title": "é"}
TRAILER = Trailer(3000, "0123456789abcdef", {"segmenter": "dp"})


def block(start, codes, ends, stereo=()):
    """With the second stream silent."""
    codes, ends = np.array(codes), np.array(ends, bool)
    return Block(start, np.stack([codes, np.full_like(codes, NO_CODE)]), np.stack([ends, ends & False]), (stereo,))


BLOCKS = [
    block(
        0,
        [[1023] * 4 + [1], [2, 3, 4, 5, 6]],
        [[0, 0, 0, 1, 0], [1] * 5],
        (StereoParameters(0, -2, b"a" * 10, b"p" * 10),),
    ),
    block(5, [[1, 1, 1], [8, 9, 9]], [[0, 0, 1], [1, 0, 1]]),
    block(8, [[7, 7], [0, 0]], [[0, 1], [0, 1]]),
]


def file_of(header=HEADER, blocks=BLOCKS, trailer=TRAILER):
    writer = LaceWriter(stream := io.BytesIO(), header, TAGS)
    for each in blocks:
        writer.write(each)
    writer.finish(trailer)
    return stream.getvalue()
