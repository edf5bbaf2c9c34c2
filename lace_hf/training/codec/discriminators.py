"""The discriminators of the paper's three codecs, layer for layer as ESPnet-Codec has them.

Each network takes `(batch, samples)` and gives its feature maps and then its logits. `width` scales the channels.
"""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from .losses import FeatureMaps


class Discriminator(nn.Module):
    """Several networks that judge the same audio. `normalize` centres it and brings its peak to 0.8 first."""

    def __init__(self, networks: list[nn.Module], normalize: bool = False) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.normalize = normalize

    def forward(self, audio: torch.Tensor) -> FeatureMaps:
        if self.normalize:
            audio = audio - audio.mean(-1, keepdim=True)
            audio = 0.8 * audio / (audio.abs().amax(-1, keepdim=True) + 1e-9)
        return [network(audio) for network in self.networks]


def _dac(width: float) -> Discriminator:
    periods = [_Period(period, width) for period in (2, 3, 5, 7, 11)]
    bands = [_Bands(fft_size, width) for fft_size in (2048, 1024, 512)]
    return Discriminator([*periods, *bands], normalize=True)


def _encodec(width: float) -> Discriminator:
    return Discriminator([_Spectrum(fft_size, width) for fft_size in (1024, 2048, 512, 256, 128)])


def _soundstream(width: float) -> Discriminator:
    scales = [_Scale(halvings, width) for halvings in range(3)]
    return Discriminator([*scales, _ComplexSpectrum(width)])


DISCRIMINATORS = {"dac": _dac, "encodec": _encodec, "soundstream": _soundstream}


