"""The entries of any table, shard or `Dataset` as rows of speech."""

import functools
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..audio.cells import HOLDERS, as_cell, holds_audio
from .columns import TIMES, Columns, find_columns, names_for, plain

Row = dict[str, Any]
"""It has the four `COLUMNS` of `load_speech`. While a corpus is read, it may also have its `recording` and `seconds`,
its `split` by a column, and the source's `other` columns."""
Entries = Iterable[tuple[int, Mapping[str, Any]]]
"""The rows of a source as it has them, each after the number by which a message names it."""
Item = TypeVar("Item")

COLUMNS = ["audio", "id", "speaker_id", "text_normalized"]
BATCH_ROWS = 1000

_NO_SPEAKER = {"n/a", "na", "nan", "none", "null", "unknown", "-", "?"}
# GigaSpeech writes its punctuation as words.
_PUNCTUATION = {" <COMMA>": ",", " <PERIOD>": ".", " <QUESTIONMARK>": "?", " <EXCLAMATIONPOINT>": "!"}


@dataclass(frozen=True)
class Reading:
    """How a corpus is to be read, and what the readers note for its account.

    Attributes:
        fence: No path may lead out of this folder. A stranger's table must not read the user's own files.
        keeps_other: Whether rows get the source's `other` columns.
        fields: For each role, where it came from.
        without_role: The columns that have none.
    """

    columns: Columns
    fence: Path | None = None
    keeps_other: bool = False
    fields: dict[str, set[str]] = field(default_factory=dict)
    without_role: set[str] = field(default_factory=set)

    def note(self, role: str, *sources: str) -> None:
        self.fields.setdefault(role, set()).update(sources)


@dataclass(frozen=True)
class Origin:
    """Where entries come from, and where the files are that they name.

    Attributes:
        name: What messages call it.
        folders: Its relative paths start from one of these.
        root: The top of the corpus. A clip that has no id or speaker is named by its path from here.
        prefix: A clip that has neither an id nor a path is named by this and its number.
    """

    name: str
    folders: tuple[str, ...]
    root: str
    prefix: str = ""


