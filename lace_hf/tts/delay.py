"""The delay pattern: layer l runs l steps behind the first, so each code is predicted after the coarser ones."""

import torch


def apply_delay(codes: torch.Tensor, lengths: torch.Tensor, before: int, after: int) -> torch.Tensor:
    """`(batch, layers, segments)` to `(batch, layers, segments + layers)` steps.

    Each layer holds `before` until it starts, and `after` once its item's `(batch,)` `lengths` run out.
    """
    _, num_layers, num_segments = codes.shape
    steps, layers = torch.arange(num_segments + num_layers), torch.arange(num_layers)
    segments = (steps - layers[:, None]).to(codes.device).expand(len(codes), -1, -1)
    delayed = codes.gather(-1, segments.clamp(0, num_segments - 1))
    return delayed.masked_fill(segments < 0, before).masked_fill(segments >= lengths[:, None, None], after)


def undo_delay(delayed: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """The inverse of `apply_delay`: `(batch, layers, segments)` up to the longest item, with zeros as padding."""
    segments = torch.arange(int(lengths.max()), device=delayed.device)
    steps = segments + torch.arange(delayed.shape[1], device=delayed.device)[:, None]
    return delayed.gather(-1, steps.expand(len(delayed), -1, -1)).masked_fill(segments >= lengths[:, None, None], 0)
