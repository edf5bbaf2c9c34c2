"""Compressed magnitudes, the losses between them, and noise substitution for those that are too smooth.

They are `(batch, spectra, bins)` magnitudes to a small power.
"""

import functools
import math

import numpy as np
import torch
from torch.nn import functional as F
from transformers.audio_utils import mel_filter_bank

from .phase import Stft, power

EXPONENT = 0.3
LEVEL_FLOOR = 0.01

_EMPHASIS_HZ = 800.0
_MEL_BANDS = 48
# A tone's one peak towers over its mean level. Errors are relative to at least this fraction of a clip's peak.
_PEAK_FRACTION = 0.15
_PEAK_WEIGHT, _TONE_WEIGHT = 0.05, 0.5
# These keep what is far under a clip's level from counting as much as what can be heard.
_PEAK_FLOOR = 20.0
_ENVELOPE_FLOOR = 0.1
_SLOW_SPECTRA = 9
# About twice the loss of speech. Past it, a clip's loss grows only as a logarithm.
_USUAL_LOSS = 0.5
# A sine that is this many bins off a bin has the least spectral leakage that `with_leakage` allows.
_LEAKAGE_OFFSET = 0.15
# The fraction of white noise's energy that a smooth spectrum of magnitudes leaves unexplained: 1 - π/4.
_NOISE_MISFIT = 0.21


def compressed_magnitudes(spectra: torch.Tensor) -> torch.Tensor:
    """Complex spectra to compressed magnitudes."""
    return raised(power(spectra), EXPONENT / 2)


def raised(values: torch.Tensor, exponent: float) -> torch.Tensor:
    """`values ** exponent`, faster on a CPU than `pow` and with a finite gradient at 0."""
    return ((values + 1e-30).log() * exponent).exp()


def with_leakage(powers: torch.Tensor) -> torch.Tensor:
    """Raise `(..., bins)` squared magnitudes to the leakage that sines between the bins would have.

    A sine right on a bin, such as 3 kHz, leaks nothing through a Hann window. Compression makes much of leakage, so
    without it that sine would look unlike any that a network has learned from.
    """
    with torch.autocast(powers.device.type, enabled=False):
        return torch.maximum(powers, powers @ _leakage(powers.shape[-1]).to(powers.device))


def emphasis_at(hertz: torch.Tensor) -> torch.Tensor:
    """`(bins,)` weights of mean 1 that fall with frequency, as the ear's resolution does."""
    weights = (1 + (hertz / _EMPHASIS_HZ).square()) ** -0.75
    return weights / weights.mean()


