"""Encoding and decoding a folder. Each file is converted, kept as up to date, or named as skipped or failed."""

import functools
import hashlib
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from tqdm.auto import tqdm

from ..atomic import keep_private
from ..audio.demuxer import NoAudioStreamError, TrackError
from ..audio.listing import AUDIO_SUFFIXES, list_files
from ..audio.reader import open_audio
from ..audio.tags import without_location
from ..byte_io import hash_file, open_input, status_of
from ..codec.loading import load_named_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..format.contents import Header
from ..format.reader import LaceReader
from ..migrations import decoding_digests, file_fault, upgrade_file_settings
from ..utils import printable
from .decoder import FindCodec, decode
from .description import describe_file
from .encoder import Encoding, encode
from .progress import report, report_gaps
from .provenance import State, read_provenance
from .timeline import Request, Timeline

_HAS_LOCATION = "says where it was recorded, and --keep-location was not given"


def encode_folder(
    source: Path,
    target: Path,
    choose: Callable[[list[Path]], Encoding],
    force: bool,
    protected: list[Path],
) -> str:
    """Encode each recording that needs it, as `FolderJob.run` does. `choose` is given the paths of the outputs."""
    job = FolderJob(source, target, ".lace", _why_not_audio)
    encoding = choose(list(job.paths.values()))
    convert = functools.partial(encode, encoding=encoding, overwrite=force)
    return job.run(convert, functools.partial(_why_encode_again, encoding=encoding), force, protected)


def recorded_codec(outputs: list[Path]) -> LaceCodecModel | None:
    """The model of the first of these files that exists, so that a folder goes on as it began."""
    for path in filter(Path.is_file, outputs):
        try:
            header = _read_header(path)
        except (ValueError, OSError):
            continue
        return load_named_codec(header.model, str(path))
    return None


def decode_folder(
    source: Path, target: Path, find: FindCodec, request: Request, kind: str, force: bool, protected: list[Path]
) -> str:
    """Decode each .lace file that needs it into the format `kind`, as `FolderJob.run` does."""

    @functools.lru_cache(1)
    def ids(source: Path) -> list[str]:
        return _decoding_ids(source, find(_read_header(source), str(source)), request)

    def convert(source: Path, target: Path) -> None:
        report_gaps(source, decode(source, target, find, request, force, kind, ids(source)[0]))

    def why_stale(source: Path, target: Path) -> str | None:
        fault = _why_decode_again(source, target, ids(source), request.keep_location)
        if fault is None:  # An output that was salvaged has its gaps still.
            with open_input(source) as data:
                timeline = Timeline.of(data, request)
                timeline.survey()
            report_gaps(source, timeline.gaps)
        return fault

    return FolderJob(source, target, f".{kind}", _why_not_lace).run(convert, why_stale, force, protected)


class FolderJob:
    """The files of `source` that `why_skip` has nothing against, each with its place under `target`.

    Attributes:
        paths: The outputs, by their inputs.
    """

    def __init__(self, source: Path, target: Path, suffix: str, why_skip: Callable[[Path], str | None]) -> None:
        if target.exists() and not target.is_dir():
            raise NotADirectoryError(f"The input is a folder, so the output must be one. {target} is not.")
        self.source = source
        self.target = target
        self.listing = list_files(source)
        files = []
        for path in tqdm(self.listing.files, "Looking", unit="file", delay=2, leave=False):
            # Opening a named pipe would wait for ever.
            is_special = status_of(path) is not None and not path.is_file()
            reason = "it is not a regular file" if is_special else why_skip(path)
            if reason:
                self.listing.skipped[path] = reason
            else:
                files.append(path)
        self.paths = output_paths(files, source, target, suffix)
        # Where both share a folder, the outputs of an earlier run are not worth a mention.
        outputs = {os.path.realpath(path) for path in self.paths.values()}
        for path in [path for path in self.listing.skipped if os.path.realpath(path) in outputs]:
            del self.listing.skipped[path]

    def run(
        self,
        convert: Callable[[Path, Path], object],
        why_stale: Callable[[Path, Path], str | None],
        force: bool,
        protected: list[Path],
    ) -> str:
        """Convert each file that needs it, and return a summary. A failed or stale one is an error at the end.

        Args:
            convert: Takes an input and its output, which it may replace.
            why_stale: Takes the same. Says what is wrong with the output that exists, if anything.
            force: Whether to replace stale outputs.
            protected: Files that no output may replace, apart from the inputs.
        """
        counts = Counter({"skipped": len(self.listing.skipped), "failed": len(self.listing.unreadable)})
        self._report_listing()
        inputs = {(status.st_dev, status.st_ino) for status in map(status_of, [*self.paths, *protected]) if status}
        for source, target in tqdm(self.paths.items(), unit="file", delay=2, leave=False):
            try:
                if status := status_of(target):
                    if (status.st_dev, status.st_ino) in inputs:
                        raise ValueError(f"{target} is an input too.")
                    if not target.is_file():
                        raise ValueError(f"{target} is not a regular file.")
                    fault = why_stale(source, target)
                    if fault is None:
                        counts["kept"] += 1
                        continue
                    if not force:
                        counts["stale"] += 1
                        report(f"{target} {fault}.")
                        continue
                self._make_folder(target.parent, source.parent)
                convert(source, target)
                counts["written"] += 1
            except (ValueError, OSError) as error:
                counts["failed"] += 1
                report(f"{source} is left out. {error}")
            except KeyboardInterrupt as interrupt:
                done = counts["kept"] + counts["written"]
                interrupt.add_note(f"{done:,} of {len(self.paths):,} files are done. The same command does the rest.")
                raise
        if not self.paths:
            raise ValueError(f"{self.source} holds nothing to convert. {_summary(counts)}")
        summary = f"{printable(str(self.target))}: {_summary(counts)}"
        if counts["failed"] or counts["stale"]:
            raise ValueError(summary)
        return summary

    def _report_listing(self) -> None:
        for path, reason in sorted(self.listing.skipped.items()):
            report(f"{path} is skipped: {reason}.")
        for path, reason in self.listing.unreadable.items():
            report(f"{path} is left out. It cannot be listed: {reason}.")
        for source, target in self.paths.items():
            older = target.with_name(source.stem + target.suffix)
            if older != target and older.exists():
                report(f"{older} stays as it is. {source} now shares that name, so its output is {target.name}.")

    def _make_folder(self, folder: Path, like: Path) -> None:
        """A file in a private folder is private, whatever its own permissions."""
        if folder.is_dir():
            return
        if folder != self.target:
            self._make_folder(folder.parent, like.parent)
        folder.mkdir(parents=True, exist_ok=True)
        keep_private(folder, [like])


