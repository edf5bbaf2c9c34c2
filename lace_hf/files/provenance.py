"""Whether an output that exists is the one that a command would write."""

import hashlib
import re
from pathlib import Path

from ..audio import open_audio
from ..codec.modeling_lace_codec import LaceCodecModel
from ..format import Header, LaceReader
from ..quantization.options import Options
from ..utils.streams import hash_file, open_input
from .decoding import count_samples
from .describing import describe_file
from .encoding import settings_for
from .timeline import Request

_MARK = re.compile(r"lace-hf [0-9a-f]{16}")
_LOSSY_SUFFIXES = (".mp3", ".ogg", ".opus")
_LOSSY_SLACK_SECONDS = 0.05


def read_header(path: Path) -> Header:
    """The header of a .lace file."""
    with open_input(path) as stream:
        return LaceReader(stream, stream.label).header


def why_encode_again(target: Path, source: Path, codec: LaceCodecModel, options: Options) -> str | None:
    """None if `target` is a whole .lace file of this very source, with this model and these options."""
    try:
        facts = describe_file(target)
    except ValueError:
        return "is not a whole .lace file"
    if not facts["source_hash"]:
        return "is of format version 1, which does not record its source"
    if facts["source_hash"] != hash_file(source):
        return "was made from other audio"
    settings, expected = facts["settings"], settings_for(codec, options)
    if facts["fingerprint"] not in codec.fingerprints() or settings.get("weights") != expected["weights"]:
        return "was made with another model"
    if settings != expected or any(facts.get(name, value) != value for name, value in vars(options).items()):
        return "was made with other settings"
    return None


def decoding_mark(source: Path, codec: LaceCodecModel, request: Request) -> dict[str, str]:
    """The tag by which a decoded file is known again. It names the .lace file's bytes and how they were decoded."""
    facts = (hash_file(source), codec.digest(), float(codec.config.texture), float(request.start), request.end)
    return {"encoded_by": f"lace-hf {hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()}"}


def why_decode_again(target: Path, source: Path, mark: dict[str, str], request: Request) -> str | None:
    """None if `target` is whole and has this mark. One that is not our own output is a `FileExistsError`."""
    found, seconds = None, None
    try:
        with open_audio(target) as audio:
            found = _MARK.search(" ".join(audio.all_tags.values()))
            if found and found[0] in mark.values():
                seconds = sum(map(len, audio.chunks())) / audio.properties.sampling_rate
    except ValueError:
        pass
    if found is None and not _starts_with_mark(target):
        raise FileExistsError(f"{target} was not written by this command, so it stays. Choose another folder.")
    with open_input(source) as stream:
        expected = count_samples(stream, request) / read_header(source).sampling_rate
    if found and found[0] not in mark.values():
        # Decoded files may have become the only copy, and been encoded again.
        if _source_hash(source) == hash_file(target):
            raise FileExistsError(f"{target} is the recording that {source} was made from, so it stays.")
        return "was decoded from another file, or with other settings"
    slack = _LOSSY_SLACK_SECONDS if target.suffix in _LOSSY_SUFFIXES else 1e-9
    return None if seconds is not None and abs(seconds - expected) <= slack else "is not whole"


def _starts_with_mark(path: Path) -> bool:
    """A file that is cut too short to open still has its tags. An empty one holds nothing to lose."""
    with path.open("rb") as stream:
        head = stream.read(4096)
    return not head or bool(_MARK.search(head.decode("latin-1")))


def _source_hash(path: Path) -> str | None:
    with open_input(path) as stream:
        reader = LaceReader(stream, stream.label)
        for _ in reader:
            pass
        return reader.ending.source_hash if reader.ending else None
