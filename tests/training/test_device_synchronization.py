"""What a training step sends to the host and to the other processes, counted on a CPU that poses as a GPU."""

import itertools
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from lace_hf.quantization.lace import SEGMENTERS
from lace_hf.training.codec.recipe import CodecRecipe
from lace_hf.training.codec.task import CodecTask
from lace_hf.training.recipe import read_recipe
from lace_hf.training.trainer import train
from tests.helpers.launching import CONFIGS, from_scratch, small_codec_run
from tests.helpers.waits import GPU, AsOnGPU


def test_the_count_sees_each_kind_of_wait_and_no_work_on_the_host():
    with AsOnGPU(torch.nn.Identity()) as gpu:
        values = torch.arange(4).to(GPU)
        assert (values.is_cpu, torch.ones(1).is_cpu) == (False, True)
        values.cpu().double().numpy(), float(values[0]), values[values > 1], values.repeat_interleave(values)
        int(torch.randint(9, ())), values.repeat_interleave(values, output_size=6)
    assert [wait.split()[0] for wait in gpu.waits] == ["cpu", "__float__", "__getitem__", "repeat_interleave"]


@pytest.mark.parametrize(
    ("segmenter", "backbone", "layers"),
    [*((name, "spectral", 6) for name in SEGMENTERS), ("joint", "dac", 4), ("dp", "seanet", 4)],
)
def test_a_step_makes_one_all_reduce_and_one_round_trip_per_layer(
    segmenter, backbone, layers, openslr, tmp_path, monkeypatch
):
    settings = [*small_codec_run(openslr, tmp_path), *from_scratch(backbone), "steps=3", "log_with=null"]
    settings += [f"config.segmenter={segmenter}", f"config.num_codebooks={layers}", "draw.rates=[0.3,0.6]"]
    recipe = read_recipe(CodecRecipe, CONFIGS / "lace-encodec.yaml", [*settings, "discriminator.warmup_steps=0"])
    gpu = SimpleNamespace()
    all_reduces = []
    stack = ExitStack()

    class Counted(CodecTask):
        def parameter_groups(self):
            """The model is built, and about to move to its device."""
            gpu.waits = stack.enter_context(AsOnGPU(self.codec)).waits
            return super().parameter_groups()

        def batches(self, first, rank, world_size):
            """Count from the second batch to the third: a whole step, with its update and its log."""
            one, two = itertools.islice(super().batches(first, rank, world_size), 2)
            yield one
            gpu.waits.clear()
            monkeypatch.setattr("lace_hf.quantization.losses.distributed", others)
            monkeypatch.setattr("accelerate.Accelerator.reduce", lambda _, loss: all_reduces.append("loss") or loss)
            yield two
            raise EOFError

    others = SimpleNamespace(is_initialized=lambda: True, get_rank=int, all_reduce=all_reduces.append)
    with stack, pytest.raises(EOFError):
        train(recipe, lambda: Counted(recipe))

    # Descript's codebooks learn by gradient, so they travel with the other gradients.
    assert len(all_reduces) == (0 if backbone == "dac" else 1)
    # Beside the layers' own, the trainer looks at the losses and the gradients' norms.
    assert gpu.waits[-1] == "tolist in step"
    # Clipping learns the gradients' device where the pose does not reach, and so seems to leave the GPU.
    assert len([wait for wait in gpu.waits[:-1] if "clip_grads" not in wait]) == layers, gpu.waits
