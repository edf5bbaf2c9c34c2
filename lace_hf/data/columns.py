"""Which of a corpus's columns holds what. A column that may hold one of these things is either read or an error."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

Columns = Mapping[str, str | None]
"""A user's choice of a column for some roles. An empty name leaves the role without one."""


class _Role(NamedTuple):
    """The names of a role's column.

    Attributes:
        preferred: The first of these that a row fills counts.
        usual: Without any of those, a table may have one of these.
        resembling: Without either, a column whose plain name has this pattern must be named or ignored.
    """

    preferred: tuple[str, ...]
    usual: tuple[str, ...] = ()
    resembling: str = "$^"


ROLES = {
    "audio": _Role(
        ("file_name", "audio", "audio_filepath"),
        ("audio_filename", "audio_file", "audio_path", "file", "filename", "filepath", "file_path", "path", "wav"),
    ),
    "text": _Role(
        ("text_normalized", "normalized_text", "text", "transcription", "text_filepath"),
        ("sentence", "transcript", "txt", "lab"),
        r"(?<!con)text|transcri|sentence|(?<![a-z])(words|wrd)(?![a-z])",
    ),
    "speaker_id": _Role(
        ("speaker_id",), ("speaker", "speaker_name", "client_id", "spk_id", "spk"), "speaker|spk|talker"
    ),
    "id": _Role(("id", "__key__")),
    "start": _Role(
        (),
        ("start", "offset", "onset", "start_time", "start_sec", "begin", "begin_time"),
        "start|begin|onset|offset|^from$",
    ),
    "end": _Role((), ("end", "stop", "end_time", "end_sec"), r"(?<![a-z])t?(end|stop|finish)|^to$"),
    "duration": _Role(("duration", "dur")),
    "channel": _Role((), ("channel",), r"(?<![a-z])chan(nel)?(?![a-z]|_count)"),
    "split": _Role(("split",), (), "split|subset|partition"),
}
TIMES = ("start", "end", "duration")


def plain(name: str) -> str:
    """A column's name, whatever a spreadsheet's user made of its case and spaces."""
    return name.strip().lower().replace(" ", "_")


def names_for(role: str, columns: Columns) -> tuple[str, ...]:
    """The plain names that a role's column may have."""
    return (plain(columns[role] or ""),) if role in columns else ROLES[role].preferred + ROLES[role].usual


def find_columns(
    header: Collection[str], columns: Columns, source: str, cells: Collection[str] = ()
) -> dict[str, list[str]]:
    """The columns of each role, best first. `cells` are those that hold audio, whatever their names."""
    try:
        found = {role: _find(role, header, columns) for role in ROLES if role != "audio"}
        found["audio"] = [_find_audio(header, columns, cells)]
        _check_understood(header, columns, found)
        if found["audio"][0] in cells:
            _check_spans_were_asked_for(columns, found)
    except ValueError as error:
        raise ValueError(f"Cannot use {source}. {error}") from error
    return found


def _find_audio(header: Collection[str], columns: Columns, cells: Collection[str]) -> str:
    if cells and "audio" not in columns:
        return (_find("audio", cells, columns) or _only_one("audio", list(cells)))[0]
    if found := _find("audio", header, columns):
        return found[0]
    raise ValueError(
        f"It needs a header that has file_name or another column of audio, and has {', '.join(header) or 'none'}. "
        "Name the column with --columns audio=NAME."
    )


def _find(role: str, header: Collection[str], columns: Columns) -> list[str]:
    def called(*names: str) -> list[str]:
        return [column for column in header if plain(column) in names]

    if role not in columns:
        preferred = [column for name in ROLES[role].preferred for column in _only_one(role, called(name))]
        return preferred or _only_one(role, called(*ROLES[role].usual))
    if not (name := columns[role]):
        return []
    if not (found := [column for column in header if column == name] or called(plain(name))):
        raise ValueError(f"It has no column {name}. It has {', '.join(header)}.")
    return _only_one(role, found)


def _only_one(role: str, found: list[str]) -> list[str]:
    if len(found) > 1:
        advice = f"Choose with --columns {role}=NAME" if len(set(found)) > 1 else "Rename one"
        raise ValueError(f"Its columns {' and '.join(found)} could each be the {role}. {advice}.")
    return found


def _check_understood(header: Collection[str], columns: Columns, found: dict[str, list[str]]) -> None:
    unread = [column for column in header if not any(column in names for names in found.values())]
    settled = {*columns, *(role for role in ROLES if found[role])}
    if found["start"] and found["duration"]:
        settled.add("end")
    doubts = {}
    for role in (role for role in ROLES if role not in settled):
        if resembling := [column for column in unread if re.search(ROLES[role].resembling, plain(column))]:
            doubts[role] = resembling[0]
    if doubts:
        raise ValueError(f"Its {' and '.join(doubts.values())} may say the {' and '.join(doubts)}. {_flags(doubts)}")


def _check_spans_were_asked_for(columns: Columns, found: dict[str, list[str]]) -> None:
    doubts = {role: found[role][0] for role in ("start", "end", "channel") if found[role] and role not in columns}
    if doubts:
        raise ValueError(
            f"Its rows hold their audio, so {' and '.join(doubts.values())} may say what to cut from it, or where it "
            f"was cut from. {_flags(doubts)}"
        )


def _flags(doubts: dict[str, str]) -> str:
    named = ",".join(f"{role}={column}" for role, column in doubts.items())
    named = f"'{named}'" if re.search(r"[^\w=,.-]", named) else named
    ignored = ",".join(f"{role}=" for role in doubts)
    return f"To read that, give --columns {named}. To ignore it, give --columns {ignored}"
