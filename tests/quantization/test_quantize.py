import numpy as np
import pytest
import torch

import lace_hf
from lace_hf.quantization.bitrate import count_bits
from lace_hf.quantization.codebooks import EuclideanCodebook
from lace_hf.quantization.lace import SEGMENTERS
from lace_hf.quantization.losses import straight_through_pass
from lace_hf.quantization.options import MAX_FRAMES, Options
from lace_hf.quantization.quantizer import Quantizer, Stack, split_items
from lace_hf.quantization.segments import expand
from tests.helpers.tiny_models import fill_codebooks


def make_problem(frames=60, layers=6, size=32, dim=5):
    torch.manual_seed(0)
    latents, codebooks = torch.randn(2, frames, dim).cumsum(1) / 3, torch.empty(layers, size, dim)
    fill_codebooks(codebooks, latents.flatten(0, 1))
    return latents, codebooks


def stack_of(codebooks, *projections):
    return Stack([EuclideanCodebook(embed) for embed in codebooks], *projections)


def boundaries(durations):
    return set(durations.cumsum(-1).flatten().tolist())


@pytest.mark.parametrize("segmenter", SEGMENTERS)
@pytest.mark.parametrize("layerwise", [True, False])
def test_rate_one_is_plain_rvq(segmenter, layerwise):
    latents, codebooks = make_problem()
    out = lace_hf.quantize(latents, codebooks, compression_rate=1, segmenter=segmenter, layerwise=layerwise)
    residual = latents
    for layer, embed in enumerate(codebooks):
        codes = (residual[:, :, None] - embed).square().sum(-1).argmin(-1)
        assert torch.equal(out.audio_codes[:, layer], codes)
        assert len(codes.unique()) > 8
        residual = residual - embed[codes]
    assert (out.durations == 1).all()
    torch.testing.assert_close(out.quantized, latents - residual)


@pytest.mark.parametrize("segmenter", SEGMENTERS)
@pytest.mark.parametrize("options", [{}, {"anchor_layer": 2}, {"layerwise": False}, {"max_duration": 7}])
def test_tokens_cover_the_frames_and_give_the_quantized_latents(segmenter, options):
    latents, codebooks = make_problem()
    mask = torch.arange(60) < torch.tensor([[60], [37]])
    out = lace_hf.quantize(
        latents.masked_fill(~mask[..., None], torch.nan), codebooks, mask, segmenter=segmenter, **options
    )
    assert out.durations.sum(-1).tolist() == [[60] * 6, [37] * 6]
    assert out.durations.max() <= options.get("max_duration", 4)
    codes = lace_hf.expand_codes(out)
    rebuilt = sum(embed[codes[:, layer]] for layer, embed in enumerate(codebooks))
    torch.testing.assert_close(out.quantized, rebuilt * mask[..., None])
    aligned = lace_hf.union_align(out)
    assert type(aligned) is type(out)
    assert torch.equal(lace_hf.expand_codes(aligned), codes)


@pytest.mark.parametrize("segmenter", SEGMENTERS)
def test_each_code_is_the_nearest_to_its_segments_mean_residual(segmenter):
    latents, codebooks = make_problem()
    out, residual = lace_hf.quantize(latents[:1], codebooks, segmenter=segmenter), latents[0]
    for codes, durations, embed in zip(out.audio_codes[0], out.durations[0], codebooks, strict=True):
        codes, durations = codes[durations > 0], durations[durations > 0]
        means = torch.stack([part.mean(0) for part in residual.split(durations.tolist())])
        assert torch.equal(codes, (means[:, None] - embed).square().sum(-1).argmin(-1))
        residual = residual - embed[codes].repeat_interleave(durations, 0)


@pytest.mark.parametrize("segmenter", SEGMENTERS)
def test_layers_after_the_anchor_add_no_boundary(segmenter):
    latents, codebooks = make_problem()
    options = {"segmenter": segmenter, "compression_rate": [0.3, 0.45, 0.4, 0.7, 0.4, 0.3]}
    anchored = lace_hf.quantize(latents, codebooks, anchor_layer=2, **options).durations[0]
    free = lace_hf.quantize(latents, codebooks, **options).durations[0]
    assert boundaries(anchored[:1]) < boundaries(anchored[:2]) == boundaries(anchored) < boundaries(free)


