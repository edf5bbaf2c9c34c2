"""Flat ids among the tokens of a text tokenizer, and text that stays text beside them.

Without a chat template, a sequence is `[bos] [<lace_voice> ids] text <lace_speech> ids eos`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from transformers import AddedToken, PreTrainedTokenizerBase

from ..codec.flat_ids import FlatIds
from ..migrations import AUDIO_TOKEN_OF_0_3
from ..quantization.segments import Bools, Ints

# llama.cpp hides whatever looks like <|…|>.
_AUDIO_TOKEN = "<lace_{}>"
AUDIO_TOKENS = re.compile(r"<\|?lace_(\w+)\|?>")
"""In either spelling."""

BREAK = "\ufdd0"
"""A noncharacter, at which a text is tokenized in two pieces."""


@dataclass(frozen=True)
class Vocabulary:
    """The ids of a tokenizer that has the flat ids from `offset` on, and then the two markers.

    Attributes:
        end: The id that ends the speech. It is the tokenizer's own, so that any server stops there.
        end_of_turn: The one that does so in a chat. Most models have the same id for both.
        spelling: The format of its audio tokens.
    """

    layout: FlatIds
    offset: int
    end: int
    end_of_turn: int
    spelling: str

    @classmethod
    def add_to(cls, tokenizer: PreTrainedTokenizerBase, layout: FlatIds, end_of_turn: int | None) -> "Vocabulary":
        """Give the tokenizer the tokens that it lacks, and return where they all lie."""
        if tokenizer.eos_token is None:
            tokenizer.add_special_tokens({"eos_token": "<|lace_end|>"})
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        known = tokenizer.get_vocab()
        spelling = AUDIO_TOKEN_OF_0_3 if AUDIO_TOKEN_OF_0_3.format("speech") in known else _AUDIO_TOKEN
        names = list(map(spelling.format, _names(layout)))
        if names[0] not in known:
            # They are not special, as a server would leave special tokens out of its answer.
            tokenizer.add_tokens([AddedToken(name, normalized=False, special=False) for name in names])
            known = tokenizer.get_vocab()
        offset = known[names[0]]
        if list(map(known.get, names)) != list(range(offset, offset + len(names))):
            raise ValueError(
                "This tokenizer already has audio tokens for another codec or other options. Load their processor "
                "with AutoProcessor.from_pretrained, or start from the tokenizer of the text model."
            )
        end = known[str(tokenizer.eos_token)]
        return cls(layout, offset, end, end if end_of_turn is None else end_of_turn, spelling)

    @property
    def speech_marker(self) -> int:
        """The id after which speech begins. The flat ids end just before it."""
        return self.offset + len(self.layout)

    @property
    def voice_marker(self) -> int:
        """The id after which a voice prompt begins."""
        return self.speech_marker + 1

    @property
    def added(self) -> slice:
        """All the ids that were added."""
        return slice(self.offset, self.voice_marker + 1)

    @property
    def ends(self) -> list[int]:
        return sorted({self.end, self.end_of_turn})

    def is_audio(self, ids: Ints) -> Bools:
        """Which of a model's ids, in an array or a tensor, are flat ids."""
        return (ids >= self.offset) & (ids < self.speech_marker)

    def open_speech(self, ids: Ints) -> Ints:
        """The speech in which `(ids,)` break off, from its marker on. It is empty if they end in anything else."""
        others = np.flatnonzero(~self.is_audio(ids))
        return ids[others[-1] :] if len(others) and ids[others[-1]] == self.speech_marker else ids[:0]

    def unknown(self, token: str) -> ValueError:
        """The error for a token from another processor."""
        return ValueError(
            f"{token} is no token of this processor, which has {self.layout.num_quantizers} layers over all its "
            "channels. Load the one that was saved with the model."
        )

    def ids_in(self, text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """The ids of a server's answer, whose audio tokens may have either spelling."""
        names = {match[0]: self.spelling.format(match[1]) for match in AUDIO_TOKENS.finditer(text) if match[1] != "end"}
        for name, own in names.items():
            if tokenizer.convert_tokens_to_ids(own) not in range(self.added.start, self.added.stop):
                raise self.unknown(name)
        respelled = AUDIO_TOKENS.sub(lambda match: names.get(match[0], match[0]), text)
        return list(tokenizer(respelled, add_special_tokens=False, verbose=False)["input_ids"])


def _names(layout: FlatIds) -> list[str]:
    codes = [f"{layer}_{code}" for layer, code in np.ndindex(layout.num_quantizers, layout.codebook_size)]
    return [*codes, *(f"wait_{frames}" for frames in range(1, layout.max_duration + 1)), "speech", "voice"]


class TextEncoder:
    """Keeps a user's text from becoming a special token or an audio token, whatever it looks like."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.special = {index: each.content for index, each in tokenizer.added_tokens_decoder.items() if each.special}
        starts = "|".join([r"<\|?lace_", *map(re.escape, self.special.values())])
        self._first_letter = re.compile(f"(?={starts})(.)", re.DOTALL)

    def escaped(self, text: str) -> str:
        """With a `BREAK` inside whatever looks like such a token."""
        return self._first_letter.sub(rf"\1{BREAK}", text)

    def encode(self, escaped: str) -> tuple[list[int], list[int]]:
        """The ids of a text whose whole tokens are meant, and the index in it of each one's last character."""
        pieces: Sequence[str] = escaped.split(BREAK)
        encoded = self.tokenizer(pieces, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = np.cumsum([0, *(len(piece) + 1 for piece in pieces[:-1])]).tolist()
        ids = [each for piece in encoded["input_ids"] for each in piece]
        offsets = zip(starts, encoded["offset_mapping"], strict=True)
        return ids, [start + max(stop - 1, first) for start, spans in offsets for first, stop in spans]

    def ids(self, text: str) -> list[int]:
        """Those of a user's text."""
        pieces = self.tokenizer(self.escaped(text).split(BREAK), add_special_tokens=False, verbose=False)
        return [each for piece in pieces["input_ids"] for each in piece]

    def opening(self) -> list[int]:
        """The id that begins a sequence, if the tokenizer puts one before a text."""
        return [each for each in self.tokenizer("")["input_ids"][:1] if each == self.tokenizer.bos_token_id]
