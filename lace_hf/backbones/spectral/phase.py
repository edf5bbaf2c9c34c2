"""The short-time Fourier transform, and waveforms from its magnitudes alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch.nn import functional as F

from ...utils import jit

Singles = NDArray[np.float32]

# Each call of a transform plans it anew, so blocks of spectra are as long as the cache allows.
_BLOCK = 640
# A Hann window of length n is closest to the Gaussian exp(-πt²/λ) with λ = 0.25645 n².
_HANN_SPREAD = 0.25645
_MOMENTUM = 0.99
_TURN = 2 * math.pi
_RANKS_PER_NEPER = 32
FLOOR = 1e-5
"""Of the largest magnitude. The slopes of what is fainter say nothing about the phase."""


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
        return torch.fft.rfft(self.padded(audio).unfold(-1, self.window_length, self.hop_length) * self._window(audio))

    def synthesise(self, spectra: torch.Tensor) -> torch.Tensor:
        """The least-squares inverse of `analyse`."""
        pieces = torch.fft.irfft(spectra, self.window_length)
        window = self._window(pieces)
        return self._overlap_add(pieces * window) / self.overlap(window, pieces.shape[1])

    def padded(self, audio: torch.Tensor) -> torch.Tensor:
        """The audio with zeros as far as its first and last windows reach."""
        return F.pad(audio, (self.margin, self.window_length - self.hop_length - self.margin))

    def overlap(self, window: torch.Tensor, num_frames: int) -> torch.Tensor:
        """`(1, frames * hop_length)`: the sum of the squared windows over each sample."""
        return self._overlap_add(window.square().expand(1, num_frames, -1))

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
    phases = np.stack([_first_phase(item, stft) for item in magnitudes.detach().cpu().numpy()])
    return refine(magnitudes, torch.from_numpy(phases).to(magnitudes), stft, iterations, fused=magnitudes.is_cpu)


def refine(
    magnitudes: torch.Tensor, phases: torch.Tensor, stft: Stft, iterations: int, fused: bool = False
) -> torch.Tensor:
    """Griffin-Lim from a first guess. Carry on in the direction of the last change, then put the magnitudes back.

    The transform is linear, so the momentum acts on the signal, which is far smaller than its spectra.
    """
    audio = stft.synthesise(torch.complex(magnitudes * phases.cos(), magnitudes * phases.sin()))
    previous = audio
    make_step = _fused_step if fused else _step
    step = make_step(magnitudes.detach(), stft)
    for _ in range(iterations):
        ahead = previous.lerp(audio, 1 + _MOMENTUM)
        previous = audio
        audio = step(ahead)
    return audio


def with_magnitudes(spectra: torch.Tensor, magnitudes: torch.Tensor) -> torch.Tensor:
    """Complex values with the phase of `spectra` and the given magnitudes."""
    return spectra * (magnitudes * (power(spectra) + 1e-30).rsqrt())


def power(spectra: torch.Tensor) -> torch.Tensor:
    """Squared magnitudes. Several times faster than the complex `abs`."""
    return torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag)


@register_jitable
def phase_steps(over_frames: Any, over_bins: Any, bin_: Any, overlap: int) -> tuple[Any, Any]:
    """The phase's steps to the next frame and to the next bin, for numbers or tensors.

    Under a Gaussian window they follow from the log-magnitude's rise between a point's two neighbours in time and in
    frequency. `overlap` is the hops in a window.
    """
    spread = _HANN_SPREAD * overlap
    return bin_ * (_TURN / overlap) + over_bins * (0.5 / spread), math.pi - over_frames * (0.5 * spread)


def _first_phase(magnitudes: Singles, stft: Stft) -> Singles:
    levels = np.pad(magnitudes, 1, mode="edge")
    levels += FLOOR * levels.max() + 1e-30
    np.log(levels, out=levels)
    return _integrate(levels, levels.min(), stft.window_length // stft.hop_length)[1:-1, 1:-1]


@jit(error_model="numpy")
def _integrate(levels: Singles, lowest: np.float32, overlap: int) -> Singles:
    """Spread the phase outwards from the loudest point, always from the loudest point reached so far.

    Levels count as a few hundred ranks. A stack of points per rank then does the work of a heap, in constant time.
    The `(frames, bins)` levels have a border, which repeats their edges.
    """
    num_frames, width = levels.shape
    flat = levels.ravel()
    half = np.float32(0.5)
    turn = np.float32(_TURN)
    steps = np.empty((flat.size, 2), np.float32)
    phases = np.zeros_like(flat)
    waiting = np.full(flat.size, -1, np.int16)  # The ranks of the points that are not reached yet.
    for frame in range(1, num_frames - 1):
        for bin_ in range(1, width - 1):
            point = frame * width + bin_
            over_frames = flat[point + width] - flat[point - width]
            over_bins = flat[point + 1] - flat[point - 1]
            steps[point, 0], steps[point, 1] = phase_steps(over_frames, over_bins, bin_ - 1, overlap)
            height = np.float32(_RANKS_PER_NEPER) * (flat[point] - lowest)
            waiting[point] = np.int16(height) if height < 2**14 else 0  # The others are not finite.
    loudest = waiting.argmax()
    rank = int(waiting[loudest])
    tops = np.full(rank + 1, -1)  # The top point of each rank's stack.
    beneath = np.empty(flat.size, np.int32)  # The point under each in its stack.
    tops[rank] = loudest
    beneath[loudest] = -1
    waiting[loudest] = -1
    while rank >= 0:
        point = tops[rank]
        if point < 0:
            rank -= 1
            continue
        tops[rank] = beneath[point]
        for direction in range(4):
            axis = direction // 2
            sign = 1 - 2 * (direction % 2)
            other = point + sign * (1 if axis else width)
            own = waiting[other]
            if own >= 0:
                phase = phases[point] + np.float32(sign) * half * (steps[point, axis] + steps[other, axis])
                phases[other] = phase - turn * np.floor(phase * np.float32(1 / _TURN))
                beneath[other] = tops[own]
                tops[own] = other
                waiting[other] = -1
                rank = max(rank, own)
    return phases.reshape(levels.shape)


def _step(magnitudes: torch.Tensor, stft: Stft) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda audio: stft.synthesise(with_magnitudes(stft.analyse(audio), magnitudes))


def _fused_step(magnitudes: torch.Tensor, stft: Stft) -> Callable[[torch.Tensor], torch.Tensor]:
    """The same on a CPU, in half the time."""
    window = torch.hann_window(stft.window_length, device="cpu")
    overlap = stft.overlap(window, magnitudes.shape[1])

    def step(audio: torch.Tensor) -> torch.Tensor:
        pairs = zip(stft.padded(audio.detach()), magnitudes, strict=True)
        total = torch.stack([_project(signal, own, window, stft.hop_length) for signal, own in pairs])
        return total[:, stft.margin :][:, : audio.shape[1]] / overlap

    return step


def _project(padded: torch.Tensor, magnitudes: torch.Tensor, window: torch.Tensor, hop_length: int) -> torch.Tensor:
    """The overlap-add of a signal's spectra, once they have the `(frames, bins)` magnitudes.

    The signal and the result are `(samples,)`, from the start of the first window to the end of the last.
    """
    total = torch.zeros_like(padded)
    weights = window.numpy()
    size = len(window)
    scale = np.float32(1 / size)  # That of the inverse transform, which saves it a pass.
    start = 0
    for block in magnitudes.tensor_split(-(-len(magnitudes) // _BLOCK)):
        spectra = torch.fft.rfft(torch.from_numpy(_windowed(padded.numpy()[start:], weights, hop_length, len(block))))
        flat = _with_magnitudes(spectra.numpy().ravel().view(np.float32), block.numpy().ravel(), scale)
        wanted = torch.from_numpy(flat.view(np.complex64)).view(spectra.shape)
        pieces = torch.fft.irfft(wanted, n=size, norm="forward")
        _overlap_add(pieces.numpy(), weights, hop_length, total.numpy()[start:])
        start += len(block) * hop_length
    return total


@jit()
def _windowed(signal: Singles, window: Singles, hop_length: int, count: int) -> Singles:
    pieces = np.empty((count, len(window)), np.float32)
    for frame, piece in enumerate(pieces):
        samples = signal[frame * hop_length :]
        for index in range(len(window)):
            piece[index] = samples[index] * window[index]
    return pieces


@jit(error_model="numpy")
def _with_magnitudes(spectra: Singles, magnitudes: Singles, factor: np.float32) -> Singles:
    """The spectra are flat, with each real part before its imaginary part."""
    result = np.empty_like(spectra)
    for index in range(len(magnitudes)):
        real = spectra[2 * index]
        imag = spectra[2 * index + 1]
        scale = factor * magnitudes[index] / np.sqrt(real * real + imag * imag + np.float32(1e-30))
        result[2 * index] = scale * real
        result[2 * index + 1] = scale * imag
    return result


@jit()
def _overlap_add(pieces: Singles, window: Singles, hop_length: int, total: Singles) -> None:
    for frame in range(len(pieces)):
        piece = pieces[frame]
        samples = total[frame * hop_length : frame * hop_length + len(window)]
        for index in range(len(window)):
            samples[index] += piece[index] * window[index]
