"""Audio to a .lace file."""

import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from ..atomic import open_output
from ..audio.listing import AUDIO_SUFFIXES
from ..audio.reader import AudioReader, open_audio
from ..audio.samples import AudioProperties, Resampler, Samples, check_peak
from ..audio.tags import without_location
from ..byte_io import PathOrFile, is_path, open_input
from ..codec.defaults import chunk_frames, file_options
from ..codec.fingerprint import VBR_VERSION
from ..codec.gain import to_gains
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.stream_encoder import Encoded, StreamEncoder
from ..codec.windows import Chunker
from ..format.contents import NO_CODE, Block, Header, StereoParameters, Trailer
from ..format.records import LaceWriter
from ..interrupts import held_interrupt, interrupts_held
from ..quantization.budget import span_frames
from ..quantization.options import BITRATE_NAMES, CONTROL_NAMES, Options, Overrides
from ..quantization.quantizer import split_items
from ..quantization.resolution import merge
from ..quantization.segments import expand
from .progress import note_kept, with_progress
from .stereo import Downmixer, Streams, stereo_pairs

# Lossy formats overshoot full scale a little. A file far above it would come back clipped, not at its level.
_LOUDEST = 2.0
_IN_HEADER = ("num_quantizers", "normalize", "max_duration", "layerwise")


def encode_file(
    source: PathOrFile,
    target: PathOrFile,
    codec: LaceCodecModel,
    overwrite: bool = False,
    *,
    chunk_seconds: float | None = None,
    track: int | None = None,
    keep_location: bool = False,
    **options: Any,
) -> None:
    """Compress a recording of any sampling rate and channels into a .lace file.

    What comes from a pipe cannot be read again. So Ctrl-C ends it there, and is raised once the file is whole.

    Args:
        source: A path or a binary file object, with audio or video that FFmpeg decodes.
        target: A path, where the file appears only when it is whole, or a binary file object. Neither need seek.
            A recording from a pipe is there from its first block on, so that a crash or a full disk does not lose it.
        codec: The model.
        overwrite: Whether an existing `target` may be replaced.
        chunk_seconds: Stream: write each chunk of this length as soon as its audio has come.
        track: Which audio track to read, counted from 1. A source that has several needs it.
        keep_location: Whether to copy the tags that say where it was recorded, which phones add unasked.
        options: As for `LaceCodecModel.encode`, but with no rate, threshold or depth, `vbr` is on.
    """
    encode(source, target, Encoding.resolve(codec, options, chunk_seconds, track, keep_location), overwrite)


@dataclass(frozen=True)
class Encoding:
    """All that decides a .lace file, apart from its source. `chunk_frames` is 0 unless it is streamed."""

    codec: LaceCodecModel
    options: Options
    chunk_frames: int
    track: int | None
    keep_location: bool

    @classmethod
    def resolve(
        cls,
        codec: LaceCodecModel,
        overrides: Overrides,
        chunk_seconds: float | None,
        track: int | None,
        keep_location: bool,
    ) -> "Encoding":
        """From the arguments of `encode_file`."""
        frames = chunk_frames(chunk_seconds, codec.config)
        return cls(codec, file_options(codec.config, overrides, frames), frames, track, keep_location)

    def header(self, source: AudioProperties) -> Header:
        """That of the file for such a recording."""
        config = self.codec.config
        return Header(
            sampling_rate=source.sampling_rate,
            channels=source.channels,
            model_sampling_rate=config.sampling_rate,
            hop_length=config.hop_length,
            codebook_size=config.codebook_size,
            num_quantizers=int(self.options.num_quantizers),
            max_duration=int(self.options.max_duration),
            layerwise=self.options.layerwise,
            fingerprint=self.codec.fingerprint(),
            model=self.codec.origin,
            layout=source.layout,
            depth=source.depth,
            pairs=stereo_pairs(source.channels, source.layout),
            chunk_frames=self.chunk_frames,
            has_gains=self.options.normalize,
        )

    def settings(self) -> dict[str, Any]:
        """What the header leaves out, as JSON gives it back. By this, a folder knows that a file is up to date."""
        settings = _option_settings(self.options, self.codec)
        if self.options.vbr:
            settings["vbr_version"] = VBR_VERSION
        if self.track:
            settings["track"] = self.track
        if self.keep_location:
            settings["keep_location"] = True
        settings["weights"] = self.codec.encoding_digest()
        return settings


def encode(source: PathOrFile, target: PathOrFile, encoding: Encoding, overwrite: bool) -> None:
    """`encode_file`, once its options are resolved."""
    if is_path(target) and Path(str(target)).suffix.lower() in AUDIO_SUFFIXES:
        raise ValueError(f"{target} is the name of an audio file. End the output in .lace.")
    is_streaming = encoding.chunk_frames > 0
    with open_input(source) as data, nullcontext() if data.seekable() else interrupts_held(), ExitStack() as output:
        stream = output.enter_context(open_output(target, overwrite, [source]))
        with open_audio(data, is_streaming, encoding.track) as audio:
            header = encoding.header(audio.properties)
            tags = audio.properties.tags
            writer = LaceWriter(stream, header, tags if encoding.keep_location else without_location(tags))
            encoder = FileEncoder(header, encoding.codec, encoding.options)

            def write(blocks: list[Block]) -> None:
                for block in blocks:
                    writer.write(block)
                    if block.start == 0 and is_path(target) and not data.seekable():
                        output.close()  # This moves the recording to its place, where it then grows.
                        writer.stream = output.enter_context(_appending(Path(str(target))))

            for chunk in with_progress(_chunks(audio, is_streaming), "Encoding", header.sampling_rate, audio.seconds):
                write(encoder.push(chunk))
            write(encoder.flush())
        writer.finish(Trailer(encoder.num_samples, data.content_hash(), encoding.settings()))
        output.close()
        note_kept(target, encoder.num_samples / header.sampling_rate)


