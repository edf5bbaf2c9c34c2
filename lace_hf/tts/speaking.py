"""Text of any length to speech in one voice."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from ..audio import Samples
from ..codec.tokens import union_align
from .modeling_lace_tts import LaceTTSForCausalLM
from .phonemes import phonemize
from .processing_lace_tts import REFERENCE_SECONDS
from .text import TITLES

_SENTENCE_END = re.compile(r"(?:(?<=[.!?…])|(?<=[.!?…][\"”’')]))\s+(?![a-z])|\n\s*\n|\n(?= *(?:\d+[.)]|[-*•]) )")  # noqa: RUF001
_CLAUSE_END = re.compile(r"(?<=[,;:—])\s+")
# These end in a full stop, but not a sentence: a title, an initial, and the number of an item in a list.
_ABBREVIATION = re.compile(rf"(?:{TITLES}|\bNo|\b[A-Z]|^\d+)\.$")
# About twelve seconds of speech. Longer parts than a model was trained on make it lose its place.
_LONGEST_PART = 200
_ENOUGH_SECONDS = 1.5


class Part(NamedTuple):
    """A sentence or a piece of one, its `(samples,)` audio, and why it stopped: `"end"` or `"length"`."""

    text: str
    audio: Samples
    stop_reason: str


def speak(
    model: LaceTTSForCausalLM, text: str, voice: Samples | None = None, seed: int | None = None, **settings: Any
) -> Iterator[Part]:
    """Speak `text` sentence by sentence.

    Args:
        model: The TTS model.
        text: Any length.
        voice: A `(samples,)` reference clip at the codec's sampling rate. Without one, the model picks a voice for the
            first sentence, and that sentence is the reference of the rest.
        seed: Makes the speech repeatable.
        settings: Fields of `Sampling`.
    """
    config, processor = model.config, model.config.processor()
    parts = split_text(text, lambda part: phonemize(part, config.language), min(_LONGEST_PART, config.max_phonemes))
    # A text that cannot be said is refused now, not after the sentences before it.
    inputs = [processor(part) for part in parts or [text]]
    frames = math.ceil(REFERENCE_SECONDS * config.codec_config.frame_rate)
    reference: dict[str, Any] = {}
    if voice is not None:
        voiced = processor(parts[0], voice, config.codec_config.sampling_rate)
        reference = _as_reference(union_align(model.codec.encode(voiced["reference_values"])), frames)
    # A first sentence of one word is a poor reference, so a longer one takes its place.
    longest, enough = 0, _ENOUGH_SECONDS * config.codec_config.sampling_rate
    for index, part in enumerate(tqdm(parts, "Speaking", unit="sentence", delay=2, leave=False)):
        output = model.generate(**inputs[index], **reference, seed=None if seed is None else seed + index, **settings)
        if voice is None and len(output["audio"][0]) > longest and longest < enough:
            reference, longest = _as_reference(output, frames), len(output["audio"][0])
        yield Part(part, output["audio"][0].cpu().numpy(), output["stop_reasons"][0])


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

    sentences: list[str] = []
    for sentence in _SENTENCE_END.split(text.lstrip("\ufeff")):
        before = sentences.pop() if sentences and _ABBREVIATION.search(sentences[-1]) else ""
        sentences.append(" ".join([*before.split(), *sentence.split()]))
    return [piece for sentence in sentences for piece in pieces(sentence)]


def _as_reference(tokens: Mapping[str, Any], frames: int) -> dict[str, Any]:
    """The keywords of `generate` for the first `frames` of one item's aligned tokens."""
    is_kept = tokens["durations"][0, 0].cumsum(0) <= frames
    codes, durations = tokens["audio_codes"][..., is_kept], tokens["durations"][..., is_kept]
    return {"reference_codes": codes, "reference_durations": durations}