def output_paths(files: list[Path], source: Path, target: Path, suffix: str) -> dict[Path, Path]:
    """Each file's place under `target`. Files that differ only in their suffix, or its case, keep it in their name."""
    names = [path.relative_to(source) for path in files]
    outputs = {name: name.with_suffix(suffix) for name in names}
    # Keeping a suffix can make a new clash: a.wav and a.mp3, beside a.wav.flac.
    while True:
        counts = Counter(str(output).casefold() for output in outputs.values())
        clashing = [name for name, output in outputs.items() if counts[str(output).casefold()] > 1]
        kept = {name: name.with_name(name.name + suffix) for name in clashing}
        if kept.items() <= outputs.items():
            return {source / name: target / output for name, output in outputs.items()}
        outputs |= kept


def _summary(counts: Counter[str]) -> str:
    others = {
        "kept": "up to date already",
        "skipped": "skipped",
        "failed": "failed",
        "stale": "left as they are although they differ; --force redoes those",
    }
    parts = [f"{counts[key]:,} {words}" for key, words in others.items() if counts[key]]
    return ", ".join([f"{counts['written']:,} of {counts.total():,} files written", *parts]) + "."


def _why_not_audio(path: Path) -> str | None:
    """None for a file that should be encoded. Where its suffix promises audio, a fault in it is then an error."""
    is_promised = path.suffix.lower() in AUDIO_SUFFIXES
    try:
        with open_audio(path) as audio:
            # FFmpeg also finds the MP3s inside an archive.
            return None if is_promised or audio.starts_as_audio else "it holds no audio"
    except NoAudioStreamError:
        return "it holds no audio"
    except TrackError:
        return None
    except (ValueError, OSError) as error:
        return None if is_promised else str(error).rstrip(".")


def _why_encode_again(source: Path, target: Path, encoding: Encoding) -> str | None:
    """None if `target` is a whole .lace file of this very source, with this model and these options."""
    try:
        facts = describe_file(target)
    except ValueError:
        return "is not a whole .lace file"
    if not facts["source_hash"]:
        return "is of format version 1, which does not record its source"
    if facts["source_hash"] != hash_file(source):
        return "was made from other audio"

    codec = encoding.codec
    settings = upgrade_file_settings(facts["settings"], codec.encoding_digest(), codec.decoding_digest())
    if fault := file_fault(settings):
        return fault
    if not encoding.keep_location and facts["tags"] != without_location(facts["tags"]):
        return _HAS_LOCATION
    expected = encoding.settings()
    if facts["fingerprint"] not in codec.fingerprints() or settings.get("weights") != expected["weights"]:
        return "was made with another model"
    wanted = vars(encoding.options) | {"chunk_frames": encoding.chunk_frames, "has_gains": encoding.options.normalize}
    if settings != expected or any(facts.get(name, value) != value for name, value in wanted.items()):
        return "was made with other settings"
    return None


def _why_not_lace(path: Path) -> str | None:
    return None if path.suffix.lower() == ".lace" else "it is not a .lace file"


def _decoding_ids(source: Path, codec: LaceCodecModel, request: Request) -> list[str]:
    """The id for the bytes of a .lace file together with how they are decoded, and then any older id for that."""
    source_hash = hash_file(source)
    settings: list[object] = [float(codec.config.texture), float(request.start), request.end]
    if request.keep_location:
        settings.append("keep_location")
    facts = [(source_hash, digest, *settings) for digest in decoding_digests(codec.decoding_digest())]
    return [hashlib.blake2b(repr(each).encode(), digest_size=8).hexdigest() for each in facts]


def _why_decode_again(source: Path, target: Path, ids: list[str], keep_location: bool) -> str | None:
    """None if `target` is whole and has one of these ids. One that must never be replaced is a `FileExistsError`."""
    found, state = read_provenance(target)
    if state in (State.EDITED, State.UNTAGGED):
        what = "has been edited" if state is State.EDITED else "was not written by this command"
        raise FileExistsError(f"{target} {what}, so it stays. Move it, or choose another folder.")
    if state is State.CUT_SHORT:
        fault = "is not whole"
    elif found not in ids:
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


def _read_header(path: Path) -> Header:
    with open_input(path) as data:
        return LaceReader(data, data.label).header


def _source_hash(path: Path) -> str | None:
    with open_input(path) as data:
        reader = LaceReader(data, data.label)
        for _ in reader:
            pass
        return reader.trailer.source_hash if reader.trailer else None
