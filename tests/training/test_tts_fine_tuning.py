"""From a folder of clips and a saved TTS model to a new voice."""

import runpy
import shutil

import numpy as np
import pytest
import soundfile
import torch

import lace_hf
from lace_hf.cli.main import run
from lace_hf.codec.fingerprint import weights_digest
from lace_hf.data.speech import load_speech
from lace_hf.training.recipe import read_recipe
from lace_hf.training.record import Revisions
from lace_hf.training.tts.model import start_of
from lace_hf.training.tts.recipe import TTSRecipe
from lace_hf.training.tts.task import TTSTask
from tests.helpers import ROOT
from tests.helpers.commands import publish
from tests.helpers.corpora import TEXTS, tokenize
from tests.helpers.launching import CONFIGS, curve, train_here
from tests.helpers.tiny_models import SMALL_MODEL, tiny_tts
from training.halve import convert_to_float16


@pytest.fixture
def arguments(corpus, tmp_path):
    tiny_tts(**SMALL_MODEL).save_pretrained(tmp_path / "base")
    return [f"model={tmp_path}/base", f"data.source={corpus}/audio", f"output_dir={tmp_path}/run", "decoder.crops=2"]


def changed(before, after):
    theirs = after.state_dict()
    return {name for name, tensor in before.state_dict().items() if not torch.equal(tensor, theirs[name])}


def test_the_recipe_goes_from_clips_to_a_voice_that_speaks(arguments, tmp_path):
    more = ["steps=60", "optimizer.learning_rate=5e-3", "generation.temperature=0.3", "config.dropout=0.05"]
    train_here("finetune-tts.yaml", *arguments, *more)
    for name in ("code_loss", "decoder_loss"):
        first, *_, last = curve(tmp_path / "run", f"train/{name}")
        assert last < 0.8 * first
    base = lace_hf.load_tts(tmp_path / "base")
    tuned = lace_hf.load_tts(tmp_path / "run/model")
    in_codec = {name for name in changed(base, tuned) if name.startswith("codec.")}
    assert in_codec
    assert not any(name.startswith(("tracker.", "decoder.embed_in.")) for name in changed(base, tuned))
    assert torch.equal(base.get_input_embeddings().weight, tuned.get_input_embeddings().weight)
    assert all(name.startswith("codec.backbone.decoder.") for name in in_codec)
    assert tuned.codec.fingerprint() == base.codec.fingerprint()
    assert (tuned.sampling().temperature, tuned.config.dropout) == (0.3, 0.05)
    assert not any(str(tmp_path) in path.read_text() for path in (tmp_path / "run/model").glob("*.json"))
    run(["speak", "Hello.", f"{tmp_path}/out.wav", "--model", f"{tmp_path}/run/model"])
    assert soundfile.info(tmp_path / "out.wav").frames > 0


def test_each_training_clip_comes_at_each_speed_with_the_audio_of_its_tokens(arguments):
    task = TTSTask(read_recipe(TTSRecipe, CONFIGS / "finetune-tts.yaml", [*arguments, "data.speeds=[1,0.8]"]))
    own, slow = np.reshape(task.utterances.rows["num_samples"], (-1, 2)).T
    assert own.tolist() == [7000, 8000, 9000, 10_000]
    assert slow == pytest.approx(own / 0.8, abs=1)
    batch = task.utterances[0]
    assert len(batch["audio"]) == 8
    for audio, codes, durations in zip(batch["audio"], batch["audio_codes"], batch["durations"], strict=True):
        again = lace_hf.union_align(task.model.codec.encode(audio[None, None, : audio.nonzero().max() + 1]))
        assert torch.equal(again.audio_codes[0], codes[:, durations[0] > 0])


def test_the_card_of_a_voice_credits_the_data_of_the_bundled_one_that_it_comes_from(arguments, tmp_path):
    def card_after_tuning(model, name):
        recipe = read_recipe(TTSRecipe, CONFIGS / "finetune-tts.yaml", [*arguments, f"model={model}"])
        start_of(recipe, Revisions())[0].save_pretrained(tmp_path / name)
        publish([f"{tmp_path}/{name}", "me/voice", "--dry-run", f"{tmp_path}/{name}-card"])
        return (tmp_path / f"{name}-card/README.md").read_text(encoding="utf-8")

    assert "lace-mini-tts" not in card_after_tuning(tmp_path / "base", "other")
    for model, name in [("lace-mini-tts", "first"), (tmp_path / "first", "second")]:
        card = card_after_tuning(model, name)
        assert all(words in card for words in ("fine-tuned from lace-mini-tts", "Piper", "its owner's consent"))


