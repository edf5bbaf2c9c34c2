"""The two segmenters that go by the similarity of frames: cosine (after FlexiCodec) and density (after VARSTok)."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional as F

from ..utils import jit
from .segments import Bools, CodeScorer, Floats, Ints, Plan, Segments, cap_durations

_ROWS_AT_ONCE = 1024


def segment_cosine(frames: torch.Tensor, plan: Plan, codebook: CodeScorer) -> Segments:
    """End a segment at each anchor whose cosine with the next frame is under the threshold, and cut long runs."""
    similarity = F.cosine_similarity(frames, frames.roll(-1, 0), dim=-1).cpu().double().numpy()
    similarity[plan.offsets[1:] - 1] = -np.inf

    def split(values: Floats, thresholds: Floats | float) -> Bools:
        return cap_durations((values < thresholds) & plan.anchors, plan.anchors, plan.max_duration)

    if plan.threshold is not None:
        return Segments(split(similarity, plan.threshold))
    # Ranks have no ties, and one more cut adds at most one segment, so the search meets the count exactly.
    ranks = similarity.argsort(kind="stable").argsort().astype(np.float64)
    ranks[plan.offsets[1:] - 1] = -np.inf
    return Segments(_search_thresholds(lambda each: split(ranks, each.repeat(plan.lengths)), plan, -1, len(ranks)))


def segment_density(frames: torch.Tensor, plan: Plan, codebook: CodeScorer) -> Segments:
    """Take frames in order of peak score, and grow each forwards, then backwards, over frames that are like it.

    Under anchors, the frames between two anchors move as one: they join a segment if all of them qualify.
    """
    neighbors = plan.options["density_neighbors"]
    penalty = plan.options["density_penalty"]
    units = F.normalize(frames, dim=-1)
    densities = torch.cat([local_density(item, neighbors) for item in units.split(plan.lengths.tolist())])
    lags = [(units * units.roll(-lag, 0)).sum(-1) for lag in range(plan.max_duration)]
    on_host = torch.stack([densities, *lags]).cpu().double().numpy()
    peaks = peak_scores(on_host[0], plan.offsets)
    similarity = (1 + on_host[1:]) / 2
    order = np.argsort(-peaks, kind="stable")
    items = np.arange(len(plan.lengths)).repeat(plan.lengths)
    penalties = penalty * peaks

    def split(thresholds: Floats) -> Bools:
        return _grow(order, similarity, thresholds[items] + penalties, items, plan.anchors)

    if plan.threshold is not None:
        return Segments(split(np.full(len(plan.lengths), float(plan.threshold))))
    # A peak score is at most its item's length, so at the lower bound every frame qualifies.
    return Segments(_search_thresholds(split, plan, -1 - penalty * plan.lengths.max(), 2))


def local_density(units: torch.Tensor, neighbors: int) -> torch.Tensor:
    """ρ: `(frames,)` mean similarity φ of each unit-length frame to its nearest other frames."""
    neighbors = min(neighbors, len(units) - 1)
    if neighbors == 0:
        return units.new_ones(1)
    nearest = []
    for start in range(0, len(units), _ROWS_AT_ONCE):
        products = units[start : start + _ROWS_AT_ONCE] @ units.T
        products.diagonal(start).fill_(-torch.inf)
        nearest.append(products.topk(neighbors).values.mean(-1))
    return (1 + torch.cat(nearest)) / 2


@jit()
def peak_scores(densities: Floats, offsets: Ints) -> Floats:
    """ρδ, where δ counts the frames to a denser one of the same item, or to its far end if none is denser."""
    peaks = np.empty_like(densities)
    for item in range(len(offsets) - 1):
        first = offsets[item]
        last = offsets[item + 1] - 1
        for frame in range(first, last + 1):
            farthest = max(frame - first, last - frame)
            distance = min(1, farthest)
            while distance < farthest:
                before = max(frame - distance, first)
                after = min(frame + distance, last)
                if max(densities[before], densities[after]) > densities[frame]:
                    break
                distance += 1
            peaks[frame] = densities[frame] * distance
    return peaks


@jit()
def _grow(order: Ints, similarity: Floats, bars: Floats, items: Ints, anchors: Bools) -> Bools:
    """`similarity[lag, t]` is φ of frames t and t + lag; frame t joins a centre if their φ is over `bars[t]`."""
    max_duration, num_frames = similarity.shape
    ends = np.zeros(num_frames, np.bool_)
    taken = np.zeros(num_frames, np.bool_)
    for centre in order:
        if taken[centre]:
            continue
        first = last = centre
        while first > 0 and not anchors[first - 1]:
            first -= 1
        while not anchors[last]:
            last += 1
        for frame in range(last + 1, min(first + max_duration, num_frames)):
            if taken[frame] or items[frame] != items[centre] or similarity[frame - centre, centre] <= bars[frame]:
                break
            if anchors[frame]:
                last = frame
        for frame in range(first - 1, max(last - max_duration, -1), -1):
            if taken[frame] or items[frame] != items[centre] or similarity[centre - frame, frame] <= bars[frame]:
                break
            if frame == 0 or anchors[frame - 1]:
                first = frame
        taken[first : last + 1] = True
        ends[last] = True
    return ends


def _search_thresholds(split: Callable[[Floats], Bools], plan: Plan, low: float, high: float) -> Bools:
    """Bisect one threshold per item, and return the split whose count comes nearest to the plan's.

    `split` takes `(batch,)` thresholds, and gives more segments as they rise from `low` to `high`.
    """
    wanted = plan.reachable_counts()
    below = np.full(len(wanted), float(low))
    above = np.full(len(wanted), float(high))
    best = split(above)
    best_miss = np.abs(plan.count(best) - wanted)
    for _ in range(48):
        if not best_miss.any():
            break
        middle = (below + above) / 2
        ends = split(middle)
        excess = plan.count(ends) - wanted
        best = np.where(np.repeat(np.abs(excess) < best_miss, plan.lengths), ends, best)
        best_miss = np.minimum(best_miss, np.abs(excess))
        below = np.where(excess < 0, middle, below)
        above = np.where(excess < 0, above, middle)
    return best
