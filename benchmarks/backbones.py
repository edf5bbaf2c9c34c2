"""Our backbones against transformers' own models, in float32. Only `mimi` has its published weights."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, DacConfig, DacModel, EncodecConfig, EncodecModel, MimiConfig, MimiModel

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.hub.bundled import DEMO_CLIP
from lace_hf.utils import markdown_table

from .timing import hardware, in_new_processes, peak_megabytes, race

RATE = 24_000
MODELS: dict[str, Callable[[], Any]] = {
    "mimi": lambda: MimiModel.from_pretrained("kyutai/mimi"),
    "random-mimi": lambda: MimiModel(MimiConfig()),
    "encodec": lambda: EncodecModel(EncodecConfig()),
    "dac": lambda: DacModel(DacConfig(sampling_rate=RATE, downsampling_ratios=[2, 4, 5, 8], n_codebooks=32)),
}


def speech(seconds: float) -> torch.Tensor:
    """`(1, 1, samples)` of the demo clip, repeated."""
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
    audio = speech(seconds).to(device)
    theirs = MODELS[name]().eval()
    ours = lace_hf.LaceCodecModel.from_backbone(theirs).to(device)
    contenders: dict[str, Callable[[], object]] = {}
    for side, model in {"theirs": theirs.to(device), "ours": ours}.items():
        encode, decode = plain_steps(model, audio)
        contenders[f"{side} encode"] = encode
        contenders[f"{side} decode"] = partial(decode, encode())
    contenders["search"] = lambda: ours.encode(audio, vbr=False)
    their_encoding, their_decoding, our_encoding, our_decoding, search = race(contenders, rounds).values()
    return [
        name,
        str(threads),
        f"{their_encoding:#.3g} + {their_decoding:#.3g}",
        f"{our_encoding:#.3g} + {our_decoding:#.3g}",
        f"{(their_encoding + their_decoding) / (our_encoding + our_decoding):.2f}",
        f"{their_encoding / search:.2f}",
    ]


@torch.no_grad()
def peak(folder: Path) -> list[str]:
    encode, decode = plain_steps(AutoModel.from_pretrained(folder), speech(60))
    decode(encode())
    return [f"{peak_megabytes():.0f}"]


def save_both(name: str, folder: Path) -> list[str]:
    theirs = MODELS[name]()
    theirs.save_pretrained(folder / "theirs")
    lace_hf.LaceCodecModel.from_backbone(theirs).save_pretrained(folder / "ours")
    return []


def memory(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        in_new_processes(save_both, [(name, Path(folder))])
        (theirs,), (ours,) = in_new_processes(peak, [(Path(folder, side),) for side in ("theirs", "ours")])
    return [name, theirs, ours]


def main() -> None:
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
    headings = ["model", "threads", "transformers (s)", "ours (s)", "times as fast", "encoding with our search"]
    rows = (speed(*case, arguments.device, arguments.rounds) for case in cases)
    print(markdown_table(headings, rows))


if __name__ == "__main__":
    main()
