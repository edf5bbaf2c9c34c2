"""Finding pauses, and the gain that brings speech to its best level."""

import numpy as np
import pytest
import soxr
import torch

from lace_hf.codec.activity import ActivityDetector
from lace_hf.codec.gain import Normalizer, emphasize_faint, envelope
from tests.helpers.scenes import BACKGROUNDS, background
from tests.helpers.signals import decibels, noise, speech

RATE, HOP, FRAME_RATE = 24_000, 1920, 12.5
SENTENCE = speech(4 * RATE)


def importance(audio, chunk_frames=None):
    detect = ActivityDetector(RATE, HOP)
    return np.concatenate([detect(chunk).importance for chunk in audio.split(HOP * (chunk_frames or len(audio)))])


def normalized(audio, chunk_frames=None):
    normalize = Normalizer(FRAME_RATE, HOP, chunk_frames is not None)
    chunks = audio.split(HOP * chunk_frames) if chunk_frames else [audio]
    return map(torch.cat, zip(*map(normalize, chunks), strict=True))


def tone(hertz, seconds, level, rate=RATE):
    return 10 ** (level / 20) * 2**0.5 * torch.sin(2 * torch.pi * hertz * torch.arange(seconds * rate) / rate)


whole_and_streamed = pytest.mark.parametrize("chunk_frames", [None, 4, 1])


@whole_and_streamed
@pytest.mark.parametrize(("gain", "noise_db"), [(1, -60), (1, -45), (0.01, -85), (1, -np.inf)])
def test_a_pause_is_found_at_any_level_and_noise(gain, noise_db, chunk_frames):
    audio = gain * torch.cat([SENTENCE, torch.zeros(12 * RATE), SENTENCE]) + noise(20 * RATE, noise_db)
    found = importance(audio, chunk_frames)
    # A stream cannot know at its start that the noise will last.
    assert found[110 if chunk_frames else 56 : 195].max() < 0.1
    assert min(found[:50].mean(), found[200:].mean()) > 0.9


def test_a_talker_who_is_35_db_softer_is_no_pause():
    audio = torch.cat([SENTENCE, 0.018 * SENTENCE]) + noise(8 * RATE, -90)
    loud, soft = importance(audio).reshape(2, -1)
    assert soft.mean() > 0.95 * loud.mean() > 0.85


def test_a_sound_with_no_voice_counts_unless_it_is_too_far_under_the_speech():
    def burst(level):
        return importance(torch.cat([SENTENCE, torch.zeros(2 * RATE), noise(RATE, level), torch.zeros(RATE)]))[76:87]

    assert burst(-55).min() == 1
    assert burst(-75).max() == 0


def test_a_click_counts_but_not_the_noise_around_it():
    audio = torch.cat([SENTENCE, torch.zeros(12 * RATE)]) + noise(16 * RATE, -70)
    audio[150 * HOP + 600 :][:100] += noise(100, -35)
    found = ActivityDetector(RATE, HOP)(audio)
    assert np.flatnonzero(found.importance[70:190] == 1).tolist() in ([80], [80, 81])
    assert emphasize_faint(found, None)[150] == 1


def test_a_faint_word_weighs_more_by_what_the_gain_leaves_it_lacking():
    found = ActivityDetector(RATE, HOP)(torch.cat([SENTENCE, torch.zeros(RATE), 0.03 * SENTENCE]))
    without_gain, with_gain = (emphasize_faint(found, scales) for scales in (None, torch.full((113,), 0.03)))
    assert np.median(without_gain[:50]) == np.median(with_gain[63:]) == 1
    assert np.median(without_gain[63:]) > 5


def test_a_slammed_door_does_not_hide_a_quiet_talker():
    audio = torch.cat([noise(RATE, -6), torch.zeros(RATE), 0.02 * SENTENCE])
    assert importance(audio)[25:].mean() > 0.85


def test_a_word_under_the_threshold_of_hearing_counts_only_if_all_speech_is_as_quiet():
    faint = SENTENCE * 10 ** ((-90 - decibels(SENTENCE)) / 20)
    assert importance(faint).mean() > 0.85
    assert importance(torch.cat([150 * faint, torch.zeros(RATE), faint]))[63:].max() == 0


@whole_and_streamed
def test_the_weak_sounds_of_speech_that_is_as_loud_as_the_noise_count(chunk_frames):
    quiet = 0.1 * SENTENCE
    audio = torch.cat([torch.zeros(12 * RATE), quiet, torch.zeros(2 * RATE)]) + noise(18 * RATE, decibels(quiet))
    found = importance(audio, chunk_frames)
    assert found[150:200].mean() > 0.95
    assert found[115:137].max() == found[213:].max() == 0


