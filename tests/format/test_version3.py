"""What version 3 adds to version 2, and the size of long silence in both."""

import io
from dataclasses import replace

import numpy as np
import pytest

from lace_hf.format.contents import Block, Damage, Trailer, most_samples
from lace_hf.format.payloads import pack_block, unpack_block
from lace_hf.format.reader import LaceReader
from tests.helpers.version2_files import BLOCKS, HEADER, file_of

WITH_GAINS = replace(HEADER, has_gains=True)
GAINS = [[3, 3, 24, 0, 0], [0, 0, 0], [5, 5]]
GAIN_BLOCKS = [each._replace(gains=np.array([row, [0] * len(row)])) for each, row in zip(BLOCKS, GAINS, strict=True)]


def test_the_gains_come_back():
    reader = LaceReader(io.BytesIO(data := file_of(WITH_GAINS, GAIN_BLOCKS)))
    assert (data[:6], reader.version, reader.header) == (b"LACE\3\0", 3, WITH_GAINS)
    assert [each.gains[0].tolist() for each in reader.blocks()] == GAINS


def test_the_bytes_of_the_gains_are_those_of_the_specification():
    before, after = pack_block(BLOCKS[0], HEADER), pack_block(GAIN_BLOCKS[0], WITH_GAINS)
    assert after == before[:26] + bytes([0x83, 2, 0x98, 1, 0]) + before[26:]


@pytest.mark.parametrize("gains", [b"\x19", b"\x83\0\1", b"\x83\2\1", b"\x83\7\1"])
def test_impossible_gains_are_refused(gains):
    payload = pack_block(BLOCKS[2], HEADER)
    assert unpack_block(payload[:4] + b"\x83\1\1" + payload[4:], WITH_GAINS).gains[0].tolist() == [3, 1]
    with pytest.raises(ValueError, match="gains are impossible"):
        unpack_block(payload[:4] + gains + payload[4:], WITH_GAINS)


def test_a_version_that_disagrees_with_the_header_is_damage():
    data = file_of(WITH_GAINS, GAIN_BLOCKS)
    items = list(LaceReader(io.BytesIO(data[:4] + b"\2" + data[5:])))
    assert [type(item) for item in items] == [Damage, Block, Block, Block]


@pytest.mark.parametrize(("channels", "rate"), [(1, 24_000), (8, 192_000)])
def test_an_hour_of_silence_is_small_but_never_absurd(channels, rate):
    header = replace(HEADER, sampling_rate=rate, channels=channels, pairs=(), hop_length=1920, max_duration=32)
    ends = np.broadcast_to(np.arange(1, 1501) % 30 == 0, (channels, 2, 1500))
    blocks = [Block(start, np.zeros(ends.shape, int), ends) for start in range(0, 45_000, 1500)]
    data, samples = file_of(header, blocks, Trailer(3600 * rate)), 3600 * rate * channels
    assert samples <= most_samples(len(data)) < 3 * samples
    assert [each.start for each in LaceReader(io.BytesIO(data)).blocks()] == [each.start for each in blocks]
