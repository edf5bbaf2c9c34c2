"""The paper's bitrate (its section IV-D), and the depth and rate that give a bitrate."""

import math
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch

from .options import Options, check_count

# What the size of a file's blocks is planned for, where a threshold leaves the rate open.
_TYPICAL_RATE = 0.4
SHORTEST_MERGED_CHUNK = 12
"""In fewer frames than this, a layer has so little choice of boundaries that plain layers make more of a bitrate."""


class Sizes(NamedTuple):
    """What options need to know of a model. `frame_rate` is in frames per second."""

    frame_rate: float
    codebook_size: int
    num_codebooks: int
    depends_on_level: bool = False

    @property
    def code_bits(self) -> int:
        return (self.codebook_size - 1).bit_length()

    @property
    def layer_bitrate(self) -> float:
        """The bits per second of one layer of plain RVQ."""
        return self.frame_rate * self.code_bits


def longest_in_speech(options: Options) -> int:
    """The longest segment that a bandwidth's depth is planned for. Under `vbr`, only pauses have longer ones."""
    if not options.vbr:
        return options.max_duration
    return min(options.max_duration, 8 if options.rate_control == "search" else 4)


def duration_bits(options: Options) -> int:
    """The whole bits that hold such a duration."""
    return (int(longest_in_speech(options)) - 1).bit_length()


def count_bits(durations: torch.Tensor, codebook_size: int, max_duration: int, layerwise: bool = True) -> float:
    """The bits in tokens whose `durations` are `(batch, layers, segments)`.

    A segment costs log2(`codebook_size`) for its code and log2(`max_duration`) for its duration. A layer with one
    segment per frame stores no durations, and with `layerwise=False` only the first layer does.
    """
    segments = (durations > 0).sum(-1)
    timed = segments * (segments < durations.sum(-1))
    num_durations = timed.sum() if layerwise else timed[:, 0].sum()
    return int(segments.sum()) * math.log2(codebook_size) + int(num_durations) * math.log2(max_duration)


def fit_bandwidth(options: Options, sizes: Sizes) -> Options:
    """The options with the depth that their `bandwidth` calls for, and if their rate is fixed, with that rate.

    The depth follows the bandwidth, so that the rate stays as near as it can to the nominal one.
    """
    check_count("With a bandwidth, full_rate_layers", options.full_rate_layers, sizes.num_codebooks, least=0)
    bitrate = round(expected_bitrate(options, sizes), 6)
    longest = longest_in_speech(options)
    preferred = max(options.rates[0], 1 / longest)
    per_layer = sizes.layer_bitrate
    sparsest = sizes.frame_rate * (sizes.code_bits + duration_bits(options)) / longest
    lowest = per_layer * options.full_rate_layers or sparsest
    highest = per_layer * sizes.num_codebooks
    if not lowest <= bitrate <= highest:
        raise ValueError(
            f"A bitrate of {bitrate / 1000:g} kbps is out of this model's range, "
            f"{lowest / 1000:g} to {highest / 1000:g} kbps."
        )
    if options.rate_control == "search":
        affordable = options.full_rate_layers + int((bitrate - per_layer * options.full_rate_layers) / sparsest)
        depth = min(math.ceil(bitrate / (per_layer * preferred) - 1e-9), affordable, sizes.num_codebooks)
        return replace(options, nominal_rate=preferred, num_quantizers=depth)

    def rate_at(depth: int) -> float:
        if bitrate >= per_layer * depth:
            return 1.0
        segment_bits = depth * sizes.code_bits + (depth if options.layerwise else 1) * duration_bits(options)
        return bitrate / (sizes.frame_rate * segment_bits)

    def distance(depth: int) -> tuple[float, float]:
        return max(bitrate - per_layer * depth, 0), abs(rate_at(depth) - preferred)

    depths = (depth for depth in range(1, sizes.num_codebooks + 1) if rate_at(depth) * longest >= 1 - 1e-9)
    depth = min(depths, key=distance)
    return replace(options, nominal_rate=rate_at(depth), num_quantizers=depth)


def expected_bitrate(options: Options, sizes: Sizes) -> float:
    """About how many bits per second these options spend. With a threshold, it is a guess."""
    if options.bandwidth is not None:
        return 1000 * options.bandwidth
    merged_bits = sizes.code_bits + duration_bits(options)
    rates = options.rates or [_TYPICAL_RATE]
    bits_per_frame = fmean(rate * (merged_bits if rate < 1 else sizes.code_bits) for rate in rates)
    return sizes.frame_rate * options.num_quantizers * bits_per_frame
