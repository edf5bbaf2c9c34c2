"""Tags in the middle of a stream, as `cat` leaves them between MP3s. FFmpeg hands them to the decoder as packets."""

_ID3V1_BYTES = 128
_APE_BYTES = 32
_APE_IS_HEADER = 0x20


def leading_tag_bytes(packet: bytes) -> int:
    """How many bytes of tags start at the start of `packet`. With a picture in them, they run on past its end."""
    size = 0
    while True:
        rest = packet[size : size + _APE_BYTES]
        if rest.startswith(b"ID3") and len(rest) >= 10:
            size += 10 + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(reversed(rest[6:10])))
        elif rest.startswith(b"APETAGEX") and len(rest) == _APE_BYTES:
            size += _APE_BYTES + int.from_bytes(rest[12:16], "little") * bool(rest[23] & _APE_IS_HEADER)
        elif rest.startswith(b"TAG"):
            size += _ID3V1_BYTES
        elif rest.startswith(b"LYRICSBEGIN"):
            return len(packet)
        else:
            return size


def ends_in_tag(packet: bytes) -> bool:
    """Whether a tag follows the audio in `packet`."""
    return packet[-_ID3V1_BYTES:].startswith(b"TAG") or packet[-_APE_BYTES:].startswith(b"APETAGEX")
