"""The codec as transformers sees it: how it is built, initialised, loaded, placed and saved."""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer, initialization

from ..backbones import Backbone, EuclideanCodebook, find_backbone
from ..hub.auto import InstalledCode
from ..hub.credits import credit_source
from ..hub.source import origin_of
from ..hub.upload import PushesCard
from ..hub.weights import share_weights_like_config
from .configuration_lace_codec import LaceCodecConfig
from .fingerprint import CodecIdentity


class LaceCodecPreTrainedModel(InstalledCode, CodecIdentity, PushesCard):
    """The base of `LaceCodecModel`, which holds the backbone."""

    config: LaceCodecConfig
    main_input_name = "input_values"
    input_modalities = "audio"
    supports_gradient_checkpointing = True
    # The keywords of `forward` are options, and not `Trainer`'s count of labels.
    accepts_loss_kwargs = False
    _supports_sdpa = True

    def __init__(self, config: LaceCodecConfig) -> None:
        config.check()
        attention = _checked_attention(config._attn_implementation)
        super().__init__(config)
        self.backbone = _build_backbone(config)
        self.checkpointed = _Checkpointed()
        self.backbone.use_attention(attention)
        self._no_split_modules = [type(self).__name__, type(self.backbone).__name__]
        self._unsaved_buffers = _unsaved_buffers(self.backbone)
        with initialization.no_init_weights() if self.backbone.is_plain_torch else nullcontext():
            self.post_init()
        self.add_model_tags(config.credit_tags())

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, EuclideanCodebook):
            initialization.zeros_(module.embed)
            initialization.zeros_(module.usage)
        for name, values in self._unsaved_buffers.get(module, {}).items():
            initialization.copy_(module.get_buffer(name), values)
        self.backbone.init_module(module)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a saved model as transformers does, and note its `origin`."""
        if kwargs.get("quantization_config") is not None:
            raise ValueError("The codec takes no quantization_config. To halve its memory, write dtype=torch.bfloat16.")
        loaded: Any = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        model.check_placement()
        if model.config.fingerprints:
            model.record_fingerprint()
        model.origin = origin_of(pretrained_model_name_or_path, **kwargs)
        credit_source(model.config, pretrained_model_name_or_path)
        return loaded

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save a folder that `AutoModel` and `AutoFeatureExtractor` load."""
        self.record_fingerprint()
        super().save_pretrained(save_directory, *args, **kwargs)
        share_weights_like_config(save_directory)

    def set_attn_implementation(self, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        """Change to `"sdpa"` or `"eager"`. transformers' own method would fail on networks that have no attention."""
        self.config._attn_implementation = attention = _checked_attention(attn_implementation)
        self.backbone.use_attention(attention)

    def check_placement(self) -> None:
        """Raise unless all weights are on one device. Much of the codec reads them past the hooks that offload."""
        devices = set(map(str, {weight.device for weight in self.parameters()}))
        if len(devices) > 1 or "meta" in devices:
            raise ValueError(
                f"The codec cannot be split or offloaded, but its weights are on {' and '.join(sorted(devices))}. "
                'Put it on one device, as with device_map="cuda:0" or device_map="cpu".'
            )


class _Checkpointed(GradientCheckpointingLayer):
    """Calls a function. With gradient checkpointing on, the backward pass calls it again for its activations."""

    def forward(self, function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        return function(*inputs)

    def __call__(self, function: Callable[..., Any], first: torch.Tensor, *others: torch.Tensor) -> Any:
        # With `use_reentrant=True`, the weights get no gradient unless an input requires one.
        needs_gradient = self.gradient_checkpointing and not first.requires_grad
        return super().__call__(function, first.detach().requires_grad_() if needs_gradient else first, *others)


def _checked_attention(implementation: Any) -> str:
    if implementation not in (None, "sdpa", "eager"):
        raise ValueError(f'The codec\'s attn_implementation must be "sdpa" or "eager", not {implementation!r}.')
    return implementation or "sdpa"


def _build_backbone(config: LaceCodecConfig) -> Backbone:
    backbone_class = find_backbone(config.backbone_type)
    with ExitStack() as stack:
        # `from_pretrained` builds without values, and plain torch may compute some that no checkpoint holds.
        if backbone_class.is_plain_torch and torch.empty(0).is_meta:
            stack.enter_context(torch.device("cpu"))
            stack.enter_context(initialization.no_init_weights())
        backbone = backbone_class(config.geometry, **(config.backbone_config or {}))
    config.geometry.expect(num_codebooks=len(backbone.quantizer.codebooks))
    return backbone


def _unsaved_buffers(backbone: Backbone) -> dict[nn.Module, dict[str, torch.Tensor]]:
    """The values of each module's buffers that are not persistent, which `from_pretrained` throws away."""
    saved = backbone.state_dict()
    unsaved = dict[nn.Module, dict[str, torch.Tensor]]()
    for path, values in backbone.named_buffers(remove_duplicate=False):
        if path not in saved and not values.is_meta:
            owner, _, name = path.rpartition(".")
            unsaved.setdefault(backbone.get_submodule(owner), {})[name] = values.clone()
    return unsaved
