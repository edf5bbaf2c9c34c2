"""A short name for the weights that turn tokens into audio."""

import hashlib
from collections.abc import Iterable

import torch

from ..backbones import Backbone

FINGERPRINT_BYTES = 12


def digest(backbone: Backbone, rounded_to: torch.dtype = torch.float32) -> str:
    """A hash of the decoder's and the codebooks' values, in hexadecimal. It does not depend on their names."""
    tensors = list(backbone.decoder_module().parameters())
    tensors += [tensor for name, tensor in backbone.codebooks.state_dict().items() if not name.endswith(".usage")]
    return _hash(tensors, rounded_to)


def digests_in_every_dtype(backbone: Backbone) -> list[str]:
    """The digest of the weights as they are, then as each half-precision dtype would hold them."""
    return [digest(backbone, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)]


def weights_digest(model: torch.nn.Module) -> str:
    """A hash of all of a model's values. Results carry it, so that a card can tell whose they are."""
    return _hash(model.state_dict().values(), torch.float32)


def _hash(tensors: Iterable[torch.Tensor], rounded_to: torch.dtype) -> str:
    values = (tensor.detach().to(rounded_to).float().cpu().numpy().astype("<f4", order="C") for tensor in tensors)
    parts = sorted(hashlib.sha256(array.data).digest() for array in values)
    return hashlib.sha256(b"".join(parts)).digest()[:FINGERPRINT_BYTES].hex()
