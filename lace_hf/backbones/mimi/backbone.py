"""Causal convolutions and transformers around a semantic and an acoustic stack of codebooks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import initialization

from ...devices import to_device
from ...quantization.codebooks import EuclideanCodebook
from ...quantization.quantizer import Quantizer, Stack
from ..base import CausalBackbone, Geometry, StreamingState
from ..causal import Chain, Conv, DepthwiseUpsample, Elu, ForCache, Residual, ending_at
from .transformer import Block, Transformer

# The transformers run at this many steps to a frame.
_STEPS_PER_FRAME = 2
# A network takes this many frames at once, and its outermost stages, whose signals are longest, this many.
_PIECE_FRAMES = 128
_OUTER_PIECE_FRAMES = 8
_OUTER_STAGES = 2


class MimiBackbone(CausalBackbone):
    """The arguments are those of `MimiConfig`."""

    is_plain_torch = False
    depends_on_level = True
    stacks_state = True

    def __init__(
        self,
        geometry: Geometry,
        num_filters: int = 64,
        num_residual_layers: int = 1,
        upsampling_ratios: Sequence[int] = (8, 6, 5, 4),
        kernel_size: int = 7,
        last_kernel_size: int = 3,
        residual_kernel_size: int = 3,
        dilation_growth_rate: int = 2,
        compress: int = 2,
        codebook_dim: int = 256,
        num_semantic_quantizers: int = 1,
        num_hidden_layers: int = 8,
        intermediate_size: int = 2048,
        num_attention_heads: int = 8,
        head_dim: int = 64,
        sliding_window: int = 250,
        rope_theta: float = 10_000.0,
        norm_eps: float = 1e-5,
    ) -> None:
        super().__init__()
        geometry.expect(hop_length=_STEPS_PER_FRAME * math.prod(upsampling_ratios))
        if not 0 < num_semantic_quantizers < geometry.num_codebooks:
            raise ValueError("Mimi needs at least one semantic and one acoustic layer.")
        width = geometry.latent_size
        widest = num_filters << len(upsampling_ratios)

        def transformer() -> Transformer:
            sizes = (width, intermediate_size, num_attention_heads, head_dim, norm_eps)
            return Transformer([Block(*sizes) for _ in range(num_hidden_layers)], head_dim, sliding_window, rope_theta)

        def residuals(channels: int) -> list[Residual]:
            inner = channels // compress
            dilations = [dilation_growth_rate**n for n in range(num_residual_layers)]
            wide = [Conv(channels, inner, residual_kernel_size, dilation=dilation) for dilation in dilations]
            return [Residual([Elu(), conv, Elu(), Conv(inner, channels, 1)]) for conv in wide]

        # From the samples inwards: each stage's outer width, and the factor between its two rates.
        stages = [(num_filters << index, ratio) for index, ratio in enumerate(reversed(upsampling_ratios))]
        down = [Chain([*residuals(n), Elu(), Conv(n, 2 * n, 2, down=ratio)]) for n, ratio in stages]
        up = [Chain([Elu(), Conv(2 * n, n, 2, up=ratio), *residuals(n)]) for n, ratio in stages]
        outer_samples = _OUTER_PIECE_FRAMES * geometry.hop_length
        outer_steps = outer_samples // math.prod(upsampling_ratios[-_OUTER_STAGES:])
        encoder = [
            ForCache([Conv(1, num_filters, kernel_size), *down[:_OUTER_STAGES]], outer_samples),
            *down[_OUTER_STAGES:],
            Elu(),
            Conv(widest, width, last_kernel_size),
            transformer(),
            Conv(width, width, 2, down=_STEPS_PER_FRAME, bias=False, holds_edges=True),
        ]
        to_features = Chain([DepthwiseUpsample(width, _STEPS_PER_FRAME), transformer()])
        to_audio = [
            Conv(width, widest, kernel_size),
            *reversed(up[_OUTER_STAGES:]),
            ForCache([*reversed(up[:_OUTER_STAGES]), Elu(), Conv(num_filters, 1, last_kernel_size)], outer_steps),
        ]
        self.encoder = Chain(encoder, _PIECE_FRAMES * geometry.hop_length)
        self.decoder = Chain([to_features, Chain(to_audio)], _PIECE_FRAMES)

        shape = (geometry.codebook_size, codebook_dim)
        self.codebooks = nn.ModuleList(EuclideanCodebook(torch.zeros(shape)) for _ in range(geometry.num_codebooks))
        self.semantic = _projections(width, codebook_dim)
        self.acoustic = _projections(width, codebook_dim)
        self.num_semantic_layers = num_semantic_quantizers
        self.loss_weights = {"reconstruction_loss": 1.0, "commitment_loss": 1 / geometry.num_codebooks}
        # No convolution reaches back further than its taps, in steps of the transformer's rate or shorter.
        convolutions = sum(len(each.weight) * each.dilation for each in self.decoder.modules() if type(each) is Conv)
        self.memory_frames = 1 + math.ceil((num_hidden_layers * sliding_window + convolutions) / _STEPS_PER_FRAME)

    @property
    def quantizer(self) -> Quantizer:
        codebooks: list[Any] = list(self.codebooks)
        semantic = Stack(codebooks[: self.num_semantic_layers], *self.semantic)
        acoustic = Stack(codebooks[self.num_semantic_layers :], *self.acoustic)
        return Quantizer([semantic, acoustic])

    def encode_next(self, audio: torch.Tensor, state: StreamingState) -> torch.Tensor:
        return self.encoder(audio[:, :, None].to(self._dtype), state).float()

    def decode_next(self, latents: torch.Tensor, state: StreamingState) -> torch.Tensor:
        return self.decoder(latents.to(self._dtype), state)[:, :, 0].float()

    def encode_batch(self, clips: Sequence[torch.Tensor], hop_length: int) -> list[torch.Tensor]:
        lengths = to_device(torch.tensor(list(map(len, clips))), clips[0].device)
        latents = self.encode_next(pad_sequence(list(clips), batch_first=True), ending_at(self.encoder, lengths))
        return [row[: -(-len(clip) // hop_length)] for row, clip in zip(latents, clips, strict=True)]

    def decoder_features(self, latents: torch.Tensor) -> torch.Tensor:
        """The output of the decoder's transformer, from which its convolutions make the audio."""
        return self.decoder[0](latents.to(self._dtype), {}).float()

    def use_attention(self, implementation: str) -> None:
        for module in self.modules():
            if isinstance(module, Block):
                module.is_eager = implementation == "eager"

    def init_module(self, module: nn.Module) -> None:
        if isinstance(module, Conv):
            initialization.normal_(module.weight, std=module.weight[..., 0].numel() ** -0.5)
            if module.bias is not None:
                initialization.zeros_(module.bias)
        elif isinstance(module, DepthwiseUpsample):
            initialization.constant_(module.weight, 0.5)
        elif isinstance(module, Block):
            initialization.constant_(module.attention_scale, 0.01)
            initialization.constant_(module.mlp_scale, 0.01)

    @property
    def _dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype


class _Projection(nn.Linear):
    """Computes in float32, as the codebooks do."""

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return F.linear(vectors, self.weight.float())


def _projections(width: int, codebook_dim: int) -> nn.ModuleList:
    """Into a stack, and out of it."""
    return nn.ModuleList([_Projection(width, codebook_dim, bias=False), _Projection(codebook_dim, width, bias=False)])
