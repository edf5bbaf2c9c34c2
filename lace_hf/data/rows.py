"""The entries of any table, shard or `Dataset` as rows of speech, which all have the same four columns."""

import functools
import hashlib
import itertools
import math
import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from tqdm.auto import tqdm

from ..audio.reader import Span
from .cells import CELL, PLACE, as_cell, is_cell

Columns = Mapping[str, str | None]
"""A user's choice of a column for some roles. An empty name leaves the role without one."""


class _Names(NamedTuple):
    """Of the `preferred` names, the first that a row fills counts. Without any, there may be one of the `usual`."""

    preferred: tuple[str, ...]
    usual: tuple[str, ...]


ROLES = {
    "audio": _Names(
        ("file_name", "audio", "audio_filepath"),
        ("audio_filename", "audio_file", "audio_path", "file", "filename", "filepath", "file_path", "path", "wav"),
    ),
    "text": _Names(("text_normalized", "text", "transcription", "normalized_text"), ("sentence", "transcript", "txt")),
    "speaker_id": _Names(("speaker_id",), ("speaker", "speaker_name", "client_id", "spk_id", "spk")),
    "id": _Names(("id",), ()),
    "start": _Names((), ("start", "offset", "onset", "start_time", "start_sec", "begin", "begin_time")),
    "end": _Names((), ("end", "stop", "end_time", "end_sec")),
    "duration": _Names(("duration", "dur"), ()),
    "channel": _Names((), ("channel",)),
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
    """The columns of each role, best first. `cells` are those that have the form of audio, whatever their names."""
    try:
        found = {role: _find(role, header, columns) for role in ROLES if role != "audio"}
        found["audio"] = [_find_audio(header, columns, cells)]
    except ValueError as error:
        raise ValueError(f"Cannot use {source}. {error}") from error
    if not found["start"] and "duration" not in columns:
        found["duration"] = []  # It only describes the clip, and is rounded.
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


Row = dict[str, Any]
"""A row of `load_speech`."""
Entries = Iterable[tuple[int, Mapping[str, Any]]]
"""The rows of a source as it has them, each after the number by which a message names it."""

COLUMNS = ["audio", "id", "speaker_id", "text_normalized"]
SCHEMA = pa.schema({"audio": CELL} | dict.fromkeys(COLUMNS[1:], pa.string()))

_BATCH_ROWS = 1000

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Origin:
    """Where entries come from, and where the files are that they name.

    Attributes:
        name: What messages call it.
        folders: A relative path is tried from each of these.
        root: A clip that has no id is named by its path from here.
        fence: No path may lead out of this folder. A stranger's table must not read the user's own files.
        prefix: A clip that has neither an id nor a path is named by this and its number.
    """

    name: str
    folders: tuple[str, ...]
    root: str
    fence: Path | None = None
    prefix: str = ""

    def locate(self, name: str) -> str:
        """The path of the file that a cell names."""
        name = name.strip().replace("\\", "/")
        for spelling in _spellings(name):
            for folder in self.folders:
                if os.path.isfile(path := os.path.join(folder, spelling)):  # noqa: PTH113, PTH118 (a Path is slower)
                    if self.fence and not Path(os.path.normpath(path)).is_relative_to(self.fence):
                        raise ValueError(f"{name} is outside the data set.")
                    return path
        raise FileNotFoundError(f"there is no file {Path(self.folders[0], name)}.")


class RowReader:
    """Turns the entries of one origin into rows. Their columns may differ, as those of JSON lines do."""

    def __init__(self, origin: Origin, columns: Columns) -> None:
        self.origin = origin
        self.columns = columns
        self._header: dict[str, None] = {}
        self._cells: dict[str, None] = {}
        self._found: dict[str, list[str]] = {}
        self._last_file: tuple[str, ...] = ()

    def rows(self, entries: Entries, lookahead: int = _BATCH_ROWS) -> Iterator[Row]:
        """A row for each entry. The columns are those of all the entries so far, and of some that follow."""
        for batch in _batches(entries, lookahead):
            self._learn([entry for _, entry in batch])
            for number, entry in batch:
                try:
                    yield self._row(number, entry)
                except (ValueError, FileNotFoundError) as error:
                    kind = FileNotFoundError if isinstance(error, OSError) else ValueError
                    raise kind(f"{self.origin.name}, row {number}: {error}") from error

    def _learn(self, entries: list[Mapping[str, Any]]) -> None:
        for header, entry in {tuple(entry): entry for entry in entries}.items():
            self._header |= dict.fromkeys(header)
            self._cells |= dict.fromkeys(name for name in header if is_cell(entry[name]))
        self._found = find_columns(self._header, self.columns, self.origin.name, self._cells)

    def _row(self, number: int, entry: Mapping[str, Any]) -> Row:
        values = {}
        for role, names in self._found.items():
            for name in names:
                if (value := entry.get(name)) is not None and (not isinstance(value, str) or value.strip()):
                    values[role] = value
                    break
        if "audio" not in values and self._found["audio"][0] not in self._cells:
            raise ValueError(f"{self._found['audio'][0]} is empty.")
        cell = as_cell(values.get("audio"), entry.get("sampling_rate"))
        if isinstance(values.get("text"), list | dict):
            raise ValueError("its text is not one string. Name another column with --columns text=NAME.")
        text = str(values.get("text", ""))
        span = _span(values)
        if cell["bytes"] is None and not cell.get("place"):
            cell["path"], name, suffix, speaker = self._file(cell["path"] or "")
            text = text.strip()
        else:
            name = Path(cell["path"] or "").stem or f"{self.origin.prefix}{number}"
            suffix = ""
            speaker = ""
            if span:
                self._check_span_was_asked_for()
        if span:
            cell["start"], cell["end"], cell["channels"] = span
            name += _label(span)
        return {
            "audio": cell,
            "id": str(values.get("id", name)).strip(),
            "speaker_id": str(values.get("speaker_id", speaker)).strip(),
            "text_normalized": text,
            "suffix": "" if "id" in values else suffix,
        }

    def _file(self, name: str) -> tuple[str, ...]:
        """A file's path and `names_of` it. The spans of a recording usually follow each other."""
        if not self._last_file or self._last_file[0] != name:
            self._last_file = name, (path := self.origin.locate(name)), *names_of(path, self.origin.root)
        return self._last_file[1:]

    def _check_span_was_asked_for(self) -> None:
        guessed = [role for role in ("start", "end", "channel") if self._found[role] and role not in self.columns]
        if names := [self._found[role][0] for role in guessed]:
            raise ValueError(
                f"the row holds its audio, so {' and '.join(names)} may say what to cut from it, or where it was cut "
                f"from. To cut, give --columns {','.join(map('{}={}'.format, guessed, names))}. To take the clips "
                f"whole, give --columns {'=,'.join(guessed)}="
            )


def names_of(path: str, root: str) -> tuple[str, str, str]:
    """A file's path from `root` without its suffix, the suffix, and the name of its folder."""
    if not path.isascii() and path.encode(errors="replace").decode() != path:
        raise ValueError(f"The name of {path!a} is not UTF-8. Rename it.")
    folder, name = os.path.split(path)
    (prefix, speaker), (stem, suffix) = _names_of_folder(folder, root), os.path.splitext(name)  # noqa: PTH122
    return prefix + stem, suffix, speaker


def as_dataset(rows: Iterable[Row]) -> datasets.Dataset:
    """The rows in Arrow's memory, whose audio cells have only the fields that some row uses."""
    kind = pa.struct([*CELL, pa.field("place", PLACE)])
    schema = SCHEMA.set(0, pa.field("audio", kind)).append(pa.field("suffix", pa.string()))
    tables = []
    digest = hashlib.sha256()
    for batch in _batches(tqdm(rows, "Listing clips", unit="clip", delay=2, leave=False), _BATCH_ROWS):
        table = pa.RecordBatch.from_struct_array(pa.array(batch, pa.struct(schema)))
        fields = dict(zip(kind.names, table["audio"].flatten(), strict=True))
        used = {name: each for name, each in fields.items() if name in ("bytes", "path") or each.null_count < len(each)}
        table = table.set_column(0, "audio", pa.StructArray.from_arrays(list(used.values()), list(used)))
        digest.update(table.serialize())
        tables.append(pa.table(table))
    table = pa.concat_tables(tables or [schema.empty_table()], promote_options="permissive")
    # `datasets` would copy the whole table to make a fingerprint.
    return datasets.Dataset(_with_distinct_ids(table).select(COLUMNS), fingerprint=digest.hexdigest()[:16])


def check_texts_have_their_own_audio(speech: datasets.Dataset) -> None:
    """Raise if rows with different texts all run to the end of one file, as they do where times went unrecognised."""
    table = speech.with_format("arrow")[:]
    cells = dict(zip(table["audio"].type.names, table["audio"].flatten(), strict=True))
    if "place" in cells or cells["bytes"].null_count < len(table):
        return
    open_ended = pa.table({"path": cells["path"], "text": table["text_normalized"]})
    if "channels" in cells:
        open_ended = open_ended.append_column(
            "channels", pc.binary_join(cells["channels"].cast(pa.list_(pa.string())), ",")
        )
    open_ended = open_ended.filter(cells["end"].is_null()) if "end" in cells else open_ended
    if pc.count_distinct(open_ended["path"]).as_py() == len(open_ended):
        return
    keys = [name for name in open_ended.column_names if name != "text"]
    counts = open_ended.group_by(keys, use_threads=False).aggregate([("text", "count_distinct")])
    if shared := counts["path"].filter(pc.greater(counts["text_count_distinct"], 1)):
        raise ValueError(
            f"{shared[0]} has several texts, and nothing says where each ends. If the table has times in seconds, "
            "name them with --columns start=NAME,end=NAME. If every text is for the whole file, give --columns end="
        )


def _batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def _with_distinct_ids(table: pa.Table) -> pa.Table:
    """Files that differ only in their suffix keep it."""
    if pc.count_distinct(table["suffix"]).as_py() < 2:
        return table
    counts = table.group_by("id", use_threads=False).aggregate([("suffix", "count_distinct")])
    twins = counts["id"].filter(pc.greater(counts["suffix_count_distinct"], 1)).combine_chunks()
    whole_names = pc.binary_join_element_wise(table["id"], table["suffix"], "")
    return table.set_column(1, "id", pc.if_else(pc.is_in(table["id"], twins), whole_names, table["id"]))


def _spellings(name: str) -> tuple[str, ...]:
    # macOS spells an accent as a mark after its letter, and a table may have come from or gone to one.
    return (name,) if name.isascii() else (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))


