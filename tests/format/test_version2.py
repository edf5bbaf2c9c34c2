"""The bytes of version 2, and what its reader makes of damage."""

import io
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lace_hf.format.bits import pack, pack_ends, packed_size, unpack, unpack_ends
from lace_hf.format.contents import Block, Damage, LaceFileError, Trailer
from lace_hf.format.reader import LaceReader
from lace_hf.format.records import record
from tests.helpers.recordings import Pipe
from tests.helpers.version2_files import BLOCKS, HEADER, TAGS, TRAILER, file_of


def plain(blocks):
    return [(each.start, each.codes.tolist(), each.ends.tolist(), each.stereo) for each in blocks]


def read(data):
    return plain(LaceReader(io.BytesIO(data)).blocks())


@given(st.integers(0, 32).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(0, 2**n - 1)))))
def test_unpack_inverts_pack(case):
    width, values = case
    data = pack(np.array(values, dtype=np.int64), width)
    assert len(data) == packed_size(len(values), width)
    assert unpack(data, len(values), width).tolist() == values


def drawn_ends(shape, chances, seed=0):
    durations = np.random.default_rng(seed).choice(len(chances), shape, p=chances) + 1
    return (durations.cumsum(-1)[..., None] == np.arange(1, shape[-1] + 1)).any(-2)


@given(st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(1, 90)), st.integers(1, 12), st.integers(0, 99))
def test_unpack_ends_inverts_pack_ends(shape, max_duration, seed):
    ends = drawn_ends(shape, np.random.default_rng(seed).dirichlet([0.3] * max_duration), seed)
    np.testing.assert_array_equal(unpack_ends(pack_ends(ends, max_duration), shape, max_duration), ends)


@pytest.mark.parametrize("chances", [[0.25] * 4, [0.1, 0.6, 0.25, 0.05], [0.9, 0.05, 0.03, 0.02]])
def test_durations_cost_about_their_entropy(chances):
    ends = drawn_ends((1, 24, 360), chances)
    entropy = -ends.sum() * np.dot(chances, np.log2(chances))
    assert 8 * len(pack_ends(ends, 4)) == pytest.approx(entropy, rel=0.04)


def test_layers_that_repeat_boundaries_or_never_merge_cost_next_to_nothing():
    first = drawn_ends((1, 1, 360), [0.25] * 4)
    assert len(pack_ends(first.repeat(24, 1), 4)) < (1 + 23 / 10) * len(pack_ends(first, 4))
    assert len(pack_ends(np.ones((1, 24, 360), bool), 4)) < 6


