from dataclasses import replace

import pytest
import yaml

from lace_hf import LaceCodecConfig
from lace_hf.training.codec.model import build_codec
from lace_hf.training.codec.recipe import CodecRecipe
from lace_hf.training.codec.task import CodecTask
from lace_hf.training.recipe import read_recipe
from lace_hf.training.record import SUMMARY, Revisions
from lace_hf.training.trainer import learning_rate
from tests.helpers.launching import CONFIGS, small_codec_run
from tests.helpers.subprocesses import run_python


@pytest.mark.parametrize("name", ["lace-dac", "lace-encodec", "lace-soundstream"])
def test_the_recipes_carry_the_papers_settings(name):
    recipe = read_recipe(CodecRecipe, CONFIGS / f"{name}.yaml", ["output_dir=none-yet"])
    rates = [learning_rate(recipe.optimizer, step, recipe.steps) for step in (0, 1000, 79_999)]
    assert rates == pytest.approx([1e-4, 1e-4 * 0.9998**1000, 1e-5])
    assert (recipe.steps, recipe.optimizer.name, recipe.table_row) == (80_000, "adam", "dp+lace")
    assert (recipe.optimizer.max_grad_norm, recipe.discriminator.skip) == (1, 0.3)
    assert recipe.discriminator.name in recipe.model


@pytest.mark.parametrize("table_row", ["null", "dp+lace"])
@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("threshold=2", (None, 2, None, 12)),
        ("bandwidth=3", (None, None, 3, 24)),
        ("threshold=null", (1, None, None, 12)),
    ],
)
def test_a_later_control_replaces_an_inherited_one(table_row, override, expected, tmp_path):
    overrides = [f"output_dir={tmp_path}", "model=lace-mini", f"table_row={table_row}", f"config.{override}"]
    config = build_codec(read_recipe(CodecRecipe, "lace-mini-plain", overrides), Revisions()).config
    assert (config.compression_rate, config.threshold, config.bandwidth, config.num_quantizers) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=3", "Did you mean: 'steps'"),
        ("steps=many", "could not be converted"),
        ("steps", "key=value"),
        ("losses.mel_los=1", "Did you mean mel_loss"),
        ("config.segmentor=dp", "Did you mean segmenter"),
        ("config.segmenter=DP", "segmenter .*dp"),
        ("config.compression_rate='0.5'", "compression_rate"),
        ("optimizer.learnig_rate=1", "Did you mean.*learning_rate"),
        ("table_row=dp-lace", r"Did you mean dp\+lace"),
        ("discriminator.name=null", "needs a discriminator"),
        ("config.latent_size=64", "changes the architecture"),
        ("mixed_precision=fp61", "Did you mean fp16"),
        ("draw.rates=[0.5]", "must be a range"),
    ],
)
def test_a_bad_recipe_is_refused(override, message, openslr, tmp_path):
    small = small_codec_run(openslr, tmp_path)
    with pytest.raises(ValueError, match=message):
        CodecTask(read_recipe(CodecRecipe, CONFIGS / "lace-dac.yaml", [*small, "model=lace-mini", override]))


def test_a_bundled_recipe_is_found_by_name_also_as_a_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("base: lace-dac")
    expected = read_recipe(CodecRecipe, CONFIGS / "lace-dac.yaml", [])
    assert read_recipe(CodecRecipe, "lace-dac", []) == read_recipe(CodecRecipe, "mine.yaml", []) == expected
    with pytest.raises(FileNotFoundError):
        read_recipe(CodecRecipe, "elsewhere/lace-dac.yaml", [])


def test_a_recipe_as_windows_saves_it(tmp_path):
    settings = {"output_dir": "runs/é", "steps": 3, "losses": {"mel_loss": 1}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True), "utf-8-sig", newline="\r\n")
    assert read_recipe(CodecRecipe, tmp_path / "a.yaml", []).output_dir == "runs/é"


def test_a_field_of_text_gets_what_was_written(tmp_path):
    lines = ["mixed_precision: no", "output_dir: 1.10", "data.validation_speakers: [0337, 19_198]", "log_with: null"]
    (tmp_path / "a.yaml").write_text(
        "\n".join([f"base: {CONFIGS}/lace-dac.yaml", *lines]).replace("data.", "data:\n  ")
    )
    overrides = [line.replace(": ", "=") for line in lines]
    for arguments in [(tmp_path / "a.yaml", []), (CONFIGS / "lace-dac.yaml", overrides)]:
        recipe = read_recipe(CodecRecipe, *arguments)
        assert (recipe.mixed_precision, recipe.output_dir, recipe.log_with) == ("no", "1.10", None)
        assert recipe.data.validation_speakers == ["0337", "19_198"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("base: a.yaml", "its own base"), ("- steps", "must be a mapping"), ("steps: 1\nsteps: 2", "duplicate key")],
)
def test_a_bad_file_is_refused(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_recipe(CodecRecipe, tmp_path / "a.yaml", [])


@pytest.mark.parametrize("script", ["train_codec", "train_tts"])
def test_torch_is_told_before_its_import_to_run_on_the_cpu_what_a_macs_gpu_lacks(script, monkeypatch):
    monkeypatch.delenv("PYTORCH_ENABLE_MPS_FALLBACK", raising=False)
    program = f"""
import os, runpy, sys
def watch(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK"), flush=True)
        os._exit(0)
sys.addaudithook(watch)
runpy.run_path("training/{script}.py", run_name="__main__")
"""
    assert run_python("-c", program).stdout == "1\n"


def test_a_resumed_run_keeps_what_0_2_meant_by_a_bandwidth_with_a_threshold(tmp_path):
    fields = {"bandwidth": 3, "threshold": 0.2}
    stored = LaceCodecConfig(**fields, vbr=False)
    stored.save_pretrained(model := tmp_path / "checkpoint-2/model")
    (model / SUMMARY).write_text('{"steps": 2}')
    recipe = read_recipe(CodecRecipe, "lace-mini-plain", [f"output_dir={tmp_path}", "table_row=null"])
    options = build_codec(replace(recipe, config=fields), Revisions()).config.options()
    assert options == stored.options()
    assert (options.vbr, options.rate_control, options.initial_penalty) == (False, "search", 0.2)
