"""Boundaries where neighbouring frames differ (after FlexiCodec)."""

import numpy as np
import torch
from torch.nn import functional as F

from .plan import Bools, CodeScorer, Floats, Plan, Segments, cap_durations, search_thresholds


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
    return Segments(search_thresholds(lambda each: split(ranks, each.repeat(plan.lengths)), plan, -1, len(ranks)))
