"""A .lace file to audio."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..atomic import open_output, open_recording
from ..audio.samples import AudioProperties, Resampler, Samples
from ..audio.tags import without_location
from ..audio.writer import AudioWriter
from ..byte_io import PathOrFile, is_path, name_of, open_input
from ..codec.gain import to_scales
from ..codec.loading import load_named_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.stream_decoder import Piece, StreamDecoder
from ..codec.windows import Chunker
from ..format.contents import MAX_EXPANSION, NO_CODE, Block, Header
from ..interrupts import interrupts_held
from .progress import note_kept, with_progress
from .provenance import provenance_tags, write_checksum
from .stereo import Upmixer
from .timeline import Gap, Request, Timeline

# How far into a window the one before it reaches, through the fade, the stereo's glide and the resampler's filter.
_SEAM_SECONDS = 0.25
# Ctrl-C reaches the encoder at the other end of a pipe too, which then has a window, or a few chunks, left to code.
_PATIENCE_SECONDS = 30.0
_STREAMING_PATIENCE_SECONDS = 5.0

FindCodec = Callable[[Header, str], LaceCodecModel]
"""Gives the model for a file, from its header and its name."""


def decode_file(
    source: PathOrFile,
    target: PathOrFile,
    codec: LaceCodecModel | None = None,
    overwrite: bool = False,
    start: float = 0.0,
    end: float | None = None,
    *,
    format: str | None = None,
    salvage: bool = False,
    max_expansion: float = MAX_EXPANSION,
    keep_location: bool = False,
) -> list[Gap]:
    """Decode a .lace file into audio with the sampling rate, channels, length, sample depth and tags of its source.

    Args:
        source: The .lace file, as a path or a binary file object.
        target: A path, where the audio appears only when it is whole, or a binary file object.
            If `source` is a pipe and the disk fills up, what was written is kept.
        codec: The model that made `source`. By default, the one that it names, if that is bundled or in the cache.
        overwrite: Whether an existing `target` may be replaced.
        start, end: The stretch to decode, in seconds. Damage outside it does not matter.
        format: Such as `"flac"`. By default a path's suffix chooses, and a file object gets WAV.
        salvage: Put silence in place of what is damaged, where that would otherwise be an error.
        max_expansion: A file is refused if it asks for more samples than this for each of its bytes.
        keep_location: Whether to copy any tags that say where it was recorded.

    Returns:
        With `salvage`, the gaps.
    """
    request = Request(start, end, salvage, max_expansion, keep_location)
    return decode(source, target, codec_finder(codec), request, overwrite, format)


def decode(
    source: PathOrFile,
    target: PathOrFile,
    find: FindCodec,
    request: Request,
    overwrite: bool = False,
    kind: str | None = None,
    provenance: str | None = None,
) -> list[Gap]:
    """`decode_file`, for a caller that finds models in its own way. A `provenance` id needs a path as the target."""
    kind = _output_format(target, kind)
    with open_input(source) as data, nullcontext() if data.seekable() else interrupts_held(), ExitStack() as opened:
        data.patience = _PATIENCE_SECONDS
        opening = open_output(target, overwrite, [source]) if data.seekable() else open_recording(target, overwrite)
        output = opened.enter_context(opening)

        # What can be refused is refused before a model loads or a sample is written.
        num_samples = Timeline.of(data, request).survey() if data.seekable() else 0
        timeline = Timeline.of(data, request)
        header = timeline.header
        rate = header.sampling_rate
        tags = timeline.reader.tags if request.keep_location else without_location(timeline.reader.tags)
        if provenance:
            tags = tags | provenance_tags(provenance)
        properties = AudioProperties(rate, header.channels, header.layout, header.depth, tags)
        writer = AudioWriter(output, name_of(target), kind, properties, num_samples)
        codec = find(header, data.label)
        _check_codec(codec, header, data.label)

        if header.chunk_frames:
            data.patience = _STREAMING_PATIENCE_SECONDS
        writer.write(with_progress(_requested_samples(timeline, codec), "Decoding", rate, num_samples / rate or None))
        if provenance:
            write_checksum(output)
        opened.close()
        note_kept(target, len(timeline.samples) / rate)
    return timeline.gaps


class FileDecoder:
    """Turns the blocks of a file into its recording, from at most `start_frame` on. It undoes `FileEncoder`.

    The model decodes each stream in windows. The streams are mixed into channels, and resampled to the source's rate.

    Attributes:
        first_frame: The first that it needs. The blocks that are pushed must start with the one that holds it.
        first_sample: The place in the recording at which its output starts.
    """

    def __init__(self, header: Header, codec: LaceCodecModel, start_frame: int) -> None:
        self.header = header
        windowing = codec.windowing(header.chunk_frames)
        # The windows must lie where they do when the whole file is decoded.
        earliest = max(start_frame - math.ceil(_SEAM_SECONDS * header.frame_rate), 0)
        origin = earliest - earliest % windowing.size if windowing.size else 0
        self.first_frame = max(origin - windowing.lead, 0)
        self._decoder = StreamDecoder(windowing, self.first_frame, origin - self.first_frame)
        self._upmixer = Upmixer(header, origin) if header.pairs else None

        rate = header.sampling_rate
        model_rate = header.model_sampling_rate
        self._resampler = Resampler(model_rate, rate, header.channels)
        # The resampler has to start on an instant that both rates have a sample at, so silence goes first.
        silence = origin * header.hop_length % (model_rate // math.gcd(model_rate, rate))
        self.first_sample = (origin * header.hop_length - silence) * rate // model_rate
        # The length comes last in a file, so what may be the padding of its last frame has to wait for it.
        self._output = Chunker(size=2 * rate, before=0, after=header.samples_of(1) + 2, is_eager=True)
        self._output.add(torch.from_numpy(self._resampler.push(np.zeros((silence, header.channels), np.float32)).T))

    def push(self, block: Block) -> Iterator[Samples]:
        """Take the next block, and yield the `(samples, channels)` chunks that it completes."""
        if self._upmixer:
            self._upmixer.expect(block)
        for streams in self._decode(_pieces(block, self.first_frame), is_last=False):
            yield from self._to_samples(streams)

    def flush(self) -> Iterator[Samples]:
        """End the file, and yield the chunks that are left."""
        for streams in self._decode([(None, None)] * self.header.channels, is_last=True):
            yield from self._to_samples(streams)
        if self._upmixer:
            for channels in self._upmixer.feed(None, is_last=True):
                yield from self._resample(channels)
        yield from self._release(self._resampler.flush(), is_last=True)

    @torch.no_grad()
    def _decode(self, pieces: list[Piece], is_last: bool) -> Iterator[torch.Tensor]:
        """Yield `(streams, samples)` for each window that these frames complete."""
        # One stream at a time: a batch may round otherwise, and a channel must get the samples of a mono file.
        streams = [self._decoder.feed({key: piece}, is_last) for key, piece in enumerate(pieces)]
        for windows in zip(*streams, strict=True):
            yield torch.cat([audio for _, audio in windows]).cpu()

    def _to_samples(self, streams: torch.Tensor) -> Iterator[Samples]:
        for channels in self._upmixer.feed(streams, is_last=False) if self._upmixer else [streams]:
            yield from self._resample(channels)

    def _resample(self, channels: torch.Tensor) -> Iterator[Samples]:
        # A second at a time, as a whole window could be large at the source's rate.
        for second in channels.split(self.header.model_sampling_rate, 1):
            yield from self._release(self._resampler.push(second.T.numpy()), is_last=False)

    def _release(self, samples: Samples, is_last: bool) -> Iterator[Samples]:
        for window in self._output.feed(torch.from_numpy(samples.T), is_last):
            yield window.values[:, : window.stop].T.numpy()


def _pieces(block: Block, first_frame: int) -> list[Piece]:
    """Each stream's `(1, layers, frames)` codes and `(frames,)` scales, without any frames before this one."""
    first = max(first_frame - block.start, 0)
    codes = torch.tensor(block.codes[:, None, :, first:])
    scales = torch.ones(1) if block.gains is None else to_scales(torch.from_numpy(block.gains[:, first:]))
    is_coded = codes[:, 0, 0] != NO_CODE
    return list(zip(codes, torch.where(is_coded, scales, 0), strict=True))


