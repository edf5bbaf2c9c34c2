"""What `lace reproduce` compares: the paper's systems, plain RVQ and Opus, and the residuals of its Figures 4 and 5."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from tqdm.auto import tqdm

from ..codec.calibration import calibrate_threshold
from ..codec.modeling_lace_codec import LaceCodecModel
from ..devices import processes
from ..format.bits import bit_width
from ..quantization import paper
from ..quantization.bitrate import expected_bitrate
from ..quantization.options import SIMILARITY_SEGMENTERS, Overrides
from ..quantization.quantizer import split_items
from ..quantization.segments import expand
from ..utils import check_names
from .corpus import Clip, Corpus, read_clip
from .runner import CLIPS_PER_ROUND, distribute
from .systems import Codec, Opus, Original, System

CURVES: dict[str, Overrides] = {
    "joint": {"segmenter": "joint", "layerwise": True},
    "dp": {"segmenter": "dp", "layerwise": True},
    "single": {"segmenter": "dp", "layerwise": False},
}
# A model's own search must not reach the paper's rows.
_AS_IN_THE_PAPER: Overrides = {"anchor_layer": "all", "max_duration": paper.MAX_DURATION, "beam_size": 1}
_CALIBRATION_CLIPS = 32
_OPUS_CLIPS = 200
_STEP_RATES = (0.5, 0.7)


def table_1(
    codec: LaceCodecModel, corpus: Corpus, others: Mapping[str, LaceCodecModel]
) -> Iterator[tuple[str, System]]:
    """The rows by name. `others` has the models of rows that were fine-tuned apart, such as `"plain"`."""
    config = codec.config
    rows: dict[str, Overrides] = {
        **paper.TABLE_1_ROWS,
        "joint+lace": {**paper.TABLE_1_ROWS["dp+lace"], "segmenter": "joint"},
    }
    check_names(others, ["plain", *rows], "row")
    segment_bits = bit_width(config.codebook_size) + bit_width(paper.MAX_DURATION)
    bitrate = 0.3 * config.frame_rate * config.num_codebooks * segment_bits

    yield "original", Original(config.sampling_rate)
    yield "opus", _opus(bitrate, codec, corpus)
    for depth in sorted({*_plain_depths(bitrate, codec), config.num_codebooks}):
        yield f"plain-{depth}", _plain(others.get("plain", codec), depth)
    for name, row in rows.items():
        model = others.get(name, codec)
        options: Overrides = {**row, **_AS_IN_THE_PAPER, "num_quantizers": model.config.num_codebooks}
        if options["segmenter"] in SIMILARITY_SEGMENTERS:
            rate = model.config.options(**options).rates[0]
            del options["compression_rate"]
            clips = [clip.audio for clip in corpus.clips(model.config.sampling_rate, _CALIBRATION_CLIPS)]
            options["threshold"] = round(calibrate_threshold(model, clips, rate, **options).threshold, 4)
        yield name, Codec(model, options)
    yield "default", Codec(codec, {})


def figure_3(
    codec: LaceCodecModel, corpus: Corpus, others: Mapping[str, LaceCodecModel], bitrates: Sequence[float] | None
) -> Iterator[tuple[str, System]]:
    """The points, named `curve@kbps`. `others` has the models of curves that were fine-tuned apart."""
    check_names(others, ["plain", *CURVES], "curve")
    # The default points suit a codec like the paper's, whose plain RVQ reaches 24 kbps.
    scale = min(codec.config.sizes.layer_bitrate * codec.config.num_codebooks / 24_000, 1)
    for bitrate in bitrates or [round(scale * each, -1) for each in (2000, 4000, 6000, paper.BITRATE, 12_000)]:
        point = f"@{bitrate / 1000:g}"
        for name, options in CURVES.items():
            model = others.get(name, codec)
            yield name + point, Codec(model, model.config.options_for_bitrate(bitrate, **options, **_AS_IN_THE_PAPER))
        yield "plain" + point, _plain(others.get("plain", codec), _nearest_depth(bitrate, codec))
        yield "opus" + point, _opus(bitrate, codec, corpus)


def steps(codec: LaceCodecModel, bitrates: Sequence[float] | None = None) -> Iterator[tuple[str, System]]:
    """The points of `lace reproduce steps`, in two sweeps.

    `curve@kbps` spends all of each bitrate, by default the model's own and half of it. `curve@rate-γ` merges twice as
    many layers as plain RVQ has at the model's own bitrate, with an anchor where that lowers the aligned steps.
    """
    config = codec.config
    own = expected_bitrate(config.options(), config.sizes)
    for bitrate in bitrates or (own / 2, own):
        point = f"@{bitrate / 1000:g}"
        yield "plain" + point, _plain(codec, _nearest_depth(bitrate, codec))
        for name in ("single", "dp"):
            yield name + point, Codec(codec, config.options_for_bitrate(bitrate, **CURVES[name], **_AS_IN_THE_PAPER))
        yield "ours" + point, Codec(codec, {"bandwidth": bitrate / 1000, "vbr": False})
    depth = min(2 * _nearest_depth(own, codec), config.num_codebooks)
    yield "plain@rate-1", _plain(codec, depth)
    for rate in _STEP_RATES:
        fixed: Overrides = {**_AS_IN_THE_PAPER, "compression_rate": rate, "num_quantizers": depth}
        yield f"single@rate-{rate}", Codec(codec, fixed | CURVES["single"])
        yield f"dp@rate-{rate}", Codec(codec, fixed | CURVES["dp"] | {"anchor_layer": 2})
        ours = CURVES["joint"] | {"anchor_layer": 2, "beam_size": config.beam_size}
        yield f"ours@rate-{rate}", Codec(codec, fixed | ours)


def _nearest_depth(bitrate: float, codec: LaceCodecModel) -> int:
    return min(_plain_depths(bitrate, codec), key=lambda depth: abs(depth * codec.config.sizes.layer_bitrate - bitrate))


def _plain_depths(bitrate: float, codec: LaceCodecModel) -> list[int]:
    """The depths just above and just below a bitrate, so that the comparison favours neither side."""
    depth = bitrate / codec.config.sizes.layer_bitrate
    return [min(max(rounded(depth), 1), codec.config.num_codebooks) for rounded in (math.ceil, math.floor)]


def _plain(codec: LaceCodecModel, depth: int) -> Codec:
    return Codec(codec, {"compression_rate": 1.0, "num_quantizers": depth, "anchor_layer": "all"})


def _opus(bitrate: float, codec: LaceCodecModel, corpus: Corpus) -> Opus:
    sampling_rate = codec.config.sampling_rate
    return Opus.matched(bitrate, corpus.clips(sampling_rate, _OPUS_CLIPS), sampling_rate)


COSINE_EDGES = np.linspace(-1, 1, 81)


def residual_similarity(codec: LaceCodecModel, corpus: Corpus) -> dict[int, list[float]]:
    """Figure 4. For four layers of plain RVQ, counted from 1: the density over `COSINE_EDGES` of the cosine between
    neighbouring frames of the layer's input."""
    depth = codec.config.num_codebooks
    layers = sorted({0, depth // 4, depth // 2, depth - 1})

    def histograms(latents: torch.Tensor) -> np.ndarray:
        residuals = _residuals(codec, latents, {"compression_rate": 1.0, "anchor_layer": "all"})
        cosines = (torch.cosine_similarity(residuals[layer][1:], residuals[layer][:-1]) for layer in layers)
        return np.array([np.histogram(each.clamp(-1, 1).cpu().numpy(), COSINE_EDGES)[0] for each in cosines])

    means = _mean_per_value(histograms, codec, corpus)
    densities = means / (means.sum(1, keepdims=True) + np.finfo(float).tiny) / np.diff(COSINE_EDGES)
    return {layer + 1: density.tolist() for layer, density in zip(layers, densities, strict=True)}


def quantization_errors(codec: LaceCodecModel, corpus: Corpus) -> dict[str, dict[float, list[float]]]:
    """Figure 5. For each method and compression rate: the residual's mean square after each layer."""
    methods: dict[str, Overrides] = {
        "single compression": {"segmenter": "dp", "layerwise": False},
        **{f"dp, anchor {n}": {"segmenter": "dp", "layerwise": True, "anchor_layer": n} for n in (2, 8)},
        **{name: {"segmenter": name, "layerwise": True, "anchor_layer": "all"} for name in ("dp", "joint")},
    }
    rates = [rate for rate in (0.1, 0.3, 0.5, 0.7, 0.9) if rate * codec.config.max_duration >= 1]
    settings = [{**options, "compression_rate": rate} for options in methods.values() for rate in rates]

    def squares(latents: torch.Tensor) -> np.ndarray:
        means = [[float(x.square().mean()) for x in _residuals(codec, latents, each)[1:]] for each in settings]
        return latents.numel() * np.array(means)

    errors = _mean_per_value(squares, codec, corpus).reshape(len(methods), len(rates), -1).tolist()
    return {name: dict(zip(rates, each, strict=True)) for name, each in zip(methods, errors, strict=True)}


def _mean_per_value(measure: Callable[[torch.Tensor], np.ndarray], codec: LaceCodecModel, corpus: Corpus) -> np.ndarray:
    """The sum of a measure over every window of latents, divided by the number of values in them."""

    def work(index: int) -> list[list[tuple[np.ndarray, int]]]:
        clip = read_clip(corpus.rows[index], codec.config.sampling_rate)
        windows = codec.latent_windows(torch.from_numpy(clip.audio)[None, None]) if isinstance(clip, Clip) else []
        return [[(measure(each), each.numel()) for each in windows]]

    rows, hidden = range(len(corpus.rows)), not processes().is_main_process
    by_clip = tqdm(distribute(rows, work, CLIPS_PER_ROUND), total=len(rows), leave=False, disable=hidden, unit="clip")
    if not (windows := [window for clip in by_clip for window in clip]):
        raise corpus.nothing_readable()
    sums, sizes = zip(*windows, strict=True)
    return np.sum(sums, 0) / sum(sizes)


@torch.no_grad()
def _residuals(codec: LaceCodecModel, latents: torch.Tensor, options: Overrides) -> list[torch.Tensor]:
    """The input of each of all the layers, in its stack's own space, and then what the last one leaves."""
    chosen = codec.config.options(**options | {"num_quantizers": codec.config.num_codebooks})
    (tokens,) = split_items(codec.quantizer.encode(latents, chosen))
    codes, residuals = iter(expand(*tokens)), list[torch.Tensor]()
    for stack in codec.quantizer.stacks:
        residuals[-1:] = [stack.project_in(latents)]
        for codebook in stack.codebooks:
            residuals.append(residuals[-1] - codebook.decode(next(codes)))
    return residuals
