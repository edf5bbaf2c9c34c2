"""Descript's DAC, on the networks of transformers' `DacModel`, and its converter."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F
from transformers import DacConfig, DacModel

from ..hub.source import Source
from ..hub.weights import load_strictly, own_config
from ..quantization.codebooks import ProjectedCodebook
from .base import Backbone, Geometry
from .converter import Converted, Reader, network_weights, pick_fields
from .padding import run_padded

_DAC_FIELDS = ("encoder_hidden_size", "decoder_hidden_size", "downsampling_ratios", "codebook_dim")


class DacBackbone(Backbone):
    """The arguments are those of `DacConfig`."""

    is_plain_torch = False

    def __init__(
        self,
        geometry: Geometry,
        encoder_hidden_size: int = 64,
        decoder_hidden_size: int = 1536,
        downsampling_ratios: Sequence[int] = (2, 4, 5, 8),
        codebook_dim: int = 8,
    ) -> None:
        super().__init__()
        config = DacConfig(
            encoder_hidden_size=encoder_hidden_size,
            decoder_hidden_size=decoder_hidden_size,
            downsampling_ratios=list(downsampling_ratios),
            n_codebooks=0,
        )
        geometry.expect(hop_length=math.prod(downsampling_ratios), latent_size=config.hidden_size)
        self.hop_length = geometry.hop_length
        self.network = DacModel(config)
        self.codebooks = nn.ModuleList(
            ProjectedCodebook(geometry.codebook_size, geometry.latent_size, codebook_dim)
            for _ in range(geometry.num_codebooks)
        )

    def encode(self, audio: torch.Tensor) -> torch.Tensor:
        return self.network.encoder(audio[:, None].to(self.network.dtype)).mT.float()

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        audio = self.network.decoder(latents.mT.to(self.network.dtype))[:, 0].float()
        # An odd stride makes the decoder stop short: by 8 samples at a hop of 320.
        return F.pad(audio, (0, latents.shape[1] * self.hop_length - audio.shape[-1]))

    def encode_batch(self, clips: Sequence[torch.Tensor], hop_length: int) -> list[torch.Tensor]:
        items = [F.pad(clip[None], (0, -len(clip) % hop_length)).to(self.network.dtype) for clip in clips]
        return [latents.T.float() for latents in run_padded(self.network.encoder, items)]

    def decode_batch(self, items: Sequence[torch.Tensor], texture: float) -> list[torch.Tensor]:
        clips = run_padded(self.network.decoder, [latents.T.to(self.network.dtype) for latents in items])
        return [F.pad(clip[0].float(), (0, -clip.shape[-1] % self.hop_length)) for clip in clips]

    def decoder_module(self) -> nn.Module:
        return self.network.decoder


def _read(source: Source) -> Converted:
    config = own_config(DacConfig, source.settings("config.json"))
    return _convert(load_strictly(DacModel, config, source))


def _convert(model: DacModel) -> Converted:
    config = model.config
    weights = network_weights(model)
    for layer, quantizer in enumerate(model.quantizer.quantizers):
        # The projections are convolutions of width 1.
        weights |= {
            f"codebooks.{layer}.{name}": tensor.squeeze(2) if tensor.ndim == 3 else tensor
            for name, tensor in quantizer.state_dict().items()
        }
    fields = {
        "backbone_type": "dac",
        "backbone_config": pick_fields(config, _DAC_FIELDS),
        "sampling_rate": config.sampling_rate,
        # The `hop_length` in Descript's 16 and 24 kHz configs is that of the 44 kHz model.
        "hop_length": math.prod(config.downsampling_ratios),
        "latent_size": config.hidden_size,
        "num_codebooks": config.n_codebooks,
        "codebook_size": config.codebook_size,
    }
    return Converted(fields, weights)


DAC = Reader("transformers' DacModel (descript/dac_16khz, dac_24khz and dac_44khz)", _read, _convert)
