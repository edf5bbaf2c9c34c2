"""What the digits of an English sentence stand for: a code, a range, a rank, a year, or else a plain number."""

import re
import unicodedata

from .dates import MONTHS
from .measures import CURRENCY, MEASURE, UNIT
from .rules import (
    NUMBER,
    PHRASE_END,
    PLURAL_NOUN,
    Match,
    Rule,
    any_of,
    cardinal,
    digits,
    follows,
    letters,
    ordinal,
    precedes,
    table,
    year,
)

_PHONE = (
    r"(?<![\w)])\+\d{1,3}(?!(?: \d{3})* 000\b)(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d){7,12}\b"
    r"|(?<![\w.,$£€-])(?:(?:1[ -])?\(\d{3,5}\)[ -]?\d{3,4}[ .-]|(?:1[ .-])?\d{3}[ .-]\d{3}[ .-]|0\d{2,4} \d{3,4} "
    r"|555-)\d{4}(?:\b|(?=x))(?!-\d)"
)
_BEFORE_A_PHONE = r"(?:call|dial|text|(?:tele)?phone|tel|fax|number)\b(?: (?:me|us|him|her|is|at|on))*[.:]?"
_NAMED_CODE = r"(?:zip|(?:zip|post|postal|area) ?code|pin|extension|call|dial|P\.? ?O\.? box)(?: is|:)?"
_BEFORE_ZIP = r"(?-i:[A-Z] [A-Z],?|[A-Z][a-z]+, (?:[A-Z][a-z]+ ){1,2})"
_IDIOMS = table("24/7 twenty four seven, 9/11 nine eleven, 20/20 twenty twenty, 401(k) four oh one K")
_BEFORE_A_SCORE = r"(?:w[io]ns?|beat|lost|led|leads?|drew|tied|score[ds]?|defeated|voted?|odds)(?: \w+){0,2}"
_AFTER_A_SCORE = r"(?:win|loss|lead|draw|tie|victory|defeat|vote|majority|odds|job)\b"
_BEFORE_A_RANGE = rf"{PLURAL_NOUN[1:]}|page|aged?|from|between|about|around|every|add|use|take|range(?: of| is)?|\w ?="
_BEFORE_A_YEAR = r"in|since|until|during|as of|year(?: is| was)?|circa|early|late|mid-?|the|an?|his|her|its|their"
_BEFORE_A_YEAR += rf"|\w+'s|AD|FY|(?:{MONTHS})(?: \w+){{0,2}},?"
_MAY_LEAD_TO_A_YEAR = r"from|by|between|\d{4} (?:to|and)"
_AMOUNT = rf"{NUMBER}(?:[:/\u2044]\d+)*"
_SUFFIX = rf"(?: ?(?:%|(?i:[ap]\.?m\.?)|{UNIT}|{CURRENCY}|[mb]illion|BCE?|AD)|'?s|st|nd|rd|th|[kKMBx]|bn)"


def _code(match: Match) -> str:
    groups = ", ".join(map(digits, re.findall(r"\d+", match[0])))
    return f"plus {groups}" if match[0].startswith("+") else groups


def _chain(match: Match) -> str:
    """Three or more numbers with hyphens are a formation such as 4-4-2, or a code."""
    return _code(match) if re.search(r"\d{3}", match[0]) else ", ".join(map(cardinal, match[0].split("-")))


def _dotted(match: Match) -> str:
    parts = match[0].split(".")
    is_address = len(parts) == 4 and all(len(part) <= 3 and int(part) < 256 for part in parts)
    if is_address and not follows(match, "v|version|section"):
        return " dot ".join(map(digits, parts))
    return " point ".join(map(cardinal, parts))


def _spaced_thousands(match: Match) -> str | None:
    """In "12 500" and "100 200 300", each group may be a number of its own."""
    is_one = re.search(r" 0|^\d\d? .* ", match[0]) or precedes(match, f" ?{CURRENCY}")
    return match[0].replace(" ", ",") if is_one or re.match(CURRENCY, match[0]) else None


def _range(match: Match) -> str | None:
    """A hyphen also joins the parts of a label, as in Table 2-3, so it is "to" only between amounts or scores."""
    sign, first, suffix, dash, last, last_suffix = match.groups("")
    low = _size(first)
    high = _size(last)
    is_tight = " " not in dash
    is_marked = (last_suffix and (suffix or is_tight)) or dash == "\u2013" or (":" in first and ":" in last)
    is_years = 1000 <= low < 2100 and (low < high < 2100 or (is_tight and 0 < high - low % 100 < 20))
    is_score = follows(match, _BEFORE_A_SCORE) or precedes(match, rf"\d+ {_AFTER_A_SCORE}")
    is_amount = sign or last_suffix or re.search(r"[:,\u2044]|\..* .*\.", f"{first} {last}") or _is_counted(match)
    if is_marked or is_years or (is_score and high < 200) or (is_amount and low < high and not suffix.isupper()):
        return f"{sign}{first}{suffix} to "
    return None if is_tight or len(first) > 3 else f"{sign}{first}{suffix} dash "


def _size(amount: str) -> float:
    top, *bottom = re.split("[/\u2044]", amount.replace(",", "").partition(":")[0])
    return float(top) / max(float(bottom[0]), 1) if bottom else float(top)


def _is_counted(match: Match) -> bool:
    """After a name, what looks like a plural may be a verb: Figure 4-7 shows."""
    if precedes(match, rf"[\d.,/]+[ -](?:more |business |working )?(?:people|{MEASURE})"):
        return True
    is_plural = follows(match, "(?-i:(?!the )[a-z]+)") and precedes(match, rf"[\d.,]+{PLURAL_NOUN}")
    return is_plural or follows(match, _BEFORE_A_RANGE)


