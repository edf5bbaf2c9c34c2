"""A small codec on STFT magnitudes, which trains on a CPU. The decoder rebuilds the phase."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import initialization

from ...quantization.codebooks import EuclideanCodebook
from ..base import Backbone, Geometry
from .magnitudes import (
    EXPONENT,
    LEVEL_FLOOR,
    compressed_magnitudes,
    emphasis_at,
    magnitude_loss,
    missing_detail,
    over_bins,
    raised,
    with_leakage,
)
from .network import Block, Mask, Network, mask_of, masked
from .noise import noise_pattern, ripple, substitute_noise
from .phase import Stft, power, rebuild_waveform, with_magnitudes

# Latent 0 is the local level, as _LEVEL_SCALE * (log level + 1). The other latents describe the spectrum divided by
# that level, so quiet speech gets the same detail as loud speech.
_LEVEL_SCALE = 8.0
_LEVEL_FRAMES = 31
_GAIN_FRAMES = 9
# With this factor, speech has about the same level by its power as by its compressed magnitudes.
_POWER_TO_LEVEL = 0.73
# Of the level's logarithm: the error that quantization alone explains (1 dB), and the largest correction (12 dB).
_LEVEL_SLACK = 0.035
_LEVEL_REACH = 0.41
# Where fixed and predicted noise set in, and how gradually, in Hz. Lower down, what the decoder lacks is not noise but
# the full depth of the harmonics, which the contrast gives back.
_HIGH_BAND = (3000.0, 500.0)
_PREDICTED_BAND = (2200.0, 400.0)
_CONTRAST = 0.1
_NOISINESS_WEIGHT = 0.03


class SpectralBackbone(Backbone):
    """ConvNeXt blocks at the frame rate, between compressed magnitudes and the latents.

    Args:
        spectra_per_frame: STFT hops per frame. Denser spectra pin the phase down better, at little cost in bits.
        window_length: Samples per STFT window: 2 or more whole STFT hops.
        hidden_size, intermediate_size, kernel_size: The width, inner width and frames of each block.
        encoder_layers, decoder_layers: Blocks on each side.
        phase_iterations: Griffin-Lim iterations when decoding.
        envelope_bands: The decoder multiplies each spectrum by an envelope of this many bands, if any.
        noise_bands: It predicts how much noise each of this many bands needs, and `texture` also deepens the
            harmonics. With 0, frequency alone decides.
        keeps_level: For tones. The level is that of the audio's power, and the decoder scales its output to it. The
            encoder sees every sine with some leakage, and the loss minds the strongest peaks.
        envelope_weight: The weight in the loss of the mel bands' errors in decibels.
    """

    is_plain_torch = False
    has_gradients = False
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
        envelope_bands: int = 0,
        noise_bands: int = 0,
        keeps_level: bool = False,
        envelope_weight: float = 0.0,
    ) -> None:
        super().__init__()
        stft_hop, remainder = divmod(geometry.hop_length, spectra_per_frame)
        if remainder or window_length % stft_hop or window_length < 2 * stft_hop:
            raise ValueError("spectra_per_frame must divide hop_length, and window_length be 2 or more such parts.")
        self.stft = Stft(window_length, stft_hop)
        self.spectra_per_frame = spectra_per_frame
        self.sampling_rate = geometry.sampling_rate
        self.rebuild_waveform = rebuild_waveform
        self.phase_iterations = phase_iterations
        self.keeps_level = keeps_level
        self.envelope_weight = envelope_weight

        def network(inputs: int, layers: int, outputs: int) -> Network:
            blocks = [Block(hidden_size, intermediate_size, kernel_size) for _ in range(layers)]
            return Network(nn.Linear(inputs, hidden_size), *blocks, nn.Linear(hidden_size, outputs))

        bins = window_length // 2 + 1
        # The decoder's outputs for a frame: a gain, and then each spectrum's bins, envelope and noisiness.
        self.output_sizes = [1, *(spectra_per_frame * size for size in (bins, envelope_bands, noise_bands))]
        self.encoder = network(spectra_per_frame * bins, encoder_layers, geometry.latent_size - 1)
        self.decoder = network(geometry.latent_size, decoder_layers, sum(self.output_sizes))
        shape = (geometry.codebook_size, geometry.latent_size)
        self.codebooks = nn.ModuleList(EuclideanCodebook(torch.zeros(shape)) for _ in range(geometry.num_codebooks))
        self.loss_weights = {"reconstruction_loss": 1.0, "quantization_error": 0.5}

    def encode(self, audio: torch.Tensor, mask: Mask = None) -> torch.Tensor:
        powers = self._powers(audio.float(), mask)
        if self.keeps_level:
            powers = with_leakage(powers.unflatten(2, (self.spectra_per_frame, -1))).flatten(2)
        compressed = raised(powers, EXPONENT / 2)
        emphasis = emphasis_at(self._hertz(audio.device)).repeat(self.spectra_per_frame)
        energy = _energy(powers) if self.keeps_level else (compressed.square() * emphasis).mean(-1, keepdim=True)
        level = _level(energy, mask)
        shape = self.encoder((compressed / level - 0.5) * emphasis.sqrt(), mask)
        return torch.cat([_LEVEL_SCALE * (level.log() + 1), shape], -1)

    def encode_batch(self, clips: Sequence[torch.Tensor], hop_length: int) -> list[torch.Tensor]:
        frames = [-(-len(clip) // hop_length) for clip in clips]
        audio = pad_sequence(list(clips), batch_first=True)
        latents = self.encode(F.pad(audio, (0, -audio.shape[1] % hop_length)), mask_of(frames, audio.device))
        return [item[:count] for item, count in zip(latents, frames, strict=True)]

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return self.decode_textured(latents, 0.0, 0)

    def decode_textured(self, latents: torch.Tensor, texture: float, first_frame: int) -> torch.Tensor:
        return self._waveform(self._magnitudes(latents, texture, first_frame), latents)

    def decode_batch(self, items: Sequence[torch.Tensor], texture: float) -> list[torch.Tensor]:
        """The network takes the items together. The phase spreads over a whole item, so there they take turns."""
        mask = mask_of([len(item) for item in items], items[0].device)
        magnitudes = self._magnitudes(pad_sequence(list(items), batch_first=True), texture, 0, mask)
        return [
            self._waveform(own[None, : len(item) * self.spectra_per_frame], item[None])[0]
            for own, item in zip(magnitudes, items, strict=True)
        ]

    def distortion(self, decoded: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        return self._loss(compressed_magnitudes(self._analyse(decoded)), compressed_magnitudes(self._analyse(audio)))

    def reconstruct(self, latents: torch.Tensor, audio: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Rebuilding the phase is slow and has no useful gradient, so in training the input lends its own."""
        spectra = self._analyse(audio)
        compressed, noise_logits = self._predict(latents)
        decoded = self.stft.synthesise(with_magnitudes(spectra, raised(compressed, 1 / EXPONENT)))
        target = compressed_magnitudes(spectra)
        loss = self._loss(compressed, target)
        if bands := noise_logits.shape[-1]:
            missing = missing_detail(compressed, target, bands)
            loss = loss + _NOISINESS_WEIGHT * F.binary_cross_entropy_with_logits(noise_logits, missing)
        return decoded, loss

    def init_module(self, module: nn.Module) -> None:
        """Each block starts as the identity, so the whole codec starts as a linear map."""
        if isinstance(module, nn.Linear | nn.Conv1d):
            closes_a_block = any(module is block.contract for block in self.modules() if isinstance(block, Block))
            bound = 0.0 if closes_a_block else module.weight[0].numel() ** -0.5
            weight = torch.empty_like(module.weight).uniform_(-bound, bound)
            if isinstance(module, nn.Conv1d):
                weight /= 2
                weight[..., weight.shape[-1] // 2] += 1
            initialization.copy_(module.weight, weight)

    def _analyse(self, audio: torch.Tensor, mask: Mask = None) -> torch.Tensor:
        """The spectra without any DC offset. Magnitudes cannot hold its sign, so it would come back as a rumble."""
        frames = audio.unflatten(1, (-1, self.spectra_per_frame * self.stft.hop_length))
        offsets = _smooth(frames.mean(-1, keepdim=True), _LEVEL_FRAMES, mask)
        return self.stft.analyse(masked(frames - offsets, mask).flatten(1))

    def _powers(self, audio: torch.Tensor, mask: Mask = None) -> torch.Tensor:
        """`(batch, frames, spectra_per_frame * bins)` squared magnitudes."""
        return power(self._analyse(audio, mask)).unflatten(1, (-1, self.spectra_per_frame)).flatten(2)

    def _predict(self, latents: torch.Tensor, mask: Mask = None) -> tuple[torch.Tensor, torch.Tensor]:
        """`(batch, spectra, bins)` compressed magnitudes, and `(batch, spectra, noise_bands)` logits of noisiness."""
        log_level = latents[..., :1].float() / _LEVEL_SCALE
        inputs = torch.cat([log_level, latents[..., 1:]], -1)
        gain, *parts = self.decoder(inputs, mask).split(self.output_sizes, -1)
        spectra = (latents.shape[0], self.spectra_per_frame * latents.shape[1])
        detail, envelope, noise = (part.reshape(*spectra, part.shape[-1] // self.spectra_per_frame) for part in parts)
        gain = (_smooth(log_level, _GAIN_FRAMES, mask) - 1 + 0.1 * gain).exp()
        compressed = gain.repeat_interleave(self.spectra_per_frame, 1) * F.softplus((detail + 1) / 2, beta=4)
        if envelope.shape[-1]:
            compressed = compressed * over_bins(envelope / 4, compressed.shape[-1]).exp()
        return compressed, noise

    def _magnitudes(self, latents: torch.Tensor, texture: float, first_frame: int, mask: Mask = None) -> torch.Tensor:
        """The `(batch, spectra, bins)` magnitudes that the audio should have."""
        compressed, noise_logits = self._predict(latents, mask)
        magnitudes = compressed ** (1 / EXPONENT)
        if not texture:
            return magnitudes
        return substitute_noise(magnitudes, texture * self._noise_pattern(magnitudes, noise_logits, first_frame))

    def _waveform(self, magnitudes: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
        audio = self.rebuild_waveform(magnitudes, self.stft, self.phase_iterations)
        return self._match_level(audio, latents) if self.keeps_level else audio

    def _noise_pattern(self, magnitudes: torch.Tensor, noise_logits: torch.Tensor, first_frame: int) -> torch.Tensor:
        """The pattern for `substitute_noise`, at full strength."""
        hertz = self._hertz(magnitudes.device)
        noise = noise_pattern(self.stft, first_frame * self.spectra_per_frame, magnitudes.shape[1]).to(hertz.device)
        if not noise_logits.shape[-1]:
            return _ramp(hertz, *_HIGH_BAND) * noise
        # The decoder predicts a fraction of the energy, and the pattern scales magnitudes.
        noisiness = _ramp(hertz, *_PREDICTED_BAND) * over_bins(noise_logits.sigmoid(), len(hertz)).sqrt()
        return noisiness * noise + _CONTRAST * (1 - _ramp(hertz, *_HIGH_BAND)) * ripple(magnitudes)

    def _match_level(self, audio: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
        """Slowly turn the audio up or down to the level of latent 0. A slightly blurred peak loses much power."""
        errors = latents[..., :1].float() / _LEVEL_SCALE - 1 - _level(_energy(self._powers(audio))).log()
        corrections = F.softshrink(_smooth(errors, _LEVEL_FRAMES), _LEVEL_SLACK).clamp(-_LEVEL_REACH, _LEVEL_REACH)
        return audio * F.interpolate((corrections.mT / EXPONENT).exp(), audio.shape[-1], mode="linear")[:, 0]

    def _hertz(self, device: torch.device) -> torch.Tensor:
        length = self.stft.window_length  # ONNX has no `rfftfreq`.
        return torch.arange(length // 2 + 1, device=device) * (self.sampling_rate / length)

    def _loss(self, predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        emphasis = emphasis_at(self._hertz(target.device))
        return magnitude_loss(predicted, target, emphasis, self.sampling_rate, self.keeps_level, self.envelope_weight)


def _ramp(hertz: torch.Tensor, middle: float, width: float) -> torch.Tensor:
    return torch.sigmoid((hertz - middle) / width)


def _energy(powers: torch.Tensor) -> torch.Tensor:
    """Each frame's whole power, as a squared compressed magnitude."""
    return _POWER_TO_LEVEL * raised(powers.mean(-1, keepdim=True), EXPONENT)


def _level(energy: torch.Tensor, mask: Mask = None) -> torch.Tensor:
    return (_smooth(energy, _LEVEL_FRAMES, mask) + LEVEL_FLOOR**2).sqrt()


def _smooth(values: torch.Tensor, num_frames: int, mask: Mask = None) -> torch.Tensor:
    """The Hann-weighted mean of `(batch, frames, 1)` values over `num_frames`, cut short at the ends."""
    window = torch.hann_window(num_frames + 1, device=values.device)[1:]

    def sums(series: torch.Tensor) -> torch.Tensor:
        return (F.pad(series, (num_frames // 2, num_frames // 2)).unfold(-1, num_frames, 1) * window).sum(-1)

    # A real frame has its own weight of 1. The floor only keeps the padding from dividing by zero.
    weights = sums(masked(torch.ones_like(values[:1]), mask)[..., 0]).clamp(min=0.5)
    return (sums(masked(values, mask)[..., 0]) / weights)[..., None]
