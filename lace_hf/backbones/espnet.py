"""ESPnet's DAC, EnCodec and SoundStream, and the LACE checkpoints that the paper's authors fine-tuned from them.

All three are one SEANet with a nearest-neighbour RVQ. What ESPnet calls DAC differs in its activation alone.
"""

import math
import pickle
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from ..hub.source import Source
from ..quantization import paper
from ..quantization.options import MAX_DURATION
from .base import Geometry
from .converter import Converted, Reader, UnsupportedCodec, codebook_weights
from .seanet import SeanetBackbone

_LACE_SETTINGS = "lace_model.yaml"
# The authors' names of compression models and of their parameters, and ours.
_SEGMENTERS = {"dp_segmentation": "dp", "cosine_similarity": "cosine", "density_peak": "density"}
_NO_COMPRESSION = ("identity", "none")
_PARAMETERS = {
    "max_span": "max_duration",
    "max_tokens_per_group": "max_duration",
    "k": "density_neighbors",
    "beta": "density_penalty",
}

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
    model = _model_settings(source)
    if base := _base_model(source, model):
        fields = _config_fields(base, _model_settings(base))
    else:
        fields = _config_fields(source, model)
    if "compression_model" in model or base:
        fields |= _lace_options(source, model.get("compression_model") or {})

    weights = _weights(source)
    if not any(name.endswith(".alpha") for name in weights):
        weights |= _unsaved_alphas(fields)
    return Converted(fields, weights)


def read_part(source: Source, part: str) -> dict[str, torch.Tensor]:
    """The tensors of the `"generator"` or the `"discriminator"`, in their stored order and without that prefix."""
    name = _weights_name(source)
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


def _weights(source: Source) -> dict[str, torch.Tensor]:
    """The generator's, under the names that `SeanetBackbone` gives them."""
    weights = {}
    embeds = {}
    for name, tensor in read_part(source, "generator").items():
        if match := _CODEBOOK.fullmatch(name):
            if match[2] == "embed":
                embeds[int(match[1])] = tensor
            continue
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    return weights | codebook_weights([embeds[layer] for layer in sorted(embeds)])


def _config_fields(source: Source, model: dict[str, Any]) -> dict[str, Any]:
    kind = model.get("codec")
    codec = model.get("codec_conf") or {}
    if kind not in ("dac", "encodec", "soundstream"):
        raise UnsupportedCodec(f"{source} is an ESPnet model whose codec is {kind!r}.")
    params = codec.get("generator_params") or {}
    latent_size = params.get("hidden_dim", 128)
    # Older DAC files store nothing for Snake, so only the config can tell them from the other two.
    activation = params.get("encdec_activation", "Snake" if kind == "dac" else "ELU")
    codebook_dim = params.get("codebook_dim", 8) if kind == "dac" else 512
    elu_alpha = (params.get("encdec_activation_params") or {}).get("alpha", 1)
    unsupported = {
        f"the activation {activation}": activation not in ("ELU", "Snake"),
        "an ELU whose alpha is not 1": activation == "ELU" and elu_alpha != 1,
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


def _lace_options(source: Source, compression: dict[str, Any]) -> dict[str, Any]:
    """The segmenter that a checkpoint was tuned with, at the paper's rate or the nearest that its segments allow."""
    name = compression.get("name", "dp_segmentation")
    params = compression.get("params") or {}
    if name in _NO_COMPRESSION:
        return {"compression_rate": 1.0}
    if name not in _SEGMENTERS or params.keys() - _PARAMETERS.keys():
        raise UnsupportedCodec(f"{source} has the compression model {name} with {params}, which is not supported.")
    options = paper.TABLE_1_ROWS[f"{_SEGMENTERS[name]}+lace"] | {_PARAMETERS[key]: params[key] for key in params}
    # Their None sets no limit.
    longest = min(options.get("max_duration", paper.MAX_DURATION) or MAX_DURATION, MAX_DURATION)
    return options | {"max_duration": longest, "compression_rate": max(options["compression_rate"], 1 / longest)}


def _base_model(source: Source, model: dict[str, Any]) -> Source | None:
    """A checkpoint that the authors' recipe fine-tuned holds no architecture. It names the model that it began as."""
    if tag := model.get("pretrained_model_tag"):
        return source.related(str(tag))
    folder = model.get("pretrained_model_dir")
    if not folder:
        return None
    if not (source.folder and Path(folder).is_dir()):
        raise FileNotFoundError(
            f"{source} takes its architecture from the folder {folder}, on the machine where it was trained. "
            f"In a local copy, set pretrained_model_dir in {_LACE_SETTINGS} to where that model is."
        )
    return source.related(folder)


def _model_settings(source: Source) -> dict[str, Any]:
    """The settings that build the model. ESPnet2 has them at the top of a file, and ESPnet3 under `model`."""
    settings = source.settings(_settings_name(source))
    return dict(settings["model"]) if isinstance(settings.get("model"), dict) else settings


def _settings_name(source: Source) -> str:
    listed = {key: str(name) for key, name in (source.settings("meta.yaml").get("yaml_files") or {}).items()}
    for name in listed.values():
        if name.endswith(_LACE_SETTINGS):
            return name
    if "train_config" in listed:
        return listed["train_config"]
    # The authors' run writes its own settings beside its weights, and they need not be listed.
    beside = str(PurePosixPath(_weights_name(source)).parent / _LACE_SETTINGS)
    return next(filter(source.has, (beside, _LACE_SETTINGS)), listed.get("training_config", beside))


def _weights_name(source: Source) -> str:
    name = (source.settings("meta.yaml").get("files") or {}).get("model_file")
    if not name:
        raise UnsupportedCodec(f"meta.yaml of {source} has no files.model_file.")
    return str(name)


ESPNET = Reader(
    "ESPnet's DAC, EnCodec and SoundStream (espnet/libritts_dac_24k, libritts_encodec_24k and "
    "libritts_soundstream24k), and ESPnet3's LACE checkpoints",
    _read,
)
