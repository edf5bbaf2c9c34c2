"""The numbers behind the paper's Figures 4 and 5. They need no decoder and no metric."""

from collections.abc import Iterator

import numpy as np
import torch
from tqdm.auto import tqdm

from ..codec.modeling_lace_codec import LaceCodecModel
from ..quantization.options import Overrides
from ..quantization.quantizer import split_items
from ..segmentation.durations import expand
from .corpus import Corpus

COSINE_EDGES = np.linspace(-1, 1, 81)


def residual_similarity(codec: LaceCodecModel, corpus: Corpus) -> dict[int, list[float]]:
    """Figure 4. For four layers of plain RVQ, counted from 1: the density over `COSINE_EDGES` of the cosine between
    neighbouring frames of the layer's input."""
    depth = codec.config.num_codebooks
    counts = {layer: np.zeros(len(COSINE_EDGES) - 1) for layer in (0, depth // 4, depth // 2, depth - 1)}
    for latents in _windows(codec, corpus):
        for layer, residual in enumerate(_residuals(codec, latents, {"compression_rate": 1.0, "anchor_layer": "all"})):
            if layer in counts:
                cosines = torch.cosine_similarity(residual[1:], residual[:-1]).clamp(-1, 1)
                counts[layer] += np.histogram(cosines.cpu().numpy(), COSINE_EDGES)[0]
    return {layer + 1: (each / max(each.sum(), 1) / np.diff(COSINE_EDGES)).tolist() for layer, each in counts.items()}


def quantization_errors(codec: LaceCodecModel, corpus: Corpus) -> dict[str, dict[float, list[float]]]:
    """Figure 5. For each method and compression rate: the residual's mean square after each layer."""
    methods: dict[str, Overrides] = {
        "single compression": {"segmenter": "dp", "layerwise": False},
        **{f"dp, anchor {n}": {"segmenter": "dp", "layerwise": True, "anchor_layer": n} for n in (2, 8)},
        **{name: {"segmenter": name, "layerwise": True, "anchor_layer": "all"} for name in ("dp", "joint")},
    }
    rates = [rate for rate in (0.1, 0.3, 0.5, 0.7, 0.9) if rate * codec.config.max_duration >= 1]
    sums = {name: {rate: np.zeros(codec.config.num_codebooks) for rate in rates} for name in methods}
    num_values = 0
    for latents in _windows(codec, corpus):
        num_values += latents.numel()
        for name, options in methods.items():
            for rate in rates:
                _, *residuals = _residuals(codec, latents, {**options, "compression_rate": rate})
                sums[name][rate] += [float(residual.square().sum()) for residual in residuals]
    return {name: {rate: (total / num_values).tolist() for rate, total in each.items()} for name, each in sums.items()}


def _windows(codec: LaceCodecModel, corpus: Corpus) -> Iterator[torch.Tensor]:
    for clip in tqdm(corpus.clips(codec.config.sampling_rate), total=len(corpus.rows), leave=False, unit="clip"):
        yield from codec.latent_windows(torch.from_numpy(clip.audio)[None, None])


@torch.no_grad()
def _residuals(codec: LaceCodecModel, latents: torch.Tensor, options: Overrides) -> list[torch.Tensor]:
    """The latents, then the residual after each of all the layers."""
    chosen = codec.config.options(**options | {"num_quantizers": codec.config.num_codebooks})
    (tokens,) = split_items(codec.quantizer.encode(latents, chosen))
    codes = expand(*tokens)
    return [latents, *(latents - codec.quantizer.decode(codes[:depth]) for depth in range(1, len(codes) + 1))]
