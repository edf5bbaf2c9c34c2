"""Tables of text: CSV as people and spreadsheets save it, and the kinds that LJ Speech and Common Voice have."""

import csv
import difflib
import gzip
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ..audio.listing import AUDIO_SUFFIXES
from .columns import TIMES, Columns, find_columns, names_for, plain
from .rows import Entries

DELIMITERS = ",;\t|"
AUDIO_NAME = re.compile(rf"\w\.(?:{'|'.join(suffix[1:] for suffix in sorted(AUDIO_SUFFIXES))})\b", re.IGNORECASE)

_SAMPLE_LINES = 100
COMMON_VOICE_HEADER = "client_id\tpath\t"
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


def is_audio(name: str) -> bool:
    """Whether a file's name has a suffix of audio."""
    return name[name.rfind(".") :].lower() in AUDIO_SUFFIXES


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
                return cls(path, index, delimiter, _COMMON_VOICE if line.startswith(COMMON_VOICE_HEADER) else Dialect())
        first = next(filter(str.strip, lines), "")
        return cls(path, 0, _delimiter(first), _LJ_SPEECH if "|" in first else Dialect())

    def entries(self, columns: Columns, prefix: str) -> Entries:
        """Its rows, by the names of their columns. LJ Speech's ids are file names, so they get a `prefix`."""
        return self._named_entries(columns) if self.dialect.has_header else self._numbered_entries(columns, prefix)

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

    def _numbered_entries(self, columns: Columns, prefix: str) -> Entries:
        """LJ Speech has `id|text|normalized text`. Others in its layout have one text, and maybe a speaker."""
        sample = [line.cells for line in itertools.islice(self._lines(), _SAMPLE_LINES)]
        width = len(sample[0])
        agreements = [_are_alike(*cells[1:]) for cells in sample if len(cells) == 3 and cells[2]]
        has_two_texts = width == 3 and (not agreements or sum(agreements) > len(agreements) / 2)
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
            entry = {"audio": name} if is_audio(name) else {"audio": f"{name}.wav", "id": prefix + name}
            yield (
                number,
                entry
                | {"text": text}
                | {str(index): cell for index, cell in enumerate(cells, 1) if index > 1 or "1" in columns.values()},
            )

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
    return difflib.SequenceMatcher(None, text.lower(), normalized.lower(), False).ratio() > 0.5
