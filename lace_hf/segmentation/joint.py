"""The same dynamic programme, charged with the error that is left after quantization."""

import torch

from .dp import cheapest_ends
from .durations import pool, to_durations
from .plan import Floats, Plan, Scorer, Segments


def segment_joint(frames: torch.Tensor, plan: Plan, codebook: Scorer) -> Segments:
    """The segments whose frames lie closest, in summed squared distance, to the codewords that they get."""
    scores = codebook.scores(frames)
    ends = cheapest_ends(codeword_costs(scores, codebook.gains(frames), plan.max_duration), plan)
    # Scores are affine, so a mean's scores are the mean of its frames' scores: no second product is needed.
    return Segments(ends, pool(scores, to_durations(ends, frames.device)).argmax(-1))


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
