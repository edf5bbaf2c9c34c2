"""How good speech is: its fidelity to a reference, its predicted opinion score, and a recognizer's word errors."""

import io
import warnings
import zlib
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCTC, AutoModelForSpeechSeq2Seq, AutoProcessor
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from ...audio.samples import Samples
from .base import (
    PIECE_SECONDS,
    RATE,
    ClipMetric,
    MetricModels,
    Pair,
    Ratio,
    Unavailable,
    at_16khz,
    check_signal,
    import_package,
    loading,
    paired_pieces,
    pieces,
    public_name,
)

# PESQ's C code has room for 50 stretches of speech, and writes past it if it finds more. A stretch and the pause
# after it take at least 0.4 s.
_PESQ_PIECE_SECONDS = 20
# Distill-MOS makes one batch of a 7.68 s window for every second of its input.
_DISTILL_PIECE_SECONDS = 20
_UTMOS_CODE = "tarepan/SpeechMOS:v1.2.0"


class Pesq(ClipMetric):
    """Wide-band PESQ, at 16 kHz."""

    def __init__(self, models: MetricModels) -> None:
        self.pesq = import_package("pesq")

    def __call__(self, pair: Pair) -> Ratio:
        return _mean_over_pieces(self._score, pair, shortest=0.25, longest=_PESQ_PIECE_SECONDS)

    def _score(self, audio: Samples, reference: Samples, sampling_rate: int) -> float | None:
        try:
            return float(self.pesq.pesq(RATE, at_16khz(reference, sampling_rate), at_16khz(audio, sampling_rate), "wb"))
        except self.pesq.NoUtterancesError:
            return None
        except self.pesq.PesqError as error:
            raise ValueError(f"PESQ failed with {type(error).__name__}") from error


class Stoi(ClipMetric):
    """STOI, not extended, over the shorter of the two."""

    def __init__(self, models: MetricModels) -> None:
        self.pystoi = import_package("pystoi")

    def __call__(self, pair: Pair) -> Ratio:
        return _mean_over_pieces(self._score, pair, shortest=0.3, longest=PIECE_SECONDS)

    def _score(self, audio: Samples, reference: Samples, sampling_rate: int) -> float | None:
        length = min(len(audio), len(reference))
        try:
            # With too little speech, pystoi warns and returns 1e-5.
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                return float(self.pystoi.stoi(reference[:length], audio[:length], sampling_rate))
        except RuntimeWarning:
            return None


def _mean_over_pieces(
    score: Callable[[Samples, Samples, int], float | None], pair: Pair, shortest: float, longest: float
) -> Ratio:
    """`score` gives None where the reference has no speech. Speech that went missing fails the whole clip."""
    check_signal([pair.audio, pair.reference], pair.sampling_rate, shortest)
    scores = []
    for audio, reference in paired_pieces(pair, longest):
        check_signal([audio], pair.sampling_rate, shortest)
        value = score(audio, reference, pair.sampling_rate)
        if value is not None:
            scores.append(value)
    if not scores:
        raise ValueError("too little speech")
    return Ratio(float(np.mean(scores)))


class DistillMos(ClipMetric):
    """The opinion score predicted by Microsoft's Distill-MOS, whose weights come with its package."""

    def __init__(self, models: MetricModels) -> None:
        import_package("torchaudio")
        distillmos = import_package("distillmos")
        self.model_name = f"Distill-MOS {version('distillmos')}"
        self.device = models.device
        # It prints the path of its weights, which would end up in a table that is piped to a file.
        with loading(self.model_name), redirect_stdout(io.StringIO()):
            self.model = distillmos.ConvTransformerSQAModel().to(models.device).eval()

    def __call__(self, pair: Pair) -> Ratio:
        return _predict(self.model, pair, self.device, _DISTILL_PIECE_SECONDS)


class Utmos(ClipMetric):
    """The opinion score predicted by UTMOS22's strong learner."""

    def __init__(self, models: MetricModels) -> None:
        if not models.trust_remote_code:
            raise Unavailable(f"it runs code from github.com/{_UTMOS_CODE}, which needs --trust-remote-code")
        import_package("torchaudio")
        self.model_name = _UTMOS_CODE
        self.device = models.device
        with loading(_UTMOS_CODE):
            self.model = torch.hub.load(_UTMOS_CODE, "utmos22_strong", trust_repo=True).to(models.device).eval()

    def __call__(self, pair: Pair) -> Ratio:
        return _predict(lambda audio: self.model(audio, RATE), pair, self.device, PIECE_SECONDS)


@torch.no_grad()
def _predict(model: Callable[[torch.Tensor], torch.Tensor], pair: Pair, device: str, longest: float) -> Ratio:
    check_signal([pair.audio], pair.sampling_rate, seconds=0.1)
    inputs = pieces(at_16khz(pair.audio, pair.sampling_rate), RATE, longest)
    return Ratio(float(np.mean([model(torch.from_numpy(piece)[None].to(device)).item() for piece in inputs])))


class WordErrors(ClipMetric):
    """WER in percent: Whisper with five beams or a CTC model, and Whisper's basic normalizer on both texts."""

    def __init__(self, models: MetricModels) -> None:
        import_package("jiwer")
        self.model_name = public_name(models.asr_model)
        with loading(self.model_name):
            self.processor: Any = AutoProcessor.from_pretrained(models.asr_model)
            is_ctc = not AutoConfig.from_pretrained(models.asr_model).is_encoder_decoder
            model_class = AutoModelForCTC if is_ctc else AutoModelForSpeechSeq2Seq
            self.model: Any = model_class.from_pretrained(models.asr_model, dtype=torch.float32)
        self.model.to(models.device)
        self.references: dict[int, str] | None = {} if models.transcribes_references else None

    def __call__(self, pair: Pair) -> Ratio:
        text = pair.text
        if not text and self.references is not None:
            key = zlib.crc32(pair.reference.tobytes())
            if key not in self.references:
                self.references[key] = self.transcribe(pair._replace(audio=pair.reference))
            text = self.references[key]
        if not BasicTextNormalizer()(text).strip():
            raise ValueError("no transcript")
        return word_errors(text, self.transcribe(pair))

    def transcribe(self, pair: Pair) -> str:
        """What the model hears. Whisper finds the language itself, and goes through long audio window by window."""
        audio = at_16khz(pair.audio, pair.sampling_rate)
        if not self.model.config.is_encoder_decoder:
            return " ".join(map(self._transcribe_ctc, pieces(audio, RATE, PIECE_SECONDS)))
        is_long = len(audio) > self.processor.feature_extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = self.processor(audio, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        tokens = self.model.generate(**inputs.to(self.model.device), num_beams=5, return_timestamps=is_long)
        return str(self.processor.batch_decode(tokens, skip_special_tokens=True)[0])

    @torch.no_grad()
    def _transcribe_ctc(self, audio: Samples) -> str:
        inputs = self.processor(audio, sampling_rate=RATE, return_tensors="pt").to(self.model.device)
        return str(self.processor.batch_decode(self.model(**inputs).logits.argmax(-1))[0])


def word_errors(said: str, heard: str) -> Ratio:
    """100 times the word edits between two texts, over the words said."""
    normalize = BasicTextNormalizer()
    edits = import_package("jiwer").process_words(normalize(said), normalize(heard))
    return Ratio(100 * (edits.substitutions + edits.deletions + edits.insertions), len(edits.references[0]))
