"""The systems of the paper's Table I and Figure 3, with the two that it leaves out: plain RVQ and Opus."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ..codec.calibration import calibrate_threshold
from ..codec.modeling_lace_codec import LaceCodecModel
from ..format.bitpacking import bit_width
from ..quantization import paper
from ..quantization.options import Overrides
from ..segmentation import THRESHOLD_SEGMENTERS
from ..utils.names import check_names
from .corpus import Corpus
from .systems import Codec, Opus, Original, System

CURVES: dict[str, Overrides] = {
    "joint": {"segmenter": "joint", "layerwise": True},
    "dp": {"segmenter": "dp", "layerwise": True},
    "single": {"segmenter": "dp", "layerwise": False},
}
_CALIBRATION_CLIPS = 32
_OPUS_CLIPS = 200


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
    segment_bits = bit_width(config.codebook_size) + bit_width(config.max_duration)
    bitrate = 0.3 * config.frame_rate * config.num_codebooks * segment_bits

    yield "original", Original(config.sampling_rate)
    yield "opus", _opus(bitrate, codec, corpus)
    for depth in sorted({*_plain_depths(bitrate, codec), config.num_codebooks}):
        yield f"plain-{depth}", _plain(others.get("plain", codec), depth)
    for name, row in rows.items():
        model = others.get(name, codec)
        options: Overrides = {**row, "num_quantizers": model.config.num_codebooks, "anchor_layer": "all"}
        if options["segmenter"] in THRESHOLD_SEGMENTERS:
            rate = model.config.options(**options).rates[0]
            del options["compression_rate"]
            clips = [clip.audio for clip in corpus.clips(model.config.sampling_rate, _CALIBRATION_CLIPS)]
            options["threshold"] = round(calibrate_threshold(model, clips, rate, **options).threshold, 4)
        yield name, Codec(model, options)
    yield "default", Codec(codec, {})


def figure_3(
    codec: LaceCodecModel, corpus: Corpus, others: Mapping[str, LaceCodecModel], bitrates: Sequence[float]
) -> Iterator[tuple[str, System]]:
    """The points, named `curve@kbps`. `others` has the models of curves that were fine-tuned apart."""
    check_names(others, ["plain", *CURVES], "curve")
    for bitrate in bitrates:
        point = f"@{bitrate / 1000:g}"
        for name, options in CURVES.items():
            model = others.get(name, codec)
            yield name + point, Codec(model, model.config.options_for_bitrate(bitrate, **options))
        nearest = min(_plain_depths(bitrate, codec), key=lambda depth: abs(depth * _layer_bitrate(codec) - bitrate))
        yield "plain" + point, _plain(others.get("plain", codec), nearest)
        yield "opus" + point, _opus(bitrate, codec, corpus)


def _layer_bitrate(codec: LaceCodecModel) -> float:
    return codec.config.frame_rate * bit_width(codec.config.codebook_size)


def _plain_depths(bitrate: float, codec: LaceCodecModel) -> list[int]:
    """The depths just above and just below a bitrate, so that the comparison favours neither side."""
    depth = bitrate / _layer_bitrate(codec)
    return [min(max(rounded(depth), 1), codec.config.num_codebooks) for rounded in (math.ceil, math.floor)]


def _plain(codec: LaceCodecModel, depth: int) -> Codec:
    return Codec(codec, {"compression_rate": 1.0, "num_quantizers": depth, "anchor_layer": "all"})


def _opus(bitrate: float, codec: LaceCodecModel, corpus: Corpus) -> Opus:
    sampling_rate = codec.config.sampling_rate
    return Opus.matched(bitrate, corpus.clips(sampling_rate, _OPUS_CLIPS), sampling_rate)
