"""A recording is read at its true length, with its gaps and without an encoder's padding, or else it is refused."""

import struct

import numpy as np
import pytest
from scipy.signal import correlate

from tests.helpers.recordings import Pipe, by_libsndfile, likeness, read_all, recording, voice, with_tracks

RATE = 48_000
TIMED = [("webm", "libopus"), ("matroska", "flac"), ("mp4", "aac"), ("mpegts", "aac"), ("ogg", "libopus")]
TAGS = ("title", "artist", "album", "comment", "genre")
WRITERS = {
    **{kind: lambda audio, kind=kind: by_libsndfile(audio, RATE, kind) for kind in ("WAV", "WAVEX", "RF64", "W64")},
    **{kind: lambda audio, kind=kind: by_libsndfile(audio, RATE, kind) for kind in ("AIFF", "CAF", "AU", "NIST")},
    **{kind: lambda audio, kind=kind: by_libsndfile(audio, RATE, kind) for kind in ("MP3", "OGG", "FLAC")},
    "RIFX": lambda audio: by_libsndfile(audio, RATE, "WAV", endian="BIG"),
    "tagged wav": lambda audio: recording(audio, RATE, "wav", "pcm_s24le", tags={"title": "odd"}),
    "tagged mp3": lambda audio: recording(audio, RATE, "mp3", "libmp3lame", tags={"title": "Info"}),
    "opus": lambda audio: recording(audio, RATE, "opus", "libopus"),
    "avi": lambda audio: recording(audio, RATE, "avi", "pcm_s16le"),
    "asf": lambda audio: recording(audio, RATE, "asf", "pcm_s16le"),
    "wma": lambda audio: recording(audio, RATE, "asf", "wmav2", bit_rate=64_000),
    "wmv": lambda audio: recording(audio, RATE, "asf", "wmav2", video=True, bit_rate=64_000),
    "g722": lambda audio: recording(audio[::3].copy(), RATE // 3, "wav", "g722"),
    "long tags": lambda audio: recording(audio, RATE, "wav", "pcm_s16le", tags=dict.fromkeys(TAGS, "word " * 200)),
    "flv": lambda audio: recording(audio, RATE, "flv", "aac"),
    "webm": lambda audio: recording(audio, RATE, "webm", "libopus"),
}


def seconds(source):
    samples, properties = read_all(source)
    return len(samples) / properties.sampling_rate


@pytest.mark.parametrize(("muxer", "encoder"), TIMED)
def test_a_jump_in_the_timestamps_is_silence(muxer, encoder):
    data = with_tracks(muxer, encoder, {"call": voice(4, RATE)}, delay=lambda time: 2 * (time > 1.5) + (time > 3) / 4)
    samples = read_all(data)[0][:, 0]
    assert len(samples) / RATE == pytest.approx(6.25, abs=0.06)
    if muxer != "ogg":  # It has one timestamp for each page.
        assert not samples[round(1.65 * RATE) : round(3.45 * RATE)].any()
        last = samples[round(5.45 * RATE) : round(6.2 * RATE)]
        assert likeness(last, voice(4, RATE)[round(3.2 * RATE) : round(3.95 * RATE)]) > 0.9


@pytest.mark.parametrize(
    ("delay", "expected"),
    [
        pytest.param(lambda time: 0.009 * np.sin(1000 * time), 4, id="jitter"),
        pytest.param(lambda time: 0.03 * time, 4, id="drift"),
        pytest.param(lambda time: 100, 4, id="a late start"),
        pytest.param(lambda time: 0.02 * int(10 * time), 4.8, id="many lost packets"),
    ],
)
def test_only_what_is_missing_counts_as_a_gap(delay, expected):
    data = with_tracks("webm", "libopus", {"call": voice(4, RATE)}, delay=delay)
    assert seconds(data) == pytest.approx(expected, abs=0.07 if expected > 4 else 0.001)


@pytest.mark.parametrize("wrap", [bytes, Pipe])
def test_an_absurd_gap_is_refused(wrap):
    data = with_tracks("webm", "libopus", {"call": voice(2, RATE)}, delay=lambda time: 10**6 * (time > 1))
    with pytest.raises(ValueError, match=r"past 1\.\d\d s: its timestamps jump by 1,000,000 s"):
        read_all(wrap(data))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("kept", [0.5, 0.9])
def test_a_file_that_was_cut_is_an_error(kind, kept):
    data = WRITERS[kind](voice(6, RATE))
    assert seconds(data) == pytest.approx(6, abs=0.05)
    with pytest.raises(ValueError, match=r"past \d\.\d\d s"):
        read_all(data[: int(kept * len(data))])


@pytest.mark.parametrize("kind", ["WAV", "RF64", "W64", "AIFF", "CAF"])
def test_uncompressed_audio_may_not_lack_even_a_little(kind):
    with pytest.raises(ValueError, match="cut short"):
        read_all(WRITERS[kind](voice(1, RATE))[:-1000])


@pytest.mark.parametrize("kind", ["WAV", "AU", "MP3", "OGG"])
def test_a_pipe_may_end_anywhere(kind):
    data = WRITERS[kind](voice(6, RATE))
    assert seconds(Pipe(data[: len(data) // 2])) == pytest.approx(3, abs=1)


def test_an_ogg_file_that_was_cut_between_pages_is_an_error():
    data = WRITERS["OGG"](voice(4, RATE))
    with pytest.raises(ValueError, match="last page is missing"):
        read_all(data[: data.rindex(b"OggS")])


@pytest.mark.parametrize("options", [{}, {"fflags": "+bitexact"}], ids=["FFmpeg's segment", "no encoder named"])
def test_some_writers_set_no_flag_on_their_last_page(options):
    data = recording(voice(4, RATE), RATE, "opus", "libopus", **options)
    assert seconds(data[: data.rindex(b"OggS")]) == pytest.approx(4, abs=0.02)


@pytest.mark.parametrize("length", [48_000, 51_300, 60_000])
def test_alac_keeps_its_last_samples(length):
    assert len(read_all(by_libsndfile(voice(length / 24_000), 24_000, "CAF", "ALAC_16"))[0]) == length


@pytest.mark.parametrize("padding", [b"\n", bytes(1), bytes(5000)])
def test_padding_after_an_mp3_is_no_damage(padding):
    # FFmpeg takes a file that has grown by much for several, and then keeps the encoder's padding at its end.
    assert 1 <= seconds(WRITERS["MP3"](voice(1, RATE)) + padding) <= (1.03 if len(padding) > 1 else 1)


def test_the_length_of_an_mp3_without_a_header_is_not_guessed():
    """From its thin first frames, FFmpeg estimates a length that is far too long."""
    data = by_libsndfile(np.append(np.zeros(RATE), voice(4, RATE)), RATE, "MP3").replace(b"Xing", b"none", 1)
    assert seconds(data) == pytest.approx(5, abs=0.1)


def test_the_place_of_a_join_does_not_matter():
    data = WRITERS["tagged mp3"](voice(1, RATE))
    for size in range(2**15 - len(data) - 300, 2**15 - len(data), 50):  # FFmpeg reads 32 kB at a time.
        tag = b"ID3\3\0\0" + bytes(size >> shift & 0x7F for shift in (21, 14, 7, 0)) + bytes(size)
        assert 2 <= seconds(tag + data + data) < 2.1


@pytest.mark.parametrize("kinds", ["RF64 RF64", "flv flv", "WAV MP3", "WAV OGG", "AIFF WAV"])
def test_a_second_file_that_would_go_unread_is_an_error(kinds):
    with pytest.raises(ValueError, match="another file follows"):
        read_all(b"".join(WRITERS[kind](voice(0.5, RATE)) for kind in kinds.split()))


@pytest.mark.parametrize("size", [0, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, 48_000 + 44])
def test_a_recorders_placeholder_is_no_length(size):
    data = bytearray(by_libsndfile(voice(), 24_000, "WAV"))
    data[4:8], data[40:44] = struct.pack("<I", min(size + 36, 2**32 - 1)), struct.pack("<I", size)
    assert seconds(bytes(data)) == 1


@pytest.mark.parametrize("kind", ["OGG", "opus", "FLAC"])
@pytest.mark.parametrize("wrap", [bytes, Pipe])
def test_joined_files_are_each_as_they_are_alone(kind, wrap):
    files = [WRITERS[kind](voice(length, RATE, start)) for length, start in [(1, 6000), (0.61, 50_000), (1.3, 80_000)]]
    joined, alone = read_all(wrap(b"".join(files)))[0], np.concatenate([read_all(each)[0] for each in files])
    assert len(joined) == round(2.91 * RATE)
    assert np.linalg.norm(joined - alone) < 0.05 * np.linalg.norm(alone)


@pytest.mark.parametrize("kind", ["MP3", "tagged mp3"])
@pytest.mark.parametrize("wrap", [bytes, Pipe])
def test_joined_mp3s_are_whole_with_their_padding_between_them(kind, wrap):
    files = [WRITERS[kind](voice(length, RATE, start)) for length, start in [(1, 6000), (0.61, 50_000), (1.3, 80_000)]]
    joined = read_all(wrap(b"".join(files)))[0][:, 0]
    assert 2.91 <= len(joined) / RATE < 2.91 + 3 * 0.07
    for each in files:
        alone = read_all(each)[0][:, 0]
        start = correlate(joined, alone, "valid").argmax()
        assert np.linalg.norm(joined[start : start + len(alone)] - alone) < 0.05 * np.linalg.norm(alone)


@pytest.mark.parametrize(
    ("muxer", "encoder"),
    [
        ("avi", "pcm_s16le"),
        ("asf", "pcm_s16le"),
        ("caf", "pcm_s16le"),
        ("wav", "g722"),
        ("mp3", "libmp3lame"),
    ],
)
def test_a_file_that_was_written_to_a_pipe_states_no_length(muxer, encoder):
    assert seconds(recording(voice(2, 16_000), 16_000, muxer, encoder, piped=True)) == pytest.approx(2, abs=0.1)


def test_an_mp3_that_was_cut_and_then_joined_is_an_error():
    data = WRITERS["tagged mp3"](voice(3, RATE))
    with pytest.raises(ValueError, match=r"past 1\.\d\d s"):
        read_all(data[: len(data) // 2] + data)
