import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lace_hf.codec.windows import Chunker, Crossfade, Window
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec


@given(st.lists(st.integers(0, 30), min_size=1, max_size=8), st.integers(1, 12), st.integers(0, 15))
def test_windows_do_not_depend_on_the_chunks(chunk_sizes, size, context):
    signal = torch.arange(sum(chunk_sizes), dtype=torch.float32)
    chunker = Chunker(size, context, context)
    windows = [window for chunk in signal.split(chunk_sizes) for window in chunker.feed(chunk, is_last=False)]
    windows += chunker.feed(None, is_last=True)
    assert len(windows) == -(-len(signal) // size)
    for first, (values, start, stop) in zip(itertools.count(0, size), windows):
        assert torch.equal(values, signal[max(first - context, 0) : first + size + context])
        assert torch.equal(values[start:stop], signal[first : first + size])
    assert torch.equal(torch.cat([signal[:0], *map(Crossfade(fade=3).join, windows)]), signal)


def test_windows_that_disagree_are_crossfaded():
    joined = torch.cat(list(map(Crossfade(fade=3).join, [Window(torch.zeros(8), 0, 4), Window(torch.ones(8), 4, 8)])))
    assert joined.tolist() == [0, 0, 0, 0, 0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize("backbone", ["dac", "seanet"])
@pytest.mark.parametrize("seconds", [0.2, 0.52, 1])
def test_windows_give_the_result_of_one_pass(backbone, seconds):
    whole, windowed = (tiny_codec(backbone, window_seconds=window) for window in (None, seconds))
    audio = speech(50_001)[None, None]
    tokens = whole.encode(audio, compression_rate=1)
    assert (windowed.encode(audio, compression_rate=1).audio_codes == tokens.audio_codes).float().mean() > 0.99
    expected = whole.decode(**tokens).audio_values
    assert (windowed.decode(**tokens).audio_values - expected).norm() < 1e-3 * expected.norm()


def test_each_window_gets_its_fraction_of_the_segments():
    tokens = tiny_codec(window_seconds=1).encode(speech(60_000)[None, None], compression_rate=[0.4, 0.4, 0.8, 1])
    assert tokens.durations.sum(-1).tolist() == [[188] * 4]
    assert (tokens.durations > 0).sum(-1).tolist() == [[30 + 30 + 15, 75, 60 + 60 + 30, 188]]
    assert tokens.durations[0, 0, :75].all()
