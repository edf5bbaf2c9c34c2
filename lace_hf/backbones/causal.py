"""Causal convolutions on `(batch, steps, channels)`, which take a signal in pieces and give what the whole would.

With the channels last, each tap of a convolution is one matrix product on a view of its input, and nothing is copied
or reordered. That is where most of the speed over `nn.Conv1d` comes from.

Each layer's state is one tensor of a fixed shape, with the batch as its first axis. Zeros are the start of a signal.
"""

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn import functional as F

from .base import StreamingState

# A piece is long if it has this many times the steps that a convolution reaches back.
_LONG = 16


class Conv(nn.Module):
    """A convolution that sees only the past.

    Args:
        taps: The steps that an output depends on, counted at the lower of the two rates.
        down: It takes this many steps as one. Zeros fill a last, partial group.
        up: It gives this many steps for one, as a transposed convolution does.
        holds_edges: Repeat the first and the last step in place of zeros.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        taps: int,
        *,
        down: int = 1,
        up: int = 1,
        dilation: int = 1,
        bias: bool = True,
        holds_edges: bool = False,
    ) -> None:
        super().__init__()
        self.down = down
        self.up = up
        self.dilation = dilation
        self.holds_edges = holds_edges
        self.weight = nn.Parameter(torch.empty(taps, down * inputs, up * outputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        reach = (len(self.weight) - 1) * self.dilation
        if reach:
            hidden = self._after_past(hidden, reach * self.down, state)
        batch = hidden.shape[0]
        rows = hidden.reshape(batch, -1, self.weight.shape[1])
        if torch.compiler.is_compiling() or batch == 1 or rows.shape[1] < _LONG * reach:
            output = self._sum_taps(rows, reach)
        else:
            # End to end, the items need no copy for each tap. The rows that mix two of them are dropped.
            output = self._sum_taps(rows.flatten(0, 1)[None], reach)
            output = F.pad(output, (0, 0, 0, reach)).unflatten(0, (batch, -1))[:, : -reach or None]
        return output.reshape(batch, -1, output.shape[-1] // self.up)

    def _after_past(self, hidden: torch.Tensor, steps: int, state: StreamingState) -> torch.Tensor:
        """The last `steps` of the signal so far and then the piece, filled up to whole groups."""
        batch, length, channels = hidden.shape
        if self.holds_edges:
            # One more channel of the state says whether the signal has begun.
            past = state[self] if self in state else hidden.new_zeros(batch, steps, channels + 1)
            past = torch.where(past[..., -1:] > 0, past[..., :-1], hidden[:, :1])
            filler = hidden[:, -1:]
        else:
            past = state[self] if self in state else hidden.new_zeros(batch, steps, channels)
            filler = hidden.new_zeros(batch, 1, channels)

        remaining = state.get((self, "remaining"))
        if remaining is not None:  # From `ending_at`.
            state[self, "remaining"] = remaining - length
            remaining = remaining[:, None, None]
            if self.holds_edges:
                filler = hidden.take_along_dim((remaining - 1).clamp(0, length - 1), 1)
            hidden = torch.where(torch.arange(length, device=hidden.device)[:, None] < remaining, hidden, filler)

        parts = [past, hidden]
        if missing := -length % self.down:
            parts.append(filler.expand(-1, missing, -1))
        hidden = torch.cat(parts, 1)
        state[self] = F.pad(hidden[:, -steps:], (0, 1), value=1) if self.holds_edges else hidden[:, -steps:].clone()
        return hidden

    def _sum_taps(self, rows: torch.Tensor, reach: int) -> torch.Tensor:
        weights: torch.Tensor = self.weight
        count = rows.shape[1] - reach
        views = [rows.narrow(1, tap * self.dilation, count).flatten(0, 1) for tap in range(len(weights))]
        if rows.shape[2] == 1:  # Products over one channel are too thin to be fast.
            views = [torch.cat(views, 1)]
            weights = weights.transpose(0, 1)
        if self.bias is None:
            output = torch.mm(views[0], weights[0])
        else:
            output = torch.addmm(self.bias.expand(self.up, -1).flatten(), views[0], weights[0])
        for view, weight in zip(views[1:], weights[1:], strict=True):
            # Autocast does not reach an operation in place.
            output.addmm_(view.to(output.dtype), weight.to(output.dtype))
        return output


def ending_at(network: nn.Module, lengths: torch.Tensor) -> StreamingState:
    """The first state for a padded batch, with which each item ends after its `(batch,)` steps as it would alone.

    Nothing looks ahead, so padding reaches an item only where a `Conv` fills its last, partial group.
    """
    state = StreamingState()
    for layer in network.modules():
        if isinstance(layer, Conv) and layer.down > 1:
            state[layer, "remaining"] = lengths
            lengths = -(-lengths // layer.down)
    return state


class DepthwiseUpsample(nn.Module):
    """A transposed convolution of each channel alone, which gives `up` steps for each step and the one before."""

    def __init__(self, channels: int, up: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2, up, channels))

    def forward(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        earlier = torch.cat([state.get(self, torch.zeros_like(hidden[:, :1])), hidden], 1)[:, :-1]
        state[self] = hidden[:, -1:].clone()
        return (earlier[:, :, None] * self.weight[0] + hidden[:, :, None] * self.weight[1]).flatten(1, 2)


def elu(hidden: torch.Tensor) -> torch.Tensor:
    """The exponential linear unit."""
    if hidden.requires_grad or not hidden.is_cpu or hidden.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.elu(hidden)
    # On a CPU these four passes take half the time of torch's one, which calls `expm1`.
    return hidden.clamp(max=0).exp_().sub_(1).clamp_(min=hidden)


class Elu(nn.Module):
    """`elu` as a layer of a `Chain`."""

    def forward(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        return elu(hidden)


class Chain(nn.ModuleList):
    """Causal layers in a row.

    Args:
        piece: The most input steps to take at once. Short pieces stay in the processor's cache, and long ones make
            better use of large weights.
    """

    def __init__(self, layers: Iterable[nn.Module], piece: int | None = None) -> None:
        super().__init__(layers)
        self.piece = piece

    def forward(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        if self.piece is None or torch.compiler.is_compiling() or hidden.shape[1] <= self.piece:
            return self._whole(hidden, state)
        return torch.cat([self._whole(part, state) for part in hidden.split(self.piece, 1)], 1)

    def _whole(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        for layer in self:
            hidden = layer(hidden, state)
        return hidden


class ForCache(Chain):
    """A chain whose pieces are sized for a CPU's cache. On a GPU, or with gradients to keep, they would only cost."""

    def forward(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        in_pieces = hidden.is_cpu and not hidden.requires_grad
        return super().forward(hidden, state) if in_pieces else self._whole(hidden, state)


class Residual(Chain):
    """Adds its layers' output to their input."""

    def forward(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        return hidden + super().forward(hidden, state)
