"""The training loop. What it trains is a `Task`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import send_to_device, set_seed
from tqdm.auto import tqdm

from lace_hf.audio import Samples

from .checkpoints import RunFolder
from .optimizers import build_optimizer, learning_rate
from .recipe import Recipe

# Loss scaling in float16 overflows a few times in a row while it finds its range. More than this is divergence.
_MAX_SKIPS_IN_A_ROW = 25


class Validation(NamedTuple):
    """Figures by name, and `(samples,)` audio by name at `sampling_rate`."""

    metrics: dict[str, float]
    audio: dict[str, Samples]
    sampling_rate: int


class Task(torch.nn.Module, ABC):
    """Everything that is trained, with its data and its objective."""

    dataset_id: str | None = None
    """The Hub id of the training data, if it has one, for the model's card."""

    @abstractmethod
    def batches(self, first: int, rank: int, world_size: int) -> Iterator[dict[str, Any]]:
        """This process's batches, without end, starting at batch number `first`."""

    @abstractmethod
    def forward(self, batch: dict[str, Any], step: int) -> dict[str, torch.Tensor]:
        """Scalars to log. The one named `loss` is minimised."""

    @abstractmethod
    def parameter_groups(self) -> list[list[torch.nn.Parameter]]:
        """Each group gets its own optimizer and its own gradient clipping."""

    @abstractmethod
    def validate(self) -> Validation:
        """Measure the model. It is in eval mode, and only the main process calls this."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Save the model for `from_pretrained`."""


def train(recipe: Recipe, build_task: Callable[[], Task]) -> Path:
    """Run the recipe from its last checkpoint to its end, and return the folder of the trained model."""
    accelerator = Accelerator(
        mixed_precision=recipe.mixed_precision,
        log_with=recipe.log_with,
        project_dir=recipe.output_dir,
        kwargs_handlers=[
            # Codebooks keep themselves equal across processes, and discriminators sit out some steps.
            DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True),
            # The other processes wait while the first downloads and prepares the data, which can take hours.
            InitProcessGroupKwargs(timeout=timedelta(hours=24)),
        ],
    )
    set_seed(recipe.seed)
    with accelerator.main_process_first():
        task = build_task().train()
    folder = RunFolder(recipe, accelerator)
    start = folder.open()
    accelerator.init_trackers("logs")
    trainer = _Trainer(task, recipe, accelerator)
    if start:
        accelerator.load_state(str(folder.checkpoint(start)))
        accelerator.print(f"Resuming from {folder.checkpoint(start)}")
    batches = task.batches(start * recipe.accumulation, accelerator.process_index, accelerator.num_processes)

    with tqdm(initial=start, total=recipe.steps, unit="step", disable=not accelerator.is_main_process) as progress:
        for done in range(start + 1, recipe.steps + 1):
            trainer.step(done - 1, batches)
            progress.update()
            is_last = done == recipe.steps
            if is_last or done % recipe.log_every == 0:
                progress.set_postfix(loss=trainer.log(done).get("train/loss"))
            if is_last or (done % recipe.save_every == 0 and trainer.loss_is_finite):
                trainer.check_fit_to_save(done)
                folder.save(done, task.export, task.dataset_id)
            if accelerator.is_main_process and (is_last or done % recipe.validate_every == 0):
                metrics = trainer.validate(done)
                progress.write(", ".join([f"step {done}", *(f"{name} {value:.4g}" for name, value in metrics.items())]))
    model = folder.finish()
    accelerator.print(f"The model is in {model}")
    accelerator.end_training()
    return model


class _Trainer:
    def __init__(self, task: Task, recipe: Recipe, accelerator: Accelerator) -> None:
        self.task, self.recipe, self.accelerator = task, recipe, accelerator
        optimizers = [build_optimizer(group, recipe.optimizer) for group in task.parameter_groups()]
        self.model, *self.optimizers = accelerator.prepare(task, *optimizers)
        self.history: dict[str, list[float]] = defaultdict(list)
        self.skips_in_a_row, self.loss_is_finite = 0, True

    def step(self, step: int, batches: Iterator[dict[str, Any]]) -> None:
        accelerator, recipe = self.accelerator, self.recipe
        scalars: list[tuple[str, torch.Tensor]] = []
        for index in range(recipe.accumulation):
            batch = send_to_device(next(batches), accelerator.device)
            # Seeding each batch from its place in the run leaves no random state to restore on resuming.
            seed = np.random.SeedSequence([recipe.seed, step, index, accelerator.process_index])
            set_seed(int(seed.generate_state(1)[0]))
            with nullcontext() if index == recipe.accumulation - 1 else accelerator.no_sync(self.model):
                outputs = self.model(batch, step)
                accelerator.backward(outputs["loss"] / recipe.accumulation)
            scalars += [(name, value.detach()) for name, value in outputs.items()]

        loss = torch.stack([value for name, value in scalars if name == "loss"]).sum()
        self.loss_is_finite = bool(accelerator.reduce(loss).isfinite())
        if self._update(learning_rate(recipe.optimizer, step, recipe.steps)):
            self.skips_in_a_row = 0
            for name, value in scalars:
                self.history[name].append(float(value))
        else:
            self.skips_in_a_row += 1
            tqdm.write(f"step {step + 1}: skipped, as its loss or gradients are not finite")
            if self.skips_in_a_row >= _MAX_SKIPS_IN_A_ROW:
                raise FloatingPointError(
                    f"The loss or its gradients were not finite for {self.skips_in_a_row} steps in a row. "
                    "Check the data, or lower the learning rate. The checkpoints are from before that."
                )

    def _update(self, rate: float) -> bool:
        """Step every optimizer, or none if anything is not finite on any process."""
        accelerator = self.accelerator
        accelerator.unscale_gradients()
        limit = self.recipe.optimizer.max_grad_norm or torch.inf
        norms = [torch.nn.utils.clip_grad_norm_(group, limit) for group in self.task.parameter_groups()]
        # The gradients are already summed over the processes, so all of them decide alike.
        is_finite = self.loss_is_finite and all(norm.isfinite() for norm in norms)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            has_gradients = any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
            # Accelerate's own step also updates the loss scale, which must wait until all optimizers have stepped.
            if is_finite and has_gradients:
                optimizer.optimizer.step()
            optimizer.optimizer.zero_grad()
        if accelerator.scaler is not None:
            accelerator.scaler.update()
        self.history["learning_rate"] = [rate]
        return is_finite

    def log(self, step: int) -> dict[str, float]:
        means = {f"train/{name}": fmean(values) for name, values in self.history.items()}
        self.accelerator.log(means, step)
        self.history.clear()
        return means

    def check_fit_to_save(self, step: int) -> None:
        if not self.loss_is_finite or not all(tensor.isfinite().all() for tensor in self.task.state_dict().values()):
            raise FloatingPointError(f"The loss or the weights are not finite at step {step}, so it was not saved.")

    def validate(self, step: int) -> dict[str, float]:
        self.task.eval()
        with torch.no_grad():
            metrics, audio, sampling_rate = self.task.validate()
        self.task.train()
        self.accelerator.log({f"validation/{name}": value for name, value in metrics.items()}, step)
        if self.recipe.log_with == "tensorboard":
            writer = self.accelerator.get_tracker("tensorboard", unwrap=True)
            for name, samples in audio.items():
                writer.add_audio(name, samples.clip(-1, 1), step, sampling_rate)
        return metrics
