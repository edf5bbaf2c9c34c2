"""What each layer of a codec leaves for the next: the numbers of the paper's Figures 4 and 5."""

from collections.abc import Callable

import numpy as np
import torch
from tqdm.auto import tqdm

from ..codec.modeling_lace_codec import LaceCodecModel
from ..devices import processes
from ..quantization.options import Options, Overrides
from ..quantization.quantizer import split_items
from ..quantization.segments import expand
from .corpus import Clip, Corpus, read_clip
from .processes import CLIPS_PER_ROUND, distribute

COSINE_EDGES = np.linspace(-1, 1, 81)

_METHODS: dict[str, Overrides] = {
    "single compression": {"segmenter": "dp", "layerwise": False},
    "dp, anchor 2": {"segmenter": "dp", "layerwise": True, "anchor_layer": 2},
    "dp, anchor 8": {"segmenter": "dp", "layerwise": True, "anchor_layer": 8},
    "dp": {"segmenter": "dp", "layerwise": True, "anchor_layer": "all"},
    "joint": {"segmenter": "joint", "layerwise": True, "anchor_layer": "all"},
}
_RATES = (0.1, 0.3, 0.5, 0.7, 0.9)


def residual_similarity(codec: LaceCodecModel, corpus: Corpus) -> dict[int, list[float]]:
    """Figure 4: how alike neighbouring frames are in the input of four layers of plain RVQ.

    For each layer, counted from 1, it gives the density of their cosine over `COSINE_EDGES`.
    """
    depth = codec.config.num_codebooks
    layers = sorted({0, depth // 4, depth // 2, depth - 1})
    options = codec.config.options(compression_rate=1.0, anchor_layer="all", num_quantizers=depth)

    def histograms(latents: torch.Tensor) -> np.ndarray:
        residuals = _residuals(codec, latents, options)
        cosines = (torch.cosine_similarity(residuals[layer][1:], residuals[layer][:-1]) for layer in layers)
        return np.array([np.histogram(each.clamp(-1, 1).cpu().numpy(), COSINE_EDGES)[0] for each in cosines])

    means = _mean_per_value(histograms, codec, corpus)
    densities = means / (means.sum(1, keepdims=True) + np.finfo(float).tiny) / np.diff(COSINE_EDGES)
    return {layer + 1: density.tolist() for layer, density in zip(layers, densities, strict=True)}


def quantization_errors(codec: LaceCodecModel, corpus: Corpus) -> dict[str, dict[float, list[float]]]:
    """Figure 5. For each method and compression rate: the residual's mean square after each layer."""
    config = codec.config
    rates = [rate for rate in _RATES if rate * config.max_duration >= 1]
    settings = [
        config.options(**method, compression_rate=rate, num_quantizers=config.num_codebooks)
        for method in _METHODS.values()
        for rate in rates
    ]

    def squares(latents: torch.Tensor) -> np.ndarray:
        means = []
        for options in settings:
            residuals = _residuals(codec, latents, options)[1:]
            means.append([float(residual.square().mean()) for residual in residuals])
        return latents.numel() * np.array(means)

    errors = _mean_per_value(squares, codec, corpus).reshape(len(_METHODS), len(rates), -1).tolist()
    return {name: dict(zip(rates, each, strict=True)) for name, each in zip(_METHODS, errors, strict=True)}


def _mean_per_value(measure: Callable[[torch.Tensor], np.ndarray], codec: LaceCodecModel, corpus: Corpus) -> np.ndarray:
    """The sum of a measure over every window of latents, divided by the number of values in them."""

    def work(index: int) -> list[list[tuple[np.ndarray, int]]]:
        clip = read_clip(corpus.rows[index], codec.config.sampling_rate)
        windows = codec.latent_windows(torch.from_numpy(clip.audio)[None, None]) if isinstance(clip, Clip) else []
        return [[(measure(each), each.numel()) for each in windows]]

    rows = range(len(corpus.rows))
    hidden = not processes().is_main_process
    by_clip = tqdm(distribute(rows, work, CLIPS_PER_ROUND), total=len(rows), leave=False, disable=hidden, unit="clip")
    windows = [window for clip in by_clip for window in clip]
    if not windows:
        raise corpus.nothing_readable()
    sums, sizes = zip(*windows, strict=True)
    return np.sum(sums, 0) / sum(sizes)


@torch.no_grad()
def _residuals(codec: LaceCodecModel, latents: torch.Tensor, options: Options) -> list[torch.Tensor]:
    """The input of every layer, in its stack's own space, and then what the last one leaves."""
    (tokens,) = split_items(codec.quantizer.encode(latents, options))
    codes = iter(expand(*tokens))
    residuals: list[torch.Tensor] = []
    for stack in codec.quantizer.stacks:
        # Each stack starts from the latents, so what the one before it left is the input of no layer.
        residuals[-1:] = [stack.project_in(latents)]
        for codebook in stack.codebooks:
            residuals.append(residuals[-1] - codebook.decode(next(codes)))
    return residuals
