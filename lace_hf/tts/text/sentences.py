"""Plain text or Markdown to its sentences, as they are written."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...utils.extras import needs_extra

# pysbd's time grows with the square of what it is given.
_WINDOW = 2000
# Text that is wrapped to a width has longer lines than this, so a shorter one was ended on purpose.
_SHORT_LINE = 50
_GOES_ON = re.compile(r"(?:[,;&-]|\b(?:an?|the|and|or|but|of|to|in|on|at|by|for|from|with|that|Mrs?\.|Ms\.|Dr\.))$")


class Sentence(NamedTuple):
    """One line without markup, and whether it is the last of its paragraph, heading, list item or table row."""

    text: str
    ends_block: bool


def split_sentences(text: str, language: str) -> list[Sentence]:
    """The sentences of `text`. Only markup is left out, which includes a link's target where the link has a text."""
    sentences = []
    for block in _blocks(text):
        *first, last = _sentences(block, language)
        sentences += [*(Sentence(each, False) for each in first), Sentence(last, True)]
    return sentences


def _blocks(text: str) -> Iterator[str]:
    # Markdown would take the middle of 2*3*4 for emphasis.
    spaced = re.sub(r"(?<=[\d)])\*(?=[\d(])", " × ", text)
    label, cells = "", None
    for token in _markdown().parse(spaced):
        lines: list[str] = []
        if token.type == "list_item_open":
            label += f"{token.info}: " * bool(token.info)
        elif token.type == "tr_open":
            cells = list[str]()
        elif token.type == "tr_close":
            lines, cells = [", ".join(filter(None, cells or []))], None
        elif token.type == "fence":
            lines = token.content.splitlines()
        elif token.type == "inline" and cells is not None:
            cells.append(_inline_text(token))
        elif token.type == "inline":
            lines = _unwrapped(_inline_text(token).splitlines())
        elif token.type == "list_item_close" and label:
            lines, label = [label.rstrip(": ") + "."], ""
        for line in filter(str.strip, lines):
            yield " ".join(f"{label}{line}".split())
            label = ""


def _inline_text(token: Any) -> str:
    if token.type.endswith("break"):
        return "\n"
    return "".join(map(_inline_text, token.children)) if token.children is not None else str(token.content)


def _unwrapped(lines: list[str]) -> list[str]:
    """Join the lines that only a margin has parted. A heading or a line of an address stays apart."""
    blocks: list[list[str]] = []
    for line in filter(None, map(str.strip, lines)):
        before = blocks[-1][-1] if blocks else ""
        stands_alone = len(before) < _SHORT_LINE and not (line[0].islower() or _GOES_ON.search(before))
        if not blocks or line[0] == "•" or stands_alone:
            blocks.append([])
        blocks[-1].append(line.removeprefix("•"))
    return list(map(" ".join, blocks))


def _sentences(line: str, language: str) -> list[str]:
    """pysbd only says where to cut, since its own pieces lack the signs that it uses as placeholders."""
    cuts, start = [0], 0
    while start < len(line):
        position, stop = start, start + _WINDOW
        for piece in _segmenter(language).segment(line[start:stop])[:-1]:
            position = max(line.find(piece, position, stop), position) + len(piece)
            if line[position - 1 : position] == " ":
                cuts.append(position)
        start = cuts[-1] if cuts[-1] > start and stop < len(line) else stop
    return [line[first:last].strip() for first, last in zip(cuts, [*cuts[1:], len(line)], strict=True)]


@functools.cache
def _markdown() -> Any:
    with needs_extra("tts"):
        from markdown_it import MarkdownIt

    # An indented paragraph, a tag and a footnote are all text to say.
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": 100})
    return parser.enable(["table", "strikethrough"]).disable(["code", "reference"])


def _segmenter(language: str) -> Any:
    """A new one each time, as it keeps the text that it works on and threads would mix theirs up."""
    with needs_extra("tts"):
        from pysbd import Segmenter
        from pysbd.languages import LANGUAGE_CODES

    code = language.partition("-")[0]
    return Segmenter(code if code in LANGUAGE_CODES else "en", clean=False)
