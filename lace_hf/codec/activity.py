"""Finding pauses. A pause is where nothing happens, and not where no voice was found.

A frame is part of one only if each band of its spectrum holds that band's own steady background, or if what stands
out from the background is too faint to be made out. So this knows nothing of voices, and treats whispers, music and a
keypad's tones as it does speech. Levels are in decibels under full scale.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SILENCE = -140.0
"""The level of digital silence, which is under the last bit of 24."""

# Spectra are taken about this often, which resolves a consonant. Their bins are 25 Hz apart.
_SPECTRA_PER_SECOND = 50
_WINDOW_SECONDS = 0.04
# The bands start above rumble, and are about as wide as the ear's: a fifth of their frequency, or this at least.
_LOWEST_HZ = 100.0
_NARROWEST_BAND_HZ = 150.0
_BAND_FRACTION = 0.2
# Each hears this much of its neighbours, as the ear does. So the ragged edge of a loud noise is no event.
_MASKING = 0.05

# A band's power is averaged over this long. Steady noise then stays within these margins over its own minimum: the
# first over the root of the band's bins, and the second in any case, since noise may fill only a part of a band.
_AVERAGE_SECONDS = 0.08
_NOISE_MARGIN = 21.0
_LEAST_MARGIN = 6.0

# Sound is background once it has lasted longer than a held note. In a band that is too quiet for anyone to miss a
# note, it need only outlast a word.
NOTE_SECONDS = 8.0
_QUIET_NOTE_SECONDS = 2.0
_QUIET_BAND = -75.0

# The weak sounds of a word lie within this time and this many decibels of its peak, so a background in that range may
# hide them. One that is nearer still may hide whole words of a phrase. All of that time then counts.
_WORD_SECONDS = 0.3
_WORD_RANGE = 35.0
_PHRASE_SECONDS = 0.8
_PHRASE_RANGE = 15.0
# The spectra show an onset this late, and a click for no longer than this.
_ONSET_SECONDS = 0.02
_CLICK_SECONDS = 0.04

# The speech's level is the highest that this much of the latest events reaches, so that a knock does not set it. It
# is never taken for more than ordinary speech has, as nobody turns that down until a second talker is gone.
_LEVEL_SECONDS = 0.3
_MEMORY_SECONDS = 30.0
_ORDINARY_LEVEL = -15.0

# Sound cannot be made out this far under the speech or the background. Nor can a word that peaks under the threshold
# of hearing, unless it is near enough to the speech to be turned up with it. Importance ramps up to 1 above each limit.
_DYNAMIC_RANGE = 55.0
_INAUDIBLE = -77.0
_NEAR_SPEECH = 32.0
_RAMP = 10.0


class Activity(NamedTuple):
    """Three `(frames,)` arrays.

    Attributes:
        importance: 0 in a pause, 1 where something can be heard, and in between at the limit of hearing.
        peaks: The highest level that stands out in the frame's word or note. It is infinite outside them.
        backgrounds: The level of the background.
    """

    importance: Floats
    peaks: Floats
    backgrounds: Floats


class ActivityDetector:
    """Follows one stream, window by window. It sees the past and the whole of a window, so it waits for nothing.

    Silence is taken to come before the stream, so its first sound counts until it has lasted as a background does.
    Nothing is changed in place, which lets a shallow copy go on alone.
    """

    def __init__(self, sampling_rate: int, hop_length: int) -> None:
        self._hop_length = hop_length
        self._spectra_per_frame = max(round(_SPECTRA_PER_SECOND * hop_length / sampling_rate), 1)
        self._spectra_per_second = self._spectra_per_frame * sampling_rate / hop_length
        self._window = torch.hann_window(round(_WINDOW_SECONDS * sampling_rate))

        hertz = np.fft.rfftfreq(len(self._window), 1 / sampling_rate)
        self._first_bins = np.searchsorted(hertz, _band_edges(hertz[-1]))
        bins = np.diff(self._first_bins, append=len(hertz))
        self._margins = np.maximum(_NOISE_MARGIN / np.sqrt(bins), _LEAST_MARGIN)

        # The past, as far back as each step needs it.
        self._samples = torch.zeros(len(self._window))
        self._powers = np.zeros((self._spectra(_AVERAGE_SECONDS) - 1, len(bins)))
        self._levels = np.full((self._spectra(NOTE_SECONDS) - 1, len(bins)), SILENCE)
        self._events = np.zeros(0)
        self._backgrounds = np.zeros(0)
        self._heard = np.zeros(0)

    def __call__(self, audio: torch.Tensor) -> Activity:
        """For the next `(samples,)`, which are whole frames unless the stream ends with them."""
        events, backgrounds = self._separate(self._band_powers(audio))
        # A spectrum depends on its phrase, and each spectrum of that on a phrase of its own.
        past = 2 * self._spectra(_PHRASE_SECONDS)
        self._events = np.append(self._events[-past:], events)
        self._backgrounds = np.append(self._backgrounds[-past:], backgrounds)

        by_spectrum = np.stack(_activity(self._events, self._backgrounds, self._speech_level(events), self._spectra))
        return Activity(*by_spectrum[:, -len(events) :].reshape(3, -1, self._spectra_per_frame).max(-1))

    def _band_powers(self, audio: torch.Tensor) -> Floats:
        """`(spectra, bands)` mean squares. A frame's last spectrum ends with it."""
        length = len(self._window)
        padding = torch.zeros(-len(audio) % self._hop_length)
        samples = torch.cat([self._samples, audio.detach().float().cpu(), padding])
        self._samples = samples[-length:].clone()
        count = (len(samples) - length) // self._hop_length * self._spectra_per_frame
        starts = torch.arange(1, count + 1) * self._hop_length // self._spectra_per_frame
        spectra = torch.fft.rfft(samples.unfold(0, length, 1)[starts] * self._window).numpy()
        scale = 2 / length / float(self._window.square().sum())
        return scale * np.add.reduceat(spectra.real**2 + spectra.imag**2, self._first_bins, 1, np.float64)

    def _separate(self, powers: Floats) -> tuple[Floats, Floats]:
        """The `(spectra,)` levels of what stands out in `(spectra, bands)` powers, and of their background."""
        count = len(powers)
        recent = np.concatenate([self._powers, powers])
        self._powers = recent[count:]
        averages = sliding_window_view(recent, self._spectra(_AVERAGE_SECONDS), 0).mean(-1)
        levels = decibels(averages + _MASKING * nearby(np.maximum, averages.T, 1, 1).T)
        history = np.concatenate([self._levels, levels])
        self._levels = history[count:]

        under_notes = _opening(history, self._spectra(NOTE_SECONDS), count)
        under_quiet_notes = _opening(history, self._spectra(_QUIET_NOTE_SECONDS), count)
        floors = np.maximum(under_notes, under_quiet_notes.clip(max=_QUIET_BAND))
        stands_out = levels > floors + self._margins
        return decibels((powers * stands_out).sum(1)), decibels((10 ** (floors / 10)).sum(1))

    def _speech_level(self, events: Floats) -> float:
        """The level so far, once these `(spectra,)` levels have been heard too."""
        self._heard = np.append(self._heard[-self._spectra(_MEMORY_SECONDS) :], events[events > SILENCE])
        loudest = np.sort(self._heard)[-self._spectra(_LEVEL_SECONDS) :]
        return float(loudest.min(initial=_ORDINARY_LEVEL))

    def _spectra(self, seconds: float) -> int:
        return max(round(seconds * self._spectra_per_second), 1)