@whole_and_streamed
@pytest.mark.parametrize("wait", [0, 10], ids=["at the start", "later"])
def test_a_held_note_counts_to_its_end(wait, chunk_frames):
    audio = torch.cat([torch.zeros(wait * RATE), tone(440, 7, -55), torch.zeros(4 * RATE)])
    found = importance(audio + noise(len(audio), -65), chunk_frames)
    assert found[round(wait * FRAME_RATE) :][:87].min() == 1
    assert found[-30:].max() == 0


@pytest.mark.parametrize("kind", BACKGROUNDS)
@pytest.mark.parametrize("level", [-20, -70])
def test_a_steady_background_is_a_pause_at_any_level(kind, level):
    audio = background(kind, 60 * RATE, level, np.random.default_rng(0))
    assert importance(torch.from_numpy(audio)).mean() < 0.05


@pytest.mark.parametrize(("rate", "hop"), [(8000, 160), (16_000, 320), (22_050, 256), (44_100, 512), (48_000, 3840)])
def test_the_same_moments_count_at_any_sampling_rate(rate, hop):
    audio = torch.cat([torch.zeros(9 * RATE), 0.05 * SENTENCE, torch.zeros(3 * RATE)]) + noise(16 * RATE, -62)
    resampled = torch.from_numpy(soxr.resample(audio.numpy(), RATE, rate))
    seconds = np.flatnonzero(ActivityDetector(rate, hop)(resampled).importance == 1) * hop / rate
    seconds = seconds[(seconds > 1) & (seconds < 15)]
    assert (seconds.min(), seconds.max()) == pytest.approx((8.8, 13.25), abs=0.15)
    assert len(seconds) * hop / rate > 4.2


def test_a_tone_above_the_band_of_speech_counts():
    audio = torch.cat([torch.zeros(48_000 * 9), tone(15_000, 1, -50, 48_000)]) + noise(480_000, -50)
    assert ActivityDetector(48_000, 4800)(audio).importance[90:].min() == 1


@pytest.mark.parametrize("chunk_frames", [None, 4])
@pytest.mark.parametrize("audio", [SENTENCE, torch.zeros(RATE), noise(4 * RATE, -60)], ids=["speech", "zeros", "noise"])
def test_ordinary_speech_silence_and_noise_are_left_alone(audio, chunk_frames):
    output, scales = normalized(audio, chunk_frames)
    assert output.equal(audio)
    assert (scales == 1).all()


@pytest.mark.parametrize("chunk_frames", [None, 4])
def test_the_gain_follows_a_change_of_level_holds_in_a_pause_and_can_be_undone(chunk_frames):
    audio = torch.cat([0.01 * SENTENCE, torch.zeros(4 * RATE), 0.1 * SENTENCE, SENTENCE]) + noise(16 * RATE, -95)
    output, scales = normalized(audio, chunk_frames)
    for start in (2, 10, 14):
        assert -32 < decibels(output[start * RATE :][: 2 * RATE]) < -14
    assert scales[52:98].unique().numel() == 1
    assert output.abs().max() < 4
    torch.testing.assert_close(output * envelope(scales[None], HOP)[0], audio, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("chunk_frames", [None, 4])
def test_typing_in_a_pause_is_not_turned_up(chunk_frames):
    """Flat ids have no scales, so they would give it back as loud as speech."""
    keys = noise(6 * RATE, -40) * torch.exp(-(torch.arange(6 * RATE) % 4000) / 300)
    _, scales = normalized(torch.cat([SENTENCE, keys]) + noise(10 * RATE, -80), chunk_frames)
    assert (scales == 1).all()


def test_an_offset_that_wanders_is_not_amplified():
    wind = 0.5 * torch.sin(2 * torch.pi * 0.5 * torch.arange(len(SENTENCE)) / RATE)
    output, scales = normalized(0.1 * SENTENCE + wind)
    assert scales.max() < 0.5
    assert output.view(-1, HOP).mean(1)[1:-1].abs().max() < 0.05


def test_a_dc_offset_is_removed_and_digital_silence_gets_none():
    output, _ = normalized(torch.cat([SENTENCE + 0.2, torch.zeros(25 * HOP)]))
    torch.testing.assert_close(output[: len(SENTENCE)], SENTENCE, atol=2e-3, rtol=0)
    assert not output[len(SENTENCE) :].any()
