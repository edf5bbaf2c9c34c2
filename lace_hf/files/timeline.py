"""The blocks of a .lace file that a stretch of time needs, with silence in place of damage if that is asked for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..byte_io import Input
from ..format.contents import MAX_EXPANSION, NO_CODE, Block, Damage, LaceFileError, most_samples
from ..format.reader import LaceReader
from ..interrupts import held_interrupt

_SILENCE_FRAMES = 512


class Gap(NamedTuple):
    """Damage from `start` to `end` seconds of the whole recording. With no `end`, all after `start` is lost."""

    start: float
    end: float | None
    description: str


@dataclass(frozen=True)
class Request:
    """What to decode: the arguments of `decode_file` that have these names."""

    start: float = 0.0
    end: float | None = None
    salvage: bool = False
    max_expansion: float = MAX_EXPANSION
    keep_location: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.start < 2**40:
            raise ValueError(f"start must be a time from 0 s on, not {self.start:g}.")
        if self.end is not None and not self.end > self.start:
            raise ValueError(f"There is no sample between start {self.start:g} s and end {self.end:g} s.")
        if not self.max_expansion > 0:
            raise ValueError(f"max_expansion must be above 0, not {self.max_expansion:g}.")


class Timeline:
    """Reads a file's blocks once, and deals with damage and size as the request says.

    Args:
        size: The file's bytes, if they are known in advance.

    Attributes:
        gaps: With `salvage`, the damage that has been met so far.
    """

    def __init__(self, reader: LaceReader, request: Request, size: int = 0) -> None:
        self.reader = reader
        self.header = reader.header
        self.request = request
        self._size = size
        self.gaps: list[Gap] = []
        rate = self.header.sampling_rate
        self._samples_held = 2**63 - 1
        self._asked = range(round(request.start * rate), round(min(request.end or math.inf, 2**41) * rate))
        if not self._asked:
            raise ValueError(f"There is no sample between start {request.start:g} s and end {request.end:g} s.")
        self.frames = range(self.header.frames_of(self._asked.start + 1) - 1, self.header.frames_of(self._asked.stop))

    @classmethod
    def of(cls, source: Input, request: Request) -> "Timeline":
        """That of an input, from its start."""
        source.seek(0)
        return cls(LaceReader(source, source.label), request, source.bytes_known)

    @property
    def samples(self) -> range:
        """The samples that were asked for. They shrink to those that the file has, once its end has been read."""
        stated = self.reader.trailer.num_samples if self.reader.trailer else self._samples_held
        return range(self._asked.start, min(self._asked.stop, stated, self._samples_held))

    def blocks(self, first_frame: int) -> Iterator[Block]:
        """Yield the blocks from the one that holds `first_frame`. Silent ones stand in for those that are lost."""
        for item in self.reader:
            # An interrupt ends a stream from a pipe before its end has come.
            if isinstance(item, Damage) and not (item.stop is None and held_interrupt()):
                self._accept(item)
            if item.stop is None:
                self._samples_held = self.header.samples_of(item.start)
            elif item.stop > first_frame:
                self._check_size(item.stop)
                if isinstance(item, Block):
                    yield item
                else:
                    yield from self._silence(max(item.start, first_frame), item.stop)
        if not self.samples:
            seconds = self.samples.stop / self.header.sampling_rate
            if not seconds:
                raise LaceFileError(f"{self.reader.name} has no whole block, so there is no audio to decode.")
            raise ValueError(f"start must be from 0 to under the audio's {seconds:.2f} s, not {self.request.start:g}.")

    def survey(self) -> int:
        """Raise whatever decoding would raise of the file, and return the number of samples."""
        for block in self.blocks(self.frames.start):
            if block.start >= self.frames.stop:
                break
        return len(self.samples)

    def _accept(self, damage: Damage) -> None:
        is_whole = self.request.start == 0 and self.request.end is None
        stop = math.inf if damage.stop is None else damage.stop
        if is_whole or max(damage.start, self.frames.start) < min(stop, self.frames.stop):
            if not self.request.salvage:
                raise self.reader.error(damage)
            self.gaps.append(Gap(*self.reader.seconds(damage), self.reader.describe(damage)))

    def _check_size(self, frames_so_far: int) -> None:
        header = self.header
        size = max(self._size, self.reader.bytes_read)
        samples = header.samples_per_frame * (min(frames_so_far, self.frames.stop) - self.frames.start)
        if samples > most_samples(size, self.request.max_expansion):
            raise LaceFileError(
                f"{self.reader.name} asks for {samples:,.0f} samples from {size:,} bytes, which is more than "
                f"{self.request.max_expansion:,.0f} for each. If you trust it, raise --max-expansion."
            )

    def _silence(self, start: int, stop: int) -> Iterator[Block]:
        for first in range(start, stop, _SILENCE_FRAMES):
            shape = (self.header.channels, self.header.num_quantizers, min(_SILENCE_FRAMES, stop - first))
            yield Block(first, np.broadcast_to(np.int64(NO_CODE), shape), np.broadcast_to(np.False_, shape))
