"""A causal transformer with a sliding window, which takes a signal in pieces and gives what the whole would."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from ..base import StreamingState

Angles = tuple[torch.Tensor, torch.Tensor]

# Angles are whole numbers of these parts of a turn. After an hour, float32 would be off by a hundredth of a radian.
_TURN = 2**32


class Transformer(nn.ModuleList):
    """Blocks on `(batch, steps, width)`, with rotary positions. Each step attends to the last `window` steps."""

    def __init__(self, blocks: list["Block"], head_size: int, window: int, rope_theta: float) -> None:
        super().__init__(blocks)
        self.head_size = head_size
        self.window = window
        self.rope_theta = rope_theta

    def forward(self, hidden: torch.Tensor, state: StreamingState) -> torch.Tensor:
        steps = hidden.shape[1]
        if self in state:
            start = state[self]
            held = self.window - 1
        else:
            start = hidden.new_zeros(hidden.shape[0], dtype=torch.long)
            held = 0
        state[self] = start + steps
        keys = torch.arange(-held, steps, device=hidden.device)
        lags = keys[held:, None] - keys
        positions = start[:, None, None] + keys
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
        cosines = angles.cos().to(dtype)
        sines = angles.sin().to(dtype)
        return torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)


class Block(nn.Module):
    """Attention and then a feed-forward network, each after a layer norm and with a learned scale."""

    def __init__(self, width: int, inner_width: int, heads: int, head_size: int, norm_eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.is_eager = False
        self.attention_norm = nn.LayerNorm(width, norm_eps)
        self.mlp_norm = nn.LayerNorm(width, norm_eps)
        self.qkv = nn.Linear(width, 3 * heads * head_size, bias=False)
        self.out = nn.Linear(heads * head_size, width, bias=False)
        self.expand = nn.Linear(width, inner_width, bias=False)
        self.contract = nn.Linear(inner_width, width, bias=False)
        self.attention_scale = nn.Parameter(torch.empty(width))
        self.mlp_scale = nn.Parameter(torch.empty(width))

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
        hidden = torch.addcmul(hidden, self.attention_scale, self.out(attended.transpose(1, 2).flatten(2)))
        return torch.addcmul(hidden, self.mlp_scale, self.contract(F.gelu(self.expand(self.mlp_norm(hidden)))))


def _eager_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    return (queries @ keys.mT * queries.shape[-1] ** -0.5 + mask).softmax(-1) @ values


def _rotate(vectors: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    """Turn each pair of channels that lie half a head apart. The sines of the first half are negated."""
    return torch.addcmul(vectors * cosines, vectors.roll(vectors.shape[-1] // 2, -1), sines)
