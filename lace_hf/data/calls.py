"""The rows of a table as the turns of whole calls, for token sets that keep their channels."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from ..audio.reader import Span
from .rows import Row, without_suffix

TURN = pa.struct(
    {"channel": pa.int64(), "start": pa.float64(), "end": pa.float64(), "speaker_id": pa.string(), "text": pa.string()}
)


def as_calls(rows: Iterable[Row], channels: int) -> Iterator[Row]:
    """A row for each recording. Rows that are spans become its `turns`, and may lie anywhere in their table."""
    spans: dict[str, list[Row]] = {}
    for row in rows:
        if Span.of(row["audio"]) == Span():
            yield row
        else:
            spans.setdefault(row["audio"]["path"] or row["recording"], []).append(row)
    for own in spans.values():
        first = own[0]
        shared = first.get("other", {}).items()
        yield {
            "audio": first["audio"] | Span()._asdict(),
            "id": without_suffix(first["recording"]),
            "recording": first["recording"],
            "speaker_id": "",
            "text_normalized": "",
            "turns": sorted((_turn(row, channels) for row in own), key=lambda turn: (turn["start"], turn["channel"])),
            # A column whose value differs between the turns says nothing of the call.
            "other": {name: value for name, value in shared if all(row["other"].get(name) == value for row in own)},
        }


def _turn(row: Row, channels: int) -> Row:
    span = Span.of(row["audio"])
    own = span.channels or []
    if span.end is None or len(own) != 1 or not 0 <= own[0] < channels:
        raise ValueError(
            f"The row {row['id']} is a turn of a call, so it needs an end and one channel from 0 to {channels - 1}. "
            "If its table has them under other names, give those with --columns."
        )
    times = {"start": span.start or 0.0, "end": span.end}
    return {"channel": own[0], **times, "speaker_id": row["speaker_id"], "text": row["text_normalized"]}


def turns_within(turns: Sequence[Row], start: float, end: float) -> list[Row]:
    """Those that begin in a piece of their call, with their times in seconds from its start."""
    return [
        turn | {"start": round(turn["start"] - start, 6), "end": round(min(turn["end"], end) - start, 6)}
        for turn in turns
        if start <= turn["start"] < end
    ]


def script_of(turns: Sequence[Row]) -> str:
    """A line for each turn that has a text, after its channel."""
    return "\n".join(f"[{turn['channel']}] {' '.join(turn['text'].split())}" for turn in turns if turn["text"])
