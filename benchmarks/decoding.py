"""The CPU time of `codec.decode` on speech, beside that in another checkout, and how far their samples differ.

Each checkout decodes the same tokens in a process of its own, on one thread, and they take turns.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from .timing import hardware

Arrays = dict[str, np.ndarray]


def _start(checkout: Path) -> None:
    """Nothing above imports `lace_hf`, so a new process can still choose which."""
    sys.path.insert(0, str(checkout.resolve()))
    torch.set_num_threads(1)


@cache
def _codec(model: str) -> Any:
    import lace_hf

    return lace_hf.load_codec(model)


def _decode(model: str, tokens: Arrays) -> tuple[float, np.ndarray]:
    codec, start = _codec(model), time.process_time()
    audio = codec.decode(**{name: torch.from_numpy(each) for name, each in tokens.items()}).audio_values
    return time.process_time() - start, audio.numpy().ravel()


def _row(model: str, clips: list[np.ndarray], checkouts: list[Executor], rounds: int) -> list[str]:
    seconds, energy, difference = np.zeros(2), 0.0, 0.0
    for clip in tqdm(clips, leave=False, unit="clip"):
        tokens = {name: each.numpy() for name, each in _codec(model).encode(torch.from_numpy(clip)[None, None]).items()}
        runs = [[each.submit(_decode, model, tokens).result() for each in checkouts] for _ in range(rounds)]
        seconds += np.median([[taken for taken, _ in run] for run in runs], 0)
        (_, theirs), (_, ours) = runs[0]
        energy, difference = energy + np.square(theirs).sum(), difference + np.square(ours - theirs).sum()
    duration = sum(map(len, clips)) / _codec(model).config.sampling_rate
    decibels = f"{10 * np.log10(difference / energy):.0f}" if difference else "none"
    factors = [f"{each / duration:.4f}" for each in seconds]
    return [str(len(clips)), f"{duration / len(clips):.1f}", *factors, f"{seconds[0] / seconds[1]:.2f}", decibels]


def compare(data: str, against: Path, model: str, limit: int | None, seconds: list[float], rounds: int) -> str:
    from lace_hf.evaluation.corpus import Corpus
    from lace_hf.utils import markdown_table

    rate = _codec(model).config.sampling_rate
    clips = [clip.audio for clip in Corpus(data, limit=limit).clips(rate)]
    joined, inputs = np.concatenate(clips), {"the clips": clips}
    for length in (round(each * rate) for each in seconds):
        starts = np.linspace(0, max(len(joined) - length, 0), np.clip(30 * rate // length, 1, 20), dtype=int)
        inputs[f"cuts of {length / rate:g} s"] = [np.resize(joined[start:], length) for start in starts]
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context, _start, (against,)) as theirs,
        ProcessPoolExecutor(1, context, _start, (Path(__file__).parents[1],)) as ours,
    ):
        _row(model, clips[:1], [theirs, ours], 1)
        rows = [[name, *_row(model, each, [theirs, ours], rounds)] for name, each in inputs.items()]
    header = ["input", "clips", "mean seconds", "real-time factor there", "here", "times as fast", "difference (dB)"]
    return markdown_table(header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of audio, or LibriTTS")
    parser.add_argument("against", type=Path, help="another checkout of lace-hf")
    parser.add_argument("--model", default="lace-small")
    parser.add_argument("--limit", type=int, help="take this many clips, spread evenly")
    parser.add_argument("--seconds", type=float, nargs="*", default=[], help="also cut inputs of these lengths")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware(), compare(**vars(arguments)), sep="\n\n")
