"""Streamers for transformers' `generate`, which give audio to another thread while it runs."""

import queue
from abc import abstractmethod
from collections.abc import Iterator
from typing import Self

import torch
from transformers.generation import BaseStreamer

from .streaming import LiveDecoder
from .tokens import from_codes


class AudioStreamer(BaseStreamer):
    """An iterator of audio. That is decoded by the thread that reads it, so that generation does not wait."""

    def __init__(self, timeout: float | None) -> None:
        self._queue = queue.SimpleQueue[torch.Tensor | None]()
        self._has_ended = False
        self._audio = filter(torch.numel, self._decode(self._received(timeout)))

    def put(self, value: torch.Tensor) -> None:
        """Take the prompt, or what was generated next."""
        if self._has_ended:
            raise ValueError("This streamer has ended. Call streamer() for each generation.")
        value = torch.as_tensor(value)
        self._check(value)
        self._queue.put(value.to("cpu", copy=True))

    def end(self) -> None:
        """Note that no more will come."""
        self._has_ended = True
        self._queue.put(None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> torch.Tensor:
        return next(self._audio)

    def _received(self, timeout: float | None) -> Iterator[torch.Tensor]:
        while (value := self._queue.get(timeout=timeout)) is not None:
            yield value

    @abstractmethod
    def _check(self, value: torch.Tensor) -> None:
        """Raise a `ValueError` for a batch."""

    @abstractmethod
    def _decode(self, values: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        """The audio of all that is put, of which the prompt is first."""


class FrameStreamer(AudioStreamer):
    """Takes `(1, layers)` plain codes, and yields `(samples,)` on the CPU. `LaceCodecModel.streamer` makes it."""

    def __init__(self, decoder: LiveDecoder, timeout: float | None, end_code: int | None) -> None:
        super().__init__(timeout)
        self._decoder = decoder
        self._end_code = end_code

    def _check(self, value: torch.Tensor) -> None:
        if value.ndim not in (2, 3) or len(value) != 1:
            raise ValueError(f"A streamer takes one sequence, as (1, layers) for each frame, not {tuple(value.shape)}.")

    def _decode(self, values: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        for index, value in enumerate(values):
            if index == 0 and value.ndim == 2:  # The ids of a text. A prompt of frames is a part of the audio.
                continue
            frames = value.view(1, -1, value.shape[-1])
            if self._end_code is not None and (frames[0, -1] == self._end_code).all():
                break
            yield self._decoder.push(from_codes(frames.mT)).cpu()
        yield self._decoder.flush().cpu()