def ends_as_specified(ends, max_duration):
    """docs/reference/format.md, word for word."""
    counts, low, high, output = {}, 0, 2**32 - 1, bytearray()
    for stream in ends:
        for layer, row in enumerate(stream):
            run = 0
            for frame, bit in enumerate(row):
                run += 1
                if run < max_duration:
                    above = 2 if layer and stream[layer - 1, frame] else int(stream[:layer, frame].any())
                    n = counts.setdefault((min(run, 8), above), [1, 1])
                    middle = low + (high - low) * n[1] // sum(n)
                    low, high = (low, middle) if bit else (middle + 1, high)
                    n[int(bit)] += 2
                    n[:] = [(each + 1) // 2 for each in n] if sum(n) > 1024 else n
                    while low >> 24 == high >> 24:
                        output.append(low >> 24)
                        low, high = low * 256 % 2**32, (high * 256 + 255) % 2**32
                run *= not bit
    return bytes([*output, -(-low // 2**24)]).rstrip(b"\0")


def test_the_bytes_are_those_of_the_specification():
    many = drawn_ends((2, 9, 400), [0.3] + [0.7 / 11] * 11)
    assert pack_ends(many, 12) == ends_as_specified(many, 12)

    def framed(kind, payload):
        body = kind + bytes([len(payload)]) + payload
        return b"\xac\xe2" + body + zlib.crc32(body).to_bytes(4, "little")

    def tokens(index, *codes):
        bits, ends = "".join(f"{code:010b}" for code in codes), ends_as_specified(BLOCKS[index].ends[:1], 4)
        return bytes([len(ends)]) + ends + int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8))

    numbers = bytes.fromhex("02 c0bb01 02 c0bb01 c002 8008 02 04 01 00 00")
    start = framed(b"H", numbers + bytes.fromhex(HEADER.fingerprint) + b"\x09lace-mini\0\2\0\1")
    start += framed(b"T", b"\5title\2\xc3\xa9")
    expected = b"".join(
        [
            b"LACE\2\0" + start,
            framed(b"B", b"\0\5\x80\1\0\xfe" + b"a" * 10 + b"p" * 10 + tokens(0, 1023, 1, 2, 3, 4, 5, 6)) + start,
            framed(b"B", b"\5\3\x80\0" + tokens(1, 1, 8, 9)),
            framed(b"B", b"\x08\2\x80\0" + tokens(2, 7, 0)),
            framed(b"E", bytes.fromhex("b817 08 0123456789abcdef 12") + b'{"segmenter":"dp"}'),
        ]
    )
    assert file_of() == expected
    reader = LaceReader(Pipe(expected))
    assert (reader.header, reader.tags, plain(reader.blocks()), reader.trailer) == (
        HEADER,
        TAGS,
        plain(BLOCKS),
        TRAILER,
    )


def test_shared_durations_are_stored_once():
    ends = drawn_ends((2, 1, 300), [0.25] * 4).repeat(2, 1)
    blocks, trailer = [Block(0, np.zeros(ends.shape, int), ends, ((),))], Trailer(300 * 320)
    shared = file_of(replace(HEADER, layerwise=False), blocks, trailer)
    assert read(shared) == plain(blocks)
    assert len(shared) < len(file_of(HEADER, blocks, trailer))


def test_any_damaged_byte_is_noticed_and_costs_at_most_one_block():
    whole = file_of()
    for place in range(len(whole)):
        for change in (b"", b"?!", *(bytes([whole[place] ^ bits]) for bits in (1, 3, 0x80))):
            reader = LaceReader(io.BytesIO(whole[:place] + change + whole[place + 1 :]))
            items = list(reader)
            kept = plain(item for item in items if isinstance(item, Block))
            assert (reader.header, reader.tags) == (HEADER, TAGS)
            assert any(isinstance(item, Damage) for item in items) or change[:1] == whole[place : place + 1]
            assert len(kept) >= 2
            assert all(each in plain(BLOCKS) for each in kept)
            assert [item.start for item in items] == [0, *(item.stop for item in items[:-1])]


def test_a_long_file_survives_the_loss_of_its_first_kilobytes():
    ends = np.ones((2, 2, 500), bool)
    blocks = [Block(500 * index, np.full(ends.shape, index), ends, ((),)) for index in range(12)]
    items = list(LaceReader(Pipe(file_of(blocks=blocks, trailer=Trailer(6000 * 320))[4096:])))
    assert (items[0][:2], plain(items[1:])) == ((0, 1000), plain(blocks[2:]))


def test_every_truncation_is_noticed():
    for size in range(1, len(file_of())):
        with pytest.raises(LaceFileError, match="truncated"):
            read(file_of()[:size])


def test_a_newline_at_the_end_and_optional_records_of_the_future_do_no_harm():
    assert read(file_of() + b"\r\n") == read(file_of()[:6] + record(ord("x"), b"new") + file_of()[6:]) == plain(BLOCKS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a .lace file"),
        (b"RIFF" + bytes(100), "not a .lace file"),
        (b"LACE\4\0" + bytes(100), "format version 4"),
        (file_of() * 2, "that were joined"),
        (file_of()[:-9] + file_of(replace(HEADER, model="")), "that were joined"),
        (file_of()[:90] + file_of(), "that were joined"),
        (file_of(blocks=BLOCKS[::2]), r"from 0.06 to 0.11 s: a block is missing"),
        (file_of(blocks=[*BLOCKS, BLOCKS[1]]), "out of order"),
        (file_of(trailer=Trailer(100)), "end is damaged"),
        (file_of(trailer=Trailer(2**48)), "a block is missing"),
        (file_of(replace(HEADER, codebook_size=1000)), "outside the codebook"),
        (file_of()[:6] + record(ord("X"), b"new") + file_of()[6:], "kind is unknown"),
    ],
)
def test_bad_files_are_refused(data, message):
    with pytest.raises(LaceFileError, match=message):
        read(data)


@pytest.mark.parametrize("model", ["/home/me/model", "../model", "a/b/c", "a/b@main", "\x1b[2J", "a\n"])
def test_a_header_cannot_name_a_path(model):
    with pytest.raises(ValueError, match="bundled name or a Hub id"):
        replace(HEADER, model=model)
