"""Version 1 is no longer written, so these files are built from its specification."""

import io

import pytest

from lace_hf.format.contents import Damage, LaceFileError
from lace_hf.format.reader import LaceReader
from tests.helpers.version1_files import bits, codes, version1_file

TOKENS = [
    ([[[1023] * 4 + [1], [2, 3, 4, 5, 6]]], [[[0, 0, 0, 1, 1], [1] * 5]]),
    ([[[7, 7, 7], [8, 9, 9]]], [[[0, 0, 1], [1, 0, 1]]]),
]


def read(data):
    return [(block.codes.tolist(), block.ends.tolist()) for block in LaceReader(io.BytesIO(data)).blocks()]


def test_tokens_and_length():
    reader = LaceReader(io.BytesIO(version1_file()))
    assert (reader.version, reader.header.model, reader.trailer.num_samples) == (1, "lace-mini", 2500)
    assert read(version1_file()) == read(version1_file() + b"\n") == TOKENS


def test_shared_durations():
    payload = b"\2\0\3\0" + codes(1, 2, 3, 4, 5, 6, 7, 8, 9, 1) + bits("11 00 01 01 00")
    ((found, _),) = read(version1_file([24_000, 2, 1600, 24_000, 320, 1024, 2, 4, 0, 5], [payload]))
    assert found == [[[1, 1, 1, 1, 2], [3, 3, 3, 3, 4]], [[5, 5, 6, 6, 7], [8, 8, 9, 9, 1]]]


@pytest.mark.parametrize("offset", [0, 4, 8, 22])
def test_the_reader_finds_its_way_past_a_damaged_block(offset):
    data = bytearray(version1_file())
    data[data.index(b"LBLK") + offset] ^= 0x10
    damage, block = LaceReader(io.BytesIO(data))
    assert (type(damage), damage[:2], block.start, block.codes.tolist()) == (Damage, (0, 5), 5, TOKENS[1][0])


def test_every_truncation_and_flipped_bit_is_noticed():
    whole = version1_file()
    for size in range(1, len(whole)):
        with pytest.raises(LaceFileError, match="truncated"):
            read(whole[:size])
    for bit in range(8 * len(whole)):
        with pytest.raises(LaceFileError):
            read((int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)))
