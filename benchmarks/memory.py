"""Peak memory and time as the audio grows longer. Each run has a process of its own, and the audio repeats the demo."""

import argparse
import itertools
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lace_hf
from lace_hf.audio import AudioProperties, AudioWriter, read_mono
from lace_hf.hub.bundled import DEFAULT_CODEC, DEMO_CLIP
from lace_hf.segmentation import SEGMENTERS
from lace_hf.utils.markdown import markdown_table

from .timing import hardware


def peak_megabytes() -> float:
    """The most that this process has held. Linux counts it in kibibytes, and macOS in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def in_new_processes(function: Callable[..., list[str]], cases: list[tuple[Any, ...]]) -> list[list[str]]:
    """The result of each case, one after another and each with a peak of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return [pool.submit(function, *case).result() for case in cases]


def write_minutes(path: Path, minutes: int, sampling_rate: int) -> None:
    minute = np.resize(read_mono(DEMO_CLIP, sampling_rate), 60 * sampling_rate)
    with path.open("wb") as stream:
        AudioWriter(stream, path.name, "wav", AudioProperties(sampling_rate)).write([minute[:, None]] * minutes)


def job(name: str, model: str, folder: Path, minutes: int) -> Callable[[], object]:
    """`encode_file`, `decode_file`, or `encode` on one tensor with the segmenter of this name."""
    codec = lace_hf.load_codec(model)
    if name == "encode_file":
        return lambda: lace_hf.encode_file(folder / f"{minutes}.wav", folder / f"{minutes}.lace", codec)
    if name == "decode_file":
        return lambda: lace_hf.decode_file(folder / f"{minutes}.lace", folder / f"{minutes}.wav", codec, True)
    rate = codec.config.sampling_rate
    audio = torch.from_numpy(np.resize(read_mono(DEMO_CLIP, rate), 60 * rate * minutes))
    return lambda: codec.encode(audio[None, None], segmenter=name)


def measure(name: str, model: str, folder: Path, minutes: int) -> list[str]:
    run, start = job(name, model, folder, minutes), time.perf_counter()
    run()
    return [name, str(minutes), f"{peak_megabytes():.0f}", f"{(time.perf_counter() - start) / minutes:.2f}"]


def main(model: str, minutes: list[int], segmenters: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for length in minutes:
            write_minutes(Path(folder, f"{length}.wav"), length, 44_100)
        cases = itertools.product(["encode_file", "decode_file", *segmenters], minutes)
        rows = in_new_processes(measure, [(name, model, Path(folder), length) for name, length in cases])
    print(hardware(), markdown_table(["job", "minutes", "peak MB", "seconds per minute"], rows), sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_CODEC)
    parser.add_argument("--minutes", type=int, nargs="+", default=[1, 60])
    parser.add_argument("--segmenters", nargs="*", choices=SEGMENTERS, default=[], help="also encode one long tensor")
    main(**vars(parser.parse_args()))
