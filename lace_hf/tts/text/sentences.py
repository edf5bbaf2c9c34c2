"""Long text to parts that a model can say in one go."""

import re
from collections.abc import Callable, Iterator

from .normalization import TITLES

_SENTENCE_END = re.compile(r"(?:(?<=[.!?…])|(?<=[.!?…][\"”’')]))\s+(?![a-z])|\n\s*\n|\n(?= *(?:\d+[.)]|[-*•]) )")  # noqa: RUF001
_CLAUSE_END = re.compile(r"(?<=[,;:—])\s+")
# These end in a full stop, but not a sentence: a title, an initial, and the number of an item in a list.
_ABBREVIATION = re.compile(rf"(?:{TITLES}|\bNo|\b[A-Z]|^\d+)\.$")


def split_sentences(text: str) -> list[str]:
    """The sentences, paragraphs and list items of `text`, each on one line."""
    sentences: list[str] = []
    for sentence in _SENTENCE_END.split(text.lstrip("\ufeff")):
        before = sentences.pop() if sentences and _ABBREVIATION.search(sentences[-1]) else ""
        sentences.append(" ".join([*before.split(), *sentence.split()]))
    return sentences


def split_text(text: str, to_phonemes: Callable[[str], str], longest: int) -> list[str]:
    """Sentences, cut further at clauses and then words until none has over `longest` phoneme symbols.

    Every word is kept. Only stretches with nothing to say, such as a row of dashes, are left out.
    """

    def pieces(part: str) -> Iterator[str]:
        phonemes = to_phonemes(part)
        if len(phonemes) <= longest or len(part) == 1:
            yield from [part] * any(map(str.isalpha, phonemes))
            return
        cuts = [match.end() for match in _CLAUSE_END.finditer(part)] or [m.end() for m in re.finditer(" ", part)]
        middle = min(cuts or [len(part) // 2], key=lambda cut: abs(cut - len(part) // 2))
        yield from pieces(part[:middle].strip())
        yield from pieces(part[middle:].strip())

    return [piece for sentence in split_sentences(text) for piece in pieces(sentence)]
