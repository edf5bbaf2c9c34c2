"""A .lace file to audio."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..atomic import open_output, open_recording
from ..audio.samples import AudioProperties, Samples, resample_stream
from ..audio.tags import without_location
from ..audio.writer import AudioWriter
from ..byte_io import Input, PathOrFile, is_path, name_of, open_input
from ..codec.gain import to_scales
from ..codec.loading import load_named_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.stream_decoder import StreamDecoder
from ..format.contents import MAX_EXPANSION, NO_CODE, Block, Damage, Header, LaceFileError, most_samples
from ..format.reader import LaceReader
from ..interrupts import held_interrupt, interrupts_held
from .marks import mark_tags, seal
from .progress import note_kept, with_progress
from .stereo import to_channels

_SILENCE_FRAMES = 512


class Gap(NamedTuple):
    """Damage from `start` to `end` seconds of the whole recording. With no `end`, all after `start` is lost."""

    start: float
    end: float | None
    description: str


@dataclass(frozen=True)
class Request:
    """What to decode: the arguments of `decode_file` that have these names."""

    start: float = 0.0
    end: float | None = None
    salvage: bool = False
    max_expansion: float = MAX_EXPANSION
    keep_location: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.start < 2**40:
            raise ValueError(f"start must be a time from 0 s on, not {self.start:g}.")
        if self.end is not None and not self.end > self.start:
            raise ValueError(f"There is no sample between start {self.start:g} s and end {self.end:g} s.")
        if not self.max_expansion > 0:
            raise ValueError(f"max_expansion must be above 0, not {self.max_expansion:g}.")


class Timeline:
    """Reads a file's blocks once, and deals with damage and size as the request says.

    Args:
        size: The file's bytes, if they are known in advance.

    Attributes:
        gaps: With `salvage`, the damage that has been met so far.
    """

    def __init__(self, reader: LaceReader, request: Request, size: int = 0) -> None:
        self.reader, self.header, self.request, self._size = reader, reader.header, request, size
        self.gaps: list[Gap] = []
        rate, self._samples_held = self.header.sampling_rate, 2**63 - 1
        self._asked = range(round(request.start * rate), round(min(request.end or math.inf, 2**41) * rate))
        if not self._asked:
            raise ValueError(f"There is no sample between start {request.start:g} s and end {request.end:g} s.")
        self.frames = range(self.header.frames_of(self._asked.start + 1) - 1, self.header.frames_of(self._asked.stop))

    @property
    def samples(self) -> range:
        """The samples that were asked for. They shrink to those that the file has, once its end has been read."""
        stated = self.reader.trailer.num_samples if self.reader.trailer else self._samples_held
        return range(self._asked.start, min(self._asked.stop, stated, self._samples_held))

    def blocks(self, first_frame: int) -> Iterator[Block]:
        """Yield the blocks from the one that holds `first_frame`. Silent ones stand in for those that are lost."""
        for item in self.reader:
            # An interrupt ends a live stream before its end has come.
            if isinstance(item, Damage) and not (item.stop is None and held_interrupt()):
                self._accept(item)
            if item.stop is None:
                self._samples_held = self.header.samples_of(item.start)
            elif item.stop > first_frame:
                self._check_size(item.stop)
                yield from [item] if isinstance(item, Block) else self._silence(max(item.start, first_frame), item.stop)
        if not self.samples:
            seconds = self.samples.stop / self.header.sampling_rate
            if not seconds:
                raise LaceFileError(f"{self.reader.name} has no whole block, so there is no audio to decode.")
            raise ValueError(f"start must be from 0 to under the audio's {seconds:.2f} s, not {self.request.start:g}.")

    def survey(self) -> int:
        """Raise whatever decoding would raise of the file, and return the number of samples."""
        for block in self.blocks(self.frames.start):
            if block.start >= self.frames.stop:
                break
        return len(self.samples)

    def _accept(self, damage: Damage) -> None:
        is_whole = self.request.start == 0 and self.request.end is None
        stop = math.inf if damage.stop is None else damage.stop
        if is_whole or max(damage.start, self.frames.start) < min(stop, self.frames.stop):
            if not self.request.salvage:
                raise self.reader.error(damage)
            self.gaps.append(Gap(*self.reader.seconds(damage), self.reader.describe(damage)))

    def _check_size(self, frames_so_far: int) -> None:
        header, size = self.header, max(self._size, self.reader.bytes_read)
        samples = header.samples_per_frame * (min(frames_so_far, self.frames.stop) - self.frames.start)
        if samples > most_samples(size, self.request.max_expansion):
            raise LaceFileError(
                f"{self.reader.name} asks for {samples:,.0f} samples from {size:,} bytes, which is more than "
                f"{self.request.max_expansion:,.0f} for each. If you trust it, raise --max-expansion."
            )

    def _silence(self, start: int, stop: int) -> Iterator[Block]:
        for first in range(start, stop, _SILENCE_FRAMES):
            shape = (self.header.channels, self.header.num_quantizers, min(_SILENCE_FRAMES, stop - first))
            yield Block(first, np.broadcast_to(np.int64(NO_CODE), shape), np.broadcast_to(np.False_, shape))


# How far into a window the one before it reaches, through the fade, the stereo's glide and the resampler's filter.
_SEAM_SECONDS = 0.25
# Ctrl-C reaches the encoder at the other end of a pipe too, which then has a window, or a few chunks, left to code.
_PATIENCE_SECONDS, _LIVE_PATIENCE_SECONDS = 30.0, 5.0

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
    return decode(source, target, find_codec if codec is None else lambda *_: codec, request, overwrite, format)


def decode(
    source: PathOrFile,
    target: PathOrFile,
    find: FindCodec,
    request: Request,
    overwrite: bool = False,
    kind: str | None = None,
    mark: str | None = None,
) -> list[Gap]:
    """`decode_file`, for a caller that finds models in its own way. A `mark` needs a path as the target."""
    suffix = Path(str(target)).suffix[1:].lower() if is_path(target) else ""
    if kind and suffix and kind.lower() != suffix:
        raise ValueError(f"The format {kind} contradicts the suffix of {target}.")
    with open_input(source) as stream, nullcontext() if stream.seekable() else interrupts_held(), ExitStack() as opened:
        stream.patience = _PATIENCE_SECONDS
        opening = open_output(target, overwrite, [source]) if stream.seekable() else open_recording(target, overwrite)
        output = opened.enter_context(opening)
        # What can be refused is refused before a model loads or a sample is written.
        num_samples = _timeline(stream, request).survey() if stream.seekable() else 0
        timeline = _timeline(stream, request)
        header = timeline.header
        tags = timeline.reader.tags if request.keep_location else without_location(timeline.reader.tags)
        if mark:
            tags = tags | mark_tags(mark)
        properties = AudioProperties(header.sampling_rate, header.channels, header.layout, header.depth, tags)
        writer = AudioWriter(
            output, name_of(target), kind or (suffix if is_path(target) else "wav"), properties, num_samples
        )
        check_codec(codec := find(header, stream.label), header, stream.label)
        stream.patience = _LIVE_PATIENCE_SECONDS if header.chunk_frames else _PATIENCE_SECONDS
        rate = header.sampling_rate
        writer.write(with_progress(_decode_samples(timeline, codec), "Decoding", rate, num_samples / rate or None))
        if mark:
            seal(output)
        opened.close()
        note_kept(target, len(timeline.samples) / rate)
    return timeline.gaps


def find_gaps(source: Path, request: Request) -> list[Gap]:
    """What decoding would raise of a file's damage, or with `salvage` return, without a model."""
    with open_input(source) as stream:
        (timeline := _timeline(stream, request)).survey()
        return timeline.gaps


