"""Kyutai's Mimi, and its converter from transformers' `MimiModel`.

It has causal convolutions and transformers around a semantic and an acoustic stack of codebooks.
"""

import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import MimiConfig, MimiModel, initialization

from ..devices import to_device
from ..format.bits import bit_width
from ..hub.source import Source
from ..hub.weights import load_strictly, own_config
from ..quantization.codebooks import EuclideanCodebook
from ..quantization.quantizer import Quantizer, Stack
from .base import CausalBackbone, Geometry, StreamingState
from .causal import Block, Chain, Conv, DepthwiseUpsample, Elu, ForCache, Residual, Transformer, ending_at
from .converter import Converted, Reader, UnsupportedCodec, codebook_weights, pick_fields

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
        width, widest = geometry.latent_size, num_filters << len(upsampling_ratios)

        def transformer() -> Transformer:
            sizes = (width, intermediate_size, num_attention_heads, head_dim, norm_eps)
            return Transformer([Block(*sizes) for _ in range(num_hidden_layers)], head_dim, sliding_window, rope_theta)

        def residuals(channels: int) -> list[Residual]:
            inner, dilations = channels // compress, [dilation_growth_rate**n for n in range(num_residual_layers)]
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
        self.semantic, self.acoustic = _projections(width, codebook_dim), _projections(width, codebook_dim)
        self.num_semantic_layers = num_semantic_quantizers
        self.loss_weights = {"reconstruction_loss": 1.0, "commitment_loss": 1 / geometry.num_codebooks}
        # No convolution reaches back further than its taps, in steps of the transformer's rate or shorter.
        convolutions = sum(len(each.weight) * each.dilation for each in self.decoder.modules() if type(each) is Conv)
        self.memory_frames = 1 + math.ceil((num_hidden_layers * sliding_window + convolutions) / _STEPS_PER_FRAME)

    @property
    def quantizer(self) -> Quantizer:
        codebooks, split = list(self.codebooks), self.num_semantic_layers
        stacks = [Stack(codebooks[:split], *self.semantic), Stack(codebooks[split:], *self.acoustic)]  # type: ignore[arg-type]
        return Quantizer(stacks)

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


Weights = dict[str, torch.Tensor]

_FIELDS = (
    "num_filters",
    "num_residual_layers",
    "upsampling_ratios",
    "kernel_size",
    "last_kernel_size",
    "residual_kernel_size",
    "dilation_growth_rate",
    "compress",
    "codebook_dim",
    "num_semantic_quantizers",
    "num_hidden_layers",
    "intermediate_size",
    "num_attention_heads",
    "head_dim",
    "sliding_window",
    "norm_eps",
)
_LIMITS = {
    "audio_channels": 1,
    "use_causal_conv": True,
    "pad_mode": "constant",
    "trim_right_ratio": 1.0,
    "use_conv_shortcut": False,
    "hidden_act": "gelu",
    "attention_bias": False,
}
_BLOCK_NAMES = {
    "attention_norm.weight": "input_layernorm.weight",
    "attention_norm.bias": "input_layernorm.bias",
    "mlp_norm.weight": "post_attention_layernorm.weight",
    "mlp_norm.bias": "post_attention_layernorm.bias",
    "out.weight": "self_attn.o_proj.weight",
    "expand.weight": "mlp.fc1.weight",
    "contract.weight": "mlp.fc2.weight",
    "attention_scale": "self_attn_layer_scale.scale",
    "mlp_scale": "mlp_layer_scale.scale",
}
# Newer versions of transformers nest each half's modules one level deeper than the published checkpoint does.
_NESTING = re.compile(r"^(?:en|de)coder\.(?!layers)|_seanet")
_LEAST_USAGE = 1e-5
_SEARCH: dict[str, object] = {
    "rate_control": "search",
    "nominal_rate": 0.8,
    "initial_penalty": 0.1,
    "max_duration": 8,
    "beam_size": 8,
}


def _read(source: Source) -> Converted:
    settings = source.settings("config.json")
    if "rope_theta" in settings:  # As transformers 4 saved it.
        settings.setdefault("rope_parameters", {"rope_type": "default", "rope_theta": settings["rope_theta"]})
    config = own_config(MimiConfig, settings)
    _check(config)
    return _convert(load_strictly(MimiModel, config, source))


