"""Which clips go into which file of a token set. A clip keeps its file, and new clips get new files."""

import bisect
import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from .rows import Row

# A file is the unit of work and of memory, so it takes no more than this of a stream, or of recordings to cut.
_BYTES_PER_FILE = 2**26


@dataclass(eq=False)
class Plan:
    """The paths of a set's `files`, and for its `clips`, `(2, clips)`: their sorted keys and their files' numbers."""

    files: list[str] = field(default_factory=list)
    clips: np.ndarray = field(default_factory=lambda: np.zeros((2, 0), np.int64))

    @classmethod
    def of(cls, files: list[str], keys: Iterable[int], numbers: Iterable[int]) -> "Plan":
        clips = np.stack([np.fromiter(keys, np.int64), np.fromiter(numbers, np.int64)])
        return cls(files, clips[:, clips[0].argsort()])

    def sizes(self) -> list[int]:
        """How many clips each file has."""
        return list(np.bincount(self.clips[1], minlength=len(self.files)).tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.files == other.files and np.array_equal(self.clips, other.clips)


def key_of(clip_id: str) -> int:
    """64 bits that stand for an id in a plan."""
    return int.from_bytes(hashlib.blake2b(clip_id.encode(), digest_size=8).digest(), "little", signed=True)


class Planner:
    """One pass over a corpus. Once it has ended, `plan` has the new clips too.

    Args:
        size_of: About how many bytes of audio a clip makes its file hold or cut.
    """

    def __init__(self, plan: Plan, clips_per_file: int, size_of: Callable[[Row], float]) -> None:
        self.plan = plan
        self.files = list(plan.files)
        self.clips_per_file = clips_per_file
        self.size_of = size_of
        self.num_lost = 0

    def groups(self, rows: Iterable[Row]) -> Iterator[tuple[int, list[Row]]]:
        """The number of each of `files` with its clips, as soon as they have all come, or else at the end."""
        keys, numbers = (array("q", row.tobytes()) for row in self.plan.clips)
        num_known = len(keys)
        awaited = self.plan.sizes()
        held: dict[int, list[Row]] = defaultdict(list)
        new: list[Row] = []
        size = 0.0
        for row in rows:
            key = key_of(row["id"])
            index = bisect.bisect_left(keys, key, hi=num_known)
            if index < num_known and keys[index] == key:
                number = numbers[index]
                held[number].append(row)
                awaited[number] -= 1
                if not awaited[number]:
                    yield number, held.pop(number)
                continue
            keys.append(key)
            numbers.append(len(self.files))
            new.append(row)
            size += self.size_of(row)
            if len(new) == self.clips_per_file or size >= _BYTES_PER_FILE:
                yield self._add_file(), new
                new = []
                size = 0.0
        self.num_lost = sum(awaited)
        yield from ((number, held[number]) for number, count in enumerate(awaited) if count)
        if new:
            yield self._add_file(), new
        if len(keys) > num_known:
            self.plan = Plan.of(self.files, keys, numbers)

    def _add_file(self) -> int:
        last = int(self.files[-1].removesuffix(".parquet").split("-")[1]) if self.files else -1
        self.files.append(f"data/train-{last + 1:05}.parquet")
        return len(self.files) - 1
