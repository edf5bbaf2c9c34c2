"""Stereo comes back as stereo, although a decoder invents a phase for each stream."""

import io

import numpy as np
import pytest
import soundfile
import soxr
import torch
from pesq import pesq

from lace_hf import decode_file, describe_file, encode_file
from lace_hf.files.stereo import Downmixer, Upmixer
from lace_hf.format.contents import Block, Header
from tests.helpers.recordings import read_all, recording, voice

# The second voice is the first, later and slower.
A, B = voice(3), voice(3, 30_000, 90_000)[:72_000]
DITHER = np.random.default_rng(0).uniform(-1, 1, (2, len(A))).astype(np.float32) / 2**15
IMAGES = {
    "panned": (A, 0.5 * A),
    "dual mono": A + DITHER,
    "anti-phase": (A, -A),
    "spaced": (A, np.roll(A, 12)),
    "interview": (0.7 * A + 0.3 * B, 0.3 * A + 0.7 * B),
    "call": (A, B),
}
HEADER = Header(24_000, 2, 24_000, 320, 2, 1, 1, True, "00" * 12, "", pairs=((0, 1),))


def round_trip(codec, *channels, layout=None):
    layout = layout or ["mono", "stereo"][len(channels) - 1]
    packed, decoded = io.BytesIO(), io.BytesIO()
    encode_file(io.BytesIO(recording(np.stack(channels, 1), 24_000, "wav", "pcm_f32le", layout)), packed, codec)
    decode_file(io.BytesIO(packed.getvalue()), decoded, codec)
    return read_all(decoded.getvalue())[0].T, describe_file(io.BytesIO(packed.getvalue()))


def quality(original, decoded):
    return pesq(16_000, *(soxr.resample(each, 24_000, 16_000) for each in (original, decoded)), "wb")


def correlation(channels):
    return np.corrcoef(channels)[0, 1]


@pytest.fixture(scope="module")
def mono(mini):
    (decoded,), facts = round_trip(mini, A)
    return quality(A, decoded), facts["bytes"]


@pytest.mark.parametrize(
    ("name", "tolerance", "loss"), [("panned", 0.05, 0.2), ("dual mono", 0.05, 0.2), ("spaced", 0.15, 0.5)]
)
def test_one_voice_keeps_its_image_and_its_quality_at_the_bitrate_of_mono(mini, mono, name, tolerance, loss):
    decoded, facts = round_trip(mini, *IMAGES[name])
    assert correlation(decoded) == pytest.approx(correlation(IMAGES[name]), abs=tolerance)
    assert decoded.std(1) == pytest.approx(np.std(IMAGES[name], 1), rel=0.1)
    assert quality(np.mean(IMAGES[name], 0), decoded.mean(0)) > mono[0] - loss
    assert facts["bytes"] < 1.03 * mono[1]


def test_two_voices_in_both_channels_keep_their_correlation(mini):
    decoded, _ = round_trip(mini, *IMAGES["interview"])
    assert correlation(decoded) == pytest.approx(correlation(IMAGES["interview"]), abs=0.15)


def test_the_sides_of_a_call_are_coded_exactly_as_mono_would_be(mini):
    decoded, _ = round_trip(mini, A, B)
    np.testing.assert_array_equal(decoded, [round_trip(mini, side)[0][0] for side in (A, B)])


TIME = np.arange(len(A)) / 24_000
BACKGROUNDS = {
    "music": sum(np.sin(2 * np.pi * note * n * TIME) / n for note in (220, 277, 330) for n in range(1, 8)),
    "hum": sum(np.sin(2 * np.pi * 50 * n * TIME) / n for n in (1, 2, 3)),
    "offset": np.ones_like(TIME),
}


@pytest.mark.parametrize(
    ("name", "level"), [("music", -32), ("music", -26), ("hum", -32), ("hum", -20), ("offset", -10)]
)
def test_a_talker_on_each_side_of_a_shared_background_does_not_leak(mini, name, level):
    shared = BACKGROUNDS[name] / np.sqrt(np.mean(BACKGROUNDS[name] ** 2)) * 10 ** (level / 20)
    talkers = [each / each.std() * 10 ** (-26 / 20) * turn for each, turn in [(A, TIME < 1.5), (B, TIME > 1.5)]]
    decoded, _ = round_trip(mini, *(talker + shared for talker in talkers))
    np.testing.assert_array_equal(decoded, [round_trip(mini, talker + shared)[0][0] for talker in talkers])


