"""Channels as the streams that the codec codes. A stereo pair becomes what it has in common, and a side stream.

A decoder invents a phase for each stream, so whatever lies in both channels must travel in one stream alone. In each
frequency band, the second channel is first brought into phase with the first. The pair is then rotated, so that the
louder direction becomes the first stream and what is left, which is unrelated to it, the second. Channels that have
little in common, such as the two sides of a call, are left as they are. So are those that have sounds of their own
over what they share: rotating puts such a sound into both streams, and with two invented phases it does not cancel
again in the other channel, but leaks into it.

Audio is `(channels, samples)` here.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from ..codec.windows import Chunker, Window
from ..format.contents import STEREO_BANDS, Block, Header, StereoParameters

APART = StereoParameters(0, 0, bytes(STEREO_BANDS), bytes(STEREO_BANDS))

# The unit of an angle is a 254th of a right angle, so that the centre is exact. That of a phase is a 256th of a turn.
_ANGLE = math.pi / 2 / 254
_PHASE = 2 * math.pi / 256
_BAND_CENTRES_HZ = (100, 300, 550, 850, 1250, 1800, 2600, 3800, 5800, 9000)
_LONGEST_DELAY = 127
_STEPS_PER_BLOCK = 15
# Unrelated voices reach about half of this in a whole block, and more by chance in a short one.
_LEAST_COHERENCE = 0.25
_CHANCE_COHERENCE = 2.4
# Parameters are kept until others would put this much more of the energy into the first stream.
_LEAST_GAIN = 0.002
# Channels stay apart where rotating leaks more than this fraction of the quieter one's compressed energy, and more
# than this fraction of what leaving them apart would leak out of the image. A step needs a clearer case than a block.
_MOST_LEAK_IN_BLOCK = (0.01, 0.1)
_MOST_LEAK_IN_STEP = (0.02, 0.3)
# The side stream is left out where it is this far under the first, or under the loudest moment of the block.
_MASKED = 10 ** (-24 / 10)
_FAINT = 10 ** (-45 / 10)
# A mean square well under the dither of 16-bit audio.
_SILENT = 1e-12
_PAIRS = (("FL", "FR"), ("BL", "BR"), ("SL", "SR"))


def stereo_pairs(channels: int, layout: str) -> tuple[tuple[int, int], ...]:
    """The channels that are the left and the right of one image."""
    names = ["FL", "FR"] if channels == 2 else layout.split("+")
    return tuple((names.index(left), names.index(right)) for left, right in _PAIRS if {left, right} <= set(names))


class Streams(NamedTuple):
    """One block's `(streams, samples)`, its parameters for each pair, and which of the streams are worth coding."""

    audio: torch.Tensor
    frames: range
    stereo: tuple[tuple[StereoParameters, ...], ...]
    is_coded: NDArray[np.bool_]


class Downmixer:
    """Turns channels into streams, in blocks of this many frames."""

    def __init__(self, header: Header, block_frames: int) -> None:
        self.header = header
        self._frames = range(block_frames)
        self._mixer = StereoMixer(header.model_sampling_rate, header.hop_length)
        self._chunker = Chunker(block_frames * header.hop_length, self._mixer.margin, self._mixer.margin)
        self._last: dict[tuple[int, int], StereoParameters] = {}

    def feed(self, channels: torch.Tensor, is_last: bool) -> Iterator[Streams]:
        """Yield the blocks that this audio completes, or if it is the last, all that are left."""
        return map(self._mix, self._chunker.feed(channels, is_last))

    def _mix(self, window: Window) -> Streams:
        channels = _with_margins(window, self._mixer.margin)
        streams = window.values[:, window.start : window.stop].clone()
        is_coded = np.ones(self.header.channels, bool)
        stereo = []
        for pair in self.header.pairs:
            changes, needs_side = self._mixer.choose(channels[list(pair)])
            streams[list(pair)] = self._mixer.to_streams(channels[list(pair)], changes, self._last.get(pair))
            is_coded[pair[1]] = needs_side
            self._last[pair] = changes[-1] if changes else APART
            stereo.append(changes)
        is_coded &= [float(stream.abs().max()) ** 2 > _SILENT for stream in streams]
        if not is_coded.any():  # A block needs at least one stream.
            is_coded[0] = True
        frames = self._frames
        self._frames = range(frames.stop, frames.stop + len(frames))
        return Streams(streams, frames, tuple(stereo), is_coded)


