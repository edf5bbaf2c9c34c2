"""Any bytes give valid blocks or one `LaceFileError`, in little memory and time.

`python -m tests.format.test_fuzz MINUTES` goes on with new seeds for that long, under caps on memory and on each
file's time.
"""

import io
import itertools
import random
import resource
import signal
import sys
import time
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from lace_hf.files.timeline import Request, Timeline
from lace_hf.format import payloads
from lace_hf.format.bits import number
from lace_hf.format.contents import NO_CODE, Block, LaceFileError, Trailer
from lace_hf.format.reader import LaceReader
from lace_hf.format.records import LEADS, record
from tests.helpers.version1_files import FIELDS, PAYLOADS, version1_file
from tests.helpers.version2_files import BLOCKS, HEADER, TAGS, TRAILER, file_of

RECORDS = [
    (ord("H"), payloads.pack_header(HEADER)),
    (ord("T"), payloads.pack_tags(TAGS)),
    *((ord("B"), payloads.pack_block(block, HEADER)) for block in BLOCKS),
    (ord("E"), payloads.pack_trailer(TRAILER)),
]


def mutated(data, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        edge = number(max(2 ** rng.randrange(56) + rng.randint(-1, 1), 0))
        new = rng.choice([rng.randbytes(1), rng.randbytes(rng.randrange(7)), edge, data[rng.randint(0, len(data)) :]])
        data = data[:start] + new + data[start + rng.choice([0, 1, 1, len(new), rng.randrange(9)]) :]
    return data


def fuzzed(seed):
    """A damaged file, or one whose checksums are right, so that the reader has to judge what it claims."""
    rng = random.Random(seed)
    if seed % 8 == 0:
        return mutated(rng.choice([file_of(), version1_file(), LEADS[0]]), rng)
    if seed % 8 == 1:
        sizes = [32, 16, 64, 32, 32, 32, 16, 8, 8, 16]
        fields = [2 ** rng.randrange(n) if rng.random() < 0.15 else good for good, n in zip(FIELDS, sizes, strict=True)]
        return version1_file(fields, [mutated(each, rng) if rng.random() < 0.3 else each for each in PAYLOADS])
    records = [(kind, mutated(payload, rng) if rng.random() < 0.25 else payload) for kind, payload in RECORDS]
    if rng.random() < 0.2:
        records = rng.choices(records, k=8)
    return LEADS[0] + b"".join(
        record(rng.randrange(256) if rng.random() < 0.02 else kind, data) for kind, data in records
    )


def outcome(data):
    try:
        timeline, frame = Timeline(LaceReader(io.BytesIO(data)), Request(salvage=True)), 0
        header = timeline.header
        for block in timeline.blocks(0):
            assert (block.start, block.codes.shape[:2]) == (frame, (header.channels, header.num_quantizers))
            is_coded, frame = block.codes[:, 0, 0] != NO_CODE, block.stop
            assert ((block.codes[is_coded] >= 0) & (block.codes[is_coded] < header.codebook_size)).all()
            assert (block.codes[~is_coded] == NO_CODE).all()
        assert 0 < len(timeline.samples) <= header.samples_of(frame)
        return "salvaged" if timeline.gaps else "whole"
    except LaceFileError:
        return "refused"


def peak_megabytes(function, *arguments):
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_seeded_files():
    counts, peak = peak_megabytes(lambda: Counter(outcome(fuzzed(seed)) for seed in range(1000)))
    assert min(counts[name] for name in ("whole", "salvaged", "refused")) > 50
    assert peak < 8


def test_the_block_that_unpacks_to_the_most_stays_under_the_cap():
    header = replace(HEADER, channels=1, pairs=(), codebook_size=2, max_duration=128, num_quantizers=256)
    ends = np.broadcast_to(np.arange(2**15) % 128 == 127, (1, 256, 2**15))
    data = file_of(header, [Block(0, np.zeros(ends.shape, int), ends)], Trailer(320 * 2**15))
    assert len(data) < 20_000
    result, peak = peak_megabytes(outcome, data)
    assert (result, peak < 400) == ("whole", True)


@pytest.mark.parametrize("version", [1, 2])
def test_overlapping_false_starts_are_given_up_on(version):
    """Each would have a megabyte checked."""
    if version == 1:
        start = version1_file([24_000, 1, 2**40, 24_000, 320, 1024, 256, 4, 1, 2**15], [])
        false_start = b"LBLK" + bytes(4) + (2**20).to_bytes(4, "little") + bytes(4)
    else:
        start, false_start = file_of()[:-9], b"\xac\xe2B" + number(2**20)
    with pytest.raises(LaceFileError, match="too many false starts"):
        list(LaceReader(io.BytesIO(start + false_start * 400_000)))


if __name__ == "__main__":
    outcome(file_of())
    in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()  # noqa: PTH123, SIM115
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29,) * 2)
    deadline, counts = time.process_time() + 60 * float(sys.argv[1]), Counter()
    for seed in itertools.takewhile(lambda _: time.process_time() < deadline, itertools.count(1000)):
        signal.setitimer(signal.ITIMER_PROF, 2)
        try:
            counts[outcome(fuzzed(seed))] += 1
        except BaseException as error:
            error.add_note(f"The seed was {seed}.")
            raise
    print(f"{counts.total():,} files: {dict(counts)}")
