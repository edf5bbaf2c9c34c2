"""The quantizer against bare RVQ, and batch segmentation against a DP in torch."""

import argparse
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import lace_hf
from lace_hf.quantization.dp import cheapest_ends, pooling_costs
from lace_hf.quantization.segments import Plan, segment_counts
from lace_hf.utils import markdown_table

from .timing import hardware, race

LAYERS = 32
SIZE = 1024
DIM = 512
MAX_DURATION = 4


def bare_rvq(latents: torch.Tensor, codebooks: torch.Tensor, half_norms: torch.Tensor) -> torch.Tensor:
    """A matrix product and an argmax per layer, with the codewords' norms known beforehand."""
    residual = latents
    for embed, half_norm in zip(codebooks, half_norms, strict=True):
        residual = residual - embed[torch.addmm(-half_norm, residual, embed.T).argmax(-1)]
    return residual


def torch_dp(frames: torch.Tensor, count: int) -> list[int]:
    """The baseline: one item's durations, vectorised over frames and durations, with a Python loop over segments."""
    costs = frames.new_full((MAX_DURATION, len(frames) + 1), torch.inf)
    sums = torch.nn.functional.pad(frames.cumsum(0), (0, 0, 1, 0))
    energies = torch.nn.functional.pad(frames.square().sum(-1).cumsum(0), (1, 0))
    for size in range(1, MAX_DURATION + 1):
        costs[size - 1, size:] = (
            energies[size:] - energies[:-size] - (sums[size:] - sums[:-size]).square().sum(-1) / size
        )
    starts = (torch.arange(len(frames) + 1) - torch.arange(1, MAX_DURATION + 1)[:, None]).clamp(min=0).to(frames.device)
    best = torch.where(torch.arange(len(frames) + 1) == 0, 0, torch.inf).to(frames)
    choices = []
    for _ in range(count):
        best, choice = (best[starts] + costs).min(0)
        choices.append(choice)
    durations: list[int] = []
    for row in reversed(torch.stack(choices).tolist()):
        durations.insert(0, row[len(frames) - sum(durations)] + 1)
    return durations


def ten_seconds(device: str, rounds: int) -> str:
    latents = torch.randn(1, 750, DIM, device=device)
    codebooks = 0.2 * torch.randn(LAYERS, SIZE, DIM, device=device)
    lace = partial(lace_hf.quantize, latents, codebooks, compression_rate=0.3)
    contenders: dict[str, Callable[[], object]] = {
        "bare RVQ": partial(bare_rvq, latents[0], codebooks, codebooks.square().sum(-1) / 2),
        **{name: partial(lace, segmenter=name) for name in ("dp", "joint", "cosine", "density")},
    }
    seconds = race(contenders, rounds)
    rows = ([name, f"{1000 * each:.0f}", f"{each / seconds['bare RVQ']:.2f}"] for name, each in seconds.items())
    return markdown_table(["10 s at rate 0.3", "ms", "fraction of bare RVQ"], rows)


def training_batch(device: str, rounds: int) -> str:
    residuals = torch.randn(LAYERS, 16, 75, DIM, device=device)
    lengths = np.full(16, 75)
    counts = segment_counts(np.random.default_rng(0).uniform(0.25, 1, (LAYERS, 16)), lengths, MAX_DURATION)

    def ours() -> list[np.ndarray]:
        plans = (Plan(lengths, np.ones(lengths.sum(), bool), each, MAX_DURATION) for each in counts)
        costs = (pooling_costs(layer.flatten(0, 1), MAX_DURATION) for layer in residuals)
        return list(map(cheapest_ends, costs, plans))

    def baseline() -> list[list[list[int]]]:
        return [list(map(torch_dp, layer, each)) for layer, each in zip(residuals, counts, strict=True)]

    found = [np.diff(item.nonzero()[0], prepend=-1).tolist() for ends in ours() for item in ends.reshape(16, -1)]
    expected = [item for layer in baseline() for item in layer]
    agreement = np.mean([a == b for a, b in zip(found, expected, strict=True)])
    seconds = race({"torch DP": baseline, "ours": ours}, rounds)
    rows = ([name, f"{1000 * each:.1f}", f"{seconds['torch DP'] / each:.1f}"] for name, each in seconds.items())
    table = markdown_table(["segmenting 16 × 1 s, 32 layers", "ms", "times faster"], rows)
    return f"{table}\n\nThe two agree on {agreement:.1%} of the segmentations."


def penalized_dp(frames: int) -> Callable[[], object]:
    """The penalized programme alone, on a table of random costs."""
    costs = np.random.default_rng(0).random((MAX_DURATION, frames))
    lengths = np.array([frames])
    return partial(cheapest_ends, costs, Plan(lengths, np.ones(frames, bool), lengths, MAX_DURATION, 0.5))


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that NumPy and numba hold at once, after a run to compile."""
    run()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def penalized_growth(rounds: int) -> str:
    runs = {str(frames): penalized_dp(frames) for frames in (10**4, 10**5, 10**6)}
    rows = (
        [f"{int(n):,}", f"{1e9 * seconds / int(n):.0f}", f"{peak_bytes(runs[n]) / int(n):.0f}"]
        for n, seconds in race(runs, rounds).items()
    )
    return markdown_table(["frames of the penalized DP", "ns per frame", "bytes per frame"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(hardware(arguments.device))
    print("\n" + ten_seconds(arguments.device, arguments.rounds))
    print("\n" + training_batch(arguments.device, arguments.rounds))
    print("\n" + penalized_growth(arguments.rounds))


if __name__ == "__main__":
    main()
