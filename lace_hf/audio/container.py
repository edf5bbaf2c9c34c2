"""FFmpeg's containers, and the signs that one holds less audio than it states, or more than FFmpeg has read."""

import os
import re
from types import SimpleNamespace
from typing import Any

import av
import av.logging
import soundfile

from ..byte_io import Input
from .tags import leading_tag_bytes, read_tags

_NO_READ_AHEAD = {"probesize": "32", "max_probe_packets": "1"}

# Encoders count their delay and padding in different ways, and some writers count the header as audio.
_SLACK_SECONDS = 0.25
_SLACK_BYTES = 64
_ROUNDING_SECONDS = 0.005
# How libsndfile's log gives the size that a header states and, if that is another, the size that the file has.
_LOGGED_SIZE = r"^ *(?:{}) *: (\d+)(?: \(should be (\d+)\))?"
_SIZE_FIELDS = {"WAV": "RIF[FX]|data", "WAVEX": "RIF[FX]|data", "RF64": "Riff size", "W64": "riff", "AIFF": "FORM|SSND"}
# FFmpeg writes this as the length of an AVI file that goes down a pipe.
_UNKNOWN_AVI_LENGTH = 2**30

_OGG_PAGE = b"OggS\0"
_OGG_SERIAL = slice(14, 18)
_OGG_HEADER_BYTES = 27
_LONGEST_OGG_PAGE = 65_307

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
_SHORT_SIGNATURES = re.compile(rb"\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]|OggS|fLaC|\x1a\x45\xdf\xa3")
_SIGNATURE_BYTES = 12
_MOST_BYTES_AFTER_WAV = 2**16
_CHUNK = 2**16


def open_container(file: Any, reads_ahead: bool, kind: str | None = None) -> Any:
    """Open a file object, and nothing that it refers to. With `reads_ahead`, FFmpeg studies its first seconds."""
    options = {"protocol_whitelist": "none"} | ({} if reads_ahead else _NO_READ_AHEAD)
    try:
        return av.open(file, "r", kind, options, metadata_errors="surrogateescape")  # type: ignore[call-overload]
    except TypeError:  # PyAV 19 always reads tags that way, and has no keyword for it.
        return av.open(file, "r", kind, options)


def format_of(container: Any) -> str:
    """The first of FFmpeg's names for a container's format, such as `mov` for MP4."""
    return str(container.format.name).partition(",")[0]


def why_cut_short(source: Input, container: Any, stream: Any, decoded_seconds: float) -> str | None:
    """The sign that a file lacks its end, if there is one. This moves the position."""
    if not source.seekable():  # A recorder that writes to a pipe states no true length, and may stop anywhere.
        return None
    kind = format_of(container)
    if kind == "ogg":
        return None if _has_last_page(source, stream) else "its last page is missing"
    if kind in ("aiff", "w64", "wav") and (sizes := _sizes_by_libsndfile(source)):
        stated, found = sizes
        is_cut = stated > found + _SLACK_BYTES and not _is_placeholder(stated)
        return f"it lacks {stated - found:,} bytes" if is_cut else None
    seconds = _stated_seconds(source, container, stream)
    is_exact = kind == "caf" and stream.codec_context.name.startswith("pcm_")
    slack = _ROUNDING_SECONDS if is_exact else _SLACK_SECONDS
    return f"it should last {seconds:.2f} s" if seconds > decoded_seconds + slack else None


def _sizes_by_libsndfile(source: Input) -> tuple[int, int] | None:
    """The bytes that the header states, and those that are there. None if libsndfile does not know the codec."""
    source.seek(0)
    try:
        with soundfile.SoundFile(source) as audio:
            fields = _SIZE_FIELDS.get(audio.format)
            sizes = re.findall(_LOGGED_SIZE.format(fields), audio.extra_info, re.MULTILINE)
    except soundfile.LibsndfileError:
        return None
    if not fields or not sizes:
        return None
    # The size of the audio follows that of the whole file, unless long tags have filled the log.
    stated, found = sizes[-1]
    return int(stated), int(found or stated)


def _is_placeholder(size: int) -> bool:
    """A recorder that cannot know the size writes a number near the largest that its field holds, signed or not."""
    return size > 2**48 or min(abs(size - 2**31), abs(size - 2**32)) <= 2**24 + 2**16


def _stated_seconds(source: Input, container: Any, stream: Any) -> float:
    """The length that the file states, or 0. What FFmpeg estimates from the size does not count."""
    kind = format_of(container)
    if kind in ("ape", "au", "flac", "flv", "mov", "nistsphere", "tta", "wv"):
        return _duration(container, stream)
    if kind in ("avi", "caf") and stream.frames != _UNKNOWN_AVI_LENGTH:
        return float(stream.frames * stream.time_base)
    if kind not in ("aiff", "asf", "mp3", "wav"):
        return 0.0
    seconds = _seconds_in_header(source, kind, stream.index)
    # ASF states one length for all streams, and the pictures may outlast the sound. Then only the size can tell.
    if kind == "asf" and container.streams.video and seconds == _duration(container, stream):
        return 0.0
    return seconds


