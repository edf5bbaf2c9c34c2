"""One audio track as FFmpeg's frames, with its gaps. Whatever FFmpeg cannot decode is an error."""

import itertools
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av
import av.logging

from ..byte_io import Input
from ..format.contents import MAX_EXPANSION, most_samples
from ..utils import printable
from .container import JoinDetector, format_of, is_chained_ogg, open_container, why_cut_short
from .tags import ends_in_tag, leading_tag_bytes, read_tags, without_technical

Frames = Generator[av.AudioFrame | float, None, None]
"""Frames, and the seconds of each gap between them, such as a mute leaves."""

# Streams of bare frames. Their packets may hold tags, and their timestamps only count the packets.
_BARE_STREAMS = ("mp3", "aac", "flac")
# Timestamps are rounded, and those from a recorder's clock jitter and drift. None of that is a gap.
_LEAST_JUMP_SECONDS = 0.005
_MOST_LAG_SECONDS = 0.05
# The formats whose timestamps after a seek are right, to a sample or to Matroska's millisecond.
_SEEKABLE = {"aac", "aiff", "au", "caf", "flac", "matroska", "mov", "mp3", "nistsphere", "ogg", "w64", "wav", "wv"}
_FRAMES_TO_LOCATE = 8

_LOG_LOCK = threading.Lock()
_earlier_log_settings: list[tuple[int | None, bool]] = []


class NoAudioStreamError(ValueError):
    """The file opens but has no audio stream, as with a picture or a silent film."""


class TrackError(ValueError):
    """The file has audio, but it is not clear which of its tracks is meant."""


@contextmanager
def open_track(source: Input, track: int | None, is_streaming: bool) -> Iterator["TrackDecoder"]:
    """Open one audio track. The arguments are those of `open_audio`."""
    joins = JoinDetector(source)
    with _errors_logged():
        with av.logging.Capture() as logs:
            try:
                container = _open(source, joins, is_streaming)
            except av.FFmpegError as error:
                reason = _first_error(logs) or error.strerror
                raise ValueError(f"Cannot read {source.label} as audio: {reason}.") from error
        with container:
            stream = _choose_track(container, track, source.label)
            yield TrackDecoder(source, container, stream, joins, _first_error(logs, container.format.name))


