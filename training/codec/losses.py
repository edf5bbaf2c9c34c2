"""The losses of ESPnet-Codec's recipes, which the paper fine-tunes with."""

import math
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from transformers.audio_utils import mel_filter_bank

FeatureMaps = list[list[torch.Tensor]]
"""For each network of a discriminator, its feature maps and then its logits."""

_FFT_SIZES = (64, 128, 256, 512, 1024)
_FLOOR = 1e-10


class MelLoss(nn.Module):
    """L1 + √(n - 1) × MSE between log-mel spectrograms of 80 bands, as a weighted mean over five FFT sizes n."""

    def __init__(self, sampling_rate: int) -> None:
        super().__init__()
        for size in _FFT_SIZES:
            with warnings.catch_warnings(action="ignore"):  # Short FFTs leave some bands empty, as in the recipes.
                filters = mel_filter_bank(size // 2 + 1, 80, 0, sampling_rate / 2, sampling_rate, "slaney", "slaney")
            self.register_buffer(f"filters_{size}", torch.from_numpy(filters).float(), persistent=False)

    def forward(self, decoded: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """Both are `(batch, samples)`."""
        total = audio.new_zeros(())
        with torch.autocast(audio.device.type, enabled=False):
            for size in _FFT_SIZES:
                error = self._log_mel(decoded, size) - self._log_mel(audio, size)
                total = total + error.abs().mean() + math.sqrt(size - 1) * error.square().mean()
        return total / sum(1 + math.sqrt(size - 1) for size in _FFT_SIZES)

    def _log_mel(self, audio: torch.Tensor, size: int) -> torch.Tensor:
        window = torch.hann_window(size, device=audio.device)
        spectra = torch.view_as_real(torch.stft(audio.float(), size, window=window, return_complex=True))
        magnitudes = spectra.square().sum(-1).clamp(min=_FLOOR).sqrt()
        return (magnitudes.mT @ self.get_buffer(f"filters_{size}")).clamp(min=_FLOOR).log()


def least_squares(outputs: FeatureMaps, target: float) -> torch.Tensor:
    """How far each network's logits are from `target`: 1 for real and 0 for fake. Summed over the networks."""
    return torch.stack([(maps[-1].float() - target).square().mean() for maps in outputs]).sum()


def feature_matching(fake: FeatureMaps, real: FeatureMaps) -> torch.Tensor:
    """The L1 distance of every feature map and of the logits, summed. No gradient goes to `real`."""
    pairs = (pair for maps in zip(fake, real, strict=True) for pair in zip(*maps, strict=True))
    return torch.stack([F.l1_loss(ours.float(), theirs.detach().float()) for ours, theirs in pairs]).sum()
