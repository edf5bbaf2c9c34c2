"""The metrics as modules of the `evaluate` library. They need no download beyond a metric's own model."""

from collections.abc import Iterable
from typing import Any

import datasets
import evaluate
import numpy as np
import torch

from ..quantization.bitrate import count_bits
from ..utils import check_names
from .metrics import SCORERS, MetricModels, Pair, Ratio

_AUDIO = datasets.List(datasets.Value("float32"))
_DURATIONS = datasets.List(datasets.List(datasets.Value("int64")))
_NUMBER = datasets.Value("float64")


def load_module(name: str, **models: Any) -> evaluate.Metric:
    """The module of a metric, on these fields of `MetricModels`."""
    check_names([name], [*SCORERS, *_COST_METRICS], "metric")
    return _AudioMetric(name, MetricModels(**models)) if name in SCORERS else _COST_METRICS[name]()


class _AudioMetric(evaluate.Metric):
    def __init__(self, metric: str, metric_models: MetricModels) -> None:
        self.metric = metric
        self.clip_metric = SCORERS[metric](metric_models)
        super().__init__(config_name=metric, keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        if self.metric in ("mos", "utmos"):
            return _describe(self.clip_metric.__doc__, predictions=_AUDIO)
        references = datasets.Value("string") if self.metric == "wer" else _AUDIO
        return _describe(self.clip_metric.__doc__, predictions=_AUDIO, references=references)

    def _compute(
        self, predictions: list[Any], sampling_rate: int, references: list[Any] | None = None
    ) -> dict[str, Any]:
        ratios = []
        failed = {}
        for index, (audio, reference) in enumerate(zip(predictions, references or predictions, strict=True)):
            text = ""
            if isinstance(reference, str):
                text = reference
                reference = audio
            try:
                pair = Pair(np.asarray(audio, "f4"), np.asarray(reference, "f4"), sampling_rate, text)
                ratios.append(self.clip_metric(pair))
            except ValueError as error:
                failed[index] = str(error)
        return {self.metric: _overall(ratios), f"{self.metric}_failed": failed}


class _Bitrate(evaluate.Metric):
    """Bits per second, from each clip's `(layers, segments)` durations."""

    def _info(self) -> evaluate.MetricInfo:
        return _describe(self.__doc__, predictions=_DURATIONS)

    def _compute(
        self,
        predictions: list[Any],
        frame_rate: float = 75,
        codebook_size: int = 1024,
        max_duration: int = 4,
        layerwise: bool = True,
    ) -> dict[str, Any]:
        ratios = []
        for clip in predictions:
            bits = count_bits(torch.tensor([clip]), codebook_size, max_duration, layerwise)
            ratios.append(Ratio(bits, sum(clip[0]) / frame_rate))
        return {"bitrate": _overall(ratios)}


class _FrameRate(evaluate.Metric):
    """Segments per second as a mean over layers, from each clip's `(layers, segments)` durations."""

    def _info(self) -> evaluate.MetricInfo:
        return _describe(self.__doc__, predictions=_DURATIONS)

    def _compute(self, predictions: list[Any], frame_rate: float = 75) -> dict[str, Any]:
        ratios = (Ratio(int(np.count_nonzero(clip)) / len(clip), sum(clip[0]) / frame_rate) for clip in predictions)
        return {"frame_rate": _overall(ratios)}


class _RealTimeFactor(evaluate.Metric):
    """Seconds of work (`predictions`) over seconds of audio (`references`)."""

    def _info(self) -> evaluate.MetricInfo:
        return _describe(self.__doc__, predictions=_NUMBER, references=_NUMBER)

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, Any]:
        return {"rtf": _overall(map(Ratio, predictions, references))}


def _describe(description: str | None, **features: Any) -> evaluate.MetricInfo:
    return evaluate.MetricInfo(description=description, citation="", features=datasets.Features(features))


def _overall(ratios: Iterable[Ratio]) -> float | None:
    parts = list(ratios)
    return sum(part.total for part in parts) / sum(part.weight for part in parts) if parts else None


_COST_METRICS = {"bitrate": _Bitrate, "frame_rate": _FrameRate, "rtf": _RealTimeFactor}
