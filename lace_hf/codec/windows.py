"""Long signals as a stream of windows, in bounded memory. Time is the last axis throughout."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch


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