class RowReader:
    """Turns the entries of one origin into rows. Their columns may differ, as those of JSON lines do."""

    def __init__(self, origin: Origin, reading: Reading) -> None:
        self.origin = origin
        self.reading = reading
        self._header: dict[str, None] = {}
        self._cells: dict[str, None] = {}
        self._found: dict[str, list[str]] = {}
        self._other: list[str] = []
        self._cuts_at_duration = False
        self._folder: str | None = None
        self._last_file = ("", "", "", "")

    def rows(self, entries: Entries, lookahead: int = BATCH_ROWS) -> Iterator[Row]:
        """A row for each entry. The columns are those of all the entries so far, and of some that follow."""
        for batch in in_batches(entries, lookahead):
            self._learn_columns([entry for _, entry in batch])
            if self._folder is None:
                self._learn_folder([entry.get(self._found["audio"][0]) for _, entry in batch])
            for number, entry in batch:
                try:
                    yield self._row(number, entry)
                except (ValueError, OSError) as error:
                    raise ValueError(f"{self.origin.name}, row {number}: {error}") from error

    def _learn_columns(self, entries: list[Mapping[str, Any]]) -> None:
        for header, entry in {tuple(entry): entry for entry in entries}.items():
            self._header |= dict.fromkeys(header)
            self._cells |= dict.fromkeys(name for name in header if _is_cell(entry[name]))
        found = find_columns(self._header, self.reading.columns, self.origin.name, self._cells)
        self._found = {role: names for role, names in found.items() if names}
        # A duration alone only describes the clip, and is rounded.
        self._cuts_at_duration = "start" in self._found or "duration" in self.reading.columns
        for role, names in self._found.items():
            self.reading.note(role, names[0])
        taken = {names[0] for role, names in self._found.items() if role not in ("duration", "split")}
        paths = {*names_for("audio", {}), "__url__"}
        unwanted = {*taken, *self._cells, *(name for name in self._header if plain(name) in paths)}
        self._other = [name for name in self._header if name and name not in unwanted]
        self.reading.without_role.update(set(self._other).difference(*self._found.values()))

    def _learn_folder(self, values: list[Any]) -> None:
        """Paths start from the folder that has the most of the first files. A few may be missing, but not all."""
        cells = (as_cell(value) for value in values if isinstance(value, str | Mapping))
        names = {cell["path"]: None for cell in cells if (cell["path"] or "").strip() and not holds_audio(cell)}
        if not names:
            return
        counts = {}
        for folder in self.origin.folders:
            paths = [_path_of(name, folder) for name in names]
            counts[folder] = sum(self._is_allowed(path) and Path(path).is_file() for path in paths)
        self._folder = max(counts, key=counts.__getitem__)
        if not counts[self._folder]:
            raise FileNotFoundError(
                f"{self.origin.name} names files that are not there, such as {self._locate(next(iter(names)))}. "
                f"Relative paths start from {' or '.join(dict.fromkeys(self.origin.folders))}."
            )

    def _row(self, number: int, entry: Mapping[str, Any]) -> Row:
        values = {}
        for role, names in self._found.items():
            for name in names:
                value = entry.get(name)
                if value is not None and value == value and (not isinstance(value, str) or value.strip()):
                    values[role] = self._converted(role, name, value)
                    break
        if "audio" not in values and self._found["audio"][0] not in self._cells:
            raise ValueError(f"{self._found['audio'][0]} is empty.")

        cell = as_cell(values.get("audio"), entry.get("sampling_rate"))
        if holds_audio(cell):
            recording = Path(cell["path"] or f"{self.origin.prefix}{number}").name
            folder = ""
        else:
            cell["path"], recording, folder = self._file(cell["path"] or "")
        label = self._add_span(cell, values)
        speaker = without_folders(str(values.get("speaker_id", "" if "speaker_id" in self._found else folder)).strip())
        row = {
            "audio": cell,
            "id": without_folders(str(values["id"]).strip()) if "id" in values else without_suffix(recording) + label,
            "speaker_id": "" if speaker.lower() in _NO_SPEAKER else speaker,
            "text_normalized": values.get("text", ""),
            "recording": recording,
            "seconds": cell["end"] - (cell.get("start") or 0) if cell.get("end") else values.get("duration"),
        }
        if "split" in self._found:
            row["split"] = str(values.get("split", "")).strip()
        if self.reading.keeps_other:
            row["other"] = {name: entry.get(name) for name in self._other}
        return row

    def _converted(self, role: str, column: str, value: Any) -> Any:
        if role == "duration" and not self._cuts_at_duration:  # It is only for the account, so it may be anything.
            with suppress(ValueError):
                return _seconds(value, column, role)
            return None
        if role in TIMES:
            return _seconds(value, column, role)
        if role != "text":
            return value
        if isinstance(value, list | dict):
            raise ValueError("its text is not one string. Name another column with --columns text=NAME.")
        text = read_text(Path(self._locate(value))) if column == "text_filepath" else str(value).strip()
        if "<" in text:
            text = re.sub("|".join(_PUNCTUATION), lambda match: _PUNCTUATION[match[0]], text)
        return text

    def _add_span(self, cell: dict[str, Any], values: dict[str, Any]) -> str:
        """Put the row's span in its cell, and return what tells its id from those of the others in its recording."""
        start = values.get("start")
        end = values.get("end")
        if end is None and self._cuts_at_duration and values.get("duration"):
            end = (start or 0) + values["duration"]
        if end is not None and end <= (start or 0):
            raise ValueError(f"it ends at {end:g} s, which is not after its start at {start or 0:g} s.")
        channels = _channels(values["channel"]) if "channel" in values else None
        if not (start or end or channels):
            return ""
        cell.update(start=start, end=end, channels=channels)
        label = f"_{start or 0:.3f}" if start or end else ""
        label += f"-{end:.3f}" if end else ""
        return label + "".join(f"_ch{channel}" for channel in channels) if channels else label

    def _file(self, name: str) -> tuple[str, ...]:
        """A file's path and `names_of` it. The spans of a recording usually follow each other."""
        if self._last_file[0] != name:
            path = self._locate(name)
            self._last_file = (name, path, *names_of(path, self.origin.root))
        return self._last_file[1:]

    def _locate(self, name: str) -> str:
        path = _path_of(name, self._folder or self.origin.folders[0])
        if not self._is_allowed(path):
            raise ValueError(f"{name} is outside the data set.")
        return path

    def _is_allowed(self, path: str) -> bool:
        return self.reading.fence is None or Path(os.path.normpath(path)).is_relative_to(self.reading.fence)


