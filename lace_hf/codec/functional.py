"""LACE on bare latents and codebooks."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from ..quantization.bitrate import Sizes
from ..quantization.budget import Budget
from ..quantization.codebooks import EuclideanCodebook, Lookup, vq_losses
from ..quantization.losses import LOSS_NAMES, straight_through_pass
from ..quantization.options import OptionFields
from ..quantization.quantizer import Quantizer, Stack, split_items
from ..quantization.rate_control import encode_items
from ..quantization.resolution import resolve
from ..quantization.segments import stack_padded
from ..quantization.vbr import Item
from .feature_extraction_lace import lengths_from_mask


@dataclass(frozen=True)
class QuantizerOutput:
    """The result of `quantize`.

    Attributes:
        audio_codes: `(batch, layers, segments)` int64.
        durations: `(batch, layers, segments)` int64, in frames. A duration of 0 is padding.
        quantized: `(batch, frames, dim)` sum of the codewords, zero in the padding.
        commitment_loss, codebook_loss: The mean squared distance between segment means and their codewords, over all
            real frames and summed over layers. The first moves the latents, and the second the codebooks.
        quantization_error: The mean square of the residual after the last layer. It moves the latents.
    """

    audio_codes: torch.Tensor
    durations: torch.Tensor
    quantized: torch.Tensor
    commitment_loss: torch.Tensor
    codebook_loss: torch.Tensor
    quantization_error: torch.Tensor


class _GivenCodebook(EuclideanCodebook):
    """The caller's codewords, which may learn by gradient."""

    def forward(self, vectors: torch.Tensor, codes: torch.Tensor) -> Lookup:
        codewords = self.decode(codes)
        return Lookup(codewords, *vq_losses(vectors, codewords))


def quantize(
    latents: torch.Tensor,
    codebooks: torch.Tensor,
    padding_mask: torch.Tensor | None = None,
    *,
    frame_rate: float | None = None,
    **options: Any,
) -> QuantizerOutput:
    """Quantize with LACE, for any nearest-neighbour residual vector quantizer.

    Each item is quantized alone, so its tokens do not depend on the batch. The gradients of `quantized` pass straight
    through to `latents`, and also reach the chosen codewords if `codebooks` requires gradients.

    Args:
        latents: `(batch, frames, dim)` floats.
        codebooks: `(layers, size, dim)` floats.
        padding_mask: `(batch, frames)`, 1 for real frames and then 0 for padding.
        frame_rate: Frames per second. Only `bandwidth` needs it.
        options: As in docs/reference/options.md. The defaults are `joint` at rate 0.4, with every layer.
    """
    if latents.ndim != 3 or codebooks.ndim != 3 or latents.shape[-1] != codebooks.shape[-1]:
        raise ValueError(
            "latents must be (batch, frames, dim) and codebooks (layers, size, dim) with the same dim, "
            f"not {tuple(latents.shape)} and {tuple(codebooks.shape)}."
        )
    if latents.numel() == 0 or codebooks.numel() == 0:
        raise ValueError(f"Empty latents or codebooks: shapes {tuple(latents.shape)} and {tuple(codebooks.shape)}.")
    if (options.get("bandwidth") is not None or options.get("vbr")) and not (frame_rate and frame_rate > 0):
        raise ValueError("A bandwidth is in kbps, so quantize needs the latents' frame_rate too.")
    sizes = Sizes(frame_rate or 1.0, codebooks.shape[1], len(codebooks))
    chosen = resolve(asdict(OptionFields()), options, sizes)
    budget = Budget(chosen, sizes)
    lengths = lengths_from_mask(padding_mask, len(latents), latents.shape[1])
    items = [item[:length] for item, length in zip(latents, lengths, strict=True)]
    # A sum is non-finite if any term is, and costs a fraction of an element-wise test.
    if not all(values.sum(dtype=torch.float32).isfinite() for values in [*items, codebooks]):
        raise ValueError("The latents or the codebooks hold NaN or infinite values.")

    quantizer = Quantizer([Stack([_GivenCodebook(embed) for embed in codebooks])])
    tokens = []
    quantized = torch.zeros_like(latents)
    losses = []
    for index, item in enumerate(items):
        layers = encode_items(quantizer, item, [Item.without_audio(budget, len(item))], chosen)
        passed = straight_through_pass(quantizer, item, layers, chosen.layerwise)
        quantized[index, : len(item)] = passed.latents
        losses.append(passed.losses * (len(item) / sum(lengths)))
        tokens += split_items(layers)
    return QuantizerOutput(
        audio_codes=stack_padded([own.codes for own in tokens]),
        durations=stack_padded([own.durations for own in tokens]),
        quantized=quantized,
        **dict(zip(LOSS_NAMES, torch.stack(losses).sum(0), strict=True)),
    )
