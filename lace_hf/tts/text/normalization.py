"""Text as people type it, made into text that espeak-ng reads as they would."""

import re
import unicodedata

TITLES = r"\b(?:Mrs?|Ms|Dr|Prof|St|Jr|Sr|vs)"

_SAME_MARKS = str.maketrans("“”„«»‘’[]{}…*\0", '"""""\'\'()().  ')  # noqa: RUF001 (the curly marks are the point)
_ANY_LANGUAGE = {
    # A dash is typed in many ways and is rare in transcripts, while every model has learned the pause of a comma.
    r" ?(?:—|--+) ?| [-\u2013] ": ", ",
    # A single quote that closes after a mark would swallow the next space.
    r"(?<=[,.;:!?])'": "",
}
# Marks pass espeak-ng by and become pauses, so those that are no pause have to go first.
_ENGLISH = {
    rf"({TITLES})\.(?= )": r"\1",
    r"(?<=\d):(?=\d\d\b)": " ",
    r"(?<![^ (])\.(?=\d)": "point ",
    r"(?<=\w)\.(?=(?:com|org|net|edu|gov|io)\b)": " dot ",
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_CURRENCIES = {"$": ("dollar", "cents"), "£": ("pound", "pence"), "€": ("euro", "cents")}
_PRICE = re.compile(r"([$£€])(\d+(?:,\d{3})*)(\.\d+)?(k|m|bn?| (?:thousand|[mb]illion|trillion))?\b", re.IGNORECASE)


def normalize(text: str, language: str) -> str:
    """One line, with each kind of mark in one spelling. English also gets its prices, times and titles put right."""
    line = " ".join(unicodedata.normalize("NFC", text).translate(_SAME_MARKS).split())
    is_english = language.startswith("en")
    for pattern, replacement in (_ANY_LANGUAGE | (_ENGLISH if is_english else {})).items():
        line = re.sub(pattern, replacement, line)
    return _PRICE.sub(_spoken_price, line) if is_english else line


def _spoken_price(price: re.Match[str]) -> str:
    """espeak-ng would read "$3.50" as "dollar three point five zero"."""
    sign, whole, fraction, scale = price.groups("")
    (unit, small_unit), cents = _CURRENCIES[sign], ""
    if len(fraction) == 3 and not scale:
        fraction, cents = "", fraction.lstrip(".0")
    if cents and whole == "0":
        return f"{cents} {small_unit}"
    amount = f"{whole}{fraction} {_SCALES.get(scale.lower(), scale.strip())}".rstrip()
    return f"{amount} {unit}{'' if amount == '1' else 's'} {cents}".rstrip()
