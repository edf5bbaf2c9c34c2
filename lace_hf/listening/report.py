"""The results of a listening test as Markdown."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..utils.markdown import escape, markdown_table
from .key import SCALES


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
        ["system", scale.upper()], ([escape(row["system"]), _mean(row, "")] for row in scored["means"])
    )
    if scored["pairs"]:
        headings = ["system", "against", "difference", "t", "p", "p, Holm", "p, paired by utterance"]
        yield markdown_table(headings, map(_pair, scored["pairs"]))


def _pair(pair: Mapping[str, Any]) -> list[str]:
    p_values = (_number(pair[name], ".2g") for name in ("p", "p_holm", "p_by_utterance"))
    return [*map(escape, pair["systems"]), _mean(pair, "+"), _number(pair["t"], ".2f"), *p_values]


def _mean(row: Mapping[str, Any], sign: str) -> str:
    return f"{row['mean']:{sign}.2f} ± {_number(row['margin'], '.2f')}"


def _number(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style)
