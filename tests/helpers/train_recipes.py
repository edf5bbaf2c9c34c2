"""Launched by training/test_data_parallel.py: after each of its runs, every process saves what it sampled and holds."""

import copy
import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState

from lace_hf.training.codec.recipe import CodecRecipe
from lace_hf.training.codec.task import CodecTask
from lace_hf.training.recipe import read_recipe
from lace_hf.training.trainer import train
from lace_hf.training.tts.recipe import TTSRecipe
from lace_hf.training.tts.task import TTSTask


def run(path, overrides):
    schema, task_class = (TTSRecipe, TTSTask) if "tts" in Path(path).name else (CodecRecipe, CodecTask)
    recipe, seen = read_recipe(schema, path, overrides), {"depths": []}

    def note_depth(codec, arguments, keywords):
        if codec.training:
            seen["depths"].append(int(keywords["draw"].depths.max()))

    def build():
        task = task_class(recipe)
        if task_class is CodecTask:
            task.codec.register_forward_pre_hook(note_depth, with_kwargs=True)
        seen.update(before=copy.deepcopy(task.state_dict()), after=task)
        return task

    folder = train(recipe, build).parent
    torch.save(seen | {"after": seen["after"].state_dict()}, folder / f"process-{PartialState().process_index}.pt")


if __name__ == "__main__":
    # The runs share one group of processes, but each has a precision of its own.
    with patch.object(PartialState, "destroy_process_group"):
        for path, *overrides in json.loads(Path(sys.argv[1]).read_bytes()):
            print("Running", path, flush=True)
            run(path, overrides)
            AcceleratorState._reset_state()
    PartialState().destroy_process_group()
