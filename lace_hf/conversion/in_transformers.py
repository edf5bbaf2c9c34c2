"""transformers' `DacModel` and `EncodecModel`."""

import math
import pickle
from typing import Any, TypeVar

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import DacConfig, DacModel, EncodecConfig, EncodecModel, PreTrainedConfig, PreTrainedModel

from ..backbones.seanet import NETWORK_FIELDS
from .source import SUPPORTED, Converted, Source

_DAC_FIELDS = ("encoder_hidden_size", "decoder_hidden_size", "downsampling_ratios", "codebook_dim")
_ENCODEC_LIMITS = {"audio_channels": 1, "normalize": False, "chunk_length_s": None, "norm_type": "weight_norm"}

Model = TypeVar("Model", bound=PreTrainedModel)


def load_model(source: Source) -> DacModel | EncodecModel:
    """The transformers codec in `source`."""
    settings = source.settings("config.json")
    kind = settings.get("model_type")
    if kind == "dac":
        return load_strictly(DacModel, own_config(DacConfig, settings), source)
    if kind == "encodec":
        config = own_config(EncodecConfig, settings)
        _check_encodec(config)
        return load_strictly(EncodecModel, config, source)
    if kind == "lace_codec":
        raise ValueError(f"{source} is a LACE codec already. Load it with from_pretrained.")
    raise ValueError(f"{source} is a {kind!r} model. {SUPPORTED}")


def own_config(config_class: type[PreTrainedConfig], settings: dict[str, Any]) -> Any:
    """A config from the fields that its class declares. Others, such as `attn_implementation`, can fetch code."""
    try:
        return config_class(**{name: settings[name] for name in config_class.__annotations__.keys() & settings.keys()})
    except StrictDataclassError as error:
        raise ValueError(f"Bad config.json: {' '.join(str(error).split())}") from error


def load_strictly(model_class: type[Model], config: PreTrainedConfig, source: Source) -> Model:
    """Load in float32, and raise where `from_pretrained` would log and fill in random weights."""
    try:
        loaded: Any = model_class.from_pretrained(
            source.transformers_folder(),
            config=config,
            dtype=torch.float32,
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(f"The weights of {source} are damaged, incomplete or a Git LFS pointer: {error}") from error
    model, report = loaded
    for kind in ("missing", "unexpected", "mismatched"):
        if keys := sorted(map(str, report[f"{kind}_keys"])):
            raise ValueError(f"The weights of {source} do not fit its config: {len(keys)} {kind}, such as {keys[0]}.")
    return model


def convert_model(model: object) -> Converted:
    """The config and weights of a live model."""
    if isinstance(model, DacModel):
        return _convert_dac(model)
    if isinstance(model, EncodecModel):
        return _convert_encodec(model)
    raise ValueError(f"Cannot make a LACE codec from a {type(model).__name__}. {SUPPORTED}")


def codebook_weights(embeds: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """The state of `EuclideanCodebook` layers with these codewords.

    Stored counts belong to another batch size, and may be zero. Even usage keeps every codeword alive and steady.
    """
    weights = {f"codebooks.{layer}.embed": embed for layer, embed in enumerate(embeds)}
    return weights | {f"codebooks.{layer}.usage": torch.ones(len(embed)) for layer, embed in enumerate(embeds)}


def _convert_dac(model: DacModel) -> Converted:
    config, weights = model.config, _network_weights(model)
    for layer, quantizer in enumerate(model.quantizer.quantizers):
        # The projections are convolutions of width 1.
        weights |= {
            f"codebooks.{layer}.{name}": tensor.squeeze(2) if tensor.ndim == 3 else tensor
            for name, tensor in quantizer.state_dict().items()
        }
    fields = {
        "backbone_type": "dac",
        "backbone_config": _pick(config, _DAC_FIELDS),
        "sampling_rate": config.sampling_rate,
        # The `hop_length` in Descript's 16 and 24 kHz configs is that of the 44 kHz model.
        "hop_length": math.prod(config.downsampling_ratios),
        "latent_size": config.hidden_size,
        "num_codebooks": config.n_codebooks,
        "codebook_size": config.codebook_size,
    }
    return Converted(fields, weights)


def _convert_encodec(model: EncodecModel) -> Converted:
    config = model.config
    _check_encodec(config)
    embeds = [layer.get_buffer("codebook.embed") for layer in model.quantizer.layers]
    fields = {
        "backbone_type": "seanet",
        "backbone_config": {"activation": "elu", **_pick(config, NETWORK_FIELDS)},
        "sampling_rate": config.sampling_rate,
        "hop_length": config.hop_length,
        "latent_size": config.hidden_size,
        "num_codebooks": len(embeds),
        "codebook_size": config.codebook_size,
    }
    return Converted(fields, _network_weights(model) | codebook_weights(embeds))


def _check_encodec(config: EncodecConfig) -> None:
    for name, value in _ENCODEC_LIMITS.items():
        if getattr(config, name) != value:
            raise ValueError(f"This EnCodec has {name}={getattr(config, name)}, as the 48 kHz one does. {SUPPORTED}")


def _network_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    return {
        f"network.{name}": tensor for name, tensor in model.state_dict().items() if not name.startswith("quantizer")
    }


def _pick(config: PreTrainedConfig, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(config, name) for name in names}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
