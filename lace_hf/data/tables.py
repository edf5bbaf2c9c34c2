"""A file that lists clips: delimited text, parquet, or JSON such as NeMo's and Lhotse's manifests."""

import csv
import difflib
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from ..audio.listing import AUDIO_SUFFIXES
from .rows import TIMES, Columns, Entries, Origin, Row, RowReader, find_columns, names_for, plain

DELIMITERS = ",;\t|"
AUDIO_NAME = re.compile(rf"\w\.(?:{'|'.join(suffix[1:] for suffix in sorted(AUDIO_SUFFIXES))})\b", re.IGNORECASE)

_SAMPLE_LINES = 100
_QUOTE_IT = "Put text with commas in double quotes."


class Dialect(NamedTuple):
    """A kind of table. `folders` are where its clips are, if not beside it."""

    folders: tuple[str, ...] = ()
    is_quoted: bool = True
    has_header: bool = True


_COMMON_VOICE = Dialect(("clips",), is_quoted=False)
_LJ_SPEECH = Dialect(("wavs", "wav"), is_quoted=False, has_header=False)


class _Line(NamedTuple):
    number: int
    cells: list[str]
    text: str


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """A file in UTF-8, which may be gzipped."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors=errors)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class DelimitedTable:
    """A table that begins after `lines_above`, such as a spreadsheet's title."""

    path: Path
    lines_above: int
    delimiter: str
    dialect: Dialect

    @classmethod
    def open(cls, path: Path, columns: Columns) -> "DelimitedTable":
        """The header is the line that names the audio's column, and it shows the delimiter."""
        with open_text(path) as file:
            lines = list(itertools.islice(file, _SAMPLE_LINES))
        above_clips = list(itertools.takewhile(lambda line: not AUDIO_NAME.search(line), lines))
        for name, (index, line) in itertools.product(names_for("audio", columns), enumerate(above_clips)):
            delimiter = _delimiter(line)
            if not name.isdecimal() and name in map(plain, line.replace('"', "").split(delimiter)):
                return cls(path, index, delimiter, _COMMON_VOICE if line.startswith("client_id\tpath\t") else Dialect())
        first = next(filter(str.strip, lines), "")
        return cls(path, 0, _delimiter(first), _LJ_SPEECH if "|" in first else Dialect())

    def entries(self, columns: Columns) -> Entries:
        """Its rows, by the names of their columns."""
        return self._named_entries(columns) if self.dialect.has_header else self._numbered_entries(columns)

    def _named_entries(self, columns: Columns) -> Entries:
        lines = self._lines()
        header = next(lines, _Line(0, [], ""))
        names = header.cells
        found = find_columns(list(filter(None, names)), columns, str(self.path))
        inner_texts = [index for index, name in enumerate(names[:-1]) if name in found["text"]]
        # Where a comma is the decimal mark, spreadsheets separate with semicolons.
        times = [name for role in TIMES for name in found[role]] if self.delimiter == ";" else []
        widths = set()
        for line in lines:
            # Where the last column is empty, only its width shows that a row's text was split.
            widths.add(max(len(line.cells), len(names)))
            if any(line.cells[len(names) :]) or (inner_texts and len(widths) > 1):
                raise ValueError(
                    f"{self.path}, row {line.number}: more cells than columns in it or the rows above. {_QUOTE_IT}"
                )
            if self.delimiter == "," and ", " not in header.text and (rest := _rest_of_text(line, inner_texts)):
                raise ValueError(f"{self.path}, row {line.number}: the text seems to go on into {rest!r}. {_QUOTE_IT}")
            entry = dict(zip(names, line.cells + [""] * len(names), strict=False))
            yield line.number, entry | {name: entry[name].replace(",", ".") for name in times}

    def _numbered_entries(self, columns: Columns) -> Entries:
        """LJ Speech has `id|text|normalized text`. Others in its layout have one text, and maybe a speaker."""
        sample = [line.cells for line in itertools.islice(self._lines(), _SAMPLE_LINES)]
        width = len(sample[0])
        has_two_texts = width == 3 and any(_are_alike(*cells[1:]) for cells in sample if len(cells) == 3)
        if width > 2 and not has_two_texts and "text" not in columns:
            raise ValueError(
                f"{self.path} has no header, and {width} columns between |. Say by their numbers what they hold, as in "
                "--columns speaker_id=2,text=3"
            )
        for number, cells, _ in self._lines():
            if len(cells) > width:
                raise ValueError(f"{self.path}, row {number}: it has more | than the first row.")
            name = cells[0]
            text = next(filter(None, reversed(cells[1:])), "")
            is_file = Path(name).suffix.lower() in AUDIO_SUFFIXES
            entry = {"audio": name, "text": text} if is_file else {"audio": f"{name}.wav", "text": text, "id": name}
            yield number, entry | {str(index): cell for index, cell in enumerate(cells, 1)}

    def _lines(self) -> Iterator[_Line]:
        """The rows that are not empty."""
        quoting: Any = csv.QUOTE_MINIMAL if self.dialect.is_quoted else csv.QUOTE_NONE
        with open_text(self.path) as file:
            lines, copies = itertools.tee(itertools.islice(file, self.lines_above, None))
            reader = csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=True)
            done = 0
            try:
                for cells in reader:
                    if reader.line_num > done + 1 and any(AUDIO_NAME.search(cell.partition("\n")[2]) for cell in cells):
                        raise csv.Error("a quotation opens there, and takes in the rows after it")
                    text = "".join(itertools.islice(copies, reader.line_num - done))
                    if any(cells := list(map(str.strip if self.dialect.is_quoted else _unquoted, cells))):
                        yield _Line(self.lines_above + done + 1, cells, text)
                    done = reader.line_num
            except csv.Error as error:
                raise ValueError(
                    f"Cannot read {self.path}, line {self.lines_above + done + 1}: {error}. "
                    "Text with a double quote goes in double quotes, and its own are doubled."
                ) from error


