"""An English sentence in words. wetext reads most of it; the rules here are for what it misses or misreads."""

import re
import unicodedata

from . import numbers, signs
from .spelling_out import Rule, spell_out

_LONGEST_WORD = 1000
_SCRIPTS = {"CJK": "Chinese", "HANGUL": "Korean (Hangul)", "HIRAGANA": "Japanese", "KATAKANA": "Japanese"}
_ABBREVIATIONS = {
    "vs": "versus",
    "e.g": "for example",
    "i.e": "that is",
    "etc": "et cetera",
    "approx": "approximately",
    "Ms": "Miz",
    "Mt": "Mount",
    "Prof": "Professor",
    "Ave": "Avenue",
    "Rd": "Road",
}


def check_readable(text: str) -> None:
    """Raise a `ValueError` for what an English voice cannot say. A lone Greek letter is a sign, and has a name."""
    for character in dict.fromkeys(re.sub(signs.GREEK, "", text)):
        kind, name = unicodedata.category(character), unicodedata.name(character, "")
        if kind in ("Cn", "Co", "Cs") or character == "\ufffd":
            raise ValueError(f"The text holds {character!a}, which is no known character. Is its encoding right?")
        is_latin = character.isascii() or any(word in name for word in ("LATIN", "MODIFIER", "ORDINAL"))
        if (kind[0] == "L" or kind == "Nd") and not is_latin:
            script = name.partition(" ")[0] or "unnamed"
            raise ValueError(
                f"The text holds {character!r}, of the {_SCRIPTS.get(script, script.title())} script, "
                "and this model reads English. Write it in Latin letters."
            )
    if len(word := max(text.split(), key=len, default="")) > _LONGEST_WORD:
        raise ValueError(
            f"{word[:30]!r} starts {len(word):,} characters with no space. The limit is {_LONGEST_WORD:,}."
        )


def english_words(sentence: str) -> str:
    """The sentence with nothing left but words and punctuation."""
    text = _apply([*signs.ADDRESSES, *numbers.ROMAN, *_WORDS, *numbers.ARABIC, *signs.ARITHMETIC], sentence)
    # Plain words need nothing, and wetext would only find abbreviations in them that are none.
    if re.search(r"\d|[¼-¾⅐-⅞]|\b[A-Za-z]{1,5}\.(?!$)|\b[JS]r\b", text):
        text = spell_out(text)
    words = _apply([*_AFTER_WETEXT, *signs.THE_REST], text).rstrip()
    # An abbreviation at the end takes the full stop with it.
    return words + "." * (sentence.endswith(".") and not words.endswith("."))


def _apply(rules: list[Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _unshouted(match: re.Match[str]) -> str:
    """espeak-ng spells out capitals such as US and IT. In lower case, it still spells what it cannot pronounce."""
    return match[0].lower() if len(match[0].split()) > 2 or match.string.isupper() else match[0]


_WORDS: list[Rule] = [
    (r"\b[A-Z][A-Z']*(?:[,:;]? [A-Z][A-Z']*\b)+", _unshouted),
    (r"\b[Nn]o\. ?(?=\d)|#(?=\d)", "number "),
    (r"\b(vs|e\.g|i\.e|etc|approx|Ms|Mt|Prof|Ave(?=\.)|Rd)\b\.?", lambda match: _ABBREVIATIONS[match[1]]),
    (r"(^|\b[a-z]+ |\W )St\.? (?=[A-Z])", r"\1Saint "),
    (r"\bSt\b\.?", "Street"),
    # wetext would make a Sunday of the Sun.
    (r"\b(?:Sat|Sun|Wed|Mar)\b(?![.,]? (?:\d|[A-Z])|\. )", lambda match: match[0].lower()),
]
_AFTER_WETEXT: list[Rule] = [
    (r"(?<=[a-z]) o (?=one|two|three|four|five|six|seven|eight|nine)", " oh "),
    # Marks pass espeak-ng by and become pauses, so those that are no pause have to go.
    (r"\b([A-Z]|Mrs?|Dr|[JS]r)\.(?= \w)", r"\1"),
    (r"(?<=[a-z]{2})\.(?=[a-z]{2})", " dot "),
]