def test_an_anchored_layer_takes_the_nearest_count_that_it_can():
    latents, codebooks = make_problem(layers=2)
    out = lace_hf.quantize(latents, codebooks, compression_rate=[0.3, 1.0], anchor_layer=1)
    assert torch.equal(out.durations[:, 0], out.durations[:, 1])


def test_rates_per_layer():
    latents, codebooks = make_problem(layers=3)
    for rates in ([0.25, 0.5, 1], np.array([0.25, 0.5, 1])):
        out = lace_hf.quantize(latents, codebooks, compression_rate=rates)
        assert (out.durations > 0).sum(-1).tolist() == [[15, 30, 60]] * 2


def test_single_compression_pools_once_with_the_papers_dp():
    latents, codebooks = make_problem()
    single = lace_hf.quantize(latents, codebooks, layerwise=False, segmenter="joint")
    first = lace_hf.quantize(latents, codebooks, segmenter="dp").durations[:, :1]
    assert torch.equal(single.durations, first.expand(-1, 6, -1))


def test_joint_is_no_worse_than_dp_on_the_same_residual():
    latents, codebooks = make_problem(layers=1)
    errors = [(lace_hf.quantize(latents, codebooks, segmenter=s).quantized - latents).norm() for s in ("joint", "dp")]
    assert errors[0] < errors[1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"compression_rate": 0.3}, 8640),
        ({"compression_rate": 0.36, "layerwise": False}, 8694),
        ({"compression_rate": 1}, 24_000),
    ],
)
def test_the_bitrates_of_table_1(options, expected):
    latents, codebooks = make_problem(frames=750, layers=32, size=1024, dim=2)
    out = lace_hf.quantize(latents[:1], codebooks, segmenter="dp", **options)
    assert count_bits(out.durations, 1024, 4, options.get("layerwise", True)) / 10 == expected


def test_gradients_pass_straight_through():
    latents, codebooks = make_problem()
    upstream = torch.randn_like(latents)
    (gradient,) = torch.autograd.grad(
        lace_hf.quantize(latents.requires_grad_(), codebooks).quantized, latents, upstream
    )
    torch.testing.assert_close(gradient, upstream)


def test_the_losses_and_their_gradients_at_rate_one_are_those_of_plain_rvq():
    latents, codebooks = (each.requires_grad_() for each in make_problem())
    mask = torch.arange(60) < torch.tensor([[60], [25]])
    out = lace_hf.quantize(latents, codebooks, mask, compression_rate=1)
    residual, commitment_loss, codebook_loss = latents[mask], 0, 0
    for codebook in codebooks:
        codewords = codebook[torch.cdist(residual, codebook).argmin(-1)]
        commitment_loss += (residual - codewords.detach()).square().mean()
        codebook_loss += (residual.detach() - codewords).square().mean()
        residual = residual - codewords.detach()
    for found, expected in [
        (out.commitment_loss, commitment_loss),
        (out.codebook_loss, codebook_loss),
        (out.quantization_error, residual.square().mean()),
    ]:
        torch.testing.assert_close(found, expected)
        gradients = (
            torch.autograd.grad(loss, (latents, codebooks), retain_graph=True, materialize_grads=True)
            for loss in (found, expected)
        )
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("options", [{}, {"layerwise": False}, {"bandwidth": 1, "frame_rate": 75}])
def test_a_codeword_gets_the_gradient_of_each_frame_that_has_it(options):
    latents, codebooks = make_problem()
    out = lace_hf.quantize(latents, codebooks.requires_grad_(), **options)
    out.quantized.sum().backward()
    for gradient, codes in zip(codebooks.grad, lace_hf.expand_codes(out).transpose(0, 1), strict=False):
        assert gradient[:, 0].tolist() == codes.flatten().bincount(minlength=len(gradient)).tolist()


