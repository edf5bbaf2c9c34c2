"""`vbr` and `normalize`, through tensors, live chunks, files and token sets."""

import io

import pytest
import soundfile
import torch

import lace_hf
from lace_hf.cli.main import run
from lace_hf.data.token_sets import read_tokens
from tests.helpers import ROOT
from tests.helpers.signals import decibels, noise, speech
from tests.helpers.tiny_models import tiny_codec

RATE = 24_000
SEARCH = {"bandwidth": 1.2, "rate_control": "search", "initial_penalty": 0.1, "nominal_rate": 0.8}
SENTENCE = speech(3 * RATE)
# A quiet sentence, a pause and an ordinary sentence.
CALL = torch.cat([0.01 * SENTENCE, torch.zeros(3 * RATE), SENTENCE]) + noise(9 * RATE, -90)


@pytest.fixture(scope="module")
def mimi():
    return tiny_codec("mimi", window_seconds=4, **SEARCH)


def starts_in(tokens, first, stop):
    """The segments of all layers that start in these frames."""
    starts = tokens.durations.cumsum(-1) - tokens.durations
    return int(((tokens.durations > 0) & (starts >= first) & (starts < stop)).sum())


def packed(audio, codec, **options):
    soundfile.write(source := io.BytesIO(), audio.numpy(), RATE, "FLOAT", format="wav")
    lace_hf.encode_file(io.BytesIO(source.getvalue()), target := io.BytesIO(), codec, **options)
    return target.getvalue()


def unpacked(data, codec, folder, **settings):
    lace_hf.decode_file(io.BytesIO(data), folder / "out.wav", codec, overwrite=True, **settings)
    return torch.from_numpy(soundfile.read(folder / "out.wav", dtype="float32")[0])


def test_when_they_are_on(mimi, tiny):
    def on(codec, **options):
        chosen = codec.config.options(**options)
        return chosen.vbr, chosen.normalize

    assert on(mimi) == on(mimi, bandwidth=1) == (True, True)
    assert on(mimi, vbr=False) == on(mimi, compression_rate=1) == on(mimi, num_quantizers=2) == on(tiny) == (0, 0)
    assert on(tiny, vbr=True) == on(tiny, bandwidth=0.6) == on(mimi, normalize=False) == (True, False)
    assert on(mimi, compression_rate=1, normalize=True) == (False, True)
    assert [mimi.config.options(max_duration=longest).max_duration for longest in (None, 6)] == [128, 6]
    for amount in ({"compression_rate": 0.5}, {"threshold": 1}, {"num_quantizers": 2}):
        with pytest.raises(ValueError, match="vbr=True keeps to a bandwidth"):
            on(mimi, vbr=True, **amount)


@pytest.mark.parametrize("level", [-60, -torch.inf], ids=["room noise", "digital silence"])
@pytest.mark.parametrize("around", [SENTENCE, SENTENCE[:0]], ids=["between sentences", "alone"])
def test_a_pause_costs_under_a_fifth_of_the_cap_in_segments_and_steps(mini, level, around):
    audio = torch.cat([around, noise(9 * RATE, level), around])[None, None]
    capped, variable = (mini.encode(audio, bandwidth=4, vbr=vbr) for vbr in (False, True))
    pause = len(around) // 320 + 40, len(around) // 320 + 560
    assert starts_in(variable, *pause) < starts_in(capped, *pause) / 5
    assert starts_in(lace_hf.union_align(variable), *pause) < starts_in(lace_hf.union_align(capped), *pause) / 5
    if len(around):
        alone = mini.encode(around[None, None], bandwidth=4, vbr=False)
        assert starts_in(variable, 0, 200) > 0.85 * starts_in(alone, 0, 200)


@pytest.mark.parametrize("kind", ["tone", "noise"])
def test_steady_sound_keeps_its_level(mini, kind):
    audio = 0.1 * torch.sin(torch.arange(4 * RATE) / 8) if kind == "tone" else noise(4 * RATE, -25)
    variable, capped = (decibels(mini(audio[None, None], vbr=vbr).audio_values) for vbr in (True, False))
    assert variable == pytest.approx(capped, abs=1)


