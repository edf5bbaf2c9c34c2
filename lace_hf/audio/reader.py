"""The one reader of audio: FFmpeg, through PyAV."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import av
import numpy as np
import soxr

from ..byte_io import Input, PathOrFile, open_input
from ..interrupts import interrupts_held
from .cells import encoded_audio
from .demuxer import TrackDecoder, open_track
from .samples import AudioProperties, Samples, check_peak
from .tags import read_tags, without_technical

AudioSource = PathOrFile | Mapping[str, Any]
"""A path, a binary file object, or an audio cell: `bytes` and `path` as in `datasets`, and any fields of a `Span`."""

# The formats whose header has their exact length.
_EXACT_LENGTHS = ("wav", "w64", "aiff", "flac")
# A seek aims this many samples early: a lossy decoder must settle, and FFmpeg cannot seek into a FLAC file's end.
_SEEK_MARGIN = 2**15
# A header that claims 1 Hz would make resampling a small file take all memory.
_SAMPLING_RATES = range(1_000, 768_001)
_MOST_CHANNELS = 64
# Tables round their times, and decoders differ on the padding of lossy files.
_SLACK_SECONDS = 0.25


class Span(NamedTuple):
    """Seconds from the recording's start, and channels counted from 0. None sets no limit."""

    start: float | None = None
    end: float | None = None
    channels: Sequence[int] | None = None

    @classmethod
    def of(cls, cell: Mapping[str, Any]) -> "Span":
        """That of an audio cell, which may have a key for each field."""
        return cls(*map(cell.get, cls._fields))

    def samples(self, sampling_rate: int) -> tuple[int, int | None]:
        """Its first sample, and the one after its last."""
        return round((self.start or 0) * sampling_rate), None if self.end is None else round(self.end * sampling_rate)

    def check_channels(self, count: int, name: str) -> None:
        """Raise unless a recording with so many channels has these."""
        last = max(self.channels or [0])
        if last >= count:
            raise ValueError(f"{name} has no channel {last}. It has {count}, counted from 0.")

    def check_found(self, seconds: float, missing_seconds: float, name: str) -> None:
        """Raise if the recording ended too early, as the row's text would then belong to other audio."""
        if missing_seconds > _SLACK_SECONDS or (self.start and not seconds):
            times = f"from {self.start or 0:g} s" + (f" to {self.end:g} s" if self.end else "")
            raise ValueError(
                f"{name} is too short for the span {times}. Times must be in seconds. If the clips are cut already, "
                "ignore the times with --columns start=,end=,duration="
            )


WHOLE = Span()


@contextmanager
def open_audio(
    source: AudioSource | Input, is_streaming: bool = False, track: int | None = None
) -> Iterator["AudioReader"]:
    """Open a recording. Nothing else is opened: a playlist or a link to a URL is an error.

    Args:
        is_streaming: Keep FFmpeg from reading seconds ahead in a pipe to study it.
        track: Which audio track to read, counted from 1. A file that has several needs it.
    """
    name = None
    span = WHOLE
    if isinstance(source, Mapping):
        name = source.get("path")
        span = Span.of(source)
        content = encoded_audio(source)
        source = source["path"] if content is None else io.BytesIO(content)
    with open_input(source, name) as data, ExitStack() as opened:  # type: ignore[arg-type]
        with interrupts_held():
            decoder = opened.enter_context(open_track(data, track, is_streaming))
            reader = opened.enter_context(closing(AudioReader(decoder, span)))
        yield reader


def read_mono(source: AudioSource, sampling_rate: int) -> Samples:
    """`(samples,)` at `sampling_rate`, with the channels mixed down."""
    return read_channels(source, sampling_rate, 1)


def read_channels(source: AudioSource, sampling_rate: int, channels: int) -> Samples:
    """`(channels, samples)` at `sampling_rate`, of audio that has so many. One channel is `read_mono`."""
    with open_audio(source) as audio:
        check_channels(audio, channels)
        return resampled(np.concatenate(list(audio.chunks())), audio.properties.sampling_rate, sampling_rate, channels)


def check_channels(audio: "AudioReader", channels: int) -> None:
    """Raise unless the audio has this many channels. Any number mix down to one."""
    if channels not in (1, found := audio.properties.channels):
        counted = f"{found} channel{'s' * (found > 1)}"
        raise ValueError(f"The clip from {audio.input.label} has {counted}, and {channels} are needed.")


def resampled(samples: Samples, from_rate: int, to_rate: int, channels: int) -> Samples:
    """`(samples, channels)` as `read_channels` gives them."""
    if channels == 1:
        return soxr.resample(mix_down(samples), from_rate, to_rate)
    return np.stack([soxr.resample(row, from_rate, to_rate) for row in samples.T])


def mix_down(samples: Samples) -> Samples:
    """The mean of `(samples, channels)`. A channel of the opposite polarity is inverted, or it would cancel."""
    if samples.shape[1] == 1 or not len(samples):
        return samples[:, 0]
    centred = samples - samples.mean(0)
    products = centred.T @ centred
    energies = products.diagonal()
    is_opposed = products[energies.argmax()] < -0.5 * np.sqrt(energies) * np.sqrt(energies.max())
    return np.where(is_opposed, -samples, samples).mean(1)


