"""The one reader of audio: FFmpeg, through PyAV."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import av
import av.logging
import numpy as np
import soxr

from ..utils.streams import Input, PathOrFile, open_input
from .complaints import errors_logged, first_error
from .embedded_tags import ends_in_tag, leading_tag_bytes
from .interrupts import GuardedInput, interrupts_kept, raise_interrupt
from .leftovers import Leftovers
from .properties import AudioProperties, Samples

AudioSource = PathOrFile | Mapping[str, Any]
"""A path, a binary file object, or a cell of a `datasets` column of `Audio(decode=False)`."""

# These describe a container or its encoder, and would be wrong in another file.
_TECHNICAL_TAGS = frozenset(
    [
        "bps",
        "compatible_brands",
        "duration",
        "encoded_by",
        "encoder",
        "handler_name",
        "itunnorm",
        "itunsmpb",
        "major_brand",
        "minor_version",
        "tlen",
        "vendor_id",
        "waveformatextensible_channel_mask",
    ]
)
# Streams of bare frames. In any other format, the container keeps tags out of the packets.
_BARE_STREAMS = ("mp3", "aac", "flac")
# The formats in which a seek lands on a known sample.
_EXACT_SEEKS = ("wav", "w64", "aiff", "flac")
# FFmpeg cannot seek into the last frames of a FLAC file, so a seek aims this many samples early.
_SEEK_MARGIN = 2**15
# A header that claims 1 Hz would make resampling a small file take all memory.
_SAMPLING_RATES = range(1_000, 768_001)
_MOST_CHANNELS = 64
_LONGEST_JUMP_SECONDS = 0.05
_WITHOUT_STUDY = {"probesize": "32", "max_probe_packets": "1"}


class NoAudioStreamError(ValueError):
    """The file opens but has no audio stream, as with a picture or a silent film."""


class AudioReader:
    """Decodes the main audio stream of a container, once. Damage is a `ValueError` that gives its time.

    Attributes:
        properties: Those of the first frame. Later frames of another rate or layout are converted to them.
        seconds: The length that the file states, if any. It can be an estimate.
        all_tags: The tags with the technical ones, which `properties` leaves out.
        input: The bytes that are being read.
    """

    def __init__(self, container: Any, source: Input, leftovers: Leftovers, early_complaint: str | None) -> None:
        self.input, self._container, self._early_complaint = source, container, early_complaint
        self._leftovers = leftovers
        if not container.streams.audio:
            raise NoAudioStreamError(f"{source.label} has no audio stream.")
        self._stream = container.streams.best("audio") or container.streams.audio[0]
        if (decoder := self._stream.codec_context) is None:
            raise ValueError(f"Cannot read {source.label} as audio: FFmpeg has no decoder for its codec.")
        decoder.thread_count = 1
        if decoder.name == "flac":
            decoder.options = {"err_detect": "crccheck"}
        self.seconds: float | None = container.duration / av.time_base if container.duration else None
        self.all_tags = {key.lower(): value for key, value in (self._stream.metadata | container.metadata).items()}
        self._decoded_seconds = 0.0
        self._frames = self._decode()
        if (first := next(self._frames, None)) is None:
            raise ValueError(f"{source.label} is empty: it holds no samples.")
        self._first: av.AudioFrame = first
        names = [channel.name for channel in first.layout.channels]
        if first.sample_rate not in _SAMPLING_RATES or len(names) > _MOST_CHANNELS:
            raise ValueError(
                f"{source.label} has {len(names)} channels at {first.sample_rate:,} Hz. "
                f"The limits are {_MOST_CHANNELS} channels, and {_SAMPLING_RATES[0]:,} to {_SAMPLING_RATES[-1]:,} Hz."
            )
        self.properties = AudioProperties(
            sampling_rate=first.sample_rate,
            channels=len(names),
            layout="+".join(names) if len(names) > 2 and "NONE" not in names else "",
            depth=_depth(first.format.packed.name, decoder.name),
            tags={key: value for key, value in self.all_tags.items() if key not in _TECHNICAL_TAGS and value != "und"},
        )

    @property
    def starts_as_audio(self) -> bool:
        """False where FFmpeg had to search other bytes for frames of MP3 or AAC."""
        return self._container.format.name not in ("mp3", "aac") or self._leftovers.head.startswith((b"ID3", b"\xff"))

    def chunks(self, seconds: float = 2.0) -> Iterator[Samples]:
        """Yield all the audio as `(samples, channels)`, a little over `seconds` at a time."""
        held, count = [], 0
        for piece in self._converted(itertools.chain([self._first], self._frames)):
            held.append(piece)
            if (count := count + len(piece)) >= seconds * self.properties.sampling_rate:
                yield np.concatenate(held)
                held, count = [], 0
        if held:
            yield np.concatenate(held)

    def random_excerpt(self, count: int, rng: np.random.Generator) -> Samples:
        """`(count, channels)` from a random place, or all of shorter audio. A lossy file is decoded whole for it."""
        stream, rate = self._stream, self.properties.sampling_rate
        can_seek = self._container.format.name in _EXACT_SEEKS and self.input.seekable() and stream.duration
        if not (can_seek and stream.codec_context.name.startswith(("pcm_", "flac"))):
            samples = np.concatenate(list(self.chunks()))
            return samples[rng.integers(max(len(samples) - count, 0) + 1) :][:count]
        length = round(stream.duration * stream.time_base * rate)
        return self._excerpt(int(rng.integers(max(length - count, 0) + 1)), count)

    def _excerpt(self, start: int, count: int) -> Samples:
        rate, time_base = self.properties.sampling_rate, self._stream.time_base
        skipped = start
        if start > _SEEK_MARGIN:
            try:
                self._container.seek(int((start - _SEEK_MARGIN) / (rate * time_base)), stream=self._stream)
            except av.FFmpegError as error:
                raise self._damage(error.strerror) from error
            self._decoded_seconds, self._frames = (start - _SEEK_MARGIN) / rate, self._decode()
            if (first := next(self._frames, None)) is None:
                raise self._damage("it is shorter than its header says")
            self._first, skipped = first, start - round(first.pts * time_base * rate)
        return next(self.chunks((skipped + count) / rate))[skipped : skipped + count]

    def close(self) -> None:
        """Let go of the decoder before its container closes."""
        self._frames.close()

    def _converted(self, frames: Iterable[av.AudioFrame]) -> Iterator[Samples]:
        layout, rate = self._first.layout, self.properties.sampling_rate
        for _, alike in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
            converter = av.AudioResampler("flt", layout, rate, threads=1)
            for frame in itertools.chain(alike, [None]):
                for converted in converter.resample(frame):
                    yield np.asarray(converted.to_ndarray(), np.float32).reshape(converted.samples, -1)

    def _decode(self) -> Any:
        # A PCM packet can only be wrong by ending in part of a sample, as when a recorder is switched off.
        is_pcm, expected = self._stream.codec_context.name.startswith("pcm_"), None
        for packet, may_fail in self._packets():
            with av.logging.Capture() as logs:
                try:
                    frames, failure = packet.decode(), None
                except av.FFmpegError as error:
                    frames, failure = [], error.strerror
            if (reason := first_error(logs) or failure) and not (is_pcm or may_fail):
                raise self._damage(reason)
            for frame in frames:
                # The first packets were read on opening. What was logged then counts only if audio is missing.
                if self._early_complaint and frame.time is not None:
                    if expected is not None and frame.time > expected + _LONGEST_JUMP_SECONDS:
                        raise self._damage(self._early_complaint)
                    expected = frame.time + frame.samples / frame.sample_rate
                self._decoded_seconds += frame.samples / frame.sample_rate
                yield frame

    def _packets(self) -> Iterator[tuple[av.Packet, bool]]:
        """The packets of audio, each with whether a tag has run into it."""
        kind, tag_bytes, audio_end = self._container.format.name, 0, 0
        with closing(self._container.demux(self._stream)) as packets:
            while True:
                with av.logging.Capture() as logs:
                    try:
                        packet = next(packets, None)
                    except av.FFmpegError as error:
                        raise self._damage(first_error(logs) or error.strerror) from error
                raise_interrupt()
                if reason := first_error(logs, kind):
                    raise self._damage(reason)
                if packet is None:
                    break
                audio_end = max(audio_end, (packet.pos or 0) + packet.size)
                data = bytes(packet) if kind in _BARE_STREAMS else b""
                if data and (tag_bytes := tag_bytes or leading_tag_bytes(data)):
                    tag_bytes = max(tag_bytes - len(data), 0)
                else:
                    yield packet, ends_in_tag(data)
        if reason := self._leftovers.after(audio_end):
            raise self._damage(reason)

    def _damage(self, reason: str | None) -> ValueError:
        if "mp4" in self._container.format.name and not self.input.seekable() and not self._decoded_seconds:
            reason = "its index is at its end, where a pipe cannot go back from. Give the file's path"
        return ValueError(f"Cannot read {self.input.label} past {self._decoded_seconds:.2f} s: {reason}.")


@contextmanager
def open_audio(source: AudioSource, is_live: bool = False) -> Iterator[AudioReader]:
    """Open a recording. Nothing else is opened: a playlist or a link to a URL is an error.

    With `is_live`, FFmpeg does not read seconds ahead in a pipe to study it.
    """
    place, name = source, None
    if isinstance(source, Mapping):
        place, name = source["path"] if source["bytes"] is None else io.BytesIO(source["bytes"]), source["path"]
    with open_input(place, name) as stream, errors_logged(), interrupts_kept():  # type: ignore[arg-type]
        leftovers = Leftovers(stream)
        options = {"protocol_whitelist": "none"} | (_WITHOUT_STUDY if is_live and not stream.seekable() else {})
        with av.logging.Capture() as logs:
            try:
                container = av.open(GuardedInput(stream), "r", options=options, metadata_errors="replace")
            except av.FFmpegError as error:
                reason = first_error(logs) or error.strerror
                raise ValueError(f"Cannot read {stream.label} as audio: {reason}.") from error
        with (
            container,
            closing(AudioReader(container, stream, leftovers, first_error(logs, container.format.name))) as reader,
        ):
            yield reader


def read_mono(source: AudioSource, sampling_rate: int) -> Samples:
    """`(samples,)` at `sampling_rate`, with the channels mixed down."""
    with open_audio(source) as audio:
        return soxr.resample(
            mix_down(np.concatenate(list(audio.chunks()))), audio.properties.sampling_rate, sampling_rate
        )


def mix_down(samples: Samples) -> Samples:
    """The mean of `(samples, channels)`. A channel that is wired the other way round is turned, or it would cancel."""
    if samples.shape[1] == 1 or not len(samples):
        return samples[:, 0]
    centred = samples - samples.mean(0)
    products = centred.T @ centred
    energies = products.diagonal()
    is_opposed = products[energies.argmax()] < -0.5 * np.sqrt(energies) * np.sqrt(energies.max())
    return np.where(is_opposed, -samples, samples).mean(1)


def _depth(sample_format: str, codec: str) -> str:
    if codec.startswith("pcm_f") or (codec == "wavpack" and sample_format == "flt"):
        return "float"
    if sample_format in ("s32", "s64"):
        return "32" if codec.startswith(("pcm_s32", "pcm_u32", "pcm_s64")) else "24"
    return "16"
