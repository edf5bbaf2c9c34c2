"""Audio to a .lace file."""

import itertools
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from ..atomic import open_output
from ..audio.listing import AUDIO_SUFFIXES
from ..audio.reader import AudioReader, open_audio
from ..audio.samples import AudioProperties, Samples, check_peak, resample_stream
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
from .stereo import stereo_pairs, to_streams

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
        chunk_seconds: Code live, and write each chunk of this length as soon as its audio has come.
        track: Which audio track to read, counted from 1. A source that has several needs it.
        keep_location: Whether to copy the tags that say where it was recorded, which phones add unasked.
        options: As for `LaceCodecModel.encode`, but with no rate, threshold or depth, `vbr` is on.
    """
    chosen, frames = plan_encoding(codec, chunk_seconds, options)
    if is_path(target) and Path(str(target)).suffix.lower() in AUDIO_SUFFIXES:
        raise ValueError(f"{target} is the name of an audio file. End the output in .lace.")
    with (
        open_input(source) as data,
        nullcontext() if data.seekable() else interrupts_held(),
        ExitStack() as output,
    ):
        stream = output.enter_context(open_output(target, overwrite, [source]))
        with open_audio(data, frames > 0, track) as audio:
            header, num_samples = header_for(audio.properties, codec, chosen, frames), 0

            def counted() -> Iterator[Samples]:
                nonlocal num_samples
                for chunk in with_progress(
                    _checked(audio, frames > 0), "Encoding", header.sampling_rate, audio.seconds
                ):
                    num_samples += len(chunk)
                    yield chunk

            tags = audio.properties.tags
            writer = LaceWriter(stream, header, tags if keep_location else without_location(tags))
            chunks = resample_stream(counted(), header.sampling_rate, header.model_sampling_rate, header.channels)
            for block in _encode_blocks((torch.from_numpy(chunk.T) for chunk in chunks), header, codec, chosen):
                writer.write(block)
                if block.start == 0 and is_path(target) and not data.seekable():
                    output.close()
                    writer.stream = output.enter_context(_going_on(Path(str(target))))
        writer.finish(Trailer(num_samples, data.content_hash(), settings_for(codec, chosen, track, keep_location)))
        output.close()
        note_kept(target, num_samples / header.sampling_rate)


def plan_encoding(codec: LaceCodecModel, chunk_seconds: float | None, overrides: Overrides) -> tuple[Options, int]:
    """The options of `encode_file`, and the frames in a live chunk or 0."""
    frames = 0 if chunk_seconds is None else chunk_frames(chunk_seconds, codec.config)
    return file_options(codec.config, overrides, frames), frames


def header_for(source: AudioProperties, codec: LaceCodecModel, options: Options, live_frames: int = 0) -> Header:
    """The header of the file that this model makes of such a recording."""
    return Header(
        sampling_rate=source.sampling_rate,
        channels=source.channels,
        model_sampling_rate=codec.config.sampling_rate,
        hop_length=codec.config.hop_length,
        codebook_size=codec.config.codebook_size,
        num_quantizers=int(options.num_quantizers),
        max_duration=int(options.max_duration),
        layerwise=options.layerwise,
        fingerprint=codec.fingerprint(),
        model=codec.origin,
        layout=source.layout,
        depth=source.depth,
        pairs=stereo_pairs(source.channels, source.layout),
        chunk_frames=live_frames,
        has_gains=options.normalize,
    )


def settings_for(codec: LaceCodecModel, options: Options, track: int | None, keep_location: bool) -> dict[str, Any]:
    """What decides a file and is not in its header, as JSON gives it back.

    That is the model, the control, any other option that differs from the model's, `vbr`'s version, and these keywords.
    """
    if options.rate_control == "fixed" and not options.vbr:  # The bandwidth stands for the rate that it chose.
        options = options.with_control(compression_rate=options.nominal_rate)
    values = {name: np.asarray(value).tolist() for name, value in vars(options).items() if value is not None}
    control = {name: values[name] for name in CONTROL_NAMES if name in values}
    own = merge(asdict(codec.config.options(vbr=False)), control | {name: values[name] for name in _IN_HEADER[2:]})
    own |= {"vbr": False} | ({"full_rate_layers": 0} if options.vbr else {})
    if options.rate_control == "fixed":
        own |= {name: values.get(name) for name in BITRATE_NAMES}
    changed = {name: value for name, value in values.items() if name not in _IN_HEADER and value != own[name]}
    settings = control | changed
    if options.vbr:
        settings["vbr_version"] = VBR_VERSION
    if track:
        settings["track"] = track
    if keep_location:
        settings["keep_location"] = True
    return settings | {"weights": codec.encoding_digest()}


def _checked(audio: AudioReader, is_live: bool) -> Iterator[Samples]:
    try:
        for chunk in audio.chunks() if audio.input.seekable() and not is_live else audio.chunks(0):
            if not np.isfinite(peak := np.abs(chunk).max()):
                raise ValueError(f"{audio.input.label} holds NaN or infinite samples.")
            check_peak(peak, audio.input.label, _LOUDEST)
            yield chunk
    except ValueError:
        # An interrupt ends a pipe anywhere, such as in the middle of a frame.
        if not held_interrupt():
            raise


@contextmanager
def _going_on(path: Path) -> Iterator[BinaryIO]:
    """Add to a recording that is in its place already."""
    try:
        with path.open("ab") as stream:
            yield stream
            os.fsync(stream.fileno())  # Some file systems report a full disk only now.
    except (ValueError, OSError) as error:
        error.add_note(f"What came before is in {path}, which `lace decode --salvage` reads.")
        raise


def _encode_blocks(
    chunks: Iterable[torch.Tensor], header: Header, codec: LaceCodecModel, options: Options
) -> Iterator[Block]:
    """The model's windows are longer than the file's blocks, so that segments go where a whole window needs them."""
    size = min(header.chunk_frames or span_frames(options, codec.config.sizes), header.max_block_frames)
    encoders = [StreamEncoder(codec.windowing(header.chunk_frames), options) for _ in range(header.channels)]
    stereo = deque[tuple[tuple[StereoParameters, ...], ...]]()

    def frames(streams: Iterable[Iterator[tuple[None, Encoded]]]) -> Iterator[torch.Tensor]:
        """`(3, streams, layers, frames)`, if they had a window to code. All streams have the same."""
        rows = [[_as_frames(each, header) for _, each in stream] for stream in streams]
        if rows[0]:
            yield torch.stack([torch.cat(row, -1) for row in rows], 1)

    def tokens() -> Iterator[torch.Tensor]:
        for index, (audio, mix) in enumerate(to_streams(chunks, header, size)):
            stereo.append(mix.stereo)
            for encoder in itertools.compress(encoders, ~mix.is_coded):
                encoder.skip(None, range(index * size, (index + 1) * size))
            yield from frames(each.feed({None: own}) for each, own in zip(encoders, audio, strict=True))
        yield from frames(each.feed({None: None}, is_last=True) for each in encoders)

    for index, (values, _, stop) in enumerate(Chunker(size, 0, 0).cut(tokens())):
        codes, ends, gains = values[..., :stop].numpy()
        yield Block(index * size, codes, ends.astype(bool), stereo.popleft(), gains[:, 0] if header.has_gains else None)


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
