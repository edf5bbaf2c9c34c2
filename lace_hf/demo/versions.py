"""A recording, and what a codec makes of it without LACE and with it."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ..audio.reader import open_audio, read_mono, resampled
from ..audio.samples import AudioProperties, Samples
from ..audio.tags import without_location
from ..audio.writer import AudioWriter
from ..codec.configuration_lace_codec import LaceCodecConfig
from ..codec.modeling_lace_codec import LaceCodecModel
from ..files.decoder import decode_file
from ..files.encoder import encode_file
from ..format.contents import NO_CODE
from ..format.reader import LaceReader
from ..quantization.bitrate import expected_bitrate
from ..quantization.options import Options
from ..quantization.segments import Bools

LONGEST_SECONDS = 180
_FRACTIONS = {"LACE, smaller": 1 / 2, "LACE, smallest": 1 / 4}


class Excerpt(NamedTuple):
    """The `(samples,)` start of a recording, mixed down and at a codec's sampling rate."""

    name: str
    tags: dict[str, str]
    samples: Samples
    sampling_rate: int
    is_cut: bool


class Version(NamedTuple):
    """One way to store an excerpt, and the `(samples,)` that it gives back.

    Attributes:
        ends: `(layers, frames)`, true at the last frame of each segment. The original has no layers.
    """

    name: str
    note: str
    samples: Samples
    num_bytes: int
    ends: Bools


def read_excerpt(path: Path, sampling_rate: int) -> Excerpt:
    """At most `LONGEST_SECONDS`. The rest of the recording is not read."""
    chunks = []
    with open_audio(path) as audio:
        properties = audio.properties
        room = LONGEST_SECONDS * properties.sampling_rate
        for chunk in audio.chunks():
            chunks.append(chunk[:room])
            room -= len(chunk)
            if room < 0:
                break
    samples = resampled(np.concatenate(chunks), properties.sampling_rate, sampling_rate, 1)
    return Excerpt(path.name, without_location(properties.tags), samples, sampling_rate, is_cut=room < 0)


def versions_of(excerpt: Excerpt, codec: LaceCodecModel, options: Options) -> list[Version]:
    """The original, the plain codec at about the bitrate of these options, and LACE at that and at lower ones."""
    rate = excerpt.sampling_rate
    source = audio_file(excerpt.samples, rate, "wav", "float")
    versions = [
        Version("Original", "16-bit samples", excerpt.samples, 2 * len(excerpt.samples), np.zeros((0, 0), bool))
    ]
    for name, note, own in tqdm(_settings(codec.config, options), "Coding", unit="setting", delay=2, leave=False):
        packed = io.BytesIO()
        decoded = io.BytesIO()
        encode_file(io.BytesIO(source), packed, codec, options=own)
        content = packed.getvalue()
        decode_file(io.BytesIO(content), decoded, codec)
        samples = read_mono(io.BytesIO(decoded.getvalue()), rate)
        versions.append(Version(name, note, samples, len(content), _segment_ends(content)))
    return versions


def audio_file(samples: Samples, sampling_rate: int, kind: str, depth: str = "16") -> bytes:
    """The content of a file of this kind that holds the `(samples,)`."""
    stream = io.BytesIO()
    AudioWriter(stream, kind, kind, AudioProperties(sampling_rate, depth=depth)).write([samples[:, None]])
    return stream.getvalue()


def _settings(config: LaceCodecConfig, options: Options) -> list[tuple[str, str, Options]]:
    sizes = config.sizes
    bitrate = expected_bitrate(options, sizes)
    depth = min(max(round(bitrate / sizes.layer_bitrate), 1), sizes.num_codebooks)
    plain = config.options(compression_rate=1, num_quantizers=depth, beam_size=1, vbr=False, normalize=False)
    settings = [("Plain codec", "a token for every frame", plain), ("LACE", "as lace encode writes it", options)]
    for name, fraction in _FRACTIONS.items():
        # Under one layer's bits, a setting shows nothing but a broken codec.
        if fraction * bitrate >= sizes.layer_bitrate:
            lower = config.options(bandwidth=fraction * bitrate / 1000, vbr=options.vbr, normalize=options.normalize)
            settings.append((name, f"capped at {lower.bandwidth:.2f} kbps", lower))
    return settings


def _segment_ends(content: bytes) -> Bools:
    """Those of a .lace file of one channel. Digital silence has no tokens, and so no ends."""
    blocks = LaceReader(io.BytesIO(content)).blocks()
    return np.concatenate([block.ends[0] & (block.codes[0] != NO_CODE) for block in blocks], -1)
