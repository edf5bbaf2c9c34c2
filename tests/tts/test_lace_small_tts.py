"""The bundled model that takes on a voice."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from transformers import AutoModelForCausalLM

import lace_hf
from lace_hf.audio.reader import open_audio, read_mono
from lace_hf.cli.main import run
from lace_hf.evaluation.metrics import MetricModels, Pair, Unavailable, WordErrors
from lace_hf.evaluation.metrics.speakers import VoiceSimilarity
from lace_hf.training.recipe import read_recipe
from lace_hf.training.tts.recipe import TTSRecipe
from lace_hf.tts.sampling import Sampling
from tests.helpers import ROOT
from tests.helpers.tones import pitch

TEXT = "The children walked to school in the morning, and opened the window."
CLIPS = [read_mono(path, 24_000) for path in lace_hf.MINI_VOICES.values()]


@pytest.fixture(scope="module")
def model():
    model, report = AutoModelForCausalLM.from_pretrained(lace_hf.SMALL_TTS, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.fixture(scope="module")
def spoken(model):
    output = model.generate(**model.config.processor()([TEXT] * 2, CLIPS, 24_000), seed=0)
    assert output.stop_reasons == ["end", "end"]
    return [audio.numpy() for audio in output.audio]


def test_it_is_small_and_saved_as_its_recipe_says(model, small):
    assert sum(path.stat().st_size for path in Path(lace_hf.SMALL_TTS).iterdir()) < 30e6
    assert small.fingerprint() in model.codec.fingerprints()
    recipe = read_recipe(TTSRecipe, ROOT / "training/configs/lace-small-tts.yaml", ["data.tokens=none"])
    assert asdict(model.sampling()) == asdict(Sampling(**recipe.generation))
    assert {name: getattr(model.config, name) for name in recipe.config} == recipe.config


def test_its_speech_resembles_each_reference(spoken):
    scorer = VoiceSimilarity(MetricModels())
    ours, theirs = (torch.stack([scorer.embed(clip, 24_000) for clip in clips]) for clips in (spoken, CLIPS))
    similarities = ours @ theirs.T
    assert similarities.diagonal().mean() > 0.1 + similarities.fliplr().diagonal().mean()
    assert similarities.argmax(1).tolist() == [0, 1]


def test_the_level_of_a_reference_does_not_matter(model):
    loud, quiet = (
        model.reference_tokens(*model.config.processor().references(gain * CLIPS[1], 24_000, 1)) for gain in (1, 1 / 64)
    )
    assert torch.equal(loud[0], quiet[0])


def test_a_recording_chooses_it_and_the_file_says_that_it_is_synthetic(tmp_path):
    # lace-mini-tts has no voice that is this high.
    soundfile.write(tmp_path / "me.wav", soxr.resample(CLIPS[1], 24_000, 36_000), 48_000)
    run(["speak", TEXT, str(tmp_path / "out.flac"), "--seed", "0", "--voice", str(tmp_path / "me.wav")])
    assert pitch(*soundfile.read(tmp_path / "out.flac")) == pytest.approx(4 / 3 * pitch(CLIPS[1], 24_000), rel=0.15)
    with open_audio(tmp_path / "out.flac") as audio:
        assert "Synthetic speech" in audio.properties.tags["comment"]


def test_a_recording_without_speech_is_an_error(tmp_path):
    soundfile.write(tmp_path / "fan.wav", np.random.default_rng(0).normal(0, 0.05, 72_000), 24_000)
    with pytest.raises(SystemExit, match="no speech"):
        run(["speak", TEXT, str(tmp_path / "out.wav"), "--voice", str(tmp_path / "fan.wav")])
    assert not (tmp_path / "out.wav").exists()


@pytest.mark.real_weights
def test_whisper_understands_it(spoken):
    try:
        errors = WordErrors(MetricModels(asr_model="openai/whisper-tiny"))
    except Unavailable as error:
        pytest.skip(str(error))
    wrong, words = np.sum([errors(Pair(clip, clip, 24_000, TEXT)) for clip in spoken], 0)
    assert wrong / words < 25
