"""Whether two clips have the same voice. They need not say the same words."""

from importlib.metadata import distribution, version
from typing import Any

import numpy as np
import torch
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from torch import nn
from transformers import AutoFeatureExtractor, AutoModelForAudioXVector

from ...audio.samples import Samples
from .base import (
    RATE,
    ClipMetric,
    MetricModels,
    Pair,
    Ratio,
    at_16khz,
    check_signal,
    import_package,
    loading,
    pieces,
    public_name,
)

# WavLM's x-vector head pools over time after its convolutions, and gives NaN below 5,200 samples.
_SHORTEST_SECONDS = 0.325

# The sizes of Resemblyzer's encoder.
_HOP = 160
_MELS = 40
_DIM = 256
# Resemblyzer's windows, in frames: 1.6 s long, 1.3 to the second, and the last at least three quarters full.
_WINDOW = 160
_STEP = 77
_LEAST = 120
# Resemblyzer only raises quiet clips, to -30 dBFS. One level for all must be that of ordinary recordings.
_LEVEL = 10 ** (-23 / 20)
_PAUSE_BELOW_PEAK = 10 ** (-25 / 10)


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
            self.model_name = f"Resemblyzer {version('resemblyzer')}"
            self.device = models.device
            self.encoder = VoiceEncoder.from_resemblyzer().to(models.device)

    def _embed_piece(self, audio: Samples) -> torch.Tensor:
        return self.encoder(torch.from_numpy(prepare(audio)).to(self.device))


class VoiceEncoder(nn.Module):
    """A GE2E speaker encoder (Wan et al., 2018): three LSTM layers over a mel power spectrogram.

    Its weights are in Resemblyzer's wheel. That package is never imported, as its `webrtcvad` needs `pkg_resources`,
    which setuptools no longer has.
    """

    def __init__(self) -> None:
        from torchaudio.transforms import MelSpectrogram

        super().__init__()
        # The weights were trained on librosa's mel bands, which are Slaney's.
        self.mel = MelSpectrogram(
            RATE, n_fft=400, hop_length=_HOP, n_mels=_MELS, pad_mode="constant", norm="slaney", mel_scale="slaney"
        )
        self.lstm = nn.LSTM(_MELS, _DIM, num_layers=3, batch_first=True)
        self.linear = nn.Linear(_DIM, _DIM)

    @classmethod
    def from_resemblyzer(cls) -> "VoiceEncoder":
        path = distribution("resemblyzer").locate_file("resemblyzer/pretrained.pt")
        saved = torch.load(str(path), map_location="cpu", weights_only=True)["model_state"]
        encoder = cls()
        encoder.load_state_dict(encoder.state_dict() | {name: saved[name] for name, _ in encoder.named_parameters()})
        return encoder.eval()

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        """A `(256,)` vector of length 1, for `(samples,)` audio at 16 kHz that has been through `prepare`."""
        count = 1 + max(len(audio) // _HOP - _LEAST, 0) // _STEP
        frames = self.mel(nn.functional.pad(audio, (0, _WINDOW * _HOP)))
        _, (states, _) = self.lstm(frames.unfold(1, _WINDOW, _STEP)[:, :count].permute(1, 2, 0))
        windows = nn.functional.normalize(self.linear(states[-1]).relu())
        return nn.functional.normalize(windows.mean(0), dim=0)


def prepare(audio: Samples) -> Samples:
    """`(samples,)` speech at 16 kHz, with its pauses cut to about 0.2 s and its level set to -23 dBFS.

    The encoder was trained without pauses, and its input is not logarithmic: both would pass for traits of a voice.
    """
    power = uniform_filter1d(np.square(audio, dtype=np.float64), round(0.03 * RATE))
    speech = audio[maximum_filter1d(power, round(0.2 * RATE)) >= _PAUSE_BELOW_PEAK * power.max()]
    return (speech * (_LEVEL / np.sqrt(np.square(speech, dtype=np.float64).mean()))).astype(np.float32)
