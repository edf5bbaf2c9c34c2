"""Text and reference clips to the inputs of the TTS model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature, ProcessorMixin, TensorType

from ..audio.samples import Samples
from ..codec.feature_extraction_lace import LaceFeatureExtractor
from ..hub.auto import InstalledCode, auto_map
from .tokenization_lace import LacePhonemeTokenizer

REFERENCE_SECONDS = 3.0
_SHORTEST_REFERENCE_SECONDS = 0.5
# -80 dB of full scale: a few steps of 16-bit audio.
_SILENCE = 1e-4


class LaceTTSProcessor(InstalledCode, ProcessorMixin):
    """Phonemizes text, and cuts an optional reference clip to its loudest 3 seconds."""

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
            sampling_rate: That of `audio`. It must be the codec's.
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
        whole = self.feature_extractor(audio, sampling_rate=sampling_rate, padding=padding)
        clips = zip(whole["input_values"], whole["padding_mask"].sum(-1), strict=True)
        cuts = [self._cut(clip[0, :length]) for clip, length in clips]
        if len(cuts) not in (1, count):
            raise ValueError(f"There are {len(cuts)} reference clips for {count} texts. Give one, or one each.")
        batch = self.feature_extractor(cuts * (count // len(cuts)), sampling_rate=sampling_rate, return_tensors="pt")
        return batch["input_values"], batch["padding_mask"]

    def to_dict(self) -> dict[str, Any]:
        """The fields that are saved, with the `auto_map` that `AutoProcessor` looks for."""
        return {**super().to_dict(), "auto_map": auto_map({"AutoProcessor": type(self).__name__})}

    def _cut(self, clip: Samples) -> Samples:
        rate = self.feature_extractor.sampling_rate
        if len(clip) < _SHORTEST_REFERENCE_SECONDS * rate:
            raise ValueError(
                f"The reference clip is too short: {len(clip) / rate:.2f} s, where "
                f"{_SHORTEST_REFERENCE_SECONDS:g} s is the least and {REFERENCE_SECONDS:g} s is best."
            )
        length = min(round(REFERENCE_SECONDS * rate), len(clip))
        energy = np.concatenate([[0], np.square(clip - clip.mean(), dtype=np.float64).cumsum()])
        start = int((energy[length:] - energy[:-length]).argmax())
        if clip[start : start + length].std() < _SILENCE:
            raise ValueError("The reference clip is silent.")
        return clip[start : start + length]
