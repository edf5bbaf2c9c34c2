"""How close audio is to a reference that it is aligned with."""

import warnings
from collections.abc import Callable

import numpy as np

from ...audio import Samples
from .base import PIECE_SECONDS, RATE, ClipMetric, MetricModels, Pair, Ratio, at_16khz, check_signal, paired_pieces
from .loading import import_package

# PESQ's C code has room for 50 stretches of speech, and writes past it if it finds more. A stretch and the pause
# after it take at least 0.4 s.
_PESQ_PIECE_SECONDS = 20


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
        if (value := score(audio, reference, pair.sampling_rate)) is not None:
            scores.append(value)
    if not scores:
        raise ValueError("too little speech")
    return Ratio(float(np.mean(scores)))