def _delimiter(line: str) -> str:
    return "|" if "|" in line else max(DELIMITERS, key=line.count)


def _unquoted(cell: str) -> str:
    """Quotes are text in a table that is not quoted, unless they are doubled inside as only a CSV writer does it."""
    cell = cell.strip()
    inner = cell[1:-1]
    is_written = cell[:1] == cell[-1:] == '"' and '""' in inner and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if is_written else cell


def _rest_of_text(line: _Line, texts: list[int]) -> str | None:
    """A cell that follows a text as prose would: after a comma and a space, in a row whose other commas have none."""
    for text, following in (line.cells[index : index + 2] for index in texts if index + 1 < len(line.cells)):
        if text and following and f"{text}, {following}" in line.text and line.text.count(",") > line.text.count(", "):
            return following
    return None


def _are_alike(text: str, normalized: str) -> bool:
    return not normalized or difflib.SequenceMatcher(None, text.lower(), normalized.lower(), False).ratio() > 0.5


_Object = Mapping[str, Any]


def is_lhotse(entry: _Object) -> bool:
    """Whether a manifest's entry is a cut, a recording or a supervision."""
    return _is_cut(entry) or _is_recording(entry) or _is_supervision(entry)


def lhotse_entries(manifest: Path, read: Callable[[Path], Entries], columns: Columns) -> Entries:
    """Flat entries for a manifest, which `read` parses. A supervision's `custom` fields count if `columns` names them.

    Recordings and supervisions are read as a pair, whichever of the two is given.
    """
    _, first = next(iter(read(manifest)))
    recordings = manifest.with_name(manifest.name.replace("supervisions", "recordings"))
    supervisions = manifest.with_name(manifest.name.replace("recordings", "supervisions"))
    by_id = {}
    if not _is_cut(first) and recordings != supervisions and recordings.is_file() and supervisions.is_file():
        manifest = supervisions
        by_id = {each["id"]: each for _, each in read(recordings)}
    elif _is_supervision(first):
        raise FileNotFoundError(
            f"{manifest} has supervisions. Their recordings must lie beside it, under the same name but for "
            "'recordings' in place of 'supervisions'."
        )
    # Cuts that overlap each list the supervisions that they share.
    seen: set[int] = set()
    for number, recording, part in _parts(read(manifest), by_id):
        try:
            entry = _flat(recording, part, columns)
        except (ValueError, LookupError, TypeError) as error:
            reason = error if isinstance(error, ValueError) else f"it is not as Lhotse writes it ({error!r})."
            raise ValueError(f"{manifest}, row {number}: {reason}") from error
        if (key := hash((entry["id"], entry["audio"], round(entry["start"] or 0, 3)))) not in seen:
            seen.add(key)
            yield number, entry


def _parts(entries: Entries, recordings: dict[str, _Object]) -> Iterator[tuple[int, _Object | None, _Object]]:
    """Each supervision, with times from the start of its recording. A cut or a recording with none stands for one."""
    for number, entry in entries:
        if _is_cut(entry):
            for part in entry.get("supervisions") or [entry | {"start": 0}]:  # type: ignore[operator]
                channel = entry["channel"] if entry["type"] == "MonoCut" else part.get("channel")
                start = entry.get("start", 0) + part.get("start", 0)
                yield number, entry.get("recording"), {**part, "start": start, "channel": channel}
        else:
            yield number, recordings.get(entry["recording_id"]) if _is_supervision(entry) else entry, entry


