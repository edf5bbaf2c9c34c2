import json
import time

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModel

from lace_hf import load_codec
from lace_hf.quantization.paper import TABLE_1_ROWS
from training.codec.recipe import CodecRecipe
from training.codec.task import CodecTask
from training.loop.optimizers import learning_rate
from training.loop.recipe import read_recipe
from training.loop.trainer import train

from .each_process import learn_once
from .helpers import ROOT, TINY, tiny_codec
from .launching import curve, launch, launched, tracked
from .published import espnet_discriminator, espnet_generator, pack_espnet, transformers_codec

SCRIPT = "training/train_codec.py"
CONFIGS = ROOT / "training/configs"


@pytest.fixture
def small(tmp_path, openslr):
    """Overrides that shrink any recipe."""
    return [
        f"output_dir={tmp_path / 'run'}",
        f"data.source={openslr}",
        *("data.batch_size=2", "data.seconds=0.2", "data.workers=0"),
        *("data.validation_clips=2", "data.validation_speakers=[]"),
        *("discriminator.width=0.03", "discriminator.warmup_steps=2", "log_every=1", "optimizer.warmup_steps=0"),
    ]


def from_scratch(backbone="spectral"):
    fields = {"backbone_type": backbone, "num_codebooks": 4, "num_quantizers": 4, "codebook_size": 32, **TINY[backbone]}
    return ["model=null", f"config={json.dumps(fields)}"]


def saved(tmp_path, name):
    """A folder laid out like a published codec."""
    if "/" in name:
        transformers_codec(name, tmp_path / "source")
        return tmp_path / "source"
    return pack_espnet(tmp_path / "source", name, espnet_generator(name).state_dict())


@pytest.mark.launch
@pytest.mark.parametrize(
    ("recipe", "source", "extra"),
    [
        ("lace-dac", "dac", []),
        ("lace-dac", "descript/dac_44khz", ["accumulation=2", "steps=12"]),
        ("lace-encodec", "facebook/encodec_24khz", ["mixed_precision=bf16"]),
        ("lace-soundstream", "soundstream", ["data.streaming=true", "table_row=cosine+lace"]),
    ],
)
def test_fine_tuning_lowers_the_loss(recipe, source, extra, small, tmp_path):
    folder = saved(tmp_path, source)
    settings = [f"model={folder}", "steps=20", "validate_every=4", "optimizer.learning_rate=2e-3", *extra]
    assert "warms up for 2 steps" in launch(SCRIPT, CONFIGS / f"{recipe}.yaml", *small, *settings)
    run = tmp_path / "run"
    mel = curve(run, "validation/mel_loss")
    assert mel[-1] < 0.9 * mel[0]
    assert tracked(run).Scalars("train/discriminator_loss")[0].step == 1
    assert tracked(run).Scalars("train/adversarial_loss")[0].step == 3
    assert "decoded/0" in tracked(run).Tags()["audio"]
    before, after = load_codec(folder).state_dict(), AutoModel.from_pretrained(run / "model")
    assert [name for name, tensor in after.state_dict().items() if torch.equal(tensor, before[name])] == []
    assert (after.config.threshold is None) == (after.config.segmenter == "dp")
    assert not any(str(tmp_path) in path.read_text() for path in (run / "model").glob("*.json"))


@pytest.mark.launch
def test_the_mini_recipe_learns_from_scratch(small, tmp_path):
    launch(SCRIPT, CONFIGS / "lace-mini.yaml", *small, *from_scratch(), "steps=60", "validate_every=5")
    losses = curve(tmp_path / "run", "validation/reconstruction_loss")
    assert losses[-1] < 0.7 * losses[0]
    assert all(len(layer.embed.unique(dim=0)) == 32 for layer in load_codec(tmp_path / "run/model").codebooks)