def magnitude_loss(
    predicted: torch.Tensor,
    target: torch.Tensor,
    emphasis: torch.Tensor,
    sampling_rate: int,
    peaks: bool = False,
    envelope_weight: float = 0.0,
) -> torch.Tensor:
    """Errors per bin, for the harmonics, and per mel band, for the energy. Both relative to the clip's level.

    Args:
        peaks: Also charge for missing the strongest peaks, at any frequency. Tones need it. As their losses can
            be many times those of speech, and would drown them, large losses are then compressed.
        envelope_weight: The weight of the bands' errors in decibels, which count as much in faint bands as in loud
            ones. Errors that last count twice, as they are what makes speech sound unnatural.
    """
    level = (target.square() * emphasis).mean((1, 2), keepdim=True).sqrt() + LEVEL_FLOOR
    if peaks:
        level = torch.maximum(level, _PEAK_FRACTION * target.amax((1, 2), keepdim=True))
    predicted, target = predicted / level, target / level
    filters = _mel_filters(target.shape[-1], sampling_rate).to(target.device)
    with torch.autocast(target.device.type, enabled=False):
        ours, theirs = (
            raised(raised(each + 0.01, 2 / EXPONENT) @ filters + 1e-14, EXPONENT / 2) for each in (predicted, target)
        )
        losses = _penalty(predicted - target, emphasis) + _penalty(ours - theirs)
        if envelope_weight:
            errors = ((ours + _ENVELOPE_FLOOR) / (theirs + _ENVELOPE_FLOOR)).log()
            lasting = F.avg_pool1d(errors.mT, _SLOW_SPECTRA, 1, _SLOW_SPECTRA // 2)
            losses = losses + envelope_weight * (_penalty(errors) + _penalty(lasting))
        if peaks:
            losses = _USUAL_LOSS * ((losses + _peak_losses(predicted, target)) / _USUAL_LOSS).log1p()
    return losses.mean()


def _peak_losses(predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Each clip's relative error of the squares, which counts far more in clips that are like tones."""
    squares = target.square()
    cubes = squares * target
    # A spectrum's strongest bin has about a tenth of its magnitudes in speech, and up to half in a tone.
    tonality = ((cubes.amax(2).sum(1) / (cubes.sum((1, 2)) + 1) - 0.15) / 0.15).clamp(0, 1)
    missed, whole = (torch.linalg.vector_norm(each, dim=(1, 2)) for each in (predicted.square() - squares, squares))
    return (_PEAK_WEIGHT + _TONE_WEIGHT * tonality) * missed / (whole + _PEAK_FLOOR)


@torch.no_grad()
def missing_detail(predicted: torch.Tensor, target: torch.Tensor, bands: int) -> torch.Tensor:
    """`(batch, spectra, bands)`: 0 where a band has the target's fine structure, 1 where it misses that of noise."""
    weights = band_weights(bands, target.shape[-1]).to(target.device).T
    # Cubes are nearly magnitudes, in which a tone's peak outweighs its leakage.
    ours, theirs = predicted**3, target**3
    with torch.autocast(target.device.type, enabled=False):
        shared, own, true = ((a * b) @ weights + 1e-20 for a, b in ((ours, theirs), (ours, ours), (theirs, theirs)))
    return ((1 - shared / own * shared / true) / _NOISE_MISFIT).clamp(0, 1)


def over_bins(values: torch.Tensor, bins: int) -> torch.Tensor:
    """Interpolate `(..., bands)` values to `(..., bins)`."""
    with torch.autocast(values.device.type, enabled=False):
        return values @ band_weights(values.shape[-1], bins).to(values.device)


@functools.cache
def band_weights(bands: int, bins: int) -> torch.Tensor:
    """`(bands, bins)` triangles that sum to 1 in each bin. The highest is five times as wide as the lowest."""
    with torch.inference_mode(False):
        positions = (torch.linspace(1, 25, bins).sqrt() - 1) / 4 * (bands - 1)
        return (1 - (positions - torch.arange(bands)[:, None]).abs()).clamp(min=0)


def _penalty(errors: torch.Tensor, weights: torch.Tensor | float = 1.0) -> torch.Tensor:
    """Each clip's mean, with `weights` along the last axis."""
    return (torch.addcmul(errors.abs(), errors, errors, value=4).mean(1) * weights).mean(1)


@functools.cache
def _leakage(bins: int) -> torch.Tensor:
    """`(bins, bins)`: the power in a Hann window's side lobes, over the power in its main lobe, which is 1.5."""
    with torch.inference_mode(False):
        apart = (torch.arange(bins) - torch.arange(bins)[:, None]).abs().float()
        lobes = math.sin(math.pi * _LEAKAGE_OFFSET) / (math.pi * apart * (apart.square() - 1))
        return torch.where(apart > 1, lobes.square() / 1.5, 0)


@functools.cache
def _mel_filters(bins: int, sampling_rate: int) -> torch.Tensor:
    """`(bins, bands)`: each column takes the mean over one mel band."""
    filters = mel_filter_bank(bins, _MEL_BANDS, 0, sampling_rate / 2, sampling_rate)
    with torch.inference_mode(False):
        return F.normalize(torch.from_numpy(filters).float(), p=1, dim=0)


# Noise substitution (the config's `texture`), for spectra that a decoder has predicted too smoothly.
#
# Tokens cannot hold the fine structure of breath and hiss, so a decoder predicts its mean. No real signal has such a
# smooth spectrum, and the waveform that comes closest to it sounds metallic.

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
    squares, bins = F.pad(magnitudes.square(), (_ENERGY_BINS // 2, _ENERGY_BINS // 2)), magnitudes.shape[-1]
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
