"""Moving between frames and segments."""

import numpy as np
import torch
from torch.nn import functional as F

from ..utils.devices import to_device
from .plan import Bools


def to_durations(ends: Bools, device: torch.device) -> torch.Tensor:
    """`(frames,)` segment ends to `(segments,)` durations in frames."""
    return to_device(torch.from_numpy(np.diff(np.flatnonzero(ends), prepend=-1)), device)


def pool(frames: torch.Tensor, durations: torch.Tensor) -> torch.Tensor:
    """`(frames, dim)` to `(segments, dim)`: the mean of each segment."""
    rows = torch.arange(len(frames), device=frames.device)
    return F.embedding_bag(rows, frames, durations.cumsum(0) - durations, mode="mean")


def expand(codes: torch.Tensor, durations: torch.Tensor) -> torch.Tensor:
    """`(..., segments)` codes to `(..., frames)`: each repeated for its duration, then zeros up to the longest row."""
    stops = durations.cumsum(-1)
    frames = torch.arange(int(stops.max()), device=codes.device).expand(*codes.shape[:-1], -1)
    return F.pad(codes, (0, 1)).gather(-1, torch.searchsorted(stops, frames.contiguous(), right=True))


def stack_padded(rows: list[torch.Tensor]) -> torch.Tensor:
    """Stack tensors that differ in their last axis, padding it with zeros."""
    longest = max(row.shape[-1] for row in rows)
    return torch.stack([F.pad(row, (0, longest - row.shape[-1])) for row in rows])


def to_ends(durations: torch.Tensor) -> Bools:
    """`(layers, segments)` durations to `(layers, frames)`, true at the last frame of each segment."""
    stops = durations.cumsum(-1).cpu().numpy()
    ends = np.zeros((len(stops), stops[0, -1] + 1), bool)
    np.put_along_axis(ends, stops, True, -1)
    return ends[:, 1:]