def _convert(model: MimiModel) -> Converted:
    config = model.config
    _check(config)
    geometry = Geometry(
        config.sampling_rate, config.frame_size, config.hidden_size, config.num_quantizers, config.codebook_size
    )
    settings = pick_fields(config, _FIELDS) | pick_fields(config, ("rope_parameters",))["rope_parameters"]
    del settings["rope_type"]
    with torch.device("meta"):
        layout = MimiBackbone(geometry, **settings)
    theirs = {_NESTING.sub("", name): tensor for name, tensor in model.state_dict().items()}
    weights = {
        **dict(_network(layout.encoder, "encoder", theirs)),
        **dict(_network(layout.decoder, "decoder", theirs)),
        **_quantizer(theirs, config),
    }
    fields = {"backbone_type": "mimi", "backbone_config": settings, **vars(geometry), "context_seconds": 0.0}
    return Converted(fields | _default_options(geometry, config.num_semantic_quantizers), weights)


def _default_options(geometry: Geometry, semantic_layers: int) -> dict[str, object]:
    """The bitrate of eight plain layers, at which language models use Mimi."""
    layer_kbps = geometry.sampling_rate / geometry.hop_length * bit_width(geometry.codebook_size) / 1000
    bandwidth = round(min(8, geometry.num_codebooks - 1) * layer_kbps, 6)
    return _SEARCH | {"bandwidth": bandwidth, "full_rate_layers": semantic_layers}


def _check(config: MimiConfig) -> None:
    implied = {
        "num_key_value_heads": config.num_attention_heads,
        "upsample_groups": config.hidden_size,
        "vector_quantization_hidden_dimension": config.codebook_dim,
        "frame_rate": config.sampling_rate / config.frame_size,
    }
    for name, value in (_LIMITS | implied).items():
        if getattr(config, name) != value:
            raise UnsupportedCodec(f"This Mimi has {name}={getattr(config, name)}, where Kyutai's has {value}.")
    if config.codebook_dim == config.hidden_size or dict(config.rope_parameters or {}).get("rope_type") != "default":
        raise UnsupportedCodec("This Mimi lacks the projections around its codebooks, or scales its positions.")


def _network(ours: nn.Module, half: str, theirs: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Our modules run in the same order as theirs, so they pair up by kind and order."""
    seanet = [name.removesuffix(".weight") for name in theirs if re.fullmatch(rf"{half}\.layers.*conv\.weight", name)]
    if not seanet:
        raise UnsupportedCodec(f"This Mimi has no {half}.")
    convs = iter([*seanet, "downsample.conv"])
    blocks = (f"{half}_transformer.layers.{index}" for index in range(len(theirs)))
    for name, module in ours.named_modules(prefix=half):
        if isinstance(module, Conv):
            source = next(convs)
            yield f"{name}.weight", _taps(theirs[f"{source}.weight"], module)
            if module.bias is not None:
                yield f"{name}.bias", theirs[f"{source}.bias"]
        elif isinstance(module, DepthwiseUpsample):
            yield f"{name}.weight", theirs["upsample.conv.weight"][:, 0].T.unflatten(0, (2, -1)).flip(0)
        elif isinstance(module, Block):
            source = next(blocks)
            yield from ((f"{name}.{own}", theirs[f"{source}.{other}"]) for own, other in _BLOCK_NAMES.items())
            yield f"{name}.qkv.weight", torch.cat([theirs[f"{source}.self_attn.{x}_proj.weight"] for x in "qkv"])


def _taps(weight: torch.Tensor, conv: Conv) -> torch.Tensor:
    """The weight of torch's convolution as that of ours, whose first tap meets the oldest input."""
    if conv.up > 1:  # (inputs, outputs, kernel), where the newest input meets the start of the kernel.
        return weight.unflatten(2, (-1, conv.up)).permute(2, 0, 3, 1).flip(0).flatten(2)
    return weight.permute(2, 1, 0).reshape(conv.weight.shape)


def _quantizer(theirs: Weights, config: MimiConfig) -> Weights:
    weights, embeds, semantic = {}, [], config.num_semantic_quantizers
    for stack, depth in (("semantic", semantic), ("acoustic", config.num_quantizers - semantic)):
        source = f"quantizer.{stack}_residual_vector_quantizer"
        weights[f"{stack}.0.weight"] = theirs[f"{source}.input_proj.weight"][:, :, 0]
        weights[f"{stack}.1.weight"] = theirs[f"{source}.output_proj.weight"][:, :, 0]
        for layer in range(depth):
            sums, usage = (theirs[f"{source}.layers.{layer}.codebook.{x}"] for x in ("embed_sum", "cluster_usage"))
            embeds.append(sums.float() / usage.float().clamp(min=_LEAST_USAGE)[:, None])
    return weights | codebook_weights(embeds)


MIMI = Reader("transformers' MimiModel (kyutai/mimi)", _read, _convert)
