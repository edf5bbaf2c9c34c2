"""The codec's configuration."""

import copy
import inspect
import os
from dataclasses import fields
from typing import Any, ClassVar

import torch
from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from ..backbones import BUILT_IN, Geometry, find_backbone
from ..hub.auto import InstalledCode, auto_map, write_loader
from ..hub.weights import own_fields
from ..migrations import upgrade_options, with_one_control
from ..quantization import paper
from ..quantization.bitrate import Sizes
from ..quantization.options import (
    CONTROL_NAMES,
    MAX_FRAMES,
    OPTION_NAMES,
    OptionFields,
    Options,
    Overrides,
    check_count,
)
from ..quantization.resolution import DEFAULT_RATE, VBR_FIELDS, Assignments, Fields, merge, resolve
from ..utils import check_names
from .feature_extraction_lace import LaceFeatureExtractor
from .outputs import LaceCodecOutput

_AUTO_CLASSES = {
    "AutoConfig": "LaceCodecConfig",
    "AutoModel": "LaceCodecModel",
    "AutoModelForAudioTokenization": "LaceCodecModel",
    "AutoFeatureExtractor": "LaceFeatureExtractor",
}


@strict
class LaceCodecConfig(InstalledCode, PreTrainedConfig, OptionFields):
    """The architecture of a `LaceCodecModel`, and its default options.

    Each option of docs/reference/options.md is a field too, and setting one does what its keyword would do in a call.
    For `num_quantizers`, None means all the layers. Unlike a call, the constructor takes several controls, which is the
    form that 0.2 stored: `bandwidth` is then in force, or else `threshold`.

    Args:
        backbone_type: The encoder, codebooks and decoder: a built-in name, or one from `register_backbone`.
        backbone_config: Keyword arguments of that backbone.
        sampling_rate: Samples per second.
        hop_length: Samples per frame.
        latent_size: The width of a frame's latent.
        num_codebooks: The layers that the model has.
        codebook_size: Codewords per layer.
        window_seconds: Longer audio is coded window by window. None codes it in one pass.
        context_seconds: The audio that the networks see on each side of a window. A causal backbone needs none.
        texture: How much of the grain of noise a spectral decoder adds, from 0 to 1. It changes neither the tokens nor
            the fingerprint.
        vbr_max_duration, vbr_full_rate_layers: Under `vbr`, these replace the model's own two options, where a pause
            would otherwise cost too much. Setting an option sets its twin here too.
        codebook_decay: The decay per training step of moving-average codebooks.
        base_model: The Hub id or bundled name of the model that these weights come from, if any.
        license: The licence that these weights inherit, as the Hub spells it, if known.
        license_terms: If that is `other`, the `license_name` and `license_link` that say what it is.
        credits: All the models and data sets that the weights descend from, for the card. Loading adds to it.
        token_fingerprints: Set on saving. See `LaceCodecModel.fingerprints`.
        fingerprints: What lace-hf 0.1 saved in their place. Loading moves them there, if they fit the weights.
    """

    # A slot is neither saved nor compared.
    __slots__ = ("_assignments",)

    model_type = "lace_codec"
    # `Trainer` joins batches only if they differ in their second axis alone, so it gets just the `predictions`.
    keys_to_ignore_at_inference: ClassVar = [
        each.name for each in fields(LaceCodecOutput) if each.name != "predictions"
    ]

    backbone_type: str = "spectral"
    backbone_config: dict[str, Any] | None = None
    sampling_rate: int = 24_000
    hop_length: int = 320
    latent_size: int = 96
    num_codebooks: int = 32
    codebook_size: int = 1024

    window_seconds: float | int | None = 30.0
    context_seconds: float | int = 1.0
    texture: float | int | bool = 0.0
    vbr_max_duration: int | None = None
    vbr_full_rate_layers: int | None = None
    codebook_decay: float | int = 0.99
    base_model: str | None = None
    license: str | None = None
    license_terms: dict[str, str] | None = None
    credits: list[str] | None = None
    token_fingerprints: list[str] | None = None
    fingerprints: list[str] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        num_controls = sum(getattr(self, name) is not None for name in CONTROL_NAMES)
        if num_controls > 1:
            self._set_options(with_one_control(self._option_fields()))
        elif num_controls == 0:
            vars(self)["compression_rate"] = self.nominal_rate or DEFAULT_RATE
        super().__post_init__(**kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTION_NAMES and name in vars(self):
            earlier = getattr(self, "_assignments", None) or Assignments(self._option_fields(), {})
            assignments = earlier.then(name, value)
            self._set_options(assignments.merged())
            self._assignments: Assignments | None = assignments
        else:
            super().__setattr__(name, value)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """A config that any release saved. Options among `kwargs` change it together, as in `update`."""
        options = {name: value for name in OPTION_NAMES if (value := kwargs.pop(name, None)) is not None}
        loaded: Any = super().from_dict(upgrade_options(config_dict), **kwargs)
        (loaded[0] if isinstance(loaded, tuple) else loaded).update(options)
        return loaded

    def update(self, config_dict: dict[str, Any]) -> None:
        """Set these fields. The options among them change together, as they would for one call."""
        options = {name: value for name, value in config_dict.items() if name in OPTION_NAMES}
        super().update({name: value for name, value in config_dict.items() if name not in options or value is None})
        if options:
            self.options(**options)
            self._set_options(merge(self._option_fields(), options))
            self._assignments = None

    def check(self) -> None:
        """Raise a `ValueError` if the fields do not fit together."""
        backbone_class = find_backbone(self.backbone_type)
        settings = inspect.signature(backbone_class).parameters
        if all(setting.kind is not setting.VAR_KEYWORD for setting in settings.values()):
            check_names(self.backbone_config or {}, list(settings)[1:], "backbone_config key")
        for field in fields(Geometry):
            if getattr(self, field.name) < 1:
                raise ValueError(f"{field.name} must be at least 1, not {getattr(self, field.name)}.")
        if self.window_frames is not None and not 1 <= self.window_frames <= MAX_FRAMES:
            raise ValueError(f"window_seconds must cover 1 to {MAX_FRAMES:,} frames, not {self.window_frames:,}.")
        if self.context_seconds < 0:
            raise ValueError(f"context_seconds must be at least 0, not {self.context_seconds}.")
        if not 0 <= self.texture <= 1:
            raise ValueError(f"texture must be from 0 to 1, not {self.texture}.")
        if self.texture and not backbone_class.has_texture:
            raise ValueError(f"The {self.backbone_type} backbone has no texture. Set it to 0.")
        if not 0 <= self.codebook_decay <= 1:
            raise ValueError(f"codebook_decay must be from 0 to 1, not {self.codebook_decay}.")
        self.options()

    @property
    def has_own_backbone(self) -> bool:
        """Whether the backbone comes from outside this package."""
        return self.backbone_type not in BUILT_IN

    @property
    def geometry(self) -> Geometry:
        """The sizes that the backbone is built with."""
        return Geometry(**{field.name: getattr(self, field.name) for field in fields(Geometry)})

    @property
    def frame_rate(self) -> float:
        """Frames per second, before any are merged."""
        return self.sampling_rate / self.hop_length

    @property
    def sizes(self) -> Sizes:
        """What options need to know of the model."""
        depends_on_level = find_backbone(self.backbone_type).depends_on_level
        return Sizes(self.frame_rate, self.codebook_size, self.num_codebooks, depends_on_level)

    @property
    def window_frames(self) -> int | None:
        """`window_seconds` in frames."""
        return None if self.window_seconds is None else round(self.window_seconds * self.frame_rate)

    @property
    def context_frames(self) -> int:
        """`context_seconds` in frames."""
        return round(self.context_seconds * self.frame_rate)

    def options(self, **overrides: Any) -> Options:
        """The options of one call: this config's under `overrides`, or else the frozen `options` among them."""
        options = overrides.pop("options", None)
        if options is None:
            return resolve(self._option_fields(), overrides, self.sizes)
        if not isinstance(options, Options):
            raise ValueError("options takes a frozen value, such as tokens.options. For a dict, write **options.")
        if given := [name for name, value in overrides.items() if value is not None]:
            raise ValueError(f"options is a whole choice already, so it contradicts {given[0]}. Give only one of them.")
        check_count("num_quantizers", options.num_quantizers, self.num_codebooks)
        return options

    def options_for_bitrate(self, bitrate: float, **overrides: Any) -> Overrides:
        """`overrides`, with a fixed rate and a depth that spend `bitrate` bits per second by the paper's count."""
        fixed = {"bandwidth": bitrate / 1000, "vbr": False, "rate_control": "fixed", "full_rate_layers": 0}
        chosen = self.options(**overrides | fixed)
        return {**overrides, "compression_rate": chosen.nominal_rate, "num_quantizers": chosen.num_quantizers}

    def untuned_options(self) -> dict[str, Any]:
        """Defaults for a codec that was not trained with LACE: the paper's bitrate, or all layers at half rate."""
        if self.num_codebooks * self.sizes.layer_bitrate < 2 * paper.BITRATE:
            return {"compression_rate": 0.5}
        return dict(self.options_for_bitrate(paper.BITRATE))

    def check_codes(self, codes: torch.Tensor) -> None:
        """Raise a `ValueError` unless this model has these `(layers, frames)` codes."""
        if len(codes) > self.num_codebooks:
            raise ValueError(
                f"The tokens have {len(codes)} layers, but this model has {self.num_codebooks}. "
                "Codes of shape (batch, frames, layers), such as CSM's, need from_codes(codes.mT)."
            )
        if codes.min() < 0 or codes.max() >= self.codebook_size:
            raise ValueError(f"audio_codes must be from 0 to {self.codebook_size - 1}.")

    def credit_tags(self) -> list[str]:
        """For the card that `Trainer` writes: the published model behind the weights, and its licence."""
        base = [f"base_model:{self.base_model}"] if "/" in (self.base_model or "") else []
        return [*base, f"license:{self.license}"] if self.license else base

    def changed(self, **changes: Any) -> "LaceCodecConfig":
        """A copy with these fields changed. Options change as they would for a call, and unknown names are refused."""
        check_names(changes, own_fields(LaceCodecConfig), "config field")
        config = copy.deepcopy(self)
        config.update({name: value for name, value in changes.items() if value is not None or name not in OPTION_NAMES})
        config.check()
        return config

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the config with the feature extractor and the loader file, so that any saved folder is complete."""
        self.check()
        self.auto_map = auto_map(_AUTO_CLASSES)
        LaceFeatureExtractor(self.sampling_rate).save_pretrained(save_directory)
        write_loader(save_directory, *set(_AUTO_CLASSES.values()))
        super().save_pretrained(save_directory, *args, **kwargs)

    def _option_fields(self) -> Fields:
        for_vbr = {name: value for name in VBR_FIELDS if (value := getattr(self, name)) is not None}
        return {name: getattr(self, name) for name in OPTION_NAMES} | for_vbr

    def _set_options(self, fields: Fields) -> None:
        vars(self).update(dict.fromkeys(VBR_FIELDS) | fields)
