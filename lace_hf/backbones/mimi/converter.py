"""From transformers' `MimiModel` to the config and the weights of `MimiBackbone`."""

import re
from collections.abc import Iterator

import torch
from torch import nn
from transformers import MimiConfig, MimiModel

from ...format.bits import bit_width
from ...hub.source import Source
from ...hub.weights import load_strictly, own_config
from ..base import Geometry
from ..causal import Conv, DepthwiseUpsample
from ..converter import Converted, Reader, UnsupportedCodec, codebook_weights, pick_fields
from .backbone import MimiBackbone
from .transformer import Block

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
    weights = dict(_network(layout.encoder, "encoder", theirs))
    weights.update(_network(layout.decoder, "decoder", theirs))
    weights.update(_quantizer(theirs, config))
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
            for own, other in _BLOCK_NAMES.items():
                yield f"{name}.{own}", theirs[f"{source}.{other}"]
            yield f"{name}.qkv.weight", torch.cat([theirs[f"{source}.self_attn.{x}_proj.weight"] for x in "qkv"])


def _taps(weight: torch.Tensor, conv: Conv) -> torch.Tensor:
    """The weight of torch's convolution as that of ours, whose first tap meets the oldest input."""
    if conv.up > 1:  # (inputs, outputs, kernel), where the newest input meets the start of the kernel.
        return weight.unflatten(2, (-1, conv.up)).permute(2, 0, 3, 1).flip(0).flatten(2)
    return weight.permute(2, 1, 0).reshape(conv.weight.shape)


def _quantizer(theirs: Weights, config: MimiConfig) -> Weights:
    weights = {}
    embeds = []
    semantic = config.num_semantic_quantizers
    for stack, depth in (("semantic", semantic), ("acoustic", config.num_quantizers - semantic)):
        source = f"quantizer.{stack}_residual_vector_quantizer"
        weights[f"{stack}.0.weight"] = theirs[f"{source}.input_proj.weight"][:, :, 0]
        weights[f"{stack}.1.weight"] = theirs[f"{source}.output_proj.weight"][:, :, 0]
        for layer in range(depth):
            sums = theirs[f"{source}.layers.{layer}.codebook.embed_sum"]
            usage = theirs[f"{source}.layers.{layer}.codebook.cluster_usage"]
            embeds.append(sums.float() / usage.float().clamp(min=_LEAST_USAGE)[:, None])
    return weights | codebook_weights(embeds)


MIMI = Reader("transformers' MimiModel (kyutai/mimi)", _read, _convert)
