import copy
import io
import os
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from lace_hf import decode_file, describe_file, encode_file, expand_codes
from lace_hf.audio.samples import Resampler, resampled_length
from lace_hf.format.bits import pack_ends
from lace_hf.format.contents import Block, Header, LaceFileError, Trailer
from lace_hf.format.reader import LaceReader
from tests.helpers.recordings import Pipe, read_all, recording, voice
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec
from tests.helpers.version2_files import file_of

RATES = [8000, 11_025, 16_000, 22_050, 24_000, 44_100, 96_000]


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=4), st.sampled_from(RATES), st.sampled_from(RATES))
def test_a_resampled_stream_has_its_exact_length(sizes, from_rate, to_rate):
    resampler = Resampler(from_rate, to_rate, 2)
    chunks = [resampler.push(np.ones((size, 2), np.float32)) for size in sizes]
    chunks.append(resampler.flush())
    assert sum(map(len, chunks)) == resampled_length(sum(sizes), from_rate, to_rate)


@pytest.mark.parametrize(
    "options",
    [
        {"vbr": True},
        {"vbr": False},
        {"layerwise": False, "vbr": True},
        {"layerwise": False, "vbr": False},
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


@pytest.mark.parametrize(("rate", "samples"), [(44_100, 44_101), (16_000, 170_003)])
def test_audio_comes_back_at_its_rate_and_length(tmp_path, tiny, rate, samples):
    soundfile.write(tmp_path / "in.flac", speech(samples), rate)
    encode_file(tmp_path / "in.flac", tmp_path / "a.lace", tiny)
    decode_file(tmp_path / "a.lace", tmp_path / "out.flac", tiny)
    result = soundfile.info(tmp_path / "out.flac")
    assert (result.samplerate, result.channels, result.frames) == (rate, 1, samples)


@pytest.mark.parametrize(("bitrate", "share", "longest"), [(None, 0.02, 5), (1000, 0.05, 13)])
def test_framing_is_a_small_fraction_of_a_minute_and_a_block_is_short(tmp_path, mini, bitrate, share, longest):
    soundfile.write(tmp_path / "in.wav", speech(60 * 24_000), 24_000)
    options = mini.config.options_for_bitrate(bitrate) if bitrate else {"vbr": False}
    codec = copy.deepcopy(mini)
    codec.origin = "some-owner/some-model@" + "0" * 40
    encode_file(tmp_path / "in.wav", tmp_path / "a.lace", codec, **options)
    with (tmp_path / "a.lace").open("rb") as stream:
        blocks = list(LaceReader(stream).blocks())
    facts = describe_file(tmp_path / "a.lace")
    tokens = sum(10 * block.ends.sum() / 8 + len(pack_ends(block.ends, 4)) for block in blocks)
    assert 0 < 1 - tokens / facts["bytes"] <= share
    assert facts["block_frames"] / 75 < longest
    assert facts["bitrate"] == pytest.approx(bitrate or 8640, rel=0.002)
    assert facts["file_bitrate"] < (1 + share) * facts["bitrate"]


def test_the_tokens_in_a_file_are_those_of_encode_across_its_blocks(tmp_path):
    codec, clip = tiny_codec(window_seconds=7), speech(17 * 24_000)
    options = {"compression_rate": 0.9, "max_duration": 32}
    soundfile.write(tmp_path / "in.wav", clip, 24_000, "FLOAT")
    encode_file(tmp_path / "in.wav", tmp_path / "a.lace", codec, **options)
    with (tmp_path / "a.lace").open("rb") as stream:
        _, codes, ends, *_ = zip(*LaceReader(stream).blocks(), strict=True)
    tokens = codec.encode(clip[None, None], **options)
    assert len(codes) == 4
    np.testing.assert_array_equal(np.concatenate(codes, -1), expand_codes(tokens))
    assert [np.flatnonzero(row).tolist() for row in np.concatenate(ends, -1)[0]] == (
        (tokens.durations[0].cumsum(-1) - 1).tolist()
    )


def test_file_objects_and_pipes_give_what_paths_do(tmp_path, tiny):
    data = recording(np.stack([voice(2, 44_100)] * 2, 1), 44_100, "flac", "flac", "stereo", {"title": "Mine"})
    (tmp_path / "in.flac").write_bytes(data)
    encode_file(tmp_path / "in.flac", tmp_path / "a.lace", tiny)
    decode_file(tmp_path / "a.lace", tmp_path / "out.wav", tiny)
    (after_a_preamble := io.BytesIO(b"preamble" + data)).seek(8)
    for source in (Pipe(data), after_a_preamble):
        encode_file(source, packed := Pipe(), tiny)
        assert packed.data == (tmp_path / "a.lace").read_bytes()
    assert describe_file(Pipe(packed.data)) == describe_file(tmp_path / "a.lace")
    decode_file(Pipe(packed.data), decoded := Pipe(), tiny)
    samples, properties = read_all(bytes(decoded.data))
    np.testing.assert_array_equal(samples, read_all(tmp_path / "out.wav")[0])
    assert (samples.shape, properties.tags) == ((88_200, 2), {"title": "Mine"})


def test_a_pipe_is_decoded_as_it_comes(tmp_path):
    codec = tiny_codec(window_seconds=2)
    encode_file(
        io.BytesIO(recording(voice(64), 24_000, "wav", "pcm_s16le")),
        packed := Pipe(),
        codec,
        compression_rate=1,
        max_duration=16,
    )
    source, positions = Pipe(packed.data), []
    (target := Pipe()).write = lambda data: positions.append(source.position)
    decode_file(source, target, codec)
    assert positions[len(positions) // 4] < len(packed.data) / 2


@pytest.mark.parametrize(("subtype", "peak"), [("PCM_16", 0.5), ("PCM_24", 0.5), ("FLOAT", 1.8)])
def test_depth_and_tags_are_kept(tmp_path, mini, subtype, peak):
    with soundfile.SoundFile(tmp_path / "in.wav", "w", 24_000, 1, subtype) as audio:
        audio.title, audio.artist = "Réunion du 3 mai", "A"
        audio.write(speech() * peak / speech().abs().max())
    encode_file(tmp_path / "in.wav", tmp_path / "a.lace", mini)
    decode_file(tmp_path / "a.lace", tmp_path / "out.wav", mini)
    with soundfile.SoundFile(tmp_path / "out.wav") as audio:
        assert (audio.subtype, audio.title, audio.artist) == (subtype, "Réunion du 3 mai", "A")
        assert np.abs(audio.read()).max() == pytest.approx(peak, rel=0.3)


@pytest.mark.parametrize(
    ("muxer", "encoder", "name", "options"),
    [
        ("mp4", "aac", "location", {}),
        ("mov", "aac", "location", {}),
        ("mov", "aac", "com.apple.quicktime.location.ISO6709", {"movflags": "use_metadata_tags"}),
        ("matroska", "flac", "RECORDING_LOCATION", {}),
        ("ogg", "flac", "GEO_LOCATION", {}),
        ("mp3", "libmp3lame", "GPSCoordinates", {}),
        ("mp3", "libmp3lame", "id3v2_priv.XMP", {}),
        ("caf", "pcm_s16le", "latitude", {}),
    ],
)
def test_the_place_of_a_recording_is_copied_only_if_that_is_asked_for(tiny, muxer, encoder, name, options):
    tags = {"title": "Memo", name: "+48.8577+002.2950/"}
    source = recording(voice(0.2), 24_000, muxer, encoder, tags=tags, **options)

    def encoded(**keywords):
        encode_file(io.BytesIO(source), packed := io.BytesIO(), tiny, **keywords)
        return packed.getvalue()

    def decoded(packed, **keywords):
        decode_file(io.BytesIO(packed), audio := io.BytesIO(), tiny, format="flac", **keywords)
        return audio.getvalue()

    kept = encoded(keep_location=True)
    results = [encoded(), kept, decoded(kept), decoded(kept, keep_location=True)]
    assert [b"+48.857" in each for each in results] == [False, True, False, True]
    assert all(b"Memo" in each for each in results)


@pytest.mark.parametrize(("mode", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o400, 0o600), (0o666, 0o644)])
def test_an_output_is_no_more_open_than_its_source(tmp_path, tiny, wav, mode, expected):
    wav.chmod(mode)
    before = os.umask(0o022)
    try:
        encode_file(wav, tmp_path / "a.lace", tiny)
        with (tmp_path / "a.lace").open("rb") as stream:
            decode_file(stream, tmp_path / "out.wav", tiny)
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("a.lace", "out.wav")] == [expected] * 2


def bomb(codec, seconds):
    header = Header(768_000, 8, 24_000, 320, 32, 1, 255, True, codec.fingerprint(), "")
    ends = np.broadcast_to(np.arange(75 * seconds) % 255 == 254, (8, 1, 75 * seconds))
    # Our writer would fill the file up to an honest size.
    with mock.patch("lace_hf.format.records.most_samples", return_value=2**60):
        return file_of(header, [Block(0, np.zeros(ends.shape, int), ends)], Trailer(768_000 * seconds))


@pytest.mark.parametrize("wrap", [io.BytesIO, Pipe])
def test_a_small_file_that_asks_for_gigabytes_is_refused(tiny, wrap):
    header = Header(48_000, 1, 24_000, 320, 32, 1, 4, True, tiny.fingerprint(), "")
    silence = file_of(header, [], Trailer(2**40))
    for data in (bomb(tiny, 400), silence):
        with pytest.raises(LaceFileError, match=r"asks for .* samples from \d+ bytes.*--max-expansion"):
            decode_file(wrap(data), output := Pipe(), tiny, salvage=True)
        assert len(output.data) < 100
    decode_file(wrap(bomb(tiny, 2)), output := Pipe(), tiny, max_expansion=10**6)
    assert len(output.data) > 2 * 8 * 2 * 768_000


def test_a_file_names_no_local_path(tmp_path, tiny, wav, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_pretrained("private/model")
    encode_file(wav, "a.lace", type(tiny).from_pretrained("private/model"))
    assert b"private" not in (tmp_path / "a.lace").read_bytes()
    with pytest.raises(ValueError, match="made with a local model"):
        decode_file("a.lace", "out.wav")
