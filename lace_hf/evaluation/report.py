"""Results of `lace evaluate` as Markdown."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..utils import escape, markdown_table


class Column(NamedTuple):
    """How a metric is shown."""

    heading: str
    digits: int
    scale: float = 1.0
    has_interval: bool = True


_MOST_LISTED = 10
_QUALITY = {
    "wer": Column("WER (%)", 2),
    "utmos": Column("UTMOS", 2),
    "mos": Column("MOS (predicted)", 2),
    "pesq": Column("PESQ", 2),
    "stoi": Column("STOI", 3),
    "speaker_similarity": Column("SpkSim", 3),
    "voice_similarity": Column("VoiceSim", 3),
}
COLUMNS = {
    "frame_rate": Column("segments/s", 1, has_interval=False),
    "steps": Column("aligned steps/s", 1, has_interval=False),
    "segments": Column("segments/s, all layers", 0, has_interval=False),
    "bitrate": Column("kbps", 2, scale=0.001, has_interval=False),
    **_QUALITY,
    **{f"single_{name}": each._replace(heading=f"{each.heading}, one sample") for name, each in _QUALITY.items()},
    "stopped": Column("stopped (%)", 0, has_interval=False),
    "rtf": Column("RTF", 3, has_interval=False),
}
SEQUENCE_COSTS = ("steps", "segments")
"""The lengths that a language model would see. Only `lace reproduce steps` and `conversation` show them."""


def results_table(rows: Mapping[str, Mapping[str, Any]], without: Iterable[str] = SEQUENCE_COSTS) -> str:
    """One row for each label, with notes on what could not be measured. Rows with the same letter share weights."""
    names = [name for name in COLUMNS if name not in without and any(name in row["metrics"] for row in rows.values())]
    letters = _weight_letters(rows)
    headings = ["system", "weights"] if letters else ["system"]
    headings += [COLUMNS[name].heading for name in names]
    lines = []
    for label, row in rows.items():
        cells = [escape(label), letters.get(label, "")] if letters else [escape(label)]
        lines.append(cells + [_cell(row["metrics"].get(name), COLUMNS[name]) for name in names])
    notes = dict.fromkeys(note for row in rows.values() for note in _notes(row))
    return "\n\n".join([markdown_table(headings, lines), "\n".join(f"- {note}" for note in notes)])


def describe_data(data: Mapping[str, Any]) -> str:
    """Such as "50 of the 147 clips of dev", as plain text."""
    count = f"{data['clips']:,} of the {data['of']:,}" if data["clips"] < data["of"] else f"the {data['clips']:,}"
    return f"{count} clips of {data['name']}" + (f" ({data['split']})" if data["split"] else "")


def _weight_letters(rows: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """A letter for the label of each row that has weights. A single row needs none."""
    if len(rows) < 2:
        return {}
    digests = {label: row["setup"]["system"].get("weights") for label, row in rows.items()}
    distinct = list(dict.fromkeys(filter(None, digests.values())))
    return {label: chr(ord("A") + distinct.index(digest)) for label, digest in digests.items() if digest}


def _cell(metric: Mapping[str, Any] | None, column: Column) -> str:
    if metric is None:
        return ""
    if metric["value"] is None:
        return "failed"

    def number(key: str) -> str:
        return f"{column.scale * metric[key]:.{column.digits}f}"

    if column.has_interval and metric["low"] is not None:
        return f"{number('value')} ({number('low')} to {number('high')})"
    return number("value")


def _notes(results: Mapping[str, Any]) -> Iterable[str]:
    yield f"Measured on {escape(describe_data(results['setup']['data']))}."
    if skipped := results.get("passed_over"):
        listed = ", ".join(f"{escape(clip['id'])} ({escape(clip['reason'])})" for clip in skipped[:_MOST_LISTED])
        more = f" and {len(skipped) - _MOST_LISTED:,} more" if len(skipped) > _MOST_LISTED else ""
        yield f"Skipped {len(skipped):,} of them: {listed}{more}."
    if results["setup"]["system"].get("batch_size", 1) != 1:
        yield "Clips were coded in batches, and the real-time factor is that of whole batches."
    if any(metric["low"] is not None for metric in results["metrics"].values()):
        yield "The ranges are 95% intervals, bootstrapped by speaker, or by clip where there is one speaker."
    for name, model in results["setup"]["scorers"].items():
        if model:
            yield f"{COLUMNS[name].heading} is by {escape(model)}."
    for name, reason in results["unavailable"].items():
        yield f"{COLUMNS[name].heading} is unavailable: {escape(reason)}."
    for name, metric in results["metrics"].items():
        for reason, count in metric["failed"].items():
            yield f"{COLUMNS[name].heading} leaves out {count} of the clips: {escape(reason).rstrip('.')}."
