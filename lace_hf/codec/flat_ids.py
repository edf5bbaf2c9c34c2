"""Tokens as one sequence of ids, for a language model. See docs/reference/language-model.md.

An id either gives a layer a new code, or waits some frames. A code lands on the frame of the code before it if its
layer is higher, and otherwise on the next frame. After a wait, it lands on the frame that the wait reached.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..migrations import FLAT_IDS_UPGRADE
from ..quantization.options import MAX_DURATION, check_count
from ..quantization.quantizer import ItemTokens
from ..quantization.segments import Ints, stack_padded
from .functional import QuantizerOutput
from .tokens import LaceTokens, check_tokens, frame_starts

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
        tokens = ItemTokens(torch.from_numpy(codes), torch.from_numpy(durations))
        return self.ids(frame_starts(tokens).numpy())

    def ids(self, changes: Ints) -> Ints:
        """The inverse of `changes`, where the first frame has a code."""
        starts, layers = np.nonzero(changes.T >= 0)
        # The end counts as the start of another sequence, so sequences can be joined.
        gaps = np.diff(starts, append=changes.shape[1])
        implied_gaps = np.diff(layers, append=0) <= 0
        pairs = np.stack([layers * self.codebook_size + changes[layers, starts], self.first_wait + gaps - 1], -1)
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
                f"piece from the middle of a sequence, have an offset, or be from another codec or number of "
                f"channels. {FLAT_IDS_UPGRADE}"
            )


@dataclass
class IdWriter:
    """`FlatIds.ids` for frames that come a few at a time. A wait is written once the code after it is known."""

    layout: FlatIds
    # The frames from that of the last code on, with that code alone in them.
    _tail: list[Ints] = field(default_factory=list)

    def push(self, changes: Ints) -> Ints:
        """Take the next `(layers, frames)` changes, and return the `(ids,)` up to their last code."""
        num_written = len(self._tail)
        changes = np.hstack([*self._tail, changes])
        frames, layers = np.nonzero(changes.T >= 0)
        tail = changes[:, frames[-1] :].copy()
        tail[: layers[-1]] = -1
        self._tail = [tail]
        return self.layout.ids(changes[:, : frames[-1] + 1])[num_written:]

    def flush(self) -> Ints:
        """The last wait, if there is one."""
        return self.layout.ids(self._tail.pop())[1:] if self._tail else np.zeros(0, np.int64)


class IdReader:
    """`FlatIds.changes` and `hold` for ids that come a few at a time. Each costs the same, however many came before."""

    def __init__(self, layout: FlatIds) -> None:
        self._layout = layout
        self._codes = np.full((layout.num_quantizers, 1), -1)
        # The ids of the last frame, as the place of the next id depends on them. That frame may have been given.
        self._tail = np.zeros(0, np.int64)
        self._num_given = 0

    def push(self, ids: Ints, is_last: bool = False) -> Ints:
        """Take `(ids,)`, and return the `(layers, frames)` codes of the frames that they complete."""
        layout = self._layout
        ids = np.append(self._tail, ids)
        changes = layout.changes(ids)
        ends_in_code = len(ids) > 0 and ids[-1] < layout.first_wait
        is_open = ends_in_code and not is_last and ids[-1] // layout.codebook_size < layout.num_quantizers - 1
        complete = changes[:, self._num_given : changes.shape[1] - is_open]
        self._tail = ids[-(changes[:, -1] >= 0).sum() :] if ends_in_code else ids[:0]
        self._num_given = int(ends_in_code and not is_open)
        codes = hold(np.hstack([self._codes, complete]))[0]
        self._codes = codes[:, -1:]
        return codes[:, 1:]


def hold(changes: Ints) -> tuple[Ints, Ints]:
    """`FlatIds.changes` to two `(layers, frames)`: the code in force, and the frames since it started.

    The code is -1 until a layer has had one.
    """
    frames = np.arange(changes.shape[-1])
    starts = np.maximum.accumulate(np.where(changes >= 0, frames, 0), -1)
    return np.take_along_axis(changes, starts, -1), frames - starts


def flatten_tokens(tokens: LaceTokens | QuantizerOutput, codebook_size: int, channels: int = 1) -> list[torch.Tensor]:
    """`(ids,)` int64 for each item, all under `channels * num_quantizers * codebook_size + max_duration`.

    Each `channels` items in a row are the channels of one recording, and give one sequence. It is that of an item with
    all their layers, the first channel's first.
    """
    check_tokens(tokens.audio_codes, tokens.durations)
    check_count("channels", channels)
    batch, layers, segments = tokens.audio_codes.shape
    frames = tokens.durations[:, 0].sum(-1)
    if batch % channels or frames.view(-1, channels).diff().any():
        raise ValueError(
            f"With channels={channels}, each {channels} items must be one recording, and so of one length. "
            f"These have {frames.tolist()} frames."
        )
    layout = FlatIds(codebook_size, channels * layers)
    codes = tokens.audio_codes.long().numpy(force=True).reshape(-1, channels * layers, segments)
    durations = tokens.durations.long().numpy(force=True).reshape(codes.shape)
    if ((durations > 0) & ((codes < 0) | (codes >= codebook_size))).any():
        raise ValueError(f"audio_codes must be from 0 to {codebook_size - 1}. Is codebook_size that of their model?")
    return [torch.from_numpy(ids).to(tokens.audio_codes.device) for ids in map(layout.flatten, codes, durations)]


def unflatten_tokens(
    ids: Sequences, codebook_size: int, num_quantizers: int, max_duration: int = MAX_DURATION, channels: int = 1
) -> LaceTokens:
    """The inverse of `flatten_tokens`.

    Args:
        ids: One sequence, a list of sequences, or `(batch, ids)`. A sequence starts with one id for each layer, in
            order. After that, any ids of the vocabulary decode.
        max_duration: The longest wait in the vocabulary, in frames. A code that lasts longer is split.
        channels: Each sequence gives this many items, of `num_quantizers` layers each.

    Returns:
        Tokens without `audio_lengths`, which decode to whole frames.
    """
    check_count("channels", channels)
    layout = FlatIds(codebook_size, channels * num_quantizers, max_duration)
    items = []
    for index, sequence in enumerate(as_sequences(ids)):
        layout.check(numbers := sequence.numpy(force=True), f"Item {index}")
        items.append(torch.from_numpy(layout.unflatten(numbers)).to(sequence.device))
    batch = stack_padded(items)
    shape = (-1, num_quantizers, batch.shape[-1])
    return LaceTokens(batch[:, 0].reshape(shape), batch[:, 1].reshape(shape))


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
