"""The losses of ESPnet-Codec's recipes, which the paper fine-tunes with, and distillation from a teacher."""

import copy
import math
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchaudio.transforms import MelScale, Spectrogram

from ...codec.modeling_lace_codec import LaceCodecModel

FeatureMaps = list[list[torch.Tensor]]
"""For each network of a discriminator, its feature maps and then its logits."""

_FFT_SIZES = (64, 128, 256, 512, 1024)
_FLOOR = 1e-10


class MelLoss(nn.Module):
    """L1 + √(n - 1) × MSE between log-mel spectrograms of 80 bands, as a weighted mean over five FFT sizes n."""

    def __init__(self, sampling_rate: int) -> None:
        super().__init__()
        self.transforms = nn.ModuleList(_LogMel(size, sampling_rate) for size in _FFT_SIZES)

    def forward(self, decoded: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """Both are `(batch, samples)`."""
        total = audio.new_zeros(())
        with torch.autocast(audio.device.type, enabled=False):
            for size, log_mel in zip(_FFT_SIZES, self.transforms, strict=True):
                error = log_mel(decoded.float()) - log_mel(audio.float())
                total = total + error.abs().mean() + math.sqrt(size - 1) * error.square().mean()
        return total / sum(1 + math.sqrt(size - 1) for size in _FFT_SIZES)


class _LogMel(nn.Module):
    def __init__(self, size: int, sampling_rate: int) -> None:
        super().__init__()
        self.power = Spectrogram(size, hop_length=size // 4)
        with warnings.catch_warnings(action="ignore"):  # Short FFTs leave some bands empty, as in the recipes.
            self.bands = MelScale(80, sampling_rate, n_stft=size // 2 + 1, norm="slaney", mel_scale="slaney")
        # These are constants, and no part of a checkpoint.
        self.power.register_buffer("window", self.power.window, persistent=False)
        self.bands.register_buffer("fb", self.bands.fb, persistent=False)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        return self.bands(self.power(audio).clamp(min=_FLOOR).sqrt()).clamp(min=_FLOOR).log()


def least_squares(outputs: FeatureMaps, target: float) -> torch.Tensor:
    """How far each network's logits are from `target`: 1 for real and 0 for fake. Summed over the networks."""
    return torch.stack([(maps[-1].float() - target).square().mean() for maps in outputs]).sum()


def feature_matching(fake: FeatureMaps, real: FeatureMaps) -> torch.Tensor:
    """The L1 distance of every feature map and of the logits, summed. No gradient goes to `real`."""
    pairs = (pair for maps in zip(fake, real, strict=True) for pair in zip(*maps, strict=True))
    return torch.stack([F.l1_loss(ours.float(), theirs.detach().float()) for ours, theirs in pairs]).sum()


class Teacher:
    """A frozen copy of the codec as training found it. It is no module, so checkpoints do not hold it.

    A loss on spectra dulls a decoder that a discriminator trained, even where no frames are merged. This loss is zero
    there, so the decoder changes only for the sake of merged frames.
    """

    def __init__(self, codec: LaceCodecModel) -> None:
        self.codec = copy.deepcopy(codec).requires_grad_(False).eval()
        depths = range(1, codec.config.num_codebooks + 1)
        self.plain_rvq = {depth: codec.config.options(compression_rate=1, num_quantizers=depth) for depth in depths}

    def loss(self, features: torch.Tensor, latents: torch.Tensor, depths: np.ndarray) -> torch.Tensor:
        """The squared error of a student's `decoder_features`, as a fraction of the teacher's on plain RVQ.

        Args:
            latents: `(batch, frames, latent_size)`, not quantized.
            depths: `(batch,)` the layers that the student got.
        """
        with torch.no_grad():
            codec = self.codec.to(latents.device)
            options = self.plain_rvq[int(depths.max())]
            layers = codec.quantizer.encode(latents.flatten(0, 1), options, np.full(len(latents), latents.shape[1]))
            codes = torch.stack([layer.codes for layer in layers]).unflatten(1, latents.shape[:2])
            with torch.autocast(latents.device.type, enabled=False):
                plain = [codec.quantizer.decode(codes[:depth, item]) for item, depth in enumerate(depths)]
            target = codec.backbone.decoder_features(torch.stack(plain))
        return F.mse_loss(features, target) / target.square().mean()
