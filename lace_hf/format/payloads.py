"""What the records of versions 2 and 3 hold. Unpacking a payload that makes no sense is a `ValueError`."""

import json
from collections.abc import Mapping

import numpy as np

from .bits import Ends, Fields, bit_width, number, pack, pack_ends, packed_size, sized, text, unpack, unpack_ends
from .contents import DEPTHS, MAX_GAIN, NO_CODE, STEREO_BANDS, Block, Header, StereoParameters, Trailer

VERSIONS = (2, 3)

_FINGERPRINT_BYTES = 12
_ANOTHER_GAIN = 0x80
_MOST_SETTINGS_BYTES = 2**16
_NUMBERS = (
    "sampling_rate",
    "channels",
    "model_sampling_rate",
    "hop_length",
    "codebook_size",
    "num_quantizers",
    "max_duration",
    "layerwise",
    "chunk_frames",
)


def version_of(header: Header) -> int:
    """The oldest that can hold such a file."""
    return 3 if header.has_gains else 2


def pack_header(header: Header) -> bytes:
    numbers = [version_of(header), *(int(getattr(header, name)) for name in _NUMBERS), DEPTHS.index(header.depth)]
    names = bytes.fromhex(header.fingerprint) + text(header.model) + text(header.layout)
    return b"".join(map(number, numbers)) + names + sized(b"".join(map(bytes, header.pairs)))


def unpack_header(payload: bytes) -> Header:
    fields = Fields(payload)
    version = fields.number()
    if version not in VERSIONS:
        raise ValueError(f"It has format version {version}, which needs a newer lace-hf.")
    numbers = {name: fields.number() for name in _NUMBERS} | {"has_gains": version == 3}
    depth = fields.number()
    if depth >= len(DEPTHS):
        raise ValueError(f"There is no sample depth number {depth}.")
    fingerprint = fields.take(_FINGERPRINT_BYTES).hex()
    model = fields.text()
    layout = fields.text()
    paired = fields.sized()[:256]
    pairs = tuple(zip(paired[::2], paired[1::2], strict=True))
    return Header(**numbers, fingerprint=fingerprint, model=model, layout=layout, depth=DEPTHS[depth], pairs=pairs)  # type: ignore[arg-type]


def pack_tags(tags: Mapping[str, str]) -> bytes:
    return b"".join(text(name) + text(value) for name, value in tags.items())


def unpack_tags(payload: bytes) -> dict[str, str]:
    fields = Fields(payload)
    tags = {}
    while fields.left:
        name = fields.text()
        tags[name] = fields.text()
    return tags


def pack_trailer(trailer: Trailer) -> bytes:
    settings = json.dumps(trailer.settings, separators=(",", ":"))
    return number(trailer.num_samples) + sized(bytes.fromhex(trailer.source_hash)) + text(settings)


def unpack_trailer(payload: bytes) -> Trailer:
    fields = Fields(payload[:_MOST_SETTINGS_BYTES])
    num_samples = fields.number()
    source_hash = fields.sized().hex()
    try:
        settings = json.loads(fields.text())
    except RecursionError as error:
        raise ValueError("the settings are nested too deeply") from error
    if not isinstance(settings, dict):
        raise ValueError("the settings are not a JSON object")
    return Trailer(num_samples, source_hash, settings)


def pack_block(block: Block, header: Header) -> bytes:
    is_coded = block.codes[:, 0, 0] != NO_CODE
    codes = block.codes[is_coded]
    ends = block.ends[is_coded]
    return b"".join(
        [
            number(block.start),
            number(block.stop - block.start),
            np.packbits(is_coded).tobytes() if header.channels > 1 else b"",
            *(_pack_stereo(changes) for changes in block.stereo),
            *(map(_pack_gains, block.gains[is_coded]) if block.gains is not None else ()),
            sized(pack_ends(ends if header.layerwise else ends[:, :1], header.max_duration)),
            pack(codes[_starts(ends)], bit_width(header.codebook_size)),
        ]
    )