def test_lace_info_names_the_variable_bitrate(mimi, tmp_path, capsys):
    for options, is_named in [({}, True), ({"vbr": False}, False)]:
        (tmp_path / "a.lace").write_bytes(packed(SENTENCE, mimi, **options))
        run(["info", str(tmp_path / "a.lace")])
        printed = capsys.readouterr().out
        assert ("variable bitrate, with gain" in printed) == is_named
        assert "warning" not in printed


@pytest.mark.parametrize(("release", "is_suspect"), [("0.2", False), ("0.3", True)])
def test_lace_info_warns_of_a_file_that_may_lack_quiet_sound(release, is_suspect, capsys):
    run(["info", str(ROOT / "tests/fixtures/folders" / release / "default/clip.lace")])
    assert ("may lack quiet sound" in capsys.readouterr().out) == is_suspect


def test_every_backbone_spends_less_on_a_pause(codec):
    tokens = codec.encode(torch.cat([SENTENCE, noise(3 * RATE, -70)])[None, None], bandwidth=0.9)
    assert starts_in(tokens, 250, 450) <= 2 * tokens.durations.shape[1] < starts_in(tokens, 0, 200)
    assert codec.decode(**tokens).audio_values.shape[-1] == 6 * RATE


def test_quantize_merges_latents_that_do_not_change():
    torch.manual_seed(0)
    latents = torch.cat([torch.randn(1, 100, 6), torch.full((1, 100, 6), 0.3)], 1)
    tokens = lace_hf.quantize(latents, torch.randn(4, 16, 6), bandwidth=0.6, frame_rate=50)
    assert starts_in(tokens, 101, 200) < starts_in(tokens, 0, 100) / 5


def test_one_frame_with_a_huge_error_does_not_make_the_speech_merge():
    torch.manual_seed(0)
    latents, codebooks = torch.randn(1, 200, 6), 0.7 * torch.randn(4, 64, 6)
    popped = latents.index_fill(1, torch.tensor([50]), 100)
    options = {"bandwidth": 1, "rate_control": "search", "nominal_rate": 0.8, "frame_rate": 50}
    clean, with_pop = (starts_in(lace_hf.quantize(each, codebooks, **options), 0, 200) for each in (latents, popped))
    assert with_pop > 0.9 * clean > 300


def test_ordinary_speech_has_no_scales_and_the_same_codes(mimi):
    tokens = mimi.encode(SENTENCE[None, None])
    assert tokens.audio_scales is None
    assert tokens.audio_codes.equal(mimi.encode(SENTENCE[None, None], normalize=False).audio_codes)


@pytest.mark.parametrize("batched", [False, True])
def test_decode_undoes_the_gain_of_each_item(mimi, batched):
    audio = torch.stack([SENTENCE, 0.01 * SENTENCE])[:, None]
    tokens = mimi.encode(audio, batched=batched)
    assert tokens.audio_scales.shape == (2, 225)
    assert (tokens.audio_scales[0] == 1).all()
    assert -50 < decibels(tokens.audio_scales[1]) < -30
    restored = mimi.decode(**tokens).audio_values
    amplified = mimi.decode(*mimi.encode(audio, batched=batched, return_dict=False)).audio_values
    assert restored[0].equal(amplified[0])
    assert decibels(restored[1]) - decibels(amplified[1]) == pytest.approx(decibels(tokens.audio_scales[1]), abs=1)
    assert lace_hf.union_align(tokens).audio_scales.equal(tokens.audio_scales)
    torch.testing.assert_close(mimi(audio).audio_values, restored, atol=1e-4, rtol=0)


def test_no_step_holds_frames_of_two_gains(mimi):
    audio = torch.cat([0.003 * SENTENCE, torch.zeros(RATE), 0.003 * SENTENCE]) + noise(7 * RATE, -100)
    audio[84_000:84_048] = 0.9
    tokens = mimi.encode(audio[None, None])
    changes = (tokens.audio_scales[0].diff().nonzero()[:, 0] + 1).tolist()
    assert len(changes) >= 2
    assert set(changes) <= set(tokens.durations[0, 0].cumsum(0).tolist())


