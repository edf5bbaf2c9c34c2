"""Our backbones against transformers' own models, in float32. Only `mimi` has its published weights."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, DacConfig, DacModel, EncodecConfig, EncodecModel, MimiConfig, MimiModel

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.hub.bundled import DEMO_CLIP
from lace_hf.utils import markdown_table

from .memory import in_new_processes, peak_megabytes
from .timing import hardware, race

RATE = 24_000
MODELS: dict[str, Callable[[], Any]] = {
    "mimi": lambda: MimiModel.from_pretrained("kyutai/mimi"),
    "random-mimi": lambda: MimiModel(MimiConfig()),
    "encodec": lambda: EncodecModel(EncodecConfig()),
    "dac": lambda: DacModel(DacConfig(sampling_rate=RATE, downsampling_ratios=[2, 4, 5, 8], n_codebooks=32)),
}
_MATRIX = 1024


def speech(seconds: float) -> torch.Tensor:
    return torch.from_numpy(np.resize(read_mono(DEMO_CLIP, RATE), round(seconds * RATE)))[None, None]


def plain_steps(model: Any, audio: torch.Tensor) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """How to encode with all 32 layers of plain RVQ, and how to decode the result."""
    if isinstance(model, lace_hf.LaceCodecModel):
        return lambda: model.encode(audio, compression_rate=1, num_quantizers=32), lambda each: model.decode(**each)
    if isinstance(model, EncodecModel):
        return lambda: model.encode(audio, bandwidth=24.0), lambda each: model.decode(*each[:2])
    return lambda: model.encode(audio), lambda each: model.decode(audio_codes=each.audio_codes)


@torch.no_grad()
def speed(name: str, seconds: float, threads: int, device: str, rounds: int) -> list[str]:
    torch.set_num_threads(threads)
    theirs, audio = MODELS[name]().eval(), speech(seconds).to(device)
    ours = lace_hf.LaceCodecModel.from_backbone(theirs).to(device)
    matrix, contenders = torch.randn(_MATRIX, _MATRIX, device=device), dict[str, Callable[[], object]]()
    for side, model in {"theirs": theirs.to(device), "ours": ours}.items():
        encode, decode = plain_steps(model, audio)
        contenders |= {f"{side} encode": encode, f"{side} decode": partial(decode, encode())}
    # The counter misses products that add in place, unless it is told of them.
    in_place = {torch.ops.aten.addmm_: lambda _, rows, weight, **more: 2 * rows[0] * weight[0] * weight[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        decode(encode())
    contenders["search"] = lambda: ours.encode(audio, vbr=False)
    contenders["products"] = lambda: [matrix @ matrix for _ in range(20)]
    times = race(contenders, rounds)
    totals = [times[f"{side} encode"] + times[f"{side} decode"] for side in ("theirs", "ours")]
    share = counter.get_total_flops() / totals[1] / (40 * _MATRIX**3 / times["products"])
    pairs = [f"{times[f'{side} encode']:#.3g} + {times[f'{side} decode']:#.3g}" for side in ("theirs", "ours")]
    ratios = [totals[0] / totals[1], times["theirs encode"] / times["search"]]
    return [name, str(threads), *pairs, *(f"{ratio:.2f}" for ratio in ratios), f"{share:.0%}"]


@torch.no_grad()
def peak(folder: Path) -> list[str]:
    encode, decode = plain_steps(AutoModel.from_pretrained(folder), speech(60))
    decode(encode())
    return [f"{peak_megabytes():.0f}"]


def save_both(name: str, folder: Path) -> list[str]:
    (theirs := MODELS[name]()).save_pretrained(folder / "theirs")
    lace_hf.LaceCodecModel.from_backbone(theirs).save_pretrained(folder / "ours")
    return []


def memory(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        in_new_processes(save_both, [(name, Path(folder))])
        (theirs,), (ours,) = in_new_processes(peak, [(Path(folder, side),) for side in ("theirs", "ours")])
    return [name, theirs, ours]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["mimi", "encodec", "dac"])
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="also the peak memory on a minute, on the CPU")
    arguments = parser.parse_args()
    print(hardware(arguments.device), end="\n\n")
    if arguments.memory:  # A new process starts with its parent's peak, so this comes before any model.
        print(markdown_table(["model", "transformers' peak MB", "ours"], map(memory, arguments.models)), end="\n\n")
    cases = [(name, arguments.seconds, threads) for name in arguments.models for threads in arguments.threads]
    headings = ["model", "threads", "transformers (s)", "ours (s)", "times as fast", "encoding with our defaults"]
    rows = (speed(*case, arguments.device, arguments.rounds) for case in cases)
    print(markdown_table([*headings, "share of the product rate"], rows))
