"""Models that predict listeners' mean opinion score, from 1 to 5. They need no reference."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.metadata import version

import numpy as np
import torch

from .base import PIECE_SECONDS, RATE, ClipMetric, MetricModels, Pair, Ratio, at_16khz, check_signal, pieces
from .loading import Unavailable, import_package, loading

_UTMOS_CODE = "tarepan/SpeechMOS:v1.2.0"
# Distill-MOS makes one batch of a 7.68 s window for every second of its input.
_DISTILL_PIECE_SECONDS = 20


class DistillMos(ClipMetric):
    """The opinion score predicted by Microsoft's Distill-MOS, whose weights come with its package."""

    def __init__(self, models: MetricModels) -> None:
        import_package("torchaudio")
        distillmos = import_package("distillmos")
        self.model_name, self.device = f"Distill-MOS {version('distillmos')}", models.device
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
        self.model_name, self.device = _UTMOS_CODE, models.device
        with loading(_UTMOS_CODE):
            self.model = torch.hub.load(_UTMOS_CODE, "utmos22_strong", trust_repo=True).to(models.device).eval()

    def __call__(self, pair: Pair) -> Ratio:
        return _predict(lambda audio: self.model(audio, RATE), pair, self.device, PIECE_SECONDS)


@torch.no_grad()
def _predict(model: Callable[[torch.Tensor], torch.Tensor], pair: Pair, device: str, longest: float) -> Ratio:
    check_signal([pair.audio], pair.sampling_rate, seconds=0.1)
    inputs = pieces(at_16khz(pair.audio, pair.sampling_rate), RATE, longest)
    return Ratio(float(np.mean([model(torch.from_numpy(piece)[None].to(device)).item() for piece in inputs])))