@pytest.mark.parametrize(
    "scales",
    [torch.ones(1, 3), torch.full((1, 226), 0.5), torch.zeros(1, 225), torch.full((1, 225), torch.nan), [None], 0.5],
)
def test_scales_that_do_not_fit_are_refused(mimi, scales):
    with pytest.raises(ValueError, match="audio_scales must be"):
        mimi.decode(**mimi.encode(SENTENCE[None, None]), audio_scales=scales)


def test_a_file_holds_the_gain_and_any_part_of_it_decodes_alike(mimi, tmp_path):
    data, tokens = packed(CALL, mimi), mimi.encode(CALL[None, None])
    assert tokens.audio_scales.unique().numel() > 1
    assert lace_hf.describe_file(io.BytesIO(data))["version"] == 3
    assert lace_hf.describe_file(io.BytesIO(packed(SENTENCE, mimi, vbr=False)))["version"] == 2
    whole = unpacked(data, mimi, tmp_path)
    torch.testing.assert_close(whole, mimi.decode(**tokens).audio_values[0, 0], atol=1e-5, rtol=1e-3)
    for start in (1, 7):
        part = unpacked(data, mimi, tmp_path, start=start, end=start + 1)
        torch.testing.assert_close(part, whole[start * RATE :][:RATE], atol=1e-4, rtol=1e-3)


def test_live_chunks_and_a_live_file_carry_the_same_gain(mimi, tmp_path):
    encoder, decoder = mimi.live_encoder(0.32), mimi.live_decoder()
    chunks = [chunk for piece in CALL.split(10_000) for chunk in encoder.push(piece)] + encoder.flush()
    assert chunks[6].audio_scales.max() < 0.1
    # Only the stream holds codes across chunks, and without `vbr` neither does.
    encoder = mimi.live_encoder(0.32, vbr=False, normalize=True)
    live = torch.cat([*map(decoder.push, encoder.push(CALL) + encoder.flush()), decoder.flush()])
    from_file = unpacked(packed(CALL, mimi, chunk_seconds=0.32, vbr=False, normalize=True), mimi, tmp_path)
    torch.testing.assert_close(from_file, live, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("chunk_seconds", [0.08, 0.32])
def test_a_live_file_keeps_to_the_cap_though_it_stores_every_code(mimi, chunk_seconds):
    described = lace_hf.describe_file(io.BytesIO(packed(speech(4 * RATE), mimi, chunk_seconds=chunk_seconds)))
    assert 1000 < described["bitrate"] <= 1200


def test_a_pause_is_small_in_a_file_by_default(mini):
    audio = torch.cat([SENTENCE, noise(20 * RATE, -60)])
    assert len(packed(audio, mini)) < len(packed(audio, mini, vbr=False)) / 3


def test_a_token_set_holds_the_scales(mimi, tmp_path):
    (tmp_path / "audio").mkdir()
    for name, audio in [("call", CALL), ("sentence", SENTENCE)]:
        soundfile.write(tmp_path / f"audio/{name}.wav", audio.numpy(), RATE, "FLOAT")
    mimi.save_pretrained(tmp_path / "model")
    common = f"--model {tmp_path}/model --bandwidth 1.2 --anchor-layer all --no-align"
    for name, flags in [("gain", ""), ("none", "--no-vbr")]:
        run(f"tokenize {tmp_path}/audio {tmp_path}/{name} {common} {flags}".split())
    (rows, _), (old_rows, _) = read_tokens(tmp_path / "gain"), read_tokens(tmp_path / "none")
    assert "audio_scales" not in old_rows.column_names
    assert rows[0]["audio_scales"] == mimi.encode(CALL[None, None]).audio_scales[0].tolist()
    assert rows[1]["audio_scales"] == [1] * 225
    # A set that was begun without them goes on that way.
    next((tmp_path / "none/data").iterdir()).unlink()
    run(f"tokenize {tmp_path}/audio {tmp_path}/none {common}".split())
    assert read_tokens(tmp_path / "none")[0].to_list() == old_rows.to_list()
