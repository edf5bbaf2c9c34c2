"""ESPnet's DAC, EnCodec and SoundStream, and the LACE checkpoints that the paper's authors fine-tuned from them.

All three are one SEANet with a nearest-neighbour RVQ. What ESPnet calls DAC differs in its activation alone.
"""

import math
import pickle
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import torch

from ..backbones import Geometry
from ..backbones.seanet import SeanetBackbone
from ..hub.source import Source
from ..quantization.paper import TABLE_1_ROWS
from .reader import Converted, Reader, UnsupportedCodec, codebook_weights

_LACE_SETTINGS = "lace_model.yaml"

# ESPnet's name, its default there, and the name in `EncodecConfig`.
_NETWORK = [
    ("encdec_n_filters", 32, "num_filters"),
    ("encdec_n_residual_layers", 1, "num_residual_layers"),
    ("encdec_ratios", [8, 5, 4, 2], "upsampling_ratios"),
    ("encdec_kernel_size", 7, "kernel_size"),
    ("encdec_last_kernel_size", 7, "last_kernel_size"),
    ("encdec_residual_kernel_size", 7, "residual_kernel_size"),
    ("encdec_dilation_base", 2, "dilation_growth_rate"),
    ("encdec_causal", False, "use_causal_conv"),
    ("encdec_pad_mode", "reflect", "pad_mode"),
    ("encdec_compress", 2, "compress"),
    ("encdec_lstm", 2, "num_lstm_layers"),
]
_RENAMES = [
    (r"^(encoder|decoder)\.model\.", r"network.\1.layers."),
    (r"\.(conv\.conv|convtr\.convtr)\.", ".conv."),
    (r"\.weight_g$", ".parametrizations.weight.original0"),
    (r"\.weight_v$", ".parametrizations.weight.original1"),
]
_CODEBOOK = re.compile(r"quantizer\.(?:vq|rvq\.vq\.rvq)\.layers\.(\d+)\._codebook\.(\w+)")


def _read(source: Source) -> Converted:
    meta = source.settings("meta.yaml")
    if (base := _base_of_lace_checkpoint(source, meta)) is None:
        fields = _config_fields(source, meta)
    else:
        fields = _config_fields(base, base.settings("meta.yaml")) | dict(TABLE_1_ROWS["dp+lace"])

    weights, embeds = {}, {}
    for name, tensor in read_part(source, "generator").items():
        if match := _CODEBOOK.fullmatch(name):
            if match[2] == "embed":
                embeds[int(match[1])] = tensor
            continue
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    weights |= codebook_weights([embeds[layer] for layer in sorted(embeds)])
    if not any(name.endswith(".alpha") for name in weights):
        weights |= _unsaved_alphas(fields)
    return Converted(fields, weights)


def read_part(source: Source, part: str) -> dict[str, torch.Tensor]:
    """The tensors of the `"generator"` or the `"discriminator"`, in their stored order and without that prefix."""
    name = _entry(source, source.settings("meta.yaml"), "files", "model_file")
    try:
        stored = torch.load(source.file(name), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{name} of {source} is damaged or holds more than tensors, and opening it could run code. "
            "If you trust it, load it yourself and save its state dict alone."
        ) from error
    except (RuntimeError, EOFError) as error:
        raise ValueError(f"{name} of {source} is damaged: {error}") from error
    prefix = re.compile(rf"(?:model\.)?codec\.{part}\.")
    state = stored.get("state_dict", stored)
    return {key[match.end() :]: tensor for key, tensor in state.items() if (match := prefix.match(key))}


