"""The bundled voice on one thread: its speed, eager and compiled, and a step's operations and waits for the device."""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig

import lace_hf
from lace_hf.utils import markdown_table

TEXTS = [
    "Good morning to you all.",
    "The children walked to school along the river, and came home by bus.",
    "When the rain had stopped and the last of the guests had gone home, we carried the chairs back into the house.",
]
READS = {"cpu", "numpy", "item", "tolist", "equal", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class Waits(TorchFunctionMode):
    """Counts the calls that need a tensor's values on the host."""

    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function.__name__ in READS
        return function(*args, **kwargs or {})


class Operations(TorchDispatchMode):
    """Counts the operations that compute something, which views do not."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not function.is_view
        return function(*args, **kwargs or {})


def per_step(model: Any, counter: Any) -> float:
    """The difference between two lengths leaves out the prompt and the codec."""
    counts, inputs = [], model.config.processor()(TEXTS[-1])
    for segments in (20, 90):
        with counter() as counted:
            model.generate(**inputs, seed=0, max_new_tokens=segments)
        counts.append(counted.count)
    return (counts[1] - counts[0]) / 70


def serve() -> None:
    """Answer each line of standard input with figures for whichever lace_hf is on the path."""
    torch.set_num_threads(1)
    model: Any = lace_hf.load_tts("lace-mini-tts")
    for line in sys.stdin:
        if line.strip() == "counts":
            print(json.dumps([per_step(model, Operations), per_step(model, Waits)]), flush=True)
            continue
        settings: Any = {"compile_config": CompileConfig(fullgraph=True)} if line.strip() == "compiled" else {}
        start = time.process_time()
        parts = [part for text in TEXTS for part in lace_hf.speak(model, text, seed=0, **settings)]
        seconds = sum(len(part.audio) for part in parts) / model.config.codec_config.sampling_rate
        print((time.process_time() - start) / seconds, flush=True)


def worker(clone: Path) -> Any:
    command, environment = [sys.executable, __file__, "--serve"], os.environ | {"PYTHONPATH": str(clone)}
    return subprocess.Popen(command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def compare(before: Path | None, rounds: int) -> str:
    """Each version has a process of its own, and they take turns."""
    clones = {"before": before, "now": Path(lace_hf.__file__).parents[1]}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(worker(path)) for name, path in clones.items() if path}

        def ask(name: str, request: str) -> Any:
            print(request, file=workers[name].stdin, flush=True)
            return json.loads(workers[name].stdout.readline())

        runs = [*((name, "eager") for name in workers), ("now", "compiled")]
        # The first round compiles.
        factors = list(map(median, zip(*[[ask(*run) for run in runs] for _ in range(rounds + 1)][1:], strict=True)))
        counts = {(name, "eager"): [f"{each:.3g}" for each in ask(name, "counts")] for name in workers}
    rows = (
        [", ".join(run), f"{factor:.3f}", f"{factors[0] / factor:.2f}", *counts.get(run, ["", ""])]
        for run, factor in zip(runs, factors, strict=True)
    )
    return markdown_table(["code", "real-time factor", "times as fast", "operations a step", "waits a step"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", type=Path, help="a clone at an earlier commit, to compare with")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve()
    else:
        print(compare(arguments.before, arguments.rounds))
