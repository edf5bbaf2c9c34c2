"""A small codec on STFT magnitudes, which trains on a CPU. The decoder rebuilds the phase."""

import functools

import torch
from torch import nn
from torch.nn import functional as F
from transformers import initialization
from transformers.audio_utils import mel_filter_bank

from ..quantization.codebooks import EuclideanCodebook
from .base import Backbone, Geometry
from .phase import Stft, power, rebuild_waveform, with_magnitudes
from .texture import add_texture, noise_pattern

# The networks work on loudness: magnitude to this power.
_EXPONENT = 0.3
# Latent 0 is the local level, as _LEVEL_SCALE * (log level + 1). The other latents describe the spectrum divided by
# that level, so quiet speech gets the same detail as loud speech.
_LEVEL_SCALE = 8.0
_LEVEL_FLOOR = 0.01
_LEVEL_FRAMES = 31
_GAIN_FRAMES = 9
_EMPHASIS_HZ = 800.0
_NUM_BANDS = 48
# Texture sets in around here. Lower down, the tokens hold the true fine structure.
_TEXTURE_HZ = 3000.0
_TEXTURE_RAMP_HZ = 500.0


class SpectralBackbone(Backbone):
    """ConvNeXt blocks at the frame rate, between the loudness spectrum and the latents.

    Args:
        spectra_per_frame: STFT hops per frame. Denser spectra pin the phase down better, at little cost in bits.
        window_length: Samples per STFT window: 2 or more whole STFT hops.
        hidden_size, intermediate_size, kernel_size: The width, inner width and frames of each block.
        encoder_layers, decoder_layers: Blocks on each side.
        phase_iterations: Griffin-Lim iterations when decoding.
    """

    has_texture = True

    def __init__(
        self,
        geometry: Geometry,
        spectra_per_frame: int = 2,
        window_length: int = 800,
        hidden_size: int = 256,
        intermediate_size: int = 512,
        kernel_size: int = 5,
        encoder_layers: int = 3,
        decoder_layers: int = 4,
        phase_iterations: int = 24,
    ) -> None:
        super().__init__()
        stft_hop, remainder = divmod(geometry.hop_length, spectra_per_frame)
        if remainder or window_length % stft_hop or window_length < 2 * stft_hop:
            raise ValueError("spectra_per_frame must divide hop_length, and window_length be 2 or more such parts.")
        self.stft, self.spectra_per_frame = Stft(window_length, stft_hop), spectra_per_frame
        self.sampling_rate = geometry.sampling_rate
        self.phase_iterations = phase_iterations

        def network(inputs: int, layers: int, outputs: int) -> nn.Sequential:
            blocks = [_Block(hidden_size, intermediate_size, kernel_size) for _ in range(layers)]
            return nn.Sequential(nn.Linear(inputs, hidden_size), *blocks, nn.Linear(hidden_size, outputs))

        bins = spectra_per_frame * (window_length // 2 + 1)
        self.encoder = network(bins, encoder_layers, geometry.latent_size - 1)
        self.decoder = network(geometry.latent_size, decoder_layers, 1 + bins)
        shape = (geometry.codebook_size, geometry.latent_size)
        self.codebooks = nn.ModuleList(EuclideanCodebook(torch.zeros(shape)) for _ in range(geometry.num_codebooks))
        self.loss_weights = {"reconstruction_loss": 1.0, "quantization_error": 0.5}

    def encode(self, audio: torch.Tensor) -> torch.Tensor:
        loudness = _loudness(self._analyse(audio.float())).unflatten(1, (-1, self.spectra_per_frame)).flatten(2)
        emphasis = self._emphasis(audio.device).repeat(self.spectra_per_frame)
        energy = (loudness.square() * emphasis).mean(-1, keepdim=True)
        level = (_smooth(energy, _LEVEL_FRAMES) + _LEVEL_FLOOR**2).sqrt()
        shape = _run(self.encoder, (loudness / level - 0.5) * emphasis.sqrt())
        return torch.cat([_LEVEL_SCALE * (level.log() + 1), shape], -1)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return self.decode_textured(latents, 0.0, 0)

    def decode_textured(self, latents: torch.Tensor, texture: float, first_frame: int) -> torch.Tensor:
        magnitudes = self._decode_loudness(latents) ** (1 / _EXPONENT)
        if texture:
            noisiness = torch.sigmoid((self._hertz(latents.device) - _TEXTURE_HZ) / _TEXTURE_RAMP_HZ)
            noise = noise_pattern(self.stft, first_frame * self.spectra_per_frame, magnitudes.shape[1])
            magnitudes = add_texture(magnitudes, texture * noisiness * noise.to(latents.device))
        return rebuild_waveform(magnitudes, self.stft, self.phase_iterations)

    def decoder_module(self) -> nn.Module:
        return self.decoder

    def distortion(self, decoded: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        return self._loudness_loss(_loudness(self._analyse(decoded)), _loudness(self._analyse(audio)))

    def reconstruct(self, latents: torch.Tensor, audio: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Rebuilding the phase is slow and has no useful gradient, so in training the input lends its own."""
        spectra, loudness = self._analyse(audio), self._decode_loudness(latents)
        decoded = self.stft.synthesise(with_magnitudes(spectra, _raise(loudness, 1 / _EXPONENT)))
        return decoded, self._loudness_loss(loudness, _loudness(spectra))

    def init_module(self, module: nn.Module) -> None:
        """Each block starts as the identity, so the whole codec starts as a linear map."""
        if isinstance(module, nn.Linear | nn.Conv1d):
            closes_a_block = any(module is block.contract for block in self.modules() if isinstance(block, _Block))
            bound = 0.0 if closes_a_block else module.weight[0].numel() ** -0.5
            weight = torch.empty_like(module.weight).uniform_(-bound, bound)
            if isinstance(module, nn.Conv1d):
                weight /= 2
                weight[..., weight.shape[-1] // 2] += 1
            initialization.copy_(module.weight, weight)

    def _analyse(self, audio: torch.Tensor) -> torch.Tensor:
        """The spectra without any DC offset. Magnitudes cannot hold its sign, so it would come back as a rumble."""
        frames = audio.unflatten(1, (-1, self.spectra_per_frame * self.stft.hop_length))
        return self.stft.analyse((frames - _smooth(frames.mean(-1, keepdim=True), _LEVEL_FRAMES)).flatten(1))

    def _decode_loudness(self, latents: torch.Tensor) -> torch.Tensor:
        log_level = latents[..., :1].float() / _LEVEL_SCALE
        outputs = _run(self.decoder, torch.cat([log_level, latents[..., 1:]], -1))
        gain = (_smooth(log_level, _GAIN_FRAMES) - 1 + 0.1 * outputs[..., :1]).exp()
        loudness = gain * F.softplus((outputs[..., 1:] + 1) / 2, beta=4)
        return loudness.unflatten(2, (self.spectra_per_frame, -1)).flatten(1, 2)

    def _hertz(self, device: torch.device) -> torch.Tensor:
        return torch.fft.rfftfreq(self.stft.window_length, 1 / self.sampling_rate, device=device)

    def _emphasis(self, device: torch.device) -> torch.Tensor:
        """`(bins,)` weights of mean 1 that fall with frequency, as the ear's resolution does."""
        weights = (1 + (self._hertz(device) / _EMPHASIS_HZ).square()) ** -0.75
        return weights / weights.mean()

    def _loudness_loss(self, predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Errors per bin, for the harmonics, and per mel band, for the energy. Both relative to the clip's level."""
        emphasis = self._emphasis(target.device)
        level = (target.square() * emphasis).mean((1, 2), keepdim=True).sqrt() + _LEVEL_FLOOR
        predicted, target = predicted / level, target / level
        filters = _mel_filters(target.shape[-1], self.sampling_rate).to(target.device)

        def bands(loudness: torch.Tensor) -> torch.Tensor:
            return _raise(_raise(loudness + 0.01, 2 / _EXPONENT) @ filters + 1e-14, _EXPONENT / 2)

        def penalty(error: torch.Tensor) -> torch.Tensor:
            return error.abs() + 4 * error.square()

        with torch.autocast(target.device.type, enabled=False):
            return (penalty(predicted - target) * emphasis).mean() + penalty(bands(predicted) - bands(target)).mean()


class _Block(nn.Module):
    """A ConvNeXt block on `(batch, frames, width)`."""

    def __init__(self, width: int, inner_width: int, kernel_size: int) -> None:
        super().__init__()
        self.mix = nn.Conv1d(width, width, kernel_size, groups=width)
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, inner_width)
        self.contract = nn.Linear(inner_width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        # As a channels-last 2-D convolution this needs no copy, and takes half the time on a CPU.
        mixed = F.conv2d(
            hidden.mT[:, :, None], self.mix.weight[:, :, None], self.mix.bias, padding="same", groups=self.mix.groups
        )
        return hidden + self.contract(F.gelu(self.expand(self.norm(mixed[:, :, 0].mT))))


def _run(network: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """The network runs in the dtype of its weights, and the signal processing around it in float32."""
    return network(inputs.to(next(network.parameters()).dtype)).float()


def _loudness(spectra: torch.Tensor) -> torch.Tensor:
    return _raise(power(spectra), _EXPONENT / 2)


def _raise(values: torch.Tensor, exponent: float) -> torch.Tensor:
    """`values ** exponent`, faster on a CPU than `pow` and with a finite gradient at 0."""
    return ((values + 1e-30).log() * exponent).exp()


def _smooth(values: torch.Tensor, num_frames: int) -> torch.Tensor:
    """The Hann-weighted mean of `(batch, frames, 1)` values over `num_frames`, cut short at the ends."""
    window = torch.hann_window(num_frames + 1, device=values.device)[1:]

    def sums(series: torch.Tensor) -> torch.Tensor:
        return (F.pad(series, (num_frames // 2, num_frames // 2)).unfold(-1, num_frames, 1) * window).sum(-1)

    return (sums(values[..., 0]) / sums(torch.ones_like(values[:1, :, 0])))[..., None]


@functools.cache
def _mel_filters(bins: int, sampling_rate: int) -> torch.Tensor:
    """`(bins, bands)`: each column takes the mean over one mel band."""
    filters = mel_filter_bank(bins, _NUM_BANDS, 0, sampling_rate / 2, sampling_rate)
    with torch.inference_mode(False):
        return F.normalize(torch.from_numpy(filters).float(), p=1, dim=0)
