"""Plain text, Markdown or HTML to its blocks: paragraphs, headings, list items and table rows, without the markup."""

import functools
import html
import re
from collections.abc import Iterator
from typing import Any

from ...utils import needs_extra

# Text that is wrapped to a width has longer lines than this, so a shorter one was ended on purpose.
_SHORT_LINE = 50
_GOES_ON = re.compile(r"(?:[,;&-]|\b(?:an?|the|and|or|but|of|to|in|on|at|by|for|from|with|that|Mrs?\.|Ms\.|Dr\.))$")
_CODE_OR_HIDDEN = re.compile(
    r"(```.*?```|`[^`\n]*`)|<!--(?:(?!<!--).)*?-->|<(script|style)\b(?:(?!<\2).)*?</\2>|<!doctype [^<>]*>",
    re.DOTALL | re.IGNORECASE,
)
_CODE_LANGUAGE = re.compile(r"\s*(?:[a-z\d+#-]+(?: \S*[={].*)?|[A-Za-z+#]+(?<=[A-Z+#])|Python|Java\w*)?\s*")
_BLOCK_TAG = re.compile(r"p|div|h[1-6r]|[uod]l|li|d[dt]|tr|table|blockquote|pre|section|article|title|\w*caption")
_TAGS = {"br": "\n", "td": "\t", "th": "\t", "sub": " ", "sup": " ", "option": "\n", "button": " "}
_BLOCK_END = "\f"
# It stands in for an asterisk that Markdown must not take for emphasis.
_STAR = "\ue000"
_NOT_MARKUP: list[tuple[str, Any]] = [
    (r"(?:(?<=[\d)])|(?<=\b[A-Za-z]))(?<!\*.)\*\*?(?=[\w(])|(?<=\w)\*(?:\*(?=\d)|(?=\w))", lambda m: _STAR * len(m[0])),
    (r"<(?=/?\w+> (?:tag|element)s?\b)", r"\\<"),
    (r"(?m)^ *>(?==|\d)", r"\\>"),
    (r"(?<=\d)<sup>(?=-?\d)", "^"),
    (r"<sup>(st|nd|rd|th)</sup>", r"\1"),
    (r"\[\^(?=\w+\])", "["),
]


def blocks(text: str) -> Iterator[str]:
    """Each block on one line. Only markup is left out, which includes a link's target where the link has a text."""
    text = _CODE_OR_HIDDEN.sub(lambda match: match[1] or "", text)
    # Tildes mark a heading or a change of scene more often than code.
    text = re.sub(r"(?m)^ *~{3,}(.*)", lambda match: f"\n{_fence_title(match[1])}\n", text)
    for pattern, replacement in _NOT_MARKUP:
        text = re.sub(pattern, replacement, text)
    source = re.split(r"\r\n?|\n", text)
    closed = set(re.findall(r"</(\w+)", text.lower()))
    label = ""
    row = ""
    cells = None
    for token in _markdown().parse(text):
        lines: list[str] = []
        if token.type == "list_item_open" and token.info:
            label += f"{token.info}: "
        elif token.type == "tr_open":
            row = source[token.map[0]]
            cells = list[str]()
        elif token.type == "tr_close" and cells is not None:
            # Markdown drops the cells that the header has no column for.
            extra = re.split(r"(?<!\\)\|", row.lstrip("> \t").removeprefix("|"))[len(cells) :]
            cells += [_inline_text(_markdown().parseInline(cell)[0], closed) for cell in extra]
            lines = ["\t".join(cells)]
            cells = None
        elif token.type == "fence":
            lines = [_fence_title(token.info), *token.content.replace("\t", " ").splitlines()]
        elif token.type == "inline" and cells is not None:
            cells.append(_inline_text(token, closed))
        elif token.type == "inline":
            parts = _inline_text(token, closed).split(_BLOCK_END)
            lines = [line for part in parts for line in _unwrapped(part.splitlines())]
        elif token.type == "list_item_close" and label:
            lines = [label.rstrip(": ") + "."]
            label = ""
        for line in filter(str.strip, lines):
            line = ", ".join(filter(None, map(str.strip, line.split("\t"))))
            yield " ".join(f"{label}{line}".replace(_STAR, "*").split())
            label = ""


def _fence_title(info: str) -> str:
    return "" if _CODE_LANGUAGE.fullmatch(info) else info.strip("~ \r")


def _inline_text(token: Any, closed: set[str]) -> str:
    if token.type.endswith("break"):
        return "\n"
    if token.type == "html_inline":
        return _tag_text(token.content, closed)
    if token.children is None:
        return str(token.content).replace("\t", " ")
    return "".join(_inline_text(child, closed) for child in token.children)


def _tag_text(tag: str, closed: set[str]) -> str:
    """Angle brackets also hold placeholders, types and the middle of "a<b and c>d", which are text to say."""
    name = re.split(r"[\s/>]", tag.lower().lstrip("</"))[0]
    is_known = name in ("br", "hr", "p", "li") or (closed and (name in _TAGS or _BLOCK_TAG.fullmatch(name)))
    if not (name in closed or re.search("=|/>", tag) or (is_known and " " not in tag)):
        return tag
    if _BLOCK_TAG.fullmatch(name):
        return _BLOCK_END
    alt = re.search(r"""\salt=(["'])(.*?)\1""", tag)
    return f" {html.unescape(alt[2])} " if alt else _TAGS.get(name, "")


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


@functools.cache
def _markdown() -> Any:
    with needs_extra("tts"):
        from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"maxNesting": 100})
    # What follows the brackets in "Moor [7](2011)" and "[sic](laughs)" is no link's target.
    parser.validateLink = lambda url: bool(re.search(r"[/#:]|\.[A-Za-z]", url))  # type: ignore[method-assign]
    # An indented paragraph and a footnote are text to say, and so is what a block of HTML holds.
    return parser.enable(["table", "strikethrough"]).disable(["code", "reference", "html_block"])
