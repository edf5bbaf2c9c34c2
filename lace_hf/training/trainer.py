"""The training loop. What it trains is a `Task`."""

import functools
import math
import time
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers
from accelerate.utils import gather_object, send_to_device, set_seed
from pytorch_optimizer import SOAP
from tqdm.auto import tqdm

from ..audio.samples import Samples
from ..devices import PATIENCE
from ..utils import check_names
from .recipe import OptimizerRecipe, Recipe
from .run_folder import LOGS, RunFolder
from .state import TrainingState

_OPTIMIZERS: dict[str, Any] = {"adam": torch.optim.AdamW, "soap": functools.partial(SOAP, precondition_frequency=20)}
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
    revisions: Mapping[str, str] = {}
    """The commits of what came from the Hub, as `Revisions` holds them."""
    checksums: Mapping[str, int] = {}
    """Those of the training data, by what each covers. A run resumes only with the same ones."""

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


class Stopwatch(defaultdict[str, list[float]]):
    """The seconds that each part of a run took, every time."""

    def __init__(self) -> None:
        super().__init__(list)

    @contextmanager
    def time(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[part].append(time.perf_counter() - start)


def train(recipe: Recipe, build_task: Callable[[], Task]) -> Path:
    """Run the recipe from its last checkpoint to its end, and return the folder of the trained model."""
    accelerator = accelerator_for(recipe)
    model = run_steps(recipe, build_task, accelerator, Stopwatch())
    accelerator.print(f"The model is in {model}")
    accelerator.end_training()
    return model


def accelerator_for(recipe: Recipe) -> Accelerator:
    """The processes of a run, with its precision and its logs."""
    if recipe.log_with not in (None, "all", *map(str, get_available_trackers())):
        raise ValueError(f"log_with={recipe.log_with} is not installed, or not a tracker that Accelerate knows.")
    return Accelerator(
        mixed_precision=recipe.mixed_precision,
        log_with=recipe.log_with,
        project_dir=recipe.output_dir,
        kwargs_handlers=[
            # Codebooks keep themselves equal across processes, and discriminators skip some updates.
            DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True),
            # The other processes wait while the first downloads and prepares the data, which can take hours.
            InitProcessGroupKwargs(timeout=PATIENCE),
        ],
    )


def run_steps(
    recipe: Recipe, build_task: Callable[[], Task], accelerator: Accelerator, watch: Stopwatch, validates: bool = True
) -> Path:
    """`train`, on processes that have been started and are left running."""
    folder = RunFolder(recipe)
    start = folder.check()
    if len(set(gather_object([start]))) > 1:
        raise FileNotFoundError(f"{folder.path} must be on a file system that all the machines share.")
    set_seed(recipe.seed)
    with accelerator.main_process_first():
        task = build_task().train()
    if any(theirs != task.revisions for theirs in gather_object([task.revisions])):
        raise OSError("The model or the data changed on the Hub while the processes were starting. Start them again.")
    folder.check_data(task.checksums)
    if accelerator.is_main_process:
        folder.prepare()
    accelerator.init_trackers(LOGS)
    trainer = _Trainer(task, recipe, accelerator)
    if start:
        trainer.state.load(folder.checkpoint(start))
        accelerator.print(f"Resuming from {folder.checkpoint(start)}")
    batches = task.batches(start * recipe.accumulation, accelerator.process_index, accelerator.num_processes)

    with tqdm(initial=start, total=recipe.steps, unit="step", disable=not accelerator.is_main_process) as progress:
        for done in range(start + 1, recipe.steps + 1):
            with watch.time("step"):
                trainer.step(done - 1, batches)
            progress.update()
            is_last = done == recipe.steps
            if is_last or done % recipe.log_every == 0:
                progress.set_postfix(loss=trainer.log(done).get("train/loss"))
            if is_last or done % recipe.save_every == 0:
                with watch.time("save"):
                    trainer.save(done, folder)
            if validates and accelerator.is_main_process and (is_last or done % recipe.validate_every == 0):
                with watch.time("validation"):
                    metrics = trainer.validate(done)
                progress.write(", ".join([f"step {done}", *(f"{name} {value:.4g}" for name, value in metrics.items())]))
    if accelerator.is_main_process:
        folder.finish()
    accelerator.wait_for_everyone()
    return folder.model


def learning_rate(recipe: OptimizerRecipe, step: int, steps: int) -> float:
    """The learning rate of step `step`, counted from 0, in a run of `steps`."""
    rate = recipe.learning_rate * recipe.decay**step
    if recipe.cooldown:
        rate *= min(1.0, (steps - step) / (recipe.cooldown * steps))
    warmup = min(1.0, (step + 1) / max(recipe.warmup_steps, 1))
    return max(rate, recipe.min_learning_rate) * warmup


