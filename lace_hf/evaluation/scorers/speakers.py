"""Whether two clips have the same voice. They need not say the same words."""

from importlib.metadata import version
from typing import Any

import torch
from transformers import AutoFeatureExtractor, AutoModelForAudioXVector

from ...audio import Samples
from .base import RATE, ClipMetric, MetricModels, Pair, Ratio, at_16khz, check_signal, pieces
from .loading import import_package, loading, public_name
from .voice_encoder import VoiceEncoder, prepare

# WavLM's x-vector head pools over time after its convolutions, and gives NaN below 5,200 samples.
_SHORTEST_SECONDS = 0.325


class _EmbeddingCosine(ClipMetric):
    def __call__(self, pair: Pair) -> Ratio:
        audio, reference = (self.embed(clip, pair.sampling_rate) for clip in (pair.audio, pair.reference))
        return Ratio(float(audio @ reference))

    @torch.no_grad()
    def embed(self, audio: Samples, sampling_rate: int) -> torch.Tensor:
        """A `(dim,)` vector of length 1 for `(samples,)` audio: the mean direction of its pieces."""
        check_signal([audio], sampling_rate, _SHORTEST_SECONDS)
        each = torch.stack([self._embed_piece(piece) for piece in pieces(at_16khz(audio, sampling_rate), RATE)])
        return torch.nn.functional.normalize(torch.nn.functional.normalize(each).mean(0), dim=0)

    def _embed_piece(self, audio: Samples) -> torch.Tensor:
        raise NotImplementedError


class SpeakerSimilarity(_EmbeddingCosine):
    """The cosine between the x-vectors of the audio and its reference."""

    def __init__(self, models: MetricModels) -> None:
        self.model_name = public_name(models.speaker_model)
        with loading(self.model_name):
            self.extractor: Any = AutoFeatureExtractor.from_pretrained(models.speaker_model)
            self.model: Any = AutoModelForAudioXVector.from_pretrained(models.speaker_model).to(models.device)

    def _embed_piece(self, audio: Samples) -> torch.Tensor:
        inputs = self.extractor(audio, sampling_rate=RATE, return_tensors="pt")
        return self.model(**inputs.to(self.model.device)).embeddings[0]


class VoiceSimilarity(_EmbeddingCosine):
    """The cosine between the d-vectors that Resemblyzer's encoder gives the audio and its reference."""

    def __init__(self, models: MetricModels) -> None:
        import_package("torchaudio")
        with loading("Resemblyzer"):
            self.model_name, self.device = f"Resemblyzer {version('resemblyzer')}", models.device
            self.encoder = VoiceEncoder.from_resemblyzer().to(models.device)

    def _embed_piece(self, audio: Samples) -> torch.Tensor:
        return self.encoder(torch.from_numpy(prepare(audio)).to(self.device))
