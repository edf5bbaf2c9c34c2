"""The paper's dynamic programme (its equation 1, after CodecSlime), on two costs.

`segment_dp` is charged with the error of pooling, and `segment_joint` with the error that is left after quantization.
"""

import numpy as np
import torch

from ..utils import jit
from .segments import Bools, CodeScorer, Floats, Ints, Plan, Segments

# Neighbours that get one code cost the same however they are split, but for rounding. So totals count as equal if they
# differ by less than this fraction of what one of the item's longest segments costs.
_TIE = 1e-6


def segment_dp(frames: torch.Tensor, plan: Plan, codebook: CodeScorer) -> Segments:
    """The segments whose frames lie closest, in summed squared distance, to their own means."""
    costs = pooling_costs(frames, plan.max_duration)
    return Segments(cheapest_ends(costs, plan), costs)


def segment_joint(frames: torch.Tensor, plan: Plan, codebook: CodeScorer) -> Segments:
    """The segments whose frames lie closest, in summed squared distance, to the codewords that they get."""
    scores = codebook.scores(frames)
    gains = codebook.gains(frames)
    if plan.weights is not None:
        scores = scores * plan.weights[:, None]
        gains = None if gains is None else gains * plan.weights[:, None]
    if scores.is_cpu and gains is None:
        costs = _codeword_costs_fused(scores.numpy(), plan.max_duration)
    else:
        costs = codeword_costs(scores, gains, plan.max_duration)
    return Segments(cheapest_ends(costs, plan), costs, scores)


def cheapest_ends(costs: Floats, plan: Plan) -> Bools:
    """The `ends` of least total cost, for a table laid out like that of `pooling_costs`.

    With a threshold, each segment costs that much more and their number is free. Among equal costs, the last segment
    is the shortest, then the one before it, and so on.
    """
    # A diverged training step must still get valid segments, so that it ends in a loss that can be skipped.
    finite = np.nan_to_num(costs, nan=0.0, posinf=0.0, neginf=0.0)
    # The paper's ℓ̃ (section III-C). A segment starts where another ends, so only ends are checked.  # noqa: RUF003
    allowed = np.where(plan.anchors, finite, np.inf)
    frames = np.arange(costs.shape[1])
    longest = finite[(frames - plan.offsets[:-1].repeat(plan.lengths)).clip(max=len(costs) - 1), frames]
    ties = _TIE * np.add.reduceat(np.abs(longest), plan.offsets[:-1]) / plan.lengths
    if plan.threshold is None:
        return _solve(allowed, plan.offsets, plan.reachable_counts(), ties)
    return _solve_penalized(allowed + plan.threshold, plan.offsets, ties)


@jit()
def _solve_penalized(costs: Floats, offsets: Ints, ties: Floats) -> Bools:
    """With no count to track, time and memory are linear in the frames."""
    ends = np.zeros(costs.shape[1], np.bool_)
    for item in range(len(offsets) - 1):
        offset = offsets[item]
        length = offsets[item + 1] - offsets[item]
        best = np.full(length + 1, np.inf)
        choice = np.ones(length + 1, np.uint8)
        best[0] = 0.0
        for end in range(1, length + 1):
            for size in range(1, min(len(costs), end) + 1):
                total = best[end - size] + costs[size - 1, offset + end - 1]
                if total + ties[item] < best[end]:
                    best[end] = total
                    choice[end] = size
        while length > 0:
            ends[offset + length - 1] = True
            length -= choice[length]
    return ends


@jit()
def _solve(costs: Floats, offsets: Ints, counts: Ints, ties: Floats) -> Bools:
    max_duration = costs.shape[0]
    ends = np.zeros(costs.shape[1], np.bool_)
    for item, count in enumerate(counts):
        offset = offsets[item]
        length = offsets[item + 1] - offsets[item]
        # After round n, best[j] is the paper's f[j, n], and choice[n, j] its s*[j, n].
        best = np.full(length + 1, np.inf)
        previous = np.empty(length + 1)
        best[0] = 0.0
        choice = np.empty((count + 1, length + 1), np.uint8)
        for n in range(1, count + 1):
            best, previous = previous, best
            best[:] = np.inf
            # Only these j can be reached with n segments and leave a rest that the others can cover.
            first = max(n, length - (count - n) * max_duration)
            stop = min(n * max_duration, length - (count - n)) + 1
            for size in range(1, min(max_duration + 1, stop)):
                start = max(first, size)
                _relax(
                    best[start:stop],
                    choice[n, start:stop],
                    previous[start - size : stop - size],
                    costs[size - 1, offset + start - 1 : offset + stop - 1],
                    size,
                    ties[item],
                )
        end = length
        for n in range(count, 0, -1):
            ends[offset + end - 1] = True
            end -= choice[n, end]
    return ends


