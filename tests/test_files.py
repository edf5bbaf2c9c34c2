import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from lace_hf import decode_file, describe_file, encode_file
from lace_hf.audio import create_audio, resample_stream, resampled_length

from .helpers import speech, tiny_codec

RATES = [8000, 11_025, 16_000, 22_050, 24_000, 44_100, 96_000]


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=4), st.sampled_from(RATES), st.sampled_from(RATES))
def test_a_resampled_stream_has_its_exact_length(sizes, from_rate, to_rate):
    chunks = resample_stream((np.ones((size, 2), np.float32) for size in sizes), from_rate, to_rate, 2)
    assert sum(map(len, chunks)) == resampled_length(sum(sizes), from_rate, to_rate)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layerwise": False},
        {"compression_rate": [1, 0.5, 0.3, 1]},
        {"segmenter": "cosine", "threshold": 0.5, "max_duration": 7},
        {"max_duration": 1, "compression_rate": 1},
    ],
)
def test_a_file_decodes_like_the_tokens_in_memory(tmp_path, options):
    codec, channels = tiny_codec("seanet", window_seconds=0.4), torch.stack([speech(25_001), speech(25_001, 70_000)])
    soundfile.write(tmp_path / "in.wav", channels.T, 24_000, "FLOAT")
    encode_file(tmp_path / "in.wav", tmp_path / "a.lace", codec, **options)
    decode_file(tmp_path / "a.lace", tmp_path / "out.wav", codec)
    expected = codec(channels[:, None], **options).audio_values[:, 0]
    np.testing.assert_allclose(soundfile.read(tmp_path / "out.wav")[0].T, expected.clamp(-1, 1), atol=1e-4)
    assert describe_file(tmp_path / "a.lace")["blocks"] == 3


@pytest.mark.parametrize(("rate", "samples"), [(44_100, 44_101), (16_000, 170_003)])
def test_audio_comes_back_at_its_rate_and_length(tmp_path, tiny, rate, samples):
    soundfile.write(tmp_path / "in.flac", speech(samples), rate)
    encode_file(tmp_path / "in.flac", tmp_path / "a.lace", tiny)
    decode_file(tmp_path / "a.lace", tmp_path / "out.flac", tiny)
    result = soundfile.info(tmp_path / "out.flac")
    assert (result.samplerate, result.channels, result.frames) == (rate, 1, samples)


def test_a_long_window_at_a_high_rate_can_be_written_as_vorbis(tmp_path):
    with create_audio(tmp_path / "out.ogg", 96_000, 1) as write:
        write(np.zeros(30 * 96_000, np.float32))
    assert soundfile.info(tmp_path / "out.ogg").duration == 30


def test_a_file_is_its_tokens_plus_the_stated_overhead(tmp_path, mini):
    soundfile.write(tmp_path / "in.wav", speech(240_000), 24_000)
    encode_file(tmp_path / "in.wav", tmp_path / "a.lace", mini)
    facts, size = describe_file(tmp_path / "a.lace"), (tmp_path / "a.lace").stat().st_size
    nominal = mini.bitrate(mini.encode(speech(240_000)[None, None]))
    assert facts["bitrate"] == pytest.approx(nominal)
    overhead = 55 + len("lace-mini") + 16 + 2 * facts["num_quantizers"]
    assert 0 <= size - overhead - nominal * 10 / 8 < 2
    assert 8 * size / 10 <= 1.02 * nominal


def test_a_file_names_no_local_path(tmp_path, tiny, wav, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_pretrained("private/model")
    encode_file(wav, "a.lace", type(tiny).from_pretrained("private/model"))
    assert b"private" not in (tmp_path / "a.lace").read_bytes()
    with pytest.raises(ValueError, match="made with a local model"):
        decode_file("a.lace", "out.wav")
