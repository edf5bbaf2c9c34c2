"""Times and peaks of memory that can be compared within one run."""

import multiprocessing
import os
import platform
import resource
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import torch


def race(contenders: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True) -> dict[str, float]:
    """Median seconds of each. They take turns, so a busy moment slows all alike, after a round to warm up."""
    if warm_up:
        for run in contenders.values():
            run()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = now()
            run()
            times[name].append(now() - start)
    return {name: median(seconds) for name, seconds in times.items()}


def now() -> float:
    """Seconds on a clock. On one CPU thread it counts the process's own time, which other work upsets far less."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def hardware(device: str = "cpu") -> str:
    """One line on what ran the benchmark."""
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads on {os.cpu_count()} cores, torch {torch.__version__}"


def peak_megabytes() -> float:
    """The most that this process has held. Linux counts it in kibibytes, and macOS in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def in_new_processes(function: Callable[..., list[str]], cases: list[tuple[Any, ...]]) -> list[list[str]]:
    """The result of each case, one after another and each with a peak of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return [pool.submit(function, *case).result() for case in cases]
