"""One audio track as frames, with nothing missing from it and nothing added."""

import itertools
import re
import struct
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import av
import av.logging

from ..byte_io import Input
from ..format.contents import MAX_EXPANSION, most_samples
from .tags import ends_in_tag, leading_tag_bytes, read_tags

_LOCK = threading.Lock()
_settings_before: list[tuple[int | None, bool]] = []


@contextmanager
def errors_logged() -> Iterator[None]:
    """Have PyAV pass every error on to `av.logging.Capture`. That setting is the process's, so it is put back."""
    with _LOCK:
        level = av.logging.get_level()
        _settings_before.append((level, av.logging.get_skip_repeated()))
        av.logging.set_level(max(level or 0, av.logging.ERROR))
        av.logging.set_skip_repeated(False)
    try:
        yield
    finally:
        with _LOCK:
            # Whichever reader closes last gets what the first one found.
            level, skip_repeated = _settings_before.pop()
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skip_repeated)


def first_error(logs: list[tuple[int, str, str]], author: str | None = None) -> str | None:
    """The first error among captured logs, of one demuxer or decoder if `author` names it."""
    errors = (text for level, name, text in logs if level <= av.logging.ERROR and author in (None, name))
    return next((" ".join(text.split()).rstrip(".!") for text in errors), None)


# The exact length of an MP3, and of each MP3 in a file that was joined with `cat`.
#
# An encoder adds samples at both ends, and counts them in a first frame that holds no audio: the Xing or Info header.
# FFmpeg drops those at the very start. It drops the others only in a single file that it can seek in.

# It follows a frame's empty side information. The groups are the number of frames and LAME's two counts of 12 bits.
_HEADER = re.compile(
    rb"\0(?:Xing|Info)(?<=\0{7}....)\0\0\0[\1\3\5\7\x09\x0b\x0d\x0f](.{4})(?:.{108}(?:LAME|Lav[cf]).{17}(.{3}))?",
    re.DOTALL,
)
_DECODER_DELAY = 529
# Encoders differ on whether the header counts itself, and a tag that runs into a frame can cost that frame.
_SLACK_FRAMES = 4


class _Header(NamedTuple):
    """The frames of one file, and the samples that its encoder added at its start and at its end."""

    frames: int
    delay: int
    padding: int


class Gapless:
    """Watches an input for those headers, and cuts the decoded frames to what they count."""

    def __init__(self, source: Input) -> None:
        self._ahead: dict[int, _Header] = {}
        self._header, self._position, self._has_begun = _Header(0, 0, 0), -1, False
        self._frames_left = self._skipped = self._given = 0
        source.watchers.append(self._watch)

    @property
    def is_whole(self) -> bool:
        """Whether the current file has given all the frames that it counts."""
        return self._frames_left <= _SLACK_FRAMES

    def forget(self) -> None:
        """After a seek the frames cannot be counted, so the end is left to FFmpeg."""
        self._ahead.clear()
        self._frames_left = 0

    def starts_a_file(self, packet: av.Packet) -> bool:
        """Whether a header lies in or before the next packet."""
        return any(position < (packet.pos or 0) + packet.size for position in self._ahead)

    def trim(self, packet: av.Packet, frames: list[av.AudioFrame]) -> list[av.AudioFrame]:
        """What is audio of the `frames` that the next packet decoded to."""
        while self.starts_a_file(packet):
            self._position = min(self._ahead)
            self._header, self._given = self._ahead.pop(self._position), 0
            self._frames_left, delay = self._header.frames, self._header.delay
            self._skipped = delay + _DECODER_DELAY if delay and self._has_begun else 0
        self._has_begun = True
        if self._position >= (packet.pos or 0) and packet.size:
            return []
        self._frames_left -= 1
        if self._frames_left < 0:
            return frames
        return [kept for frame in frames if (kept := self._cut(frame)) is not None]

    def _cut(self, frame: av.AudioFrame) -> av.AudioFrame | None:
        frames, delay, padding = self._header
        length = frames * (1152 if frame.sample_rate >= 32_000 else 576) - delay - padding
        start = min(self._skipped, frame.samples)
        stop = min(frame.samples, start + max(length - self._given, 0))
        self._skipped, self._given = self._skipped - start, self._given + stop - start
        if stop - start in (0, frame.samples):
            return frame if stop > start else None
        kept = av.AudioFrame.from_ndarray(frame.to_ndarray()[:, start:stop].copy(), frame.format.name, frame.layout)
        kept.sample_rate = frame.sample_rate
        return kept

    def _watch(self, position: int, data: bytes) -> None:
        for match in _HEADER.finditer(data) if b"Xing" in data or b"Info" in data else ():
            if position + match.start() > self._position:
                delay, padding = divmod(int.from_bytes(match[2] or b""), 2**12)
                self._ahead[position + match.start()] = _Header(int.from_bytes(match[1]), delay, padding)


