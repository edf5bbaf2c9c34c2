"""What a segmenter is asked for and returns, and how to move between frames and segments.

A batch is *packed*: its items lie end to end in one `(frames, dim)` tensor, so nothing here sees padding. Boundaries
are a boolean array `ends` of shape `(frames,)`, true at the last frame of each segment.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ..devices import to_device
from ..utils import jit

Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Plan:
    """The constraints on one layer's segments, for a packed batch.

    Attributes:
        lengths: `(batch,)` frames per item.
        anchors: `(frames,)` true where a segment may end. It holds every item's last frame, and no gap in it is wider
            than `max_duration`.
        counts: `(batch,)` segments wanted per item. Not read when `threshold` is set.
        max_duration: The longest segment, in frames (the paper's U).
        threshold: In place of a count: a similarity τ, or the penalty for a segment, which may be `(frames,)`.
        options: All of the call's options by name, for a segmenter that has some of its own.
        weights: `(frames,)`, how much each frame's error counts. Only `joint` reads them.
    """

    lengths: Ints
    anchors: Bools
    counts: Ints
    max_duration: int
    threshold: float | Floats | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    weights: torch.Tensor | None = None

    @property
    def offsets(self) -> Ints:
        """`(batch + 1,)` where each item starts in the packed batch, then the total."""
        return np.concatenate([[0], self.lengths.cumsum()])

    def count(self, ends: Bools) -> Ints:
        """`(batch,)` how many segments `ends` gives each item."""
        return np.add.reduceat(ends, self.offsets[:-1], dtype=np.int64)

    def reachable_counts(self) -> Ints:
        """`counts`, moved to the nearest that the anchors and `max_duration` can give."""
        item_ends = np.zeros_like(self.anchors)
        item_ends[self.offsets[1:] - 1] = True
        fewest = self.count(cap_durations(item_ends, self.anchors, self.max_duration))
        return self.counts.clip(fewest, self.count(self.anchors))


class Segments(NamedTuple):
    """What a segmenter found, and what it computed on its way that would be costly to compute again.

    Attributes:
        ends: `(frames,)`, true at each segment's last frame.
        costs: The dynamic programme's table, which serves for any count.
        scores: `(frames, size)`, the codebook's scores of each frame.
    """

    ends: Bools
    costs: Floats | None = None
    scores: torch.Tensor | None = None


class CodeScorer(Protocol):
    """What a segmenter may ask of the layer's codebook."""

    def scores(self, vectors: torch.Tensor) -> torch.Tensor:
        """`(n, dim)` to `(n, size)`. Affine in each vector, and largest at the code that the vector gets."""

    def gains(self, vectors: torch.Tensor) -> torch.Tensor | None:
        """`(n, dim)` to `(n, size)`: half the fall in squared error from each codeword. None if that is `scores`."""


Segmenter = Callable[[torch.Tensor, Plan, CodeScorer], Segments]


def segment_counts(rates: Floats | float, lengths: Ints, max_duration: int) -> Ints:
    """floor(γT), raised to the ceil(T/U) segments that it takes to cover T frames."""
    # The nudge keeps 0.29 * 100 = 28.999... from losing a segment.
    wanted = np.floor(rates * lengths + 1e-6).astype(np.int64)
    return np.maximum(wanted, -(-lengths // max_duration))


@jit()
def cap_durations(ends: Bools, anchors: Bools, max_duration: int) -> Bools:
    """Add the fewest anchors to `ends` that leave no segment longer than `max_duration`, each as late as can be."""
    capped = ends.copy()
    previous_end = previous_anchor = -1
    for frame in range(len(ends)):
        if frame - previous_end > max_duration:
            capped[previous_anchor] = True
            previous_end = previous_anchor
        if anchors[frame]:
            previous_anchor = frame
        if ends[frame]:
            previous_end = frame
    return capped


def to_durations(ends: Bools, device: torch.device) -> torch.Tensor:
    """`(frames,)` segment ends to `(segments,)` durations in frames."""
    return to_device(torch.from_numpy(_durations(ends)), device)


@jit()
def _durations(ends: Bools) -> Ints:
    return np.diff(np.append(-1, np.flatnonzero(ends)))


def pool(frames: torch.Tensor, durations: torch.Tensor) -> torch.Tensor:
    """`(frames, dim)` to `(segments, dim)`: the mean of each segment. If nothing merges, those are the frames."""
    if len(durations) == len(frames):
        return frames
    rows = torch.arange(len(frames), device=frames.device)
    return F.embedding_bag(rows, frames, durations.cumsum(0) - durations, mode="mean")


def unpool(segments: torch.Tensor, durations: torch.Tensor, num_frames: int) -> torch.Tensor:
    """`(segments, ...)` to `(frames, ...)`: each segment's row for each of its frames."""
    if len(segments) == num_frames:
        return segments
    return segments.repeat_interleave(durations, 0, output_size=num_frames)


def best_codes(scores: torch.Tensor) -> torch.Tensor:
    """`(n, size)` scores to the `(n,)` first codes with the largest. On a CPU, NumPy is several times faster."""
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def expand(codes: torch.Tensor, durations: torch.Tensor) -> torch.Tensor:
    """`(..., segments)` codes to `(..., frames)`: each repeated for its duration, then zeros up to the longest row."""
    stops = durations.cumsum(-1)
    frames = torch.arange(int(stops.max()), device=codes.device).expand(*codes.shape[:-1], -1)
    return F.pad(codes, (0, 1)).gather(-1, torch.searchsorted(stops, frames.contiguous(), right=True))


def stack_padded(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack tensors that differ in their last axis, padding it with zeros."""
    if rows[0].ndim == 1:  # This is one call, however many they are.
        return pad_sequence(list(rows), batch_first=True)
    longest = max(row.shape[-1] for row in rows)
    return torch.stack([F.pad(row, (0, longest - row.shape[-1])) for row in rows])


def to_ends(durations: torch.Tensor) -> Bools:
    """`(layers, segments)` durations to `(layers, frames)`, true at the last frame of each segment."""
    stops = durations.cumsum(-1).cpu().numpy()
    ends = np.zeros((len(stops), stops[0, -1] + 1), bool)
    np.put_along_axis(ends, stops, True, -1)
    return ends[:, 1:]
