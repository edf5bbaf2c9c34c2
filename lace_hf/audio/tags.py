"""A recording's tags: as text, and as bytes after or between MP3 frames, which FFmpeg takes for packets."""

from collections.abc import Mapping
from typing import Any

# These describe a container or its encoder, and would be wrong in another file.
_TECHNICAL = frozenset(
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
# Parts of the names of tags that say where a recording was made, such as `location-eng`, `recording_location` and
# `com.apple.quicktime.location.iso6709`. An XMP packet is a whole set of tags, with a camera's GPS position among them.
_OF_A_PLACE = ("location", "gps", "latitude", "longitude", "xmp")
# FFmpeg leaves the bytes of ID3v1 and RIFF tags as they are, and those that are not UTF-8 arrive as surrogates. Such
# tags are in Latin-1, or in Windows' extension of it.
_LATIN_1 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(0x80, 0x100)}
_ID3V1_BYTES = 128
_APE_BYTES = 32
_APE_IS_HEADER = 0x20


def read_tags(*owners: Any) -> dict[str, str]:
    """The tags of PyAV's streams or containers, by their names in lower case. A later owner's win."""
    pairs = (pair for owner in owners for pair in owner.metadata.items())
    return {name.translate(_LATIN_1).lower(): value.translate(_LATIN_1) for name, value in pairs}


def without_technical(tags: dict[str, str]) -> dict[str, str]:
    """The tags that describe the recording, and so still hold for a copy in another format."""
    return {name: value for name, value in tags.items() if name not in _TECHNICAL and value != "und"}


def without_location(tags: Mapping[str, str]) -> dict[str, str]:
    """The tags that do not give away where the recording was made."""
    return {name: value for name, value in tags.items() if not any(part in name.lower() for part in _OF_A_PLACE)}


def leading_tag_bytes(packet: bytes) -> int:
    """How many bytes of tags start at the start of `packet`. With a picture in them, they run on past its end."""
    size = 0
    while True:
        head = packet[size : size + _APE_BYTES]
        if head.startswith(b"ID3") and len(head) >= 10:
            size += 10 + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(reversed(head[6:10])))
        elif head.startswith(b"APETAGEX") and len(head) == _APE_BYTES:
            size += _APE_BYTES
            if head[23] & _APE_IS_HEADER:
                size += int.from_bytes(head[12:16], "little")
        elif head.startswith(b"TAG"):
            size += _ID3V1_BYTES
        elif head.startswith(b"LYRICSBEGIN"):
            return len(packet)
        else:
            return size


def ends_in_tag(packet: bytes) -> bool:
    """Whether a tag follows the audio in `packet`."""
    return packet[-_ID3V1_BYTES:].startswith(b"TAG") or packet[-_APE_BYTES:].startswith(b"APETAGEX")