def _activity(events: Floats, backgrounds: Floats, speech: float, spectra: Callable[[float], int]) -> Activity:
    """That of each spectrum, given the levels of what stands out in it, of its background and of the speech."""
    word = spectra(_WORD_SECONDS)
    phrase = spectra(_PHRASE_SECONDS)
    # A click is no word, and so no sign of weak sounds around it.
    lasting = nearby(np.minimum, events, spectra(_CLICK_SECONDS), 0)
    word_peaks = nearby(np.maximum, lasting, word, word)
    phrase_peaks = nearby(np.maximum, lasting, phrase, phrase)

    too_far = np.maximum(speech, backgrounds) - _DYNAMIC_RANGE
    faintest = np.maximum(too_far, min(_INAUDIBLE, speech - _NEAR_SPEECH))
    # A word that can be heard keeps its weak sounds too, however faint its phrase is.
    weakest = np.minimum(too_far, phrase_peaks - _WORD_RANGE - _RAMP).clip(min=SILENCE)
    in_word = np.minimum(_ramp(word_peaks - faintest), _ramp(events - weakest))
    heard = np.maximum(in_word, _ramp(events - faintest))

    onsets = nearby(np.maximum, heard, 0, spectra(_ONSET_SECONDS))
    hidden_sounds = nearby(np.maximum, in_word * (word_peaks < backgrounds + _WORD_RANGE), word, word)
    hidden_words = nearby(np.maximum, in_word * (phrase_peaks < backgrounds + _PHRASE_RANGE), phrase, phrase)
    hidden_sounds = np.minimum(hidden_sounds, _ramp(word_peaks - faintest))
    # A hidden word is no louder than what hides it.
    hidden_words *= _ramp(backgrounds - faintest)
    importance = np.maximum.reduce([onsets, hidden_sounds, hidden_words])
    return Activity(importance, np.where(word_peaks > faintest + _RAMP, word_peaks, np.inf), backgrounds)


def _ramp(levels_over_limit: Floats) -> Floats:
    return (levels_over_limit / _RAMP).clip(0, 1)


def decibels(powers: Floats) -> Floats:
    """The levels of these mean squares, down to `SILENCE`."""
    return 10 * np.log10(powers.clip(min=10 ** (SILENCE / 10)))


def nearby(extreme: np.ufunc, values: Floats, before: int, after: int) -> Floats:
    """`np.minimum` or `np.maximum` of each row of `values` and this many before and after it, as far as they exist."""
    first = values[:1].repeat(before, 0)
    last = values[-1:].repeat(after, 0)
    return _of_windows(extreme, np.concatenate([first, values, last]), before + after + 1)


def _opening(levels: Floats, width: int, count: int) -> Floats:
    """The last `count` rows without whatever lasts less than `width`: the greatest minimum of a window over each."""
    minima = _of_windows(np.minimum, levels[-(count + width - 1) :], width)
    return nearby(np.maximum, minima, 0, min(width, count) - 1)


def _of_windows(extreme: np.ufunc, values: Floats, width: int) -> Floats:
    """The extreme of each `width` rows. The windows double in each pass, so a long one costs little."""
    covered = 1
    while covered < width:
        shift = min(covered, width - covered)
        values = extreme(values[:-shift], values[shift:])
        covered += shift
    return values


def _band_edges(highest: float) -> list[float]:
    """Where each band starts, in Hz. The last takes what is left."""
    edges = [_LOWEST_HZ]
    while edges[-1] < highest:
        edges.append(edges[-1] + max(_NARROWEST_BAND_HZ, _BAND_FRACTION * edges[-1]))
    return edges[:-2] or [0.0]
