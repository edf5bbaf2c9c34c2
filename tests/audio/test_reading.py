"""What FFmpeg decodes without complaint is read whole. What it complains of is an error, and never a shorter result."""

import io
import re
import socket
import struct

import av
import numpy as np
import pytest
import soundfile

from lace_hf.audio.reader import mix_down, open_audio, read_mono
from tests.helpers.recordings import Pipe, by_libsndfile, likeness, read_all, recording, voice, with_tracks

KINDS = {
    "m4a": (44_100, "ipod", "aac", {}),
    "video": (48_000, "mp4", "aac", {"video": True}),
    "webm": (48_000, "webm", "libopus", {"piped": True}),
    "opus": (48_000, "opus", "libopus", {}),
    "flac": (24_000, "flac", "flac", {}),
    "piped flac": (24_000, "flac", "flac", {"piped": True}),
    "flac in ogg": (24_000, "ogg", "flac", {}),
    "piped wav": (24_000, "wav", "pcm_s16le", {"piped": True}),
    "mp3": (32_000, "mp3", "libmp3lame", {}),
    "mp3 without a length": (44_100, "mp3", "libmp3lame", {"write_xing": "0"}),
}


def made(kind, seconds=3, start=6000):
    rate, muxer, encoder, options = KINDS[kind]
    return recording(voice(seconds, rate, start), rate, muxer, encoder, **options)


def noise(size):
    return np.random.default_rng(0).bytes(size)


@pytest.mark.parametrize("kind", KINDS)
def test_what_phones_browsers_and_pipes_write(kind):
    samples, properties = read_all(made(kind))
    assert len(samples) / properties.sampling_rate == pytest.approx(3, abs=0.06)
    assert likeness(samples[:, 0], voice(3, properties.sampling_rate)) > 0.97
    if kind not in ("m4a", "video"):  # Their index comes last.
        piped = read_all(Pipe(made(kind)))[0]
        np.testing.assert_array_equal(piped[: len(samples)], samples)


def test_a_low_bitrate_mp3_has_no_dropouts():
    data = by_libsndfile(voice(7, 44_100), 44_100, "MP3", compression_level=0.9)
    np.testing.assert_allclose(read_all(data)[0][:, 0], soundfile.read(io.BytesIO(data))[0], atol=1e-3)


@pytest.mark.parametrize(
    ("subtype", "depth"), [("PCM_U8", "16"), ("PCM_24", "24"), ("PCM_32", "32"), ("FLOAT", "float")]
)
def test_samples_and_their_depth(subtype, depth):
    data = by_libsndfile(np.stack([voice(), voice(start=40_000)], 1), 24_000, "WAV", subtype)
    samples, properties = read_all(data)
    np.testing.assert_array_equal(samples, soundfile.read(io.BytesIO(data), dtype="float32")[0])
    assert properties.depth == depth


@pytest.mark.parametrize("kind", ["opus", "flac", "mp3", "mp3 without a length", "vorbis"])
def test_joined_files_are_read_to_their_end(kind):
    first, second = (
        by_libsndfile(voice(3, start=start), 24_000, "OGG") if kind == "vorbis" else made(kind, start=start)
        for start in (6000, 80_000)
    )
    samples, properties = read_all(first + second)
    rate = properties.sampling_rate
    assert len(samples) / rate == pytest.approx(6, abs=0.12)
    assert likeness(samples[round(2.95 * rate) :, 0], voice(3, rate, 80_000)) > 0.95


def test_joined_mp3s_of_two_rates_come_at_the_first():
    samples, properties = read_all(made("mp3") + made("mp3 without a length"))
    assert (properties.sampling_rate, round(len(samples) / 32_000)) == (32_000, 6)


def test_tags_with_pictures_are_skipped_wherever_they_lie():
    picture, plain = noise(60_000), made("mp3 without a length")
    id3 = b"ID3\3\0\0" + bytes(len(picture) >> shift & 0x7F for shift in (21, 14, 7, 0)) + picture
    ape = picture.join(b"APETAGEX" + struct.pack("<4I8x", 2000, 60_032, 1, flags) for flags in (0xA0 << 24, 0x80 << 24))
    old, alone = b"TAG" + bytes(125), len(read_all(plain)[0])
    assert len(read_all(plain + ape + old)[0]) == alone
    for between in (id3, old + id3, ape):
        assert len(read_all(plain + between + plain)[0]) == pytest.approx(2 * alone, abs=2 * 1152)
    assert len(read_all(made("flac") + old)[0]) == 72_000


@pytest.mark.parametrize("kind", ["m4a", "webm", "opus", "flac", "mp3"])
@pytest.mark.parametrize("place", [0.2, 0.7])
def test_damage_is_an_error_with_its_time(kind, place):
    data = bytearray(made(kind, 6))
    data[int(place * len(data)) : int(place * len(data)) + 1500] = noise(1500)
    with pytest.raises(ValueError, match=r"Cannot read the data past \d\.\d\d s: ") as caught:
        read_all(bytes(data))
    assert float(re.search(r"past (\S+)", str(caught.value))[1]) == pytest.approx(6 * place, abs=1.3)
    assert av.logging.get_level() is None, "PyAV's logging is left as it was"


