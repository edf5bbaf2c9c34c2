"""Causal layers on `(batch, steps, channels)`, which take a signal in pieces and give what the whole would.

They are convolutions, and a transformer with a sliding window.
"""

import math
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn import functional as F

from .base import StreamingState

# Causal convolutions on `(batch, steps, channels)`, which take a signal in pieces and give what the whole would.
#
# With the channels last, each tap of a convolution is one matrix product on a view of its input, and nothing is copied
# or reordered. That is where most of the speed over `nn.Conv1d` comes from.
#
# Each layer's state is one tensor of a fixed shape, with the batch as its first axis. Zeros are the start of a signal.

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
        self.down, self.up, self.dilation, self.holds_edges = down, up, dilation, holds_edges
        self.weight = nn.Parameter(torch.empty(taps, down * inputs, up * outputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        reach = (len(self.weight) - 1) * self.dilation
        if reach:
            hidden = self._after_past(hidden, reach * self.down, state)
        rows = hidden.reshape(batch := hidden.shape[0], -1, self.weight.shape[1])
        if torch.compiler.is_compiling() or batch == 1 or rows.shape[1] < _LONG * reach:
            output = self._sum_taps(rows, reach)
        else:
            # End to end, the items need no copy for each tap. The rows that mix two of them are dropped.
            output = self._sum_taps(rows.flatten(0, 1)[None], reach)
            output = F.pad(output, (0, 0, 0, reach)).unflatten(0, (batch, -1))[:, : -reach or None]
        return output.reshape(batch, -1, output.shape[-1] // self.up)

    def _after_past(self, hidden: torch.Tensor, steps: int, state: StreamingState) -> torch.Tensor:
        batch, length, channels = hidden.shape
        # If it holds edges, one more channel says whether the signal has begun.
        past = state[self] if self in state else hidden.new_zeros(batch, steps, channels + self.holds_edges)
        if self.holds_edges:
            past = torch.where(past[..., -1:] > 0, past[..., :-1], hidden[:, :1])
        last = hidden[:, -1:] if self.holds_edges else hidden.new_zeros(batch, 1, channels)
        if (left := state.get((self, "left"))) is not None:
            state[self, "left"], left = left - length, left[:, None, None]
            last = hidden.take_along_dim((left - 1).clamp(0, length - 1), 1) if self.holds_edges else last
            hidden = torch.where(torch.arange(length, device=hidden.device)[:, None] < left, hidden, last)
        missing = -length % self.down
        hidden = torch.cat([past, hidden, last.expand(-1, missing, -1)] if missing else [past, hidden], 1)
        state[self] = F.pad(hidden[:, -steps:], (0, 1), value=1) if self.holds_edges else hidden[:, -steps:].clone()
        return hidden

    def _sum_taps(self, rows: torch.Tensor, reach: int) -> torch.Tensor:
        weights: torch.Tensor = self.weight
        taps, count = range(len(weights)), rows.shape[1] - reach
        views = [rows.narrow(1, tap * self.dilation, count).flatten(0, 1) for tap in taps]
        if rows.shape[2] == 1:  # Products over one channel are too thin to be fast.
            views, weights = [torch.cat(views, 1)], weights.transpose(0, 1)
        first = (views[0], weights[0])
        output = torch.mm(*first) if self.bias is None else torch.addmm(self.bias.repeat(self.up), *first)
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
            state[layer, "left"], lengths = lengths, -(-lengths // layer.down)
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


Angles = tuple[torch.Tensor, torch.Tensor]

# Angles are whole numbers of these parts of a turn. After an hour, float32 would be off by a hundredth of a radian.
_TURN = 2**32


class Transformer(nn.ModuleList):
    """Blocks on `(batch, steps, width)`, with rotary positions. Each step attends to the last `window` steps."""

    def __init__(self, blocks: list["Block"], head_size: int, window: int, rope_theta: float) -> None:
        super().__init__(blocks)
        self.head_size, self.window, self.rope_theta = head_size, window, rope_theta

    def forward(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        steps, held = hidden.shape[1], self.window - 1 if self in state else 0
        start = state[self] if self in state else hidden.new_zeros(hidden.shape[0], dtype=torch.long)
        state[self] = start + steps
        keys = torch.arange(-held, steps, device=hidden.device)
        lags, positions = keys[held:, None] - keys, start[:, None, None] + keys
        is_hidden = (lags < 0) | (lags >= self.window) | (positions[:, :, None] < 0)
        mask = hidden.new_zeros(is_hidden.shape).masked_fill(is_hidden, -torch.inf)
        angles = self._angles(positions[..., held:], hidden.dtype)
        for block in self:
            hidden = block(hidden, angles, mask, self.window - 1, state)
        return hidden

    def _angles(self, positions: torch.Tensor, dtype: torch.dtype) -> Angles:
        speeds = self.rope_theta ** -(torch.arange(0, self.head_size, 2, device=positions.device) / self.head_size)
        parts = positions[..., None] * (speeds.float() * (_TURN / math.tau)).long() % _TURN
        angles = parts.float() * (math.tau / _TURN)
        return angles.cos().to(dtype), angles.sin().to(dtype)


class Block(nn.Module):
    """Attention and then a feed-forward network, each after a layer norm and with a learned scale."""

    def __init__(self, width: int, inner_width: int, heads: int, head_size: int, norm_eps: float) -> None:
        super().__init__()
        self.heads, self.is_eager = heads, False
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, norm_eps), nn.LayerNorm(width, norm_eps)
        self.qkv = nn.Linear(width, 3 * heads * head_size, bias=False)
        self.out = nn.Linear(heads * head_size, width, bias=False)
        self.expand = nn.Linear(width, inner_width, bias=False)
        self.contract = nn.Linear(inner_width, width, bias=False)
        self.attention_scale, self.mlp_scale = nn.Parameter(torch.empty(width)), nn.Parameter(torch.empty(width))

    def forward(
        self, hidden: torch.Tensor, angles: Angles, mask: torch.Tensor, kept: int, state: StreamingState
    ) -> torch.Tensor:
        """The state is the keys and values of the last `kept` steps, `(batch, 2, heads, kept, head_size)`.

        `mask` is `(batch, 1, steps, keys)`, over any steps in the state and then this piece's own.
        """
        heads = self.qkv(self.attention_norm(hidden)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        queries, keys = _rotate(heads[:2], *angles).to(heads.dtype)
        pairs = torch.stack([keys, heads[2]], 1)
        if self in state:
            pairs = torch.cat([state[self], pairs], 3)
            state[self] = pairs.narrow(3, hidden.shape[1], kept)
        else:
            state[self] = F.pad(pairs, (0, 0, kept, 0)).narrow(3, hidden.shape[1], kept)
        keys, values = pairs.unbind(1)
        attend = _eager_attention if self.is_eager else F.scaled_dot_product_attention
        attended = attend(queries, keys, values, mask.to(queries.dtype))
        hidden = hidden + self.attention_scale * self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp_scale * self.contract(F.gelu(self.expand(self.mlp_norm(hidden))))


def _eager_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    return (queries @ keys.mT * queries.shape[-1] ** -0.5 + mask).softmax(-1) @ values


def _rotate(vectors: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    first, second = vectors.chunk(2, -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)
