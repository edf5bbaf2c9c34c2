"""The two ways in which codes enter and leave the decoder.

Both take `(batch, layers, steps)` codes in the delay pattern. After a layer's `size` codes come two more values: the
end token, and one for the steps before the layer starts. `memory` is how many steps the last one's result depends on.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

from ..quantization.codebooks import Codebook

# A new model's codes should be nearly equally likely, although their squared distances differ by tens.
_FIRST_PRECISION = 2.0


class CodeTables(nn.Module):
    """The paper's: each code has a free embedding, and a free row in its layer's head."""

    memory = 1

    def __init__(self, num_layers: int, size: int, width: int) -> None:
        super().__init__()
        self.num_layers, self.size = num_layers, size
        self.embedding = nn.Embedding(num_layers * (size + 2), width)
        self.head = nn.Linear(width, num_layers * (size + 1))

    def embed(self, codes: torch.Tensor, _codewords: torch.Tensor | None) -> torch.Tensor:
        """`(batch, steps, hidden)`."""
        return self.embedding(codes.mT + (self.size + 2) * torch.arange(self.num_layers, device=codes.device)).sum(-2)

    def predict(self, hidden: torch.Tensor, _codes: torch.Tensor, _codewords: torch.Tensor | None) -> torch.Tensor:
        """`(batch, steps, layers, size + 1)` logits from the `(batch, steps, hidden)` states of the last steps."""
        return self.head(hidden).unflatten(-1, (self.num_layers, -1))


class TiedCodes(nn.Module):
    """Codes stand for their codewords, so what is learned about one code carries over to its neighbours.

    The input is each layer's sum of codewords so far, which is the sound that the segment has at that depth. A head
    names a point and how sure it is, and a code is the likelier the nearer its codeword is to that point.
    """

    def __init__(self, num_layers: int, size: int, width: int, dim: int) -> None:
        super().__init__()
        self.num_layers, self.size, self.memory = num_layers, size, num_layers + 1
        self.embedding = nn.Linear(num_layers * (dim + 3), width)
        self.head = nn.Linear(width, num_layers * (dim + 2))
        self.from_coarser = nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in range(num_layers))
        self.bias = nn.Parameter(torch.zeros(num_layers * size))

    def embed(self, codes: torch.Tensor, codewords: torch.Tensor) -> torch.Tensor:
        """As for `CodeTables`, given the result of `scaled_codewords`."""
        is_repeat = codes == F.pad(codes, (1, -1), value=self.size + 1)
        flags = torch.stack([is_repeat & (codes < self.size), codes == self.size, codes > self.size], -1)
        features = torch.cat([_running_sums(codes, codewords), flags], -1)
        return self.embedding(features.transpose(1, 2).flatten(2).to(self.embedding.weight.dtype))

    def predict(self, hidden: torch.Tensor, codes: torch.Tensor, codewords: torch.Tensor) -> torch.Tensor:
        """As for `CodeTables`."""
        batch, steps, _ = hidden.shape
        outputs = self.head(hidden).view(batch * steps, self.num_layers, -1).transpose(0, 1).float()
        # Layer l is about to refine the segment that layer l - 1 has just refined.
        coarser = F.pad(_running_sums(codes, codewords)[:, :, -steps:], (0, 0, 0, 0, 1, -1)).to(hidden.dtype)
        shifts = [linear(sums) for linear, sums in zip(self.from_coarser, coarser.unbind(1), strict=True)]
        points = outputs[..., :-2] + torch.stack(shifts).flatten(1, 2)
        precisions = _FIRST_PRECISION / points.shape[-1] * outputs[..., -2:-1].exp()

        entries = codewords[:, : self.size]
        entries = entries / entries.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
        # One product gives each code's -precision * distance**2 / 2, and through a last key the end token's logit.
        ones = torch.ones_like(entries[..., :1])
        keys = F.pad(torch.cat([entries, -entries.square().sum(-1, True) / 2, ones], -1), (0, 1, 0, 1))
        keys[:, -1, -1] = 1
        terms = torch.cat([points, torch.ones_like(precisions), -points.square().sum(-1, True) / 2], -1)
        queries = torch.cat([precisions * terms, outputs[..., -1:] - math.log(self.size)], -1)
        logits = torch.baddbmm(F.pad(self.bias.view(self.num_layers, 1, -1), (0, 1)).float(), queries, keys.mT)
        return logits.unflatten(1, (batch, steps)).permute(1, 2, 0, 3)


def add_holds(logits: torch.Tensor, holds: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Add `(batch, steps, layers)` `holds` to the logits of the codes that would repeat the last steps' `codes`.

    A hold then needs no choice of its own in sampling, and a code is held the longer the better it fits.
    """
    end, previous = logits.shape[-1] - 1, codes[..., -logits.shape[1] :, None].transpose(0, 1)
    holds = holds.permute(2, 0, 1)[..., None].to(logits.dtype) * (previous < end)
    return logits.permute(2, 0, 1, 3).scatter_add(-1, previous.clamp(max=end), holds).permute(1, 2, 0, 3)


def scaled_codewords(codebooks: list[Codebook], codes: torch.Tensor) -> torch.Tensor:
    """`(layers, size + 2, dim)` for all `(size,)` codes, then zeros. The first layer's mean square is 1."""
    codewords = torch.stack([codebook.decode(codes) for codebook in codebooks])
    return F.pad(codewords / codewords[0].square().mean().sqrt().clamp(min=1e-12), (0, 0, 0, 2))


def _running_sums(codes: torch.Tensor, codewords: torch.Tensor) -> torch.Tensor:
    """`(batch, layers, steps, dim)`: each codeword plus the coarser ones of its segment, from the steps before."""
    sums = [F.embedding(codes[:, 0], codewords[0])]
    for layer in range(1, len(codewords)):
        sums.append(F.embedding(codes[:, layer], codewords[layer]) + F.pad(sums[-1], (0, 0, 1, -1)))
    return torch.stack(sums, 1)
