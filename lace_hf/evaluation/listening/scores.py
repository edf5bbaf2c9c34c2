"""The scores in the files that raters send back. The files come from strangers, and page/listen.js writes them."""

import json
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...audio.listing import list_files
from ...utils import printable
from .key import Key

_FORMAT = "lace-listen-ratings"
_VERSION = 1
_MOST_BYTES = 10_000_000


class Rater(NamedTuple):
    """One person's saved file.

    Attributes:
        id: Chosen at random by the page when the person begins.
        revision: How many scores they had given or changed.
        scores: For each scale, `(systems, utterances)` integers from 1 to 5, and 0 where there is none yet.
    """

    id: str
    name: str
    file: str
    revision: int
    scores: dict[str, np.ndarray]

    def finished(self, scale: str) -> bool:
        return bool(self.scores[scale].all())

    @property
    def progress(self) -> tuple[int, int]:
        """Grows with each score. Where a session was copied and went two ways, the fuller one is ahead."""
        return sum(int(np.count_nonzero(scores)) for scores in self.scores.values()), self.revision


def rating_files(paths: Iterable[Path]) -> list[Path]:
    """These files and those under these folders, each once. Hidden files in a folder are not the raters'."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}.")
        if path.is_dir():
            listing = list_files(path)
            for folder, reason in listing.unreadable.items():
                raise OSError(f"{folder} may hold ratings, but it cannot be listed: {reason}.")
            files += filter(Path.is_file, listing.files)
        else:
            files.append(path)
    return list({file.resolve(): file for file in files}.values())


def read_raters(files: Iterable[Path], key: Key) -> tuple[list[Rater], list[str]]:
    """The last file of each rater, and a note in plain text on everything that does not count or looks wrong."""
    found = []
    notes = []
    for path, label in _labels(sorted(files)).items():
        try:
            found.append(_read(path, label, key))
        except ValueError as error:
            notes.append(f"{label} is left out: {error}.")
    raters: dict[str, Rater] = {}
    for rater in sorted(found, key=lambda rater: rater.progress, reverse=True):
        kept = raters.setdefault(rater.id, rater)
        if kept is not rater:
            notes.append(f"{rater.file} is left out: it is from the same rater as {kept.file}, {_reason(rater, kept)}.")
    latest = list(raters.values())
    return latest, [*notes, *_unfinished(latest), *_duplicate_names(latest)]


def _labels(files: list[Path]) -> dict[Path, str]:
    """Each file by its name, and with its folder where another has that name too."""
    counts = Counter(path.name for path in files)
    return {path: printable("/".join(path.parts[-2:]) if counts[path.name] > 1 else path.name) for path in files}


def _reason(dropped: Rater, kept: Rater) -> str:
    if all(np.array_equal(scores, kept.scores[scale]) for scale, scores in dropped.scores.items()):
        return "and has the same scores"
    if dropped.progress < kept.progress:
        return "which is further on"
    return "but has other scores and is as far on. Remove the one that should not count"


def _unfinished(raters: list[Rater]) -> Iterator[str]:
    for rater in raters:
        for scale, scores in rater.scores.items():
            if not rater.finished(scale):
                given = f"{np.count_nonzero(scores)} of the {scores.size} scores"
                yield f"{rater.file} is left out of {scale.upper()}: it has {given}. Ask its rater for a later file."


def _duplicate_names(raters: list[Rater]) -> Iterator[str]:
    """One person who began twice looks just like two people of one name, so only the experimenter can decide."""
    files = defaultdict(list)
    for rater in raters:
        if rater.name and any(map(rater.finished, rater.scores)):
            files[tuple(unicodedata.normalize("NFKC", rater.name).casefold().split())].append(rater.file)
    for alike in files.values():
        if len(alike) > 1:
            listed = ", ".join(sorted(alike))
            yield f"{listed} give the same name, and count as {len(alike)} raters. If they are one person, keep one."


def checksum(saved: dict[str, Any]) -> int:
    """Shows an edit, but cannot stop a forger. The name is not covered, so that it can be removed."""
    covered = [saved[field] for field in ("test", "rater", "revision", "ratings")]
    return zlib.crc32(json.dumps(covered, separators=(",", ":")).encode())


def _read(path: Path, label: str, key: Key) -> Rater:
    with path.open("rb") as stream:
        try:
            saved = json.loads(stream.read(_MOST_BYTES))
        except (ValueError, RecursionError):
            saved = None
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise ValueError("it is not a whole file of ratings")
    if saved.get("version") != _VERSION:
        raise ValueError("it needs another version of lace-hf")
    if saved.get("test") != key.test:
        raise ValueError("it is from another test")
    try:
        if saved["checksum"] != checksum(saved) or type(saved["revision"]) is not int:
            raise ValueError
        scores = _scores(saved["ratings"], key)
    except (KeyError, TypeError, ValueError):
        raise ValueError("it was changed after the page saved it") from None
    name = str(saved.get("name") or "").strip()
    return Rater(str(saved["rater"]), name, label, saved["revision"], scores)


def _scores(ratings: list[tuple[str, str, int]], key: Key) -> dict[str, np.ndarray]:
    positions = {clip: (system, index) for system, row in enumerate(key.clips) for index, clip in enumerate(row)}
    scores = {scale: np.zeros((len(key.systems), len(key.utterances)), int) for scale in key.scales}
    for scale, clip, score in ratings:
        if type(score) is not int or not 1 <= score <= 5 or scores[scale][positions[clip]]:
            raise ValueError
        scores[scale][positions[clip]] = score
    return scores
