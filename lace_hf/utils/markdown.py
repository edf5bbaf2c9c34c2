"""Text and tables as Markdown."""

import re
from collections.abc import Iterable


def escape(text: object) -> str:
    """Text that Markdown shows as it is, on one line, in a table too."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", " ".join(str(text).split()))


def markdown_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """A table whose columns also line up as plain text. The cells must be escaped already."""
    lines = [list(headings), *map(list, rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
