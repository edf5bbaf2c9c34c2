"""The ConvNeXt network on each side of the spectral codec, which can keep a batch's padding away from its items."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ...devices import to_device

Mask = torch.Tensor | None
"""`(batch, frames, 1)`, true for real frames and then false for padding. None if there is no padding."""


def mask_of(frames: Sequence[int], device: torch.device) -> Mask:
    """The mask of a batch whose items have these lengths."""
    if min(frames) == max(frames):
        return None
    is_real = torch.arange(max(frames)) < torch.tensor(frames)[:, None]
    return to_device(is_real[..., None], device)


def masked(values: torch.Tensor, mask: Mask) -> torch.Tensor:
    """`(batch, frames, width)` values with zeros for the padding, which is what lies past the end of a clip alone."""
    return values if mask is None else values * mask


class Network(nn.Sequential):
    """A linear layer, blocks and another linear layer. It runs in the dtype of its weights, and gives float32."""

    def forward(self, inputs: torch.Tensor, mask: Mask = None) -> torch.Tensor:
        first, *blocks, last = self
        hidden = first(inputs.to(next(self.parameters()).dtype))
        for block in blocks:
            hidden = block(masked(hidden, mask))
        return last(hidden).float()


class Block(nn.Module):
    """Mixes neighbouring frames in each channel, and then the channels in each frame."""

    def __init__(self, width: int, inner_width: int, kernel_size: int) -> None:
        super().__init__()
        self.mix = nn.Conv1d(width, width, kernel_size, groups=width)
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, inner_width)
        self.contract = nn.Linear(inner_width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        is_odd = self.mix.kernel_size[0] % 2 == 1
        convolve = _Depthwise.apply if self.training and hidden.is_cpu and is_odd else _depthwise
        mixed = convolve(hidden, self.mix.weight, self.mix.bias)
        return hidden + self.contract(F.gelu(self.expand(self.norm(mixed))))


def _depthwise(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    # As a channels-last 2-D convolution this needs no copy, and takes half the time on a CPU.
    return F.conv2d(hidden.mT[:, :, None], weight[:, :, None], bias, padding="same", groups=len(weight))[:, :, 0].mT


class _Depthwise(torch.autograd.Function):
    """The same for odd kernels. On a CPU this gradient is faster than torch's own."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight)
        return _depthwise(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        hidden, weight = ctx.saved_tensors
        frames = gradient.shape[1]
        size = weight.shape[-1]
        padded = F.pad(hidden, (0, 0, size // 2, size // 2))
        taps = [(gradient * padded[:, shift : shift + frames]).sum((0, 1)) for shift in range(size)]
        backwards = _depthwise(gradient.contiguous(), weight.flip(-1).to(gradient.dtype))
        return backwards, torch.stack(taps, -1)[:, None], gradient.sum((0, 1))
