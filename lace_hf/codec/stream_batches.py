"""What lets several streams share a pass through the backbone: taking them in rounds, and stacking their states."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ..backbones import StreamingState

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
Step = Callable[[torch.Tensor, StreamingState], torch.Tensor]


@dataclass
class StreamStates:
    """Each stream's state, by its key. The streams of the last pass stay stacked, as they mostly go on together.

    Attributes:
        can_stack: The backbone's `stacks_state`. If not, the streams take turns.
    """

    can_stack: bool
    _apart: dict[Any, StreamingState] = field(default_factory=dict)
    _rows: tuple[Any, ...] = ()
    _stacked: StreamingState = field(default_factory=dict)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._apart or key in self._rows

    def run(self, step: Step, inputs: Mapping[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
        """`step` on the next `(1, steps, ...)` of each stream, a pass for each length. A lone one may be a batch."""
        outputs = dict[Key, torch.Tensor]()
        for keys in grouped(inputs, lambda key: inputs[key].shape if self.can_stack else key):
            if set(keys) != set(self._rows):
                self._stack(keys)
            self._stacked = dict(self._stacked)  # A copy of this object keeps the old one.
            output = step(_cat([inputs[key] for key in self._rows]), self._stacked)
            outputs.update(zip(self._rows, output.tensor_split(len(keys)), strict=True))
        return outputs

    def drop(self, key: Hashable) -> None:
        """Forget a stream, so that it starts afresh."""
        self._apart.pop(key, None)
        self._rows = tuple(_Vacant() if each == key else each for each in self._rows)
        if all(isinstance(each, _Vacant) for each in self._rows):
            self._rows = ()
            self._stacked = {}

    def copy(self) -> "StreamStates":
        """States that go on from here. No tensor is changed in place, so they share those."""
        other = copy.copy(self)
        other._apart = dict(self._apart)
        return other

    def _stack(self, keys: list[Key]) -> None:
        for row, key in enumerate(self._rows):
            if len(self._rows) == 1:
                self._apart[key] = self._stacked
            elif not isinstance(key, _Vacant):
                views = {layer: each[row : row + 1] for layer, each in self._stacked.items()}
                # A view would keep every stream's memory alive for as long as this one pauses.
                self._apart[key] = views if key in keys else {layer: each.clone() for layer, each in views.items()}
        states = [self._apart.pop(key, {}) for key in keys]
        self._rows = tuple(keys)
        self._stacked = max(states, key=len)
        if len(keys) > 1:
            self._stacked = {
                layer: torch.cat([state[layer] if state else torch.zeros_like(like) for state in states])
                for layer, like in self._stacked.items()
            }


class _Vacant:
    """In place of the key of a stream that has left."""


def grouped(keys: Iterable[Key], by: Callable[[Key], Hashable]) -> list[list[Key]]:
    """The keys in groups that have one value of `by`."""
    groups = dict[Hashable, list[Key]]()
    for key in keys:
        groups.setdefault(by(key), []).append(key)
    return list(groups.values())


def of_like_length(lengths: Mapping[Key, int]) -> list[list[Key]]:
    """The keys in groups that are worth padding, as none is under half of its longest. Lone ones are left out."""
    groups = list[list[Key]]()
    for key in sorted(lengths, key=lengths.__getitem__, reverse=True):
        if not groups or 2 * lengths[key] < lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(key)
    return [group for group in groups if len(group) > 1]


def rounds(streams: Mapping[Key, Iterator[Value]]) -> Iterator[dict[Key, Value]]:
    """The next value of each stream that has one, until none has."""
    while values := {key: value for key, stream in streams.items() for value in itertools.islice(stream, 1)}:
        yield values


def _cat(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