def names_of(path: str, root: str) -> tuple[str, str]:
    """A file's path within the corpus, and that of its folder. Outside it, a file has only its name, and no folder."""
    if not path.isascii() and path.encode(errors="replace").decode() != path:
        raise ValueError(f"The name of {path!a} is not UTF-8. Rename it.")
    folder, _, name = path.rpartition(os.sep)
    prefix, own = _names_of_folder(folder, root)
    return prefix + name, own


def without_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and "/" not in suffix else name


def without_folders(text: str) -> str:
    """An absolute path as its last part. Token sets get published, and must not tell of this machine's folders."""
    is_path = (text.startswith("/") or text[1:3] == ":\\") and len(parts := re.split(r"[/\\]", text)) > 2
    return parts[-1] if is_path else text


def read_text(path: Path) -> str:
    """The whole of a transcript."""
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {path}: {error}. Save it in UTF-8.") from error


def shared_start(sequences: Iterable[Sequence[str]]) -> list[str]:
    """The items with which all of these begin."""
    columns = itertools.takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))
    return [items[0] for items in columns]


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def _is_cell(value: Any) -> bool:
    return isinstance(value, bytes) or (isinstance(value, Mapping) and not value.keys().isdisjoint(HOLDERS))


def _path_of(name: str, folder: str) -> str:
    path = os.path.join(folder, name.strip().replace("\\", "/").replace("/", os.sep))  # noqa: PTH118 (a Path is slower)
    if name.isascii():
        return path
    # macOS spells an accent as a mark after its letter, and a table may have come from or gone to one.
    spellings = (path, *(folder + unicodedata.normalize(form, path[len(folder) :]) for form in ("NFC", "NFD")))
    return next(filter(os.path.isfile, spellings), path)


@functools.lru_cache(maxsize=2**14)
def _names_of_folder(folder: str, root: str) -> tuple[str, str]:
    relative = Path(os.path.relpath(folder or os.sep, root))
    if relative.parts[:1] == ("..",):
        return "", ""
    return (f"{relative.as_posix()}/", relative.as_posix()) if relative.parts else ("", Path(root).name)


def _channels(value: Any) -> list[int]:
    listed = [str(each).strip().removesuffix(".0") for each in (value if isinstance(value, list) else [value])]
    if not all(each.isdecimal() for each in listed):
        raise ValueError(f"the channel {value!r} is not a number from 0. To ignore it, give --columns channel=")
    return list(map(int, listed))


def _seconds(value: Any, column: str, role: str) -> float:
    """A number in the unit that its column names, or a clock's reading such as `1:02:03.5`."""
    try:
        if isinstance(value, str) and value.count(":") in (1, 2):
            parts = value.replace(",", ".").split(":")  # Subtitles have a comma for the point.
            seconds = sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))
        else:
            seconds = float(value) / _per_second(column)
    except (ValueError, TypeError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"the {role} {value!r} is not a time in seconds. To ignore it, give --columns {role}=")
    return seconds


@functools.cache
def _per_second(column: str) -> int:
    return 1000 if re.search(r"(?<![a-z])(ms|msec|milli[a-z]*)(?![a-z])", plain(column)) else 1
