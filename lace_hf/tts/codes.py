"""How codes enter and leave the decoder."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from ..quantization.codebooks import Codebook


class CodeLayers(nn.Module, ABC):
    """The embedding of `(batch, layers, steps)` codes in the delay pattern, and the head that predicts them.

    After a layer's `size` codes come two more values: the end token, and one for the steps before the layer starts.

    Attributes:
        context_steps: How many steps of codes the last step's embedding and logits depend on.
    """

    head: nn.Linear
    context_steps = 1

    def prepare(self, codebooks: list[Codebook]) -> Any:
        """What the other methods need of the codec's codebooks, as their `codewords`. It is made once per prompt."""
        return None

    @abstractmethod
    def embed(self, codes: torch.Tensor, codewords: Any) -> tuple[torch.Tensor, Any]:
        """`(batch, steps, hidden)` embeddings, and any `features` of the codes that `predict` uses again."""

    @abstractmethod
    def predict(self, hidden: torch.Tensor, features: Any, codewords: Any) -> torch.Tensor:
        """`(batch, steps, layers, size + 1)` logits from the `(batch, steps, hidden)` states of the last steps."""


class CodeTables(CodeLayers):
    """The paper's: each code has a free embedding, and a free row in its layer's head."""

    def __init__(self, num_layers: int, size: int, width: int) -> None:
        super().__init__()
        self.num_layers, self.size = num_layers, size
        self.embedding = nn.Embedding(num_layers * (size + 2), width)
        self.head = nn.Linear(width, num_layers * (size + 1))

    def embed(self, codes: torch.Tensor, codewords: None) -> tuple[torch.Tensor, None]:
        first_rows = (self.size + 2) * torch.arange(self.num_layers, device=codes.device)
        return self.embedding(codes.mT + first_rows).sum(-2), None

    def predict(self, hidden: torch.Tensor, features: None, codewords: None) -> torch.Tensor:
        return self.head(hidden).unflatten(-1, (self.num_layers, -1))
