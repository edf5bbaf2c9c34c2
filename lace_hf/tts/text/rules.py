"""What the rules of reading are made of: patterns, and numbers in English words.

A rule is a pattern and the words that replace it. What no rule knows stays as it is written.
"""

import functools
import re
from collections.abc import Callable, Iterable

from ...utils import needs_extra

Match = re.Match[str]
Rule = tuple[str, str | Callable[[Match], str | None]]
"""A pattern, and a template or a function. A function that returns None leaves its match to later rules."""

# A next word that makes a number a count.
PLURAL_NOUN = r" (?:people|[a-z]*men|children|percent|feet|(?!(?:was|has|does|its|always)\b)[a-z]{2,}[^\Wsui]s)\b"
# A mark or a word of grammar, which shows that a number describes no noun.
PHRASE_END = (
    r"(?: ?(?:[^\w\s%&'-]|$)| (?:an?|the|and|or|but|to|in|on|at|by|for|from|with|as|if|so|when|that|until|after|"
    r"before|through|each|every|is|was|were|ha[sd]|will|I|s?he|it|we|you|they|this|there|today|tomorrow|[a-z]{3,}ed)\b)"
)
# Context is this many characters on each side, so that a long sentence takes linear time.
_REACH = 40

NUMBER = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
"""A pattern for 7, 1,500, 3.25 and .5."""

# In digits. Numbers have names up to the trillions.
_LONGEST = 15


def apply(rules: list[Rule], text: str) -> str:
    """`text` after each rule in turn."""
    for pattern, words in rules:
        text = re.sub(pattern, words if isinstance(words, str) else functools.partial(_set_apart, words), text)
    return text


def _set_apart(read: Callable[[Match], str | None], match: Match) -> str:
    if (words := read(match)) is None:
        return match[0]
    start, end = match.span()
    space_before = " " if match.string[start - 1 : start].isalnum() else ""
    space_after = " " if match.string[end : end + 1].isalnum() and words[-1] != " " else ""
    return space_before + words + space_after


def follows(match: Match, pattern: str) -> bool:
    """Whether `pattern`, in any case and from the start of a word, comes just before the match."""
    return bool(re.search(rf"(?i)\b(?:{pattern}) *$", match.string[max(match.start() - _REACH, 0) : match.start()]))


def precedes(match: Match, pattern: str) -> bool:
    """Whether `pattern` comes just after the match."""
    return bool(re.match(pattern, match.string[match.end() : match.end() + _REACH]))


def letters(word: str) -> str:
    """A word letter by letter, which is never the wrong word."""
    return " ".join(filter(str.isalpha, word.upper()))


def table(entries: str) -> dict[str, str]:
    """`"km kilometer, ft foot"` as a dictionary from each entry's first word to the rest."""
    return dict(entry.strip().split(" ", 1) for entry in entries.split(","))


def any_of(keys: Iterable[str]) -> str:
    """A pattern for the longest key that fits."""
    return f"(?:{'|'.join(map(re.escape, sorted(keys, key=len, reverse=True)))})"


@functools.lru_cache(4096)
def _integer(number: int, kind: str = "cardinal") -> str:
    with needs_extra("tts"):
        from num2words import num2words

    return str(num2words(number, to=kind)).replace(",", "").replace("-", " ")


def digits(number: str) -> str:
    """Digit by digit."""
    return " ".join(_integer(int(digit)) for digit in number if digit.isdecimal())


def cardinal(number: str) -> str:
    """A `NUMBER` as an amount. One with a leading zero, or too long to have a name, is read by its digits."""
    whole, _, decimals = number.replace(",", "").partition(".")
    words = _integer(int(whole)) if 0 < len(whole) <= _LONGEST and whole[0] != "0" else digits(whole)
    return f"{words} point {digits(decimals)}".lstrip() if decimals else words


def ordinal(number: str) -> str:
    """An integer as a rank."""
    return _integer(int(number.replace(",", "")), "ordinal")


def pair(number: str) -> str:
    """The last two digits of a year or a time."""
    return "hundred" if number == "00" else re.sub("^zero", "oh", cardinal(number))


def year(number: str) -> str:
    """Three or four digits, as in nineteen oh six."""
    return cardinal(number) if number[1:3] == "00" and number[3:] else f"{cardinal(number[:-2])} {pair(number[-2:])}"
