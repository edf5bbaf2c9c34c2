"""What only the experimenter may see: which system made each clip of a test."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ...atomic import atomic_file

SCALES = {"mos": "MOS (naturalness)", "smos": "SMOS (speaker similarity)"}
"""The questions that a test can ask, in the order in which it asks them."""

_HEADER = {"format": "lace-listen-key", "version": 1}


@dataclass(frozen=True)
class Key:
    """The design of one test.

    Attributes:
        test: A random id, which the page copies into each file of ratings.
        clips: For each of `systems`, the random name of its version of each of `utterances`.
    """

    test: str
    scales: list[str]
    systems: list[str]
    utterances: list[str]
    clips: list[list[str]]

    def save(self, path: Path) -> None:
        """Write a new file that only its owner can read. Ratings mean nothing without it, so none is ever replaced."""
        with atomic_file(path) as partial:
            partial.write_text(json.dumps(_HEADER | asdict(self), indent=2) + "\n", encoding="utf-8")
            partial.chmod(0o600)

    @classmethod
    def load(cls, path: Path) -> "Key":
        try:
            fields = json.loads(path.read_bytes())
            key = cls(**{name: value for name, value in fields.items() if name not in _HEADER})
            if fields.items() >= _HEADER.items() and key._is_whole():
                return key
        except (ValueError, TypeError, AttributeError):
            pass
        raise ValueError(f"{path} is not a key that this version of `lace listen create` writes.")

    def _is_whole(self) -> bool:
        distinct = {clip for row in self.clips for clip in row}
        has_every_clip = [len(row) for row in self.clips] == [len(self.utterances)] * len(set(self.systems))
        are_distinct = len(distinct) == len(self.systems) * len(self.utterances)
        return set(self.scales) <= SCALES.keys() and bool(distinct) and has_every_clip and are_distinct
