"""The files of an evaluation: its results, and each clip's scores, from which an interrupted run resumes."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..atomic import atomic_file, check_free
from ..utils import differing_keys

Record = dict[str, Any]
"""One clip's `id`, `speaker_id`, `checksum`, `scores` and `failed`."""


class Journal:
    """Writes `output` and its `.clips.jsonl`, which has a line with the setup and then a line per clip.

    `overwrite` discards the files of an earlier run. A file that no run wrote is never replaced.

    Attributes:
        records: What an earlier run with the same setup has scored.
    """

    def __init__(self, output: Path, setup: dict[str, Any], overwrite: bool) -> None:
        self.output = output
        self.setup = setup
        self.overwrite = overwrite
        self.path = _journal_of(output)
        self._check_output()
        first, *lines = _content(self.path).split(b"\n")
        if first or lines:
            self._check_setup(self.path, _parse(first))
        self.records = [] if overwrite else _records(lines)
        with atomic_file(self.path, overwrite=True) as partial:
            partial.write_text(_lines([setup, *self.records]), encoding="utf-8")
        if overwrite:
            # Results of another setup would keep this run from resuming.
            output.unlink(missing_ok=True)

    def add(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as stream:
            stream.write(_lines([record]))

    def finish(self, results: dict[str, Any]) -> None:
        self._check_output()
        with atomic_file(self.output, overwrite=True) as partial:
            partial.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")

    def _check_output(self) -> None:
        if content := _content(self.output):
            self._check_setup(self.output, _parse(content).get("setup"))

    def _check_setup(self, path: Path, found: Any) -> None:
        if not isinstance(found, dict) or not found.keys() >= {"lace_hf", "system"}:
            raise FileExistsError(f"{path} already exists, and is not from `lace evaluate`. Choose another name.")
        if found != self.setup and not self.overwrite:
            raise FileExistsError(
                f"{path} holds results of another setup, which differs in "
                f"{', '.join(differing_keys(found, self.setup))}. To go on, give the settings that are at the top "
                "of that file. Or choose another name, or replace them with --force."
            )


def read_records(output: Path) -> list[Record]:
    """Each clip's scores, of the run whose results are in `output`."""
    return _records(_journal_of(output).read_bytes().splitlines())


def _records(lines: Iterable[bytes]) -> list[Record]:
    """A kill can cut a line short. It is left out, so its clip is scored again."""
    return [each for each in map(_parse, lines) if "checksum" in each]


def _journal_of(output: Path) -> Path:
    # Only `.json` is dropped from the name, so that `run.1` and `run.2` do not share a journal.
    return output.with_name(output.name.removesuffix(".json") + ".clips.jsonl")


def _content(path: Path) -> bytes:
    check_free(path, overwrite=True)
    return path.read_bytes() if path.exists() else b""


def _parse(content: bytes) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _lines(values: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(value) + "\n" for value in values)
