"""Whatever can be heard comes through `vbr` as it does without it. `benchmarks.lost_sound` is the long version."""

import functools
import itertools

import numpy as np
import pytest
import soundfile
import torch

import lace_hf
from lace_hf.cli.main import run
from lace_hf.codec.activity import ActivityDetector
from tests.helpers.scenes import (
    MOST_STOI_LOSS,
    RATE,
    SOUNDS,
    Scene,
    at_level,
    background,
    round_trip,
    scenes,
    short_words,
    silence,
    sound_scores,
)
from tests.helpers.signals import speech

CLIPS = [speech(3 * RATE, start).double().numpy() for start in (6000, 80_000)]
SEED = 2


@functools.cache
def first_scenes(count):
    return list(itertools.islice(scenes(CLIPS, SEED), count))


def assert_kept(scene, without, with_vbr):
    before, after = sound_scores(scene, without), sound_scores(scene, with_vbr)
    assert after["stoi"] > before["stoi"] - MOST_STOI_LOSS, scene.name
    assert after["level"] > before["level"] - 3, scene.name


def scene_of(talker, pieces, noise, noise_level):
    """The pieces are a second apart, and come four seconds after the talker."""
    parts = [np.append(talker, silence(4))]
    for piece in pieces:
        parts += [piece, silence(1)]
    audio = np.concatenate(parts)
    is_sound = np.concatenate([np.full(len(part), index % 2 == 1) for index, part in enumerate(parts)])
    audio += background(noise, len(audio), noise_level, np.random.default_rng(0))
    return Scene(noise, audio.astype(np.float32), is_sound)


def test_a_seed_decides_the_scenes_and_they_have_every_sound():
    again, other = (next(scenes(CLIPS, seed)) for seed in (SEED, SEED + 1))
    assert np.array_equal(again.audio, first_scenes(9)[0].audio)
    assert other.name != again.name
    assert {scene.name.split(" at ")[0] for scene in first_scenes(9)} == SOUNDS.keys()


@pytest.mark.parametrize("chunk_frames", [10_000, 16], ids=["whole", "streamed"])
def test_no_scene_has_its_louder_frames_taken_for_a_pause(chunk_frames):
    hop = RATE // 50
    for scene in first_scenes(63):
        detect = ActivityDetector(RATE, hop)
        chunks = torch.from_numpy(scene.audio).split(chunk_frames * hop)
        importance = np.concatenate([detect(chunk).importance for chunk in chunks])[:-1]
        frames = scene.audio[: len(importance) * hop].reshape(-1, hop)
        is_sound = scene.is_sound[::hop][:-1]
        powers = frames[is_sound].var(1)
        assert importance[is_sound][powers > np.median(powers)].mean() > 0.95, scene.name


@pytest.mark.parametrize("chunk_seconds", [None, 0.32], ids=["whole", "streamed"])
@pytest.mark.parametrize("index", range(2, 9))
def test_lace_small_keeps_each_kind_of_sound(small, index, chunk_seconds):
    scene = first_scenes(9)[index]
    assert_kept(scene, *(round_trip(small, scene.audio, vbr, chunk_seconds) for vbr in (False, True)))


def test_a_stream_keeps_the_start_of_a_word_after_digital_silence(small):
    """The words begin at a chunk's edge, so the chunk before each is all pause."""
    words = [at_level(CLIPS[0][start:][: round(0.28 * RATE)], -45) for start in (0, 20_000, 40_000, 60_000)]
    scene = scene_of(silence(0.48), words, "digital silence", 0)
    assert_kept(scene, *(round_trip(small, scene.audio, vbr, 0.32) for vbr in (False, True)))


@pytest.mark.parametrize("noise", ["hum", "hiss"])
def test_the_commands_keep_a_quiet_second_talker(noise, tmp_path):
    scene = scene_of(at_level(np.tile(CLIPS[0], 2), -20), [at_level(CLIPS[1], -48)], noise, -43)
    soundfile.write(tmp_path / "in.wav", scene.audio, RATE)
    for name, flags in [("without", "--no-vbr"), ("with", "")]:
        run(f"encode {tmp_path}/in.wav {tmp_path}/{name}.lace {flags}".split())
        run(f"decode {tmp_path}/{name}.lace {tmp_path}/{name}.wav".split())
    assert_kept(scene, *(soundfile.read(tmp_path / f"{name}.wav")[0] for name in ("without", "with")))
    assert (tmp_path / "with.lace").stat().st_size < 0.95 * (tmp_path / "without.lace").stat().st_size


@pytest.mark.real_weights
def test_real_weights_of_mimi_keep_short_answers_far_under_the_talker():
    try:
        mimi = lace_hf.load_codec("kyutai/mimi")
    except OSError as error:
        pytest.skip(f"cannot download Mimi: {error}")
    words = [at_level(word, -56) for word in short_words(CLIPS[1], np.random.default_rng(0))]
    scene = scene_of(at_level(CLIPS[0], -20), words, "brown noise", -80)
    assert_kept(scene, *(round_trip(mimi, scene.audio, vbr, None) for vbr in (False, True)))
