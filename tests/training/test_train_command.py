"""`lace train`: finding a recipe and its kind, and rehearsing a run."""

import re
from unittest.mock import Mock

import pytest
import torch

import lace_hf
from lace_hf.cli.main import run
from lace_hf.training import catalog
from lace_hf.training.rehearsal import Needs
from tests.helpers.language_models import tiny_lm
from tests.helpers.launching import CONFIGS, fresh_accelerator, from_scratch, small_codec_run
from tests.helpers.stand_in_hub import serving
from tests.helpers.subprocesses import run_python


@pytest.fixture
def lace_train(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.chdir(tmp_path)

    def train(*arguments):
        with fresh_accelerator():
            run(["train", *arguments])
        return capsys.readouterr().out

    return train


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_alone_it_lists_every_recipe_with_its_kind(lace_train):
    listed = dict(re.findall(r"^(\S+) +(codec|TTS) +\w", lace_train(), re.MULTILINE))
    assert listed == {path.stem: "TTS" if "tts" in path.stem else "codec" for path in CONFIGS.glob("*.yaml")}


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", ["lace-dacc"], "Did you mean lace-dac"),
        ("", ["--check"], "Name the recipe"),
        ("{steps: 1, output_dir: run, data: {batch_size: 2}}", ["mine.yaml"], "needs losses"),
        ("{steps: 1, output_dir: run}", ["mine.yaml"], "needs data.tokens"),
        ("base: lace-dac", ["mine.yaml", "--check", "data.tokens=a"], "Key 'tokens' not in 'CropRecipe'"),
        ("{base: lace-dac, data.batch_size: 2}", ["mine.yaml"], "as nested mappings"),
        ("", ["lace-dac", "log_with=nowhere"], "not a tracker"),
        ("", ["lace-dac", "optimizer.cooldown=2"], "from 0 to 1"),
        ("", ["lace-mimi", "discriminator.name=dac"], "would not learn from its discriminator"),
        ("", ["finetune-tts", "data.source=.", "config.text_dropout=0", "generation.guidance_scale=2"], "text_dropout"),
        ("[", ["mine.yaml"], "Bad recipe"),
        ("", ["finetune-tts", "data.source=.", "config.decoder=a/b"], "has its own decoder"),
    ],
)
def test_a_bad_recipe_gets_the_error_of_its_kind(lace_train, tmp_path, text, arguments, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        lace_train(*arguments)


def test_a_voice_starts_from_a_language_model_and_resumes(lace_train, corpus, tmp_path):
    tiny_lm().save_pretrained(tmp_path / "text")
    recipe = ["tts", f"data.tokens={corpus}/tokens", f"codec={corpus}/codec", "config.decoder=text", "data.workers=0"]
    lace_train(*recipe, "steps=1")
    assert "Resuming" in lace_train(*recipe, "steps=2")
    layers = (each.layers.state_dict() for each in (lace_hf.load_tts("runs/tts/model").decoder, tiny_lm().model))
    torch.testing.assert_close(*layers, atol=1e-5, rtol=0)
    assert "for 39,998 more steps" in lace_train(*recipe, "--check")
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["tts"]


def test_a_check_keeps_nothing_and_foretells_the_size_of_the_run(lace_train, corpus, tmp_path, monkeypatch):
    recipe = ["lace-dac", *from_scratch(), *small_codec_run(corpus / "audio", "a/run"), "steps=2", "save_every=1"]
    printed = lace_train(*recipe, "--check")
    assert ("Resuming" in printed, list(tmp_path.iterdir())) == (True, [])
    assert 0.1 < float(re.search(r"Memory: ([\d.]+) GB", printed)[1]) < 50
    lace_train(*recipe, "log_with=null")
    size, unit = re.search(r"Disk: ([\d.]+) ([kM])B", printed).groups()
    assert float(size) * {"k": 1e3, "M": 1e6}[unit] == pytest.approx(size_of(tmp_path / "a/run"), rel=0.02)
    with pytest.raises(SystemExit, match="holds a run with other settings"):
        lace_train(*recipe, "seed=1", "--check")
    monkeypatch.setattr("shutil.disk_usage", lambda _: Mock(free=1000))
    with pytest.raises(SystemExit, match=r"where 1\.00 kB are free"):
        lace_train(*recipe, "output_dir=b", "--check")


def test_a_check_takes_the_costliest_step_and_says_what_to_do_if_it_does_not_fit(lace_train, corpus, monkeypatch):
    def overflow(decoded, real):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("lace_hf.training.codec.adversary.feature_matching", overflow)
    recipe = ["lace-dac", *from_scratch(), *small_codec_run(corpus / "audio", "run"), "discriminator.warmup_steps=99"]
    with pytest.raises(SystemExit, match=r"Halve data\.batch_size"):
        lace_train(*recipe, "--check")


def test_the_time_and_the_disk_of_a_long_run():
    needs = Needs(step=0.5, validation=10, save=4, checkpoint=30, model=10, download=0, memory=0, gpu_memory=0)
    recipe = catalog.read("lace-dac", [])
    assert (needs.seconds(recipe, 0), needs.seconds(recipe, 78_000), needs.disk(recipe)) == (40_560, 1014, 90)


def test_a_check_on_two_processes_does_not_download_the_corpus(parquet, tmp_path):
    recipe = ["lace-dac", *from_scratch(), *small_codec_run("a/speech", tmp_path / "run"), "--check"]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    with serving() as hub:
        hub.add("a/speech", parquet)
        environment = hub.environment(tmp_path / "home") | {"ACCELERATE_USE_CPU": "true"}
        printed = run_python(*launcher, "-m", "lace_hf", "train", *recipe, **environment).stdout
    size = sum(path.stat().st_size for path in parquet.glob("data/train*/*"))
    assert (printed.count("with 2 processes on cpu"), f"Download: {size / 1000:.0f} kB" in printed) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert not list(tmp_path.rglob("*.parquet"))