def test_a_file_with_several_tracks_needs_a_choice():
    data = with_tracks("matroska", "flac", {"Desktop": np.zeros(48_000), "Mic\x1b": voice(1, 48_000)})
    with pytest.raises(ValueError, match=r"2 audio tracks: 1 \(Desktop, flac, mono\), 2 \(Mic\\x1b, .*--track"):
        read_all(data)
    assert not read_all(data, track=1)[0].any()
    assert likeness(read_all(Pipe(data), track=2)[0][:, 0], voice(1, 48_000)) > 0.99
    for track in (0, 3):
        with pytest.raises(ValueError, match=f"no audio track {track}. Choose from 1"):
            read_all(data, track=track)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_tags_are_read_in_latin_1_and_in_utf_8(encoding):
    text = "Café “Müller”"
    title = text.encode(encoding)
    mp3 = by_libsndfile(voice(), 24_000, "MP3") + b"TAG" + title.ljust(124, b"\0") + b"\xff"
    wav = recording(voice(), 24_000, "wav", "pcm_s16le", tags={"title": "#" * len(title)})
    assert [read_all(data)[1].tags["title"] for data in (mp3, wav.replace(b"#" * len(title), title, 1))] == [text] * 2


def test_floats_at_the_scale_of_integers_are_refused_by_every_reader():
    with pytest.raises(ValueError, match=r"has a sample of .* full scale is 1"):
        read_mono(io.BytesIO(by_libsndfile(voice() * 2**15, 24_000, "WAV", "FLOAT")), 24_000)


@pytest.mark.parametrize("wrap", [bytes, Pipe])
def test_a_wav_that_is_longer_than_it_can_say_is_not_cut_short(wrap):
    """Past 4 GB the length in the header wraps round, which is the same as a header that counts too little."""
    data = by_libsndfile(voice(3), 24_000, "WAV")
    with pytest.raises(ValueError, match=r"past 3\.00 s: more follows than its header counts"):
        read_all(wrap(data + data[44:]))
    assert len(read_all(data + b"ID3\3\0\0\0\x08\0\0" + noise(2**17))[0]) == 72_000


@pytest.mark.parametrize(
    ("muxer", "encoder", "wrap"),
    [
        ("wav", "pcm_mulaw", bytes),
        ("wav", "pcm_mulaw", Pipe),
        ("w64", "pcm_s16le", bytes),
        ("aiff", "pcm_s16be", bytes),
        ("caf", "pcm_s16le", bytes),
        ("ipod", "aac", bytes),
    ],
)
def test_joined_files_that_ffmpeg_would_cut_short_are_an_error(muxer, encoder, wrap):
    data = recording(voice(1, 8000), 8000, muxer, encoder)
    assert len(read_all(wrap(data))[0]) >= 8000
    with pytest.raises(ValueError, match=r"past 1\.\d\d s: another file follows"):
        read_all(wrap(data + data))


def test_an_m4a_on_a_pipe_is_refused_with_the_cause():
    with pytest.raises(ValueError, match="index is at its end"):
        read_all(Pipe(made("m4a", 20)))


def test_nothing_but_the_given_file_is_opened(tmp_path, wav):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        (tmp_path / "a.mp3").write_bytes(made("mp3"))
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        for name, content in [
            ("a.m3u8", playlist.format(url)),
            ("b.m3u8", playlist.format(tmp_path / "a.mp3")),
            ("c.wav", "ffconcat version 1.0\nfile speech.wav\n"),
        ]:
            (tmp_path / name).write_text(content)
            with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="Cannot read"):  # noqa: PT012
                patch.chdir(tmp_path)
                read_all(name)
        with pytest.raises(FileNotFoundError):
            read_all(url)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("kind", ["flac", "piped flac", "mp3", "wav"])
def test_a_random_excerpt_is_that_part_of_the_whole(kind):
    data = by_libsndfile(voice(3), 24_000, "WAV") if kind == "wav" else made(kind)
    whole = read_all(data)[0]
    for seed, count in enumerate([1, 5000, 30_000, 10**6]):
        with open_audio(io.BytesIO(data)) as audio:
            excerpt = audio.random_excerpt(count, np.random.default_rng(seed))
        start = np.random.default_rng(seed).integers(max(len(whole) - count, 0) + 1)
        np.testing.assert_array_equal(excerpt, whole[start : start + count])


def test_channels_of_opposite_polarity_do_not_cancel():
    one, other = voice(), voice(start=60_000)
    data = by_libsndfile(np.stack([one, -one], 1), 24_000, "WAV", "FLOAT")
    np.testing.assert_allclose(read_mono(io.BytesIO(data), 24_000), one, atol=1e-6)
    np.testing.assert_array_equal(mix_down(np.stack([one, other], 1)), (one + other) / 2)


def test_a_file_that_is_open_as_text_is_refused(wav):
    with wav.open(encoding="latin-1") as text, pytest.raises(ValueError, match="binary mode"):
        read_all(text)


@pytest.mark.parametrize("kind", ["piped wav", "mp3"])
def test_ctrl_c_while_a_pipe_is_read_is_not_taken_for_its_end(kind):
    class Interrupted(Pipe):
        def read(self, size):
            if self.position > len(self.data) / 2:
                raise KeyboardInterrupt
            return super().read(size)

    with pytest.raises(KeyboardInterrupt):
        read_all(Interrupted(made(kind, 20)))


def test_an_absurd_sampling_rate_is_refused_before_resampling():
    with pytest.raises(ValueError, match=r"at 1 Hz\. The limits"):
        read_mono(io.BytesIO(by_libsndfile(voice(), 1, "WAV")), 24_000)


@pytest.mark.parametrize("length", [2000, 7000, 40_000, 100_000])
def test_excerpts_of_flac_come_from_anywhere_in_short_files_too(length):
    data = by_libsndfile(voice(length / 24_000), 24_000, "FLAC")
    whole = read_all(data)[0]
    for seed in range(40):
        with open_audio(io.BytesIO(data)) as audio:
            excerpt = audio.random_excerpt(300, np.random.default_rng(seed))
        start = np.random.default_rng(seed).integers(length - 299)
        np.testing.assert_array_equal(excerpt, whole[start : start + 300])