def _requested_samples(timeline: Timeline, codec: LaceCodecModel) -> Iterator[Samples]:
    """Yield `(samples, channels)` chunks: the timeline's part of what the whole file decodes to."""
    decoder = FileDecoder(timeline.header, codec, timeline.frames.start)

    def chunks() -> Iterator[Samples]:
        for block in timeline.blocks(decoder.first_frame):
            yield from decoder.push(block)
        yield from decoder.flush()

    position = decoder.first_sample
    for chunk in chunks():
        wanted = timeline.samples
        yield chunk[max(wanted.start - position, 0) : max(wanted.stop - position, 0)]
        position += len(chunk)
        if wanted and position >= wanted.stop and timeline.request.end is not None:
            return


def codec_finder(codec: LaceCodecModel | None, device: Any = "cpu") -> FindCodec:
    """Gives this model for every file, or with None the one that a file names, if this machine has it."""
    latest: dict[str, LaceCodecModel] = {}

    def find(header: Header, name: str) -> LaceCodecModel:
        if codec is not None:
            return codec
        if header.model not in latest:
            latest.clear()
            latest[header.model] = load_named_codec(header.model, name).to(device)
        return latest[header.model]

    return find


def _output_format(target: PathOrFile, kind: str | None) -> str:
    if not is_path(target):
        return kind or "wav"
    suffix = Path(str(target)).suffix[1:].lower()
    if kind and suffix and kind.lower() != suffix:
        raise ValueError(f"The format {kind} contradicts the suffix of {target}.")
    return kind or suffix


def _check_codec(codec: LaceCodecModel, header: Header, name: str) -> None:
    """Raise unless the file's tokens are this model's."""
    if header.fingerprint not in codec.fingerprints():
        raise ValueError(
            f"{name} was made with another model: {header.model or 'a local one'}, fingerprint {header.fingerprint}. "
            f"This model's fingerprint is {codec.fingerprint()}."
        )
    if (header.model_sampling_rate, header.hop_length) != (codec.config.sampling_rate, codec.config.hop_length):
        raise ValueError(f"{name} was made with another model: its sampling rate or hop length differs.")
