"""The paper's bitrate (its section IV-D), and the options that give a bitrate."""

import math

import torch

from ..format.bitpacking import bit_width
from .options import Options, Overrides


def count_bits(durations: torch.Tensor, codebook_size: int, max_duration: int, layerwise: bool = True) -> float:
    """The bits in tokens whose `durations` are `(batch, layers, segments)`.

    A segment costs log2(`codebook_size`) for its code and log2(`max_duration`) for its duration. A layer with one
    segment per frame stores no durations, and with `layerwise=False` only the first layer does.
    """
    segments = (durations > 0).sum(-1)
    timed = segments * (segments < durations.sum(-1))
    num_durations = timed.sum() if layerwise else timed[:, 0].sum()
    return int(segments.sum()) * math.log2(codebook_size) + int(num_durations) * math.log2(max_duration)


def choose_rate_and_depth(
    bitrate: float, preferred: Options, frame_rate: float, codebook_size: int, num_codebooks: int
) -> Overrides:
    """A `compression_rate` and `num_quantizers` that spend at most `bitrate` bits per second, and nearly all of it.

    The depth follows the bitrate, so the rate stays as near as it can to that of `preferred`.
    """
    code_bits, duration_bits = bit_width(codebook_size), bit_width(preferred.max_duration)
    lowest = frame_rate * (code_bits + duration_bits) / preferred.max_duration
    highest = frame_rate * code_bits * num_codebooks
    if not lowest <= bitrate <= highest:
        raise ValueError(
            f"A bitrate of {bitrate / 1000:g} kbps is out of this model's range, "
            f"{lowest / 1000:g} to {highest / 1000:g} kbps."
        )

    def rate_at(depth: int) -> float:
        if bitrate >= frame_rate * code_bits * depth:
            return 1.0
        return bitrate / (frame_rate * (depth * code_bits + (depth if preferred.layerwise else 1) * duration_bits))

    def distance(depth: int) -> tuple[float, float]:
        unspent = max(bitrate - frame_rate * code_bits * depth, 0)
        return unspent, abs(rate_at(depth) - preferred.rates[0])

    possible = [depth for depth in range(1, num_codebooks + 1) if rate_at(depth) * preferred.max_duration >= 1 - 1e-9]
    depth = min(possible, key=distance)
    return {"compression_rate": rate_at(depth), "num_quantizers": depth}
