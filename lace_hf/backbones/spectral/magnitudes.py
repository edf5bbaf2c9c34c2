"""Compressed magnitudes: `(batch, spectra, bins)` magnitudes to a small power. And the losses between them."""

import functools
import math

import torch
from torch.nn import functional as F
from transformers.audio_utils import mel_filter_bank

from .phase import power

EXPONENT = 0.3
LEVEL_FLOOR = 0.01

_EMPHASIS_HZ = 800.0
_MEL_BANDS = 48
# A tone's one peak towers over its mean level. Errors are relative to at least this fraction of a clip's peak.
_PEAK_FRACTION = 0.15
_PEAK_WEIGHT = 0.05
_TONE_WEIGHT = 0.5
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
    predicted = predicted / level
    target = target / level
    filters = _mel_filters(target.shape[-1], sampling_rate).to(target.device)
    with torch.autocast(target.device.type, enabled=False):
        ours = _mel_bands(predicted, filters)
        theirs = _mel_bands(target, filters)
        losses = _penalty(predicted - target, emphasis) + _penalty(ours - theirs)
        if envelope_weight:
            errors = ((ours + _ENVELOPE_FLOOR) / (theirs + _ENVELOPE_FLOOR)).log()
            lasting = F.avg_pool1d(errors.mT, _SLOW_SPECTRA, 1, _SLOW_SPECTRA // 2)
            losses = losses + envelope_weight * (_penalty(errors) + _penalty(lasting))
        if peaks:
            losses = _USUAL_LOSS * ((losses + _peak_losses(predicted, target)) / _USUAL_LOSS).log1p()
    return losses.mean()


@torch.no_grad()
def missing_detail(predicted: torch.Tensor, target: torch.Tensor, bands: int) -> torch.Tensor:
    """`(batch, spectra, bands)`: 0 where a band has the target's fine structure, 1 where it misses that of noise."""
    weights = _band_weights(bands, target.shape[-1]).to(target.device).T
    # Cubes are nearly magnitudes, in which a tone's peak outweighs its leakage.
    ours = predicted**3
    theirs = target**3
    with torch.autocast(target.device.type, enabled=False):
        shared = (ours * theirs) @ weights + 1e-20
        own = (ours * ours) @ weights + 1e-20
        true = (theirs * theirs) @ weights + 1e-20
    return ((1 - shared / own * shared / true) / _NOISE_MISFIT).clamp(0, 1)


def over_bins(values: torch.Tensor, bins: int) -> torch.Tensor:
    """Interpolate `(..., bands)` values to `(..., bins)`."""
    with torch.autocast(values.device.type, enabled=False):
        return values @ _band_weights(values.shape[-1], bins).to(values.device)


def _mel_bands(compressed: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """The mean power in each band, as a compressed magnitude."""
    return raised(raised(compressed + 0.01, 2 / EXPONENT) @ filters + 1e-14, EXPONENT / 2)


def _peak_losses(predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Each clip's relative error of the squares, which counts far more in clips that are like tones."""
    squares = target.square()
    cubes = squares * target
    # A spectrum's strongest bin has about a tenth of its magnitudes in speech, and up to half in a tone.
    tonality = ((cubes.amax(2).sum(1) / (cubes.sum((1, 2)) + 1) - 0.15) / 0.15).clamp(0, 1)
    missed = torch.linalg.vector_norm(predicted.square() - squares, dim=(1, 2))
    whole = torch.linalg.vector_norm(squares, dim=(1, 2))
    return (_PEAK_WEIGHT + _TONE_WEIGHT * tonality) * missed / (whole + _PEAK_FLOOR)


@functools.cache
def _band_weights(bands: int, bins: int) -> torch.Tensor:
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
