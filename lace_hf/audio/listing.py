"""The audio files of a folder, with an account of those that are left out."""

import os
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..utils import printable

_AUDIO = ".3ga .aac .ac3 .aif .aifc .aiff .amr .ape .au .awb .bwf .caf .flac .m4a .m4b .mka .mp2 .mp3 .oga .ogg .opus"
_MORE_AUDIO = ".dts .eac3 .gsm .rf64 .snd .sph .spx .w64 .wav .weba .wma .wv"
_VIDEO = ".3g2 .3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv"
AUDIO_SUFFIXES = frozenset(f"{_AUDIO} {_MORE_AUDIO} {_VIDEO}".split())

OUTPUT_FORMATS = ("aif", "aiff", "caf", "flac", "mp3", "ogg", "opus", "w64", "wav")
# What lies beside the audio of a corpus as a matter of course.
_NOTES = frozenset({"", ".csv", ".json", ".jsonl", ".lab", ".md", ".parquet", ".textgrid", ".tsv", ".txt"})


class Listing(NamedTuple):
    """The files in and under a folder. The other two give a reason for each file or folder that they hold."""

    files: list[Path]
    skipped: dict[Path, str]
    unreadable: dict[Path, str]


def list_files(folder: Path) -> Listing:
    """Walk a folder, following links. Every name is in one part of the result, or under a folder that is."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}.")
    listing = Listing([], {}, {})
    visited = set()

    def note(error: OSError) -> None:
        listing.unreadable[Path(error.filename)] = str(error.strerror)

    for parent, folders, names in os.walk(folder, onerror=note, followlinks=True):
        visited.add(Path(parent).resolve())
        for path in (Path(parent, name) for name in (*folders, *names)):
            # Hidden files are seldom the user's own. macOS, for one, puts a "._name" beside each file in an archive.
            if path.name.startswith("."):
                listing.skipped[path] = "it is hidden"
            elif path.name in folders and path.resolve() in visited:
                listing.skipped[path] = "it is a link to a folder that is read already"
        listing.files.extend(Path(parent, name) for name in names if Path(parent, name) not in listing.skipped)
        folders[:] = sorted(name for name in folders if Path(parent, name) not in listing.skipped)
    listing.files.sort()
    return listing


def find_audio(folder: Path) -> list[Path]:
    """The files in and under a corpus's folder that have a suffix of audio. It is an error if there is none."""
    listing = list_files(folder)
    for path, reason in listing.unreadable.items():
        print(f"Warning: {path} is left out. It cannot be listed: {reason}.", file=sys.stderr)
    files = [path for path in listing.files if path.suffix.lower() in AUDIO_SUFFIXES]
    if not files:
        raise FileNotFoundError(f"{folder} holds no files that end in .wav, .flac, .mp3 or another suffix of audio.")
    counts = Counter(path.suffix.lower() for path in listing.files)
    others = [f"{counts[suffix]:,} {suffix}" for suffix in sorted(counts.keys() - AUDIO_SUFFIXES - _NOTES)]
    if others:
        print(f"In {folder}, these are not taken for audio: {printable(', '.join(others))}.", file=sys.stderr)
    return files
