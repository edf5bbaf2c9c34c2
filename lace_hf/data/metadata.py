"""A folder's metadata.csv, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from pathlib import Path

_FILE_COLUMN = re.compile(r"(^|[,;\t])[ \"]*file[ _]name[ \"]*($|[,;\t])", re.IGNORECASE)


def read_table(table: Path) -> list[tuple[Path, dict[str, str]]]:
    """Each row's audio file, and its cells by the lower-case names of their columns."""
    rows = _rows(table)
    header = [name.lower().replace(" ", "_") for name in rows[0][1]] if rows else []
    if "file_name" not in header or len(rows) < 2:
        raise ValueError(f"{table} must have a header that has file_name, and then a row per clip.")
    entries = []
    for number, cells in rows[1:]:
        if any(cells[len(header) :]):
            raise ValueError(f"{table}, row {number}: more cells than columns. Put text with commas in double quotes.")
        entry = dict(zip(header, cells, strict=False))
        if not (name := entry.get("file_name", "").replace("\\", "/")):
            raise ValueError(f"{table}, row {number}: file_name is empty.")
        # macOS spells an accent as a mark after its letter, and a table may have come from or gone to one.
        spellings = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
        if not (found := [table.parent / each for each in spellings if (table.parent / each).is_file()]):
            raise FileNotFoundError(f"{table}, row {number}: there is no file {table.parent / name}.")
        entries.append((found[0], entry))
    return entries


def _rows(table: Path) -> list[tuple[int, list[str]]]:
    """The numbered rows that are not empty, from the header on. A spreadsheet may have a title above it."""
    try:
        lines = table.read_text(encoding="utf-8-sig").split("\n")
        first = next((index for index, line in enumerate(lines) if _FILE_COLUMN.search(line)), 0)
        # Where a comma is the decimal mark, spreadsheets separate with semicolons. The header shows which it is.
        delimiter = max(",;\t", key=lines[first].count)
        reader = csv.reader(
            io.StringIO("\n".join(lines[first:])), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows = [(number, [cell.strip() for cell in cells]) for number, cells in enumerate(reader, first + 1)]
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {table}: {error}. Save it as CSV in UTF-8.") from error
    except csv.Error as error:
        raise ValueError(
            f"Cannot read {table}, line {first + reader.line_num}: {error}. "
            "Text with a double quote goes in double quotes, and its own are doubled."
        ) from error
    return [(number, cells) for number, cells in rows if any(cells)]
