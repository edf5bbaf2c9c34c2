"""Training replaces nothing of the user's, and a finished model only by extending its run."""

import json
import os
import shutil
import stat

import pytest
import torch
import yaml

from lace_hf.training.recipe import Recipe, read_recipe
from lace_hf.training.record import checkpoint_steps
from lace_hf.training.trainer import Task, Validation, train


class Line(Task):
    """The cheapest thing to train."""

    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.ones(()))

    def batches(self, first, rank, world_size):
        return iter(dict, None)

    def forward(self, batch, step):
        return {"loss": self.slope**2}

    def parameter_groups(self):
        return [[self.slope]]

    def validate(self):
        return Validation({}, {}, 1)

    def export(self, folder):
        folder.mkdir()
        (folder / "weights.txt").write_text(str(self.slope.item()))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def go(run, tmp_path):
    (tmp_path / "line.yaml").write_text(f"output_dir: {run}\nsteps: 4\nsave_every: 2\nlog_with: null")
    return lambda *changes, task=Line: train(read_recipe(Recipe, tmp_path / "line.yaml", list(changes)), task)


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def assert_refused(go, run, message, *changes):
    before = contents(run)
    with pytest.raises((FileExistsError, ValueError), match=message):
        go(*changes, task=lambda: pytest.fail("the refusal must come before hours of preparing data"))
    assert contents(run) == before


@pytest.mark.parametrize("name", ["notes.txt", "recipe.yaml", "partial/a.txt", "checkpoint-2/a.txt", "model/a.txt"])
def test_a_folder_of_the_users_is_refused(name, go, run):
    write(run / name, "steps: 4\n")
    write(run / "logs/yesterday.txt")
    assert_refused(go, run, "holds no run")


def test_a_copy_of_another_runs_record_is_the_users(go, run, tmp_path):
    go(f"output_dir={tmp_path}/other")
    record = yaml.safe_load((tmp_path / "other/recipe.yaml").read_text())
    write(run / "recipe.yaml", yaml.safe_dump(record | {"output_dir": str(run), "seed": 7}, sort_keys=False))
    assert_refused(go, run, "holds no run")


def test_a_run_that_stopped_before_its_first_checkpoint_starts_over_with_other_settings(go, run):
    class OutOfMemory(Line):
        def forward(self, batch, step):
            raise MemoryError

    write(run / ".lace-partial-x/half-a-record")
    with pytest.raises(MemoryError):
        go(task=OutOfMemory)
    go("accumulation=2")
    assert {path.name for path in run.glob("[!.]*")} == {"recipe.yaml", "logs", "checkpoint-2", "checkpoint-4", "model"}
    assert_refused(go, run, r"other settings \(accumulation\)")
    assert_refused(go, run, "already at step 4", "accumulation=2", "steps=3")


def test_extending_a_run_replaces_its_model_and_nothing_else(go, run):
    go()
    for name in ("partial/a.txt", "checkpoint-1/a.txt", "checkpoint-2/scores.json", "model/a.txt", "checkpoint-99/a"):
        write(run / name)
    write(run / "recipe.yaml", "# My remark.\n" + (run / "recipe.yaml").read_text())
    before = contents(run)
    go("steps=10")
    changed = {str(path.relative_to(run)) for path, _ in before.items() - contents(run).items()}
    assert {name for name in changed if not name.startswith("checkpoint-4/")} == {
        "model/weights.txt",
        "model/training.json",
    }
    assert checkpoint_steps(run) == [2, 8, 10]
    assert json.loads((run / "model/training.json").read_text())["steps"] == 10
    assert_refused(go, run, "checkpoint-99 is not a checkpoint of this run", "steps=100")


@pytest.mark.parametrize("deleted", [[4], [2, 4]])
@pytest.mark.parametrize("steps", [4, 6])
def test_a_finished_model_outlives_its_checkpoints(deleted, steps, go, run):
    go()
    for step in deleted:
        shutil.rmtree(run / f"checkpoint-{step}")
    assert_refused(go, run, "would replace", f"steps={steps}")


def test_a_model_that_the_user_has_changed_stays(go, run):
    write(go() / "weights.txt")
    assert (go() / "weights.txt").read_text() == "mine"
    assert_refused(go, run, "would replace", "steps=6")


def test_a_kill_while_the_model_is_replaced_is_repaired(go, run):
    go()
    summary = (run / "model/training.json").read_text()
    go("steps=6")
    write(run / "model/training.json", summary)
    assert json.loads((go("steps=6") / "training.json").read_text())["steps"] == 6


@pytest.mark.parametrize("mask", [0o022, 0o027])
def test_all_gets_the_users_usual_permissions(mask, go, run):
    before = os.umask(mask)
    try:
        go()
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in run.rglob("*")}
    assert modes == {(False, 0o666 & ~mask), (True, 0o777 & ~mask)}


def test_a_loss_that_is_not_finite_is_skipped_and_not_saved_though_its_gradient_is(go, run):
    class Spike(Line):
        def forward(self, batch, step):
            return {"loss": self.slope + (torch.inf if step == 1 else 0)}

    assert float((go(task=Spike) / "weights.txt").read_text()) == pytest.approx(1 - 3e-4)
    assert checkpoint_steps(run) == [4]
