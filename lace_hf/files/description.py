"""What a .lace file holds, without a model."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from ..byte_io import PathOrFile, open_input
from ..format.bits import GAIN_BITS, token_bytes
from ..format.contents import NO_CODE
from ..format.reader import LaceReader


def describe_file(source: PathOrFile) -> dict[str, Any]:
    """Check a whole .lace file, as a path or a binary file object, and return its header and tags with these figures.

    `bitrate` is as `LaceCodecModel.bitrate` counts it and `file_bitrate` counts every byte, both over all channels.
    `segment_rate` is the effective frame rate: segments per second, as a mean over the layers of the coded streams.
    `streams` is the mean number of streams that were coded. A voice that is panned in stereo needs one.
    """
    with open_input(source) as stream:
        reader = LaceReader(stream, stream.label)
        header, lengths, coded_frames, segments, timed, stored = reader.header, [], 0, 0, 0, 0
        for block in reader.blocks():
            lengths.append(block.stop - block.start)
            coded_frames += int((block.codes[:, 0] != NO_CODE).sum())
            coded = block.ends[block.codes[:, 0, 0] != NO_CODE]
            stored += token_bytes(coded, header.codebook_size, header.max_duration, header.layerwise)
            stored += 0 if block.gains is None else GAIN_BITS // 8 * int(np.count_nonzero(np.diff(block.gains)))
            counts = block.ends.sum(-1)
            segments += int(counts.sum())
            # As in `count_bits`, a layer at the full rate needs no durations, and shared ones count once.
            timed += int(np.where(counts < lengths[-1], counts, 0)[:, : None if header.layerwise else 1].sum())
        size = stream.size()
    assert reader.trailer is not None, "a file without one is damaged"
    seconds = reader.trailer.num_samples / header.sampling_rate
    bits = segments * math.log2(header.codebook_size) + timed * math.log2(header.max_duration)
    if "bandwidth" in reader.trailer.settings:
        bits = 8 * stored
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
        "segment_rate": segments * header.frame_rate / (header.num_quantizers * coded_frames),
        "streams": coded_frames / sum(lengths),
    }
