"""A rehearsal of a run, which says what the whole will need: `lace train RECIPE --check`."""

import math
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from statistics import median

import psutil
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from huggingface_hub import constants
from tqdm.auto import tqdm

from ..atomic import PARTIAL_PREFIX
from ..data.speech import bytes_to_download
from ..utils import free_bytes, nearest_existing
from .catalog import AnyRecipe
from .codec.recipe import CodecRecipe
from .codec.task import CodecTask
from .run_folder import RunFolder
from .trainer import Stopwatch, Task, accelerator_for, run_steps
from .tts.task import TTSTask

_VALIDATION_CLIPS = 2
# Enough to fill several batches of the paper's TTS recipe.
_TTS_CLIPS = 256
# The first step also compiles and warms up. Later ones are timed for about this long, within these counts.
_TIMED_SECONDS = 60
_FEWEST_TIMED = 1
_MOST_TIMED = 8


@dataclass(frozen=True)
class Needs:
    """What a rehearsal measured. Times are in seconds, and sizes in bytes."""

    step: float
    validation: float
    save: float
    checkpoint: int
    model: int
    download: int
    memory: int
    gpu_memory: int

    def seconds(self, recipe: AnyRecipe, done: int) -> float:
        """For the steps that are left. Saving and validating make the others wait."""
        left = recipe.steps - done
        validations = math.ceil(left / recipe.validate_every)
        saves = math.ceil(left / recipe.save_every)
        return left * self.step + validations * self.validation + saves * self.save

    def disk(self, recipe: AnyRecipe) -> int:
        """The most in `output_dir`. A new checkpoint is written before the oldest is dropped."""
        count = math.ceil(recipe.steps / recipe.save_every)
        kept = min(count, recipe.keep_checkpoints)
        return kept * self.checkpoint + (self.checkpoint if count > kept else self.model)


def check(recipe: AnyRecipe) -> None:
    """Rehearse a run in a scratch folder on its disk, and print what it needs. Raise if it would not fit."""
    folder = Path(recipe.output_dir)
    done = RunFolder(recipe).check()
    scratch = nearest_existing(folder.absolute().parent) / f"{PARTIAL_PREFIX}check-{folder.absolute().name}"
    accelerator = accelerator_for(replace(recipe, log_with=None))
    try:
        needs = _rehearse(recipe, scratch, accelerator)
    except torch.OutOfMemoryError as error:
        key = "data.batch_size" if isinstance(recipe, CodecRecipe) else "data.batch_positions"
        raise ValueError(f"A step does not fit the GPU's memory. Halve {key}, and double accumulation.") from error
    finally:
        if accelerator.is_main_process:
            shutil.rmtree(scratch, ignore_errors=True)
    accelerator.print(_report(recipe, needs, done, accelerator))
    accelerator.end_training()
    _check_disk(recipe, needs)


def _check_disk(recipe: AnyRecipe, needs: Needs) -> None:
    folder = Path(recipe.output_dir)
    cache = Path(constants.HF_HUB_CACHE)
    wanted = {folder: max(needs.disk(recipe) - _size(folder), 0), cache: needs.download}
    if nearest_existing(folder).stat().st_dev == nearest_existing(cache).stat().st_dev:
        wanted = {folder: sum(wanted.values())}
    for path, size in wanted.items():
        free = free_bytes(path)
        if size > free:
            raise OSError(f"The run needs {_bytes(size)} on the disk of {path}, where {_bytes(free)} are free.")


def _rehearse(recipe: AnyRecipe, scratch: Path, accelerator: Accelerator) -> Needs:
    if accelerator.is_main_process:
        shutil.rmtree(scratch, ignore_errors=True)  # A check that was killed left it.
    accelerator.wait_for_everyone()
    small, build_task, download = _on_few_clips(replace(recipe, output_dir=str(scratch), log_with=None))
    first = Stopwatch()
    run_steps(replace(small, steps=1), build_task, accelerator, first)
    accelerator.free_memory()

    slowest = max(gather_object(first["step"]))
    timed = min(max(int(_TIMED_SECONDS / slowest), _FEWEST_TIMED), _MOST_TIMED)
    resumed = replace(small, steps=1 + timed, save_every=1 + timed)
    later = Stopwatch()
    model = run_steps(resumed, build_task, accelerator, later, validates=False)
    on_gpu = torch.cuda.max_memory_reserved() if accelerator.device.type == "cuda" else 0
    return Needs(
        step=median(later["step"]),
        validation=sum(first["validation"]) * _validation_scale(recipe),
        save=later["save"][0],
        checkpoint=_size(RunFolder(resumed).checkpoint(resumed.steps)),
        model=_size(model),
        download=download,
        memory=max(gather_object([_peak_memory()])),
        gpu_memory=max(gather_object([on_gpu])),
    )


def _on_few_clips(recipe: AnyRecipe) -> tuple[AnyRecipe, Callable[[], Task], int]:
    """The recipe with its real model and batches, what builds its task, and the download that it is spared."""
    clips = min(recipe.data.validation_clips, _VALIDATION_CLIPS)
    if not isinstance(recipe, CodecRecipe):
        voice = replace(recipe, data=replace(recipe.data, validation_clips=clips, default_speaker=None))
        return voice, lambda: TTSTask(voice, _TTS_CLIPS), 0
    data = replace(recipe.data, validation_clips=clips)
    download = None if data.streaming else bytes_to_download(data.source, data.split)
    if download:
        data = replace(data, streaming=True, speaker_balance=0, validation_speakers=[])
    # A discriminator's first steps and those that it skips are cheaper than the rest, and would hide the peak.
    codec = replace(recipe, data=data, discriminator=replace(recipe.discriminator, warmup_steps=0, skip=0))
    return codec, lambda: CodecTask(codec), download or 0


def _validation_scale(recipe: AnyRecipe) -> float:
    """A codec's validation takes time for each clip. That of a TTS model is mostly one generated sample."""
    return max(recipe.data.validation_clips / _VALIDATION_CLIPS, 1) if isinstance(recipe, CodecRecipe) else 1


def _report(recipe: AnyRecipe, needs: Needs, done: int, accelerator: Accelerator) -> str:
    device = accelerator.device
    count = accelerator.num_processes
    memory = f"{_bytes(needs.memory)} of {_bytes(psutil.virtual_memory().total)}"
    if needs.gpu_memory:
        total = torch.cuda.get_device_properties(device).total_memory
        memory = f"{_bytes(needs.gpu_memory)} of {_bytes(total)} on the GPU, and {memory} on the host"
    whole = timedelta(seconds=round(needs.seconds(recipe, done)))
    processes = "1 process" if count == 1 else f"{count} processes"
    steps = f"{recipe.steps - done:,} more steps" if done else f"{recipe.steps:,} steps"
    lines = [
        f"A step, a validation, a save and a resume work, with {processes} on {device.type}.",
        f"Memory: {memory}, for each process.",
        f"Disk: {_bytes(needs.disk(recipe))} in {recipe.output_dir}, for checkpoints of {_bytes(needs.checkpoint)}.",
    ]
    if needs.download:
        lines.append(f"Download: {_bytes(needs.download)} of speech.")
    lines.append(
        f"Time: about {whole} for {steps} of {needs.step:.3g} s, "
        f"with {needs.validation:.3g} s for each validation and {needs.save:.3g} s for each save."
    )
    return "\n".join(lines)


def _peak_memory() -> int:
    """Of this process, without its loaders."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _bytes(size: int) -> str:
    return re.sub(r"(?<=\d)(?=[kMGT]?B)", " ", tqdm.format_sizeof(size, "B"))
