"""Audio files to .lace files and back, window by window."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from tqdm.auto import tqdm

from ..audio import AUDIO_SUFFIXES, Samples, create_audio, open_audio, resample_stream
from ..codec.loading import load_named_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..format.container import VERSION, Block, Header, LaceReader, pack_block, pack_header
from ..quantization.bitrate import count_bits
from ..quantization.options import MAX_FRAMES
from ..segmentation.durations import stack_padded
from ..utils.atomic import atomic_file
from .ranges import decode_range, sample_range

StrPath = str | os.PathLike[str]
_READ_SECONDS = 2
# Lossy formats overshoot full scale a little. A file far above it would come back clipped, not at its level.
_LOUDEST = 2.0


def encode_file(
    source: StrPath, target: StrPath, codec: LaceCodecModel, overwrite: bool = False, **options: Any
) -> None:
    """Compress an audio file of any sampling rate into a .lace file. Each channel is coded apart.

    Args:
        source: A file that soundfile reads.
        target: The .lace file. It appears only when it is whole.
        codec: The model.
        overwrite: Whether an existing `target` may be replaced.
        options: As for `LaceCodecModel.encode`.
    """
    config, chosen = codec.config, codec.config.options(**options)
    if Path(target).suffix.lower() in AUDIO_SUFFIXES:
        raise ValueError(f"{target} is the name of an audio file. End the output in .lace.")
    with _output(source, target, overwrite) as partial, open_audio(source) as audio, partial.open("wb") as stream:
        if audio.frames == 0:
            raise ValueError(f"{source} is empty: its header counts no samples.")
        header = Header(
            sampling_rate=audio.samplerate,
            channels=audio.channels,
            num_samples=1,
            model_sampling_rate=config.sampling_rate,
            hop_length=config.hop_length,
            codebook_size=config.codebook_size,
            num_quantizers=chosen.num_quantizers,
            max_duration=chosen.max_duration,
            layerwise=chosen.layerwise,
            block_frames=config.window_frames or MAX_FRAMES,
            fingerprint=codec.fingerprint(),
            model=codec.origin,
        )
        stream.write(pack_header(header))
        sizes: list[int] = []
        chunks = resample_stream(_read(audio, source, sizes), audio.samplerate, config.sampling_rate, audio.channels)
        for index, channels in enumerate(codec.encode_windows((torch.from_numpy(chunk.T) for chunk in chunks), chosen)):
            codes = stack_padded([channel.codes for channel in channels])
            durations = stack_padded([channel.durations for channel in channels])
            stream.write(pack_block(Block(codes.cpu().numpy(), durations.cpu().numpy()), index, header))
        # The length that an MP3 declares can be an estimate, so the header gets the count of what was read.
        stream.seek(0)
        stream.write(pack_header(replace(header, num_samples=sum(sizes))))


def decode_file(
    source: StrPath,
    target: StrPath,
    codec: LaceCodecModel | None = None,
    overwrite: bool = False,
    start: float = 0.0,
    end: float | None = None,
) -> None:
    """Decode a .lace file into audio with the sampling rate, channels and length of its source.

    Args:
        source: The .lace file.
        target: The audio file, in the format of its suffix. It appears only when it is whole.
        codec: The model that made `source`. By default, the one that its header names.
        overwrite: Whether an existing `target` may be replaced.
        start, end: The stretch to decode, in seconds. Damage outside its blocks does not matter.
    """
    with Path(source).open("rb") as stream, _output(source, target, overwrite) as partial:
        reader = LaceReader(stream, source)
        header, samples = reader.header, sample_range(reader.header, start, end)
        with create_audio(partial, header.sampling_rate, header.channels, len(samples)) as write:
            codec = codec or load_named_codec(model_named_in(source))
            _check_model(codec, header, source)
            with _progress("Decoding", len(samples) / header.sampling_rate) as progress:
                for chunk in decode_range(reader, codec, samples):
                    write(chunk)
                    progress.update(len(chunk) / header.sampling_rate)


def describe_file(source: StrPath) -> dict[str, Any]:
    """Check a whole .lace file, and return its header with these figures.

    `bitrate` is the paper's and `file_bitrate` counts every byte, both in bits per second over all channels.
    `segment_rate` is the effective frame rate: segments per second, as a mean over layers and channels.
    """
    with Path(source).open("rb") as stream:
        reader = LaceReader(stream, source)
        header, bits, segments = reader.header, 0.0, 0
        for block in reader.blocks():
            durations = torch.from_numpy(block.durations)
            bits += count_bits(durations, header.codebook_size, header.max_duration, header.layerwise)
            segments += int(durations.count_nonzero())
    coded_seconds = header.num_frames / header.frame_rate
    return {
        "version": VERSION,
        **asdict(header),
        "layerwise": bool(header.layerwise),
        "seconds": header.seconds,
        "blocks": header.num_blocks,
        "bytes": reader.size,
        "bitrate": bits / coded_seconds,
        "file_bitrate": 8 * reader.size / header.seconds,
        "frame_rate": header.frame_rate,
        "segment_rate": segments / (header.channels * header.num_quantizers * coded_seconds),
    }


def model_named_in(path: str | os.PathLike[str]) -> str:
    """The name of the model in the header of a .lace file."""
    with Path(path).open("rb") as stream:
        name = LaceReader(stream, path).header.model
    if not name:
        raise ValueError(f"{path} was made with a local model. Name its folder with --model (in Python, pass codec).")
    return name


def _output(source: StrPath, target: StrPath, overwrite: bool) -> AbstractContextManager[Path]:
    if Path(target).exists() and Path(target).samefile(source):
        raise ValueError(f"{target} is the input too. Choose another name for the output.")
    return atomic_file(target, overwrite)


def _read(audio: soundfile.SoundFile, name: StrPath, sizes: list[int]) -> Iterator[Samples]:
    """Yield `(samples, channels)` chunks, and append their lengths to `sizes`."""
    with _progress("Encoding", audio.frames / audio.samplerate) as progress:
        while len(chunk := audio.read(_READ_SECONDS * audio.samplerate, dtype="float32", always_2d=True)):
            if not np.isfinite(chunk).all():
                raise ValueError(f"{name} holds NaN or infinite samples.")
            if (peak := np.abs(chunk).max()) > _LOUDEST:
                raise ValueError(f"{name} has a sample of {peak:g}, where full scale is 1. Lower its level.")
            sizes.append(len(chunk))
            yield chunk
            progress.update(len(chunk) / audio.samplerate)


def _check_model(codec: LaceCodecModel, header: Header, name: StrPath) -> None:
    if (fingerprint := codec.fingerprint()) != header.fingerprint:
        raise ValueError(
            f"{name} was made with another model: {header.model or 'a local one'}, fingerprint {header.fingerprint}. "
            f"This model's fingerprint is {fingerprint}."
        )
    if (header.model_sampling_rate, header.hop_length) != (codec.config.sampling_rate, codec.config.hop_length):
        raise ValueError(f"{name} was made with another model: its sampling rate or hop length differs.")


def _progress(label: str, seconds: float) -> tqdm:
    layout = "{l_bar}{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"
    return tqdm(desc=label, total=np.ceil(seconds) + 1e-6, bar_format=layout, delay=2, leave=False)
