"""Peak memory and time as the audio grows longer. Each run has a process of its own, and the audio repeats the demo."""

import argparse
import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.audio.samples import AudioProperties
from lace_hf.audio.writer import AudioWriter
from lace_hf.hub.bundled import DEFAULT_CODEC, DEMO_CLIP
from lace_hf.quantization.lace import SEGMENTERS
from lace_hf.utils import markdown_table

from .timing import hardware, in_new_processes, peak_megabytes


def write_minutes(path: Path, minutes: int, sampling_rate: int, channels: int = 1) -> None:
    """In stereo, two talkers are in both channels, which is the most work."""
    minute = np.resize(read_mono(DEMO_CLIP, sampling_rate), 60 * sampling_rate)
    samples = minute[:, None]
    if channels == 2:
        talkers = np.stack([minute, np.roll(minute, 3 * sampling_rate)], 1)
        samples = talkers @ np.array([[0.7, 0.3], [0.3, 0.7]], np.float32)
    with path.open("wb") as stream:
        AudioWriter(stream, path.name, "wav", AudioProperties(sampling_rate, channels)).write([samples] * minutes)


def through_pipe(convert: Callable[..., object], source: Path, codec: lace_hf.LaceCodecModel) -> None:
    with subprocess.Popen(["cat", source], stdout=subprocess.PIPE) as process, Path(os.devnull).open("wb") as sink:
        convert(process.stdout, sink, codec)


def job(name: str, model: str, folder: Path, minutes: int) -> Callable[[], object]:
    """`encode_file` or `decode_file`, perhaps `from a pipe`, or `encode` on one tensor with this segmenter."""
    codec = lace_hf.load_codec(model)
    audio_file = folder / f"{minutes}.wav"
    lace_file = folder / f"{minutes}.lace"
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
    run = job(name, model, folder, minutes)
    start = time.process_time()
    run()
    return [name, str(minutes), f"{peak_megabytes():.0f}", f"{(time.process_time() - start) / minutes:.2f}"]


def main(model: str, minutes: list[int], segmenters: list[str], channels: int, pipes: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for length in minutes:
            write_minutes(Path(folder, f"{length}.wav"), length, 44_100, channels)
        files = ["encode_file", "decode_file"]
        if pipes:
            files += [f"{name} from a pipe" for name in files]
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