def test_a_training_batch_runs_the_same_loop_with_a_rate_and_depth_per_item():
    latents, codebooks = make_problem()
    rates, depths = np.random.default_rng(0).uniform(0.25, 1, (6, 2)), np.array([2, 5])
    quantizer, packed = Quantizer([stack_of(codebooks)]), latents.flatten(0, 1)
    layers = quantizer.encode(packed, Options(compression_rate=0.4, num_quantizers=6), np.array([60, 60]), rates)
    batch = straight_through_pass(quantizer, packed, layers, True, torch.from_numpy(depths.repeat(60)))
    for item, depth in enumerate(depths):
        alone = lace_hf.quantize(latents[item][None], codebooks[:depth], compression_rate=rates[:depth, item])
        torch.testing.assert_close(batch.latents.view(2, 60, -1)[item], alone.quantized[0])


@pytest.mark.parametrize("depth", [1, 2, 6])
def test_stacks_each_quantize_the_latents_and_their_outputs_add_up(depth):
    (latents, _), codebooks = make_problem()
    halve, negate = (lambda x: x / 2), torch.neg
    quantizer = Quantizer([stack_of(codebooks[:1], halve, negate), stack_of(codebooks[1:], negate, halve)])
    layers = quantizer.encode(latents, Options(compression_rate=0.4, num_quantizers=depth))
    expected = -lace_hf.quantize(latents[None] / 2, codebooks[:1]).quantized[0]
    if depth > 1:
        expected += lace_hf.quantize(-latents[None], codebooks[1:depth]).quantized[0] / 2
    torch.testing.assert_close(quantizer.decode(expand(*split_items(layers)[0])), expected)
    trained = straight_through_pass(quantizer, latents.requires_grad_(), layers, True).latents
    torch.testing.assert_close(trained, expected)
    assert torch.autograd.grad(trained.sum(), latents)[0].unique().tolist() == [-0.5 if depth == 1 else -1]


def test_the_anchor_counts_layers_through_all_stacks():
    (latents, _), codebooks = make_problem()
    quantizer = Quantizer([stack_of(codebooks[:1]), stack_of(codebooks[1:])])
    durations = split_items(quantizer.encode(latents, Options(compression_rate=0.4, num_quantizers=6, anchor_layer=2)))[
        0
    ].durations
    assert boundaries(durations[:1]) < boundaries(durations[:2]) == boundaries(durations)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression_rate": 0.2}, "0.2 is impossible with max_duration 4"),
        ({"compression_rate": 1.5}, "at most 1"),
        ({"compression_rate": float("nan")}, "above 0"),
        ({"compression_rate": "0.5"}, "above 0"),
        ({"compression_rate": [0.5, 0.5]}, "2 values but num_quantizers is 6"),
        ({"compression_rate": [0.5, 0.3], "num_quantizers": 2, "layerwise": False}, "contradicts layerwise=False"),
        ({"anchor_layer": 2, "layerwise": False}, "contradicts layerwise=False"),
        ({"anchor_layer": 0}, "anchor_layer"),
        ({"threshold": -0.5}, "a penalty of at least 0"),
        ({"threshold": 0.5, "compression_rate": 0.5, "segmenter": "cosine"}, "only one"),
        ({"num_quantizers": 7}, "from 1 to 6"),
        ({"max_duration": 0}, "max_duration"),
        ({"segmenter": "viterbi"}, "joint, dp, cosine, density"),
        ({"compresion_rate": 0.5}, "Did you mean compression_rate"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        lace_hf.quantize(*make_problem(), **options)


def test_bad_tensors_are_refused():
    latents, codebooks = make_problem()
    for arguments, message in [
        ((latents[0], codebooks), "batch, frames, dim"),
        ((latents[:, :0], codebooks), "Empty"),
        ((latents / 0, codebooks), "NaN or infinite"),
        ((latents, codebooks, torch.arange(60).expand(2, -1) > 5), "pad on the right"),
        ((torch.zeros(1, MAX_FRAMES + 1, 5), codebooks), "too many for one pass"),
    ]:
        with pytest.raises(ValueError, match=message):
            lace_hf.quantize(*arguments)
