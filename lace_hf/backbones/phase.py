"""The short-time Fourier transform, and waveforms from its magnitudes alone."""

import heapq
import math
from dataclasses import dataclass

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

# A Hann window of length n is closest to the Gaussian exp(-πt²/λ) with λ = 0.25645 n².
_HANN_SPREAD = 0.25645
_MOMENTUM = 0.99


@dataclass(frozen=True)
class Stft:
    """Hann-windowed spectra, one per hop and centred on it. `window_length` is a multiple of `hop_length`."""

    window_length: int
    hop_length: int

    @property
    def margin(self) -> int:
        return (self.window_length - self.hop_length) // 2

    def analyse(self, audio: torch.Tensor) -> torch.Tensor:
        """`(batch, frames * hop_length)` samples to `(batch, frames, bins)` complex spectra."""
        padded = F.pad(audio, (self.margin, self.window_length - self.hop_length - self.margin))
        return torch.fft.rfft(padded.unfold(-1, self.window_length, self.hop_length) * self._window(audio))

    def synthesise(self, spectra: torch.Tensor) -> torch.Tensor:
        """The least-squares inverse of `analyse`."""
        pieces = torch.fft.irfft(spectra, self.window_length)
        window = self._window(pieces)
        return self._overlap_add(pieces * window) / self._overlap_add(window.square().expand(1, pieces.shape[1], -1))

    def _window(self, like: torch.Tensor) -> torch.Tensor:
        return torch.hann_window(self.window_length, device=like.device)

    def _overlap_add(self, pieces: torch.Tensor) -> torch.Tensor:
        hops = pieces.split(self.hop_length, -1)
        num_frames = pieces.shape[1]
        total = pieces.new_zeros(len(pieces), num_frames + len(hops) - 1, self.hop_length)
        for index, hop in enumerate(hops):
            total[:, index : index + num_frames] += hop
        return total.flatten(1)[:, self.margin : self.margin + num_frames * self.hop_length]


def rebuild_waveform(magnitudes: torch.Tensor, stft: Stft, iterations: int) -> torch.Tensor:
    """`(batch, frames, bins)` magnitudes to `(batch, frames * hop_length)` samples.

    Phase-gradient heap integration (Průša, Balazs and Søndergaard, 2017) makes a first guess at the phase, and fast
    Griffin-Lim (Perraudin, Balazs and Søndergaard, 2013) refines it. Neither draws a random number.
    """
    phases = np.stack([_first_phase(item, stft) for item in magnitudes.detach().cpu().double().numpy()])
    spectra = torch.polar(magnitudes, torch.from_numpy(phases).to(magnitudes))
    previous = None
    for _ in range(iterations):
        consistent = stft.analyse(stft.synthesise(spectra))
        ahead = consistent if previous is None else consistent + _MOMENTUM * (consistent - previous)
        spectra, previous = with_magnitudes(ahead, magnitudes), consistent
    return stft.synthesise(spectra)


def with_magnitudes(spectra: torch.Tensor, magnitudes: torch.Tensor) -> torch.Tensor:
    """Complex values with the phase of `spectra` and the given magnitudes."""
    return spectra * (magnitudes * (power(spectra) + 1e-30).rsqrt())


def power(spectra: torch.Tensor) -> torch.Tensor:
    """Squared magnitudes. Several times faster than the complex `abs`."""
    return torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag)


def _first_phase(magnitudes: NDArray[np.float64], stft: Stft) -> NDArray[np.float64]:
    """Under a Gaussian window, the slopes of the log-magnitude give the slopes of the phase."""
    levels = np.log(magnitudes + 1e-5 * magnitudes.max() + 1e-30)
    padded = np.pad(levels, 1, mode="edge")
    spread = _HANN_SPREAD * stft.window_length / stft.hop_length
    carrier = 2 * math.pi * stft.hop_length / stft.window_length * np.arange(levels.shape[1])
    per_frame = carrier + (padded[1:-1, 2:] - padded[1:-1, :-2]) / (2 * spread)
    per_bin = math.pi - spread * (padded[2:, 1:-1] - padded[:-2, 1:-1]) / 2
    return np.mod(_integrate(levels, per_frame, per_bin), 2 * math.pi)


@numba.njit(cache=True, nogil=True)
def _integrate(
    levels: NDArray[np.float64], per_frame: NDArray[np.float64], per_bin: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Spread the phase outwards from the loudest point, always from the loudest point reached so far."""
    num_frames, num_bins = levels.shape
    phases, reached = np.zeros_like(levels), np.zeros(levels.shape, np.bool_)
    frame, bin_ = divmod(int(levels.argmax()), num_bins)
    reached[frame, bin_] = True
    frontier = [(-levels[frame, bin_], frame * num_bins + bin_)]
    while frontier:
        frame, bin_ = divmod(heapq.heappop(frontier)[1], num_bins)
        for frames_on, bins_on in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            t, f = frame + frames_on, bin_ + bins_on
            if 0 <= t < num_frames and 0 <= f < num_bins and not reached[t, f]:
                slopes = per_frame if frames_on else per_bin
                phases[t, f] = phases[frame, bin_] + (frames_on + bins_on) * (slopes[frame, bin_] + slopes[t, f]) / 2
                reached[t, f] = True
                heapq.heappush(frontier, (-levels[t, f], t * num_bins + f))
    return phases