def find_codec(header: Header, name: str) -> LaceCodecModel:
    """The model that a file names, if this machine has it."""
    return load_named_codec(header.model, name)


def check_codec(codec: LaceCodecModel, header: Header, name: str) -> None:
    """Raise unless the file's tokens are this model's."""
    if header.fingerprint not in codec.fingerprints():
        raise ValueError(
            f"{name} was made with another model: {header.model or 'a local one'}, fingerprint {header.fingerprint}. "
            f"This model's fingerprint is {codec.fingerprint()}."
        )
    if (header.model_sampling_rate, header.hop_length) != (codec.config.sampling_rate, codec.config.hop_length):
        raise ValueError(f"{name} was made with another model: its sampling rate or hop length differs.")


def _timeline(stream: Input, request: Request) -> Timeline:
    stream.seek(0)
    return Timeline(LaceReader(stream, stream.label), request, stream.bytes_known)


def _decode_samples(timeline: Timeline, codec: LaceCodecModel) -> Iterator[Samples]:
    """Yield `(samples, channels)` chunks: the timeline's part of what the whole file decodes to."""
    header = timeline.header
    rates = model_rate, rate = header.model_sampling_rate, header.sampling_rate
    # The windows must lie where they do when the whole file is decoded.
    window = codec.windowing(header.chunk_frames).size or timeline.frames.stop
    origin = max(timeline.frames.start - math.ceil(_SEAM_SECONDS * header.frame_rate), 0) // window * window
    # The resampler has to start on an instant that both rates have a sample at.
    silence = origin * header.hop_length % (model_rate // math.gcd(*rates))
    position = (origin * header.hop_length - silence) * rate // model_rate
    seconds = (part.T.numpy() for audio in _decode_from(origin, timeline, codec) for part in audio.split(model_rate, 1))
    chunks = itertools.chain([np.zeros((silence, header.channels), np.float32)], seconds)
    # The length comes last in a file, so what may be the padding of its last frame has to wait for it.
    for chunk in _lagging(resample_stream(chunks, *rates, header.channels), header.samples_of(1) + 2):
        wanted = timeline.samples
        yield chunk[max(wanted.start - position, 0) : max(wanted.stop - position, 0)]
        position += len(chunk)
        if wanted and position >= wanted.stop and timeline.request.end is not None:
            return


def _lagging(chunks: Iterator[Samples], lag: int) -> Iterator[Samples]:
    """The same audio, with its latest `lag` samples held back until more has come or it has ended."""
    held = next(chunks)
    for chunk in chunks:
        held = np.concatenate([held, chunk])
        yield held[:-lag]
        held = held[-lag:]
    yield held


def _decode_from(origin: int, timeline: Timeline, codec: LaceCodecModel) -> Iterator[torch.Tensor]:
    """Yield `(channels, samples)` at the model's rate, from frame `origin` on."""
    header, windowing = timeline.header, codec.windowing(timeline.header.chunk_frames)
    first = max(origin - windowing.lead, 0)
    blocks = timeline.blocks(first)
    if header.pairs:
        blocks, for_stereo = itertools.tee(blocks)
    codes = (_frames_from(max(first - block.start, 0), block) for block in blocks)
    audio = _decode_streams(codes, [StreamDecoder(windowing, first, origin - first) for _ in range(header.channels)])
    if not header.pairs:
        yield from audio
        return
    # Stereo is undone in whole blocks, so the first one gets silence up to the origin.
    for opening in itertools.islice(for_stereo, 1):
        early = (origin - opening.start) * header.hop_length
        padded = itertools.chain([torch.zeros(header.channels, early)], audio)
        for channels in to_channels(padded, header, itertools.chain([opening], for_stereo)):
            yield channels[:, early:]
            early = max(early - channels.shape[1], 0)


def _frames_from(first: int, block: Block) -> tuple[torch.Tensor, torch.Tensor]:
    """A block's `(streams, 1, layers, frames)` codes and `(streams, frames)` scales."""
    codes = torch.tensor(block.codes[:, None, :, first:])
    scales = 1.0 if block.gains is None else to_scales(torch.from_numpy(block.gains[:, first:]))
    return codes, scales * (codes[:, 0, 0] != NO_CODE)


@torch.no_grad()
def _decode_streams(
    chunks: Iterator[tuple[torch.Tensor, torch.Tensor]], decoders: list[StreamDecoder]
) -> Iterator[torch.Tensor]:
    """Yield `(streams, samples)` for each window of what `_frames_from` gives."""
    for chunk in itertools.chain(chunks, [None]):
        pieces = [(None, None)] * len(decoders) if chunk is None else zip(*chunk, strict=True)
        streams = [each.feed({None: own}, chunk is None) for each, own in zip(decoders, pieces, strict=True)]
        for windows in zip(*streams, strict=True):
            yield torch.cat([audio for _, audio in windows]).cpu()
