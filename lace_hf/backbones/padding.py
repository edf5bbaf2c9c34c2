"""Running a convolutional network of transformers on a padded batch, so that each item gives what it would alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..devices import to_device
from ..quantization.segments import stack_padded


def run_padded(network: Callable[[torch.Tensor], torch.Tensor], items: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`network` on `(channels, steps)` items in whole frames, in one pass. It returns each item's own steps.

    The network changes its rate only by strided convolutions, one after another, and only convolutions look ahead.
    """
    inputs = stack_padded(items)
    with _HidePadding([inputs.shape[-1] - item.shape[-1] for item in items]) as mode:
        outputs = network(inputs)
    return [row[:, : row.shape[-1] - padding] for row, padding in zip(outputs, mode.paddings, strict=True)]


class _HidePadding(TorchFunctionMode):
    """Shows each convolution, after an item's end, what it would see there alone. `paddings` count its steps."""

    def __init__(self, paddings: list[int]) -> None:
        super().__init__()
        self.paddings = paddings

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv1d:
            hidden, _, _, (stride,), (padding,), *_ = args
            args = (self._zeroed(hidden) if padding else hidden, *args[1:])
            self.paddings = [each // stride for each in self.paddings]
        elif func is F.conv_transpose1d:
            hidden, _, _, (stride,), *_ = args
            args = (self._zeroed(hidden), *args[1:])
            self.paddings = [each * stride for each in self.paddings]
        elif func is F.pad and args[1][1] > 0:
            return self._padded(*args, **kwargs)
        return func(*args, **kwargs or {})

    def _steps(self, hidden: torch.Tensor, extra: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """The number of each step, and the `(batch, 1, 1)` last step of each item."""
        paddings = to_device(torch.tensor(self.paddings), hidden.device)
        last = hidden.shape[-1] - 1 - paddings[:, None, None]
        return torch.arange(hidden.shape[-1] + extra, device=hidden.device), last

    def _zeroed(self, hidden: torch.Tensor) -> torch.Tensor:
        steps, last = self._steps(hidden)
        return hidden.masked_fill(steps > last, 0)

    def _padded(self, hidden: torch.Tensor, sides: Sequence[int], mode: str, value: float | None) -> torch.Tensor:
        if mode == "constant":
            return F.pad(self._zeroed(hidden), sides)
        steps, last = self._steps(hidden, int(sides[1]))
        sources = (last - (steps - last).abs()).clamp(min=0) if mode == "reflect" else steps.minimum(last)
        return F.pad(hidden.take_along_dim(sources, -1), (sides[0], 0), mode)
