"""Launched by training/test_multi_node.py: the codec's training, after which each process saves what it holds."""

import sys

import torch

from lace_hf.quantization.codebooks import EuclideanCodebook
from lace_hf.quantization.losses import Assignment, update_codebooks
from lace_hf.training.codec.recipe import CodecRecipe
from lace_hf.training.codec.task import CodecTask
from lace_hf.training.recipe import read_recipe
from lace_hf.training.trainer import train


def learn_once(rows):
    """A codebook's state after one update on these rows of a fixed batch."""
    generator = torch.Generator().manual_seed(0)
    codebook, vectors = (
        EuclideanCodebook(torch.randn(8, 3, generator=generator)),
        torch.randn(40, 3, generator=generator),
    )
    codebook.usage.fill_(1)
    codes = codebook.scores(vectors[rows]).argmax(-1)
    update_codebooks([Assignment(codebook, vectors[rows], codes, torch.arange(40)[rows] % 4 + 1)], 0.9)
    return codebook.state_dict()


class WatchedTask(CodecTask):
    def batches(self, first, rank, world_size):
        held.update(task=self, rank=rank, halves=learn_once(slice(15) if rank == 0 else slice(15, None)))
        return super().batches(first, rank, world_size)


if __name__ == "__main__":
    recipe, held = read_recipe(CodecRecipe, sys.argv[1], sys.argv[2:]), {}
    folder = train(recipe, lambda: WatchedTask(recipe)).parent
    torch.save({"task": held["task"].state_dict(), "halves": held["halves"]}, folder / f"process-{held['rank']}.pt")
