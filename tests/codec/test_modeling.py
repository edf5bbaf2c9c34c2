import copy

import numpy as np
import pytest
import torch

import lace_hf
from lace_hf import LaceCodecConfig, LaceCodecModel, LaceFeatureExtractor
from lace_hf.quantization.lace import SEGMENTERS
from lace_hf.quantization.losses import QuantizerSample
from lace_hf.quantization.options import MAX_FRAMES
from lace_hf.quantization.segments import expand
from tests.helpers.signals import speech
from tests.helpers.tiny_models import HOP, TINY, tiny_codec


def batch_of(*clips):
    return LaceFeatureExtractor()(list(clips), sampling_rate=24_000, return_tensors="pt")


@pytest.mark.parametrize("length", [1, 2, HOP - 1, HOP, HOP + 1, 7919, 32_000])
def test_a_clip_comes_back_at_its_length(codec, length):
    tokens = codec.encode(**batch_of(speech(length)))
    assert tokens.durations.sum(-1).tolist() == [[-(-length // HOP)] * 4]
    audio = codec.decode(**tokens)
    assert audio.audio_values.shape == (1, 1, length)
    assert audio.audio_lengths.tolist() == [length]
    assert audio.audio_values.isfinite().all()
    assert codec.decode(tokens.audio_codes, tokens.durations).audio_values.shape[-1] == -(-length // HOP) * HOP


@pytest.mark.parametrize("segmenter", SEGMENTERS)
def test_a_clip_has_the_same_tokens_and_audio_alone_and_in_a_batch(codec, segmenter):
    clips = [speech(9001), speech(1, 30_000), speech(20_000, 50_000)]
    tokens = codec.encode(**batch_of(*clips), segmenter=segmenter)
    audio = codec.decode(**tokens).audio_values
    assert len(tokens.audio_codes.unique()) > 10
    for index, clip in enumerate(clips):
        alone = codec.encode(**batch_of(clip), segmenter=segmenter)
        width = alone.durations.shape[-1]
        assert torch.equal(tokens.audio_codes[index, :, :width], alone.audio_codes[0])
        assert torch.equal(tokens.durations[index, :, :width], alone.durations[0])
        assert not tokens.durations[index, :, width:].any()
        assert torch.equal(audio[index, :, : len(clip)], codec.decode(**alone).audio_values[0])
        assert not audio[index, :, len(clip) :].any()


def test_aligned_tokens_decode_to_the_same_audio(codec):
    tokens = codec.encode(**batch_of(speech(), speech(5000)), anchor_layer=2)
    aligned = lace_hf.union_align(tokens)
    assert (aligned.durations == aligned.durations[:, :1]).all()
    assert tokens.durations.shape[-1] < aligned.durations.shape[-1] < 75
    assert torch.equal(codec.decode(**aligned).audio_values, codec.decode(**tokens).audio_values)


def test_tokens_have_their_options_or_none(tiny):
    tokens = tiny.encode(speech()[None, None], max_duration=6, anchor_layer=2)
    aligned = lace_hf.union_align(tokens).to("cpu")
    assert (aligned.options, aligned.options.max_duration) == (tokens.options, 6)
    assert "options" not in aligned
    # Aligned layers share one row of durations, whatever the options were.
    assert tiny.bitrate(aligned) == tiny.bitrate(lace_hf.LaceTokens(**aligned))
    plain = lace_hf.from_codes(tokens.audio_codes)
    from_ids = lace_hf.unflatten_tokens(lace_hf.flatten_tokens(tokens, 32)[0], 32, 4)
    assert plain.options is lace_hf.union_align(plain).options is from_ids.options is None


def test_eval_forward_is_encode_then_decode(codec):
    inputs = batch_of(speech(), speech(5000))
    output, tokens = codec(**inputs, num_quantizers=3), codec.encode(**inputs, num_quantizers=3)
    assert torch.equal(output.audio_codes, tokens.audio_codes)
    assert torch.equal(output.audio_values, codec.decode(**tokens).audio_values)
    assert output.loss > 0


@pytest.mark.parametrize(("segmenter", "has_gradients"), [("joint", False), ("dp", True)])
def test_training_forward_has_the_tokens_and_quantizer_losses_of_eval(codec, segmenter, has_gradients):
    inputs = {**batch_of(speech(9600)), "segmenter": segmenter}
    with torch.set_grad_enabled(has_gradients):
        expected, output = codec(**inputs), copy.deepcopy(codec).train()(**inputs)
    for name in ("audio_codes", "durations", "commitment_loss", "codebook_loss", "quantization_error"):
        torch.testing.assert_close(output[name], expected[name])


def test_with_gradients_joint_gives_each_frame_the_codes_of_eval(codec):
    """Encoders round otherwise with gradients, which can move a boundary between two equal codes."""
    inputs = {**batch_of(speech(9600)), "segmenter": "joint"}
    expected, output = codec(**inputs), copy.deepcopy(codec).train()(**inputs)
    assert torch.equal(expand(output.audio_codes, output.durations), expand(expected.audio_codes, expected.durations))
    torch.testing.assert_close(output.quantization_error, expected.quantization_error)


@pytest.mark.parametrize("backbone", TINY)
@pytest.mark.parametrize("layerwise", [True, False])
def test_forward_trains(backbone, layerwise):
    codec, inputs = tiny_codec(backbone, layerwise=layerwise).train(), batch_of(speech(4000), speech(2500, 40_000))
    optimizer, before, losses = torch.optim.Adam(codec.parameters(), 2e-3), copy.deepcopy(codec.state_dict()), []
    codec(**inputs).reconstruction_loss.backward()
    assert next(codec.parameters()).grad.abs().sum() > 0, "the decoder's loss must reach the encoder's first layer"
    for _ in range(12):
        optimizer.zero_grad()
        output = codec(**inputs, draw=QuantizerSample(np.full((4, 2), 0.6), np.array([4, 2])))
        output.loss.backward()
        optimizer.step()
        losses.append(output.loss.item())
    assert losses[-1] < 0.95 * losses[0]
    assert not output.audio_values[1, :, 2500:].any()
    assert all(not torch.equal(tensor, before[name]) for name, tensor in codec.state_dict().items())


def test_only_a_pass_with_gradients_teaches_the_codebooks():
    codec = tiny_codec().train()
    before = codec.fingerprint()
    codec.encode(**batch_of(speech()))
    with torch.no_grad():
        codec(**batch_of(speech()))
    assert codec.fingerprint() == before


@pytest.mark.parametrize("backbone", TINY)
def test_autocast_keeps_the_quantizer_finite_and_in_float32_on_silence_too(backbone):
    codec = tiny_codec(backbone).train()
    with torch.autocast("cpu", torch.bfloat16):
        output = codec(**batch_of(speech(1600), torch.zeros(1600)))
    output.loss.backward()
    assert output.commitment_loss.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in codec.parameters())
    assert all(tensor.isfinite().all() and tensor.dtype == torch.float32 for tensor in codec.state_dict().values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_take_and_give_float32(codec, dtype):
    audio = copy.deepcopy(codec).to(dtype)(**batch_of(speech(1600))).audio_values.numpy()
    assert audio.dtype == np.float32
    assert np.isfinite(audio).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("segmenter", SEGMENTERS)
def test_cuda_agrees_with_the_cpu(codec, segmenter):
    inputs, on_gpu = batch_of(speech(), speech(5000)), copy.deepcopy(codec).cuda()
    expected, output = codec(**inputs, segmenter=segmenter), on_gpu(**inputs, segmenter=segmenter)
    assert output.audio_values.is_cuda
    assert float(output.quantization_error) == pytest.approx(float(expected.quantization_error), rel=0.1)
    on_gpu.train()(**inputs, segmenter=segmenter).loss.backward()


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (torch.zeros(1, 1, 0), "empty"),
        (torch.full((1, 1, 9), torch.nan), "NaN or infinite"),
        (torch.full((1, 1, 9), 1e30), "full scale is 1"),
        (torch.zeros(1, 2, 9), "mono"),
        (torch.zeros(1, 9), r"\(batch, 1, samples\)"),
        (torch.zeros(1, 1, 9, dtype=torch.int16), "float"),
        (np.zeros((1, 1, 9)), "return_tensors"),
    ],
)
def test_bad_audio_is_refused(tiny, audio, message):
    with pytest.raises(ValueError, match=message):
        tiny.encode(audio)


def test_bad_tokens_are_refused(tiny):
    tokens = dict(tiny.encode(**batch_of(speech())))
    codes, durations = tokens["audio_codes"], tokens["durations"]
    for change, message in [
        ({"durations": None}, "both required"),
        ({"durations": durations[..., 1:]}, "must both have shape"),
        ({"durations": durations + torch.arange(4)[:, None]}, "same positive number of frames"),
        ({"durations": -durations}, "negative"),
        ({"audio_codes": codes * 0 - 1}, "from 0 to 31"),
        ({"audio_codes": codes + 32}, "from 0 to 31"),
        ({"audio_codes": codes.repeat(1, 2, 1), "durations": durations.repeat(1, 2, 1)}, "8 layers"),
        ({"audio_lengths": torch.tensor([100])}, "do not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            tiny.decode(**tokens | change)


@pytest.mark.parametrize(
    ("options", "bits"),
    [({}, 4 * 7), ({"layerwise": False}, 4 * 5 + 2), ({"max_duration": 8}, 4 * 8), ({"anchor_layer": 1}, 4 * 7)],
)
def test_the_bitrate_needs_no_options_repeated(tiny, options, bits):
    inputs = batch_of(speech())
    tokens = tiny.encode(**inputs, **options)
    assert tiny.bitrate(tokens) == tiny.bitrate(tiny(**inputs, **options)) == 30 * bits
    assert tiny.bitrate(copy.deepcopy(tokens)) == 30 * bits
    assert list(tokens) == ["audio_codes", "durations", "audio_lengths"]
    if "anchor_layer" not in options:
        assert tiny.bitrate(lace_hf.LaceTokens(**tokens)) == 30 * bits


def test_one_pass_has_a_limit():
    with pytest.raises(ValueError, match="Set the config's window_seconds"):
        tiny_codec(window_seconds=None).encode(torch.zeros(1, 1, MAX_FRAMES * HOP + 1))


class TestOptions:
    def test_a_call_overrides_the_config(self):
        config = LaceCodecConfig(segmenter="cosine", threshold=0.5, anchor_layer=2)
        assert config.options(threshold=None).threshold == 0.5
        assert config.options(compression_rate=0.5).threshold is None
        assert config.options(segmenter="dp").threshold is None
        priced = LaceCodecConfig(threshold=2)
        assert (priced.options(segmenter="dp").threshold, priced.options(segmenter="cosine").threshold) == (2, None)
        assert config.options(layerwise=False).anchor_layer == "all"
        assert config.options(anchor_layer="all").free_layers == 32

    def test_fewer_layers_take_the_first_of_the_configs_rates(self):
        config = LaceCodecConfig(compression_rate=[0.3, 0.4, 0.5], num_quantizers=3)
        assert config.options(num_quantizers=2).rates == (0.3, 0.4)

    @pytest.mark.parametrize("layerwise", [True, False])
    @pytest.mark.parametrize("bitrate", [225, 500, 1500, 4000, 8640, 15_000, 23_000, 24_000])
    def test_a_bitrate_is_met_from_below(self, bitrate, layerwise):
        chosen = LaceCodecConfig().options_for_bitrate(bitrate, layerwise=layerwise)
        depth, rate = chosen["num_quantizers"], chosen["compression_rate"]
        spent = 75 * rate * (10 * depth + (rate < 1) * 2 * (depth if layerwise else 1))
        assert spent == pytest.approx(bitrate)
        assert 0.25 <= rate <= 1

    def test_a_bitrate_keeps_the_configs_rate(self):
        chosen = LaceCodecConfig(compression_rate=0.3).options_for_bitrate(8640)
        assert chosen == {"compression_rate": pytest.approx(0.3), "num_quantizers": 32}
        assert LaceCodecConfig().options_for_bitrate(6000, max_duration=2)["compression_rate"] >= 0.5

    @pytest.mark.parametrize(
        ("fields", "message"),
        [
            ({"compression_rate": 0.1}, "impossible"),
            ({"backbone_type": "other"}, "spectral, dac, seanet"),
            ({"window_seconds": 1000}, "window_seconds"),
            ({"backbone_type": "dac"}, "latent_size=96, but its backbone_config gives 1024"),
        ],
    )
    def test_a_bad_config_builds_no_model(self, fields, message):
        with pytest.raises(ValueError, match=message):
            LaceCodecModel(LaceCodecConfig(**fields))
