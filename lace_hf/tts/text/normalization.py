"""Text as people write it, made into the words that they would say."""

import html
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from . import dates, measures, numbers, signs, words
from .rules import apply
from .sentences import Sentence, split_sentences

_LONGEST_WORD = 1000
_SCRIPTS = {"CJK": "Chinese", "HANGUL": "Korean (Hangul)", "HIRAGANA": "Japanese", "KATAKANA": "Japanese"}
# The more context a rule needs, the earlier it runs, as each turns its digits into words.
_RULES = [
    *signs.ADDRESSES,
    *numbers.FORMS,
    *words.ROMAN,
    *words.ABBREVIATIONS,
    *signs.ARITHMETIC,
    *dates.DATES,
    *numbers.CODES,
    *numbers.RANGES,
    *signs.BESIDE_NUMBERS,
    *dates.DECADES_AND_TIMES,
    *measures.MEASURES,
    *numbers.THE_REST,
    *words.FULL_STOPS,
    *signs.THE_REST,
]
_TWINS = {'"': "“”„‟«»", "'": "‘’‚‛‹›ʼʻ´ˊꞌʹ", "″": "ʺ", "(": "[{", ")": "]}"}  # noqa: RUF001 (they look alike)
_SAME_MARKS = {ord(twin): mark for mark, twins in _TWINS.items() for twin in twins}
_LINE_END = r"[ \t]*(?:\r\n?|\n)[ \t>]*"
# These come before the markup is read, which joins lines and takes two backticks for code.
_TYPESETTING: list[tuple[str, Any]] = [
    (rf"(?:\u00ad|&shy;){_LINE_END}", ""),
    # A compound such as "state-of-the-art" breaks at a hyphen of its own, and "pre- and post-war" has no broken word.
    (
        rf"(?<![\w-])([^\W\d_]{{2,}})[-\u2010]{_LINE_END}(?!(?:and|or)\b)([^\W\d_]+)(?![\w-])",
        lambda match: match[1] + match[2] if match[2].islower() or (match[1] + match[2]).isupper() else match[0],
    ),
    (r"((?<!\w)`[^`\n]*`)|(?<=[^\W\d_])[`\u2032](?=[^\W\d_])", lambda match: match[1] or "'"),
    ("\u2032\u2032", "\u2033"),
]
_PAUSES = {
    # A dash is typed in many ways and is rare in transcripts, while every model has learned the pause of a comma.
    r" ?(?:—|--+) ?| [-\u2013] ": ", ",
    r"…|\.{2,}": ".",
    # A single quote that closes after a mark would swallow the next space.
    r"(?<=[,.;:!?])'": "",
    r" (?=[,.;:!?)]+(?: |$))|(?<=\() ": "",
}


def normalize_text(text: str, language: str = "en-us") -> str:
    """The words that a TTS model says for `text`, with the marks that shape its speech.

    Markdown and HTML lose their markup. In English, numbers, abbreviations and signs become words, and letters of
    another script raise a `ValueError`. In other languages, espeak-ng reads those as they stand.
    """
    return " ".join(words for _, words in read_sentences(text, language))


def read_sentences(text: str, language: str) -> Iterator[tuple[Sentence, str]]:
    """Each sentence as written and as said. Text that cannot be said is refused before the first."""
    is_english = language.startswith("en")
    for pattern, plain in _TYPESETTING:
        text = re.sub(pattern, plain, text)
    # These spaces are typeset between thousands, and never between two numbers.
    if is_english:
        text = re.sub(r"(?<=\d)[\u2009\u202f](?=\d{3}\b)", ",", text)
    text = _visible(text)
    if is_english:
        check_readable(_visible(html.unescape(text)))
    sentences = split_sentences(text, language)
    for number, sentence in enumerate(sentences, 1):
        words = _visible(sentence.text).translate(_SAME_MARKS)
        words = " ".join((english_words(words) if is_english else words).split())
        for pattern, replacement in _PAUSES.items():
            words = re.sub(pattern, replacement, words)
        # A heading has no full stop, but must not run into what follows.
        is_open = number < len(sentences) and words[-1:].isalnum()
        if is_open:
            words += "."
        yield sentence, words.strip()


def check_readable(text: str) -> None:
    """Raise a `ValueError` for what an English voice cannot say. A lone Greek letter is a sign, and has a name."""
    for character in dict.fromkeys(re.sub(signs.GREEK, "", text)):
        kind = unicodedata.category(character)
        name = unicodedata.name(character, "")
        if kind in ("Cn", "Co", "Cs") or character == "\ufffd":
            raise ValueError(f"The text holds {character!a}, which is no known character. Is its encoding right?")
        is_latin = character.isascii() or any(word in name for word in ("LATIN", "MODIFIER", "ORDINAL"))
        if (kind[0] == "L" or kind == "Nd") and not is_latin:
            script = name.partition(" ")[0] or "unnamed"
            raise ValueError(
                f"The text holds {character!r}, of the {_SCRIPTS.get(script, script.title())} script, "
                "and this model reads English. Write it in Latin letters."
            )
    word = max(text.split(), key=len, default="")
    if len(word) > _LONGEST_WORD:
        raise ValueError(
            f"{word[:30]!r} starts {len(word):,} characters with no space. The limit is {_LONGEST_WORD:,}."
        )


def english_words(sentence: str) -> str:
    """The sentence with nothing left but words and punctuation."""
    said = apply(_RULES, sentence).rstrip()
    # An abbreviation at the end takes the full stop with it.
    lost_its_stop = sentence.endswith(".") and not said.endswith(".")
    return said + "." if lost_its_stop else said


def _visible(text: str) -> str:
    """Without what takes no room on a page, and with ligatures and wide or styled letters as plain ones."""

    def plain(character: str) -> str:
        kind = unicodedata.category(character)
        if character.isspace() or kind == "Cc":
            return character if character in "\r\n\t" else " "
        if kind == "Cf" or "\ufe00" <= character <= "\ufe0f":
            return ""
        is_styled = kind in ("Ll", "Lu", "Nd", "Nl") or "\uff00" <= character <= "\uff5e"
        return unicodedata.normalize("NFKC", character) if is_styled else character

    composed = unicodedata.normalize("NFC", text)
    return composed.translate({ord(character): plain(character) for character in set(composed)})
