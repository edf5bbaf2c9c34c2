"""What a .lace file holds, without a model."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from ..byte_io import PathOrFile, open_input
from ..format.bits import GAIN_BITS, token_bytes
from ..format.contents import NO_CODE, Block, Header
from ..format.reader import LaceReader


def describe_file(source: PathOrFile) -> dict[str, Any]:
    """Check a whole .lace file, as a path or a binary file object, and return its header and tags with these figures.

    `bitrate` is as `LaceCodecModel.bitrate` counts it and `file_bitrate` counts every byte, both over all channels.
    `segment_rate` is the effective frame rate: segments per second, as a mean over the layers of the coded streams.
    `streams` is the mean number of streams that were coded. A voice that is panned in stereo needs one.
    """
    with open_input(source) as stream:
        reader = LaceReader(stream, stream.label)
        header = reader.header
        lengths = []
        totals = Counter[str]()
        for block in reader.blocks():
            lengths.append(block.stop - block.start)
            totals.update(_count(block, header))
        size = stream.size()
    assert reader.trailer is not None, "a file without one is damaged"
    seconds = reader.trailer.num_samples / header.sampling_rate
    if "bandwidth" in reader.trailer.settings:
        bits: float = totals["stored_bits"]
    else:
        bits = totals["codes"] * math.log2(header.codebook_size) + totals["durations"] * math.log2(header.max_duration)
    return {
        "version": reader.version,
        **asdict(header),
        **asdict(reader.trailer),
        "tags": reader.tags,
        "layerwise": bool(header.layerwise),
        "seconds": seconds,
        "blocks": len(lengths),
        "block_frames": max(lengths),
        "bytes": size,
        "bitrate": bits * header.frame_rate / sum(lengths),
        "file_bitrate": 8 * size / seconds,
        "frame_rate": header.frame_rate,
        "segment_rate": totals["codes"] * header.frame_rate / (header.num_quantizers * totals["coded_frames"]),
        "streams": totals["coded_frames"] / sum(lengths),
    }


def _count(block: Block, header: Header) -> dict[str, int]:
    """What a block holds, over all its streams."""
    num_frames = block.stop - block.start
    is_coded = block.codes[:, 0, 0] != NO_CODE
    stored_bits = 8 * token_bytes(block.ends[is_coded], header.codebook_size, header.max_duration, header.layerwise)
    if block.gains is not None:
        stored_bits += GAIN_BITS * int(np.count_nonzero(np.diff(block.gains)))
    segments = block.ends.sum(-1)
    # As in `count_bits`, a layer at the full rate needs no durations, and shared ones count once.
    timed = segments if header.layerwise else segments[:, :1]
    return {
        "coded_frames": num_frames * int(is_coded.sum()),
        "codes": int(segments.sum()),
        "durations": int(timed[timed < num_frames].sum()),
        "stored_bits": stored_bits,
    }