def _is_year(match: Match) -> bool:
    """Four digits are a year after a word that leads to one, or where they count nothing."""
    if not re.fullmatch(r"(?:1\d|20)\d\d", match[0]) or precedes(match, f" {MEASURE}(?<=s)"):
        return False
    is_likely = "1500" <= match[0] < "2040" or follows(match, _MAY_LEAD_TO_A_YEAR) or not follows(match, "(?-i:[a-z]+)")
    return follows(match, _BEFORE_A_YEAR) or (is_likely and precedes(match, f"{PHRASE_END}|'s|-| [A-Z]| saw"))


def _number(match: Match) -> str:
    number = match[0]
    if len(number) > 2 and number.isdecimal() and follows(match, _NAMED_CODE) and not precedes(match, PLURAL_NOUN):
        return digits(number)
    if _is_year(match):
        return year(number)
    # People mark the thousands of an amount this long.
    return digits(number) if re.fullmatch(r"\d{7,}(?<!000)", number) else cardinal(number)


def _superscript(match: Match) -> str | None:
    """It is a power on a number, a variable or a unit, and in a formula. Elsewhere it may mark a footnote."""
    is_formula = follows(match, r".*[=+].*[\w)]|[a-z] ?- ?\w\)") or precedes(match, " ?[=+]")
    if not (is_formula or follows(match, rf"(?!(?:19|20)\d\d)\d+|(?<!')\d*[^\W\d]|(?-i:\d*{UNIT})")):
        return f" {_plain_digits(match)}"
    return None if match[0] in ("²", "³") else f"to the power of {_plain_digits(match)}"


def _plain_digits(match: Match) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("\u2212", "-")


FORMS: list[Rule] = [
    (r"[\u2010-\u2012]", "-"),
    (r"⁻?[⁰¹²³⁴-⁹]+", _superscript),
    (r"[₀-₉]+|[①-⑳¼-¾⅐-⅞]", _plain_digits),
    # The Indian 1,00,000 and the Swiss 100'000.
    (r"(?<![\d,])[1-9]\d?(?:,\d\d){1,5},\d{3}\b", lambda match: f"{int(match[0].replace(',', '')):,}"),
    (r"(?<=\d)'(?=\d{3}\b)", ","),
    (r"(?<![\w/-])(\d\d?)-(?=[1-7]/[2348]\b)", r"\1 "),
]
CODES: list[Rule] = [
    (_PHONE, _code),
    (r"\b\d{3}-\d{4}\b(?!-)", lambda match: _code(match) if follows(match, _BEFORE_A_PHONE) else None),
    (r"(?<=[a-z], )([A-Z]{2})(?=,? \d{5}\b)|(?<=[a-z] )(?!US)[A-Z]{2}(?= \d{5}\b)", lambda match: letters(match[0])),
    (
        rf"\b\d{{5}}(?:-\d{{4}})?\b(?![.,-]\d|{PLURAL_NOUN})",
        lambda match: _code(match) if "-" in match[0] or follows(match, _BEFORE_ZIP) else None,
    ),
    (r"(?<![\d.])(\d+(?:\.\d+){3}):(?=\d)", r"\1 colon "),
    (r"(?<![\d.])\d+(?:\.\d+){2,}", _dotted),
    (r"(?<![\d.,:-])\d+(?:-\d+){2,}(?![.,:]?\d)", _chain),
    (r"(?<![\w/.-])50[/-]50(?![\w/]|[.,]\d)", "fifty fifty"),
    (rf"(?<![\w/.]){any_of(_IDIOMS)}(?![\w/]|\.\d)", lambda match: _IDIOMS[match[0]]),
    (rf"(?<![\w.,:/])(?<!\d ){CURRENCY}?[1-9]\d{{0,2}}(?: \d{{3}})+\b", _spaced_thousands),
]
RANGES: list[Rule] = [
    (rf"(?<!\w)(-{NUMBER}{_SUFFIX}?)--(?=\d)", r"\1 dash -"),
    (r"(?:(?<=\d)|(?<=\d%))~(?=\d)", "\u2013"),
    (
        rf"(?:(?<![\w.,:/])|(?<=\bFY))(?<![A-Z\d]-)({CURRENCY}?)({_AMOUNT})({_SUFFIX})?( [-\u2013] |--?|\u2013)"
        rf"(?=(?:{CURRENCY}|')?({_AMOUNT})(?:({_SUFFIX})(?!\w))?)",
        _range,
    ),
    (r"\b([12]\d{3} to )0(?=\d\b)", r"\1oh "),
]
THE_REST: list[Rule] = [
    (r"(?<![\d.,])(\d{1,9}|\d{1,3}(?:,\d{3}){1,3})(?i:st|nd|rd|th)(s?)\b", lambda match: ordinal(match[1]) + match[2]),
    # espeak-ng would take the first letter of A4 for an article, and the unit of 5mi for a word.
    (r"\b[Aa](?=\d)", "A-"),
    (r"(?<=\d)(?!to|of|up)[A-Za-z]{1,2}(?![A-Za-z])|\b[A-Z]{1,2}(?=\d)", lambda match: letters(match[0])),
    (r"(?<=\d)(?:,(?!\d{3}\b)|:)(?=\d)", ", "),
    (r"(?<=\d)\.(?=[A-Za-z])", " dot "),
    (r"(?:(?<=\d)|(?<=\d-))-(?=-?\d)", " dash "),
    (NUMBER, _number),
]
