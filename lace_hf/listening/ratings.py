"""The files that raters send back. They come from strangers, and page/listen.js writes them."""

import json
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .key import Key

_FORMAT, _VERSION = "lace-listen-ratings", 1
_MOST_BYTES = 10_000_000


class Rater(NamedTuple):
    """One person's saved file.

    Attributes:
        id: Drawn by the page when the person begins.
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


def rating_files(paths: Iterable[Path]) -> list[Path]:
    """These files and those under these folders, each once. Hidden files in a folder are not the raters'."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}.")
        inside = (each for each in sorted(path.rglob("*")) if "/." not in "/" + each.relative_to(path).as_posix())
        files += filter(Path.is_file, inside) if path.is_dir() else [path]
    return list({file.resolve(): file for file in files}.values())


def read_raters(files: Iterable[Path], key: Key) -> tuple[list[Rater], list[str]]:
    """The last file of each rater, and a note in plain text on everything that does not count or looks wrong."""
    found, notes = [], []
    for path in files:
        try:
            found.append(_read(path, key))
        except ValueError as error:
            notes.append(f"{printable(path.name)} is left out: {error}.")
    raters: dict[str, Rater] = {}
    for rater in sorted(found, key=lambda rater: -rater.revision):
        if (kept := raters.setdefault(rater.id, rater)) is not rater:
            notes.append(f"{rater.file} is left out: it is from the same rater as {kept.file}, and no newer.")
    for rater in raters.values():
        for scale, scores in rater.scores.items():
            if not rater.finished(scale):
                given = f"{np.count_nonzero(scores)} of the {scores.size} scores"
                notes.append(f"{rater.file} is left out of {scale.upper()}: it has {given}.")
    for name, count in Counter(rater.name.casefold() for rater in raters.values() if rater.name).items():
        if count > 1:
            listed = ", ".join(rater.file for rater in raters.values() if rater.name.casefold() == name)
            notes.append(f"{listed} give the same name, and count as {count} raters. If they are one person, keep one.")
    return list(raters.values()), notes


def checksum(saved: dict[str, Any]) -> int:
    """Shows an edit, but cannot stop a forger. The name is not covered, so that it can be removed."""
    covered = [saved[field] for field in ("test", "rater", "revision", "ratings")]
    return zlib.crc32(json.dumps(covered, separators=(",", ":")).encode())


def printable(text: str) -> str:
    """Text that cannot steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text).strip()


def _read(path: Path, key: Key) -> Rater:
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
    name = printable(str(saved.get("name") or ""))
    return Rater(str(saved["rater"]), name, printable(path.name), saved["revision"], scores)


def _scores(ratings: list[tuple[str, str, int]], key: Key) -> dict[str, np.ndarray]:
    places = {clip: (system, index) for system, row in enumerate(key.clips) for index, clip in enumerate(row)}
    scores = {scale: np.zeros((len(key.systems), len(key.utterances)), int) for scale in key.scales}
    for scale, clip, score in ratings:
        if type(score) is not int or not 1 <= score <= 5 or scores[scale][places[clip]]:
            raise ValueError
        scores[scale][places[clip]] = score
    return scores
