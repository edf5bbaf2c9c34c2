"""Mean opinion scores, their 95% intervals, and paired t-tests between systems, as JSON and as Markdown.

One person's scores are not independent of each other, so the unit is a rater's mean over the utterances.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from ...utils import escape, markdown_table
from .key import SCALES, Key
from .scores import read_raters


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
        t, p = _t_test(differences)
        _, p_by_utterance = _t_test(differences.T)
        names = [systems[one], systems[other]]
        pairs.append({"systems": names, **_mean(differences), "t": t, "p": p, "p_by_utterance": p_by_utterance})
    for pair, corrected in zip(pairs, holm([pair["p"] for pair in pairs]), strict=True):
        pair["p_holm"] = corrected
    return {"raters": len(scores), "means": means, "pairs": pairs}


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's correction for making several tests. One that is undefined still counts as made."""
    corrected = list(p_values)
    highest = 0.0
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    for rank, (p, index) in enumerate(ranked):
        highest = max(highest, min(p * (len(p_values) - rank), 1.0))
        corrected[index] = highest
    return corrected


def _mean(scores: np.ndarray) -> dict[str, float | None]:
    """The mean of `(raters, utterances)` scores, and the half width of its interval."""
    margin = None
    if _varies(scores):
        margin = float(stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores.mean(1)))
    return {"mean": float(scores.mean()), "margin": margin}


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
