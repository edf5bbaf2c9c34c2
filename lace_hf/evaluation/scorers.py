"""The paper's five measures of one clip, computed as its toolkit VERSA does.

A score is a ratio whose two parts are summed over a corpus. A scorer that cannot load raises `Unavailable`, and one
that cannot score a clip raises `ValueError`: neither ever gives a number in place of a measurement.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
import pesq
import pystoi
import torch
from scipy.signal import resample_poly
from transformers import AutoFeatureExtractor, AutoModelForAudioXVector, AutoModelForSpeechSeq2Seq, AutoProcessor
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from ..audio import Samples

_RATE = 16_000
_UTMOS_CODE = "tarepan/SpeechMOS:v1.2.0"
# WavLM's x-vector head pools over time after its convolutions, and gives NaN below this many samples.
_SHORTEST_FOR_XVECTOR = 5200


class Unavailable(OSError):
    """A metric's model could not be loaded."""


class Ratio(NamedTuple):
    """One clip's share of a corpus figure, which is the sum of the totals over the sum of the weights."""

    total: float
    weight: float = 1.0


class Pair(NamedTuple):
    """`(samples,)` audio to judge and its reference, both at `sampling_rate`, and what is said."""

    audio: Samples
    reference: Samples
    sampling_rate: int
    text: str = ""


@dataclass(frozen=True)
class MetricModels:
    """The models behind the metrics. The defaults are the paper's.

    Attributes:
        trust_remote_code: Allows UTMOS, which `torch.hub` runs from a GitHub repository.
    """

    asr_model: str = "openai/whisper-large-v3"
    speaker_model: str = "microsoft/wavlm-base-plus-sv"
    trust_remote_code: bool = False
    device: str = "cpu"


ClipMetric = Callable[[Pair], Ratio]


def score_pesq(pair: Pair) -> Ratio:
    """Wide-band PESQ, at 16 kHz."""
    _need_signal(pair, seconds=0.25)
    try:
        return Ratio(float(pesq.pesq(_RATE, _at_16khz(pair.reference, pair), _at_16khz(pair.audio, pair), "wb")))
    except pesq.PesqError as error:
        raise ValueError(f"PESQ failed with {type(error).__name__}") from error


def score_stoi(pair: Pair) -> Ratio:
    """STOI, not extended, over the shorter of the two."""
    _need_signal(pair, seconds=0.3)
    length = min(len(pair.audio), len(pair.reference))
    try:
        # With too little speech, pystoi warns and returns 1e-5.
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            return Ratio(float(pystoi.stoi(pair.reference[:length], pair.audio[:length], pair.sampling_rate)))
    except RuntimeWarning as error:
        raise ValueError("too little speech") from error


class WordErrors:
    """WER in percent: Whisper with five beams, and its basic normalizer on both texts."""

    def __init__(self, models: MetricModels) -> None:
        with _loading(models.asr_model):
            self.processor: Any = AutoProcessor.from_pretrained(models.asr_model)
            self.model: Any = AutoModelForSpeechSeq2Seq.from_pretrained(models.asr_model, dtype=torch.float32)
        self.model.to(models.device)

    def __call__(self, pair: Pair) -> Ratio:
        if not BasicTextNormalizer()(pair.text).strip():
            raise ValueError("no transcript")
        return word_errors(pair.text, self.transcribe(pair))

    def transcribe(self, pair: Pair) -> str:
        """What Whisper hears. It finds the language itself."""
        audio = _at_16khz(pair.audio, pair)
        is_long = len(audio) > self.processor.feature_extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = self.processor(audio, sampling_rate=_RATE, return_tensors="pt", return_attention_mask=True, **whole)
        tokens = self.model.generate(**inputs.to(self.model.device), num_beams=5, return_timestamps=is_long)
        return str(self.processor.batch_decode(tokens, skip_special_tokens=True)[0])


def word_errors(said: str, heard: str) -> Ratio:
    """100 times the word edits between two texts, over the words said."""
    normalize = BasicTextNormalizer()
    edits = jiwer.process_words(normalize(said), normalize(heard))
    return Ratio(100 * (edits.substitutions + edits.deletions + edits.insertions), len(edits.references[0]))


class Utmos:
    """UTMOS22's strong learner. It has no mask, so it takes one clip at a time."""

    def __init__(self, models: MetricModels) -> None:
        if not models.trust_remote_code:
            raise Unavailable(f"it runs code from github.com/{_UTMOS_CODE}, which needs --trust-remote-code")
        with _loading(_UTMOS_CODE):
            self.model = torch.hub.load(_UTMOS_CODE, "utmos22_strong", trust_repo=True).to(models.device).eval()
        self.device = models.device

    @torch.no_grad()
    def __call__(self, pair: Pair) -> Ratio:
        _need_signal(pair._replace(reference=pair.audio), seconds=0.1)
        return Ratio(float(self.model(torch.from_numpy(_at_16khz(pair.audio, pair))[None].to(self.device), _RATE)))


class SpeakerSimilarity:
    """The cosine between the x-vectors of the audio and its reference."""

    def __init__(self, models: MetricModels) -> None:
        with _loading(models.speaker_model):
            self.extractor: Any = AutoFeatureExtractor.from_pretrained(models.speaker_model)
            self.model: Any = AutoModelForAudioXVector.from_pretrained(models.speaker_model).to(models.device)

    @torch.no_grad()
    def __call__(self, pair: Pair) -> Ratio:
        _need_signal(pair, seconds=_SHORTEST_FOR_XVECTOR / _RATE)
        clips = (_at_16khz(clip, pair) for clip in (pair.audio, pair.reference))
        inputs = (self.extractor(clip, sampling_rate=_RATE, return_tensors="pt") for clip in clips)
        return Ratio(
            float(torch.cosine_similarity(*(self.model(**x.to(self.model.device)).embeddings for x in inputs)))
        )


SCORERS: dict[str, Callable[[MetricModels], ClipMetric]] = {
    "wer": WordErrors,
    "utmos": Utmos,
    "pesq": lambda models: score_pesq,
    "stoi": lambda models: score_stoi,
    "speaker_similarity": SpeakerSimilarity,
}


def public_name(model: str) -> str:
    """A Hub id as it is, and a path by its last name alone. Results get published."""
    return Path(model).resolve().name if Path(model).is_absolute() or Path(model).exists() else model


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ImportError, RuntimeError, ValueError) as error:
        raise Unavailable(f"{public_name(name)} could not be loaded ({type(error).__name__})") from error


def _need_signal(pair: Pair, seconds: float) -> None:
    if min(len(pair.audio), len(pair.reference)) < seconds * pair.sampling_rate:
        raise ValueError(f"shorter than {seconds:g} s")
    if np.ptp(pair.audio) == 0 or np.ptp(pair.reference) == 0:
        raise ValueError("a constant signal")


def _at_16khz(audio: Samples, pair: Pair) -> Samples:
    return resample_poly(audio, _RATE, pair.sampling_rate).astype(np.float32)
