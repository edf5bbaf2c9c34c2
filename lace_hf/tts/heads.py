"""How codes enter and leave the decoder: through the paper's `CodeTables`, or through `TiedCodes`.

Both embed `(batch, layers, steps)` codes in the delay pattern, and predict `(batch, steps, layers, size + 1)` logits.
After a layer's `size` codes come two more values: the end token, and one for the steps before the layer starts.
A step's embedding and logits depend on the codes of the last `context_steps` steps.
"""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from ..quantization.codebooks import Codebook
from .decoders import FEW_ROWS

# A new model's codes should be nearly equally likely, although their squared distances differ by tens.
_INITIAL_PRECISION = 2.0


class CodeTables(nn.Module):
    """The paper's: each code has a free embedding, and a free row in its layer's head."""

    context_steps = 1

    def __init__(self, num_layers: int, size: int, width: int) -> None:
        super().__init__()
        self.num_layers = num_layers
        self.size = size
        self.embedding = nn.Embedding(num_layers * (size + 2), width)
        self.head = nn.Linear(width, num_layers * (size + 1))

    def prepare(self, codebooks: list[Codebook]) -> None:
        """Tables need nothing of the codec's codebooks."""

    def embed(self, codes: torch.Tensor, codewords: None, only_last: bool = False) -> tuple[torch.Tensor, None]:
        """`(batch, steps, hidden)`: the sum of the layers' embeddings."""
        codes = codes[..., -1:] if only_last else codes
        first_rows = (self.size + 2) * torch.arange(self.num_layers, device=codes.device)
        return self.embedding(codes.mT + first_rows).sum(-2), None

    def predict(self, hidden: torch.Tensor, sums: None, codewords: None) -> torch.Tensor:
        """The logits, from the decoder's `(batch, steps, hidden)` output."""
        return self.head(hidden).unflatten(-1, (self.num_layers, -1))


class Codewords(NamedTuple):
    """The codebooks, as `TiedCodes` uses them.

    Attributes:
        vectors: `(layers, size + 2, dim)`: the codewords, then zeros. The first layer's mean square is 1.
        keys: `(layers, size + 1, dim + 3)`. Their product with a query is each code's -precision * distance**2 / 2,
            and through the last key the end token's logit.
        from_coarser: `(layers, dim, dim)`: the matrices of those linear layers, so that one product applies them all.
        steps, rows: `(layers, layers)`, for the last of `context_steps` steps: where each layer gave its code to each
            layer's segment, and the row of its first codeword among all `vectors`. A finer layer's is past them.
    """

    vectors: torch.Tensor
    keys: torch.Tensor
    from_coarser: torch.Tensor
    steps: torch.Tensor
    rows: torch.Tensor

    def latents(self, codes: torch.Tensor) -> torch.Tensor:
        """`(batch, segments, dim)` for `(batch, layers, segments)` codes without the delay."""
        first_rows = self.vectors.shape[1] * torch.arange(len(self.vectors), device=codes.device)
        return F.embedding(codes + first_rows[:, None], self.vectors.flatten(0, 1)).sum(1)


