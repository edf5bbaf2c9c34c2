"""Long signals as a stream of windows, in bounded memory. Time is the last axis throughout."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray


class Window(NamedTuple):
    """`values[..., start:stop]` is the window, and the rest is its context."""

    values: torch.Tensor
    start: int
    stop: int


def cut_windows(chunks: Iterable[torch.Tensor], size: int, context: int, lead: int = 0) -> Iterator[Window]:
    """Recut a signal that arrives in chunks of any length into windows of `size`, with `context` on both sides.

    The first `lead` steps, at most `context`, are context alone.
    """
    held, start = None, lead
    for chunk in chunks:
        held = chunk if held is None else torch.cat([held, chunk], -1)
        while held.shape[-1] >= start + size + context:
            yield Window(held[..., : start + size + context], start, start + size)
            held, start = _advance(held, start + size, context)
    while held is not None and start < held.shape[-1]:
        stop = min(start + size, held.shape[-1])
        yield Window(held, start, stop)
        held, start = _advance(held, stop, context)


def _advance(held: torch.Tensor, start: int, context: int) -> tuple[torch.Tensor, int]:
    dropped = max(start - context, 0)
    return held[..., dropped:], start - dropped


def join_windows(windows: Iterable[Window], fade: int) -> Iterator[torch.Tensor]:
    """Drop the context, but fade from each window's right context into the next window, over up to `fade` steps.

    A decoder with memory, or one that rebuilds phase, gives a different waveform in each window. A hard cut between
    two of them would click.
    """
    tail = None
    for values, start, stop in windows:
        body = values[..., start:stop]
        if tail is not None:
            length = min(tail.shape[-1], body.shape[-1])
            ramp = torch.linspace(0, 1, length + 2, device=body.device, dtype=body.dtype)[1:-1]
            body = torch.cat([tail[..., :length].lerp(body[..., :length], ramp), body[..., length:]], -1)
        tail = values[..., stop : stop + fade]
        yield body


def runs(mask: NDArray[np.bool_]) -> list[list[int]]:
    """The start and stop of each run of true values in `(steps,)` booleans."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()  # type: ignore[no-any-return]


def fade_ends(values: torch.Tensor, rise: int, fall: int) -> torch.Tensor:
    """Fade `values` in over their first `rise` steps and out over their last `fall`, in place."""
    values[..., :rise] *= torch.linspace(0, 1, rise, device=values.device)
    values[..., values.shape[-1] - fall :] *= torch.linspace(1, 0, fall, device=values.device)
    return values
