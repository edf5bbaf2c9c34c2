import errno
import io
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import soxr

from lace_hf.audio.listing import OUTPUT_FORMATS
from lace_hf.audio.samples import AudioProperties
from lace_hf.audio.writer import AudioWriter
from tests.helpers.recordings import Pipe, likeness, read_all, voice

TAGS = {"title": "Réunion; du=3 mai", "artist": "A"}


def written(kind, samples, properties, stream=None):
    stream = stream or io.BytesIO()
    AudioWriter(stream, f"out.{kind}", kind, properties).write(np.array_split(samples.reshape(len(samples), -1), 3))
    return bytes(stream.data) if isinstance(stream, Pipe) else stream.getvalue()


@pytest.mark.parametrize("kind", OUTPUT_FORMATS)
@pytest.mark.parametrize("rate", [8000, 44_100, 384_000])
def test_every_format_takes_every_rate_and_keeps_the_length_and_the_tags(kind, rate):
    samples, properties = read_all(written(kind, voice(0.7, rate), AudioProperties(rate, tags=TAGS)))
    changed = {("opus", 8000): 48_000, ("opus", 44_100): 48_000, ("opus", 384_000): 48_000}
    changed |= {("mp3", 384_000): 48_000, ("ogg", 384_000): 192_000}
    assert properties.sampling_rate == changed.get((kind, rate), rate)
    assert len(samples) / properties.sampling_rate == pytest.approx(0.7, abs=0.004 * (kind == "ogg") + 1e-4)
    assert likeness(soxr.resample(samples[:, 0], properties.sampling_rate, rate), voice(0.7, rate)) > 0.95
    assert properties.tags.items() >= ({} if kind == "w64" else TAGS).items()


@pytest.mark.parametrize("kind", ["wav", "aiff", "caf", "w64", "flac"])
@pytest.mark.parametrize(("depth", "step"), [("16", 2**-15), ("24", 2**-23), ("32", 2**-23), ("float", 2**-23)])
def test_depth_is_kept(kind, depth, step):
    samples = voice() * 3
    data = written(kind, samples, AudioProperties(24_000, depth=depth))
    found, properties = read_all(data)
    assert properties.depth == (depth if kind != "flac" or depth == "16" else "24")
    assert samples.max() > 1
    np.testing.assert_allclose(found[:, 0], samples if properties.depth == "float" else samples.clip(-1, 1), atol=step)


@pytest.mark.parametrize("kind", ["wav", "flac", "aiff", "caf", "w64", "ogg", "opus"])
@pytest.mark.parametrize("layout", ["FL+FR+FC", "FL+FR+FC+LFE+BL+BR", "FL+FC+FR+SL+SR+LFE", "FL+FR+FC+LFE+BL+BR+SL+SR"])
def test_each_channel_keeps_its_place(kind, layout):
    hertz = 40 + 20 * np.arange(layout.count("+") + 1)
    tones = np.float32(0.3 * np.sin(2 * np.pi * hertz * np.arange(24_000)[:, None] / 48_000))
    samples, properties = read_all(written(kind, tones, AudioProperties(48_000, len(hertz), layout)))
    found = 2 * np.abs(np.fft.rfft(samples[:24_000], axis=0)).argmax(0)
    # With only one pair of surround channels, side and back mean the same.
    names = [each.replace("SL+SR", "BL+BR") if len(hertz) == 6 else each for each in (properties.layout, layout)]
    assert dict(zip(names[0].split("+"), found, strict=True)) == dict(zip(names[1].split("+"), hertz, strict=True))


@pytest.mark.parametrize(("kind", "count"), [("ogg", 6), ("opus", 6), ("aiff", 16), ("wav", 16)])
def test_channels_that_are_not_named_in_the_file_keep_their_order(kind, count):
    hertz = 40 + 20 * np.arange(count)
    tones = np.float32(0.3 * np.sin(2 * np.pi * hertz * np.arange(24_000)[:, None] / 48_000))
    layout = "FL+FR+FC+BL+BR+BC+SL+SR+TFL+TFC+TFR+TBL+TBC+TBR+WL+WR" * (count == 16)
    samples, _ = read_all(written(kind, tones, AudioProperties(48_000, count, layout)))
    assert (2 * np.abs(np.fft.rfft(samples[:24_000], axis=0)).argmax(0)).tolist() == hertz.tolist()


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg", "opus"])
def test_down_a_pipe(kind):
    samples, _ = read_all(written(kind, voice(1, 48_000), AudioProperties(48_000), Pipe()))
    assert likeness(samples[:, 0], voice(1, 48_000)) > 0.97


@pytest.mark.parametrize("kind", OUTPUT_FORMATS)
@pytest.mark.parametrize("share", [0.5, 0.9999])
def test_a_full_disk_is_an_error(kind, share):
    room = share * len(written(kind, voice(), AudioProperties(24_000)))

    class Disk(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    with pytest.raises(OSError, match="No space left"):
        written(kind, voice(), AudioProperties(24_000), Disk())


def test_the_rare_formats_of_libsndfile_are_still_written():
    assert soundfile.info(io.BytesIO(written("nist", voice(), AudioProperties(24_000, tags=TAGS)))).frames == 24_000


@pytest.mark.parametrize(
    ("kind", "changes", "num_samples", "message"),
    [
        ("wav", {}, 2**31, "4 GB"),
        ("aiff", {"depth": "float"}, 2**30, "4 GB"),
        ("mp3", {"channels": 3}, 0, "cannot hold 3 channels"),
        ("ogg", {"channels": 3, "layout": "FL+FR+LFE"}, 0, r"cannot hold the channels FL\+FR\+LFE"),
        ("xyz", {}, 0, "Cannot tell an audio format"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_first(kind, changes, num_samples, message):
    with pytest.raises(ValueError, match=message):
        AudioWriter(io.BytesIO(), "out", kind, replace(AudioProperties(24_000), **changes), num_samples)
