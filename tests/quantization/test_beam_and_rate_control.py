"""The options that search harder: `full_rate_layers`, `beam_size` and `bandwidth`."""

import io
import itertools
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

import lace_hf
from lace_hf.cli.main import run
from lace_hf.data.token_sets import read_tokens
from lace_hf.format.bits import number
from lace_hf.format.reader import LaceReader
from lace_hf.format.records import pack_block
from lace_hf.quantization.dp import cheapest_ends
from lace_hf.quantization.segments import Plan
from tests.helpers.signals import speech
from tests.helpers.tiny_models import TINY, tiny_codec

SEARCH = {"bandwidth": 1.6, "rate_control": "search", "initial_penalty": 0.1, "nominal_rate": 0.7}
SEARCH |= {"full_rate_layers": 1, "beam_size": 4, "max_duration": 8}


def problem(frames=60, layers=4, size=16, dim=6):
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, frames // 2, dim, generator=generator).repeat_interleave(2, 1)
    latents += 0.4 * torch.randn(1, frames, dim, generator=generator)
    scales = 0.7 * 0.7 ** torch.arange(layers)[:, None, None]
    return latents, scales * torch.randn(layers, size, dim, generator=generator)


def errors(latents, codebooks, **options):
    return (lace_hf.quantize(latents, codebooks, **options).quantized - latents)[0].square().sum(-1)


def test_a_beam_that_holds_every_choice_finds_the_best_codes():
    latents, codebooks = problem(layers=3, size=5)
    sums = torch.stack([sum(words) for words in itertools.product(*codebooks)])
    least = torch.cdist(latents[0], sums).amin(-1).square()
    torch.testing.assert_close(errors(latents, codebooks, compression_rate=1, beam_size=25), least, atol=1e-4, rtol=0)
    assert errors(latents, codebooks, compression_rate=1).sum() > 1.05 * least.sum()


def test_a_beam_through_a_merged_layer_finds_the_best_tokens():
    latents, codebooks = problem(frames=6, layers=2, size=4)
    each = (latents[0, :, None, None] - codebooks[0, :, None] - codebooks[1]).square().sum(-1).amin(1)
    cuts = ((0, *inner, 6) for inner in itertools.combinations(range(1, 6), 2))
    least = min(sum(each[a:b].sum(0).min() for a, b in itertools.pairwise(edges)) for edges in cuts)
    torch.testing.assert_close(errors(latents, codebooks, compression_rate=[1, 0.5], beam_size=4).sum(), least)


@pytest.mark.parametrize("segmenter", ["joint", "dp", "cosine", "density"])
def test_a_beam_lowers_the_error_with_any_segmenter(segmenter):
    options = {"segmenter": segmenter, "compression_rate": 0.8}
    assert errors(*problem(400), **options, beam_size=8).sum() < 0.97 * errors(*problem(400), **options).sum()


def test_a_beam_lowers_the_error_of_any_backbone_and_ignores_the_batch(codec):
    audio = torch.stack([speech(), speech(start=30_000)])[:, None]
    greedy, beam = (codec(audio, compression_rate=0.8, beam_size=size) for size in (1, 8))
    assert beam.quantization_error < greedy.quantization_error
    assert codec.encode(audio[1:], compression_rate=0.8, beam_size=8).audio_codes.equal(beam.audio_codes[1:])


def test_the_penalized_dps_memory_is_linear_in_the_frames():
    def peak_bytes(frames):
        costs, lengths = np.random.default_rng(0).random((4, frames)), np.array([frames])
        plan = Plan(lengths, np.ones(frames, bool), lengths, 4, 0.5)
        cheapest_ends(costs, plan)  # Compiles the kernel, which must not count.
        tracemalloc.start()
        cheapest_ends(costs, plan)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_bytes(100_000) == pytest.approx(10 * peak_bytes(10_000), rel=0.2)


@pytest.mark.parametrize(
    "control", [{"threshold": 1e6}, {"compression_rate": 0.25}, {"segmenter": "cosine", "threshold": -1}]
)
def test_full_rate_layers_never_merge(control):
    durations = lace_hf.quantize(*problem(), **control, full_rate_layers=2).durations[0]
    assert (durations > 0).sum(-1).tolist() == [60, 60, 15, 15]


def stored_bitrate(codec, samples, **options):
    """Of the codes and durations in a file: its blocks, less their place, lengths and opening gain."""
    source, packed = io.BytesIO(), io.BytesIO()
    soundfile.write(source, samples.numpy(), 24_000, "FLOAT", format="wav")
    lace_hf.encode_file(io.BytesIO(source.getvalue()), packed, codec, **options)
    reader = LaceReader(io.BytesIO(packed.getvalue()), "file")
    blocks = list(reader.blocks())
    framing = sum(len(number(block.start) + number(block.stop - block.start)) + 1 for block in blocks)
    size = sum(len(pack_block(block, reader.header)) - reader.header.has_gains for block in blocks) - framing
    return 8 * size * codec.config.frame_rate / blocks[-1].stop


