"""Noise substitution (the config's `texture`), for spectra that a decoder has predicted too smoothly.

Tokens cannot hold the fine structure of breath and hiss, so a decoder predicts its mean. No real signal has such a
smooth spectrum, and the waveform that comes closest to it sounds metallic.
"""

import functools

import numpy as np
import torch
from torch.nn import functional as F

from .phase import Stft, power

# The noise repeats after this many spectra: 10 s in the bundled codecs, which is longer than the ear remembers.
_PERIOD = 1499
_ENERGY_BINS = 21


def noise_pattern(stft: Stft, first: int, count: int) -> torch.Tensor:
    """`(count, bins)` log-magnitudes of one fixed white noise of mean power 1, from its spectrum number `first` on."""
    return _period(stft)[(first + torch.arange(count)) % _PERIOD]


def substitute_noise(magnitudes: torch.Tensor, pattern: torch.Tensor) -> torch.Tensor:
    """`(batch, spectra, bins)` magnitudes times `exp(pattern)`, with the energy that each narrow band had before."""
    noisy = magnitudes * pattern.exp()
    # The floor only keeps silence from dividing by zero.
    return noisy * ((_band_energy(magnitudes) + 1e-30) / (_band_energy(noisy) + 1e-30)).sqrt()


def ripple(magnitudes: torch.Tensor) -> torch.Tensor:
    """The log of each magnitude over those around it. As a pattern, it deepens the valleys between harmonics."""
    return (magnitudes.square() / (_band_energy(magnitudes) + 1e-30) + 1e-12).log() / 2


def _band_energy(magnitudes: torch.Tensor) -> torch.Tensor:
    """The mean square of the `_ENERGY_BINS` around each bin. Sums of threes make it twice as fast as pooling."""
    squares = F.pad(magnitudes.square(), (_ENERGY_BINS // 2, _ENERGY_BINS // 2))
    bins = magnitudes.shape[-1]
    threes = (squares[..., :-2] + squares[..., 1:-1]).add_(squares[..., 2:])
    total = threes[..., :bins].clone()
    for start in range(3, _ENERGY_BINS, 3):
        total += threes[..., start : start + bins]
    return total.div_(_ENERGY_BINS)


@functools.cache
def _period(stft: Stft) -> torch.Tensor:
    # NumPy promises that `RandomState` never changes its stream. Its newer generators and torch's may.
    noise = np.random.RandomState(0).standard_normal(_PERIOD * stft.hop_length).astype(np.float32)
    overlap = stft.window_length // stft.hop_length
    looped = np.pad(noise, overlap * stft.hop_length, mode="wrap")
    with torch.inference_mode(False):
        powers = power(stft.analyse(torch.from_numpy(looped)[None]))[0, overlap:-overlap]
        return (powers / powers.mean() + 1e-6).log() / 2
