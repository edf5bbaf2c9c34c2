"""A backbone as a user would write it, with the kinds of tensor that no checkpoint holds."""

import torch
from torch import nn

from lace_hf import LaceCodecConfig, LaceCodecModel
from lace_hf.backbones import Backbone, EuclideanCodebook
from tests.helpers.signals import speech
from tests.helpers.tiny_models import fill_codebooks


class OwnBackbone(Backbone):
    def __init__(self, geometry, gain=4.0):
        super().__init__()
        hop, width = geometry.hop_length, geometry.latent_size
        self.encoder, self.decoder = nn.Conv1d(1, width, hop, hop), nn.ConvTranspose1d(width, 1, hop, hop)
        self.codebooks = nn.ModuleList(
            EuclideanCodebook(torch.randn(geometry.codebook_size, width)) for _ in range(geometry.num_codebooks)
        )
        self.register_buffer("gain", torch.tensor(gain), persistent=False)
        self.tilt = torch.linspace(1, 2, width)

    def encode(self, audio):
        return self.encoder(self.gain * audio[:, None]).mT * self.tilt

    def decode(self, latents):
        return self.decoder(latents.mT)[:, 0]


class Branching(OwnBackbone):
    """No trace can follow its decoder."""

    def decode(self, latents):
        return super().decode(latents) * (1 if latents.shape[1] > 10 else 2)


def own_config(backbone_type="own", **fields):
    return LaceCodecConfig(backbone_type=backbone_type, latent_size=8, num_codebooks=4, codebook_size=32, **fields)


def own_codec():
    """The backbone must be registered as "own"."""
    torch.manual_seed(0)
    codec = LaceCodecModel(own_config(backbone_config={"gain": 3.0})).eval()
    fill_codebooks([layer.embed for layer in codec.codebooks], codec.encode_latents(speech(48_000)[None, None])[0])
    return codec
