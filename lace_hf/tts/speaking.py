"""Text of any length to speech in one voice."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from ..audio import Samples
from ..codec.tokens import union_align
from .modeling_lace_tts import LaceTTSForCausalLM
from .processing_lace_tts import REFERENCE_SECONDS
from .text.phonemes import phonemize
from .text.sentences import split_text

# About twelve seconds of speech. Longer parts than a model was trained on make it lose its place.
_LONGEST_PART = 200
_GOOD_REFERENCE_SECONDS = 1.5


class SpokenPart(NamedTuple):
    """A sentence or a piece of one, its `(samples,)` audio, and why it stopped: `"end"` or `"length"`."""

    text: str
    audio: Samples
    stop_reason: str


def speak(
    model: LaceTTSForCausalLM, text: str, voice: Samples | None = None, seed: int | None = None, **settings: Any
) -> Iterator[SpokenPart]:
    """Speak `text` sentence by sentence.

    Args:
        model: The TTS model.
        text: Any length.
        voice: A `(samples,)` reference clip at the codec's sampling rate. Without one, the model picks a voice for the
            first sentence. The longest sentence so far is then the reference, until one has lasted 1.5 s.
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
    longest, enough = 0, _GOOD_REFERENCE_SECONDS * config.codec_config.sampling_rate
    for index, part in enumerate(tqdm(parts, "Speaking", unit="sentence", delay=2, leave=False)):
        output = model.generate(**inputs[index], **reference, seed=None if seed is None else seed + index, **settings)
        if voice is None and len(output["audio"][0]) > longest and longest < enough:
            reference, longest = _as_reference(output, frames), len(output["audio"][0])
        yield SpokenPart(part, output["audio"][0].cpu().numpy(), output["stop_reasons"][0])


def _as_reference(tokens: Mapping[str, Any], frames: int) -> dict[str, Any]:
    """The keywords of `generate` for the first `frames` of one item's aligned tokens."""
    is_kept = tokens["durations"][0, 0].cumsum(0) <= frames
    codes, durations = tokens["audio_codes"][..., is_kept], tokens["durations"][..., is_kept]
    return {"reference_codes": codes, "reference_durations": durations}
