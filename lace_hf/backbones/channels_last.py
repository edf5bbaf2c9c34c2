"""transformers' SEANet, faster on a CPU. DAC gains nothing from this, as its time is nearly all arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .causal import elu


def run_channels_last(network: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """`network(inputs)` on `(batch, channels, steps)`. On a CPU and without gradients, the channels lie last in memory.

    torch reorders the input and the output of each 1-D convolution, but not those of a 2-D one with its channels last.
    """
    if not inputs.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return network(inputs)
    with _ChannelsLast():
        return network(inputs)


class _ChannelsLast(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv1d and not kwargs:
            return _as_2d(F.conv2d, *args[:3], (1, *args[3]), (0, *args[4]), (1, *args[5]), *args[6:])
        if func is F.conv_transpose1d and not kwargs:
            sizes = (1, *args[3]), (0, *args[4]), (0, *args[5]), args[6], (1, *args[7])
            return _as_2d(F.conv_transpose2d, *args[:3], *sizes)
        if func is F.pad and args[0].ndim == 3 and len(args[1]) == 2:
            return F.pad(_rows(args[0]), (*args[1], 0, 0), *args[2:], **kwargs or {})[:, :, 0]
        if func is F.elu and (kwargs or {}).get("alpha") == 1:
            return elu(args[0])
        return func(*args, **kwargs or {})


def _rows(hidden: torch.Tensor) -> torch.Tensor:
    return hidden.mT.contiguous()[:, None].permute(0, 3, 1, 2)


def _as_2d(
    convolve: Callable[..., torch.Tensor], hidden: torch.Tensor, weight: torch.Tensor, *rest: Any
) -> torch.Tensor:
    return convolve(_rows(hidden), weight[:, :, None], *rest)[:, :, 0]