class FileEncoder:
    """Turns a recording into the blocks of its file.

    The audio is resampled to the model's rate, and its channels are mixed into streams a block at a time. The model
    codes each stream in windows, which are longer than blocks so that segments go where a whole window needs them.
    Their tokens are then cut into blocks again.

    Attributes:
        num_samples: Those that were pushed, per channel.
    """

    def __init__(self, header: Header, codec: LaceCodecModel, options: Options) -> None:
        self.header = header
        self.num_samples = 0
        block_frames = min(header.chunk_frames or span_frames(options, codec.config.sizes), header.max_block_frames)
        self._resampler = Resampler(header.sampling_rate, header.model_sampling_rate, header.channels)
        self._downmixer = Downmixer(header, block_frames)
        self._encoder = StreamEncoder(codec.windowing(header.chunk_frames), options, stores_chunks=True)
        self._tokens = Chunker(block_frames, 0, 0)
        # The first frame and the stereo parameters of each block that still waits for its tokens.
        self._waiting = deque[tuple[int, tuple[tuple[StereoParameters, ...], ...]]]()

    def push(self, samples: Samples) -> list[Block]:
        """Take `(samples, channels)` at the source's rate, and return the blocks that they complete."""
        self.num_samples += len(samples)
        return self._feed(self._resampler.push(samples), is_last=False)

    def flush(self) -> list[Block]:
        """End the recording, and return the blocks that are left."""
        return self._feed(self._resampler.flush(), is_last=True)

    def _feed(self, resampled: Samples, is_last: bool) -> list[Block]:
        for streams in self._downmixer.feed(torch.from_numpy(resampled.T).contiguous(), is_last):
            self._waiting.append((streams.frames.start, streams.stereo))
            self._encode(streams)
        if is_last:
            self._encode(None)
        return [self._block(window.values[..., : window.stop]) for window in self._tokens.feed(None, is_last)]

    def _encode(self, streams: Streams | None) -> None:
        """Give the model a block of each stream, or with None their end. Keep the tokens of any windows it codes."""
        rows = []
        # One stream at a time: a batch may round otherwise, and a channel must get the tokens of a mono file.
        for key in range(self.header.channels):
            if streams is not None and not streams.is_coded[key]:
                self._encoder.skip(key, streams.frames)
            audio = None if streams is None else streams.audio[key]
            windows = self._encoder.feed({key: audio}, is_last=streams is None)
            rows.append([_as_frames(window, self.header) for _, window in windows])
        if rows[0]:  # All streams complete the same frames.
            self._tokens.add(torch.stack([torch.cat(row, -1) for row in rows], 1))

    def _block(self, tokens: torch.Tensor) -> Block:
        """The next block, from its `(3, streams, layers, frames)` tokens."""
        start, stereo = self._waiting.popleft()
        codes, ends, gains = tokens.numpy()
        return Block(start, codes, ends.astype(bool), stereo, gains[:, 0] if self.header.has_gains else None)


def _as_frames(encoded: Encoded, header: Header) -> torch.Tensor:
    """`(3, layers, frames)`: the codes, the ends and the gains of a `Block`. All layers have the same gains."""
    frames = torch.zeros(3, header.num_quantizers, math.ceil(encoded.num_samples / header.hop_length), dtype=torch.long)
    frames[0] = NO_CODE
    if encoded.layers:
        frames[0] = expand(*split_items(encoded.layers)[0])
        frames[1] = torch.from_numpy(np.stack([layer.ends for layer in encoded.layers]))
    if encoded.scales is not None:
        frames[2] = to_gains(encoded.scales)
    return frames


def _chunks(audio: AudioReader, is_streaming: bool) -> Iterator[Samples]:
    """The audio, if the model can take it. From a pipe or for streaming, each piece comes as soon as it is there."""
    name = audio.input.label
    try:
        for chunk in audio.chunks() if audio.input.seekable() and not is_streaming else audio.chunks(0):
            peak = np.abs(chunk).max()
            if not np.isfinite(peak):
                raise ValueError(f"{name} holds NaN or infinite samples.")
            check_peak(peak, name, _LOUDEST)
            yield chunk
    except ValueError:
        # An interrupt ends a pipe anywhere, such as in the middle of a frame.
        if not held_interrupt():
            raise


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    """Add to a recording that is in its place already."""
    try:
        with path.open("ab") as stream:
            yield stream
            os.fsync(stream.fileno())  # Some file systems report a full disk only now.
    except (ValueError, OSError) as error:
        error.add_note(f"What came before is in {path}, which `lace decode --salvage` reads.")
        raise


def _option_settings(options: Options, codec: LaceCodecModel) -> dict[str, Any]:
    """The rate, threshold or bandwidth, and any other option that differs from what the model would take with it."""
    if options.rate_control == "fixed" and not options.vbr:  # The bandwidth stands for the rate that it chose.
        options = options.with_control(compression_rate=options.nominal_rate)
    values = {name: np.asarray(value).tolist() for name, value in vars(options).items() if value is not None}
    control = {name: values[name] for name in CONTROL_NAMES if name in values}

    segments = {"max_duration": values["max_duration"], "layerwise": values["layerwise"]}
    implied = merge(asdict(codec.config.options(vbr=False)), control | segments)
    implied["vbr"] = False
    if options.vbr:
        implied["full_rate_layers"] = 0
    if options.rate_control == "fixed":
        implied |= {name: values.get(name) for name in BITRATE_NAMES}
    changed = {name: value for name, value in values.items() if name not in _IN_HEADER and value != implied[name]}
    return control | changed
