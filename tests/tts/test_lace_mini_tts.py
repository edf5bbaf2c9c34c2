"""The bundled voice."""

import warnings
from dataclasses import asdict
from pathlib import Path

import pytest
import soundfile
import torch
from transformers import AutoModelForCausalLM, pipeline

import lace_hf
from lace_hf.audio.reader import open_audio, read_mono
from lace_hf.cli.main import run
from lace_hf.codec.fingerprint import weights_digest
from lace_hf.evaluation.metrics import MetricModels, Pair, Unavailable, WordErrors
from lace_hf.training.recipe import read_recipe
from lace_hf.training.tts.recipe import TTSRecipe
from lace_hf.tts.sampling import Sampling
from tests.helpers import ROOT
from tests.helpers.tones import pitch

TEXTS = ["The children walked to school in the morning.", "Please open the window before you leave the house."]


@pytest.fixture(scope="module")
def voice():
    model, report = AutoModelForCausalLM.from_pretrained(lace_hf.MINI_TTS, output_loading_info=True)
    assert not any(report.values())
    return model


def test_it_is_small_and_has_the_tokens_of_lace_small_with_a_decoder_of_its_own(voice):
    assert sum(path.stat().st_size for path in Path(lace_hf.MINI_TTS).iterdir()) < 20e6
    small, audio = lace_hf.load_codec("lace-small"), read_mono(lace_hf.MINI_VOICES["john"], 24_000)
    own = voice.codec.encode(torch.from_numpy(audio)[None, None])
    theirs = small.encode(torch.from_numpy(audio)[None, None], **asdict(voice.codec.config.options()))
    assert torch.equal(own.audio_codes, theirs.audio_codes)
    assert small.fingerprint() in voice.codec.fingerprints()
    assert weights_digest(voice.codec.backbone.decoder) != weights_digest(small.backbone.decoder)


def test_it_is_saved_as_its_recipe_says(voice):
    recipe = read_recipe(TTSRecipe, ROOT / "training/configs/lace-mini-tts.yaml", ["data.tokens=none"])
    assert asdict(voice.sampling()) == asdict(Sampling(**recipe.generation))
    assert {name: getattr(voice.config, name) for name in recipe.config} == recipe.config


@pytest.mark.parametrize("do_sample", [True, False])
def test_it_stops_by_itself_at_a_natural_pace(voice, do_sample):
    output = voice.generate(**voice.config.processor()(TEXTS), seed=0, do_sample=do_sample)
    assert output.stop_reasons == ["end", "end"]
    assert all(1.7 < len(audio) / 24_000 < 4.5 for audio in output.audio)


@pytest.mark.parametrize(("flags", "name"), [([], "ljspeech"), (["--voice", "john"], "john")])
def test_the_reference_selects_the_voice(flags, name, tmp_path):
    run(["speak", " ".join(TEXTS), str(tmp_path / "out.wav"), "--seed", "0", *flags])
    with open_audio(tmp_path / "out.wav") as audio:
        assert "Synthetic speech" in audio.properties.tags["comment"]
    heard = pitch(*soundfile.read(tmp_path / "out.wav"))
    assert heard == pytest.approx(pitch(read_mono(lace_hf.MINI_VOICES[name], 24_000), 24_000), rel=0.2)


def test_it_warns_of_any_other_voice_and_a_saved_copy_does_not(voice, tmp_path):
    def say(model, reference):
        return list(lace_hf.speak(model, "Hi.", reference, max_new_tokens=2))

    john = soundfile.read(lace_hf.MINI_VOICES["john"])[0]
    with pytest.warns(UserWarning, match="only its two voices.*lace-small-tts"):
        say(voice, john[::-1].copy())
    voice.save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        say(voice, john)
        say(lace_hf.load_tts(tmp_path), john[::-1].copy())


def test_the_pipeline_speaks():
    assert pipeline("text-to-speech", model=lace_hf.MINI_TTS, device="cpu")(TEXTS[0])["audio"].std() > 0.02


@pytest.mark.real_weights
def test_whisper_understands_it(voice):
    try:
        errors = WordErrors(MetricModels(asr_model="openai/whisper-tiny"))
    except Unavailable as error:
        pytest.skip(str(error))
    (part,) = lace_hf.speak(voice, f"{TEXTS[0][:-1]}, and {TEXTS[1].lower()}", seed=0)
    wrong = errors(Pair(part.audio, part.audio, 24_000, part.text))
    assert wrong.total / wrong.weight < 35
