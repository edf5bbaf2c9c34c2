"""From the files that raters send back to mean opinion scores, their 95% intervals and paired t-tests.

The files come from strangers, and page/listen.js writes them.
"""

import json
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from ...audio.listing import list_files
from ...utils import escape, markdown_table, printable
from .key import SCALES, Key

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
    found, notes = [], []
    for path, label in _labels(sorted(files)).items():
        try:
            found.append(_read(path, label, key))
        except ValueError as error:
            notes.append(f"{label} is left out: {error}.")
    raters: dict[str, Rater] = {}
    for rater in sorted(found, key=lambda rater: rater.progress, reverse=True):
        if (kept := raters.setdefault(rater.id, rater)) is not rater:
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


# Mean opinion scores, their 95% intervals, and paired t-tests between systems, as JSON and as Markdown.
#
# One person's scores are not independent of each other, so the unit is a rater's mean over the utterances.


def score_test(key: Key, files: Iterable[Path]) -> dict[str, Any]:
    """`scales`, `notes` and every score that counts, as JSON. Raters appear without their names."""
    raters, notes = read_raters(files, key)
    scales = {}
    for scale in key.scales:
        if finished := {rater.id: rater.scores[scale] for rater in raters if rater.finished(scale)}:
            each = {rater: scores.tolist() for rater, scores in finished.items()}
            scales[scale] = summarise(np.stack(list(finished.values())), key.systems) | {"scores": each}
        else:
            notes.append(f"No rater has finished {scale.upper()}.")
    if not scales:
        raise ValueError(" ".join(["There is nothing to score.", *notes]))
    return {"systems": key.systems, "utterances": key.utterances, "scales": scales, "notes": notes}


def summarise(scores: np.ndarray, systems: Sequence[str]) -> dict[str, Any]:
    """The `means` and `pairs` of `(raters, systems, utterances)` integer scores. What is undefined is None."""
    means = [{"system": name, **_mean(scores[:, index])} for index, name in enumerate(systems)]
    pairs: list[dict[str, Any]] = []
    for one, other in combinations(range(len(systems)), 2):
        differences = scores[:, one] - scores[:, other]
        (t, p), (_, p_by_utterance) = _t_test(differences), _t_test(differences.T)
        names = [systems[one], systems[other]]
        pairs.append({"systems": names, **_mean(differences), "t": t, "p": p, "p_by_utterance": p_by_utterance})
    for pair, corrected in zip(pairs, holm([pair["p"] for pair in pairs]), strict=True):
        pair["p_holm"] = corrected
    return {"raters": len(scores), "means": means, "pairs": pairs}


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's correction for making several tests. One that is undefined still counts as made."""
    corrected, highest = list(p_values), 0.0
    for rank, (p, index) in enumerate(sorted((p, index) for index, p in enumerate(p_values) if p is not None)):
        corrected[index] = highest = max(highest, min(p * (len(p_values) - rank), 1.0))
    return corrected


def _mean(scores: np.ndarray) -> dict[str, float | None]:
    """The mean of `(raters, utterances)` scores, and the half width of its interval."""
    margin = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores.mean(1)) if _varies(scores) else None
    return {"mean": float(scores.mean()), "margin": None if margin is None else float(margin)}


def _t_test(differences: np.ndarray) -> tuple[float | None, float | None]:
    """t and the two-sided p, for whether the means of the rows differ from zero."""
    if not _varies(differences):
        return None, None
    result = stats.ttest_1samp(differences.mean(1), 0)
    return float(result.statistic), float(result.pvalue)


def _varies(scores: np.ndarray) -> bool:
    # Sums of integers are exact. A spread of zero would pass for certainty.
    return bool(np.ptp(scores.sum(1)) > 0)


def results_text(results: Mapping[str, Any]) -> str:
    """Tables and notes for the results of `score_test`."""
    tables = [part for scale, each in results["scales"].items() for part in _tables(scale, each, results)]
    method = [
        "± gives a 95% interval over raters. n/a means that too few raters, or too equal ones, leave it undefined."
    ]
    if len(results["systems"]) > 1:
        method.append("t and p are of a two-sided t-test, paired by rater. Holm's p allows for all pairs in its table.")
    notes = [*method, *(f"Note: {escape(note)}" for note in results["notes"])]
    return "\n\n".join([*tables, "\n".join(f"- {note}" for note in notes)])


def _tables(scale: str, scored: Mapping[str, Any], results: Mapping[str, Any]) -> Iterator[str]:
    yield f"## {SCALES[scale]}"
    yield f"Raters: {scored['raters']}. Utterances: {len(results['utterances'])}."
    yield markdown_table(
        ["system", scale.upper()], ([escape(row["system"]), _mean_cell(row, "")] for row in scored["means"])
    )
    if scored["pairs"]:
        headings = ["system", "against", "difference", "t", "p", "p, Holm", "p, paired by utterance"]
        yield markdown_table(headings, map(_pair, scored["pairs"]))


def _pair(pair: Mapping[str, Any]) -> list[str]:
    p_values = (_number(pair[name], ".2g") for name in ("p", "p_holm", "p_by_utterance"))
    return [*map(escape, pair["systems"]), _mean_cell(pair, "+"), _number(pair["t"], ".2f"), *p_values]


def _mean_cell(row: Mapping[str, Any], sign: str) -> str:
    return f"{row['mean']:{sign}.2f} ± {_number(row['margin'], '.2f')}"


def _number(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style)
