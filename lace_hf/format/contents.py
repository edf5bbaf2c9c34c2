"""What a .lace file holds, whatever its version, and how much audio it may ask for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # `lace --help` shows the limits, and must start quickly.
    import numpy as np
    from numpy.typing import NDArray

MAX_EXPANSION = 30_000
"""The samples that a file may ask for with each of its bytes. 1 kbps of stereo at 48 kHz has 768."""

_SAMPLES_ALWAYS_ALLOWED = 2**23

MAGIC = b"LACE"
DEPTHS = ("16", "24", "32", "float")
NO_CODE = -1
STEREO_BANDS = 10
MAX_GAIN = 24
MAX_BLOCK_FRAMES = 2**15
# A block is unpacked whole, and a few megabytes could otherwise stand for gigabytes of tokens.
MAX_BLOCK_CODES = 2**23

_MODEL_NAME = re.compile(r"|[\w-]+|\w[\w.-]*/\w[\w.-]*(@[0-9a-f]{40})?", re.ASCII)
_LIMITS = {
    "sampling_rate": (1_000, 768_000),
    "channels": (1, 64),
    "model_sampling_rate": (1_000, 768_000),
    "hop_length": (1, 2**16),
    "codebook_size": (2, 2**24),
    "num_quantizers": (1, 256),
    "max_duration": (1, 255),
    "layerwise": (0, 1),
    "chunk_frames": (0, MAX_BLOCK_FRAMES),
}


def most_samples(num_bytes: int, max_expansion: float = MAX_EXPANSION) -> float:
    """The samples, over all channels, that a file of this size may ask for."""
    return _SAMPLES_ALWAYS_ALLOWED + max_expansion * num_bytes


class LaceFileError(ValueError):
    """The bytes are not a whole .lace file that this release can read."""


@dataclass(frozen=True)
class Header:
    """What it takes to read and decode a file's blocks.

    Attributes:
        sampling_rate, channels, layout, depth: Those of the source, as in `AudioProperties`.
        fingerprint: That of the model's tokens, in hexadecimal.
        model: A bundled model's name, a Hub id as `owner/name@commit`, or empty for a local model.
        pairs: The channels, counted from 0, that may be mixed with each other before they are coded.
        chunk_frames: If the audio was streamed, the length of its chunks. A decoder then waits for no more.
        has_gains: Whether blocks hold a gain for each frame. That is all that version 3 adds to version 2.
    """

    sampling_rate: int
    channels: int
    model_sampling_rate: int
    hop_length: int
    codebook_size: int
    num_quantizers: int
    max_duration: int
    layerwise: bool
    fingerprint: str
    model: str
    layout: str = ""
    depth: str = "16"
    pairs: tuple[tuple[int, int], ...] = ()
    chunk_frames: int = 0
    has_gains: bool = False

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"A .lace file holds {name} from {least:,} to {most:,}, not {getattr(self, name):,}.")
        if len(self.model) > 255 or not _MODEL_NAME.fullmatch(self.model):
            raise ValueError(f"A .lace file names its model by a bundled name or a Hub id, not {self.model[:255]!r}.")
        if self.layout and not re.fullmatch(r"\+".join(["[A-Z0-9]{1,8}"] * self.channels), self.layout):
            raise ValueError(f"The layout {self.layout[:255]!r} does not name {self.channels} channels.")
        paired = [channel for pair in self.pairs for channel in pair]
        if len(set(paired) & set(range(self.channels))) < len(paired):
            raise ValueError("The pairs must be of channels that exist, and name none twice.")

    @property
    def frame_rate(self) -> float:
        return self.model_sampling_rate / self.hop_length

    @property
    def max_block_frames(self) -> int:
        return min(MAX_BLOCK_FRAMES, MAX_BLOCK_CODES // (self.channels * self.num_quantizers))

    @property
    def samples_per_frame(self) -> float:
        """Over all channels. The decoder works at the model's rate, even where the source's is lower."""
        return self.channels * max(self.sampling_rate, self.model_sampling_rate) / self.frame_rate

    def frames_of(self, num_samples: int) -> int:
        """The frames that cover this many samples of the source."""
        return -(-num_samples * self.model_sampling_rate // (self.sampling_rate * self.hop_length))

    def samples_of(self, num_frames: int) -> int:
        """The whole samples of the source in this many frames."""
        return num_frames * self.hop_length * self.sampling_rate // self.model_sampling_rate


class StereoParameters(NamedTuple):
    """How a pair of channels is mixed from `frame` of a block on. `lace_hf.files.stereo` gives the meaning.

    Attributes:
        delay: Of the second channel, from -128 to 127 samples at the model's rate.
        angles, phases: A byte for each of the `STEREO_BANDS`.
    """

    frame: int
    delay: int
    angles: bytes
    phases: bytes


class Block(NamedTuple):
    """The tokens of one stretch of time. A stream is a channel, or one of the two mixes of a pair of channels.

    Attributes:
        start: The number of its first frame.
        codes: `(streams, layers, frames)`, each repeated for its duration. A silent stream has `NO_CODE` throughout.
        ends: The same shape: true at the last frame of each segment. A segment may run on into the next block.
        stereo: For each pair of the header, its changes. None at all leaves the two channels as they are.
        gains: `(streams, frames)`, if the header says so: what the audio was amplified by, in steps of √2.
    """

    start: int
    codes: NDArray[np.int64]
    ends: NDArray[np.bool_]
    stereo: tuple[tuple[StereoParameters, ...], ...] = ()
    gains: NDArray[np.int64] | None = None

    @property
    def stop(self) -> int:
        return self.start + self.codes.shape[-1]


class Damage(NamedTuple):
    """The frames from `start` to `stop` are lost, which may be none. With no `stop`, the file has no end."""

    start: int
    stop: int | None
    reason: str


@dataclass(frozen=True)
class Trailer:
    """What is known once the whole source has been read.

    Attributes:
        num_samples: Per channel, at the source's rate.
        source_hash: A short hash of the source's bytes, in hexadecimal. Version 1 has none.
        settings: What else decided the tokens. Decoding does not need it.
    """

    num_samples: int
    source_hash: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 1 <= self.num_samples <= 2**48:
            raise ValueError(f"A .lace file holds from 1 to 2^48 samples, not {self.num_samples:,}.")
