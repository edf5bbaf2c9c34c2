"""The English names of signs, as patterns with their replacements. A sign with no usual name gets Unicode's."""

import re
import unicodedata

from .spelling_out import Rule

GREEK = r"(?<![\u0370-\u03ff])[\u0391-\u03c9](?![\u0370-\u03ff])"

_NAMES = {
    "<=": "less than or equal to",
    ">=": "greater than or equal to",
    "!=": "is not equal to",
    "->": "to",
    "≤": "less than or equal to",
    "≥": "greater than or equal to",
    "≠": "is not equal to",
    "≈": "is about",
    "<": "less than",
    ">": "greater than",
    "±": "plus or minus",
    "×": "times",
    "÷": "divided by",
    "→": "to",
    "/": "slash",
    "\\": "backslash",
    "*": "star",
    "_": "underscore",
    "&": "and",
    "@": "at",
    "#": "hash",
    "~": "about",
    "|": "bar",
    "°": "degrees",
    "²": "squared",
    "³": "cubed",
    "^": "caret",
    "`": "backtick",
}
_IN_ADDRESSES = {".": "dot", ":": "colon", "-": "dash", "~": "tilde", "http": "HTTP", "https": "HTTPS", "www": "WWW"}
_ADDRESS = (
    r"(?<![\w.+-])(?:https?://|www\.|[\w.+-]+@(?=[\w-]+\.\w)|(?=[\w.-]+\.(?:com|org|net|edu|gov|io|ai|uk|de)\b))"
    r'[^\s"()]*[\w/]'
)


def _name(sign: str) -> str:
    return _NAMES.get(sign) or re.sub("^GREEK .* |-| SIGN$", " ", unicodedata.name(sign)).lower()


def _named(match: re.Match[str]) -> str:
    return f" {_name(match[0])} "


def _address(match: re.Match[str]) -> str:
    """Any mark that is left in an address would become a pause."""
    parts = re.findall(r"[^\W_]+|.", match[0])
    return " ".join(_IN_ADDRESSES.get(part) or (part if part.isalnum() else _name(part)) for part in parts)


def _dash_between_numbers(match: re.Match[str]) -> str:
    return " minus " if re.search(r"[=<>+×÷]|times|divided", match.string) else " to "


ADDRESSES: list[Rule] = [(r"<([^\s<>=\d][^\s<>]*)>", r"(\1)"), (_ADDRESS, _address)]
ARITHMETIC: list[Rule] = [
    (r"(?<=[\d)]) ?\* ?(?=[\d(])|(?<=\d) x (?=\d)", " times "),
    (r"(?<=[\d)]) / (?=[\d(])", " divided by "),
    (r"(?<=\w)\^(?=[\w-])", " to the power of "),
    (r"(?<=[\d)]) - (?=[\d(])", _dash_between_numbers),
    (r"(?:(?<![^\s(])-|\u2212)(?=\.?\d)", " minus "),
    (r"[<>!]=|->|[≤≥≠≈<>=±×÷→~]", _named),
]
THE_REST: list[Rule] = [
    (r"[\u2010-\u2012]|(?<! )\u2013(?! )", "-"),
    (r"[·•]", ", "),
    (rf"[^\w\s\"'(),.:;!?¡¿…—\u2013\u0300-\u036f-]|[_²³¹¼-¾\u2070-\u218f\u2460-\u24ff]|{GREEK}", _named),
]
