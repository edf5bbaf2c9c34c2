"""The English names of signs, as patterns with their replacements. A sign with no usual name gets Unicode's."""

import re
import unicodedata

from .rules import NUMBER, Match, Rule, apply, letters, table

GREEK = r"(?<![\u0370-\u03ff])[\u0391-\u03c9](?![\u0370-\u03ff])"

_NAMES = table(
    """<= less than or equal to, ≤ less than or equal to, >= greater than or equal to, ≥ greater than or equal to,
    != is not equal to, ≠ is not equal to, = equals, == equals, ≈ is about, < less than, > greater than, -> to, → to,
    ± plus or minus, × times, ÷ divided by, \u2212 minus, ² squared, ³ cubed, ° degrees, / slash, \\ backslash, * star,
    _ underscore, & and, @ at, # hash, © copyright, ™ trademark, | bar, ^ caret, ` backtick"""
)
_IN_ADDRESSES = {".": "dot", ":": "colon", "-": "dash", "http": "HTTP", "https": "HTTPS", "www": "WWW"}
_ADDRESS = (
    r"(?<![\w.+-])(?:https?://|www\.|[\w.+-]+@(?=[\w-]+\.\w)|(?=[\w.-]+\.(?:com|org|net|edu|gov|io|ai|uk|de)\b))"
    r'[^\s"()]*[\w/]'
)
_OPERAND = rf"\(*-?(?:{NUMBER}(?:(?!x\d)[a-z])?|[A-Za-z])(?![^\W²³]|')[²³%]?\)*"
_EXPRESSION = rf"(?<![\w.(',/-]){_OPERAND}(?: ?(?:[<>!=]=|\*\*|[-+*/×÷^=<>≤≥≠≈\u2013]|x(?= ?\d)) ?{_OPERAND})+"
_OPERATORS: list[Rule] = [
    (r"\*\*|\^", " to the power of "),
    (r"\*|(?<=\d) ?x ?(?=\d)", " times "),
    ("/", " divided by "),
    (r"[-\u2013]", " minus "),
]


def _name(sign: str) -> str:
    return _NAMES.get(sign) or re.sub("^GREEK .* |-| SIGN$", " ", unicodedata.name(sign)).lower()


def _named(match: Match) -> str:
    return f" {_name(match[0]).strip()} "


def _address(match: Match) -> str:
    """Any mark that is left in an address would become a pause."""
    parts = re.findall(r"[^\W_]+|.", match[0])
    return " ".join(_IN_ADDRESSES.get(part) or (part if part.isalnum() else _name(part)) for part in parts)


def _arithmetic(match: Match) -> str | None:
    """A hyphen or a slash is an operator only beside one that is nothing else. In n=10-20, it is still a range."""
    span = re.fullmatch(r"[A-Za-z] ?[=<>≈] ?(\d+\.?\d*)[-\u2013](\d+\.?\d*)%?", match[0])
    # Stars between letters may hide a word's own.
    is_sum = re.search(r"[+×÷^=<>≤≥≠≈]|\d / \d|[\d )]\*|\*[\d(]", match[0])
    if not is_sum or (span and float(span[1]) < float(span[2])):
        return None
    return " ".join(apply(_OPERATORS, match[0]).split())


ADDRESSES: list[Rule] = [(r"<([^\s<>=\d][^\s<>]*)>", r"(\1)"), (_ADDRESS, _address)]
ARITHMETIC: list[Rule] = [(_EXPRESSION, _arithmetic), (r"(?<=[\w)])\^(?=[\w(-])", " to the power of ")]
BESIDE_NUMBERS: list[Rule] = [
    (r"(?<=\d)[eE]-(?=\d)", " E minus "),
    (r"\+/-", "±"),
    (r"(?<![^\s(=:<>~≈\"])[-\u2013](?=[$£€]?\.?\d)|(?<=[$£€])-(?=\d)", "\u2212"),
    (r"([$£€])\u2212", "\u2212\\1"),
    (r"(?<=\d) x (?=\d)", " times "),
    (r"\b([1-9]\d*)x(?=\d+(?:x\d+)?\b)", r"\1 by "),
    (r"(?<!\w)~ ?(?=[$£€]?\d)", " about "),
    (r"\b[A-Z]{1,2}(?=&[A-Z]\b)", lambda match: letters(match[0])),
    # A row of signs is an ornament.
    (r"(?<!\S)([=*~#_])\1{2,}(?!\S)", ""),
    (r"[<>!=]=|->|[≤≥≠≈<>=±×÷→+%\u2212]", _named),
]
THE_REST: list[Rule] = [
    (r"(?<! )\u2013(?! )", "-"),
    (r"[·•]", ", "),
    (rf"[^\w\s\"'(),.:;!?¡¿…—\u2013\u0300-\u036f-]|[_²³\u2070-\u218f\u2460-\u24ff]|{GREEK}", _named),
]
