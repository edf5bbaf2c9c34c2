"""A run's folder: its record, its checkpoints and its final model. Nothing else in it is ever replaced or removed."""

import filecmp
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..atomic import PARTIAL_PREFIX, atomic_file, atomic_folder
from ..utils import differing_keys
from .recipe import Recipe
from .record import (
    CHECKSUMS,
    RECORD,
    SUMMARY,
    as_text,
    checkpoint_steps,
    contradictions,
    is_record,
    last_checksums,
    steps_of,
)

LOGS = "logs"
# What a checkpoint may hold although the newest does not.
_OPTIONAL = ("scaler.pt", "random_states_*.pkl", ".*")


class RunFolder:
    """Holds `recipe.yaml`, `logs/`, each `checkpoint-STEP/` (the state and a `model/`), and the final `model/`.

    Any process may `check` it. Only the main one writes.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.path = Path(recipe.output_dir)
        self.record = self.path / RECORD
        self.model = self.path / "model"

    def checkpoint(self, step: int) -> Path:
        """Where the checkpoint after `step` steps lies."""
        return self.path / f"checkpoint-{step}"

    def check(self) -> int:
        """Raise unless the recipe can run here to its end, and return the steps that are done."""
        done = max(checkpoint_steps(self.path), default=0)
        steps = self.recipe.steps
        is_used = self.path.exists() and any(not path.name.startswith(PARTIAL_PREFIX) for path in self.path.iterdir())
        holds_run = self.record.is_file() and (done or self._may_start_over())
        if is_used and not holds_run:
            raise FileExistsError(f"{self.path} is not empty and holds no run. Choose another output_dir.")
        if done and (changed := contradictions(self.recipe)):
            raise ValueError(
                f"{self.path} holds a run with other settings ({', '.join(changed)}). "
                "Restore them to resume it, or choose another output_dir."
            )
        if done > steps:
            raise ValueError(f"{self.path} is already at step {done}, past steps={steps}.")
        for path in self.path.glob("checkpoint-*"):
            number = path.name.removeprefix("checkpoint-")
            if number.isdecimal() and done < int(number) <= steps:
                raise FileExistsError(f"{path} is not a checkpoint of this run. Move it, or choose another output_dir.")
        is_finished = done == steps == steps_of(self.model)
        if self.model.exists() and not (is_finished or self._may_replace_model(done)):
            raise FileExistsError(
                f"Training would replace {self.model}, which no checkpoint there can make again. "
                "Move it, or choose another output_dir."
            )
        return done

    def check_data(self, checksums: Mapping[str, int]) -> None:
        """Raise if the run has trained on other data."""
        before = last_checksums(self.recipe.output_dir)
        if before and before != checksums:
            raise ValueError(
                f"{self.path} holds a run with other data ({', '.join(differing_keys(before, checksums))}). "
                "Restore the data to resume it, or choose another output_dir."
            )

    def prepare(self) -> None:
        """Write the record, unless the user has made it their own."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.record.exists() or is_record(self.record):
            with atomic_file(self.record, overwrite=True) as partial:
                partial.write_text(as_text(self.recipe), encoding="utf-8")
        (self.path / LOGS).mkdir(exist_ok=True)

    def save(
        self, step: int, write: Callable[[Path], None], summary: dict[str, Any], checksums: Mapping[str, int]
    ) -> None:
        """Add the checkpoint that `write` fills, whole or not at all, and drop the oldest.

        `summary` travels with the model to the Hub, so it must hold no local path.
        """
        with atomic_folder(self.checkpoint(step)) as partial:
            write(partial)
            (partial / CHECKSUMS).write_text(json.dumps(checksums, indent=2), encoding="utf-8")
            (partial / "model" / SUMMARY).write_text(json.dumps({"steps": step} | summary, indent=2), encoding="utf-8")
        for old in checkpoint_steps(self.path)[: -self.recipe.keep_checkpoints]:
            self._drop(self.checkpoint(old), newest=self.checkpoint(step))

    def finish(self) -> None:
        """Copy the last checkpoint's model to `model/`."""
        last = self.checkpoint(self.recipe.steps) / "model"
        if not self.model.exists():
            with atomic_folder(self.model) as partial:
                shutil.copytree(last, partial, copy_function=shutil.copyfile, dirs_exist_ok=True)
        elif steps_of(self.model) != self.recipe.steps:
            # A run that was made longer keeps whatever the user has put beside its model. The summary comes last, so
            # that after a kill the copy is made again.
            for file in sorted(filter(Path.is_file, last.iterdir()), key=lambda file: file.name == SUMMARY):
                with atomic_file(self.model / file.name, overwrite=True) as partial:
                    shutil.copyfile(file, partial)

    def _drop(self, old: Path, newest: Path) -> None:
        """Remove a checkpoint in one move, unless the user has put something into it."""
        extra = _contents(old) - _contents(newest)
        if all(any(map(path.match, _OPTIONAL)) for path in extra):
            with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=self.path) as scratch:
                old.rename(Path(scratch) / old.name)

    def _may_start_over(self) -> bool:
        """Whether the record is that of a run that stopped before its first checkpoint, and not a user's copy."""
        if not is_record(self.record):
            return False
        return (self.path / LOGS).is_dir() or self.record.read_text(encoding="utf-8") == as_text(self.recipe)

    def _may_replace_model(self, done: int) -> bool:
        """Whether this run goes on from the checkpoint of `model/`, and the user has not changed that model."""
        steps = steps_of(self.model)
        if not 0 < steps <= done:
            return False
        # Once that checkpoint has been dropped, the longer run has passed this test already.
        copies = [self.checkpoint(step) / "model" for step in (steps, done)]
        names = [name for name in _contents(copies[0]) if (self.model / name).is_file()]
        return all(any(_is_copy(copy / name, self.model / name) for copy in copies) for name in names)


def _is_copy(file: Path, original: Path) -> bool:
    return file.is_file() and filecmp.cmp(original, file, shallow=False)


def _contents(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*")}
