"""The systems that `lace reproduce` compares: those of the paper, plain RVQ and Opus."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ..codec.calibration import calibrate_threshold
from ..codec.modeling_lace_codec import LaceCodecModel
from ..format.bits import bit_width
from ..quantization import paper
from ..quantization.bitrate import expected_bitrate
from ..quantization.options import SIMILARITY_SEGMENTERS, Overrides
from ..utils import check_names
from .corpus import Corpus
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
            options = _calibrated(options, model, corpus)
        yield name, Codec(model, options)
    yield "default", Codec(codec, {})


def figure_3(
    codec: LaceCodecModel, corpus: Corpus, others: Mapping[str, LaceCodecModel], bitrates: Sequence[float] | None
) -> Iterator[tuple[str, System]]:
    """The points, named `curve@kbps`. `others` has the models of curves that were fine-tuned apart."""
    check_names(others, ["plain", *CURVES], "curve")
    # The default points suit a codec like the paper's, whose plain RVQ reaches 24 kbps.
    scale = min(codec.config.sizes.layer_bitrate * codec.config.num_codebooks / 24_000, 1)
    defaults = [round(scale * bitrate, -1) for bitrate in (2000, 4000, 6000, paper.BITRATE, 12_000)]
    for bitrate in bitrates or defaults:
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


def _calibrated(options: Overrides, codec: LaceCodecModel, corpus: Corpus) -> Overrides:
    """The options with the threshold that gives their compression rate on this corpus, in place of that rate."""
    rate = codec.config.options(**options).rates[0]
    others = {name: value for name, value in options.items() if name != "compression_rate"}
    clips = [clip.audio for clip in corpus.clips(codec.config.sampling_rate, _CALIBRATION_CLIPS)]
    threshold = calibrate_threshold(codec, clips, rate, **others).threshold
    return others | {"threshold": round(threshold, 4)}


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
