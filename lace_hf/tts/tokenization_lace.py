"""Text to phoneme ids."""

from typing import Any, NoReturn

from transformers import PreTrainedTokenizer

from ..hub.auto import InstalledCode, loader_reference
from .text.normalization import read_sentences
from .text.phonemes import PUNCTUATION, phonemize

_PAD = "<pad>"
# The IPA has whole Unicode blocks for its letters, modifiers and diacritics, and borrows a few letters from others.
_IPA = [*range(ord("a"), ord("z") + 1), *range(0x250, 0x370), *map(ord, "æçðøħŋœβθχᵻᵿᵐⁿᵑᵝ123456789-^")]
SYMBOLS = " " + PUNCTUATION + "".join(map(chr, _IPA))


def refuse_mute(text: str) -> NoReturn:
    """Raise the error for a text that gave no symbols."""
    if not text.strip():
        raise ValueError("The text is empty.")
    raise ValueError(f"The text {text[:60]!r} has no phonemes: there is nothing in it to say.")


class LacePhonemeTokenizer(InstalledCode, PreTrainedTokenizer):
    """One id for each IPA symbol, space or punctuation mark. A symbol that it lacks is an error, never dropped.

    Args:
        symbols: One character for each id from 1 up. The default covers the IPA. Id 0 is padding.
        language: A language of espeak-ng.
        do_phonemize: False takes the text as IPA already, and needs no espeak-ng.
    """

    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012 (transformers' convention)

    def __init__(
        self, symbols: str = SYMBOLS, language: str = "en-us", do_phonemize: bool = True, **kwargs: Any
    ) -> None:
        self.tokens = [_PAD, *symbols]
        self.ids = {symbol: index for index, symbol in enumerate(self.tokens)}
        self.language = language
        self.do_phonemize = do_phonemize
        fixed = {
            "pad_token": _PAD,
            "special_tokens_pattern": "none",
            # Text that spells out "<pad>" is still text.
            "split_special_tokens": True,
            "auto_map": {"AutoTokenizer": [loader_reference(type(self).__name__), None]},
        }
        super().__init__(symbols=symbols, language=language, do_phonemize=do_phonemize, **kwargs | fixed)

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    def get_vocab(self) -> dict[str, int]:
        return dict(self.ids)

    def tokenize(self, text: str, **kwargs: Any) -> list[str]:  # type: ignore[override]
        """The symbols of `text`, as `normalize_text` reads it."""
        if self.do_phonemize:
            sentences = [self.symbols_of(words) for _, words in read_sentences(text, self.language)]
            symbols = list(" ".join("".join(sentence) for sentence in sentences if sentence))
        else:
            symbols = self._known(" ".join(text.split()), text)
        if not symbols:
            refuse_mute(text)
        return symbols

    def symbols_of(self, words: str) -> list[str]:
        """The symbols of a sentence that is normalized already. There are none if it has nothing to say."""
        return self._known(phonemize(words, self.language), words)

    def _known(self, phonemes: str, text: str) -> list[str]:
        if unknown := sorted(set(phonemes) - self.ids.keys()):
            raise ValueError(f"The phonemes of {text[:60]!r} hold symbols that the tokenizer lacks: {unknown}.")
        return list(phonemes) if any(map(str.isalpha, phonemes)) else []

    def _convert_token_to_id(self, token: str) -> int:
        return self.ids[token]

    def _convert_id_to_token(self, index: int) -> str:
        return self.tokens[index]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return "".join(tokens)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        """Writes nothing: the symbols are saved with the tokenizer's other arguments."""
        return ()
