"""A run's folder: its recipe, its checkpoints and its final model."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from accelerate import Accelerator

from lace_hf.utils.atomic import atomic_file

from .recipe import Recipe

# A resumed run may change these. Anything else would make it another experiment under the same name.
_MAY_CHANGE = {
    "output_dir",
    "steps",
    "log_with",
    "log_every",
    "validate_every",
    "save_every",
    "keep_checkpoints",
    "data.workers",
}


class RunFolder:
    """Holds `recipe.yaml`, each `checkpoint-STEP/` (the training state and a `model/`), and the final `model/`."""

    def __init__(self, recipe: Recipe, accelerator: Accelerator) -> None:
        self.path = Path(recipe.output_dir)
        self.recipe, self.accelerator = recipe, accelerator

    def open(self) -> int:
        """Claim the folder for this recipe, and return the steps that its last checkpoint has done."""
        record, steps = self.path / "recipe.yaml", self._saved_steps()
        if not record.exists() and self.path.exists() and any(self.path.iterdir()):
            raise FileExistsError(f"{self.path} is not empty and holds no run. Choose another output_dir.")
        if steps:
            before, now = _flatten(yaml.safe_load(record.read_text(encoding="utf-8"))), _flatten(asdict(self.recipe))
            changed = [key for key in sorted(now.keys() - _MAY_CHANGE) if before.get(key, now[key]) != now[key]]
            if changed:
                raise ValueError(
                    f"{self.path} holds a run with other settings ({', '.join(changed)}). "
                    "Restore them to resume it, or choose another output_dir."
                )
            if steps[-1] > self.recipe.steps:
                raise ValueError(f"{self.path} is already at step {steps[-1]}, past steps={self.recipe.steps}.")
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            self.path.mkdir(parents=True, exist_ok=True)
            with atomic_file(record, overwrite=True) as partial:
                partial.write_text(yaml.safe_dump(asdict(self.recipe), sort_keys=False), encoding="utf-8")
        self.accelerator.wait_for_everyone()
        return steps[-1] if steps else 0

    def checkpoint(self, step: int) -> Path:
        """Where the checkpoint after `step` steps lies."""
        return self.path / f"checkpoint-{step}"

    def save(self, step: int, export: Callable[[Path], None], dataset_id: str | None) -> None:
        """Write a checkpoint under another name and rename it, so that a kill never leaves half of one."""
        partial = self.path / "partial"
        if self.accelerator.is_main_process:
            shutil.rmtree(partial, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        self.accelerator.save_state(str(partial))
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            export(partial / "model")
            # This travels with the model to the Hub, so it holds no local path.
            record = {"steps": step, "dataset": dataset_id, "processes": self.accelerator.num_processes}
            (partial / "model" / "training.json").write_text(json.dumps(record, indent=2), encoding="utf-8")
            partial.rename(self.checkpoint(step))
            for old in self._saved_steps()[: -self.recipe.keep_checkpoints]:
                shutil.rmtree(self.checkpoint(old).rename(partial))
        self.accelerator.wait_for_everyone()

    def finish(self) -> Path:
        """Copy the last checkpoint's model to `model/`."""
        model, partial = self.path / "model", self.path / "partial"
        if self.accelerator.is_main_process:
            shutil.rmtree(partial, ignore_errors=True)
            shutil.copytree(self.checkpoint(self.recipe.steps) / "model", partial)
            if not model.exists():
                return partial.rename(model)
            # A run that was made longer replaces its model, but keeps whatever the user has put beside it.
            for file in partial.iterdir():
                file.replace(model / file.name)
            partial.rmdir()
        return model

    def _saved_steps(self) -> list[int]:
        endings = (path.name.removeprefix("checkpoint-") for path in self.path.glob("checkpoint-*"))
        return sorted(int(ending) for ending in endings if ending.isdecimal())


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat[prefix + key] = sorted(value) if isinstance(value, dict) else value
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
    return flat
