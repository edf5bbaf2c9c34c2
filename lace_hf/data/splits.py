"""The names of splits, such as `train`, `dev.clean` or, in a corpus of several languages, `de/test`."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

from .rows import Row

ALL = "all"
UNASSIGNED = "unassigned"
"""The split of the clips that lie in no other."""

_KINDS = {word: str(kind) for kind, words in SPLIT_KEYWORDS.items() for word in words}
_MOST_LISTED = 40


def kind_of(name: str) -> str | None:
    """`train`, `validation` or `test`, if the last part of a name has a word by which `datasets` knows that."""
    words = re.split(f"[{NON_WORDS_CHARS}]", name.rpartition("/")[2].lower())
    return next((_KINDS[word] for word in words if word in _KINDS), None)


def matching_splits(names: Collection[str], wanted: str) -> list[str]:
    """Those of a corpus's splits that one name stands for. The name of a group, such as `de`, means its `train`."""
    wanted = _spelled(wanted)
    if exact := [name for name in names if _spelled(name) == wanted]:
        return exact
    if members := [name for name in names if _spelled(name).startswith(f"{wanted}/")]:
        return members if len(members) == 1 else matching_splits(members, f"{wanted}/train")

    group, _, last = wanted.rpartition("/")
    if (kind := _KINDS.get(last)) is None:
        return []
    alike = [name for name in names if kind_of(name) == kind and _spelled(name).rpartition("/")[0] == group]
    # On LibriSpeech and LibriTTS, people validate and test on the clean half.
    clean = [name for name in alike if _spelled(name).endswith(".clean") and kind != "train"]
    return clean or alike


def choose_splits(names: Collection[str], split: str | None, source: object) -> list[str]:
    """The splits that `split` asks for, which joins names with `+`. The default is `train`, or the only one."""
    if split is None and len(names) == 1:
        return list(names)
    if split is None and UNASSIGNED in names:
        raise ValueError(f"Some clips of {source} lie in none of its splits. {_how_to_choose(names)}")
    chosen = []
    for wanted in (split or "train").split("+"):
        found = matching_splits(names, wanted) or (list(names) if wanted == ALL else [])
        if not found:
            raise FileNotFoundError(f"{source} has no split {wanted}. {_how_to_choose(names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


class SplitColumn:
    """Chooses rows by their `split`, which is `train` by default.

    Args:
        in_files: The splits that the corpus has without such a column, if `split` is none of them.
    """

    def __init__(self, source: str, split: str | None, in_files: Collection[str] | None = ()) -> None:
        self.source = source
        self.split = split
        self.in_files = None if split in (None, ALL) else in_files
        self.taken: set[str] = set()
        self.left_out: set[str] = set()

    def wanted_rows(self, read: Callable[[], Iterable[Row]]) -> Iterator[Row]:
        return filter(self.is_wanted, read())

    def is_wanted(self, row: Row) -> bool:
        if "split" not in row:
            if self.in_files is None:
                return True
            others = listed([name for name in self.in_files if name != UNASSIGNED])
            raise FileNotFoundError(f"{self.source} has no split {self.split}. It has {others or 'no splits'}.")
        name = row["split"] or UNASSIGNED
        if name not in self.taken and name not in self.left_out:
            is_taken = any(each == ALL or matching_splits([name], each) for each in (self.split or "train").split("+"))
            (self.taken if is_taken else self.left_out).add(name)
        return name in self.taken

    def check_found(self) -> None:
        """Raise unless the rows so far have all the wanted splits."""
        if self.left_out and (not self.taken or self.in_files is not None or self.split is None):
            choose_splits({*self.taken, *self.left_out}, self.split or (None if self.taken else "train"), self.source)


def _how_to_choose(names: Collection[str]) -> str:
    return f"Choose with --split from {listed(sorted(names))}, or give --split {ALL}."


def listed(names: Collection[str]) -> str:
    """The names with commas between them, as far as they fit a message."""
    shown = ", ".join(list(names)[:_MOST_LISTED])
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED:,} more"


def _spelled(name: str) -> str:
    return name.lower().replace("-", ".")
