"""One quantizer layer: how it picks a code, and what the code stands for."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Lookup(NamedTuple):
    """`(segments, dim)` codewords, and each segment's two `(segments,)` mean squared errors."""

    codewords: torch.Tensor
    commitment_loss: torch.Tensor
    codebook_loss: torch.Tensor


class Codebook(nn.Module, ABC):
    """A quantizer layer. It computes in float32, whatever dtype holds its weights."""

    passes_gradients: ClassVar[bool]
    """Whether `forward` has a straight-through estimator of its own. If not, one spans the whole stack."""
    dim: int
    """The width of its vectors."""

    @abstractmethod
    def scores(self, vectors: torch.Tensor) -> torch.Tensor:
        """`(n, dim)` to `(n, size)`. Affine in each vector, and largest at the code that the vector gets."""

    def gains(self, vectors: torch.Tensor) -> torch.Tensor | None:
        """`(n, dim)` to `(n, size)`: half the fall in squared error from each codeword. None if that is `scores`."""
        return None

    @abstractmethod
    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """`(...)` codes to `(..., dim)` codewords."""

    @abstractmethod
    def forward(self, vectors: torch.Tensor, codes: torch.Tensor) -> Lookup:
        """The codewords of the `(segments,)` codes that the `(segments, dim)` vectors got, with the losses."""


class EuclideanCodebook(Codebook):
    """Nearest-neighbour codewords that follow a moving average of the vectors that they get (see `losses.py`).

    Setting `is_frozen` stops that.

    Buffers:
        embed: `(size, dim)` codewords. Fresh ones are zero and dead, so the first training steps fill them. Any
            others are alive, however they got here.
        usage: `(size,)` moving average of each code's frames per batch. Large batches are scaled to a mean of 1.
    """

    passes_gradients = False
    embed: torch.Tensor
    usage: torch.Tensor

    def __init__(self, embed: torch.Tensor) -> None:
        super().__init__()
        self.dim = embed.shape[1]
        self.is_frozen = False
        self.register_buffer("embed", embed)
        self.register_buffer("usage", embed.new_zeros(len(embed)))

    def scores(self, vectors: torch.Tensor) -> torch.Tensor:
        return _nearness(vectors, self.embed.float())

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return F.embedding(codes, self.embed).float()

    def forward(self, vectors: torch.Tensor, codes: torch.Tensor) -> Lookup:
        codewords = self.decode(codes)
        error = (vectors - codewords).square().mean(-1)
        return Lookup(codewords, error, torch.zeros_like(error))


class ProjectedCodebook(Codebook):
    """Descript's layer: it picks by cosine in a narrow projection, and learns by gradient."""

    passes_gradients = True

    def __init__(self, size: int, dim: int, narrow_dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.in_proj = nn.Linear(dim, narrow_dim)
        self.codebook = nn.Embedding(size, narrow_dim)
        self.out_proj = nn.Linear(narrow_dim, dim)

    def scores(self, vectors: torch.Tensor) -> torch.Tensor:
        # The vector's own length scales all its cosines alike. Leaving it out keeps the scores affine.
        return _project(self.in_proj, vectors) @ F.normalize(self.codebook.weight.float(), dim=-1).T

    def gains(self, vectors: torch.Tensor) -> torch.Tensor:
        narrow = self.codebook.weight.float()
        weight = self.out_proj.weight.float()
        bias = self.out_proj.bias.float()
        energies = ((narrow @ (weight.T @ weight) + 2 * bias @ weight) * narrow).sum(-1) + bias @ bias
        return (vectors @ weight) @ narrow.T + (vectors @ bias)[:, None] - energies / 2

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return _project(self.out_proj, self.codebook(codes).float())

    def forward(self, vectors: torch.Tensor, codes: torch.Tensor) -> Lookup:
        projected = _project(self.in_proj, vectors)
        narrow = self.codebook(codes).float()
        codewords = _project(self.out_proj, narrow.detach() + (projected - projected.detach()))
        return Lookup(codewords, *vq_losses(projected, narrow))


class ProjectedEuclideanCodebook(ProjectedCodebook):
    """The Higgs tokenizer's layer: it picks the nearest neighbour in a narrow projection."""

    def scores(self, vectors: torch.Tensor) -> torch.Tensor:
        return _nearness(_project(self.in_proj, vectors), self.codebook.weight.float())


def vq_losses(vectors: torch.Tensor, codewords: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The commitment and the codebook loss of each row. They are equal, but each moves only its own side."""
    return (vectors - codewords.detach()).square().mean(-1), (vectors.detach() - codewords).square().mean(-1)


def _nearness(vectors: torch.Tensor, codewords: torch.Tensor) -> torch.Tensor:
    """Minus half the squared distances, without the vectors' own squares."""
    return torch.addmm(torch.linalg.vector_norm(codewords, dim=-1).square(), vectors, codewords.T, beta=-0.5)


def _project(linear: nn.Linear, vectors: torch.Tensor) -> torch.Tensor:
    return F.linear(vectors, linear.weight.float(), linear.bias.float())
