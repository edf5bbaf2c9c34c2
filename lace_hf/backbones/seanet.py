"""SEANet codecs on the networks of transformers' `EncodecModel`, and the converter of Meta's EnCodec.

ESPnet's three codecs use this backbone too.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import EncodecConfig, EncodecModel

from ..hub.source import Source
from ..hub.weights import load_strictly, own_config
from ..quantization.codebooks import EuclideanCodebook
from .base import Backbone, Geometry
from .causal import elu
from .converter import Converted, Reader, UnsupportedCodec, codebook_weights, network_weights, pick_fields
from .padding import run_padded

NETWORK_FIELDS = (
    "num_filters",
    "num_residual_layers",
    "upsampling_ratios",
    "kernel_size",
    "last_kernel_size",
    "residual_kernel_size",
    "dilation_growth_rate",
    "use_causal_conv",
    "pad_mode",
    "compress",
    "num_lstm_layers",
    "trim_right_ratio",
    "use_conv_shortcut",
)
_ENCODEC_LIMITS = {"audio_channels": 1, "normalize": False, "chunk_length_s": None, "norm_type": "weight_norm"}


class SeanetBackbone(Backbone):
    """A mono SEANet with weight norm.

    Args:
        activation: `"elu"`, or `"snake"` for the network that ESPnet calls DAC.
        network: The fields of `EncodecConfig` that `NETWORK_FIELDS` names.
    """

    is_plain_torch = False

    def __init__(self, geometry: Geometry, activation: str = "elu", **network: Any) -> None:
        super().__init__()
        if activation not in ("elu", "snake"):
            raise ValueError(f'The seanet activation must be "elu" or "snake", not {activation!r}.')
        if unknown := network.keys() - NETWORK_FIELDS:
            raise ValueError(f"The seanet backbone has no {min(unknown)}. It takes {', '.join(NETWORK_FIELDS)}.")
        # A bandwidth of zero builds no codebooks. Ours take their place.
        config = EncodecConfig(hidden_size=geometry.latent_size, target_bandwidths=[0.0], **network)
        geometry.expect(hop_length=config.hop_length)
        self.network = EncodecModel(config)
        if activation == "snake":
            for name, module in list(self.network.named_modules()):
                if isinstance(module, nn.ELU):
                    self.network.set_submodule(name, Snake())
        shape = (geometry.codebook_size, geometry.latent_size)
        self.codebooks = nn.ModuleList(EuclideanCodebook(torch.zeros(shape)) for _ in range(geometry.num_codebooks))
        self.loss_weights = {"reconstruction_loss": 1.0, "commitment_loss": 1 / geometry.num_codebooks}

    def encode(self, audio: torch.Tensor) -> torch.Tensor:
        with _channels_last(audio):
            return self.network.encoder(audio[:, None].to(self.network.dtype)).mT.float()

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        with _channels_last(latents):
            return self.network.decoder(latents.mT.to(self.network.dtype))[:, 0].float()

    def encode_batch(self, clips: Sequence[torch.Tensor], hop_length: int) -> list[torch.Tensor]:
        items = [F.pad(clip[None], (0, -len(clip) % hop_length)) for clip in clips]
        return [latents.T for latents in self._run_batch(self.network.encoder, items, hop_length)]

    def decode_batch(self, items: Sequence[torch.Tensor], texture: float) -> list[torch.Tensor]:
        return [audio[0] for audio in self._run_batch(self.network.decoder, [latents.T for latents in items], 1)]

    def _run_batch(self, network: nn.Module, items: list[torch.Tensor], steps_per_frame: int) -> list[torch.Tensor]:
        """An item that is too short to be reflected gets other padding from transformers, so it runs alone."""
        items = [item.to(self.network.dtype) for item in items]
        convs = [module for module in network.modules() if isinstance(module, nn.Conv1d)]
        reach = max(conv.kernel_size[0] * conv.dilation[0] for conv in convs) * steps_per_frame
        is_alone = [item.shape[-1] <= reach or self.network.config.pad_mode == "circular" for item in items]
        others = [item for item, alone in zip(items, is_alone, strict=True) if not alone]
        outputs = []
        with _channels_last(items[0]):
            together = iter(run_padded(network, others) if others else [])
            for item, alone in zip(items, is_alone, strict=True):
                output = network(item[None])[0] if alone else next(together)
                outputs.append(output.float())
        return outputs

    def decoder_module(self) -> nn.Module:
        return self.network.decoder


class Snake(nn.Module):
    """x + sin²(αx)/α, with one α for all channels as in ESPnet. Descript's has one per channel."""

    def __init__(self) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, 1, 1))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + (self.alpha + 1e-9).reciprocal() * (self.alpha * hidden).sin().square()


def _channels_last(inputs: torch.Tensor) -> AbstractContextManager[Any]:
    """On a CPU and without gradients, makes a network keep the channels of `(batch, channels, steps)` last in memory.

    torch reorders the input and the output of each 1-D convolution, but not those of a 2-D one with its channels last.
    DAC gains nothing from this, as its time is nearly all arithmetic.
    """
    applies = inputs.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return _ChannelsLast() if applies else nullcontext()


class _ChannelsLast(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv1d and not kwargs:
            hidden, weight, bias, stride, padding, dilation, groups = args
            return _as_2d(F.conv2d, hidden, weight, bias, (1, *stride), (0, *padding), (1, *dilation), groups)
        if func is F.conv_transpose1d and not kwargs:
            hidden, weight, bias, stride, padding, output_padding, groups, dilation = args
            sizes = (1, *stride), (0, *padding), (0, *output_padding), groups, (1, *dilation)
            return _as_2d(F.conv_transpose2d, hidden, weight, bias, *sizes)
        if func is F.pad and args[0].ndim == 3 and len(args[1]) == 2:
            return F.pad(_rows(args[0]), (*args[1], 0, 0), *args[2:], **kwargs or {})[:, :, 0]
        if func is F.elu and (kwargs or {}).get("alpha") == 1:
            return elu(args[0])
        return func(*args, **kwargs or {})


def _rows(hidden: torch.Tensor) -> torch.Tensor:
    return hidden.mT.contiguous()[:, None].permute(0, 3, 1, 2)


def _as_2d(
    convolve: Callable[..., torch.Tensor], hidden: torch.Tensor, weight: torch.Tensor, *others: Any
) -> torch.Tensor:
    return convolve(_rows(hidden), weight[:, :, None], *others)[:, :, 0]


def _read(source: Source) -> Converted:
    config = own_config(EncodecConfig, source.settings("config.json"))
    _check(config)
    return _convert(load_strictly(EncodecModel, config, source))


def _convert(model: EncodecModel) -> Converted:
    config = model.config
    _check(config)
    embeds = [layer.get_buffer("codebook.embed") for layer in model.quantizer.layers]
    fields = {
        "backbone_type": "seanet",
        "backbone_config": {"activation": "elu", **pick_fields(config, NETWORK_FIELDS)},
        "sampling_rate": config.sampling_rate,
        "hop_length": config.hop_length,
        "latent_size": config.hidden_size,
        "num_codebooks": len(embeds),
        "codebook_size": config.codebook_size,
    }
    return Converted(fields, network_weights(model) | codebook_weights(embeds))


def _check(config: EncodecConfig) -> None:
    for name, value in _ENCODEC_LIMITS.items():
        if getattr(config, name) != value:
            raise UnsupportedCodec(f"This EnCodec has {name}={getattr(config, name)}, as the 48 kHz one does.")


ENCODEC = Reader("transformers' mono EncodecModel (facebook/encodec_24khz and encodec_32khz)", _read, _convert)