def test_talkers_who_take_turns_keep_their_places(mini):
    is_first = np.arange(len(A)) < 34_000
    decoded, _ = round_trip(mini, *np.where(is_first, [0.8 * A, 0.2 * A], [0.3 * B, 0.7 * B]))
    for turn, expected in [(slice(30_000), 4), (slice(44_000, None), 3 / 7)]:
        assert decoded[0, turn].std() / decoded[1, turn].std() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("name", "expected"), [("panned", 1), ("anti-phase", -1)])
def test_every_backbone_keeps_the_image(codec, name, expected):
    decoded, facts = round_trip(codec, *(channel[:24_000] for channel in IMAGES[name]))
    assert (correlation(decoded[:, 1000:-1000]), facts["streams"]) == (pytest.approx(expected, abs=0.05), 1)


def test_a_silent_channel_is_not_coded_and_the_others_keep_their_places(tiny):
    channels = np.zeros((6, 24_000), np.float32)
    channels[2], channels[4:] = A[:24_000], [B[:24_000], -0.5 * B[:24_000]]
    decoded, facts = round_trip(tiny, *channels, layout="5.1")
    assert (facts["layout"], facts["streams"]) == ("FL+FR+FC+LFE+BL+BR", 2)
    assert decoded.any(1).tolist() == [False, False, True, False, True, True]
    assert correlation(decoded[4:]) < -0.99


def through_streams(audio, block_frames, change=lambda streams: streams):
    downmixer = Downmixer(HEADER, block_frames)
    mixes = [mix for chunk in torch.from_numpy(audio).split(7001, 1) for mix in downmixer.feed(chunk, is_last=False)]
    mixes += downmixer.feed(torch.zeros(2, 0), is_last=True)
    upmixer = Upmixer(HEADER)
    codes = np.zeros((2, 1, block_frames))
    for mix in mixes:
        upmixer.expect(Block(mix.frames.start, codes, codes, mix.stereo))
    streams = change(torch.cat([mix.audio for mix in mixes], 1))
    return torch.cat(list(upmixer.feed(streams, is_last=True)), 1).numpy(), mixes


def test_the_mix_is_undone_through_every_change_of_image():
    audio = np.concatenate([np.stack(image)[:, :50_001] for image in IMAGES.values()], 1)
    restored, mixes = through_streams(audio, 150)
    assert {bool(mix.stereo[0]) for mix in mixes} == {True, False}
    assert 10 * np.log10(np.square(restored - audio).sum() / np.square(audio).sum()) < -35


def test_a_change_of_stereo_makes_no_click():
    """The streams are swapped for steady low tones, as a decoder with a phase of its own might give."""
    audio = np.concatenate([np.stack(image)[:, :50_001] for image in IMAGES.values()], 1)
    tones = torch.sin(2 * torch.pi * torch.tensor([[200.0], [310.0]]).double() * torch.arange(audio.shape[1]) / 24_000)
    restored, mixes = through_streams(audio, 150, lambda _: tones.float())
    assert sum(len(mix.stereo[0]) for mix in mixes) > 10
    smooth = 2 * np.abs(np.diff(tones.numpy(), 2)).max(1).sum()
    assert np.abs(np.diff(restored[:, 1000:-1000], 2)).max() < smooth


def test_the_side_channel_is_coded_only_in_the_blocks_that_have_one(tiny, tmp_path):
    left, right = np.tile(A, 5), np.concatenate([np.tile(A, 4), B])
    soundfile.write(tmp_path / "in.wav", np.stack([left, right], 1)[: 3 * 360 * 320], 24_000)
    encode_file(tmp_path / "in.wav", tmp_path / "a.lace", tiny, compression_rate=0.99, max_duration=32)
    facts = describe_file(tmp_path / "a.lace")
    assert (facts["blocks"], facts["streams"]) == (3, pytest.approx(4 / 3))
