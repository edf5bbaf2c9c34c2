"""Plain text, Markdown or HTML to its sentences, as they are written but without the markup."""

import re
from typing import Any, NamedTuple

from ...utils import needs_extra
from .markup import blocks

# pysbd's time grows with the square of what it is given.
_WINDOW = 2000
# pysbd also cuts before a label such as (ii), and after abbreviations that it does not know. A | marks its cut.
_FALSE_END = re.compile(
    r"[\w,] \||\b(?:[Cc]f|viz|vs|e\.g|i\.e|incl|Ft|Hon|Pres)\. \||\b[A-Za-z]{1,4}\. \|[a-z]|[ap]\.m\. \|[A-Z]{2}"
    r"|\b(?:al|approx|ca?|est|[Ee]xt|[Vv]ols?|[Cc]h|Figs?|Eqn?s?|Refs?|Sect?|Tab|Apt|Ste|Nos|Inc|Ltd|Co)"
    r"\. \|[^A-Z]"
)


class Sentence(NamedTuple):
    """One line without markup, and whether it is the last of its paragraph, heading, list item or table row."""

    text: str
    ends_block: bool


def split_sentences(text: str, language: str) -> list[Sentence]:
    """The sentences of `text`, without its markup."""
    sentences = []
    for block in blocks(text):
        *first, last = _sentences(block, language)
        sentences += [*(Sentence(each, False) for each in first), Sentence(last, True)]
    return sentences


def _sentences(line: str, language: str) -> list[str]:
    """pysbd only says where to cut, since its own pieces lack the signs that it uses as placeholders."""
    cuts = [0]
    start = 0
    while start < len(line):
        position = start
        stop = start + _WINDOW
        for piece in _segmenter(language).segment(line[start:stop])[:-1]:
            position = max(line.find(piece, position, stop), position) + len(piece)
            if line[position - 1 : position] == " " and not _is_false_end(line, position):
                cuts.append(position)
        start = cuts[-1] if cuts[-1] > start and stop < len(line) else stop
    return [line[first:last].strip() for first, last in zip(cuts, [*cuts[1:], len(line)], strict=True)]


def _is_false_end(line: str, position: int) -> bool:
    before = line[max(position - 12, 0) : position]
    after = line[position : position + 2]
    return bool(_FALSE_END.search(f"{before.replace('|', ' ')}|{after}"))


def _segmenter(language: str) -> Any:
    """A new one each time, as it keeps the text that it works on and threads would mix theirs up."""
    with needs_extra("tts"):
        from pysbd import Segmenter
        from pysbd.languages import LANGUAGE_CODES

    code = language.partition("-")[0]
    return Segmenter(code if code in LANGUAGE_CODES else "en", clean=False)
