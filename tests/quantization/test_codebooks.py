from types import SimpleNamespace

import pytest
import torch

from lace_hf.quantization.codebooks import EuclideanCodebook
from lace_hf.quantization.losses import Assignment, update_codebooks
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec


def learn(codebook, vectors, decay=0.9):
    update_codebooks(
        [Assignment(codebook, vectors, codebook.scores(vectors).argmax(-1), torch.ones(len(vectors)))], decay
    )


def living(embed):
    codebook = EuclideanCodebook(embed)
    codebook.usage.fill_(1)
    return codebook


def test_fresh_codebooks_fill_and_find_the_clusters():
    torch.manual_seed(0)
    centres, codebook = 5 * torch.randn(4, 6), EuclideanCodebook(torch.zeros(16, 6))
    for _ in range(100):
        learn(codebook, centres[torch.randint(4, (64,))] + 0.1 * torch.randn(64, 6))
    assert torch.cdist(centres, codebook.embed).amin(-1).max() < 0.3


def test_the_update_is_a_moving_average_weighted_by_duration():
    codebook = living(torch.tensor([[0.0], [10.0], [20.0], [30.0]]))
    update_codebooks(
        [Assignment(codebook, torch.tensor([[1.0], [-1.0]]), torch.tensor([0, 0]), torch.tensor([3, 1]))], 0.5
    )
    assert codebook.usage.tolist() == [2.5, 0.5, 0.5, 0.5]
    torch.testing.assert_close(codebook.embed[:, 0], torch.tensor([0.5 * (3 - 1) / 2.5, 10, 20, 30]))


def test_a_revived_code_survives_the_next_update():
    torch.manual_seed(0)
    codebook = living(torch.tensor([[0.0], [1000.0]]))
    codebook.usage[1] = 1e-3
    learn(codebook, torch.randn(50, 1))
    revived = codebook.embed[1].clone()
    assert revived.abs() < 2
    learn(codebook, torch.full((1, 1), -100.0) * revived.sign())
    assert torch.equal(codebook.embed[1], revived)


@pytest.mark.parametrize(
    "load",
    [
        lambda codebook, embed: codebook.__init__(embed.clone()),
        lambda codebook, embed: codebook.embed.copy_(embed),
        lambda codebook, embed: codebook.embed.data.copy_(embed),
        lambda codebook, embed: setattr(codebook, "embed", embed.clone()),
        lambda codebook, embed: codebook.load_state_dict({"embed": embed}, strict=False),
        lambda codebook, embed: codebook.load_state_dict({"embed": embed, "usage": torch.zeros(64)}),
    ],
    ids=["constructor", "copy", "data", "assignment", "no-usage", "zero-usage"],
)
def test_loaded_codewords_learn_like_living_ones(load):
    torch.manual_seed(0)
    embed, codebook = torch.randn(64, 6), EuclideanCodebook(torch.zeros(64, 6))
    embed[0] = 0  # Some codecs keep a codeword for doing nothing.
    load(codebook, embed)
    expected = living(embed.clone())
    for vectors in torch.randn(3, 8, 6):
        learn(codebook, vectors)
        learn(expected, vectors)
    assert codebook.embed.equal(expected.embed)
    assert 0 < (codebook.embed != embed).any(-1).sum() <= 24


def test_codewords_that_join_a_trained_codebook_neither_die_nor_kill_the_others():
    codebook = EuclideanCodebook(torch.arange(8.0)[:, None])
    codebook.usage[:4] = 0.005  # As small batches leave it.
    learn(codebook, torch.tensor([[0.1]]), decay=0.999)
    assert codebook.embed[1:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_a_fresh_codebook_goes_on_filling_after_its_first_batch():
    torch.manual_seed(0)
    codebook = EuclideanCodebook(torch.zeros(64, 6))
    for step in range(1, 4):
        learn(codebook, torch.randn(8, 6))
        assert codebook.embed.any(-1).sum() == 1 + 8 * step


def test_a_non_finite_batch_teaches_nothing():
    codebook = living(torch.tensor([[0.0], [1.0]]))
    learn(codebook, torch.tensor([[0.2], [torch.nan]]))
    assert codebook.embed.tolist() == [[0.0], [1.0]]
    assert codebook.usage.tolist() == [1.0, 1.0]


def test_a_layer_that_did_not_run_is_in_the_message_but_stays_as_it_is(monkeypatch):
    codec, sizes = tiny_codec().train(), []
    others = SimpleNamespace(is_initialized=lambda: True, get_rank=int, all_reduce=lambda sent: sizes.append(len(sent)))
    monkeypatch.setattr("lace_hf.quantization.losses.distributed", others)
    for depth in (1, 3, 4):
        before = [layer.usage.clone() for layer in codec.codebooks]
        codec(speech(4800)[None, None], num_quantizers=depth)
        moved = [not layer.usage.equal(usage) for layer, usage in zip(codec.codebooks, before, strict=True)]
        assert moved == [layer < depth for layer in range(4)]
    assert sizes == sizes[:1] * 3
