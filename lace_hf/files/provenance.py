"""Whether an output that exists is the one that a command would write."""

import hashlib
from pathlib import Path

from ..audio import open_audio
from ..audio.tags import without_location
from ..codec.modeling_lace_codec import LaceCodecModel
from ..format import Header, LaceReader
from ..quantization.options import Options
from ..utils.streams import hash_file, open_input
from .describing import describe_file, known_fault
from .encoding import settings_for
from .marks import State, read_mark
from .timeline import Request

# lace-small had 24 `phase_iterations` in 0.2, and so another digest. It gave the same tokens, and audio as good.
_DIGESTS_IN_0_2 = {"7013e366": "b2a4e7d8"}
_HAS_LOCATION = "says where it was recorded, and --keep-location was not given"


def read_header(path: Path) -> Header:
    """The header of a .lace file."""
    with open_input(path) as stream:
        return LaceReader(stream, stream.label).header


def why_encode_again(
    target: Path,
    source: Path,
    codec: LaceCodecModel,
    options: Options,
    chunk_frames: int,
    track: int | None,
    keep_location: bool,
) -> str | None:
    """None if `target` is a whole .lace file of this very source, with this model and these options."""
    try:
        facts = describe_file(target)
    except ValueError:
        return "is not a whole .lace file"
    if not facts["source_hash"]:
        return "is of format version 1, which does not record its source"
    if facts["source_hash"] != hash_file(source):
        return "was made from other audio"
    settings = facts["settings"]
    if fault := known_fault(settings):
        return fault
    if not keep_location and facts["tags"] != without_location(facts["tags"]):
        return _HAS_LOCATION
    expected = settings_for(codec, options, track, keep_location)
    # Before 0.4, a file stored the decoding digest.
    if settings.get("weights") in _decoding_digests(codec):
        settings["weights"] = expected["weights"]
    if facts["fingerprint"] not in codec.fingerprints() or settings.get("weights") != expected["weights"]:
        return "was made with another model"
    wanted = vars(options) | {"chunk_frames": chunk_frames, "has_gains": options.normalize}
    if settings != expected or any(facts.get(name, value) != value for name, value in wanted.items()):
        return "was made with other settings"
    return None


def decoding_marks(source: Path, codec: LaceCodecModel, request: Request) -> list[str]:
    """The name for the bytes of a .lace file together with how they are decoded, and then any older name for that."""
    source_hash = hash_file(source)
    settings: list[object] = [float(codec.config.texture), float(request.start), request.end]
    if request.keep_location:
        settings.append("keep_location")
    facts = [(source_hash, digest, *settings) for digest in _decoding_digests(codec)]
    return [hashlib.blake2b(repr(each).encode(), digest_size=8).hexdigest() for each in facts]


def why_decode_again(target: Path, source: Path, marks: list[str], keep_location: bool) -> str | None:
    """None if `target` is whole and has such a mark. One that must never be replaced is a `FileExistsError`."""
    found, state = read_mark(target)
    if state is State.FOREIGN:
        what = "has been edited" if found else "was not written by this command"
        raise FileExistsError(f"{target} {what}, so it stays. Move it, or choose another folder.")
    if state is State.CUT_SHORT:
        fault = "is not whole"
    elif found not in marks:
        fault = "was decoded from another file, or with other settings"
    elif not keep_location and _has_location(target):  # Releases before 0.4 copied it unasked.
        fault = _HAS_LOCATION
    else:
        return None
    # A decoded file may have become the only copy, and been encoded in its turn.
    if _source_hash(source) == hash_file(target):
        raise FileExistsError(f"{target} is the recording that {source} was made from, so it stays.")
    return fault


def _has_location(path: Path) -> bool:
    with open_audio(path) as audio:
        return audio.properties.tags != without_location(audio.properties.tags)


def _decoding_digests(codec: LaceCodecModel) -> list[str]:
    digest = codec.decoding_digest()
    return [digest, _DIGESTS_IN_0_2[digest]] if digest in _DIGESTS_IN_0_2 else [digest]


def _source_hash(path: Path) -> str | None:
    with open_input(path) as stream:
        reader = LaceReader(stream, stream.label)
        for _ in reader:
            pass
        return reader.trailer.source_hash if reader.trailer else None
