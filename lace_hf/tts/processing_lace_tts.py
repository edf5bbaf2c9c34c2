"""Text and reference clips to the inputs of the TTS model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature, ProcessorMixin, TensorType

from ..audio.samples import Samples
from ..codec.activity import nearby
from ..codec.feature_extraction_lace import LaceFeatureExtractor, resampled_clips
from ..codec.gain import frame_levels, voiced_frames
from ..hub.auto import InstalledCode, auto_map
from .tokenization_lace import LacePhonemeTokenizer

REFERENCE_SECONDS = 3.0
_SHORTEST_REFERENCE_SECONDS = 0.5
# -80 dB of full scale: a few steps of 16-bit audio.
_SILENCE = 1e-4
# Speech is voiced, and rises this many decibels over its own weakest voiced sounds for this long. A hum never rises.
_SYLLABLE_DB = 4.0
_LEAST_SYLLABLE_FRAMES = 2
_FRAME_RATE = 25
# The rest of a word lies this near to its loud part.
_CONSONANT_FRAMES = 8


class LaceTTSProcessor(InstalledCode, ProcessorMixin):
    """Phonemizes text, and cuts an optional reference clip to its loudest 3 seconds of speech."""

    tokenizer: LacePhonemeTokenizer
    feature_extractor: LaceFeatureExtractor

    def __init__(self, feature_extractor: LaceFeatureExtractor, tokenizer: LacePhonemeTokenizer) -> None:
        super().__init__(feature_extractor, tokenizer)

    def __call__(  # type: ignore[override]
        self,
        text: str | Sequence[str],
        audio: Any = None,
        sampling_rate: int | None = None,
        return_tensors: str | TensorType = "pt",
        padding: bool | str = True,
    ) -> BatchFeature:
        """Make a batch.

        Args:
            text: What to say: one text or a list.
            audio: The voice to say it in: one `(samples,)` clip for all texts, or a list with one for each.
            sampling_rate: That of `audio`, which is resampled to the codec's.
            padding: As for the feature extractor.

        Returns:
            `input_ids` and `attention_mask`, `(batch, phonemes)`. With `audio`, also `reference_values`,
            `(batch, 1, samples)`, and `reference_mask`, `(batch, samples)`.
        """
        texts = [text] if isinstance(text, str) else list(text)
        if not texts:
            raise ValueError("There is no text.")
        inputs = dict(self.tokenizer(texts, padding=True))
        if audio is not None:
            inputs["reference_values"], inputs["reference_mask"] = self.references(
                audio, sampling_rate, len(texts), padding
            )
        return BatchFeature(inputs, tensor_type=return_tensors)

    def references(
        self, audio: Any, sampling_rate: int | None, count: int, padding: bool | str = True
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The `reference_values` and `reference_mask` for `count` texts."""
        rate = self.feature_extractor.sampling_rate
        cuts = [loudest_speech(clip, rate) for clip in resampled_clips(audio, sampling_rate, rate, padding)]
        if len(cuts) not in (1, count):
            raise ValueError(f"There are {len(cuts)} reference clips for {count} texts. Give one, or one each.")
        batch = self.feature_extractor(cuts * (count // len(cuts)), sampling_rate=rate, return_tensors="pt")
        return batch["input_values"], batch["padding_mask"]

    def to_dict(self) -> dict[str, Any]:
        """The fields that are saved, with the `auto_map` that `AutoProcessor` looks for."""
        return {**super().to_dict(), "auto_map": auto_map({"AutoProcessor": type(self).__name__})}


def loudest_speech(clip: Samples, rate: int) -> Samples:
    """The `REFERENCE_SECONDS` of `(samples,)` that have the loudest speech. A clip without any is an error."""
    if len(clip) < _SHORTEST_REFERENCE_SECONDS * rate:
        raise ValueError(
            f"The reference clip is too short: {len(clip) / rate:.2f} s, where "
            f"{_SHORTEST_REFERENCE_SECONDS:g} s is the least and {REFERENCE_SECONDS:g} s is best."
        )
    length = min(round(REFERENCE_SECONDS * rate), len(clip))
    hop = rate // _FRAME_RATE
    is_syllable = _find_syllables(torch.from_numpy(clip), rate, hop)
    is_speech = nearby(np.maximum, is_syllable, _CONSONANT_FRAMES, _CONSONANT_FRAMES).repeat(hop)[: len(clip)]
    energy = np.concatenate([[0], np.square((clip - clip.mean()) * is_speech, dtype=np.float64).cumsum()])
    start = int((energy[length:] - energy[:-length]).argmax())
    if clip.std() < _SILENCE and clip[start : start + length].std() < _SILENCE:
        raise ValueError("The reference clip is silent.")
    if is_syllable[start // hop : (start + length) // hop].sum() < _LEAST_SYLLABLE_FRAMES:
        raise ValueError(f"The reference clip has no speech. Give {REFERENCE_SECONDS:g} s of one person talking aloud.")
    return clip[start : start + length]


def _find_syllables(clip: torch.Tensor, rate: int, hop: int) -> np.ndarray:
    """Which frames of `(samples,)` are the loud part of a syllable."""
    levels = frame_levels(clip, _FRAME_RATE, hop)
    is_voiced = voiced_frames(clip, rate, hop)
    weakest = np.quantile(levels[is_voiced], 0.1) if is_voiced.any() else np.inf
    return is_voiced & (levels > weakest + _SYLLABLE_DB)
