"""X-Codec and the Higgs audio tokenizer, with their converters.

They are transformers' own models, with our codebooks in place of their quantizer. Their latents join those of a DAC
encoder with the features of a frozen speech model, such as HuBERT.
"""

import json
from typing import Any, ClassVar, Self

import torch
import transformers
from torch import nn

from ..hub.source import Source
from ..hub.weights import load_strictly, own_config, own_fields
from ..quantization.codebooks import Codebook, EuclideanCodebook, ProjectedEuclideanCodebook
from ..utils import check_names, needs_extra
from .base import Backbone, Geometry
from .converter import Converted, Reader, codebook_weights, network_weights

# DAC's config would derive the last two from the others, and here they are set apart.
_ACOUSTIC_FIELDS = (
    "encoder_hidden_size",
    "decoder_hidden_size",
    "downsampling_ratios",
    "upsampling_ratios",
    "hidden_size",
)
_SPEECH_MODELS = ("hubert", "wavlm", "wav2vec2")
_HIGGS_NAMES = {
    "in_proj.weight": "project_in.weight",
    "in_proj.bias": "project_in.bias",
    "codebook.weight": "codebook.embed",
    "out_proj.weight": "project_out.weight",
    "out_proj.bias": "project_out.bias",
}


class XcodecBackbone(Backbone):
    """The arguments are the fields of `XcodecConfig`, with its two sub-configs as dicts."""

    is_plain_torch = False
    unused_modules: ClassVar = ("quantizer", "decoder_semantic", "fc1")
    """Those of transformers' model that are not kept. The last two served only its first training."""

    def __init__(self, geometry: Geometry, **network: Any) -> None:
        super().__init__()
        check_names(network, own_fields(self.network_class().config_class), "backbone_config key")
        # A bandwidth of zero builds no codebooks.
        config = self.network_config(network | {"target_bandwidths": [0]})
        geometry.expect(sampling_rate=config.sample_rate, hop_length=config.hop_length, latent_size=config.hidden_size)
        self.network = self.network_class()(config)
        for name in self.unused_modules:
            delattr(self.network, name)
        self.network.quantizer = _NoQuantizer()
        self.codebooks = nn.ModuleList(self._codebook(geometry) for _ in range(geometry.num_codebooks))
        self.train()

    @staticmethod
    def network_class() -> Any:
        """The model in transformers. It is imported only when it is needed."""
        return transformers.XcodecModel

    @classmethod
    def network_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """What describes the network, out of a config as a dict. Other keys, at any depth, could fetch code."""
        acoustic = settings.get("acoustic_model_config") or {}
        semantic = settings.get("semantic_model_config") or {}
        kind = semantic.get("model_type", "hubert")
        check_names([acoustic.get("model_type", "dac")], ["dac"], "acoustic model")
        check_names([kind], _SPEECH_MODELS, "semantic model")
        semantic_fields = own_fields(transformers.CONFIG_MAPPING[kind])
        return _only(settings, own_fields(cls.network_class().config_class)) | {
            "acoustic_model_config": {"model_type": "dac", **_only(acoustic, _ACOUSTIC_FIELDS)},
            "semantic_model_config": {"model_type": kind, **_only(semantic, semantic_fields)},
        }

    @classmethod
    def network_config(cls, settings: dict[str, Any]) -> Any:
        """The config of transformers' model, from `network_settings` alone."""
        return own_config(cls.network_class().config_class, cls.network_settings(settings))

    def encode(self, audio: torch.Tensor) -> torch.Tensor:
        return self.network.encode(audio[:, None].to(self.network.dtype), return_dict=False).mT.float()

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return self.network.decode(latents.mT.to(self.network.dtype), return_dict=False)[:, 0].float()

    def decoder_module(self) -> nn.Module:
        return nn.ModuleList([self.network.fc2, self.network.acoustic_decoder])

    def use_attention(self, implementation: str) -> None:
        if self.network.semantic_model.config.model_type != "wavlm":  # It has only its own eager attention.
            self.network.semantic_model.set_attn_implementation(implementation)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of all but the speech model, which would otherwise mask its input and drop whole layers."""
        super().train(mode)
        self.network.semantic_model.eval().requires_grad_(False)
        return self

    def _codebook(self, geometry: Geometry) -> Codebook:
        return EuclideanCodebook(torch.zeros(geometry.codebook_size, geometry.latent_size))


class HiggsBackbone(XcodecBackbone):
    """The same for `HiggsAudioV2TokenizerConfig`. It resamples for its speech model, and projects in each layer."""

    @staticmethod
    def network_class() -> Any:
        with needs_extra("train"):
            import torchaudio  # noqa: F401 (transformers' model resamples with it)
        return transformers.HiggsAudioV2TokenizerModel

    def _codebook(self, geometry: Geometry) -> Codebook:
        return ProjectedEuclideanCodebook(
            geometry.codebook_size, geometry.latent_size, self.network.config.codebook_dim
        )


class _NoQuantizer(nn.Module):
    """Makes the model's `encode` give latents and its `decode` take them. It swaps their first two axes, as codes'."""

    def encode(self, latents: torch.Tensor, bandwidth: float | None = None) -> torch.Tensor:
        return latents.transpose(0, 1)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return latents.transpose(0, 1)


def _only(settings: dict[str, Any], names: list[str] | tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in names}


def _load(backbone: type[XcodecBackbone], source: Source) -> Any:
    return load_strictly(backbone.network_class(), backbone.network_config(source.settings("config.json")), source)


def _convert_xcodec(model: Any) -> Converted:
    codebooks = codebook_weights([layer.codebook.embed for layer in model.quantizer.quantizers])
    return _converted(model, "xcodec", XcodecBackbone, codebooks)


def _convert_higgs(model: Any) -> Converted:
    codebooks = {
        f"codebooks.{index}.{ours}": layer.state_dict()[theirs]
        for index, layer in enumerate(model.quantizer.quantizers)
        for ours, theirs in _HIGGS_NAMES.items()
    }
    return _converted(model, "higgs", HiggsBackbone, codebooks)


def _converted(model: Any, name: str, backbone: type[XcodecBackbone], codebooks: dict[str, Any]) -> Converted:
    config = model.config
    settings = backbone.network_settings(json.loads(config.to_json_string(use_diff=False)))
    del settings["target_bandwidths"], settings["codebook_size"]
    fields = {
        "backbone_type": name,
        "backbone_config": settings,
        "sampling_rate": config.sample_rate,
        "hop_length": config.hop_length,
        "latent_size": config.hidden_size,
        "num_codebooks": config.num_quantizers,
        "codebook_size": config.codebook_size,
    }
    return Converted(fields, network_weights(model, backbone.unused_modules) | codebooks)


XCODEC = Reader(
    "transformers' XcodecModel (hf-audio/xcodec-hubert-librispeech and its siblings)",
    lambda source: _convert_xcodec(_load(XcodecBackbone, source)),
    _convert_xcodec,
)
HIGGS = Reader(
    "transformers' HiggsAudioV2TokenizerModel (eustlb/higgs-audio-v2-tokenizer)",
    lambda source: _convert_higgs(_load(HiggsBackbone, source)),
    _convert_higgs,
)
