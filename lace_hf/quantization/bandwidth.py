"""Quantizing within a `bandwidth`."""

import math
from dataclasses import replace

import numpy as np
import torch

from ..segmentation.plan import Floats, Ints
from .budget import Budget
from .quantizer import Layer, Quantizer

# The search for a price ends this near to the budget. The last layer then takes up the difference.
_TOLERANCE = 0.015
_MOST_TRIALS = 16
# On Mimi, doubling the price saves about a quarter of the bits.
_ELASTICITY = 0.4
_LONGEST_STEP = 4.0


def encode_within(
    quantizer: Quantizer, latents: torch.Tensor, budget: Budget, lengths: Ints | None = None
) -> list[Layer]:
    """`Quantizer.encode` with the budget's options. If they have a bandwidth, each item keeps to it."""
    options = budget.options
    if options.bandwidth is None:
        return quantizer.encode(latents, options, lengths)
    items = [
        quantizer.encode(
            item, options, None, _priced_rates(quantizer, item, budget) if options.is_priced else None, budget
        )
        for item in ([latents] if lengths is None else latents.split(lengths.tolist()))
    ]
    columns = (zip(*layer, strict=True) for layer in zip(*items, strict=True))
    return [Layer(torch.cat(codes), torch.cat(durations), np.concatenate(ends)) for codes, durations, ends in columns]


def _priced_rates(quantizer: Quantizer, latents: torch.Tensor, budget: Budget) -> Floats:
    """`(layers, 1)`: the rates that the layers take at the one price that spends the budget.

    The trials are greedy, so a beam runs only once, at the rates that they find.
    """
    if len(latents) == 1:
        return np.ones((budget.options.num_quantizers, 1))
    allowed, trials = max(budget.allowed(len(latents)), 1), []
    tolerance = max(_TOLERANCE * allowed, budget.segment_bits)
    # The logs of the nearest prices that spent too much and too little, with their excesses.
    cheap: tuple[float, float] | None = None
    dear: tuple[float, float] | None = None
    log_price = math.log(budget.options.threshold or 1.0)
    for trial in range(_MOST_TRIALS):
        options = replace(budget.options, threshold=math.exp(log_price), beam_size=1)
        ends = np.stack([layer.ends for layer in quantizer.encode(latents, options)])
        trials.append((excess := budget.excess(ends), ends.mean(1, keepdims=True)))
        if abs(excess) <= tolerance or (excess < 0 and ends.all()):
            break
        cheap, dear = ((log_price, excess), dear) if excess > 0 else (cheap, (log_price, excess))
        if cheap and dear:
            # Bits are far from linear in the price at either extreme, so the guess keeps off the ends.
            share = min(max(cheap[1] / (cheap[1] - dear[1]), 0.1), 0.9)
            log_price = cheap[0] + share * (dear[0] - cheap[0])
        else:
            step = math.log(budget.spent(ends) / allowed) / _ELASTICITY * 2**trial
            log_price += min(max(step, -_LONGEST_STEP), _LONGEST_STEP)
    excess, rates = min(trials, key=lambda each: abs(each[0]))
    if excess < -tolerance and (room := budget.excess(np.ones_like(ends)) - excess) > 0:
        # Even free segments went unused, which a codebook that does not pick the nearest codeword can cause.
        return rates + (1 - rates) * min(-excess / room, 1)
    return rates