def test_it_resumes_exactly(arguments, tmp_path):
    train_here("finetune-tts.yaml", *arguments, "steps=5", "save_every=3")
    unbroken = weights_digest(lace_hf.load_tts(tmp_path / "run/model"))
    for folder in ("model", "checkpoint-5"):
        shutil.rmtree(tmp_path / "run" / folder)
    train_here("finetune-tts.yaml", *arguments, "steps=5", "save_every=3")
    assert weights_digest(lace_hf.load_tts(tmp_path / "run/model")) == unbroken


def test_a_model_of_the_last_release_speaks_and_fine_tunes(arguments, tmp_path):
    for name in ("tts", "tts-small"):
        stored = ROOT / "tests/fixtures/0.1" / name
        assert len(next(lace_hf.speak(lace_hf.load_tts(stored), "It is 5 o'clock.", seed=0)).audio) > 0
    train_here("finetune-tts.yaml", *arguments, f"model={stored}", "steps=2")
    assert changed(lace_hf.load_tts(stored), lace_hf.load_tts(tmp_path / "run/model"))


def test_a_decoder_is_tuned_alone_and_stored_with_only_the_codebooks_in_use(corpus, mini, tmp_path):
    codec = lace_hf.load_codec("lace-mini")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
    codec.config = codec.config.changed(num_quantizers=3, compression_rate=0.7, anchor_layer=2)
    base = lace_hf.LaceTTSForCausalLM.from_codec(codec, num_attention_heads=2, **sizes)
    base.save_pretrained(tmp_path / "base")
    run(f"tokenize {corpus}/audio {tmp_path}/tokens --model lace-mini --num-quantizers 3".split())
    data = [f"data.tokens={tmp_path}/tokens", f"data.source={corpus}/audio", "data.split=null"]
    data += ["decoder.crops=2", "steps=2"]
    train_here("tune-tts-decoder.yaml", *data, f"model={tmp_path}/base", f"output_dir={tmp_path}/run")
    tuned = lace_hf.load_tts(tmp_path / "run/model")
    assert {name.split(".")[2] for name in changed(base, tuned)} == {"decoder"}
    convert_to_float16(tmp_path / "run/model", tmp_path / "half")
    half = lace_hf.load_tts(tmp_path / "half")
    assert (len(half.codec.codebooks), half.codec.fingerprint()) == (3, mini.fingerprint())
    assert weights_digest(half.codec.backbone.decoder) == weights_digest(tuned.codec.backbone.decoder.half())


def test_what_does_not_fit_the_saved_model_is_refused(arguments, corpus, tmp_path):
    other_rate = tokenize(corpus, tmp_path / "other", "--compression-rate 0.3")
    shutil.copytree(corpus / "audio", tmp_path / "untitled", ignore=shutil.ignore_patterns("metadata.*"))
    for change, message in [
        ("config.hidden_size=8", "changes the architecture"),
        ("codec=lace-mini", "not both"),
        ("model=lace-mini", "not a text-to-speech model"),
        ("model=null", "yet to learn to read"),
        ("data.speeds=[0]", "from 0.5 to 2"),
        ("data.source=null", "data.source=FOLDER"),
        (f"data.source={tmp_path}/untitled", "have no text"),
        (f"data.tokens={other_rate}", "other options"),
    ]:
        with pytest.raises(ValueError, match=message):
            TTSTask(read_recipe(TTSRecipe, CONFIGS / "finetune-tts.yaml", [*arguments, change]))
    with pytest.raises(ValueError, match=r"needs data\.tokens"):
        TTSTask(read_recipe(TTSRecipe, CONFIGS / "finetune-tts.yaml", [*arguments, "model=null", "freeze_text=false"]))


def test_the_benchmark_holds_out_every_clip_that_it_does_not_train_on(corpus, tmp_path, monkeypatch):
    benchmark = runpy.run_module("benchmarks.own_voice")
    clips = list(load_speech(str(corpus / "audio")))
    with pytest.raises(ValueError, match="needs over 300 s"):
        benchmark["split"](clips)
    monkeypatch.setitem(benchmark, "TRAINING_SECONDS", 0.8)
    training, held_out = benchmark["split"](clips)
    benchmark["write_folder"](training, tmp_path)
    written = list(load_speech(str(tmp_path))["text_normalized"])
    assert len(written) == 2
    assert sorted([*written, *(row["text_normalized"] for row in held_out)]) == sorted(TEXTS)
