import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lace_hf.format.bitpacking import pack, packed_size, unpack
from lace_hf.format.container import Block, Header, LaceFileError, LaceReader, pack_block, pack_header

HEADER = Header(24_000, 1, 2500, 24_000, 320, 1024, 2, 4, True, 5, "00112233445566778899aabb", "lace-mini")
BLOCKS = [
    Block(np.array([[[1023, 1, 0, 0, 0], [2, 3, 4, 5, 6]]]), np.array([[[4, 1, 0, 0, 0], [1, 1, 1, 1, 1]]])),
    Block(np.array([[[7, 0], [8, 9]]]), np.array([[[3, 0], [1, 2]]])),
]


def file_of(header=HEADER, blocks=BLOCKS):
    return pack_header(header) + b"".join(pack_block(block, index, header) for index, block in enumerate(blocks))


def read(data, start=0):
    return [(codes.tolist(), durations.tolist()) for codes, durations in LaceReader(io.BytesIO(data)).blocks(start)]


@given(st.integers(0, 32).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(0, 2**n - 1)))))
def test_unpack_inverts_pack(case):
    width, values = case
    data = pack(np.array(values, dtype=np.int64), width)
    assert len(data) == packed_size(len(values), width)
    assert unpack(data, len(values), width).tolist() == values


def test_the_bytes_are_those_of_the_specification():
    def bits(text):
        text = text.replace(" ", "")
        return int(text + "0" * (-len(text) % 8), 2).to_bytes(-(-len(text) // 8), "big")

    head = b"LACE\1\0" + struct.pack("<IHQIIIHBBH", 24_000, 1, 2500, 24_000, 320, 1024, 2, 4, 1, 5)
    head += bytes.fromhex("00112233445566778899aabb") + b"\x09lace-mini"
    first = b"\2\0\5\0" + bits("".join(f"{code:010b}" for code in (1023, 1, 2, 3, 4, 5, 6))) + bits("11 00")
    second = b"\1\0\2\0" + bits("".join(f"{code:010b}" for code in (7, 8, 9))) + bits("10 00 01")
    expected = head + struct.pack("<I", zlib.crc32(head))
    for index, payload in enumerate([first, second]):
        expected += b"LBLK" + struct.pack("<III", index, len(payload), zlib.crc32(payload, index)) + payload
    assert file_of() == expected
    assert LaceReader(io.BytesIO(expected)).header == HEADER
    assert read(expected) == [(block.codes.tolist(), block.durations.tolist()) for block in BLOCKS]


def test_shared_durations_are_stored_once_per_channel():
    header = replace(HEADER, channels=2, num_samples=1600, layerwise=False)
    block = Block(
        np.array([[[1, 2, 0], [3, 4, 0]], [[5, 6, 7], [8, 9, 1]]]), np.array([[[4, 1, 0]] * 2, [[2, 2, 1]] * 2])
    )
    assert len(pack_block(block, 0, header)) == 16 + 2 * 2 + packed_size(10, 10) + packed_size(5, 2)
    assert read(file_of(header, [block])) == [(block.codes.tolist(), block.durations.tolist())]


def test_a_reader_skips_ahead_past_damage():
    data = bytearray(file_of())
    data[len(pack_header(HEADER)) + 22] ^= 1
    with pytest.raises(LaceFileError, match=r"block from 0\.00 to 0\.07 s, the checksum is wrong"):
        read(data)
    assert read(data, start=1) == read(file_of())[1:]


def test_every_truncation_is_noticed():
    for size in range(1, len(file_of())):
        with pytest.raises(LaceFileError, match="truncated"):
            read(file_of()[:size])


def test_every_flipped_bit_is_noticed():
    for bit in range(8 * len(file_of())):
        data = bytearray(file_of())
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(LaceFileError):
            read(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a .lace file"),
        (b"RIFF" + bytes(100), "not a .lace file"),
        (b"LACE\2\0" + bytes(100), "format version 2"),
        (file_of() + b"\0", "other bytes follow"),
        (file_of(replace(HEADER, num_samples=2**48)), "damaged"),
        (file_of(replace(HEADER, codebook_size=1000)), "outside the codebook"),
        (file_of(replace(HEADER, max_duration=3)), "durations do not fit"),
    ],
)
def test_bad_files_are_refused(data, message):
    with pytest.raises(LaceFileError, match=message):
        read(data)


@pytest.mark.parametrize("model", ["/home/me/model", "../model", "a/b/c", "a/b@main", "\x1b[2J", "a\n"])
def test_a_header_cannot_name_a_path(model):
    with pytest.raises(ValueError, match="bundled name or a Hub id"):
        replace(HEADER, model=model)
