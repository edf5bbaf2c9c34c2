"""Memory does not grow with a file's length, and the edges of windows make no click."""

import copy
import json

import numpy as np
import pytest
import torch

from lace_hf.quantization.lace import SEGMENTERS
from tests.helpers.signals import speech
from tests.helpers.subprocesses import run_python
from tests.helpers.tiny_models import HOP, TINY, tiny_codec
from tests.helpers.tones import jumps


def growth(codec, folder, minutes, jobs):
    """The megabytes that the second length adds to the peak of the first. A minute of samples is 5.8."""
    codec.save_pretrained(folder / "model")
    # glibc then gives freed memory back, so that the peak is what was held and not what was left in fragments.
    return float(
        run_python(
            "-m", "tests.helpers.peak_memory", folder, json.dumps(minutes), *jobs, MALLOC_MMAP_THRESHOLD_="262144"
        ).stdout
    )


# DAC goes through its windows as SEANet does, and takes twice as long.
@pytest.mark.parametrize("backbone", [name for name in TINY if name != "dac"])
def test_files_stream(backbone, tmp_path):
    assert growth(tiny_codec(backbone, window_seconds=5), tmp_path, [1, 4], ["encode_file", "decode_file"]) < 10


def test_a_long_tensor_takes_little_beside_itself_with_any_segmenter(tmp_path):
    """A table of frames by frames would take 2 GB."""
    assert growth(tiny_codec(window_seconds=5), tmp_path, [1, 5], SEGMENTERS) < 4 * 4 * 5.8


def test_the_edges_of_windows_make_no_click(mini):
    windowed, audio = copy.deepcopy(mini), speech(120_000)[None, None]
    windowed.config.window_seconds = 0.2
    tokens, edges = mini.encode(audio), range(15 * HOP, 115_000, 15 * HOP)
    joined, whole = (codec.decode(**tokens).audio_values[0, 0].numpy() for codec in (windowed, mini))
    # The same two waveforms with a hard cut between them show that this measure would notice.
    cut = torch.where(torch.arange(120_000) // (15 * HOP) % 2 == 0, *map(torch.from_numpy, (whole, -whole))).numpy()
    faded, hard = (jumps(each, edges, 40) - jumps(whole, edges, 40) for each in (joined, cut))
    assert np.mean(faded) < 1
    assert np.max(faded) < 6 < np.mean(hard)
