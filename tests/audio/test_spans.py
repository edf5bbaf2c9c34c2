"""A span of a recording is that part of the whole, and costs no more to decode than its own length."""

import functools
import io

import numpy as np
import pytest

from lace_hf.audio.demuxer import TrackDecoder
from lace_hf.audio.reader import open_audio, read_mono
from tests.helpers.recordings import by_libsndfile, recording, voice

RATE, SECONDS = 48_000, 20
MAKERS = {
    "wav": lambda samples: by_libsndfile(samples, RATE, "WAV"),
    "sphere": lambda samples: by_libsndfile(samples, RATE, "NIST"),
    "flac": lambda samples: by_libsndfile(samples, RATE, "FLAC"),
    "vorbis": lambda samples: by_libsndfile(samples, RATE, "OGG"),
    "mp3": lambda samples: recording(samples, RATE, "mp3", "libmp3lame"),
    "opus": lambda samples: recording(samples, RATE, "ogg", "libopus"),
    "webm": lambda samples: recording(samples, RATE, "webm", "libopus"),
    "m4a": lambda samples: recording(samples, RATE, "ipod", "aac"),
}
WITHOUT_SEEKS = {
    "adpcm": lambda samples: by_libsndfile(samples, RATE, "WAV", "IMA_ADPCM"),
    "joined opus": lambda samples: b"".join(map(MAKERS["opus"], np.array_split(samples, 2))),
}


@functools.cache
def made(kind):
    data = (MAKERS | WITHOUT_SEEKS)[kind](np.resize(voice(7, RATE), SECONDS * RATE))
    return data, read_mono(io.BytesIO(data), RATE)


def cell(data, start=None, end=None, channels=None):
    return {"bytes": data, "path": "talk", "start": start, "end": end, "channels": channels}


@pytest.mark.parametrize("kind", MAKERS | WITHOUT_SEEKS)
def test_a_span_is_that_part_of_the_whole(kind):
    data, whole = made(kind)
    for start, end in [(0, 1.5), (0.4, 1), (0.9, 2), (8.123, 9.5), (11.7, 12), (15.31, 16), (18.5, None)]:
        span, first = read_mono(cell(data, start, end), RATE), round(start * RATE)
        # Matroska's timestamps are whole milliseconds.
        lags = range(-48, 49) if kind == "webm" and start else [0]
        assert len(span) == pytest.approx((round(end * RATE) if end else len(whole)) - first, abs=max(lags))
        errors = [np.std(span[:-99] - whole[first + lag :][: len(span) - 99]) for lag in lags]
        # AAC fills some bands with noise, which is not the same after a seek.
        assert min(errors) <= span.std() * {"m4a": 0.1, "opus": 0.01, "webm": 0.01}.get(kind, 1e-4), (start, end)


@pytest.mark.parametrize("kind", MAKERS)
def test_little_more_than_the_span_is_decoded(kind, monkeypatch):
    data, decoded, decode = made(kind)[0], [], TrackDecoder._decoded
    monkeypatch.setattr(TrackDecoder, "_decoded", lambda self: (decoded.append(f.samples) or f for f in decode(self)))
    assert len(read_mono(cell(data, 15, 16), RATE)) == RATE
    assert RATE <= sum(decoded) < 9 * RATE, "a WebM file is entered at a cluster of 5 s"


@pytest.mark.parametrize("kind", MAKERS)
def test_a_span_may_pass_the_end_only_by_rounding(kind):
    data, whole = made(kind)
    assert len(read_mono(cell(data, 19, 20.1), RATE)) == pytest.approx(len(whole) - 19 * RATE, abs=48)
    for start, end in [(19, 21), (20.5, None), (60, 61), (15_000, 16_000)]:
        with pytest.raises(ValueError, match=f"talk is too short for the span from {start} s"):
            read_mono(cell(data, start, end), RATE)


def test_channels_are_chosen_and_excerpts_stay_inside_the_span():
    ramp = np.arange(10 * RATE, dtype=np.float32) / (20 * RATE)
    data = by_libsndfile(np.stack([ramp * 0, ramp, ramp + 0.25], 1), RATE, "WAV", "FLOAT")
    np.testing.assert_array_equal(read_mono(cell(data, channels=[1]), RATE), ramp)
    np.testing.assert_allclose(read_mono(cell(data, 9, channels=[1, 2]), RATE), ramp[9 * RATE :] + 0.125, atol=1e-6)
    with pytest.raises(ValueError, match="no channel 3"):
        read_mono(cell(data, channels=[3]), RATE)
    for seed, count in enumerate([100, 100, RATE, 5 * RATE]):
        with open_audio(cell(data, 4, 6, [1])) as audio:
            excerpt = audio.random_excerpt(count, np.random.default_rng(seed))
        start = np.random.default_rng(seed).integers(max(2 * RATE - count, 0) + 1)
        np.testing.assert_array_equal(excerpt[:, 0], ramp[4 * RATE : 6 * RATE][start : start + count])