def _config_fields(source: Source, meta: dict[str, Any]) -> dict[str, Any]:
    training = source.settings(_entry(source, meta, "yaml_files", "train_config"))
    kind, codec = training.get("codec"), training.get("codec_conf") or {}
    if kind not in ("dac", "encodec", "soundstream"):
        raise UnsupportedCodec(f"{source} is an ESPnet model whose codec is {kind!r}.")
    params = codec.get("generator_params") or {}
    latent_size = params.get("hidden_dim", 128)
    # Older DAC files store nothing for Snake, so only the config can tell them from the other two.
    activation = params.get("encdec_activation", "Snake" if kind == "dac" else "ELU")
    codebook_dim = params.get("codebook_dim", 8) if kind == "dac" else 512
    unsupported = {
        f"the activation {activation}": activation not in ("ELU", "Snake"),
        "an ELU whose alpha is not 1": activation == "ELU"
        and (params.get("encdec_activation_params") or {}).get("alpha", 1) != 1,
        "more than one channel": params.get("encdec_channels", 1) != 1,
        "a norm other than weight_norm": params.get("encdec_norm", "weight_norm") != "weight_norm",
        "no LSTM": params.get("encdec_lstm", 2) == 0,
        "a final activation": params.get("decoder_final_activation") is not None,
        "projections around its codebooks": codebook_dim != latent_size,
    }
    for feature, is_present in unsupported.items():
        if is_present:
            raise UnsupportedCodec(f"{source} has {feature}, which is not supported.")
    network = {ours: params.get(theirs, default) for theirs, default, ours in _NETWORK}
    network["use_conv_shortcut"] = not params.get("encdec_true_skip", False)
    network["trim_right_ratio"] = float(params.get("decoder_trim_right_ratio", 1.0))
    return {
        "backbone_type": "seanet",
        "backbone_config": {"activation": activation.lower(), **network},
        "sampling_rate": codec.get("sampling_rate", 24_000),
        "hop_length": math.prod(network["upsampling_ratios"]),
        "latent_size": latent_size,
        "num_codebooks": params.get("quantizer_n_q", 8),
        "codebook_size": params.get("quantizer_bins", 1024),
    }


def _unsaved_alphas(fields: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Until October 2025, ESPnet's Snake had a constant α of 1."""
    geometry = Geometry(fields["sampling_rate"], fields["hop_length"], fields["latent_size"], 1, 1)
    with torch.device("meta"):
        names = SeanetBackbone(geometry, **fields["backbone_config"]).state_dict()
    return {name: torch.ones(1, 1, 1) for name in names if name.endswith(".alpha")}


def _base_of_lace_checkpoint(source: Source, meta: dict[str, Any]) -> Source | None:
    """The authors' checkpoints hold no architecture. They name the model that they were fine-tuned from."""
    if (name := _lace_settings(source, meta)) is None:
        return None
    tag = next(_values_named("pretrained_model_tag", source.settings(name)), None)
    if tag is None:
        raise ValueError(f"{name} of {source} has no pretrained_model_tag to name its base model.")
    return source.related(tag)


def _lace_settings(source: Source, meta: dict[str, Any]) -> str | None:
    """Where lace_model.yaml lies, which is as a rule beside the weights. None for a plain ESPnet model."""
    listed = meta.get("yaml_files") or {}
    for name in map(str, listed.values()):
        if name.endswith(_LACE_SETTINGS):
            return name
    if "train_config" in listed:
        return None
    beside = str(PurePosixPath(_entry(source, meta, "files", "model_file")).parent / _LACE_SETTINGS)
    return next(filter(source.has, (beside, _LACE_SETTINGS)), beside)


def _values_named(key: str, settings: dict[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _values_named(key, value)
        elif name == key and value:
            yield str(value)


def _entry(source: Source, meta: dict[str, Any], section: str, key: str) -> str:
    if key not in (meta.get(section) or {}):
        raise UnsupportedCodec(f"meta.yaml of {source} has no {section}.{key}.")
    return str(meta[section][key])


ESPNET = Reader(
    "ESPnet's DAC, EnCodec and SoundStream (espnet/libritts_dac_24k, libritts_encodec_24k and "
    "libritts_soundstream24k), and ESPnet3's LACE checkpoints",
    _read,
)