# How the containers start that FFmpeg does not read past: WAV, RF64, W64, AIFF, CAF, MP4, ASF, FLV and TTA.
_SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"RF64....WAVE",
        rb"riff\x2e\x91\xcf\x11",
        rb"FORM....AIF[FC]",
        rb"caff\x00\x01\x00\x00",
        rb"ftyp(?<=\0\0\0.ftyp)",
        rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
        rb"FLV\x01.\0\0\0\x09",
        rb"TTA1[\1\2]\0.\0",
    )
]
# Those of a frame of MP3 or AAC, of Ogg, FLAC and Matroska are too short to search for.
_OTHER_STARTS = re.compile(rb"\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]|OggS|fLaC|\x1a\x45\xdf\xa3")
_HEAD_BYTES = 12
_MOST_BYTES_AFTER_WAV = 2**16


class Leftovers:
    """Watches all that is read from an input, because a pipe cannot be searched afterwards."""

    def __init__(self, source: Input) -> None:
        self.head, self._source = b"", source
        self._last_start = -1
        source.watchers.append(self._watch)

    def after(self, audio_end: int) -> str | None:
        """What follows the byte at which the audio ended, if that may be more audio. This reads to the end."""
        if not any(signature.search(self.head) for signature in _SIGNATURES):
            return None
        is_wav = self.head.startswith(b"RIFF")
        stated_end = max(audio_end, 8 + int.from_bytes(self.head[4:8], "little") if is_wav else 0)
        stated_end += leading_tag_bytes(self._source.read_at(stated_end, _HEAD_BYTES * 4))
        following = self._source.read_at(stated_end, _HEAD_BYTES)
        self._source.seek(audio_end)
        self._source.skip_to_end()
        is_other = any(signature.match(following) for signature in [*_SIGNATURES, _OTHER_STARTS])
        if self._last_start >= max(audio_end, 1) or (is_other and self.head[:4] in (b"RIFF", b"RF64", b"FORM")):
            return "another file follows, and files of this format cannot be joined by their bytes"
        if is_wav and self._source.tell() > stated_end + _MOST_BYTES_AFTER_WAV:
            return "more follows than its header counts, as in a WAV file of over 4 GB"
        return None

    def _watch(self, position: int, data: bytes) -> None:
        if position == 0 and len(data) > len(self.head):
            self.head = data[:_HEAD_BYTES]
        for signature in _SIGNATURES:
            for match in signature.finditer(data) if signature.search(self.head) else ():
                self._last_start = max(self._last_start, position + match.start())


# For these, FFmpeg passes on the length that the file states. For others it may estimate one from the size.
_STATE_THEIR_DURATION = ("ape", "au", "flac", "flv", "mov", "nistsphere", "tta", "wv")
# Encoders count their delay and padding in different ways.
_SLACK_SECONDS = 0.25
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_LONGEST_OGG_PAGE = 65_307
_MOST_CHUNKS = 1000


class _Chunks(NamedTuple):
    """A format that is a row of chunks, from byte `first` on. `header` is a name and a size, for `struct`."""

    first: int
    header: str
    alignment: int
    counts_header: bool = False


