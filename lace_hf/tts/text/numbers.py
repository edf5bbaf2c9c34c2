"""The English numbers that wetext misreads, as patterns with their replacements."""

import re

from .spelling_out import Rule, spell_out

# `calendar` would give them in the language of the machine.
_MONTHS = "January|February|March|April|May|June|July|August|September|October|November|December"
_MONTH = rf"(?:{_MONTHS}|(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\.?)"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_YEAR = r"(?:1[1-9]|20)\d\d"
_ROMAN = r"(?=[IVXLC])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXLC])\b"
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}
_NOT_THE_PRONOUN = r"(?!I(?: \w|'[^s]))"
_COUNTED = "Act|Article|Book|Canto|Chapter|Class|Episode|Level|Part|Phase|Scene|Section|Stage|Table|Type|Volume|War"
_RULERS = "Charles|Edward|Elizabeth|Francis|George|Henry|James|Louis|Napoleon|Peter|Philip|Richard|William"
_CURRENCIES = {"$": ("dollar", "cent", "cents"), "£": ("pound", "penny", "pence"), "€": ("euro", "cent", "cents")}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_UNITS = {"m": "meter", "g": "gram", "ft": "foot", "lb": "pound", "oz": "ounce", "ml": "milliliter"}
_UNITS |= {"km": "kilometer", "cm": "centimeter", "mm": "millimeter", "kg": "kilogram", "mg": "milligram"}
_UNITS |= {"MB": "megabyte", "GB": "gigabyte", "TB": "terabyte"}
_AMOUNT = r"\d{1,15}(?:,\d{3}){0,4}(?:\.\d+)?"
_PHONE = (
    r"(?<!\w)\+\d{1,3}(?:[ .-]?\(?\d{1,4}\)?){2,5}\d{3}\b"
    r"|(?<![\w.-])(?:\(\d{3,5}\) ?\d{3,4}[ -]|(?:1-)?\d{3}[-.]\d{3}[-.]|0\d{2,4} \d{3,4} |\d{3}-(?!\d\d00))\d{4}\b"
)


def _cardinal(number: int | str) -> str:
    return spell_out(str(number))


def _ordinal(digits: int | str) -> str:
    number = int(digits)
    suffix = "th" if number % 100 // 10 == 1 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return spell_out(f"{number}{suffix}")


def _value(roman: str) -> int:
    values = [_ROMAN_VALUES[letter] for letter in roman]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))


def _month(name: str) -> str:
    return next(month for month in _MONTHS.split("|") if month.startswith(name[:3]))


def _digit_by_digit(match: re.Match[str]) -> str:
    groups = (" ".join(map(_cardinal, group)) for group in re.findall(r"\d+", match[0]))
    return "plus " * match[0].startswith("+") + ", ".join(groups)


def _price(match: re.Match[str]) -> str:
    article, minus, country, sign, whole, fraction, scale = match.groups("")
    (unit, cent, cents), small = _CURRENCIES[sign], ""
    if len(fraction) == 3 and not scale:
        fraction, count = "", int(fraction[1:])
        small = f"{_cardinal(count)} {cent if count == 1 or article else cents}" if count else ""
    # With its thousands marked, a number is not taken for a year.
    number = spell_out(f"{int(whole.replace(',', '')):,}{fraction}")
    amount = f"{number} {_SCALES.get(scale.lower(), scale.strip())}".rstrip()
    unit = f"{country} {unit}".lstrip()
    large = "" if small and whole == "0" else f"{amount} {unit}{'s' * (amount != 'one' and not article)}"
    return article + f"{minus and 'minus'} {large} {small}".strip()


def _decade(match: re.Match[str]) -> str:
    return re.sub("y$", "ie", _cardinal(match[1])) + "s"


ROMAN: list[Rule] = [
    (r"\b(World War|Chapter|Volume) I\b", r"\1 one"),
    (
        rf"\b({_COUNTED}|{_COUNTED.upper()}|(?:{_COUNTED.lower()})(?= [IVX]{{2}})) "
        rf"{_NOT_THE_PRONOUN}(?![LC]\b)({_ROMAN})",
        lambda match: f"{match[1]} {_cardinal(_value(match[2]))}",
    ),
    (
        rf"\b({_RULERS}|[A-Z][a-z]+(?= [IVX]{{2}})) {_NOT_THE_PRONOUN}(?![LC]|.\. [A-Z])({_ROMAN})",
        lambda match: f"{match[1]} the {_ordinal(_value(match[2]))}",
    ),
]
ARABIC: list[Rule] = [
    (_PHONE, _digit_by_digit),
    # A currency's sign may stand apart from its amount, or after it.
    (r"(?<!\d)([$£€]) (?=\d)", r"\1"),
    (rf"(?<![\w$£€.,])({_AMOUNT}) ?([$£€])(?!\w)", r"\2\1"),
    (r"([$£€])(\d[\d,.]*)[-\u2013][$£€]?(?=\d)", r"\1\2 to \1"),
    (
        r"(?i)(\ban? )?((?<!\S)-)?(\b[a-z]{1,3})?([$£€])(\d{1,15}(?:,\d{3}){0,4})(\.\d+)?"
        r"(k|m|bn?| (?:thousand|[mb]illion|trillion))?\b",
        _price,
    ),
    # A measure that describes a noun is singular: a five kilometer run.
    (
        rf"\b([Aa]n? {_AMOUNT}|{_AMOUNT}(?=-))[ -]({'|'.join(_UNITS)})\b(?![/²³])",
        lambda match: f"{match[1]} {_UNITS[match[2]]}",
    ),
    (
        rf"(?<![\d-])({_YEAR})[-\u2013]({_YEAR}|\d\d)\b(?![-\u2013])",
        lambda match: f"{_cardinal(match[1])} to {_cardinal(match[2])}",
    ),
    (r"(?:\b|')((?:1[1-9]|20)\d0|(?:(?<=')|(?<=[Tt]he )|(?<=(?:his|her|eir) ))[1-9]0)'?s\b", _decade),
    (r"(?<=[\dm%]) ?\u2013 ?(?=\d)|(?<=%)-(?=\d)", " to "),
    (
        rf"\b({_MONTH}) ({_DAY})(?:st|nd|rd|th)?\b(?![.:]\d)",
        lambda match: f"{_month(match[1])} {_ordinal(match[2])}",
    ),
    (
        rf"(?<![.:,])\b(?:[Tt]he )?({_DAY})(?:st|nd|rd|th)? (?:of )?({_MONTH})(?!\w)",
        lambda match: f"the {_ordinal(match[1])} of {_month(match[2])}",
    ),
    (r"\b(\d)' ?(\d\d?)\"", r"\1 foot \2"),
    (r"\b(\d{1,9})(?:st|nd|rd|th)(?=-)", lambda match: _ordinal(match[1])),
    (r"\b24/7\b", "twenty four seven"),
    (r"\b\d+(?:\.\d+){2,}", lambda match: " point ".join(map(_cardinal, match[0].split(".")))),
    # wetext takes them for minutes.
    (r"(?<![\d.,])1 m\b(?![/²³])", "1 meter"),
    (r"(?<=\d) m\b(?![/²³])", " meters"),
]
