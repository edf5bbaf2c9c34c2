import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lace_hf.quantization import dp
from lace_hf.quantization.codebooks import EuclideanCodebook, ProjectedCodebook
from lace_hf.quantization.lace import SEGMENTERS, align
from lace_hf.quantization.segments import Plan, expand, pool, segment_counts, to_durations
from lace_hf.quantization.similarity import local_density, peak_scores

DENSITY = {"density_neighbors": 5, "density_penalty": 0.2}


def make_plan(length, count=1, max_duration=4, anchors=None, threshold=None, **rest):
    allowed = np.ones(length, bool) if anchors is None else np.isin(np.arange(1, length + 1), anchors)
    return Plan(np.array([length]), allowed, np.array([count]), max_duration, threshold, DENSITY | rest)


def durations_of(name, frames, plan, codebook=None):
    with torch.no_grad():
        return to_durations(SEGMENTERS[name](frames, plan, codebook).ends, "cpu").tolist()


def at_angles(*degrees):
    """Unit vectors, so that the cosine of two is the cosine of their difference in degrees."""
    radians = torch.tensor(degrees, dtype=torch.float32).deg2rad()
    return torch.stack([radians.cos(), radians.sin()], -1)


def all_segmentations(length, max_duration, anchors):
    for size in range(len(anchors)):
        for inner in itertools.combinations(anchors[:-1], size):
            durations = np.diff([0, *inner, length]).tolist()
            if max(durations) <= max_duration:
                yield durations


@st.composite
def cases(draw):
    max_duration = draw(st.integers(1, 5))
    gaps = st.integers(1, max_duration if draw(st.booleans()) else 1)
    anchors = np.cumsum(draw(st.lists(gaps, min_size=1, max_size=9))).tolist()
    torch.manual_seed(draw(st.integers(0, 10_000)))
    return torch.randn(anchors[-1], 3), draw(st.integers(1, anchors[-1])), max_duration, anchors


@torch.no_grad()
def true_codeword(codebook, mean):
    """By the backbone's own rule, written out."""
    if isinstance(codebook, EuclideanCodebook):
        return codebook.embed[(codebook.embed - mean).norm(dim=-1).argmin()]
    code = torch.cosine_similarity(codebook.in_proj(mean)[None], codebook.codebook.weight).argmax()
    return codebook.out_proj(codebook.codebook.weight[code])


@pytest.mark.parametrize("kind", ["dp", "joint", "joint, projected"])
@given(cases())
def test_dynamic_programmes_reach_the_cost_of_exhaustive_search(kind, case):
    frames, count, max_duration, anchors = case
    codebook = ProjectedCodebook(6, 3, 2) if "projected" in kind else EuclideanCodebook(torch.randn(6, 3))

    def cost(durations):
        parts = frames.split(durations)
        targets = [part.mean(0) if kind == "dp" else true_codeword(codebook, part.mean(0)) for part in parts]
        return sum(float((part - target).square().sum()) for part, target in zip(parts, targets, strict=True))

    candidates = list(all_segmentations(len(frames), max_duration, anchors))
    nearest = min({len(durations) for durations in candidates}, key=lambda n: abs(n - count))
    found = durations_of(kind.split(",")[0], frames, make_plan(len(frames), count, max_duration, anchors), codebook)
    assert found in candidates
    assert len(found) == nearest
    assert cost(found) == pytest.approx(min(cost(d) for d in candidates if len(d) == nearest), abs=1e-4)

    for price in (0, count / 4):
        plan = make_plan(len(frames), 1, max_duration, anchors, threshold=price)
        found = durations_of(kind.split(",")[0], frames, plan, codebook)
        assert found in candidates
        least = min(cost(durations) + price * len(durations) for durations in candidates)
        assert cost(found) + price * len(found) == pytest.approx(least, abs=1e-4)


@pytest.mark.parametrize("name", SEGMENTERS)
@given(cases(), st.none() | st.floats(-1.5, 1.5))
def test_every_segmenter_obeys_max_duration_and_anchors(name, case, threshold):
    frames, count, max_duration, anchors = case
    plan = make_plan(len(frames), count, max_duration, anchors, threshold=threshold)
    durations = durations_of(name, frames, plan, EuclideanCodebook(torch.randn(6, 3)))
    assert sum(durations) == len(frames)
    assert max(durations) <= max_duration
    assert set(np.cumsum(durations)) <= set(anchors)
    if name == "cosine" and threshold is None:
        assert len(durations) == plan.reachable_counts()[0]


@pytest.mark.parametrize(
    ("name", "threshold"), [("dp", None), ("joint", None), ("joint", 1.0), ("cosine", None), ("density", 0.3)]
)
def test_a_packed_batch_is_segmented_like_its_items(name, threshold):
    torch.manual_seed(0)
    lengths = np.array([13, 1, 40, 2])
    frames, codebook = torch.randn(lengths.sum(), 4), EuclideanCodebook(torch.randn(8, 4))
    counts = segment_counts(np.array([0.5, 1.0, 0.3, 0.5]), lengths, 4)
    together = durations_of(
        name, frames, Plan(lengths, np.ones(len(frames), bool), counts, 4, threshold, DENSITY), codebook
    )
    items = zip(frames.split(lengths.tolist()), counts, strict=True)
    alone = [durations_of(name, item, make_plan(len(item), n, threshold=threshold), codebook) for item, n in items]
    assert together == list(itertools.chain(*alone))