@pytest.mark.launch
def test_two_processes_stay_identical(small, tmp_path):
    # Fresh codebooks are dead, so codes are revived throughout, while each process draws a depth of its own.
    settings = [*from_scratch("seanet"), "steps=10", "accumulation=2", "save_every=4", "draw.depths=[1,2,4]"]
    launch("tests/each_process.py", CONFIGS / "lace-encodec.yaml", *small, *settings, processes=2)
    first, second = (torch.load(tmp_path / f"run/process-{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert len(first["task"]["codec.backbone.codebooks.3.embed"].unique(dim=0)) == 32
    torch.testing.assert_close(first["halves"], learn_once(slice(None)))


@pytest.mark.launch
@pytest.mark.parametrize(("recipe", "backbone"), [("lace-encodec", "seanet"), ("lace-mini", "spectral")])
def test_a_killed_run_resumes_into_the_unbroken_one(recipe, backbone, small, tmp_path):
    arguments = [SCRIPT, CONFIGS / f"{recipe}.yaml", *small, *from_scratch(backbone), "steps=24", "save_every=4"]
    launch(*arguments, f"output_dir={tmp_path / 'unbroken'}")
    with launched(*arguments, "keep_checkpoints=9") as process:
        while not (tmp_path / "run/checkpoint-8").exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)
    assert not (tmp_path / "run/checkpoint-24").exists()
    assert "Resuming from" in launch(*arguments)
    resumed, unbroken = (load_file(tmp_path / name / "checkpoint-24/model.safetensors") for name in ("run", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@pytest.mark.launch
def test_the_first_steps_leave_pretrained_codebooks_nearly_unchanged(small, tmp_path):
    source = saved(tmp_path, "encodec")
    launch(SCRIPT, CONFIGS / "lace-encodec.yaml", *small, f"model={source}", "steps=3")
    for before, after in zip(load_codec(source).codebooks, load_codec(tmp_path / "run/model").codebooks, strict=True):
        moves = (after.embed - before.embed).norm(dim=-1)
        assert 0 < moves.mean() < 0.05 * torch.pdist(before.embed).mean()
        assert after.usage.min() > 0.9, "no code may have been declared dead and replaced"


@pytest.mark.launch
def test_a_non_finite_loss_never_reaches_a_checkpoint(small, tmp_path):
    # The learning rate grows tenfold at each step, until the network overflows.
    settings = [*from_scratch("dac"), "steps=60", "save_every=1", "keep_checkpoints=99", "optimizer.decay=10"]
    printed = launch(SCRIPT, CONFIGS / "lace-dac.yaml", *small, *settings, succeeds=False)
    assert "train_codec: error: The loss or its gradients were not finite for 25 steps in a row" in printed
    checkpoints = list((tmp_path / "run").glob("checkpoint-*"))
    assert 1 <= len(checkpoints) == len(curve(tmp_path / "run", "train/loss"))
    assert all(
        tensor.isfinite().all() for each in checkpoints for tensor in load_file(each / "model.safetensors").values()
    )
    assert not (tmp_path / "run/model").exists()


def test_a_run_does_not_take_over_a_folder(small, tmp_path):
    def run(*changes):
        recipe = read_recipe(CodecRecipe, CONFIGS / "lace-mini.yaml", [*small, *from_scratch(), "steps=1", *changes])
        return train(recipe, lambda: CodecTask(recipe))

    (run() / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"other settings \(data.batch_size\)"):
        run("data.batch_size=3")
    with pytest.raises(FileExistsError, match="holds no run"):
        run(f"output_dir={tmp_path}")
    assert json.loads((run("steps=2") / "training.json").read_text())["steps"] == 2
    assert (tmp_path / "run/model/notes.txt").exists()


def test_a_published_discriminator_that_fits_is_used(small, tmp_path):
    source = pack_espnet(
        tmp_path / "source", "encodec", espnet_generator("encodec").state_dict(), espnet_discriminator("encodec")
    )
    recipe = read_recipe(
        CodecRecipe, CONFIGS / "lace-encodec.yaml", [*small, f"model={source}", "discriminator.width=1"]
    )
    assert CodecTask(recipe).adversary.warmup_steps == 0


@pytest.mark.parametrize("name", ["lace-dac", "lace-encodec", "lace-soundstream"])
def test_the_recipes_carry_the_papers_settings(name):
    recipe = read_recipe(CodecRecipe, CONFIGS / f"{name}.yaml", [])
    rates = [learning_rate(recipe.optimizer, step, recipe.steps) for step in (0, 1000, 79_999)]
    assert rates == pytest.approx([1e-4, 1e-4 * 0.9998**1000, 1e-5])
    assert (recipe.steps, recipe.optimizer.name, recipe.table_row) == (80_000, "adam", "dp+lace")
    assert recipe.discriminator.name in recipe.model


@pytest.mark.parametrize("row", TABLE_1_ROWS)
def test_one_option_makes_a_row_of_table_1(row, small, tmp_path):
    tiny_codec("seanet", num_quantizers=2).save_pretrained(tmp_path / "source")
    recipe = read_recipe(
        CodecRecipe, CONFIGS / "lace-dac.yaml", [*small, f"model={tmp_path / 'source'}", f"table_row={row}"]
    )
    task = CodecTask(recipe).train()
    task(next(task.batches(0, 0, 1)), step=2)["loss"].backward()
    task.export(tmp_path / "model")
    options = load_codec(tmp_path / "model").config.options()
    assert (options.segmenter, options.layerwise, options.num_quantizers) == (row.split("+")[0], "+lace" in row, 4)
    assert 75 * options.compression_rate == pytest.approx(22.5 if options.layerwise else 27)
    assert (options.threshold is None) == row.startswith("dp")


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
        ("draw.rates=[0.5]", "must be a range"),
    ],
)
def test_a_bad_recipe_is_refused(override, message, small):
    with pytest.raises(ValueError, match=message):
        CodecTask(read_recipe(CodecRecipe, CONFIGS / "lace-dac.yaml", [*small, "model=lace-mini", override]))


def test_a_recipe_as_windows_saves_it(tmp_path):
    settings = {"output_dir": "runs/é", "steps": 3, "losses": {"mel_loss": 1}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True), "utf-8-sig", newline="\r\n")
    assert read_recipe(CodecRecipe, tmp_path / "a.yaml", []).output_dir == "runs/é"