class TrackDecoder:
    """Decodes one stream of an open container. Damage is a `ValueError` that gives its time.

    Args:
        opening_error: What FFmpeg logged on opening, when it read the first packets. It counts if audio is missing.

    Attributes:
        format, codec: FFmpeg's names for them.
        seconds: How far it has come.
    """

    def __init__(
        self, source: Input, container: Any, stream: Any, joins: JoinDetector, opening_error: str | None
    ) -> None:
        self.source = source
        self.container = container
        self.stream = stream
        self.format = format_of(container)
        self.codec: str = stream.codec_context.name
        self.seconds = 0.0
        self._joins = joins
        self._opening_error = opening_error

        stream.codec_context.thread_count = 1
        if self.codec == "flac":
            stream.codec_context.options = {"err_detect": "crccheck"}
        if self.codec == "alac" and self.format == "caf":
            # The last packet has its true length, and FFmpeg would cut the padding of a whole one from that.
            stream.codec_context.options = {"flags2": "+skip_manual"}

    @property
    def starts_as_audio(self) -> bool:
        """False where FFmpeg had to search other bytes for frames of MP3 or AAC."""
        return self.format not in ("mp3", "aac") or self._joins.head.startswith((b"ID3", b"\xff"))

    def frames(self) -> Frames:
        """Yield the whole track."""
        return self._with_gaps(self._decoded())

    def can_seek(self) -> bool:
        """Whether the timestamps after a seek say where it has landed."""
        if self.format not in _SEEKABLE or not self.source.seekable():
            return False
        if self.format in ("aiff", "w64", "wav"):  # A compressed block gets the time that was asked for, not its own.
            return self.codec.startswith("pcm_")
        return self.format != "ogg" or not is_chained_ogg(self.source)

    def seek(self, seconds: float, origin: float) -> Frames:
        """As `frames`, from about this long after the timestamp `origin`. `seconds` then says exactly from where."""
        self.seconds = seconds
        try:
            self.container.seek(int((origin + seconds) / self.stream.time_base), stream=self.stream)
        except av.PermissionError:  # FFmpeg refuses a time past the end, and then no audio is left.
            return self._with_gaps([])
        except av.FFmpegError as error:
            raise self._damage(error.strerror) from error
        decoded = self._decoded()
        if first := list(itertools.islice(decoded, _FRAMES_TO_LOCATE)):
            # Vorbis stamps a frame late where its window changes size, so one frame alone does not tell.
            offsets = itertools.accumulate(map(_duration, first), initial=origin)
            self.seconds = min((frame.time or 0) - offset for frame, offset in zip(first, offsets, strict=False))
        return self._with_gaps(itertools.chain(first, decoded))

    def _with_gaps(self, frames: Iterable[av.AudioFrame]) -> Frames:
        origin = None  # The timestamp at which the audio so far would have begun.
        last_end = 0.0
        silence = 0.0
        for frame in frames:
            if frame.time is not None:
                lag = frame.time - self.seconds - (origin or 0.0)
                if origin is None or lag < -_MOST_LAG_SECONDS:  # Joined files each start their own clock.
                    origin = frame.time - self.seconds
                elif lag > _MOST_LAG_SECONDS and frame.time > last_end + _LEAST_JUMP_SECONDS:
                    if self._opening_error:
                        raise self._damage(self._opening_error)
                    if self.format not in _BARE_STREAMS:
                        silence += lag
                        self._check_gap(lag, silence, frame)
                        self.seconds += lag
                        yield lag
                last_end = frame.time + _duration(frame)
            self.seconds += _duration(frame)
            yield frame
        if sign := why_cut_short(self.source, self.container, self.stream, self.seconds):
            raise self._damage(f"it is cut short, as {sign}. To keep what is left, convert it with ffmpeg first")

    def _check_gap(self, seconds: float, all_gaps: float, frame: av.AudioFrame) -> None:
        if all_gaps * frame.sample_rate * frame.layout.nb_channels > most_samples(self.source.bytes_known):
            raise self._damage(
                f"its timestamps jump by {seconds:,.0f} s, which asks for more than {MAX_EXPANSION:,} samples of "
                "silence for each of its bytes"
            )

    def _decoded(self) -> Iterator[av.AudioFrame]:
        for packet in self._without_tags(self._packets()):
            frames: list[av.AudioFrame] = []
            failure = None
            with av.logging.Capture() as logs:
                try:
                    frames = packet.decode()
                except av.FFmpegError as error:
                    failure = error.strerror
            reason = _first_error(logs) or failure
            if reason and not self._may_fail(packet):
                raise self._damage(reason)
            # The first packet of a Vorbis file has no audio. FFmpeg overlaps it with the file that was joined before.
            if not (self.codec == "vorbis" and packet.has_sidedata("new_extradata")):
                yield from frames

    def _may_fail(self, packet: av.Packet) -> bool:
        """Whether an error in this packet costs no audio."""
        if self.codec.startswith("pcm_"):  # It ends in part of a sample, as when a recorder is switched off.
            return True
        data = bytes(packet)
        is_padding = bool(data) and not data.strip(b"\0\r\n ")
        return self.format in _BARE_STREAMS and (is_padding or ends_in_tag(data))

    def _without_tags(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """FFmpeg takes the tags after or between bare frames for packets."""
        tag_bytes = 0
        for packet in packets:
            if self.format in _BARE_STREAMS and not tag_bytes:
                tag_bytes = leading_tag_bytes(bytes(packet))
            if tag_bytes and packet.size:
                tag_bytes = max(tag_bytes - packet.size, 0)
            else:
                yield packet

    def _packets(self) -> Iterator[av.Packet]:
        demuxer = self.container.format.name
        audio_end = 0
        with closing(self.container.demux(self.stream)) as packets:
            while True:
                with av.logging.Capture() as logs:
                    try:
                        packet = next(packets, None)
                    except av.FFmpegError as error:
                        raise self._damage(_first_error(logs) or error.strerror) from error
                if reason := _first_error(logs, demuxer):
                    raise self._damage(reason)
                if packet is None:
                    break
                audio_end = max(audio_end, (packet.pos or 0) + packet.size)
                yield packet
        if reason := self._joins.why_unread(audio_end):
            raise self._damage(reason)

    def _damage(self, reason: str | None) -> ValueError:
        """The error for audio that ends here for this reason."""
        if self.format == "mov" and not self.source.seekable() and not self.seconds:
            reason = "its index is at its end, where a pipe cannot go back from. Give the file's path"
        return ValueError(f"Cannot read {self.source.label} past {self.seconds:.2f} s: {reason}.")


def _duration(frame: av.AudioFrame) -> float:
    return frame.samples / frame.sample_rate


def _open(source: Input, joins: JoinDetector, is_streaming: bool) -> Any:
    # FFmpeg knows a few formats by their suffix alone.
    name = "input" + Path(source.label).suffix.encode("ascii", "ignore").decode()
    file: Any = SimpleNamespace(
        name=name, read=joins.read, seek=source.seek, tell=source.tell, seekable=source.seekable
    )
    return open_container(file, reads_ahead=source.seekable() or not is_streaming)


def _choose_track(container: Any, track: int | None, name: str) -> Any:
    """Nothing in a file says which track holds the speech: a screen recorder's first is often the silent desktop."""
    streams = dict(enumerate(container.streams.audio, 1))
    if not streams:
        raise NoAudioStreamError(f"{name} has no audio stream.")
    readable = {number: stream for number, stream in streams.items() if stream.codec_context is not None}
    if not readable or (track in streams and track not in readable):
        raise ValueError(f"Cannot read {name} as audio: FFmpeg has no decoder for its codec.")
    if track in readable or (track is None and len(readable) == 1):
        return readable[track or min(readable)]
    listed = ", ".join(f"{number} ({_describe(stream)})" for number, stream in readable.items())
    if track is not None:
        raise TrackError(f"{name} has no audio track {track!r}. Choose from {listed}.")
    raise TrackError(
        f"{name} has {len(readable)} audio tracks: {listed}. Choose one with `lace encode --track N` (in Python, "
        "track=N). For another command, first copy it to a file of its own."
    )


def _describe(stream: Any) -> str:
    tags = without_technical(read_tags(stream))
    facts = [tags.get("title"), tags.get("language"), stream.codec_context.name, stream.codec_context.layout.name]
    return printable(", ".join(filter(None, facts)))


@contextmanager
def _errors_logged() -> Iterator[None]:
    """Have PyAV pass every error on to `av.logging.Capture`. That setting is the process's, so it is put back."""
    with _LOG_LOCK:
        level = av.logging.get_level()
        _earlier_log_settings.append((level, av.logging.get_skip_repeated()))
        av.logging.set_level(max(level or 0, av.logging.ERROR))
        av.logging.set_skip_repeated(False)
    try:
        yield
    finally:
        with _LOG_LOCK:
            # Whichever reader closes last gets what the first one found.
            level, skip_repeated = _earlier_log_settings.pop()
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skip_repeated)


def _first_error(logs: list[tuple[int, str, str]], author: str | None = None) -> str | None:
    """The first error among captured logs, of one demuxer or decoder if `author` names it."""
    for level, name, text in logs:
        if level <= av.logging.ERROR and author in (None, name):
            return " ".join(text.split()).rstrip(".!")
    return None
