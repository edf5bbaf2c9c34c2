"""`tie_codewords`: codes enter and leave the decoder as the codec's codewords."""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from ...quantization.codebooks import Codebook
from ..codes import CodeLayers

# A new model's codes should be nearly equally likely, although their squared distances differ by tens.
_FIRST_PRECISION = 2.0


class Codewords(NamedTuple):
    """The codebooks, as `TiedCodes` uses them.

    Attributes:
        vectors: `(layers, size + 2, dim)`: the codewords, then zeros. The first layer's mean square is 1.
        keys: `(layers, size + 1, dim + 3)`. Their product with a query is each code's -precision * distance**2 / 2,
            and through the last key the end token's logit.
    """

    vectors: torch.Tensor
    keys: torch.Tensor


class TiedCodes(CodeLayers):
    """Codes stand for their codewords, so what is learned about one code carries over to its neighbours.

    The input is each layer's sum of codewords so far, which is the sound that the segment has at that depth. A head
    names a point and how sure it is, and a code is the likelier the nearer its codeword is to that point.
    """

    def __init__(self, num_layers: int, size: int, width: int, dim: int) -> None:
        super().__init__()
        self.num_layers, self.size, self.context_steps = num_layers, size, num_layers + 1
        self.embedding = nn.Linear(num_layers * (dim + 3), width)
        self.head = nn.Linear(width, num_layers * (dim + 2))
        self.from_coarser = nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in range(num_layers))
        self.bias = nn.Parameter(torch.zeros(num_layers * size))

    def prepare(self, codebooks: list[Codebook]) -> Codewords:
        every_code = torch.arange(self.size, device=self.bias.device)
        vectors = torch.stack([codebook.decode(every_code) for codebook in codebooks])
        vectors = F.pad(vectors / vectors[0].square().mean().sqrt().clamp(min=1e-12), (0, 0, 0, 2))
        entries = vectors[:, : self.size]
        entries = entries / entries.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
        ones = torch.ones_like(entries[..., :1])
        keys = F.pad(torch.cat([entries, -entries.square().sum(-1, True) / 2, ones], -1), (0, 1, 0, 1))
        keys[:, -1, -1] = 1
        return Codewords(vectors, keys)

    def embed(self, codes: torch.Tensor, codewords: Codewords) -> tuple[torch.Tensor, torch.Tensor]:
        is_repeat = codes == F.pad(codes, (1, -1), value=self.size + 1)
        flags = torch.stack([is_repeat & (codes < self.size), codes == self.size, codes > self.size], -1)
        sums = _running_sums(codes, codewords.vectors)
        inputs = torch.cat([sums, flags], -1).transpose(1, 2).flatten(2)
        return self.embedding(inputs.to(self.embedding.weight.dtype)), sums

    def predict(self, hidden: torch.Tensor, features: torch.Tensor, codewords: Codewords) -> torch.Tensor:
        batch, steps, _ = hidden.shape
        outputs = self.head(hidden).view(batch * steps, self.num_layers, -1).transpose(0, 1).float()
        # Layer l is about to refine the segment that layer l - 1 has just refined.
        coarser = F.pad(features[:, :, -steps:], (0, 0, 0, 0, 1, -1)).to(hidden.dtype)
        shifts = [linear(sums) for linear, sums in zip(self.from_coarser, coarser.unbind(1), strict=True)]
        points = outputs[..., :-2] + torch.stack(shifts).flatten(1, 2)
        precisions = _FIRST_PRECISION / points.shape[-1] * outputs[..., -2:-1].exp()

        terms = torch.cat([points, torch.ones_like(precisions), -points.square().sum(-1, True) / 2], -1)
        queries = torch.cat([precisions * terms, outputs[..., -1:] - math.log(self.size)], -1)
        bias = F.pad(self.bias.view(self.num_layers, 1, -1), (0, 1)).float()
        # The logits are small differences of large terms, which half precision would swamp.
        with torch.autocast(hidden.device.type, enabled=False):
            logits = torch.baddbmm(bias, queries, codewords.keys.mT)
        return logits.unflatten(1, (batch, steps)).permute(1, 2, 0, 3)


def _running_sums(codes: torch.Tensor, codewords: torch.Tensor) -> torch.Tensor:
    """`(batch, layers, steps, dim)`: each codeword plus the coarser ones of its segment, from the steps before."""
    sums = [F.embedding(codes[:, 0], codewords[0])]
    for layer in range(1, len(codewords)):
        sums.append(F.embedding(codes[:, layer], codewords[layer]) + F.pad(sums[-1], (0, 0, 1, -1)))
    return torch.stack(sums, 1)