class Upmixer:
    """Turns streams that start at `first_frame` into channels. It must be given each block before its audio."""

    def __init__(self, header: Header, first_frame: int = 0) -> None:
        self.header = header
        self._first_frame = first_frame
        self._mixer = StereoMixer(header.model_sampling_rate, header.hop_length)
        self._chunker = Chunker(0, self._mixer.margin, self._mixer.margin)  # Each block has its own size.
        self._blocks = deque[Block]()
        self._last: dict[tuple[int, int], StereoParameters] = {}

    def expect(self, block: Block) -> None:
        """Take the next block, for its length and its parameters."""
        if self._chunker.held is None:
            # The mix is undone in whole blocks, so the first ones get silence up to the first frame.
            self._chunker.add(torch.zeros(self.header.channels, self._samples_before_start(block)))
        self._blocks.append(block)

    def feed(self, streams: torch.Tensor | None, is_last: bool) -> Iterator[torch.Tensor]:
        """Yield the blocks that this audio completes, or if it is the last, all that are left."""
        if streams is not None:
            self._chunker.add(streams)
        while self._blocks:
            block = self._blocks[0]
            window = self._chunker.take((block.stop - block.start) * self.header.hop_length, is_last)
            if window is None:
                return
            self._blocks.popleft()
            yield self._unmix(window, block)[:, self._samples_before_start(block) :]

    def _samples_before_start(self, block: Block) -> int:
        return max(self._first_frame - block.start, 0) * self.header.hop_length

    def _unmix(self, window: Window, block: Block) -> torch.Tensor:
        streams = _with_margins(window, self._mixer.margin)
        channels = window.values[:, window.start : window.stop].clone()
        if not block.stereo:  # A lost block has no parameters, not even those of leaving the channels apart.
            self._last.clear()
        for pair, changes in zip(self.header.pairs, block.stereo, strict=False):
            channels[list(pair)] = self._mixer.to_channels(streams[list(pair)], changes, self._last.get(pair))
            self._last[pair] = changes[-1] if changes else APART
        return channels


def _with_margins(window: Window, margin: int) -> torch.Tensor:
    """The window's audio, with silence for the context that it lacks at either end of the recording."""
    return F.pad(window.values, (margin - window.start, window.stop + margin - window.values.shape[1]))


