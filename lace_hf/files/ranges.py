"""Decoding a stretch of a .lace file from the blocks around it."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from ..audio import Samples, resample_stream
from ..codec.modeling_lace_codec import LaceCodecModel
from ..format.container import Block, Header, LaceFileError, LaceReader
from ..segmentation.durations import expand

# How far into a window the one before it reaches, through the fade and the resampler's filter.
_SEAM_SECONDS = 0.25


def sample_range(header: Header, start: float, end: float | None) -> range:
    """The samples from `start` to `end` seconds. An `end` that is None or past the audio's is the audio's."""
    if not 0 <= start < header.seconds:
        raise ValueError(f"start must be from 0 to under the audio's {header.seconds:.2f} s, not {start:g}.")
    end = header.seconds if end is None else min(end, header.seconds)
    if end > start and (samples := range(round(start * header.sampling_rate), round(end * header.sampling_rate))):
        return samples
    raise ValueError(f"There is no sample between start {start:g} s and end {end:g} s.")


def decode_range(reader: LaceReader, codec: LaceCodecModel, samples: range) -> Iterator[Samples]:
    """Yield `(samples, channels)` chunks: that part of what the whole file decodes to.

    The blocks next to the range serve as context. If they are damaged, it is decoded without them.
    """
    header, config = reader.header, codec.config
    rates = model_rate, rate = header.model_sampling_rate, header.sampling_rate
    first, last = (sample * model_rate // rate // header.hop_length for sample in (samples[0], samples[-1]))
    # The windows must lie where they do when the whole file is decoded.
    window = config.window_frames or header.num_frames
    origin = max(first - math.ceil(_SEAM_SECONDS * header.frame_rate), 0) // window * window
    needed = range(first // header.block_frames, last // header.block_frames + 1)
    first_block = _first_intact(reader, needed.start, max(origin - config.context_frames, 0) // header.block_frames)
    available = first_block * header.block_frames
    origin = max(origin, available)
    lead = min(origin - available, config.context_frames)

    is_whole = len(samples) == header.num_samples
    blocks = reader.blocks() if is_whole else _while_intact(reader, first_block, needed.stop)
    codes = _drop((expand(*map(torch.from_numpy, block)) for block in blocks), origin - lead - available)
    # The resampler has to start on an instant that both rates have a sample at.
    silence = origin * header.hop_length % (model_rate // math.gcd(*rates))
    position = (origin * header.hop_length - silence) * rate // model_rate
    windows = codec.decode_windows(codes, lead, origin - lead)
    seconds = (part.T.cpu().numpy() for audio in windows for part in audio.split(model_rate, 1))
    chunks = itertools.chain([np.zeros((silence, header.channels), np.float32)], seconds)
    for chunk in resample_stream(chunks, *rates, header.channels):
        yield chunk[max(samples.start - position, 0) : max(samples.stop - position, 0)]
        position += len(chunk)
        if position >= samples.stop and not is_whole:
            return


def _first_intact(reader: LaceReader, start: int, earliest: int) -> int:
    """The first of the intact blocks that lead up to number `start`, going back no further than `earliest`."""
    for index in reversed(range(earliest, start)):
        try:
            next(reader.blocks(index))
        except LaceFileError:
            return index + 1
    return earliest


def _while_intact(reader: LaceReader, start: int, needed_stop: int) -> Iterator[Block]:
    """The blocks from `start` on. From `needed_stop` on, damage ends them and is no error."""
    blocks = reader.blocks(start)
    yield from itertools.islice(blocks, needed_stop - start)
    try:
        yield from blocks
    except LaceFileError:
        return


def _drop(chunks: Iterator[torch.Tensor], count: int) -> Iterator[torch.Tensor]:
    """`chunks` without their first `count` frames."""
    for chunk in chunks:
        yield chunk[..., count:]
        count = max(count - chunk.shape[-1], 0)
