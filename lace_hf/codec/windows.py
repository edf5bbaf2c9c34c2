"""How a model cuts a stream into windows, for tensors, files and streaming alike. Time is the last axis throughout."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..backbones import Backbone
from ..quantization.budget import Budget
from ..quantization.options import MAX_FRAMES, Options
from .configuration_lace_codec import LaceCodecConfig

# What a backbone that needs context waits for in live coding. The spectral one sees little that lies further ahead.
_LOOK_AHEAD_SECONDS = 0.24


@dataclass(frozen=True)
class Windowing:
    """How a model cuts a stream into windows. Lengths are in frames.

    Attributes:
        chunk_frames: For live coding, the length of a window. 0 is the config's windows.
    """

    backbone: Backbone
    config: LaceCodecConfig
    chunk_frames: int = 0

    @property
    def size(self) -> int | None:
        """The length of a window, or None for one pass."""
        return self.chunk_frames or self.config.window_frames

    @property
    def longest(self) -> int:
        """The same, but one pass is a window that is too long to be allowed."""
        return self.size or MAX_FRAMES + 1

    @cached_property
    def context(self) -> int:
        """What the networks see again before a window."""
        return self.backbone.context_frames(self.config.context_frames)

    @cached_property
    def look_ahead(self) -> int:
        """What they wait for after it."""
        live = round(_LOOK_AHEAD_SECONDS * self.config.frame_rate)
        return min(live, self.context) if self.chunk_frames else self.context

    @property
    def lead(self) -> int:
        """What the decoder needs before a stretch, to give it as it is in the whole."""
        return max(self.backbone.memory_frames, self.context)

    @property
    def device(self) -> torch.device:
        return self._weight.device

    @cached_property
    def _weight(self) -> torch.Tensor:
        return next(self.backbone.parameters())

    def budget(self, options: Options, first_frame: int = 0) -> Budget:
        """That of the window that starts at this frame. A live chunk stands alone."""
        if self.chunk_frames:
            return Budget(options, self.config.sizes)
        return Budget(options, self.config.sizes, first_frame, self.size)

    def check_length(self, num_frames: int) -> None:
        """Raise if one window of this length is too long."""
        if num_frames > MAX_FRAMES:
            limit = MAX_FRAMES / self.config.frame_rate
            raise ValueError(f"One pass takes at most {limit:.0f} s of audio. Set the config's window_seconds.")


class Window(NamedTuple):
    """`values[..., start:stop]` is the window, and the rest is its context."""

    values: torch.Tensor
    start: int
    stop: int


@dataclass
class Chunker:
    """Recuts a signal that arrives in chunks of any length into windows, with context `before` and `after` each.

    Attributes:
        size: The length of a window.
        is_eager: Give a shorter window rather than wait for a whole one.
        start: Where the next window starts in what is held. At first, that many steps are context alone.
    """

    size: int
    before: int
    after: int
    is_eager: bool = False
    start: int = 0
    held: torch.Tensor | None = None

    def feed(self, chunk: torch.Tensor | None, is_last: bool) -> Iterator[Window]:
        """Yield the windows that this chunk completes, or if the signal ends with it, all that are left."""
        if chunk is not None:
            self.add(chunk)
        return self._windows(is_last)

    def add(self, chunk: torch.Tensor) -> None:
        """Hold a chunk, without cutting it yet."""
        self.held = chunk if self.held is None else torch.cat([self.held, chunk], -1)

    def take(self, size: int, has_ended: bool) -> Window | None:
        """The next window, of this size, if it has come. At the end of the signal it may be shorter."""
        if self.held is None:
            return None
        ready = self.held.shape[-1] - self.start - (0 if has_ended else self.after)
        if ready < (1 if has_ended or self.is_eager else size):
            return None
        stop = self.start + min(ready, size)
        window = Window(self.held[..., : stop + self.after], self.start, stop)
        dropped = max(stop - self.before, 0)
        self.held = self.held[..., dropped:]
        self.start = stop - dropped
        return window

    def _windows(self, is_last: bool) -> Iterator[Window]:
        while window := self.take(self.size, has_ended=False):
            yield window
        while is_last and (window := self.take(self.size, has_ended=True)):
            yield window


@dataclass
class Crossfade:
    """Drops the context, but fades from each window's right context into the next window, over up to `fade` steps.

    A decoder with memory, or one that rebuilds phase, gives a different waveform in each window. A hard cut between
    two of them would click.
    """

    fade: int
    tail: torch.Tensor | None = None

    def join(self, window: Window) -> torch.Tensor:
        """The next stretch of the signal."""
        values, start, stop = window
        body = values[..., start:stop]
        if self.tail is not None:
            length = min(self.tail.shape[-1], body.shape[-1])
            ramp = torch.linspace(0, 1, length + 2, device=body.device, dtype=body.dtype)[1:-1]
            body = torch.cat([self.tail[..., :length].lerp(body[..., :length], ramp), body[..., length:]], -1)
        self.tail = values[..., stop : stop + self.fade]
        return body


def runs(mask: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of equal values in `(steps,)` booleans."""
    return itertools.pairwise([0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(mask)])


def fade_ends(values: torch.Tensor, rise: int, fall: int) -> torch.Tensor:
    """Fade `values` in over their first `rise` steps and out over their last `fall`, in place."""
    if not (rise or fall):
        return values
    values[..., :rise] *= torch.linspace(0, 1, rise, device=values.device)
    values[..., values.shape[-1] - fall :] *= torch.linspace(1, 0, fall, device=values.device)
    return values