class TiedCodes(nn.Module):
    """For `tie_codewords`: codes stand for their codewords, so what is learned of one carries over to its neighbours.

    The input is each layer's sum of codewords so far, which is the segment's latent at that depth. A head predicts
    the mean and the precision of a Gaussian, and a code is the likelier the nearer its codeword is to that mean.
    """

    def __init__(self, num_layers: int, size: int, width: int, dim: int) -> None:
        super().__init__()
        self.num_layers = num_layers
        self.size = size
        self.context_steps = num_layers + 1
        self.embedding = nn.Linear(num_layers * (dim + 3), width)
        self.head = nn.Linear(width, num_layers * (dim + 2))
        self.from_coarser = nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in range(num_layers))
        self.bias = nn.Parameter(torch.zeros(num_layers * size))

    def prepare(self, codebooks: list[Codebook]) -> Codewords:
        """What the other methods need of the codec's codebooks. It is made once for each prompt."""
        every_code = torch.arange(self.size, device=self.bias.device)
        vectors = torch.stack([codebook.decode(every_code) for codebook in codebooks])
        vectors = F.pad(vectors / vectors[0].square().mean().sqrt().clamp(min=1e-12), (0, 0, 0, 2))
        entries = vectors[:, : self.size]
        entries = entries / entries.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
        ones = torch.ones_like(entries[..., :1])
        keys = F.pad(torch.cat([entries, -entries.square().sum(-1, True) / 2, ones], -1), (0, 1, 0, 1))
        keys[:, -1, -1] = 1
        # An adapter may wrap a layer, so its matrix is what it makes of the identity.
        identity = torch.eye(vectors.shape[-1], device=vectors.device, dtype=self.bias.dtype)
        from_coarser = torch.stack([linear(identity) for linear in self.from_coarser])
        layers = torch.arange(self.num_layers, device=vectors.device)
        ages = layers - layers[:, None]
        steps = self.context_steps - 1 - ages.clamp(min=0)
        rows = (self.size + 2) * torch.where(ages < 0, self.num_layers, layers[:, None])
        return Codewords(vectors, keys, from_coarser, steps, rows)

    def embed(
        self, codes: torch.Tensor, codewords: Codewords, only_last: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`(batch, steps, hidden)` embeddings, and the sums of codewords, which `predict` uses again."""
        if only_last and codes.shape[-1] == self.context_steps:
            sums = _last_sums(codes, codewords)
            before = codes[..., -2:-1]
            codes = codes[..., -1:]
        else:
            sums = _running_sums(codes, codewords.vectors)
            before = F.pad(codes, (1, -1), value=self.size + 1)
        is_repeat = (codes == before) & (codes < self.size)
        has_ended = codes == self.size
        has_not_started = codes > self.size
        flags = torch.stack([is_repeat, has_ended, has_not_started], -1)
        inputs = torch.cat([sums, flags], -1).transpose(1, 2).flatten(2)
        return self.embedding(inputs.to(self.embedding.weight.dtype)), sums

    def predict(self, hidden: torch.Tensor, sums: torch.Tensor, codewords: Codewords) -> torch.Tensor:
        """The logits, from the decoder's `(batch, steps, hidden)` output for the last steps of `sums`."""
        batch, steps, _ = hidden.shape
        outputs = self.head(hidden).view(batch * steps, self.num_layers, -1).transpose(0, 1).float()
        # Layer l is about to refine the segment that layer l - 1 has just refined.
        coarser = F.pad(sums[:, :, -steps:].transpose(0, 1), (0, 0, 0, 0, 0, 0, 1, -1)).flatten(1, 2)
        means = outputs[..., :-2] + coarser.to(codewords.from_coarser.dtype) @ codewords.from_coarser
        precisions = _INITIAL_PRECISION / means.shape[-1] * outputs[..., -2:-1].exp()

        terms = torch.cat([means, torch.ones_like(precisions), -means.square().sum(-1, True) / 2], -1)
        queries = torch.cat([precisions * terms, outputs[..., -1:] - math.log(self.size)], -1)
        bias = F.pad(self.bias.view(self.num_layers, 1, -1), (0, 1)).float()
        # The logits are small differences of large terms, which half precision would swamp.
        with torch.autocast(hidden.device.type, enabled=False):
            logits = self.match(queries, codewords.keys, bias)
        return logits.unflatten(1, (batch, steps)).permute(1, 2, 0, 3)

    def match(self, queries: torch.Tensor, keys: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        """`queries @ keys.mT + bias`. It is the largest product of a step, and an export arranges it otherwise."""
        if 1 < queries.shape[1] <= FEW_ROWS and queries.is_cpu:
            return (keys @ queries.mT).mT.contiguous() + bias
        return torch.baddbmm(bias, queries, keys.mT)


def _running_sums(codes: torch.Tensor, codewords: torch.Tensor) -> torch.Tensor:
    """`(batch, layers, steps, dim)`: each codeword plus the coarser ones of its segment, from the steps before."""
    sums = [F.embedding(codes[:, 0], codewords[0])]
    for layer in range(1, len(codewords)):
        sums.append(F.embedding(codes[:, layer], codewords[layer]) + F.pad(sums[-1], (0, 0, 1, -1)))
    return torch.stack(sums, 1)


def _last_sums(codes: torch.Tensor, codewords: Codewords) -> torch.Tensor:
    """The last step of `_running_sums`, in a few operations however many layers there are."""
    vectors = codewords.vectors.flatten(0, 1)
    rows = codes.gather(-1, codewords.steps.expand(codes.shape[0], -1, -1)) + codewords.rows
    # The last of all vectors is zeros.
    return F.embedding(rows.clamp(max=len(vectors) - 1), vectors).sum(1)[:, :, None]


def add_repeat_logits(logits: torch.Tensor, repeat_logits: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """For `hold_token`: add `(batch, steps, layers)` `repeat_logits` to the logit of each layer's input code.

    A repeat then needs no choice of its own in sampling, and a code is repeated the longer the better it fits.
    """
    end = logits.shape[-1] - 1
    previous = codes[..., -logits.shape[1] :, None].transpose(0, 1)
    repeats = repeat_logits.permute(2, 0, 1)[..., None].to(logits.dtype) * (previous < end)
    return logits.permute(2, 0, 1, 3).scatter_add(-1, previous.clamp(max=end), repeats).permute(1, 2, 0, 3)
