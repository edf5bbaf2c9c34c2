"""Padding masks to lengths."""

import torch


def lengths_from_mask(padding_mask: torch.Tensor | None, batch_size: int, length: int) -> list[int]:
    """The length of each item under a `(batch, length)` mask of ones, then zeros. No mask means no padding."""
    if padding_mask is None:
        return [length] * batch_size
    if not isinstance(padding_mask, torch.Tensor):
        raise ValueError("The padding_mask must be a tensor. Give options by name, as in num_quantizers=8.")
    if padding_mask.shape not in ((batch_size, length), (batch_size, 1, length)):
        raise ValueError(f"padding_mask must have shape {(batch_size, length)}, not {tuple(padding_mask.shape)}.")
    mask = padding_mask.reshape(batch_size, length).bool()
    if (mask[:, 1:] > mask[:, :-1]).any():
        raise ValueError("padding_mask must be ones followed by zeros: pad on the right only.")
    lengths: list[int] = mask.count_nonzero(-1).tolist()
    if 0 in lengths:
        raise ValueError(f"Item {lengths.index(0)} is empty: its padding_mask is all zeros.")
    return lengths
