"""The one writer of audio. FFmpeg writes the formats of `_ENCODERS`. libsndfile writes Vorbis, and its rare formats."""

import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, BinaryIO

import av
import numpy as np
import soundfile

from ..byte_io import write_all
from ..interrupts import interrupts_held
from .samples import AudioProperties, Resampler, Samples

_PCM = {"16": "pcm_s16", "24": "pcm_s24", "32": "pcm_s32", "float": "pcm_f32"}
# FFmpeg's muxer and its encoder. "le" and "be" stand for PCM of the source's depth, in that byte order.
_ENCODERS = {
    "aif": ("aiff", "be"),
    "aiff": ("aiff", "be"),
    "au": ("au", "be"),
    "caf": ("caf", "le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("opus", "libopus"),
    "rf64": ("wav", "le"),
    "w64": ("w64", "le"),
    "wav": ("wav", "le"),
}
# The others go back to write their length, and are unreadable without it.
_FOR_PIPES = ("au", "flac", "mp3", "ogg", "opus", "wav")
_MOST_CHANNELS = {"flac": 8, "mp3": 2, "opus": 8}
_MOST_BYTES = dict.fromkeys(("aif", "aiff", "wav"), 2**32 - 2**21)
_BITRATE_PER_CHANNEL = {"libmp3lame": 96_000, "libopus": 64_000}
_HIGHEST_VORBIS_RATE = 192_000
# FFmpeg's encoders take channels in this order, which is WAV's.
_SPEAKERS: tuple[str, ...] = ("FL", "FR", "FC", "LFE", "BL", "BR", "FLC", "FRC", "BC", "SL", "SR")
_SPEAKERS += ("TC", "TFL", "TFC", "TFR", "TBL", "TBC", "TBR")
_AS_BACK = {"SL": "BL", "SR": "BR"}
# In Vorbis and Opus, the number of channels says what they are and in which order.
_XIPH_LAYOUTS = {
    3: "FL+FC+FR",
    4: "FL+FR+BL+BR",
    5: "FL+FC+FR+BL+BR",
    6: "FL+FC+FR+BL+BR+LFE",
    7: "FL+FC+FR+SL+SR+BC+LFE",
    8: "FL+FC+FR+SL+SR+BL+BR+LFE",
}
# libsndfile's names for the tags that it writes, by FFmpeg's.
_LIBSNDFILE_TAGS = {name: name for name in ("title", "artist", "album", "comment", "copyright", "date", "genre")}
_LIBSNDFILE_TAGS |= {"license": "license", "track": "tracknumber", "encoded_by": "software"}
# libsndfile's Vorbis encoder overflows the stack on one long write.
_WRITE_SAMPLES = 32_768

Write = Callable[[Samples], None]


class AudioWriter:
    """Writes one recording to a binary stream, in the format `kind`, which is a suffix without its dot.

    Making one raises if the format cannot hold the recording, before anything is written.

    Args:
        name: What errors call the output.
        num_samples: Per channel, if it is known.
    """

    def __init__(
        self, stream: BinaryIO, name: str, kind: str, properties: AudioProperties, num_samples: int = 0
    ) -> None:
        self.stream = stream
        self.name = name
        self.kind = kind.lower()
        self.properties = properties
        self.is_pipe = not (hasattr(stream, "seekable") and stream.seekable())
        if self.kind not in _ENCODERS and self.kind.upper() not in soundfile.available_formats().keys() - {"RAW"}:
            raise ValueError(
                f"Cannot tell an audio format from {kind or name!r}. End the name in .wav, .flac, .ogg or .mp3, "
                "or give the format."
            )
        if self.is_pipe and self.kind not in _FOR_PIPES:
            raise ValueError(f"{kind} cannot go down a pipe. Choose from {', '.join(_FOR_PIPES)}.")
        if properties.channels > _MOST_CHANNELS.get(self.kind, properties.channels):
            raise ValueError(f"{name} cannot hold {properties.channels} channels. Choose WAV.")
        self.layout, self.order = self._channels()
        self._check_length(num_samples)
        self._written = 0

    def write(self, chunks: Iterable[Samples]) -> None:
        """Write `(samples, channels)` chunks, resampled if the format does not have their rate."""
        rate = self._rate()
        resampler = Resampler(self.properties.sampling_rate, rate, self.properties.channels)
        encoder = self._ffmpeg(rate) if self.kind in _ENCODERS else self._libsndfile(rate)
        with _held_at_both_ends(encoder) as write:
            for chunk in chunks:
                self._write_chunk(resampler.push(chunk), write)
            self._write_chunk(resampler.flush(), write)
        self.stream.flush()

    def _write_chunk(self, chunk: Samples, write: Write) -> None:
        self._check_length(self._written + len(chunk))
        for start in range(0, len(chunk), _WRITE_SAMPLES):
            samples = np.ascontiguousarray(chunk[start : start + _WRITE_SAMPLES, self.order], np.float32)
            with interrupts_held():
                write(samples)
            self._written += len(samples)

    def _check_length(self, num_samples: int) -> None:
        size = num_samples * self.properties.channels * int(_PCM[self.properties.depth][-2:]) // 8
        if not self.is_pipe and size > _MOST_BYTES.get(self.kind, size):
            raise ValueError(f"{self.name} would pass the 4 GB that its format can hold. Choose FLAC or W64.")

    def _channels(self) -> tuple[str, list[int]]:
        """The layout to give the encoder, and the order in which it takes our channels."""
        count = self.properties.channels
        is_xiph = self.kind in ("ogg", "opus")
        names = self.properties.layout.split("+") if self.properties.layout else []
        if is_xiph and count in _XIPH_LAYOUTS:
            wanted = _XIPH_LAYOUTS[count].split("+")
            # Where there is only one pair of surround channels, side and back mean the same.
            if count <= 6:
                names = [_AS_BACK.get(name, name) for name in names]
            names = names or sorted(wanted, key=_SPEAKERS.index)
            if sorted(names) != sorted(wanted):
                raise ValueError(f"{self.name} cannot hold the channels {self.properties.layout}. Choose WAV or FLAC.")
            if self.kind == "ogg":
                return "", list(map(names.index, wanted))
        is_apples = self.kind in ("aif", "aiff", "caf")
        if len(set(names) & set(_SPEAKERS)) < count or (is_apples and count > 8):
            return {1: "mono", 2: "stereo"}.get(count, f"{count} channels"), list(range(count))
        ordered = sorted(names, key=_SPEAKERS.index)
        layout = "+".join(ordered)
        # Apple's 7.1 has the side channels before the back ones, and FFmpeg does not move them.
        if is_apples and layout == "FL+FR+FC+LFE+BL+BR+SL+SR":
            ordered[4:] = ordered[6:] + ordered[4:6]
        return layout, list(map(names.index, ordered))

    def _rate(self) -> int:
        rate = self.properties.sampling_rate
        if self.kind == "ogg":
            return min(rate, _HIGHEST_VORBIS_RATE)
        rates = av.Codec(self._encoder(), "w").audio_rates if self.kind in _ENCODERS else None
        return min((each for each in rates if each >= rate), default=max(rates)) if rates else rate

    def _encoder(self) -> str:
        encoder = _ENCODERS[self.kind][1]
        return _PCM[self.properties.depth] + encoder if encoder in ("le", "be") else encoder

    @contextmanager
    def _ffmpeg(self, rate: int) -> Iterator[Write]:
        muxer = _ENCODERS[self.kind][0]
        encoder = self._encoder()
        options = {"fflags": "+bitexact"}
        if muxer == "aiff" and self.properties.tags:
            options["write_id3v2"] = "1"
        if self.kind == "rf64":
            options["rf64"] = "always"
        sink = _Sink(self.stream, self.is_pipe)

        def write(samples: Samples) -> None:
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", self.layout)
            frame.sample_rate = rate
            frame.pts = self._written
            container.mux(_encode(stream, frame))
            sink.check()

        try:
            with av.open(sink, "w", muxer, container_options=options) as container:
                container.metadata.update(self.properties.tags)
                stream: Any = container.add_stream(encoder, rate, layout=self.layout)
                if encoder == "flac":
                    stream.codec_context.format = "s16" if self.properties.depth == "16" else "s32"
                elif encoder in _BITRATE_PER_CHANNEL:
                    stream.codec_context.format = "fltp" if encoder == "libmp3lame" else "flt"
                    stream.codec_context.bit_rate = _BITRATE_PER_CHANNEL[encoder] * self.properties.channels
                yield write
                container.mux(_encode(stream, None))
        except av.FFmpegError as error:
            raise self._refusal(rate, error.strerror) from error
        sink.check()

    @contextmanager
    def _libsndfile(self, rate: int) -> Iterator[Write]:
        sink = _Sink(self.stream, self.is_pipe)

        def write(samples: Samples) -> None:
            audio.write(samples)
            sink.check()

        try:
            with soundfile.SoundFile(sink, "w", rate, self.properties.channels, format=self.kind.upper()) as audio:
                for name in _LIBSNDFILE_TAGS.keys() & self.properties.tags.keys():
                    with suppress(soundfile.LibsndfileError):  # Most of its formats have no tags.
                        setattr(audio, _LIBSNDFILE_TAGS[name], self.properties.tags[name])
                yield write
        except soundfile.LibsndfileError as error:
            raise self._refusal(rate, error.error_string) from error
        sink.check()

    def _refusal(self, rate: int, reason: str | None) -> ValueError:
        return ValueError(f"Cannot write {self.name} with {self.properties.channels} channels at {rate} Hz: {reason}")


def _encode(stream: Any, frame: av.AudioFrame | None) -> list[av.Packet]:
    packets: list[av.Packet] = stream.encode(frame)
    if stream.codec_context.name != "libmp3lame":
        return packets
    for packet in packets:
        # FFmpeg 9.1 spreads the encoder's delay over the first packets, but its MP3 header counts only the first one's.
        delay = -(packet.pts or 0)
        if delay > 0 and packet.has_sidedata("skip_samples"):
            skip = packet.get_sidedata("skip_samples")
            skip.update(struct.pack("<I", delay) + bytes(skip)[4:])
            packet.set_sidedata(skip)
    return packets


@contextmanager
def _held_at_both_ends(encoder: AbstractContextManager[Write]) -> Iterator[Write]:
    """Opening and closing an encoder write too. Between them, the audio may take long to come."""
    opened = ExitStack()
    try:
        with interrupts_held():
            write = opened.enter_context(encoder)
        yield write
    finally:
        with interrupts_held():
            opened.__exit__(*sys.exc_info())


class _Sink:
    """A stream for a C library to call. An exception cannot pass through one, so it waits here for `check`."""

    def __init__(self, stream: BinaryIO, is_pipe: bool) -> None:
        self.stream = stream
        self.is_pipe = is_pipe
        self.start = 0 if is_pipe else stream.tell()
        self.position = 0
        self.failure: BaseException | None = None

    def seekable(self) -> bool:
        return not self.is_pipe

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if not self.is_pipe:
            if whence == os.SEEK_SET:
                offset += self.start
            with self._keeping_failure():
                self.position = self.stream.seek(offset, whence) - self.start
        return self.position

    def write(self, data: bytes) -> int:
        with self._keeping_failure():
            if self.failure is None:
                write_all(self.stream, data)
        self.position += len(data)
        return len(data)

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Ctrl-C too.
            self.failure = self.failure or error
