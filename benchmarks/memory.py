"""Peak memory and time as the audio grows longer. Each run has a process of its own, and the audio repeats the demo."""

import argparse
import itertools
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.audio.samples import AudioProperties
from lace_hf.audio.writer import AudioWriter
from lace_hf.hub.bundled import DEFAULT_CODEC, DEMO_CLIP
from lace_hf.quantization.lace import SEGMENTERS
from lace_hf.utils import markdown_table

from .timing import hardware


def peak_megabytes() -> float:
    """The most that this process has held. Linux counts it in kibibytes, and macOS in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def in_new_processes(function: Callable[..., list[str]], cases: list[tuple[Any, ...]]) -> list[list[str]]:
    """The result of each case, one after another and each with a peak of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return [pool.submit(function, *case).result() for case in cases]


def write_minutes(path: Path, minutes: int, sampling_rate: int, channels: int = 1) -> None:
    """In stereo, two talkers are in both channels, which is the most work."""
    minute = np.resize(read_mono(DEMO_CLIP, sampling_rate), 60 * sampling_rate)
    talkers = np.stack([minute, np.roll(minute, 3 * sampling_rate)], 1)
    samples = minute[:, None] if channels == 1 else talkers @ np.array([[0.7, 0.3], [0.3, 0.7]], np.float32)
    with path.open("wb") as stream:
        AudioWriter(stream, path.name, "wav", AudioProperties(sampling_rate, channels)).write([samples] * minutes)


def through_pipe(convert: Callable[..., object], source: Path, codec: lace_hf.LaceCodecModel) -> None:
    with subprocess.Popen(["cat", source], stdout=subprocess.PIPE) as process, Path(os.devnull).open("wb") as sink:
        convert(process.stdout, sink, codec)


def job(name: str, model: str, folder: Path, minutes: int) -> Callable[[], object]:
    """`encode_file` or `decode_file`, perhaps `from a pipe`, or `encode` on one tensor with this segmenter."""
    codec, audio_file, lace_file = lace_hf.load_codec(model), folder / f"{minutes}.wav", folder / f"{minutes}.lace"
    jobs: dict[str, Callable[[], object]] = {
        "encode_file": lambda: lace_hf.encode_file(audio_file, lace_file, codec, vbr=False),
        "encode_file from a pipe": lambda: through_pipe(partial(lace_hf.encode_file, vbr=False), audio_file, codec),
        "decode_file": lambda: lace_hf.decode_file(lace_file, audio_file, codec, True),
        "decode_file from a pipe": lambda: through_pipe(lace_hf.decode_file, lace_file, codec),
    }
    if name in jobs:
        return jobs[name]
    rate = codec.config.sampling_rate
    audio = torch.from_numpy(np.resize(read_mono(DEMO_CLIP, rate), 60 * rate * minutes))
    return lambda: codec.encode(audio[None, None], segmenter=name)


def measure(name: str, model: str, folder: Path, minutes: int) -> list[str]:
    run, start = job(name, model, folder, minutes), time.process_time()
    run()
    return [name, str(minutes), f"{peak_megabytes():.0f}", f"{(time.process_time() - start) / minutes:.2f}"]


def main(model: str, minutes: list[int], segmenters: list[str], channels: int, pipes: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for length in minutes:
            write_minutes(Path(folder, f"{length}.wav"), length, 44_100, channels)
        files = [name + way for name in ("encode_file", "decode_file") for way in ("", " from a pipe")[: 1 + pipes]]
        cases = itertools.product([*files, *segmenters], minutes)
        rows = in_new_processes(measure, [(name, model, Path(folder), length) for name, length in cases])
    print(hardware(), markdown_table(["job", "minutes", "peak MB", "CPU seconds per minute"], rows), sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_CODEC)
    parser.add_argument("--minutes", type=int, nargs="+", default=[1, 60])
    parser.add_argument("--segmenters", nargs="*", choices=SEGMENTERS, default=[], help="also encode one long tensor")
    parser.add_argument("--channels", type=int, choices=[1, 2], default=1)
    parser.add_argument("--pipes", action="store_true", help="also read each file from a pipe")
    main(**vars(parser.parse_args()))