class _Trainer:
    """The steps of one process, and what happens between them."""

    def __init__(self, task: Task, recipe: Recipe, accelerator: Accelerator) -> None:
        self.task = task
        self.recipe = recipe
        self.accelerator = accelerator
        optimizers = [_build_optimizer(group, recipe.optimizer) for group in task.parameter_groups()]
        with warnings.catch_warnings():
            # Accelerate cannot pass the argument that replaces this one in newer versions of torch.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
            self.model, *prepared = accelerator.prepare(task, *optimizers)
        _move_sizes_to_host(task)
        # The step of Accelerate's wrapper also updates the loss scale, which must wait until all have stepped.
        self.state = TrainingState(task, [wrapper.optimizer for wrapper in prepared], accelerator.scaler)
        self.history: dict[str, list[float]] = defaultdict(list)
        self.skips_in_a_row = 0
        self.loss_is_finite = True

    def step(self, step: int, batches: Iterator[dict[str, Any]]) -> None:
        """Step every optimizer, or none if anything is not finite on any process."""
        scalars = self._backward(step, batches)
        norms = self._clip()
        tensors = [value for _, value in scalars] + list(norms.values())
        # This is the only time in a step that the trainer waits for the device.
        values = torch.stack([tensor.float() for tensor in tensors]).tolist()
        logged = [(name, value) for (name, _), value in zip(scalars, values, strict=False)]
        self.loss_is_finite = all(math.isfinite(value) for name, value in logged if name == "loss")
        # The gradients are already summed over the processes, so all of them decide alike.
        is_finite = all(map(math.isfinite, values[len(scalars) :]))
        rate = learning_rate(self.recipe.optimizer, step, self.recipe.steps)
        self._update(list(norms) if is_finite else [], rate)
        if is_finite:
            self.skips_in_a_row = 0
            for name, value in logged:
                self.history[name].append(value)
        else:
            self._count_skip(step)

    def log(self, step: int) -> dict[str, float]:
        means = {f"train/{name}": fmean(values) for name, values in self.history.items()}
        self.accelerator.log(means, step)
        self.history.clear()
        return means

    def save(self, step: int, folder: RunFolder) -> None:
        """Write a checkpoint, unless the last loss was not finite on some process. Every process must call this."""
        loss_is_finite = all(gather_object([self.loss_is_finite]))
        if not loss_is_finite and step < self.recipe.steps:
            return
        if not loss_is_finite or not all(tensor.isfinite().all() for tensor in self.task.state_dict().values()):
            raise FloatingPointError(f"The loss or the weights are not finite at step {step}, so it was not saved.")

        def write(checkpoint: Path) -> None:
            self.state.save(checkpoint)
            self.task.export(checkpoint / "model")

        if self.accelerator.is_main_process:
            summary = {
                "dataset": self.task.dataset_id,
                "revisions": self.task.revisions,
                "processes": self.accelerator.num_processes,
            }
            folder.save(step, write, summary, self.task.checksums)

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

    def _backward(self, step: int, batches: Iterator[dict[str, Any]]) -> list[tuple[str, torch.Tensor]]:
        """Gather the gradients of one step, and return the scalars of each of its batches."""
        accelerator = self.accelerator
        recipe = self.recipe
        scalars: list[tuple[str, torch.Tensor]] = []
        for index in range(recipe.accumulation):
            batch = send_to_device(next(batches), accelerator.device)
            # Seeding each batch from its position in the run leaves no random state to restore on resuming.
            seed = np.random.SeedSequence([recipe.seed, step, index, accelerator.process_index])
            set_seed(int(seed.generate_state(1)[0]))
            is_last = index == recipe.accumulation - 1
            with nullcontext() if is_last else accelerator.no_sync(self.model):
                outputs = self.model(batch, step)
                # A loss that is not finite must spoil its gradients, as only they tell the other processes.
                one_or_nan = 1 + 0 * outputs["loss"].detach()
                accelerator.backward(one_or_nan * outputs["loss"] / recipe.accumulation)
            scalars += [(name, value.detach()) for name, value in outputs.items()]
        return scalars

    def _clip(self) -> dict[torch.optim.Optimizer, torch.Tensor]:
        """Clip the gradients of each optimizer that has any, and return their norms from before."""
        self.accelerator.unscale_gradients()
        limit = self.recipe.optimizer.max_grad_norm or torch.inf
        norms = {}
        for optimizer in self.state.optimizers:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if with_gradients := [weight for weight in weights if weight.grad is not None]:
                norms[optimizer] = torch.nn.utils.clip_grad_norm_(with_gradients, limit)
        return norms

    def _update(self, optimizers: list[torch.optim.Optimizer], rate: float) -> None:
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        self.task.zero_grad()
        if self.state.scaler is not None:
            self.state.scaler.update()
        self.history["learning_rate"] = [rate]

    def _count_skip(self, step: int) -> None:
        self.skips_in_a_row += 1
        tqdm.write(f"step {step + 1}: skipped, as its loss or gradients are not finite")
        if self.skips_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"The loss or its gradients were not finite for {self.skips_in_a_row} steps in a row. "
                "Check the data, or lower the learning rate. The checkpoints are from before that."
            )


def _build_optimizer(parameters: Iterable[torch.nn.Parameter], recipe: OptimizerRecipe) -> torch.optim.Optimizer:
    first, second = recipe.betas
    check_names([recipe.name], _OPTIMIZERS, "optimizer")
    return _OPTIMIZERS[recipe.name](parameters, recipe.learning_rate, (first, second), weight_decay=recipe.weight_decay)


def _move_sizes_to_host(task: Task) -> None:
    """transformers' EnCodec keeps strides and paddings in buffers. On a GPU, each convolution would wait for them."""
    saved = task.state_dict().keys()
    for name, buffer in list(task.named_buffers()):
        if buffer.ndim == 0 and buffer.dtype == torch.int64 and name not in saved:
            owner, _, attribute = name.rpartition(".")
            setattr(task.get_submodule(owner), attribute, buffer.cpu())