_CHUNKED = {
    b"RIFF": _Chunks(12, "<4sI", 2),
    b"RIFX": _Chunks(12, ">4sI", 2),
    b"FORM": _Chunks(12, ">4sI", 2),
    b"caff": _Chunks(8, ">4sQ", 1),
    b"riff": _Chunks(40, "<4s12xQ", 8, counts_header=True),
}


def why_cut_short(source: Input, container: Any, stream: Any, decoded_seconds: float) -> str | None:
    """The sign that a seekable file lacks its end, if there is one. This moves the position."""
    kind = container.format.name.partition(",")[0]
    if kind == "ogg":
        # Neither Telegram's voice messages, which name no encoder, nor FFmpeg's segments flag their last page.
        needs_flag = not read_tags(stream).get("encoder", "Lav").startswith("Lav")
        return None if _ends_with_last_page(source, needs_flag) else "its last page is missing"
    if kind in _STATE_THEIR_DURATION:
        seconds = _stated_seconds(container, stream)
        return f"it should last {seconds:.2f} s" if seconds > decoded_seconds + _SLACK_SECONDS else None
    stated, size = _stated_end(source, kind), source.size()
    # Some writers count the header as audio.
    return f"it has {size:,} of its {stated:,} bytes" if stated > size + 64 else None


def is_chained_ogg(source: Input) -> bool:
    """Whether an Ogg file's first and last pages are of different streams, as when files are joined."""
    position, tail = source.tell(), _ogg_tail(source)
    serials = source.read_at(14, 4), tail[tail.rfind(b"OggS\0") + 14 :][:4]
    source.seek(position)
    return serials[0] != serials[1]


def _stated_seconds(container: Any, stream: Any) -> float:
    if stream.duration:
        return stream.duration * float(stream.time_base)  # type: ignore[no-any-return]
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else 0.0


def _stated_end(source: Input, kind: str) -> int:
    """The byte at which the header says that the audio ends, or 0."""
    head = source.read_at(0, 2**12)
    if head[:4] in (b"RF64", b"BW64"):
        return _unless_placeholder(int.from_bytes(head[20:28], "little"))
    if kind == "asf" and (found := head.find(_ASF_FILE_PROPERTIES)) >= 0:
        is_broadcast = int.from_bytes(head[found + 88 : found + 89]) & 1
        return 0 if is_broadcast else int.from_bytes(head[found + 40 : found + 48], "little")
    if (chunks := _CHUNKED.get(head[:4])) is None:
        return 0
    position, header_size = chunks.first, struct.calcsize(chunks.header)
    for _ in range(_MOST_CHUNKS):
        if len(data := source.read_at(position, header_size + 4)) < header_size + 4:
            break
        name, size = struct.unpack_from(chunks.header, data)
        position += size + header_size * (not chunks.counts_header)
        if name in (b"data", b"SSND") or data.endswith(b"movi"):
            return _unless_placeholder(size) and position
        position += -position % chunks.alignment
    return 0


def _unless_placeholder(size: int) -> int:
    """A recorder that cannot know the size writes a number near the largest that its field holds, signed or not."""
    return 0 if size > 2**48 or min(abs(size - 2**31), abs(size - 2**32)) <= 2**24 + 2**16 else size


def _ends_with_last_page(source: Input, needs_flag: bool) -> bool:
    """Whether the last page of an Ogg file is whole, and is flagged as the last."""
    tail = _ogg_tail(source)
    if (page := tail.rfind(b"OggS\0")) < 0:
        return True  # FFmpeg has skipped much that is not Ogg, such as a tag with a picture.
    if len(header := tail[page : page + 27]) < 27:
        return False
    body = page + 27 + header[26]
    return bool(header[5] & 4 or not needs_flag) and body + sum(tail[page + 27 : body]) <= len(tail)