def _flat(recording: _Object | None, part: _Object, columns: Columns) -> dict[str, Any]:
    if recording is None:
        raise ValueError("it has no recording. If it is a mixed or padded cut, save its audio first.")
    if changes := [each["name"] for each in recording.get("transforms") or () if each["name"] != "Resample"]:
        raise ValueError(f"its audio is changed by Lhotse's {changes[0]}. Save that audio first.")
    channels = part.get("channel")
    channels = [channels] if isinstance(channels, int) else channels or recording["sources"][0]["channels"]
    if not (source := next((each for each in recording["sources"] if set(channels) <= set(each["channels"])), None)):
        raise ValueError(f"no one file of its recording has the channels {channels}.")
    if source["type"] != "file":
        raise ValueError(f"its audio comes from a {source['type']}, and only files are read.")
    start = part.get("start", 0)
    is_whole = not start and part["duration"] >= recording["duration"]
    return {name: value for name, value in (part.get("custom") or {}).items() if name in columns.values()} | {
        "id": part["id"],
        "audio": source["source"],
        "text": part.get("text"),
        "speaker": part.get("speaker"),
        "start": None if is_whole else start,
        "end": None if is_whole else start + part["duration"],
        "channel": None if channels == source["channels"] else [source["channels"].index(each) for each in channels],
    }


def _is_cut(entry: _Object) -> bool:
    return entry.get("type") in ("MonoCut", "MultiCut", "MixedCut", "PaddingCut")


def _is_recording(entry: _Object) -> bool:
    return entry.keys() >= {"id", "sources", "num_samples"}


def _is_supervision(entry: _Object) -> bool:
    names_a_file = not entry.keys().isdisjoint(names_for("audio", {}))
    return entry.keys() >= {"id", "recording_id", "start", "duration"} and not names_a_file


METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
"""The names of a folder's own table."""
TABLE_SUFFIXES = tuple(
    kind + packed for kind in (".csv", ".tsv", ".json", ".jsonl", ".parquet") for packed in ("", ".gz")
)

_HEAD_CHARACTERS = 2**16


def read_table(table: Path, root: Path, columns: Columns, fence: Path | None = None) -> Iterator[Row]:
    """The rows of speech that a table lists. `root` and `fence` are those of an `Origin`."""
    folders = [table.parent]
    try:
        if table.suffix == ".parquet":
            entries = _parquet_entries(table)
        elif table.name.lower().removesuffix(".gz").endswith((".json", ".jsonl")):
            entries = _manifest_entries(table, columns)
            # NeMo and Lhotse keep paths as they were given, and so from the folder that they ran in.
            folders += [] if table.name in METADATA else [Path.cwd()]
        else:
            delimited = DelimitedTable.open(table, columns)
            entries = delimited.entries(columns)
            folders += [table.parent / name for name in delimited.dialect.folders]
        yield from RowReader(Origin(str(table), tuple(map(str, folders)), str(root), fence), columns).rows(entries)
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {table}: {error}. Save it in UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error, pa.ArrowInvalid) as error:
        raise ValueError(f"Cannot read {table}: {error}.") from error


def lists_clips(path: Path, columns: Columns) -> bool:
    """Whether a file begins as a table of clips with texts or spans does, however badly it goes on."""
    head = ""
    with suppress(OSError, ValueError, EOFError, zlib.error):
        if path.suffix == ".parquet":
            head = json.dumps(next(iter(_parquet_entries(path)), None), default=lambda _: None)
        else:
            with open_text(path, "replace") as file:
                head = file.read(_HEAD_CHARACTERS)
    if '"supervisions":' in head or ('"recording_id":' in head and "supervisions" in path.name):
        return True
    cells = set(map(plain, re.split(rf'[{DELIMITERS}"\n]', head))) - {""}
    audio, texts, starts = (cells & set(names_for(role, columns)) for role in ("audio", "text", "start"))
    return bool(audio and (texts or starts) and AUDIO_NAME.search(head))


def _parquet_entries(table: Path) -> Entries:
    with pq.ParquetFile(table) as parquet:
        batches = parquet.iter_batches(1000, use_threads=False)
        yield from enumerate((entry for batch in batches for entry in batch.to_pylist()), 1)


def _manifest_entries(table: Path, columns: Columns) -> Entries:
    _, first = next(iter(_json_entries(table)), (0, {}))
    return lhotse_entries(table, _json_entries, columns) if is_lhotse(first) else _json_entries(table)


def _json_entries(table: Path) -> Entries:
    """An object on each line, or one list of objects."""
    with open_text(table) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            is_list = number == 1 and line.lstrip().startswith("[")
            try:
                value = json.loads(line + file.read() if is_list else line.rstrip())
            except json.JSONDecodeError as error:
                where = f"{table}, line {number + error.lineno - 1}"
                raise ValueError(f"Cannot read {where}, as a JSON object on one line: {error.msg}.") from error
            for index, entry in enumerate(value if is_list else [value], number):
                if not isinstance(entry, dict):
                    raise ValueError(f"{table}, row {index}: each row must be a JSON object that has file_name.")
                yield index, entry
