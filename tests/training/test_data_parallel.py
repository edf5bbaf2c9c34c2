"""Every recipe, shrunk, on two CPU processes. They share one launch, as starting it takes longer than a run."""

import json

import pytest
import torch
import yaml

from lace_hf.data.token_sets import tokenize_corpus
from lace_hf.training.codec.recipe import CodecRecipe
from lace_hf.training.recipe import read_recipe
from lace_hf.training.tts.recipe import TTSRecipe
from tests.helpers.launching import CONFIGS, launch, small_codec_run
from tests.helpers.tiny_models import SMALL_MODEL, TINY, tiny_codec, tiny_tts

pytestmark = pytest.mark.launch

# A file with no folder to write to is only a base for others.
RUNS = {
    path.stem: [path]
    for path in sorted(CONFIGS.glob("*.yaml"))
    if yaml.safe_load(path.read_bytes()).keys() & {"output_dir", "base"}
}
RUNS["mimi-with-thawed-codebooks"] = [CONFIGS / "lace-mimi.yaml", "freeze=[encoder]"]
RUNS["codebooks-that-learn-by-gradient"] = [CONFIGS / "lace-dac.yaml", "model=descript/dac", "draw.every_layer=false"]
SMALL_TTS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def shrink_codec(path, changes, corpus, folder):
    """Overrides for narrow layers. All 32 codebooks stay, and so do the recipe's own depths."""
    recipe = read_recipe(CodecRecipe, path, [*changes, f"output_dir={folder}/run", "data.source=any"])
    overrides = [*small_codec_run(corpus / "audio", folder / "run"), "discriminator.warmup_steps=1"]
    owner = (recipe.model or "").partition("/")[0]
    backbone = {"espnet": "seanet", "kyutai": "mimi", "descript": "dac"}.get(owner, "spectral")
    sizes = {"num_codebooks": 32, "codebook_size": 16, **TINY[backbone]}
    if backbone == "spectral":
        overrides.append(f"config={json.dumps(sizes)}")
        sizes["backbone_config"] = recipe.config.get("backbone_config", {}) | sizes["backbone_config"]
    tiny_codec(backbone, **sizes).save_pretrained(folder / "start")
    return overrides + [f"{key}={folder}/start" for key in ("model", "grow_from") if getattr(recipe, key)]


def shrink_tts(path, changes, corpus, folder):
    """Overrides for a narrow model, on tokens with the options that the recipe asks for."""
    overrides = [f"output_dir={folder}/run", f"data.source={corpus}/audio", "data.split=null"]
    recipe = read_recipe(TTSRecipe, path, [*changes, *overrides])
    overrides += ["data.workers=0", "data.batch_positions=500", "data.default_speaker=null", "grow_from=null"]
    if recipe.model:
        tiny_tts(**SMALL_MODEL).save_pretrained(folder / "start")
        return [*overrides, f"model={folder}/start", "decoder.crops=2"]
    codec = tiny_codec(num_codebooks=recipe.token_options.get("num_quantizers", 4))
    codec.save_pretrained(folder / "codec")
    tokenize_corpus(corpus / "audio", folder / "tokens", codec, **recipe.token_options)
    return [*overrides, f"codec={folder}/codec", f"data.tokens={folder}/tokens", f"config={json.dumps(SMALL_TTS)}"]


def test_each_recipe_ends_with_the_same_weights_on_processes_that_sample_different_depths(corpus, tmp_path):
    plan = []
    for name, (path, *changes) in RUNS.items():
        shrink = shrink_tts if "tts" in path.name else shrink_codec
        plan.append([str(path), *changes, *shrink(path, changes, corpus, tmp_path / name), "steps=4", "log_with=null"])
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    printed = launch("tests/helpers/train_recipes.py", tmp_path / "plan.json", processes=2)
    assert "FutureWarning" not in printed
    assert "skipped" not in printed

    for name, (path, *_) in RUNS.items():
        first, second = (torch.load(tmp_path / name / f"run/process-{rank}.pt") for rank in (0, 1))
        assert [key for key, tensor in first["after"].items() if not tensor.equal(second["after"][key])] == [], name
        changed = [key for key, tensor in first["after"].items() if not tensor.equal(first["before"][key])]
        assert changed, name
        if "tts" not in path.name:
            assert first["depths"] != second["depths"], name
            deepest = max(first["depths"] + second["depths"]) - 1
            assert any(f"codebooks.{deepest}." in key for key in changed) == (name != "lace-mimi"), name