@dataclass(frozen=True)
class StereoMixer:
    """Chooses, applies and undoes the stereo parameters of `(2, samples)` audio, one block at a time.

    Every method takes a block with `margin` samples of context on both sides.

    Attributes:
        sampling_rate, hop_length: The model's. Parameters change only at the start of one of its frames.
    """

    sampling_rate: int
    hop_length: int

    @property
    def margin(self) -> int:
        """The length of an STFT window: the power of two nearest to 43 ms."""
        return 2 ** round(math.log2(0.043 * self.sampling_rate))

    def choose(self, pair: torch.Tensor) -> tuple[tuple[StereoParameters, ...], bool]:
        """The block's changes of parameters, if any, and whether the side stream is then worth coding."""
        num_frames = -(-(pair.shape[1] - 2 * self.margin) // self.hop_length)
        steps = min(_STEPS_PER_BLOCK, max(num_frames * self.hop_length // (4 * self.margin), 1), num_frames)
        starts = np.arange(steps) * num_frames // steps
        spectra = self._spectra(pair)
        edges = starts * self.hop_length // self._hop
        products = _products(spectra, edges)
        parts = np.split(spectra, edges[1:], 1)
        energies = products[:, :2].real.sum((1, 2))
        faint = _FAINT * energies.max()
        delay = self._delay(products.sum(0))
        least = max(_LEAST_COHERENCE, min(_CHANCE_COHERENCE / math.sqrt(spectra.shape[1]), 0.9))
        if self._coherence(products.sum(0), delay) < least:
            return (), True

        changes: list[StereoParameters] = []
        needs_side = False
        leaks = np.zeros(3)
        steady = np.quantile(np.abs(spectra[:, ::4]).min(0), 0.25, 0) ** 2
        for frame, step, part, energy in zip(starts.tolist(), products, parts, energies, strict=True):
            # What is too faint to have a direction of its own takes that of the whole block.
            guide = step + products.sum(0) * (faint / energies.sum())
            candidates = [self._principal(guide, each) for each in dict.fromkeys([0, delay, self._delay(guide)])]
            best = min(candidates, key=lambda parameters: self._side_energy(guide, parameters))
            leak = self._leak(part, best, steady)
            leaks += leak
            is_unrelated = self._coherence(step, best.delay) < _LEAST_COHERENCE
            if energy > faint and (is_unrelated or _is_too_much(leak, _MOST_LEAK_IN_STEP)):
                best = APART
            gain = self._side_energy(step, changes[-1]) - self._side_energy(step, best) if changes else math.inf
            if gain > max(_LEAST_GAIN * energy, faint / 2) or (best == APART and changes[-1][1:] != APART[1:]):
                changes.append(best._replace(frame=frame))
            needs_side |= bool(self._side_energy(step, changes[-1]) > max(_MASKED * energy, faint))
        if _is_too_much(leaks, _MOST_LEAK_IN_BLOCK):
            return (), True
        return tuple(changes), needs_side

    def to_streams(
        self, pair: torch.Tensor, changes: Sequence[StereoParameters], before: StereoParameters | None
    ) -> torch.Tensor:
        """The block's two streams, without the margins. The parameters glide from `before`, the last block's last."""
        glide = self._glide(pair, changes, before)
        if glide is None:
            return pair[:, self.margin : -self.margin]
        cos, sin, phase = glide
        left, right = self._analyse(pair)
        right = right * phase.conj()
        # The divisor keeps a stream within the level of the channels, which some decoders cannot exceed.
        return self._synthesise(torch.stack([cos * left + sin * right, cos * right - sin * left]) / (cos + sin), pair)

    def to_channels(
        self, pair: torch.Tensor, changes: Sequence[StereoParameters], before: StereoParameters | None
    ) -> torch.Tensor:
        """The inverse of `to_streams`."""
        glide = self._glide(pair, changes, before)
        if glide is None:
            return pair[:, self.margin : -self.margin]
        cos, sin, phase = glide
        main, side = self._analyse(pair)
        channels = torch.stack([cos * main - sin * side, (sin * main + cos * side) * phase])
        return self._synthesise(channels * (cos + sin), pair)

    @property
    def _hop(self) -> int:
        return self.margin // 4

    @cached_property
    def _radians(self) -> np.ndarray:
        """`(bins,)` frequencies, in radians per sample."""
        return 2 * math.pi * np.fft.rfftfreq(self.margin)

    @cached_property
    def _bands(self) -> np.ndarray:
        """`(bands, bins)` triangles that sum to 1 at each bin, so the mix has no jump from band to band."""
        hertz = np.fft.rfftfreq(self.margin, 1 / self.sampling_rate)
        return np.stack([np.interp(hertz, _BAND_CENTRES_HZ, peak) for peak in np.eye(STEREO_BANDS)])

    def _analyse(self, pair: torch.Tensor) -> torch.Tensor:
        """`(2, spectra, bins)`. Spectrum number n is centred n hops after the start of the margin."""
        window = torch.hann_window(self.margin)
        return torch.stft(pair, self.margin, self._hop, window=window, pad_mode="constant", return_complex=True).mT

    def _synthesise(self, spectra: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        audio = torch.istft(
            spectra.mT, self.margin, self._hop, window=torch.hann_window(self.margin), length=like.shape[1]
        )
        return audio[:, self.margin : -self.margin]

    def _spectra(self, pair: torch.Tensor) -> np.ndarray:
        """`(2, spectra, bins)` of the block without its margins."""
        # A DC offset in both channels is not something that they have in common, and nor is its step up from padding.
        is_audio = (pair != 0).any(0)
        return self._analyse(pair - pair.sum(1, keepdim=True) / is_audio.sum().clamp(1) * is_audio)[:, 4:-4].numpy()

    def _leak(self, spectra: np.ndarray, parameters: StereoParameters, steady: np.ndarray) -> np.ndarray:
        """What invented phases would do to `(2, spectra, bins)`, as three sums of compressed energy.

        They are what leaks from channel to channel with these parameters, what leaks from stream to stream without
        them, and the quieter channel. The `(bins,)` power of a `steady` background, such as hum, does not count.
        """
        angle, phase = self._per_bin(parameters).astype(np.float32)
        cos = np.cos(angle)
        sin = np.sin(angle)
        left = spectra[0]
        right = spectra[1] * np.exp(-1j * phase)
        powers = np.abs(np.stack([[left, right], [cos * left + sin * right, cos * right - sin * left]])) ** 2
        powers += 1e-4 * (powers - steady).clip(0).mean() + steady
        # Unrelated phases add in power. Only a rise of over 6 dB is heard as another sound.
        mixed = cos**2 * powers[::-1] + sin**2 * powers[::-1, ::-1]
        excess = (np.sqrt(np.sqrt(mixed)) - np.sqrt(2 * np.sqrt(powers))).clip(0) ** 2
        return np.append(excess.sum((1, 2, 3)), np.sqrt((powers[0] - 2 * steady).clip(0)).sum((1, 2)).min())

    def _delay(self, products: np.ndarray) -> int:
        """The lag at which the whitened channels agree most, in either polarity."""
        cross = products[2]
        agreement = np.abs(np.fft.irfft(cross / (np.abs(cross) + 1e-4 * np.abs(cross).max() + 1e-30)))
        longest = min(_LONGEST_DELAY, self.margin // 8)
        return max(sorted(range(-longest, longest + 1), key=abs), key=agreement.__getitem__)

    def _in_bands(self, products: np.ndarray, delay: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cross = self._bands @ (products[2] * np.exp(1j * delay * self._radians))
        return self._bands @ products[0].real, self._bands @ products[1].real, cross

    def _coherence(self, products: np.ndarray, delay: int) -> float:
        """From 0 for unrelated channels to 1 for one sound in both."""
        left, right, cross = self._in_bands(products, delay)
        return float(np.abs(cross).sum() / (np.sqrt(left * right).sum() + 1e-30))

    def _principal(self, products: np.ndarray, delay: int) -> StereoParameters:
        """The parameters that put the most of each band into the first stream."""
        # An empty band follows the others, so that it does not bend its neighbours' parameters.
        left, right, cross = (each + 1e-5 * each.sum() for each in self._in_bands(products, delay))
        angles = np.round(np.arctan2(2 * np.abs(cross), left - right) / 2 / _ANGLE).astype(np.uint8)
        phases = (np.round(np.angle(cross) / _PHASE).astype(np.int64) % 256).astype(np.uint8)
        return StereoParameters(0, delay, angles.tobytes(), phases.tobytes())

    def _per_bin(self, parameters: StereoParameters) -> np.ndarray:
        """`(2, bins)`: the angle, and the phase of the second channel against the first, in radians."""
        angles, phases = (
            np.frombuffer(each, np.uint8).astype(np.int64) for each in (parameters.angles, parameters.phases)
        )
        unwrapped = phases[0] + np.concatenate([[0], ((np.diff(phases) + 128) % 256 - 128).cumsum()])
        phase = _PHASE * unwrapped @ self._bands - parameters.delay * self._radians
        return np.stack([_ANGLE * angles.clip(max=254) @ self._bands, phase])

    def _side_energy(self, products: np.ndarray, parameters: StereoParameters) -> float:
        """The energy that these parameters leave in the side stream."""
        angle, phase = self._per_bin(parameters)
        common = (products[2] * np.exp(-1j * phase)).real
        return float(
            np.sin(angle) ** 2 @ products[0].real + np.cos(angle) ** 2 @ products[1].real - np.sin(2 * angle) @ common
        )

    def _glide(
        self, pair: torch.Tensor, changes: Sequence[StereoParameters], before: StereoParameters | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
        """The cosine, the sine and the phase factor of each `(spectra, bins)`. None if the channels stay apart.

        Gliding the angles, and not fading between two mixes, keeps the mix invertible and the level steady.
        """
        changes = changes or [APART]
        if all(each[1:] == APART[1:] for each in (*changes, before or APART)):
            return None
        centres = torch.arange(pair.shape[1] // self._hop + 1)[:, None] * self._hop - self.margin
        values = torch.from_numpy(self._per_bin(before or changes[0])).float()[:, None].repeat(1, len(centres), 1)
        for parameters in changes:
            # A glide starts half a window late, so that no spectrum of the previous block depends on it.
            progress = ((centres - parameters.frame * self.hop_length) / self.margin - 0.5).clamp(0, 1)
            moving = slice(int((progress == 0).sum()), None)
            way = torch.from_numpy(self._per_bin(parameters)).float()[:, None] - values[:, moving]
            way[1] = (way[1] + math.pi) % (2 * math.pi) - math.pi
            values[:, moving] += progress[moving] * way
        return values[0].cos(), values[0].sin(), torch.complex(values[1].cos(), values[1].sin())


def _products(spectra: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """`(steps, 3, bins)` sums of LL*, RR* and RL*, over the steps that start at these of the `(2, spectra, bins)`."""
    left, right = spectra
    each = np.stack([left * left.conj(), right * right.conj(), right * left.conj()], 1)
    return np.add.reduceat(each, edges).astype(np.complex128)


def _is_too_much(leak: np.ndarray, limits: tuple[float, float]) -> bool:
    rotated, apart, quieter = leak
    return bool(rotated > max(limits[0] * quieter, limits[1] * apart))