def _seconds_in_header(source: Input, kind: str, index: int) -> float:
    """FFmpeg replaces a length that is missing, or does not fit the file's size, by an estimate. So it gets no size."""
    # Where the size is unknown, FFmpeg skips an MP3's header. From an empty file it can estimate nothing either.
    end = 0 if kind == "mp3" else -1

    def seek(offset: int, whence: int) -> int:
        return end if whence == os.SEEK_END else source.seek(offset, whence)

    source.seek(0)
    file = SimpleNamespace(read=source.read, seek=seek, tell=source.tell)
    with av.logging.Capture(), open_container(file, reads_ahead=False, kind=kind) as container:
        return _duration(container, container.streams[index])


def _duration(container: Any, stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration and len(container.streams) == 1 else 0.0


def is_chained_ogg(source: Input) -> bool:
    """Whether an Ogg file's first and last pages are of different streams, as when files are joined."""
    position = source.tell()
    is_chained = source.read_at(0, _OGG_HEADER_BYTES)[_OGG_SERIAL] != _last_page(source)[_OGG_SERIAL]
    source.seek(position)
    return is_chained


def _has_last_page(source: Input, stream: Any) -> bool:
    """Ogg states no length, and neither library says whether the last page is whole."""
    page = _last_page(source)
    if not page:  # FFmpeg has skipped much that is not Ogg, such as a tag with a picture.
        return True
    if len(page) < _OGG_HEADER_BYTES:
        return False
    body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    is_whole = body + sum(page[_OGG_HEADER_BYTES:body]) <= len(page)
    is_flagged_as_last = bool(page[5] & 4)
    # Neither Telegram's voice messages, which name no encoder, nor FFmpeg's segments have that flag.
    needs_no_flag = read_tags(stream).get("encoder", "Lav").startswith("Lav")
    return is_whole and (is_flagged_as_last or needs_no_flag)


def _last_page(source: Input) -> bytes:
    tail = source.read_at(max(source.size() - 2 * _LONGEST_OGG_PAGE, 0), 2 * _LONGEST_OGG_PAGE)
    start = tail.rfind(_OGG_PAGE)
    return tail[start:] if start >= 0 else b""


class JoinDetector:
    """Finds audio after the point where FFmpeg stops. FFmpeg reads through it, as a pipe cannot be searched later.

    Attributes:
        head: The input's first bytes.
    """

    def __init__(self, source: Input) -> None:
        self.head = source.read_at(0, _SIGNATURE_BYTES)
        source.seek(0)
        self._source = source
        self._overlap = b""
        self._last_start = 0

    def read(self, size: int) -> bytes:
        """As `Input.read`."""
        data = self._source.read(size)
        if not self._source.seekable():
            self.head += data[: _SIGNATURE_BYTES - len(self.head)]
            self._search(data)
        return data

    def why_unread(self, audio_end: int) -> str | None:
        """What follows the byte at which the audio ended, if that may be more audio. This reads to the end."""
        if self._signature() is None:
            return None
        source = self._source
        is_wav = self.head.startswith(b"RIFF")
        file_end = max(audio_end, 8 + int.from_bytes(self.head[4:8], "little")) if is_wav else audio_end
        file_end += leading_tag_bytes(source.read_at(file_end, 4 * _SIGNATURE_BYTES))
        following = source.read_at(file_end, _SIGNATURE_BYTES)
        ends_at_known_place = self.head.startswith((b"RIFF", b"RF64", b"FORM"))
        has_other = ends_at_known_place and any(each.match(following) for each in [*_SIGNATURES, _SHORT_SIGNATURES])

        source.seek(audio_end)
        while data := source.read(_CHUNK):
            self._search(data)
        if has_other or self._last_start >= max(audio_end, 1):
            return "another file follows, and files of this format cannot be joined by their bytes"
        if is_wav and source.tell() > file_end + _MOST_BYTES_AFTER_WAV:
            return "more follows than its header counts, as in a WAV file of over 4 GB"
        return None

    def _signature(self) -> re.Pattern[bytes] | None:
        return next((each for each in _SIGNATURES if each.search(self.head)), None)

    def _search(self, data: bytes) -> None:
        """Note where a file of this format starts in the bytes that were just read."""
        seen = self._overlap + data
        self._overlap = seen[-_SIGNATURE_BYTES:]
        if signature := self._signature():
            for match in signature.finditer(seen):
                self._last_start = self._source.tell() - len(seen) + match.start()
