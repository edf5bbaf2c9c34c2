"""English prices, units and fractions. A unit has a name only if it has one meaning, and its case counts."""

import math
import re

from .rules import (
    NUMBER,
    PHRASE_END,
    PLURAL_NOUN,
    Match,
    Rule,
    any_of,
    cardinal,
    follows,
    letters,
    ordinal,
    precedes,
    table,
)

_PREFIXES = table("n nano, μ micro, µ micro, m milli, c centi, k kilo, K kilo, M mega, G giga, T tera, P peta")
# Each unit has the prefixes that it is used with, as any others make a word or another abbreviation.
_METRIC = """meter m μµmck, gram g nμµmkK, second s nμµm, liter l μµmc, liter L μµm, watt W μµmkMGT, volt V μµmk,
    watt hour Wh mkMGT, amp A μµm, amp hour Ah m, ohm Ω mkM, hertz Hz kMGT, joule J kM, pascal Pa kMG, byte B kKMGTP,
    bit b MGT, bit bit kMG"""
_UNITS = {
    prefix + unit: _PREFIXES[prefix] + name
    for name, unit, prefixes in (entry.strip().rsplit(" ", 2) for entry in _METRIC.split(","))
    for prefix in prefixes
} | table(
    """m meter, g gram, s second, h hour, L liter, l liter, W watt, V volt, Ω ohm, Hz hertz, Pa pascal, Wh watt hour,
    dB decibel, dL deciliter, mmol millimole, kcal kilocalorie, ha hectare, KiB kibibyte, MiB mebibyte, GiB gibibyte,
    ft foot, \u2032 foot, \u2033 inch, yd yard, yds yard, mi mile, lb pound, lbs pound, oz ounce, gal gallon, qt quart,
    tsp teaspoon, tbsp tablespoon, Tbsp tablespoon, sec second, secs second, min minute, mins minute, hr hour,
    hrs hour, wk week, yr year, yrs year, mph mile per hour, kph kilometer per hour, fps frame per second,
    kbps kilobit per second, Mbps megabit per second, Gbps gigabit per second, ¢ cent, ° degree,
    °C degree Celsius, °F degree Fahrenheit, ℃ degree Celsius, ℉ degree Fahrenheit"""
)
_UNITS["fl oz"] = "fluid ounce"
# One letter is as often a label, a direction or a variable, so it is a unit only before these words.
_AFTER_A_LETTER = table(
    """m tall|high|wide|deep|thick|above|below|race|sprint|freestyle|hurdles, g of, L of, l of,
    W bulb|charger|motor|panel, V battery|supply|outlet, s later|timeout|delay, h later|ago"""
)
_IRREGULAR = table("foot feet, penny pence, yen yen, won won, real reais, inch inches, half halves")
_POWERS = {"²": "square ", "³": "cubic ", "": ""}
_CURRENCIES = table("$ dollar, £ pound, € euro, ¥ yen, ₹ rupee, ₩ won, R$ real")
_CENTS = table("$ cent, £ penny, € cent")
_SCALES = table(
    """k thousand, m million, mm million, mn million, mil million, mln million, b billion, bn billion, bil billion,
    bln billion, t trillion, tn trillion, trn trillion, cr crore"""
)

UNIT = any_of(_UNITS)
CURRENCY = "[$£€¥₹₩]"
_PER = rf"/(?:({UNIT})(²?)|(second|minute|hour|day|night|week|month|year|person|user|share|gallon|barrel))(?!\w)"
# A letter that stands apart may begin a noun, as in "a $5 B movie".
_SCALE = (
    rf"(?i:(?: (?=\w\w|\w{PHRASE_END})|(?:(?<=\.\d)|(?<=\.\d\d)) (?!t))?{any_of(_SCALES)}"
    r"|[ -](?:hundred|thousand|[a-z]+illion|lakh|crore)s?)\b"
)
# A word that only an amount comes before.
MEASURE = (
    rf"(?:{any_of([*_UNITS.values(), *_CURRENCIES.values(), *_IRREGULAR.values()])}|day|month|cup|spoon|pint|acre|byte"
    r"|bit|ton|times|point|percent|hundred|thousand|[mb]illion)s?\b"
)
_AFTER_A_FRACTION = rf" of | full|(?: to [\d/]+)?[ -](?:an? )?(?:{MEASURE}|tb?sp)"
_FRACTION = r"(?:(\d{1,3}) )?(\d\d?)([/\u2044])(\d\d?)"


def _plural(name: str) -> str:
    # The noun is the last word, unless "per" or a name follows it.
    noun, *rest = re.split(r"( per .*| [A-Z][a-z].*)", name)
    return re.sub(r"\w+(?<!z)$", lambda last: _IRREGULAR.get(last[0], last[0] + "s"), noun) + "".join(rest)


def _counted(amount: str, name: str, match: Match) -> str:
    """A measure that describes a noun is singular: a five kilometer run."""
    describes = follows(match, "an?") and precedes(match, " [A-Za-z]")
    return f"{amount} {name if amount == 'one' or describes else _plural(name)}"


def _per(match: Match) -> str | None:
    if not follows(match, MEASURE):
        return None
    unit, square, word = match.groups()
    name = word or _UNITS[unit]
    return f"per {name} squared" if square else f"per {name}"


