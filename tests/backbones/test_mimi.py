"""Mimi against transformers' own, with random weights and with Kyutai's."""

import copy
import functools
import io

import numpy as np
import pytest
import soundfile
import torch
from huggingface_hub import ModelCard
from pesq import pesq
from soxr import resample
from transformers import AutoModel, MimiModel

import lace_hf
from lace_hf import LaceCodecModel
from lace_hf.backbones.causal import Chain
from lace_hf.cli.main import run
from lace_hf.data.token_sets import read_tokens
from lace_hf.hub.source import Source
from lace_hf.quantization.quantizer import split_items
from tests.helpers.commands import publish
from tests.helpers.published import transformers_mimi
from tests.helpers.signals import decibels, noise, speech
from tests.helpers.streaming import round_trip
from tests.helpers.tiny_models import HOP, tiny_codec

NAME = "kyutai/mimi"


@torch.no_grad()
def assert_same(codec, reference, clips):
    """Ours takes the clips as one batch. transformers' would let the padding in, so it takes each alone."""
    extractor = lace_hf.LaceFeatureExtractor(24_000)
    inputs = extractor([clip.numpy() for clip in clips], sampling_rate=24_000, return_tensors="pt")
    ours = lace_hf.expand_codes(codec.encode(**inputs, compression_rate=1))
    for clip, own in zip(clips, ours, strict=True):
        codes = reference.encode(clip[None, None]).audio_codes
        is_same = own[:, : codes.shape[-1]] == codes[0]
        # A near-tie changes the rest of its frame. The last frame, which the clip may end within, must be right.
        assert is_same.all(0).float().mean() >= 0.99
        assert is_same[:, -1].all()
        assert len(clip) < 20_000 or min(len(layer.unique()) for layer in codes[0]) > 3
        expected = reference.decode(codes).audio_values
        decoded = codec.decode(codes, torch.ones_like(codes)).audio_values
        torch.testing.assert_close(decoded, expected, atol=1e-4 * max(float(expected.abs().max()), 1), rtol=0)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_residual_layers": 2, "num_semantic_quantizers": 2},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    ],
)
def test_a_folder_an_object_and_a_saved_model_equal_transformers(fields, tmp_path):
    reference = transformers_mimi(**fields)
    reference.save_pretrained(tmp_path / "source")
    run(["convert", str(tmp_path / "source"), str(tmp_path / "lace")])
    for codec in (LaceCodecModel.from_backbone(reference), AutoModel.from_pretrained(tmp_path / "lace")):
        codec.config.window_seconds = 0.3
        assert_same(codec, reference, [speech(length) for length in (1, HOP, HOP + 1, 20_001, 60_000)])
        assert codec.config.options(vbr=False).full_rate_layers == reference.config.num_semantic_quantizers


@torch.no_grad()
@pytest.mark.parametrize("batch", [1, 3])
def test_frame_by_frame_equals_the_whole_with_a_streaming_state_of_fixed_shapes(batch):
    backbone = tiny_codec("mimi").backbone
    audio = speech(batch * 60 * HOP).view(batch, -1)
    latents = backbone.encode(audio)
    cases = [(backbone.encode_next, audio.split(HOP, 1), latents)]
    cases += [(backbone.decode_next, latents.split(1, 1), backbone.decode(latents))]
    for step, pieces, whole in cases:
        memory = {}
        outputs = []
        sizes = []
        for piece in pieces:
            outputs.append(step(piece, memory))
            sizes.append([each.shape for each in memory.values()])
        torch.testing.assert_close(torch.cat(outputs, 1), whole, atol=1e-4, rtol=1e-4)
        assert sizes[-1] == sizes[0]
        assert {shape[0] for shape in sizes[0]} == {batch}
        zeros = {layer: torch.zeros_like(each) for layer, each in memory.items()}
        torch.testing.assert_close(step(pieces[0], zeros), outputs[0], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(latents[-1:], backbone.encode(audio[-1:]), atol=1e-4, rtol=1e-4)


def test_gradients_do_not_depend_on_the_pieces():
    backbone = tiny_codec("mimi").backbone
    gradients = []
    for piece in (None, 2):
        backbone.zero_grad()
        backbone.decoder.piece = piece
        backbone.decode(torch.linspace(-1, 1, 2 * 9 * 16).view(2, 9, 16)).square().mean().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in backbone.decoder.parameters()]))
    assert isinstance(backbone.decoder, Chain)
    assert gradients[0].abs().max() > 0
    torch.testing.assert_close(*gradients, atol=1e-4 * float(gradients[0].abs().max()), rtol=1e-3)


