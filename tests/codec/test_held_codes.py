"""Codes that are held: across the chunks of a stream, and through the pauses of stored codes."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import CsmConfig, CsmForConditionalGeneration, MimiModel

import lace_hf
from lace_hf.quantization.holding import _best_path
from tests.helpers.signals import noise, speech
from tests.helpers.tiny_models import HOP, tiny_codec

RATE = 24_000
SENTENCE = speech(2 * RATE)
TALK = torch.cat([SENTENCE, torch.zeros(3 * RATE), SENTENCE]) + noise(7 * RATE, -80)
PAUSE = slice(200, 360)


@pytest.fixture(scope="module")
def mimi():
    return tiny_codec("mimi", bandwidth=1.2, rate_control="search", nominal_rate=0.8, vbr_max_duration=32)


def chunks_of(codec, audio, frames, **options):
    encoder = codec.live_encoder(frames / 75, **options)
    return encoder.push(audio) + encoder.flush()


def new_codes(chunk):
    return int((chunk.durations > 0).sum() - chunk.is_held.sum())


@given(st.integers(0, 1000), st.integers(0, 2), st.floats(0, 3))
def test_the_search_finds_the_best_of_all_paths(seed, held, penalty):
    random = np.random.default_rng(seed)
    scores, surcharges = random.normal(size=(5, 3)), random.choice([0, 1, np.inf], 5)

    def worth(path):
        changes = np.diff(path, prepend=held) != 0
        return scores[range(5), path].sum() - (penalty + surcharges[changes]).sum()

    path, _ = _best_path(scores, held, surcharges, np.zeros(5, bool), penalty)
    assert worth(path) == pytest.approx(max(map(worth, map(list, itertools.product(range(3), repeat=5)))))


@pytest.mark.parametrize("frames", [1, 4, 24])
class TestStreams:
    def test_a_pause_costs_only_its_renewals(self, mimi, frames):
        tokens = mimi.encode(TALK[None, None], chunk_seconds=frames / 75)
        starts = (tokens.durations.cumsum(-1) - tokens.durations)[tokens.durations > 0]
        assert ((starts >= PAUSE.start) & (starts < PAUSE.stop)).sum() == 4 * 160 // 32
        assert (starts < 150).sum() > 200
        assert tokens.durations.max() == 32

    def test_each_chunk_decodes_alone_and_says_what_it_repeats(self, mimi, frames):
        chunks = chunks_of(mimi, TALK, frames)
        codes = [lace_hf.expand_codes(chunk)[0] for chunk in chunks]
        whole = mimi.encode(TALK[None, None], chunk_seconds=frames / 75)
        assert torch.cat(codes, -1).equal(lace_hf.expand_codes(whole)[0])
        assert sum(map(new_codes, chunks)) == (whole.durations > 0).sum()
        assert not chunks[0].is_held.any()
        for chunk, before, own in zip(chunks[1:], codes, codes[1:], strict=False):
            assert (own[:, 0] == before[:, -1])[chunk.is_held].all()

    @pytest.mark.parametrize("bandwidth", [0.5, 1.0])
    def test_the_layers_stand_and_each_second_keeps_to_the_cap(self, mimi, frames, bandwidth):
        options = mimi.config.options(bandwidth=bandwidth)
        chunks = chunks_of(mimi, speech(4 * RATE), frames, options=options)
        assert {chunk.audio_codes.shape[1] for chunk in chunks} == {options.num_quantizers}
        count = -(-75 // frames)
        seconds = np.convolve(list(map(new_codes, chunks[:-1])), np.ones(count), "valid") * 75 / (count * frames)
        assert 0.4 * 1000 * bandwidth < 5 * seconds.max() <= 1000 * bandwidth


@pytest.mark.parametrize("options", [{"layerwise": False}, {"anchor_layer": 1}])
def test_layers_that_are_tied_together_keep_to_the_first_ones_boundaries(mimi, options):
    durations = mimi.encode(TALK[None, None], chunk_seconds=0.32, **options).durations[0]
    first, *others = (set(each.cumsum(0).tolist()) for each in durations)
    assert others
    assert all(each <= first for each in others)


def test_a_new_gain_renews_every_layer(mimi):
    chunks = chunks_of(mimi, torch.cat([0.01 * SENTENCE, SENTENCE]), 2)
    scales = [1 if chunk.audio_scales is None else float(chunk.audio_scales[0, 0]) for chunk in chunks]
    changed = np.flatnonzero(np.diff(scales)) + 1
    assert len(changed)
    assert not any(chunks[index].is_held.any() for index in changed)


def test_clips_that_share_each_pass_get_the_tokens_that_they_get_alone(mimi):
    audio = torch.stack([TALK[: 3 * RATE], TALK[4 * RATE :]])[:, None]
    mask = torch.arange(3 * RATE) < torch.tensor([[3 * RATE], [50_001]])
    alone, together = (mimi.encode(audio, mask, chunk_seconds=0.04, batched=each) for each in (False, True))
    torch.testing.assert_close(dict(together), dict(alone))


class TestMerge:
    def test_speech_keeps_its_codes_and_a_pause_is_held(self, small):
        plain = small.encode(TALK[None, None], compression_rate=1, num_quantizers=8).audio_codes
        merged = small.merge(lace_hf.from_codes(plain))
        codes = lace_hf.expand_codes(merged)
        is_heard = TALK.view(-1, HOP).std(1) > 1e-3
        assert is_heard.sum() > 200
        assert codes[..., is_heard].equal(plain[..., is_heard])
        assert (codes[..., PAUSE].diff() != 0).sum() <= 8 * 6
        assert merged.durations.max() == 32
        assert small.decode(**merged).audio_values[0, 0, PAUSE.start * HOP : PAUSE.stop * HOP].std() < 1e-3

    def test_each_item_of_a_batch_keeps_its_length(self, small):
        audio = torch.stack([TALK, TALK.roll(RATE)])[:, None]
        mask = torch.arange(len(TALK)) < torch.tensor([[len(TALK)], [5 * RATE + 7]])
        merged = small.merge(small.encode(audio, mask, compression_rate=1, num_quantizers=4), max_duration=8)
        assert merged.durations.sum(-1).tolist() == [[525] * 4, [376] * 4]
        assert merged.audio_lengths.equal(mask.sum(-1))
        assert merged.durations.max() == 8

    def test_bare_codes_are_told_what_to_do(self, tiny):
        with pytest.raises(ValueError, match="from_codes"):
            tiny.merge(torch.zeros(1, 4, 9, dtype=torch.long))


def test_a_streamer_plays_frames_until_the_one_that_ends_them(mimi):
    codes = mimi.encode(SENTENCE[None, None, :4800], compression_rate=1).audio_codes
    streamer = mimi.streamer()
    for value in [torch.tensor([[5, 6, 7]]), *codes.unbind(-1), torch.zeros(1, 4, dtype=torch.long)]:
        streamer.put(value)
    streamer.end()
    expected = mimi.decode(**lace_hf.from_codes(codes)).audio_values[0, 0]
    torch.testing.assert_close(torch.cat(list(streamer)), expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="one sequence"):
        mimi.streamer().put(torch.zeros(2, 4))


@pytest.mark.real_weights
def test_real_weights_of_mimi_stream_the_audio_that_csm_gives_at_its_end():
    try:
        codec, theirs = lace_hf.load_codec("kyutai/mimi"), MimiModel.from_pretrained("kyutai/mimi")
    except OSError as error:
        pytest.skip(f"cannot download Mimi: {error}")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "num_codebooks": 8, "vocab_size": 2048}
    config = CsmConfig(
        **sizes,
        text_vocab_size=10,
        pad_token_id=0,
        bos_token_id=1,
        codebook_pad_token_id=2047,
        depth_decoder_config=sizes | {"backbone_hidden_size": 16},
        codec_config=theirs.config.to_dict(),
    )
    model = CsmForConditionalGeneration(config).eval()
    model.codec_model = theirs
    streamer = codec.streamer()
    (expected,) = model.generate(torch.tensor([[1, 4, 5]]), max_new_tokens=10, output_audio=True, streamer=streamer)
    pieces = list(streamer)
    assert (len(pieces), len(expected)) == (10, 10 * 1920)
    assert expected.std() > 1e-3
    torch.testing.assert_close(torch.cat(pieces), expected, atol=1e-4, rtol=0)
