"""wetext, which turns English numbers, dates, times and units into words."""

import functools
import re
import textwrap
from collections.abc import Callable
from typing import Any

from ...utils.extras import needs_extra

Rule = tuple[str, str | Callable[[re.Match[str]], str]]
"""A pattern and its replacement, for what wetext misses."""

# Its memory grows quickly with its input.
_LONGEST = 400
_COUNT = "one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred"
_COUNTED_THOUSAND = re.compile(rf"(?:{_COUNT}|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty) thousand")
# wetext fails on quotes and brackets or escapes them. The rest keeps the words around 1,500 out of its mending, below.
_PASSING_BY = re.compile(r'(^\s+|\s+$|\s*(?:["()\\]|\bthousand\w*)\s*|\s+(?=1,\d{3}\b|100\d\b))')


def spell_out(text: str) -> str:
    """What wetext makes of `text`."""
    parts = _PASSING_BY.split(text)
    parts[::2] = [part and _stretch(part) for part in parts[::2]]
    return "".join(parts)


def _stretch(text: str) -> str:
    if len(text) > _LONGEST:
        return " ".join(map(_stretch, textwrap.wrap(text, _LONGEST, break_on_hyphens=False)))
    try:
        words = str(_normalizer().normalize(re.sub(r"(?<![\w.,])1(?=00\d\b)", "1,", text)))
    except (AssertionError, IndexError):
        # This is how it says that its grammar has no reading. It has one for smaller pieces.
        pieces = text.split() if " " in text else re.findall(r"\d+|[^\W\d]+|.", text)
        return " ".join(map(_stretch, pieces)) if len(pieces) > 1 else text
    # It reads 1,500 as "thousand five hundred", and without the comma put in above, 1000 as "ten hundred".
    return re.sub(r"(\w+ )?thousand\b", _with_count, words)


def _with_count(match: re.Match[str]) -> str:
    return match[0] if _COUNTED_THOUSAND.fullmatch(match[0]) else f"{match[1] or ''}one thousand"


@functools.cache
def _normalizer() -> Any:
    with needs_extra("tts"):
        from wetext import Normalizer

    return Normalizer(lang="en", operator="tn")