def unpack_block(payload: bytes, header: Header) -> Block:
    fields = Fields(payload)
    code_bits = bit_width(header.codebook_size)
    start = fields.number()
    num_frames = fields.number()
    if not 1 <= num_frames <= header.max_block_frames or header.samples_of(start) > 2**48:
        raise ValueError("its place or its length is impossible")
    is_coded = np.ones(1, bool)
    if header.channels > 1:
        is_coded = unpack(fields.take(packed_size(header.channels, 1)), header.channels, 1).astype(bool)
    stereo = tuple(_unpack_stereo(fields, num_frames) for _ in header.pairs)
    gains = None
    if header.has_gains:
        gains = np.zeros((header.channels, num_frames), np.int64)
        for stream in np.flatnonzero(is_coded):
            gains[stream] = _unpack_gains(fields, num_frames)
    packed_ends = fields.sized()
    shape = (int(is_coded.sum()), header.num_quantizers, num_frames)
    # This comes before any work that the numbers alone could ask for.
    fewest_codes = shape[0] * shape[1] * -(-num_frames // header.max_duration)
    if not 0 < packed_size(fewest_codes, code_bits) <= fields.left:
        raise ValueError("it has too few codes")

    stored_shape = shape if header.layerwise else (shape[0], 1, num_frames)
    ends = np.broadcast_to(unpack_ends(packed_ends, stored_shape, header.max_duration), shape)
    starts = _starts(ends)
    count = int(starts.sum())
    if packed_size(count, code_bits) != fields.left:
        raise ValueError("its codes do not fit its durations")
    codes = unpack(fields.take(fields.left), count, code_bits)
    if codes.max() >= header.codebook_size:
        raise ValueError("a code is outside the codebook")
    whole = (header.channels, *shape[1:])
    block = Block(start, np.full(whole, NO_CODE), np.zeros(whole, bool), stereo, gains)
    block.codes[is_coded] = codes[starts.cumsum() - 1].reshape(shape)
    block.ends[is_coded] = ends
    return block


def _starts(ends: Ends) -> Ends:
    """True where a code is stored. A block repeats the code of a segment that runs into it, and so stands alone."""
    return np.concatenate([np.ones_like(ends[..., :1]), ends[..., :-1]], -1)


def _pack_stereo(changes: tuple[StereoParameters, ...]) -> bytes:
    rows = (number(each.frame) + each.delay.to_bytes(1, signed=True) + each.angles + each.phases for each in changes)
    return number(len(changes)) + b"".join(rows)


def _unpack_stereo(fields: Fields, num_frames: int) -> tuple[StereoParameters, ...]:
    changes: list[StereoParameters] = []
    for _ in range(fields.number()):
        frame = fields.number()
        delay = int.from_bytes(fields.take(1), signed=True)
        is_in_order = changes[-1].frame < frame < num_frames if changes else frame == 0
        if not is_in_order:
            raise ValueError("its stereo parameters are out of order")
        changes.append(StereoParameters(frame, delay, fields.take(STEREO_BANDS), fields.take(STEREO_BANDS)))
    return tuple(changes)


def _pack_gains(gains: np.ndarray) -> bytes:
    """Each run of one gain is a byte. Unless it is the last, its top bit is set and its length follows."""
    stops = np.flatnonzero(np.diff(gains)) + 1
    runs = zip(gains[stops - 1].tolist(), np.diff(stops, prepend=0).tolist(), strict=True)
    return b"".join(bytes([gain | _ANOTHER_GAIN]) + number(length) for gain, length in runs) + bytes([gains[-1]])


def _unpack_gains(fields: Fields, num_frames: int) -> np.ndarray:
    gains = np.empty(num_frames, np.int64)
    start = 0
    while start < num_frames:
        (byte,) = fields.take(1)
        gain = byte & ~_ANOTHER_GAIN
        is_last = not byte & _ANOTHER_GAIN
        stop = num_frames if is_last else start + fields.number()
        if gain > MAX_GAIN or not (is_last or start < stop < num_frames):
            raise ValueError("its gains are impossible")
        gains[start:stop] = gain
        start = stop
    return gains
