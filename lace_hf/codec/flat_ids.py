"""Tokens as one sequence of ids, for a language model. See docs/reference/language-model.md.

An id either gives a layer a new code, or waits some frames. A code lands on the frame of the code before it if its
layer is higher, and otherwise on the next frame. After a wait, it lands on the frame that the wait reached.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..migrations import FLAT_IDS_UPGRADE
from ..quantization.options import MAX_DURATION
from ..quantization.segments import Ints, stack_padded
from .functional import QuantizerOutput
from .tokens import LaceTokens, check_tokens

# Version 1 was `(duration - 1) * codebook_size + code`.
IDS_VERSION = 2

Sequences = torch.Tensor | ArrayLike | Sequence[torch.Tensor | ArrayLike]
"""One sequence of ids, a list of such sequences, or `(batch, ids)`."""


@dataclass(frozen=True)
class FlatIds:
    """The vocabulary of flat ids: each layer's codes in turn, and then the waits of 1 to `max_duration` frames."""

    codebook_size: int
    num_quantizers: int
    max_duration: int = MAX_DURATION

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if not isinstance(size, Integral) or size < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}.")

    def __len__(self) -> int:
        return self.first_wait + self.max_duration

    @property
    def first_wait(self) -> int:
        """The id that waits one frame. Those below it are codes."""
        return self.num_quantizers * self.codebook_size

    def flatten(self, codes: Ints, durations: Ints) -> Ints:
        """`(layers, segments)` codes and durations to `(ids,)`."""
        layers, segments = durations.nonzero()
        starts = (durations.cumsum(-1) - durations)[layers, segments]
        order = starts.argsort(kind="stable")
        layers = layers[order]
        segments = segments[order]
        starts = starts[order]
        # The end counts as the start of another sequence, so sequences can be joined.
        gaps = np.diff(starts, append=durations[0].sum())
        implied_gaps = np.diff(layers, append=0) <= 0
        pairs = np.stack([layers * self.codebook_size + codes[layers, segments], self.first_wait + gaps - 1], -1)
        return pairs[np.stack([np.ones_like(implied_gaps), gaps != implied_gaps], -1)]

    def changes(self, ids: Ints) -> Ints:
        """Any `(ids,)` of the vocabulary to `(layers, frames)`: the code that starts at each frame, or else -1."""
        is_code = ids < self.first_wait
        layers, codes = np.divmod(ids, self.codebook_size)
        previous_layers = np.append(-1, np.where(is_code, layers, -1))[:-1]
        frames = np.where(is_code, layers <= previous_layers, ids - self.first_wait + 1).cumsum()
        changes = np.full((self.num_quantizers, frames[-1] + is_code[-1] if len(ids) else 0), -1)
        changes[layers[is_code], frames[is_code]] = codes[is_code]
        return changes

    def unflatten(self, ids: Ints) -> Ints:
        """`(ids,)` that pass `check` to `(2, layers, segments)`: the codes and the durations."""
        codes, ages = hold(self.changes(ids))
        is_start = ages % self.max_duration == 0
        segments = is_start.cumsum(-1) - 1
        tokens = np.zeros((2, len(codes), segments.max() + 1), np.int64)
        places = np.arange(len(codes))[:, None] * tokens.shape[-1] + segments
        tokens[0].flat[places[is_start]] = codes[is_start]
        tokens[1].flat = np.bincount(places.ravel(), minlength=tokens[1].size)
        return tokens

    def check(self, ids: Ints, name: str) -> None:
        """Raise a `ValueError` unless `(ids,)` are a whole sequence of this vocabulary."""
        if len(outside := ids[(ids < 0) | (ids >= len(self))]):
            raise ValueError(
                f"{name} holds the id {outside[0]}, but the vocabulary is 0 to {len(self) - 1}. Remove special tokens, "
                f"padding and any offset, and check the number of layers. {FLAT_IDS_UPGRADE}"
            )
        if not np.array_equal(ids[: self.num_quantizers] // self.codebook_size, np.arange(self.num_quantizers)):
            raise ValueError(
                f"{name} does not start with one id for each of {self.num_quantizers} layers, in order. It may be a "
                f"piece from the middle of a sequence, have an offset, or be from another codec. {FLAT_IDS_UPGRADE}"
            )


def hold(changes: Ints) -> tuple[Ints, Ints]:
    """`FlatIds.changes` to two `(layers, frames)`: the code in force, and the frames since it started.

    The code is -1 until a layer has had one.
    """
    frames = np.arange(changes.shape[-1])
    starts = np.maximum.accumulate(np.where(changes >= 0, frames, 0), -1)
    return np.take_along_axis(changes, starts, -1), frames - starts


def flatten_tokens(tokens: LaceTokens | QuantizerOutput, codebook_size: int) -> list[torch.Tensor]:
    """`(ids,)` int64 for each item. They are all under `num_quantizers * codebook_size + max_duration`."""
    check_tokens(tokens.audio_codes, tokens.durations)
    layout = FlatIds(codebook_size, tokens.audio_codes.shape[1])
    codes, durations = (each.long().numpy(force=True) for each in (tokens.audio_codes, tokens.durations))
    if ((durations > 0) & ((codes < 0) | (codes >= codebook_size))).any():
        raise ValueError(f"audio_codes must be from 0 to {codebook_size - 1}. Is codebook_size that of their model?")
    return [torch.from_numpy(ids).to(tokens.audio_codes.device) for ids in map(layout.flatten, codes, durations)]


def unflatten_tokens(
    ids: Sequences, codebook_size: int, num_quantizers: int, max_duration: int = MAX_DURATION
) -> LaceTokens:
    """The inverse of `flatten_tokens`.

    Args:
        ids: One sequence, a list of sequences, or `(batch, ids)`. A sequence starts with one id for each layer, in
            order. After that, any ids of the vocabulary decode.
        max_duration: The longest wait in the vocabulary, in frames. A code that lasts longer is split.

    Returns:
        Tokens without `audio_lengths`, which decode to whole frames.
    """
    layout = FlatIds(codebook_size, num_quantizers, max_duration)
    items = []
    for index, sequence in enumerate(as_sequences(ids)):
        layout.check(numbers := sequence.numpy(force=True), f"Item {index}")
        items.append(torch.from_numpy(layout.unflatten(numbers)).to(sequence.device))
    batch = stack_padded(items)
    return LaceTokens(batch[:, 0], batch[:, 1])


def as_sequences(ids: Sequences) -> list[torch.Tensor]:
    """`(ids,)` int64 for each sequence."""
    if isinstance(ids, str) or not isinstance(ids, Sequence | np.ndarray | torch.Tensor) or not getattr(ids, "ndim", 1):
        raise ValueError(f"ids must be a sequence of integers, or a list of such sequences, not {type(ids).__name__}.")
    is_batch = len(ids) and torch.as_tensor(ids[0]).ndim
    sequences = [torch.as_tensor(each) for each in (ids if is_batch else [ids])]
    for index, sequence in enumerate(sequences):
        if sequence.ndim != 1:
            raise ValueError(f"Item {index} has shape {tuple(sequence.shape)}, but must be one sequence of ids.")
        if len(sequence) and (sequence.is_floating_point() or sequence.dtype == torch.bool):
            raise ValueError(f"Item {index} holds {sequence.dtype}, but ids are integers.")
    return [sequence.long() for sequence in sequences]