@pytest.mark.parametrize("backbone", TINY)
@pytest.mark.parametrize("fields", [{}, SEARCH], ids=["fixed", "search"])
def test_a_bandwidth_is_nearly_all_spent_and_never_passed(backbone, fields):
    codec = tiny_codec(backbone, num_codebooks=12, window_seconds=6, **fields)
    for samples, kbps in itertools.product((24_000, 24_001, 6 * 24_000 + 1, 13 * 24_000), (1.0, 2.6)):
        tokens = codec.encode(speech(samples)[None, None], bandwidth=kbps, vbr=False)
        stored = stored_bitrate(codec, speech(samples), bandwidth=kbps, vbr=False)
        assert (950 if fields else 850) * kbps <= stored <= 1000 * kbps + 1e-6
        assert codec.bitrate(tokens) == pytest.approx(stored if fields else 1000 * kbps, rel=1e-6 if fields else 0.12)
        assert tokens.durations.shape[1] == codec.config.options(bandwidth=kbps, vbr=False).num_quantizers


@pytest.mark.parametrize("backbone", ["spectral", "mimi"])
@pytest.mark.parametrize("fields", [{}, SEARCH], ids=["fixed", "search"])
def test_a_variable_bitrate_never_passes_its_cap(backbone, fields):
    codec = tiny_codec(backbone, num_codebooks=12, window_seconds=2, **fields)
    for samples, kbps in itertools.product((24_000, 2 * 24_000 + 1, 5 * 24_000), (1.0, 2.6)):
        audio = speech(samples) * torch.logspace(0, -2, samples)
        stored = stored_bitrate(codec, audio, bandwidth=kbps)
        assert 0 < stored <= 1000 * kbps + 1e-6
        assert codec.bitrate(codec.encode(audio[None, None], bandwidth=kbps)) == pytest.approx(stored, rel=0.01)


@pytest.mark.parametrize("fields", [{}, SEARCH], ids=["fixed", "search"])
@pytest.mark.parametrize(
    "options",
    [{"anchor_layer": 2}, {"layerwise": False}, {"segmenter": "dp"}, {"segmenter": "density"}, {"max_duration": 1}],
    ids=str,
)
@pytest.mark.parametrize("audio", [speech(), torch.zeros(24_000), speech() * 1e-3], ids=["speech", "silence", "quiet"])
@pytest.mark.parametrize("vbr", [True, False])
def test_a_bandwidth_holds_with_any_options_and_audio(fields, options, audio, vbr):
    codec, options = tiny_codec(num_codebooks=12, **fields), options | {"vbr": vbr}
    tokens = codec.encode(audio[None, None], bandwidth=1.6, **options)
    assert stored_bitrate(codec, audio, bandwidth=1.6, **options) <= 1600
    assert codec.decode(**tokens).audio_values.shape[-1] == 24_000


def test_without_a_search_a_bandwidth_is_the_fixed_rate_for_it(mini):
    audio = speech(96_000)[None, None]
    fixed = mini.encode(audio, **mini.config.options_for_bitrate(4000))
    assert mini.encode(audio, bandwidth=4, vbr=False).audio_codes[:, :-1].equal(fixed.audio_codes[:, :-1])


def test_each_item_of_a_batch_keeps_to_the_bandwidth_also_in_training():
    codec = tiny_codec(num_codebooks=12, **SEARCH, vbr=False)
    audio = torch.stack([speech(), 0.05 * speech(start=30_000)])[:, None]
    for tokens in (codec.encode(audio, batched=True), codec.train()(audio)):
        for item in zip(tokens.audio_codes, tokens.durations, strict=True):
            assert (
                1400
                < codec.bitrate(lace_hf.LaceTokens(*(each[None] for each in item)), bandwidth=1.6, vbr=False)
                <= 1600
            )


def test_quantize_takes_a_bandwidth_with_the_frame_rate():
    latents, codebooks = problem(frames=100, layers=8)
    durations = lace_hf.quantize(latents, codebooks, bandwidth=0.6, vbr=False, frame_rate=50).durations
    assert 0.9 * 1200 <= (durations > 0).sum() * (4 + 2) <= 1200
    with pytest.raises(ValueError, match="frame_rate too"):
        lace_hf.quantize(latents, codebooks, bandwidth=0.6)


def test_a_token_set_that_recorded_a_bitrate_as_a_rate_resumes(tiny, openslr, tmp_path):
    tiny.save_pretrained(tmp_path / "model")
    command = ["tokenize", str(openslr), str(tmp_path / "tokens"), "--model", str(tmp_path / "model")]
    fixed = tiny.config.options_for_bitrate(700)
    run([*command, *(f"--{name.replace('_', '-')}={value!r}" for name, value in fixed.items())])
    before = read_tokens(tmp_path / "tokens")[0]["audio_codes"][:]
    next((tmp_path / "tokens/data").iterdir()).unlink()
    run([*command, "--bitrate", "0.7"])
    assert read_tokens(tmp_path / "tokens")[0]["audio_codes"][:] == before
