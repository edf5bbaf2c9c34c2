"""Files, clips and live audio as a language model's ids."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..audio.reader import read_channels
from ..audio.samples import Resampler, Samples
from ..codec.defaults import CHUNK_SECONDS
from ..codec.feature_extraction_lace import resampled_clips
from ..codec.flat_ids import IdWriter, Sequences, as_sequences, flatten_tokens
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.streaming import own_samples
from ..codec.tokens import LaceTokens, frame_starts, union_align
from ..quantization.options import Options
from ..quantization.quantizer import ItemTokens
from ..quantization.segments import expand
from .vocabulary import Vocabulary

_FILE = str | os.PathLike | Mapping
# Only a forked process has this module without having imported it.
_IMPORTED_BY = os.getpid()


@dataclass(frozen=True)
class AudioEncoder:
    """All that decides the ids of some audio. The fields are those of `LaceLMProcessor`."""

    vocabulary: Vocabulary
    codec: LaceCodecModel
    options: Options
    aligned: bool
    chunk_seconds: float | None
    channels: int

    @cached_property
    def fingerprints(self) -> list[str]:
        return self.codec.fingerprints()

    def ids(self, name: str, audio: Any, flat_ids: Sequences | None, rate: int | None) -> list[list[int]] | None:
        """The model's ids for each clip of the argument `name`, or for each sequence of flat ids in its place."""
        if audio is not None and flat_ids is not None:
            raise ValueError(f"Give {name} or {name}_ids, not both.")
        if audio is None and flat_ids is None:
            return None
        sequences = list(map(self._encode, self._clips(audio, rate))) if flat_ids is None else as_sequences(flat_ids)
        for index, sequence in enumerate(sequences):
            self.vocabulary.layout.check(sequence.numpy(force=True), f"Item {index} of {name}_ids")
        return [(sequence + self.vocabulary.offset).tolist() for sequence in sequences]

    def _clips(self, audio: Any, rate: int | None) -> list[Samples]:
        """`(channels, samples)` at the codec's rate for each file or clip."""
        own_rate = self.codec.config.sampling_rate
        if isinstance(audio, Mapping) and audio.get("array") is not None:
            return self._clips(audio["array"], audio.get("sampling_rate", rate))
        if isinstance(audio, _FILE):
            source = {"bytes": None, **audio} if isinstance(audio, Mapping) else audio
            return self._clips([read_channels(source, own_rate, self.channels)], own_rate)
        if isinstance(audio, Sequence) and any(isinstance(each, _FILE) for each in audio):
            return [clip for each in audio for clip in self._clips(each, rate)]
        if rate is None:
            raise ValueError("Pass the sampling_rate of the clips.")
        if self.channels == 1:
            return [clip[None] for clip in resampled_clips(audio, rate, own_rate)]
        is_one_clip = np.ndim(audio[0]) < 2
        clips = [_with_channels(clip, self.channels) for clip in ([audio] if is_one_clip else audio)]
        return [np.stack(resampled_clips(list(clip), rate, own_rate)) for clip in clips]

    def _encode(self, clip: Samples) -> torch.Tensor:
        use_one_thread_if_forked()
        audio = torch.from_numpy(clip)[:, None]
        tokens = self.codec.encode(audio, chunk_seconds=self.chunk_seconds, options=self.options)
        tokens = union_align(tokens) if self.aligned else tokens
        return flatten_tokens(tokens, self.codec.config.codebook_size, self.channels)[0]


def use_one_thread_if_forked() -> None:
    """In a forked worker, the parent's pool of threads is gone, and using it hangs."""
    if os.getpid() != _IMPORTED_BY:
        torch.set_num_threads(1)


def _with_channels(clip: Any, channels: int) -> Any:
    clip = clip if isinstance(clip, torch.Tensor) else np.asarray(clip)
    if clip.ndim != 2 or len(clip) != channels:
        raise ValueError(
            f"This processor has {channels} channels, so a clip is ({channels}, samples), not {tuple(clip.shape)}."
        )
    return clip


class LiveIdEncoder:
    """Turns one stream of audio into a model's ids. `LaceLMProcessor.live_encoder` makes it.

    Attributes:
        delay_seconds: The longest that a sample waits for its ids, apart from resampling and the time to compute.
    """

    def __init__(self, encoder: AudioEncoder, sampling_rate: int) -> None:
        if encoder.chunk_seconds is None:
            raise ValueError(
                "This processor codes whole clips, so a stream's ids would not be those that the model learned. "
                f"Make it, or its token set, with a chunk_seconds such as 0.08 or {CHUNK_SECONDS}."
            )
        codec = encoder.codec
        self._encoder = encoder
        # A batch may round otherwise, so each channel is coded alone, as that of a whole clip is.
        self._streams = [
            codec.live_encoder(encoder.chunk_seconds, options=encoder.options) for _ in range(encoder.channels)
        ]
        self._resampler = Resampler(sampling_rate, codec.config.sampling_rate, encoder.channels, rounds_up=False)
        self._writer = IdWriter(encoder.vocabulary.layout)
        self._is_flushed = False
        self.delay_seconds = self._streams[0].delay_seconds

    def push(self, samples: torch.Tensor | np.ndarray) -> list[int]:
        """Take `(samples,)` floats of any length, or `(channels, samples)`. Return the ids that they complete."""
        self._check_open()
        rows = [samples] if self._encoder.channels == 1 else _with_channels(samples, self._encoder.channels)
        checked = torch.stack(list(map(own_samples, rows)), 1)
        return self._code(self._resampler.push(checked.numpy()))

    def flush(self) -> list[int]:
        """End the stream, and return the ids that are left."""
        self._check_open()
        self._is_flushed = True
        ids = self._code(self._resampler.flush())
        ids += self._write([stream.flush() for stream in self._streams])
        return ids + (self._writer.flush() + self._encoder.vocabulary.offset).tolist()

    def _check_open(self) -> None:
        if self._is_flushed:
            raise ValueError("This encoder was flushed. For the next turn, call processor.live_encoder() again.")

    def _code(self, samples: Samples) -> list[int]:
        return self._write([stream.push(row) for stream, row in zip(self._streams, samples.T, strict=True)])

    def _write(self, channel_chunks: list[list[LaceTokens]]) -> list[int]:
        ids: list[int] = []
        for channels in zip(*channel_chunks, strict=True):
            changes = np.vstack(list(map(self._changes, channels)))
            ids += (self._writer.push(changes) + self._encoder.vocabulary.offset).tolist()
        return ids

    def _changes(self, chunk: LaceTokens) -> np.ndarray:
        tokens = ItemTokens(chunk.audio_codes[0].cpu(), chunk.durations[0].cpu())
        starts = frame_starts(tokens, chunk.is_held)
        if self._encoder.aligned:
            starts = expand(*tokens).where((starts >= 0).any(0), -1)
        return starts.numpy()
