"""Measures of one clip. The paper's five are computed as its toolkit VERSA does.

A score is a ratio whose two parts are summed over a corpus. A metric that cannot load raises `Unavailable`, and one
that cannot score a clip raises `ValueError`: neither ever gives a number in place of a measurement.
"""

from collections.abc import Callable

from .base import ClipMetric, MetricModels, Pair, Ratio, Unavailable, public_name
from .quality import DistillMos, Pesq, Stoi, Utmos, WordErrors
from .speakers import SpeakerSimilarity, VoiceSimilarity

__all__ = ["SCORERS", "ClipMetric", "MetricModels", "Pair", "Ratio", "Unavailable", "WordErrors", "public_name"]

SCORERS: dict[str, Callable[[MetricModels], ClipMetric]] = {
    "wer": WordErrors,
    "utmos": Utmos,
    "mos": DistillMos,
    "pesq": Pesq,
    "stoi": Stoi,
    "speaker_similarity": SpeakerSimilarity,
    "voice_similarity": VoiceSimilarity,
}