def test_equal_costs_leave_the_last_segments_shortest():
    assert durations_of("dp", torch.ones(10, 2), make_plan(10, 4)) == [4, 4, 1, 1]


def test_dp_tells_frames_apart_under_a_large_offset():
    frames = 1000 + torch.tensor([0, 0, 0, 0.01, 0.01])[:, None]
    assert durations_of("dp", frames, make_plan(5, 2)) == [3, 2]


def test_joint_prefers_segments_that_have_a_codeword():
    frames, codebook = torch.tensor([[0.0], [0.9], [2.0]]), EuclideanCodebook(torch.tensor([[0.0], [1.5]]))
    assert durations_of("dp", frames, make_plan(3, 2), codebook) == [2, 1]
    assert durations_of("joint", frames, make_plan(3, 2), codebook) == [1, 2]


@pytest.mark.parametrize(("rate", "length", "count"), [(0.29, 100, 29), (0.3, 75, 22), (0.25, 10, 3), (0.3, 1, 1)])
def test_segment_counts(rate, length, count):
    assert segment_counts(rate, np.array([length]), 4).tolist() == [count]


def test_cosine_worked_example():
    # The steps are 10°, 50°, 5°, 5°, 5°, 5°, 80°. Only those over 30° have a cosine under τ.
    frames = at_angles(0, 10, 60, 65, 70, 75, 80, 160) * torch.arange(1, 9)[:, None]
    threshold = math.cos(math.radians(30))
    assert durations_of("cosine", frames, make_plan(8, max_duration=8, threshold=threshold)) == [2, 5, 1]
    assert durations_of("cosine", frames, make_plan(8, threshold=threshold)) == [2, 4, 1, 1]
    assert durations_of("cosine", frames, make_plan(8, anchors=[1, 3, 5, 7, 8], threshold=threshold)) == [3, 4, 1]
    assert durations_of("cosine", frames, make_plan(8, count=2, max_duration=8)) == [7, 1]


def test_density_worked_example():
    # With κ = 2, ρ is the mean of φ = (1 + cos) / 2 over the two smallest differences in angle.
    frames = at_angles(0, 60, 120, 240, 330)
    phi = {angle: (1 + math.cos(math.radians(angle))) / 2 for angle in (30, 60, 90, 120)}
    rho = [(phi[a] + phi[b]) / 2 for a, b in [(30, 60), (60, 60), (60, 120), (90, 120), (30, 90)]]
    assert local_density(frames, 2).tolist() == pytest.approx(rho, abs=1e-6)
    # ρ = .84, .75, .5, .375, .72. Frame 0 is the densest and takes 4; frame 4 is 3 from the denser frame 1.
    peaks = peak_scores(np.array(rho), np.array([0, 5]))
    assert peaks == pytest.approx(np.array(rho) * [4, 1, 1, 1, 3])

    def durations(threshold, **rest):
        return durations_of("density", 3 * frames, make_plan(5, threshold=threshold, density_neighbors=2, **rest))

    # φ - βp: frame 1 to centre 0 has .75 - .15 = .6, frame 2 has .25 - .1 = .15, and frame 3 has .25 - .075 = .175.
    # Frame 3 to centre 4 has .5 - .075 = .425, and frame 2 to centre 1 has .75 - .1 = .65.
    assert durations(0.7) == [1, 1, 1, 1, 1]
    assert durations(0.62) == [1, 2, 1, 1]
    assert durations(0.5) == [2, 1, 1, 1]
    assert durations(0.4) == [2, 1, 2]
    assert durations(0.1) == [4, 1]
    assert durations(0.1, max_duration=3) == [3, 2]
    assert durations(0.5, anchors=[1, 3, 4, 5]) == [1, 2, 1, 1]


def test_density_comes_near_a_count():
    torch.manual_seed(0)
    assert abs(len(durations_of("density", torch.randn(300, 8).cumsum(0), make_plan(300, 150))) - 150) <= 2


def test_pool_and_expand():
    frames = torch.tensor([[1.0], [3.0], [5.0]])
    assert pool(frames, torch.tensor([2, 1])).tolist() == [[2.0], [5.0]]
    codes, durations = torch.tensor([[7, 8, 9], [5, 6, 6]]), torch.tensor([[2, 1, 1], [3, 0, 0]])
    assert expand(codes, durations).tolist() == [[7, 7, 8, 9], [5, 5, 5, 0]]


def test_union_alignment_of_the_papers_figure_2():
    codes, durations = align(torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[2, 1, 2], [3, 1, 1]]))
    assert durations.tolist() == [[2, 1, 1, 1], [2, 1, 1, 1]]
    assert codes.tolist() == [[1, 2, 3, 3], [4, 4, 5, 6]]


@pytest.mark.parametrize("length", [1, 3, 50])
def test_the_cost_tables_of_other_devices_equal_the_cpus(length):
    frames = torch.randn(length, 37, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(dp.lag_distances(frames, 4), dp._lag_distances_fused(frames.numpy(), 4), rtol=1e-5)
    np.testing.assert_allclose(
        dp.codeword_costs(frames, None, 4), dp._codeword_costs_fused(frames.numpy(), 4), rtol=1e-5
    )