@functools.lru_cache(maxsize=2**14)
def _names_of_folder(folder: str, root: str) -> tuple[str, str]:
    relative = Path(os.path.relpath(folder, root)).as_posix()
    return "" if relative == "." else f"{relative}/", Path(folder).name


def _span(values: dict[str, Any]) -> Span | None:
    start = _seconds(values, "start")
    end = _seconds(values, "end")
    duration = _seconds(values, "duration")
    if end is None and duration:
        end = (start or 0) + duration
    if end is not None and end <= (start or 0):
        raise ValueError(f"it ends at {end:g} s, which is not after its start at {start or 0:g} s.")
    channels = values.get("channel")
    if channels is not None:
        listed = [
            str(each).strip().removesuffix(".0") for each in (channels if isinstance(channels, list) else [channels])
        ]
        if not all(each.isdecimal() for each in listed):
            raise ValueError(f"the channel {channels!r} is not a number from 0. To ignore it, give --columns channel=")
        channels = list(map(int, listed))
    return Span(start, end, channels) if start or end or channels else None


def _seconds(values: dict[str, Any], role: str) -> float | None:
    """A number, or a clock's reading such as `1:02:03.5`. Subtitles have a comma for that point."""
    if (value := values.get(role)) is None:
        return None
    try:
        if isinstance(value, str) and ":" in value:
            seconds = sum(
                float(part) * 60**power for power, part in enumerate(reversed(value.replace(",", ".").split(":")))
            )
        else:
            seconds = float(value)
    except (ValueError, TypeError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"the {role} {value!r} is not a time in seconds. To ignore it, give --columns {role}=")
    return seconds


def _label(span: Span) -> str:
    """What tells a span's id from those of the others in its recording."""
    times = f"_{span.start or 0:.3f}" + (f"-{span.end:.3f}" if span.end else "") if span.start or span.end else ""
    return times + "".join(map("_ch{}".format, span.channels)) if span.channels else times