def through_a_file(codec, audio, **request):
    source = io.BytesIO()
    packed = io.BytesIO()
    decoded = io.BytesIO()
    soundfile.write(source, audio, 24_000, "FLOAT", format="wav")
    lace_hf.encode_file(io.BytesIO(source.getvalue()), packed, codec, compression_rate=1)
    lace_hf.decode_file(io.BytesIO(packed.getvalue()), decoded, codec, **request)
    return soundfile.read(io.BytesIO(decoded.getvalue()), dtype="float32")[0]


def test_windows_leave_no_seam_in_a_file_a_stretch_of_it_or_a_channel_that_pauses():
    whole = tiny_codec("mimi", window_seconds=None)
    windowed = tiny_codec("mimi", window_seconds=0.8)
    audio = speech(6 * 24_000 + 7).numpy()
    expected = whole(torch.from_numpy(audio)[None, None], compression_rate=1).audio_values[0, 0].numpy()
    np.testing.assert_allclose(through_a_file(windowed, audio), expected, atol=1e-4)
    np.testing.assert_allclose(through_a_file(windowed, audio, start=3.5, end=5), expected[84_000:120_000], atol=1e-4)

    pair = np.stack([speech(46 * 24_000).numpy(), speech(46 * 24_000, start=30_000).numpy()], 1)
    pair[10 * 24_000 : 35 * 24_000, 1] = 0
    decoded = through_a_file(windowed, pair)
    assert not decoded[20 * 24_000 : 25 * 24_000, 1].any()
    np.testing.assert_allclose(decoded, through_a_file(whole, pair), atol=1e-4)


def test_its_cards_credit_kyutai(tmp_path):
    codec = tiny_codec("mimi", base_model=NAME, license="cc-by-4.0")
    voice = lace_hf.LaceTTSForCausalLM.from_codec(codec, hidden_size=16, num_attention_heads=2, tie_codewords=True)
    assert codec.model_tags == [f"base_model:{NAME}", "license:cc-by-4.0"]
    assert voice.model_tags == codec.model_tags
    for name, model in {"codec": codec, "voice": voice}.items():
        model.save_pretrained(tmp_path / name)
        publish([str(tmp_path / name), "someone/tuned", "--dry-run", str(tmp_path / f"{name}-dry")])
        card = ModelCard.load(tmp_path / f"{name}-dry/README.md")
        assert card.data.license == "cc-by-4.0"
        assert "by Kyutai" in card.text


def test_tokenize_keeps_the_options_of_a_codec_with_slow_frames(openslr, tmp_path):
    codec = LaceCodecModel.from_backbone(transformers_mimi(upsampling_ratios=[8, 6, 5, 4]))
    codec.save_pretrained(tmp_path / "model")
    run(["tokenize", str(openslr), str(tmp_path / "tokens"), "--model", str(tmp_path / "model")])
    rows, record = read_tokens(tmp_path / "tokens")
    assert record["options"] == vars(codec.config.options())
    assert record["options"]["vbr"]
    assert np.median(rows[0]["durations"]) == 1