class _Stack(nn.ModuleList):
    """Convolutions, each followed by a leaky ReLU."""

    def __init__(self, layers: list[nn.Module], slope: float = 0.1) -> None:
        super().__init__(layers)
        self.slope = slope

    def forward(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        maps = []
        for layer in self:
            hidden = F.leaky_relu(layer(hidden), self.slope)
            maps.append(hidden)
        return maps


class _Period(nn.Module):
    """HiFi-GAN's: the waveform folded into columns of one period."""

    def __init__(self, period: int, width: float) -> None:
        super().__init__()
        self.period = period
        sizes = [1, *_scaled(width, 32, 128, 512, 1024, 1024)]
        shapes = zip(pairwise(sizes), (3, 3, 3, 3, 1), strict=True)
        self.stack = _Stack([_conv2d(*channels, (5, 1), (stride, 1)) for channels, stride in shapes])
        self.head = _conv2d(sizes[-1], 1, (2, 1))

    def forward(self, audio: torch.Tensor) -> list[torch.Tensor]:
        padded = F.pad(audio[:, None], (0, -audio.shape[-1] % self.period), "reflect")
        maps = self.stack(padded.unflatten(-1, (-1, self.period)))
        return [*maps, self.head(maps[-1])]


class _Bands(nn.Module):
    """Descript's: five frequency bands of a complex spectrogram, each with a stack of its own."""

    def __init__(self, fft_size: int, width: float) -> None:
        super().__init__()
        self.fft_size = fft_size
        (size,) = _scaled(width, 32)

        def stack() -> _Stack:
            halving = [_conv2d(size, size, (3, 9), (1, 2)) for _ in range(3)]
            return _Stack([_conv2d(2, size, (3, 9)), *halving, _conv2d(size, size, (3, 3))])

        self.stacks = nn.ModuleList(stack() for _ in range(5))
        self.head = _conv2d(size, 1, (3, 3))

    def forward(self, audio: torch.Tensor) -> list[torch.Tensor]:
        planes = _spectrogram_planes(audio, self.fft_size, center=True)
        bands = planes.tensor_split([int(edge * planes.shape[-1]) for edge in (0.1, 0.25, 0.5, 0.75)], -1)
        maps = [stack(band) for stack, band in zip(self.stacks, bands, strict=True)]
        logits = self.head(torch.cat([band[-1] for band in maps], -1))
        return [*(each for band in maps for each in band), logits]


class _Spectrum(nn.Module):
    """EnCodec's: a complex spectrogram, under convolutions that are dilated in time."""

    def __init__(self, fft_size: int, width: float) -> None:
        super().__init__()
        self.fft_size = fft_size
        (size,) = _scaled(width, 32)
        dilated = [_conv2d(size, size, (3, 9), (1, 2), dilation) for dilation in (1, 2, 4)]
        self.stack = _Stack([nn.Conv2d(2, size, (3, 9), padding=(1, 4)), *dilated, _conv2d(size, size, (3, 3))], 0.3)
        self.head = _conv2d(size, 1, (3, 3))

    def forward(self, audio: torch.Tensor) -> list[torch.Tensor]:
        window_norm = math.sqrt(3 / 8 * self.fft_size)
        maps = self.stack(_spectrogram_planes(audio, self.fft_size, center=False) / window_norm)
        return [*maps, self.head(maps[-1])]


class _Scale(nn.Module):
    """HiFi-GAN's: grouped convolutions over the waveform, after halving its rate `halvings` times."""

    def __init__(self, halvings: int, width: float) -> None:
        super().__init__()
        self.halvings = halvings
        sizes = [1, *_scaled(width, 128, 128, 256, 512, 1024, 1024, 1024)]
        shapes = [(15, 1, 1), (41, 2, 4), (41, 2, 16), (41, 4, 16), (41, 4, 16), (41, 1, 16), (5, 1, 1)]
        layers = [
            nn.Conv1d(*channels, kernel, stride, kernel // 2, groups=math.gcd(groups, *channels))
            for channels, (kernel, stride, groups) in zip(pairwise(sizes), shapes, strict=True)
        ]
        self.stack = _Stack([weight_norm(layer) for layer in layers])
        self.head = weight_norm(nn.Conv1d(sizes[-1], 1, 3, padding=1))

    def forward(self, audio: torch.Tensor) -> list[torch.Tensor]:
        hidden = audio[:, None]
        for _ in range(self.halvings):
            hidden = F.avg_pool1d(hidden, 4, 2, padding=2)
        maps = self.stack(hidden)
        return [*maps, self.head(maps[-1])]


class _ComplexSpectrum(nn.Sequential):
    """SoundStream's: complex convolutions over an unwindowed spectrogram. It gives logits only."""

    def __init__(self, width: float) -> None:
        sizes = _scaled(width, 32, 32, 64, 128, 128, 256, 256)
        layers: list[nn.Module] = [_ComplexConv(1, sizes[0], (7, 7))]
        for (inputs, outputs), stride in zip(pairwise(sizes), [(1, 2), (2, 2)] * 3, strict=True):
            kernel = (stride[0] + 2, stride[1] + 2)
            layers += [_ComplexConv(inputs, inputs, (3, 3)), _ModRelu(), _ComplexConv(inputs, outputs, kernel, stride)]
        super().__init__(*layers)

    def forward(self, audio: torch.Tensor) -> list[torch.Tensor]:
        spectra = torch.stft(audio.float(), 1024, window=torch.ones(1024, device=audio.device), return_complex=True)
        return [super().forward(spectra[:, None]).abs()]


class _ComplexConv(nn.Module):
    """The weights are held as pairs of reals, which optimizers, loss scaling and safetensors all take."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int], stride: tuple[int, int] = (1, 1)) -> None:
        super().__init__()
        bound = (inputs * math.prod(kernel)) ** -0.5
        self.weight = nn.Parameter(torch.empty(outputs, inputs, *kernel, 2).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs, 2).uniform_(-bound, bound))
        self.stride = stride
        self.padding = (kernel[0] // 2, kernel[1] // 2)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weight = torch.view_as_complex(self.weight)
        bias = torch.view_as_complex(self.bias)
        with torch.autocast(hidden.device.type, enabled=False):
            return F.conv2d(hidden, weight, bias, self.stride, self.padding)


class _ModRelu(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.b = nn.Parameter(torch.zeros(()))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.relu(hidden.abs() + self.b) * hidden.sgn()


def _scaled(width: float, *channels: int) -> list[int]:
    return [math.ceil(width * count) for count in channels]


def _conv2d(
    inputs: int, outputs: int, kernel: tuple[int, int], stride: tuple[int, int] = (1, 1), dilation: int = 1
) -> nn.Module:
    padding = (dilation * (kernel[0] // 2), kernel[1] // 2)
    return weight_norm(nn.Conv2d(inputs, outputs, kernel, stride, padding, (dilation, 1)))


def _spectrogram_planes(audio: torch.Tensor, fft_size: int, center: bool) -> torch.Tensor:
    """`(batch, 2, frames, bins)`: the real and imaginary parts, with a hop of a quarter."""
    window = torch.hann_window(fft_size, device=audio.device)
    spectra = torch.stft(audio.float(), fft_size, window=window, center=center, return_complex=True)
    return torch.view_as_real(spectra).permute(0, 3, 2, 1)