def _ogg_tail(source: Input) -> bytes:
    return source.read_at(max(source.size() - 2 * _LONGEST_OGG_PAGE, 0), 2 * _LONGEST_OGG_PAGE)


# Streams of bare frames. Their packets may hold tags, and their timestamps only count the packets.
_BARE_STREAMS = ("mp3", "aac", "flac")
# Timestamps are rounded, and those from a recorder's clock jitter and drift. None of that is a gap.
_LEAST_JUMP_SECONDS = 0.005
_MOST_LAG_SECONDS = 0.05
# The formats whose timestamps after a seek are right, to a sample or to Matroska's millisecond.
_SEEKABLE = {"aac", "aiff", "au", "caf", "flac", "matroska", "mov", "mp3", "nistsphere", "ogg", "w64", "wav", "wv"}
_FRAMES_TO_LOCATE = 8


class Watchers:
    """What has to see an input's bytes from the first one on, before FFmpeg has said what they are."""

    def __init__(self, source: Input) -> None:
        self.source, self.leftovers, self.gapless = source, Leftovers(source), Gapless(source)


class TrackDecoder:
    """Decodes one stream of an open container. Damage is a `ValueError` that gives its time.

    Args:
        early_complaint: What FFmpeg logged on opening, when it read the first packets. It counts if audio is missing.

    Attributes:
        seconds: How far it has come.
    """

    def __init__(self, container: Any, stream: Any, watchers: Watchers, early_complaint: str | None) -> None:
        self.container, self.stream, self.seconds = container, stream, 0.0
        self._source, self._watchers, self._early_complaint = watchers.source, watchers, early_complaint
        stream.codec_context.thread_count = 1
        if stream.codec_context.name == "flac":
            stream.codec_context.options = {"err_detect": "crccheck"}
        if (stream.codec_context.name, container.format.name) == ("alac", "caf"):
            # The last packet has its true length, and FFmpeg would cut the padding of a whole one from that.
            stream.codec_context.options = {"flags2": "+skip_manual"}

    def frames(self) -> Generator[av.AudioFrame | float, None, None]:
        """Yield the frames, and the seconds of each gap between them, such as a mute leaves."""
        return self._with_gaps(self._decoded())

    def can_seek(self) -> bool:
        """Whether the timestamps after a seek say where it has landed."""
        kind, codec = self.container.format.name.partition(",")[0], self.stream.codec_context.name
        if kind not in _SEEKABLE or not self._source.seekable():
            return False
        if kind in ("aiff", "w64", "wav"):  # A compressed block gets the time that was asked for, not its own.
            return bool(codec.startswith("pcm_"))
        return kind != "ogg" or not is_chained_ogg(self._source)

    def seek(self, seconds: float, origin: float) -> Generator[av.AudioFrame | float, None, None]:
        """As `frames`, from about this long after the timestamp `origin`. `seconds` then says exactly from where."""
        self.seconds = seconds
        # FFmpeg refuses a time past the end, and then no audio is left.
        try:
            self.container.seek(int((origin + seconds) / self.stream.time_base), stream=self.stream)
        except av.PermissionError:
            return self._with_gaps([])
        except av.FFmpegError as error:
            raise self.damage(error.strerror) from error
        self._watchers.gapless.forget()
        decoded = self._decoded()
        if first := list(itertools.islice(decoded, _FRAMES_TO_LOCATE)):
            # Vorbis stamps a frame late where its window changes size, so one frame alone does not tell.
            before = itertools.accumulate((frame.samples / frame.sample_rate for frame in first), initial=origin)
            self.seconds = min((frame.time or 0) - time for frame, time in zip(first, before, strict=False))
        return self._with_gaps(itertools.chain(first, decoded))

    def damage(self, reason: str | None) -> ValueError:
        """The error for audio that ends here for this reason."""
        if "mp4" in self.container.format.name and not self._source.seekable() and not self.seconds:
            reason = "its index is at its end, where a pipe cannot go back from. Give the file's path"
        return ValueError(f"Cannot read {self._source.label} past {self.seconds:.2f} s: {reason}.")

    def _with_gaps(self, frames: Iterable[av.AudioFrame]) -> Generator[av.AudioFrame | float, None, None]:
        # The timestamps at which the audio so far would have begun, and at which its last frame ended.
        origin, last_end, silence = None, 0.0, 0.0
        for frame in frames:
            if frame.time is not None:
                lag = frame.time - self.seconds - (origin or 0.0)
                if origin is None or lag < -_MOST_LAG_SECONDS:  # Joined files each start their own clock.
                    origin = frame.time - self.seconds
                elif lag > _MOST_LAG_SECONDS and frame.time > last_end + _LEAST_JUMP_SECONDS:
                    if self._early_complaint:
                        raise self.damage(self._early_complaint)
                    if self.container.format.name not in _BARE_STREAMS:
                        self._check_gap(lag, silence := silence + lag, frame)
                        self.seconds += lag
                        yield lag
                last_end = frame.time + frame.samples / frame.sample_rate
            self.seconds += frame.samples / frame.sample_rate
            yield frame
        self._check_whole(
            self._source.seekable() and why_cut_short(self._source, self.container, self.stream, self.seconds)
        )

    def _check_gap(self, seconds: float, all_gaps: float, frame: av.AudioFrame) -> None:
        if all_gaps * frame.sample_rate * frame.layout.nb_channels > most_samples(self._source.bytes_known):
            raise self.damage(
                f"its timestamps jump by {seconds:,.0f} s, which asks for more than {MAX_EXPANSION:,} samples of "
                "silence for each of its bytes"
            )

    def _check_whole(self, sign: str | bool | None = None) -> None:
        """A recorder that writes to a pipe states no true length, and may be stopped anywhere."""
        if self._source.seekable() and not self._watchers.gapless.is_whole:
            sign = "its header counts more frames"
        if sign:
            raise self.damage(f"it is cut short, as {sign}. To keep what is left, convert it with ffmpeg first")

    def _decoded(self) -> Iterator[av.AudioFrame]:
        codec, gapless = self.stream.codec_context.name, self._watchers.gapless
        for packet, may_fail in self._packets():
            with av.logging.Capture() as logs:
                try:
                    frames, failure = packet.decode(), None
                except av.FFmpegError as error:
                    frames, failure = [], error.strerror
            # A PCM packet can only be wrong by ending in part of a sample, as when a recorder is switched off.
            if (reason := first_error(logs) or failure) and not (codec.startswith("pcm_") or may_fail):
                raise self.damage(reason)
            if self.container.format.name == "mp3":
                if gapless.starts_a_file(packet):
                    self._check_whole()
                frames = gapless.trim(packet, frames)
            # The first packet of a Vorbis file has no audio. FFmpeg overlaps it with the file that was joined before.
            if not (codec == "vorbis" and packet.has_sidedata("new_extradata")):
                yield from frames

    def _packets(self) -> Iterator[tuple[av.Packet, bool]]:
        """The packets of audio, each with whether it may be no audio: it is padding, or a tag has run into it."""
        kind, tag_bytes, audio_end = self.container.format.name, 0, 0
        with closing(self.container.demux(self.stream)) as packets:
            while True:
                with av.logging.Capture() as logs:
                    try:
                        packet = next(packets, None)
                    except av.FFmpegError as error:
                        raise self.damage(first_error(logs) or error.strerror) from error
                if reason := first_error(logs, kind):
                    raise self.damage(reason)
                if packet is None:
                    break
                audio_end = max(audio_end, (packet.pos or 0) + packet.size)
                data = bytes(packet) if kind in _BARE_STREAMS else b""
                if data and (tag_bytes := tag_bytes or leading_tag_bytes(data)):
                    tag_bytes = max(tag_bytes - len(data), 0)
                else:
                    yield packet, ends_in_tag(data) or bool(data and not data.strip(b"\0\r\n "))
        if reason := self._watchers.leftovers.after(audio_end):
            raise self.damage(reason)