@pytest.mark.real_weights
class TestKyutaisWeights:
    @pytest.fixture(scope="class")
    def mimi(self):
        try:
            Source.on_hub(NAME).file("model.safetensors")
        except OSError as error:
            pytest.skip(f"cannot download Mimi: {error}")
        return lace_hf.load_codec(NAME)

    def test_they_equal_transformers_past_the_attention_window_and_over_ours(self, mimi):
        windowed = copy.copy(mimi)
        windowed.config = mimi.config.changed(window_seconds=12)
        assert_same(windowed, MimiModel.from_pretrained(NAME), [speech(30 * 24_000 + 77), speech(1), speech(5000)])
        assert (mimi.config.base_model, mimi.config.license) == (NAME, "cc-by-4.0")

    def test_quiet_speech_keeps_its_sound_and_level_and_a_pause_costs_under_a_fifth(self, mimi):
        sentence = speech(4 * 24_000)
        quiet = torch.cat([0.005 * sentence, noise(8 * 24_000, -95)])
        ordinary, tokens = (mimi.encode(audio[None, None]) for audio in (sentence, quiet))
        assert (tokens.durations > 0).sum() - (ordinary.durations > 0).sum() < 8 * 100 / 5
        best, decoded, without = (
            mimi.decode(**each).audio_values[0, 0, : len(sentence)]
            for each in (ordinary, tokens, mimi.encode(quiet[None, None], normalize=False))
        )
        assert decibels(decoded / 0.005) == pytest.approx(decibels(best), abs=1)  # Mimi is soft at any level.
        stoi = functools.partial(pytest.importorskip("pystoi").stoi, sentence.numpy(), fs_sig=24_000)
        assert stoi(decoded.numpy()) > max(stoi(best.numpy()) - 0.02, stoi(without.numpy()) + 0.03)

    def test_they_beat_plain_mimi_in_a_file_of_its_size(self, mimi):
        clip = lace_hf.audio.read_mono(lace_hf.hub.bundled.DEMO_CLIP, 24_000)
        sizes = []
        scores = []
        for options in ({}, {"vbr": False}, {"compression_rate": 1, "num_quantizers": 8}):
            packed = io.BytesIO()
            decoded = io.BytesIO()
            lace_hf.encode_file(lace_hf.hub.bundled.DEMO_CLIP, packed, mimi, **options)
            lace_hf.decode_file(io.BytesIO(packed.getvalue()), decoded, mimi)
            audio = soundfile.read(io.BytesIO(decoded.getvalue()))[0]
            scores.append(pesq(16_000, *(resample(each, 24_000, 16_000) for each in (clip, audio)), "wb"))
            sizes.append(len(packed.getvalue()))
        assert 0.9 * sizes[2] < sizes[1] <= sizes[2]
        # The clip has no pause, each block of version 3 opens with a gain, and the trailer names the rule for pauses.
        assert sizes[0] - len('"vbr_version":2,') < 1.01 * sizes[2]
        assert min(scores[:2]) > scores[2] > 1.8

    def test_streamed_at_80_ms_they_give_the_codes_and_the_audio_of_the_whole(self, mimi):
        clip = speech(11 * 24_000 + 77)
        chunks, streamed = round_trip(mimi, clip, 0.08, compression_rate=1)
        whole = mimi(clip[None, None], compression_rate=1)
        codes = torch.cat([tokens.audio_codes for tokens in chunks], -1)
        assert (codes == whole.audio_codes).all(1).float().mean() >= 0.99
        expected = whole.audio_values if codes.equal(whole.audio_codes) else mimi.decode(**lace_hf.from_codes(codes))[0]
        np.testing.assert_allclose(streamed, expected[0, 0, : len(clip)], atol=1e-4)

    def test_the_semantic_codes_stay_those_of_plain_mimi(self, mimi):
        (latents,) = mimi.latent_windows(speech(48_000)[None, None])
        (plain,) = split_items(mimi.quantizer.encode(latents, mimi.config.options(compression_rate=1)))
        for options in ({"vbr": False}, {"full_rate_layers": 1}):
            tokens = mimi.encode(speech(48_000)[None, None], bandwidth=0.55, **options)
            assert tokens.audio_codes[0, 0].equal(plain.codes[0])
            assert (tokens.durations > 1).any()