class AudioReader:
    """Decodes one audio track, or a span of it, once. Damage is a `ValueError` that gives its time.

    Attributes:
        properties: Those of the first frame. Later frames of another rate or layout are converted to them.
        seconds: The length that the file states, if any. It can be an estimate.
        input: The bytes that are being read.
        starts_as_audio: False where FFmpeg had to search other bytes for frames of MP3 or AAC.
    """

    def __init__(self, decoder: TrackDecoder, span: Span) -> None:
        container = decoder.container
        label = decoder.source.label
        self.input = decoder.source
        self.seconds: float | None = container.duration / av.time_base if container.duration else None
        self.starts_as_audio = decoder.starts_as_audio
        tags = without_technical(read_tags(decoder.stream, container))
        self._decoder = decoder
        self._span = span
        self._frames = decoder.frames()
        first = next(self._frames, None)
        if not isinstance(first, av.AudioFrame):
            raise ValueError(f"{label} is empty: it holds no samples.")
        self._first = first

        names = [channel.name for channel in first.layout.channels]
        if first.sample_rate not in _SAMPLING_RATES or len(names) > _MOST_CHANNELS:
            raise ValueError(
                f"{label} has {len(names)} channels at {first.sample_rate:,} Hz. "
                f"The limits are {_MOST_CHANNELS} channels, and {_SAMPLING_RATES[0]:,} to {_SAMPLING_RATES[-1]:,} Hz."
            )
        span.check_channels(len(names), label)
        names = [names[index] for index in span.channels] if span.channels else names
        self.properties = AudioProperties(
            sampling_rate=first.sample_rate,
            channels=len(names),
            layout="+".join(names) if len(names) > 2 and "NONE" not in names else "",
            depth=_depth(first.format.packed.name, decoder.codec),
            tags=tags,
        )

    def chunks(self, seconds: float = 2.0) -> Iterator[Samples]:
        """Yield all the audio as `(samples, channels)`, a little over `seconds` at a time."""
        return self._between(*self._span.samples(self.properties.sampling_rate), seconds)

    def random_excerpt(self, count: int, rng: np.random.Generator) -> Samples:
        """`(count, channels)` from a random place, or all of shorter audio.

        A lossy file is decoded whole for it, unless a span says where it ends.
        """
        first, stop = self._span.samples(self.properties.sampling_rate)
        stop = stop or self._exact_length()
        if stop is None:
            samples = np.concatenate(list(self.chunks()))
            return samples[rng.integers(max(len(samples) - count, 0) + 1) :][:count]
        start = first + int(rng.integers(max(stop - first - count, 0) + 1))
        return np.concatenate(list(self._between(start, min(start + count, stop), 0.25)))

    def close(self) -> None:
        """Let go of the decoder before its container closes."""
        self._frames.close()

    def _exact_length(self) -> int | None:
        stream = self._decoder.stream
        is_exact = self._decoder.format in _EXACT_LENGTHS and self._decoder.codec.startswith(("pcm_", "flac"))
        if is_exact and self.input.seekable() and stream.duration:
            return round(float(stream.duration * stream.time_base * self.properties.sampling_rate))
        return None

    def _between(self, start: int, stop: int | None, seconds: float) -> Iterator[Samples]:
        rate = self.properties.sampling_rate
        position, frames = self._frames_before(start)
        pieces = self._converted(frames)
        while stop is None or position < stop:
            held = _take(pieces, seconds * rate)
            if not held:
                break
            whole = np.concatenate(held)
            chunk = whole[max(start - position, 0) : None if stop is None else stop - position]
            position += len(whole)
            peak = np.abs(chunk).max(initial=0)
            if np.isfinite(peak):
                check_peak(peak, self.input.label)
            if position > start:
                yield chunk[:, list(self._span.channels)] if self._span.channels else chunk
        self._span.check_found(max(position - start, 0) / rate, ((stop or 0) - position) / rate, self.input.label)

    @interrupts_held()
    def _frames_before(self, start: int) -> tuple[int, Iterable[av.AudioFrame | float]]:
        """The frames from some sample on that is no later than `start`, and the number of that sample."""
        decoder = self._decoder
        rate = self.properties.sampling_rate
        margin = _SEEK_MARGIN
        if start <= margin or self._first.time is None or not decoder.can_seek():
            return 0, itertools.chain([self._first], self._frames)
        while True:
            self._frames.close()
            self._frames = decoder.seek(max(start - margin, 0) / rate, self._first.time)
            position = round(decoder.seconds * rate)
            # A seek may land late, as in an Ogg file with long pages.
            if position <= start - _SEEK_MARGIN // 4 or margin >= start:
                return position, self._frames
            margin *= 4

    def _converted(self, frames: Iterable[av.AudioFrame | float]) -> Iterator[Samples]:
        layout = self._first.layout
        rate = self.properties.sampling_rate
        for kind, alike in itertools.groupby(frames, _kind):
            if kind is None:
                for length in (round(seconds * rate) for seconds in alike):  # type: ignore[operator]
                    for start in range(0, length, rate):
                        yield np.zeros((min(rate, length - start), layout.nb_channels), np.float32)
                continue
            converter = av.AudioResampler("flt", layout, rate, threads=1)
            for frame in itertools.chain(alike, [None]):
                for converted in converter.resample(frame):  # type: ignore[arg-type]
                    yield np.asarray(converted.to_ndarray(), np.float32).reshape(converted.samples, -1)


def _kind(frame: av.AudioFrame | float) -> tuple[str, str, int] | None:
    """What frames must share to go through one converter. None for a gap."""
    return (frame.format.name, frame.layout.name, frame.sample_rate) if isinstance(frame, av.AudioFrame) else None


@interrupts_held()
def _take(pieces: Iterator[Samples], count: float) -> list[Samples]:
    """The next pieces, up to the one that brings them to `count` samples."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        count -= len(piece)
        if count <= 0:
            break
    return taken


def _depth(sample_format: str, codec: str) -> str:
    if codec.startswith("pcm_f") or (codec == "wavpack" and sample_format == "flt"):
        return "float"
    if sample_format in ("s32", "s64"):
        return "32" if codec.startswith(("pcm_s32", "pcm_u32", "pcm_s64")) else "24"
    return "16"
