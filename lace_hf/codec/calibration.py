"""One threshold for a whole corpus, as the paper uses with the cosine and density methods, or one penalty."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..quantization.options import CONTROL_NAMES, SIMILARITY_SEGMENTERS, Options
from .modeling_lace_codec import LaceCodecModel

_TOLERANCE = 0.001
_MAX_ROUNDS = 30


class Calibration(NamedTuple):
    """A threshold, and the mean rate that it gave on the clips."""

    threshold: float
    compression_rate: float


@torch.no_grad()
def calibrate_threshold(
    codec: LaceCodecModel, clips: Sequence[torch.Tensor | np.ndarray], mean_rate: float, **options: Any
) -> Calibration:
    """Find the threshold whose segments per frame, over all clips and layers, come nearest to `mean_rate`.

    Args:
        codec: The model.
        clips: `(samples,)` floats at its sampling rate.
        mean_rate: The compression rate wanted. Density peaks may not get down to the lowest, so check the result.
        options: As for `encode`.
    """
    if any(options.get(name) is not None for name in CONTROL_NAMES):
        raise ValueError("Calibration finds the threshold. Give no compression_rate, threshold or bandwidth.")
    codec.config.options(**options | {"compression_rate": mean_rate})
    chosen = codec.config.options(**options | {"threshold": 0.0})
    windows = [window for clip in clips for window in codec.latent_windows(torch.as_tensor(clip)[None, None])]
    if not windows:
        raise ValueError("Calibration needs at least one clip.")
    latents = torch.cat(windows)
    lengths = np.array([len(window) for window in windows])
    energy = float(latents.square().sum(-1).mean())

    def trial(level: float) -> Calibration:
        # Penalties span many powers of ten, and a higher one gives fewer segments.
        threshold = level if chosen.segmenter in SIMILARITY_SEGMENTERS else energy * 10**-level
        layers = codec.quantizer.encode(latents, replace(chosen, threshold=threshold), lengths)
        return Calibration(threshold, sum(len(layer.codes) for layer in layers) / (len(latents) * len(layers)))

    low, high = _search_range(chosen, lengths)
    trials = [trial(low)]
    while len(trials) < _MAX_ROUNDS and trials[0].compression_rate < mean_rate:
        if abs(trials[-1].compression_rate - mean_rate) <= _TOLERANCE:
            break
        middle = (low + high) / 2
        trials.append(trial(middle))
        if trials[-1].compression_rate < mean_rate:
            low = middle
        else:
            high = middle
    return min(trials, key=lambda each: abs(each.compression_rate - mean_rate))


def _search_range(options: Options, lengths: np.ndarray) -> tuple[float, float]:
    """The levels of a trial that give the fewest segments and the most."""
    if options.segmenter not in SIMILARITY_SEGMENTERS:
        return -3.0, 9.0
    # A cosine lies in [-1, 1], and the density method subtracts up to β times a length from its similarity.
    most_subtracted = options.density_penalty * float(lengths.max()) if options.segmenter == "density" else 0
    return -1 - most_subtracted, 1.001