def _price(match: Match) -> str:
    country, sign, low, low_scale, number, scale = match.groups("")
    if country + sign in _CURRENCIES:
        sign = country + sign
        country = ""
    name = f"{country} {_CURRENCIES[sign]}".lstrip()
    whole, _, cents = number.partition(".")
    has_cents = len(cents) == 2 or (len(cents) == 1 and precedes(match, f"{PHRASE_END}| per "))
    if low or scale or sign not in _CENTS or not has_cents:
        amounts = ((each, word.lower().lstrip(" -")) for each, word in ((low, low_scale), (number, scale)) if each)
        words = " to ".join(f"{cardinal(each)} {_SCALES.get(word, word)}".rstrip() for each, word in amounts)
        return _counted(words, name, match)
    parts = ((whole, name), (cents.ljust(2, "0"), _CENTS[sign]))
    said = [_counted(cardinal(each.lstrip("0")), unit, match) for each, unit in parts if each.strip("0")]
    return " ".join(said) or f"zero {_plural(name)}"


def _measure(match: Match) -> str | None:
    number, gap, square, unit, power = match.groups("")
    if unit in _AFTER_A_LETTER:
        is_length = unit == "m" and (square or power or (gap and precedes(match, r" (?:long|away|apart|run)\b")))
        is_reading = unit in "gshV" and gap and "." in number
        if not (is_length or is_reading or precedes(match, rf"{_PER}|[ -](?:{_AFTER_A_LETTER[unit]})s?\b")):
            return None
    # A prime also marks minutes of arc, and the two ends of a strand of DNA.
    is_strand = number in ("3", "5") and not precedes(match, rf" (?:long|{_AFTER_A_LETTER['m']})\b")
    if unit == "\u2032" and (is_strand or follows(match, r"\d+°")):
        return None
    amount = cardinal(number)
    name = _POWERS["²" if square else power] + _UNITS[unit]
    return f"{amount} {name}" if gap == "-" else _counted(amount, name, match)


def _fraction(match: Match) -> str | None:
    """A slash also writes dates, scores and pages, so a fraction needs the words of an amount around it."""
    whole, top, bar, bottom, unit = match.groups("")
    is_amount = whole or unit or match[0][-1].isalpha() or precedes(match, _AFTER_A_FRACTION)
    is_proper = top[0] != "0" != bottom[0] and int(top) < int(bottom) and math.gcd(int(top), int(bottom)) == 1
    if bar == "/" and not (is_proper and (is_amount or follows(match, "add|about|nearly|than"))):
        return None
    part = {"2": "half", "4": "quarter"}.get(bottom) or ordinal(bottom)
    words = f"{cardinal(top)} {part if top == '1' else _plural(part)}"
    if whole:
        words = f"{cardinal(whole)} and {'a half' if words == 'one half' else words}"
    return f"{words} {_plural(_UNITS[unit]) if whole else _UNITS[unit]}" if unit else words


MEASURES: list[Rule] = [
    (r"(?<![\d.,])(\d{1,3}(?:\.\d{3})+),(\d\d)\b", lambda match: f"{match[1].replace('.', ',')}.{match[2]}"),
    (rf"({CURRENCY} ?\d+),(?=\d\d?(?!,?\d))|(?<![\d,])(\d+),(?=\d\d?(?:{_SCALE})? *(?:€|percent))", r"\1\2."),
    # A currency's sign may stand apart from its amount, or after it.
    (rf"(?<![\w$£€.,])({NUMBER}(?:{_SCALE})?) ?({CURRENCY})(?! ?\.?\w*\d)(?!\w)", r"\2\1"),
    (rf"({CURRENCY}) (?=\d)", r"\1"),
    (
        rf"(?:\b([A-Z]{{1,3}}))?({CURRENCY})"
        rf"(?:({NUMBER})({_SCALE})? to (?:\2(?={NUMBER}{_SCALE})|(?=\d)(?![\d.,]+{PLURAL_NOUN})))?"
        rf"({NUMBER})({_SCALE})?",
        _price,
    ),
    (rf"(?<![\w/.,]){_FRACTION}(?![/.,]?\d)(?:(?:rd|th)s?\b)?(?: ?(?![A-Za-z]\b)({UNIT})(?![\w']))?", _fraction),
    (r"(?<!°)(?<!° )\b(\d)['\u2032] ?(\d\d?)(?:[\"\u2033]|''|(?![\w']))", r"\1 foot \2"),
    (r"(?<=\d)(?: ?in\.(?= [a-z])|in\b(?!-?\d))", "\u2033"),
    (r"(?<=\d)(?: ?° ?|º)(?=[CF]\b)", "°"),
    (r"(?<=\d) ?(km|cm|mm|m|ft)(?:\^?2| to the power of 2)\b", r" \1²"),
    (
        rf"(?<![\w.])(?<!\d,)({NUMBER})([ -]?)(sq\.? )?({UNIT})([²³])?(?:(?<=°)|(?![\w'&]))(?:\.(?= [a-z(]))?",
        _measure,
    ),
    (_PER, _per),
    (r"(?<=\d )(?:Ah|pt|um|ug|cal)\b", lambda match: letters(match[0])),
]
