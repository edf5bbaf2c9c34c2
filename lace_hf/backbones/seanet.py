"""SEANet codecs: Meta's EnCodec and ESPnet's three, on the networks of transformers' `EncodecModel`."""

from typing import Any

import torch
from torch import nn
from transformers import EncodecConfig, EncodecModel

from ..quantization.codebooks import EuclideanCodebook
from .base import Backbone, Geometry
from .channels_last import run_channels_last

NETWORK_FIELDS = (
    "num_filters",
    "num_residual_layers",
    "upsampling_ratios",
    "kernel_size",
    "last_kernel_size",
    "residual_kernel_size",
    "dilation_growth_rate",
    "use_causal_conv",
    "pad_mode",
    "compress",
    "num_lstm_layers",
    "trim_right_ratio",
    "use_conv_shortcut",
)


class SeanetBackbone(Backbone):
    """A mono SEANet with weight norm.

    Args:
        activation: `"elu"`, or `"snake"` for the network that ESPnet calls DAC.
        network: The fields of `EncodecConfig` that `NETWORK_FIELDS` names.
    """

    def __init__(self, geometry: Geometry, activation: str = "elu", **network: Any) -> None:
        super().__init__()
        if activation not in ("elu", "snake"):
            raise ValueError(f'The seanet activation must be "elu" or "snake", not {activation!r}.')
        if unknown := network.keys() - NETWORK_FIELDS:
            raise ValueError(f"The seanet backbone has no {min(unknown)}. It takes {', '.join(NETWORK_FIELDS)}.")
        # A bandwidth of zero builds no codebooks. Ours take their place.
        config = EncodecConfig(hidden_size=geometry.latent_size, target_bandwidths=[0.0], **network)
        geometry.expect(hop_length=config.hop_length)
        self.network = EncodecModel(config)
        if activation == "snake":
            for name, module in list(self.network.named_modules()):
                if isinstance(module, nn.ELU):
                    self.network.set_submodule(name, Snake())
        shape = (geometry.codebook_size, geometry.latent_size)
        self.codebooks = nn.ModuleList(EuclideanCodebook(torch.zeros(shape)) for _ in range(geometry.num_codebooks))
        self.loss_weights = {"reconstruction_loss": 1.0, "commitment_loss": 1 / geometry.num_codebooks}

    def encode(self, audio: torch.Tensor) -> torch.Tensor:
        return run_channels_last(self.network.encoder, audio[:, None].to(self.network.dtype)).mT.float()

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return run_channels_last(self.network.decoder, latents.mT.to(self.network.dtype))[:, 0].float()

    def decoder_module(self) -> nn.Module:
        return self.network.decoder


class Snake(nn.Module):
    """x + sin²(αx)/α, with one α for all channels as in ESPnet. Descript's has one per channel."""

    def __init__(self) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, 1, 1))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + (self.alpha + 1e-9).reciprocal() * (self.alpha * hidden).sin().square()