@jit()
def _relax(best: Floats, choice: np.ndarray, previous: Floats, costs: Floats, size: int, tie: float) -> None:
    for j in range(len(best)):
        # Selects in place of a branch let the compiler vectorise this loop.
        total = previous[j] + costs[j]
        held = best[j]
        chosen = choice[j]
        best[j] = total if total + tie < held else held
        choice[j] = np.uint8(size) if total + tie < held else chosen


def pooling_costs(frames: torch.Tensor, max_duration: int) -> Floats:
    """`(max_duration, frames)`: entry `[s - 1, t]` is the scatter of the `s` frames that end at frame `t`."""
    # Scatter is the sum of squared distances over pairs, divided by s. Unlike the difference of sums of squares, that
    # form does not cancel when neighbours are alike, which is where the choice matters.
    if frames.is_cpu:
        pairs = _lag_distances_fused(frames.contiguous().numpy(), max_duration).cumsum(0)
    else:
        pairs = lag_distances(frames, max_duration).cumsum(0)
    for lag in range(1, max_duration):
        pairs[lag, 1:] += pairs[lag - 1, :-1]
    return pairs / np.arange(1, max_duration + 1)[:, None]


def lag_distances(frames: torch.Tensor, max_duration: int) -> Floats:
    """`(max_duration, frames)`: each frame's squared distance to the one `lag` before it, computed on their device."""
    distances = frames.new_zeros(max_duration, len(frames))
    for lag in range(1, min(max_duration, len(frames))):
        distances[lag, lag:] = (frames[lag:] - frames[:-lag]).square_().sum(-1)
    return distances.cpu().double().numpy()


@jit(fastmath={"reassoc", "contract"})
def _lag_distances_fused(frames: np.ndarray, max_duration: int) -> Floats:
    """The same on a CPU, in one pass over the frames."""
    distances = np.zeros((max_duration, len(frames)))
    for frame in range(len(frames)):
        for lag in range(1, min(max_duration, frame + 1)):
            later = frames[frame]
            earlier = frames[frame - lag]
            total = np.float32(0)
            for i in range(len(later)):
                total += (later[i] - earlier[i]) * (later[i] - earlier[i])
            distances[lag, frame] = total
    return distances


def codeword_costs(scores: torch.Tensor, gains: torch.Tensor | None, max_duration: int) -> Floats:
    """`(max_duration, frames)`: entry `[s - 1, t]` is the cost of the `s` frames that end at frame `t`.

    A segment's squared error is its frames' energy less twice their summed gain. Every segmentation covers the same
    frames, so the energy is left out.
    """
    num_frames = len(scores)
    costs = scores.new_zeros(max_duration, num_frames)
    summed = scores.clone()
    for lag in range(min(max_duration, num_frames)):
        if lag:
            summed[lag:] += scores[:-lag]
        if gains is None:
            gain = summed[lag:].amax(-1)
        else:
            codes = summed[lag:].argmax(-1, keepdim=True)
            gain = torch.cat([gains[i : num_frames - lag + i].gather(-1, codes) for i in range(lag + 1)], -1).sum(-1)
        costs[lag, lag:] = -2 * gain
    return costs.cpu().double().numpy()


@jit()
def _codeword_costs_fused(scores: np.ndarray, max_duration: int) -> Floats:
    """The same on a CPU where the scores are the gains, with the sums kept in the cache."""
    costs = np.zeros((max_duration, len(scores)))
    summed = np.empty_like(scores[0])
    # The compiler vectorises a maximum over integers but not over floats. As integers, positive floats keep their
    # order and negative ones reverse it, which flipping their lower bits undoes.
    bits = summed.view(np.int32)
    best = np.empty(1, np.int32)
    for frame in range(len(scores)):
        summed[:] = 0
        for lag in range(min(max_duration, frame + 1)):
            row = scores[frame - lag]
            largest = np.int32(-(2**31))
            for code in range(len(row)):
                summed[code] += row[code]
            for code in range(len(row)):
                largest = max(largest, _flip_if_negative(bits[code]))
            best[0] = _flip_if_negative(largest)
            costs[lag, frame] = -2 * best.view(np.float32)[0]
    return costs


@jit()
def _flip_if_negative(bits: np.int32) -> np.int32:
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))
