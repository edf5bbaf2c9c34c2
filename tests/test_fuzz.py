"""Any bytes give tokens or one `LaceFileError`, in little memory."""

import io
import struct
import tracemalloc
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lace_hf.format.container import Block, LaceFileError, LaceReader, pack_block, pack_header

from .test_container import HEADER, file_of

FIELD_BITS = [32, 16, 64, 32, 32, 32, 16, 8, 8, 16]
GOOD_FIELDS = [24_000, 1, 2500, 24_000, 320, 1024, 2, 4, 1, 5]


def read_within(data, start=0, megabytes=2):
    """The number of valid blocks, or None if the file is refused."""
    tracemalloc.start()
    try:
        reader, count = LaceReader(io.BytesIO(data)), 0
        for codes, durations in reader.blocks(start):
            header, count = reader.header, count + 1
            assert codes.shape[:2] == (header.channels, header.num_quantizers)
            assert 0 <= codes.min() <= codes.max() < header.codebook_size
            assert 0 <= durations.min() <= durations.max() <= header.max_duration
            assert len(np.unique(durations.sum(-1))) == 1
        return count
    except LaceFileError:
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < megabytes * 2**20


def with_checksums(fields, name, payloads):
    """A file whose checksums are right, so that the reader has to judge its content."""
    head = b"LACE\1\0" + struct.pack("<IHQIIIHBBH12sB", *fields, bytes(12), len(name)) + name
    blocks = (b"LBLK" + struct.pack("<III", n, len(p), zlib.crc32(p, n)) + p for n, p in enumerate(payloads))
    return head + struct.pack("<I", zlib.crc32(head)) + b"".join(blocks)


def good_payloads():
    return [block[12:] for block in file_of().split(b"LBLK")[1:]]


@st.composite
def mutated(draw, data):
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(st.binary(max_size=6)) + data[start + draw(st.integers(0, 6)) :]
    return data


@st.composite
def claims(draw):
    fields = list(GOOD_FIELDS)
    for index in draw(st.sets(st.integers(0, len(fields) - 1), max_size=4)):
        powers = st.integers(0, FIELD_BITS[index] - 1).map(lambda exponent: 2**exponent)
        fields[index] = draw(st.integers(0, 2 ** FIELD_BITS[index] - 1) | powers)
    return fields


def test_the_fuzzers_start_from_a_valid_file():
    assert read_within(with_checksums(GOOD_FIELDS, b"", good_payloads())) == 2


@given(st.binary(max_size=200) | st.binary(max_size=200).map(b"LACE\1\0".__add__))
def test_random_bytes(data):
    assert read_within(data) is None


@given(mutated(file_of()), st.integers(0, 1))
def test_a_changed_file_is_refused(data, start):
    count = read_within(data, start)
    assert start or (count == 2) == (data == file_of())


@given(claims(), st.binary(max_size=8), st.tuples(*map(mutated, good_payloads())), st.integers(0, 1))
@example([768_000, 64, 2**48, 768_000, 1, 2**24, 4, 255, 1, 2**15], b"", [b"\0\x80" * 256], 0)
@example([1000, 1, 2**48, 768_000, 1, 2, 1, 1, 0, 1], b"", [b"\1\0\0"], 1)
def test_any_claims_under_right_checksums(fields, name, payloads, start):
    assert read_within(with_checksums(fields, name, payloads), start) in (None, 0, 1, 2)


def test_the_block_that_unpacks_to_the_most_stays_under_the_cap():
    """One layer with a segment per frame pads all the others to its length."""
    header = replace(HEADER, num_samples=320 * 2**15, codebook_size=2, max_duration=128)
    header = replace(header, num_quantizers=256, block_frames=2**15)
    durations = np.zeros((1, 256, 2**15), np.int64)
    durations[0, 0], durations[0, 1:, :256] = 1, 128
    data = pack_header(header) + pack_block(Block(0 * durations, durations), 0, header)
    assert len(data) < 100_000
    assert read_within(data, megabytes=256) == 1
    with pytest.raises(ValueError, match="at most 8,388,608"):
        replace(header, channels=2)
