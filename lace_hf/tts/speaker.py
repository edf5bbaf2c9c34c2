"""Text of any length in one voice: it is cut into parts, and an early part is the reference of those after it."""

import math
import re
from collections.abc import Iterator

import torch

from .loop import History, SpeechModel, generate_steps
from .processing_lace_tts import REFERENCE_SECONDS
from .request import Request
from .sampling import Sampling
from .sequences import Reference

# In symbols. That is about twelve seconds of speech.
_LONGEST_PART = 200
_GOOD_REFERENCE_SECONDS = 1.5
_SENTENCE_END = re.compile(r'[.!?…]["\)]* ')
_CLAUSE_END = re.compile(r'[,;:—]["\)]* ')
_WORD_END = re.compile(" ")


class Speaker:
    """Says one text after another. Without a reference, the model picks a voice for the first, and it is kept.

    A part of one word is a poor reference, so each longer one takes its place until one has lasted 1.5 s.
    """

    def __init__(self, model: SpeechModel, request: Request, reference: Reference) -> None:
        self.model = model
        self.request = request
        self.reference = reference
        self.reference_seconds = 0.0 if reference is None else math.inf

    def say(self, input_ids: torch.Tensor) -> Iterator[History]:
        """`generate_steps` for each part of `(symbols,)` ids in turn. Each part has a history of its own."""
        parts = self._parts(input_ids)
        segments_left = self.request.max_segments(len(input_ids))
        # The default limit is only a backstop for one part. Any other is meant for the whole.
        limits_the_whole = segments_left != Sampling.max_new_tokens
        for part in parts:
            ids = input_ids[None, part]
            for history in generate_steps(self.model, self.request, ids, None, self.reference, segments_left):
                yield history
            codes, durations = history.tokens()
            self._keep_voice(codes, durations)
            if limits_the_whole:
                segments_left -= codes.shape[-1]
            if segments_left == 0 and part is not parts[-1]:
                history.mark_cut_off()
            if segments_left == 0 or history.was_stopped.any():
                return

    def _parts(self, input_ids: torch.Tensor) -> list[slice]:
        config = self.model.config
        # Id 0 is padding.
        alphabet = " " + config.symbols
        symbols = "".join(alphabet[index] for index in input_ids.tolist())
        longest = len(symbols) if len(symbols) <= config.max_phonemes else min(_LONGEST_PART, config.max_phonemes)
        return split_symbols(symbols, longest)

    def _keep_voice(self, codes: torch.Tensor, durations: torch.Tensor) -> None:
        ends = durations[0, 0].cumsum(0) / self.model.config.codec_config.frame_rate
        seconds = float(ends[-1])
        if self.reference_seconds < min(seconds, _GOOD_REFERENCE_SECONDS):
            is_kept = ends <= REFERENCE_SECONDS
            self.reference = (codes[..., is_kept], durations[:, 0, is_kept])
            self.reference_seconds = seconds


def split_symbols(symbols: str, longest: int) -> list[slice]:
    """Parts of at most `longest` symbols, cut after sentences, or else after clauses or words. Only spaces are lost."""
    parts = []
    start = 0
    while len(symbols) - start > longest:
        window = symbols[start : start + longest + 1]
        # Near the end, aiming at the middle of what is left keeps a last word from standing alone.
        cut = _best_cut(window, longest, aim=(len(symbols) - start) / 2)
        parts.append(slice(start, start + len(window[:cut].rstrip(" "))))
        start += cut
    parts.append(slice(start, len(symbols)))
    return [part for part in parts if part.stop > part.start]


def _best_cut(window: str, longest: int, aim: float) -> int:
    """After the last sentence, or else after the clause or the word that ends nearest to `aim`."""
    if sentence_ends := list(_SENTENCE_END.finditer(window)):
        return sentence_ends[-1].end()
    for pattern in (_CLAUSE_END, _WORD_END):
        if cuts := [match.end() for match in pattern.finditer(window, longest // 5)]:
            return min(cuts, key=lambda cut: abs(cut - aim))
    return longest
