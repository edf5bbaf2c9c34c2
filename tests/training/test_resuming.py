"""A run resumes: from the last release, with a GPU's layout of memory, in float16, and on CUDA where there is one."""

import shutil
from dataclasses import asdict

import pytest
import torch
import yaml
from accelerate import Accelerator
from safetensors.torch import load_file, save_file

from lace_hf.training.codec.recipe import CodecRecipe
from lace_hf.training.recipe import read_recipe
from lace_hf.training.record import checkpoint_steps, contradictions
from lace_hf.training.tts.recipe import TTSRecipe
from lace_hf.tts.loading import load_model
from tests.helpers.corpora import tokenize
from tests.helpers.launching import CONFIGS, curve, from_scratch, launch, launched, small_codec_run, train_here
from tests.helpers.stored_runs import COMMANDS, STORED, learned, weights
from tests.helpers.tiny_models import tiny_codec


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return tmp_path / "stored"


@pytest.fixture
def _as_cudnn(monkeypatch):
    """When a model moves to a GPU, cuDNN makes each LSTM's weights views of one buffer."""
    prepare = Accelerator.prepare

    def flatten_and_prepare(accelerator, task, *optimizers):
        for lstm in (module for module in task.modules() if isinstance(module, torch.nn.LSTM)):
            vector = torch.nn.utils.parameters_to_vector(lstm.parameters()).detach()
            torch.nn.utils.vector_to_parameters(vector, lstm.parameters())
            assert len({weight.untyped_storage().data_ptr() for weight in lstm.parameters()}) == 1
        return prepare(accelerator, task, *optimizers)

    monkeypatch.setattr(Accelerator, "prepare", flatten_and_prepare)


@pytest.mark.usefixtures("_as_cudnn")
@pytest.mark.parametrize("written_on", ["cpu", "gpu"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_of_the_last_release_ends_where_that_release_ended(name, written_on, stored):
    start = weights(STORED / name, 2)
    if written_on == "gpu":
        kept = {key: tensor for key, tensor in start.items() if "lstm" not in key or key.endswith("weight_ih_l0")}
        assert len(kept) < len(start)
        save_file(kept, stored / name / "checkpoint-2/model.safetensors")
    train_here(*COMMANDS[name])
    found = weights(stored / name, 5)
    expected = load_file(STORED / f"{name}-finished.safetensors")
    assert found.keys() == expected.keys()
    missed, moved = ((learned(each) - learned(expected)).norm() for each in (found, start))
    assert missed < 0.02 * moved


@pytest.mark.parametrize("record", sorted((STORED / "records").iterdir()), ids=lambda path: path.stem)
def test_each_recipe_of_the_last_release_resumes_as_recorded(record, stored):
    """Whoever changes a value in one of these recipes must list its key under `revised`."""
    (stored / "codec").rename("run")
    shutil.copy(record, "run/recipe.yaml")
    schema, data = (TTSRecipe, "data.tokens=tokens") if "tts" in record.name else (CodecRecipe, "data.source=speech")
    recipe = read_recipe(schema, CONFIGS / record.name, ["output_dir=run", data])
    assert contradictions(recipe) == []
    assert yaml.safe_load(record.read_text())["optimizer"].items() <= asdict(recipe.optimizer).items()


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("optimizer: {max_grad_norm: 1.0}", "optimizer.max_grad_norm"),
        ("discriminator: {skip: 0.3}", "discriminator.skip"),
        ("optimizer: {learning_rate: 0.1}", "optimizer.learning_rate"),
        ("config: {max_duration: 2}", "config.max_duration"),
    ],
)
def test_a_users_own_change_is_refused_as_an_override_and_in_a_file(change, key, stored):
    recipe, *overrides = COMMANDS["codec"]
    (stored / "mine.yaml").write_text(f"base: {CONFIGS / recipe}\n{change}")
    for command in [(stored / "mine.yaml", *overrides), (recipe, *overrides, change.replace(": ", "=", 1))]:
        with pytest.raises(SystemExit, match=rf"other settings \({key}\)"):
            train_here(*command)


def test_a_key_that_the_record_lacks_had_its_default(stored):
    recipe, *overrides = COMMANDS["codec"]
    record = yaml.safe_load((stored / "codec/recipe.yaml").read_text())
    del record["draw"], record["data"]["tilt"], record["discriminator"]["skip"]
    (stored / "codec/recipe.yaml").write_text(yaml.safe_dump(record))
    for changes, expected in [([], []), (["data.tilt=[0,1]"], ["data.tilt"])]:
        resumed = read_recipe(CodecRecipe, CONFIGS / recipe, overrides + changes)
        assert (contradictions(resumed), resumed.discriminator.skip) == (expected, 0)


@pytest.fixture
def tiny_run(request, corpus, openslr, tmp_path):
    """A recipe with overrides, for a tiny model in tmp_path/run. All but lace-mini's have LSTMs."""
    name = request.param
    run = tmp_path / "run"
    if "tts" not in name:
        backbone = "spectral" if "mini" in name else "seanet"
        return [CONFIGS / f"{name}.yaml", *small_codec_run(openslr, run), *from_scratch(backbone)]
    tiny_codec("seanet").save_pretrained(tmp_path / "codec")
    tokens = tokenize(corpus, tmp_path / "tokens", f"--model {tmp_path}/codec")
    sizes = "config={hidden_size: 32, num_hidden_layers: 1, num_attention_heads: 2, intermediate_size: 32}"
    data = [f"codec={tmp_path}/codec", f"data.tokens={tokens}", f"data.validation_tokens={tokens}", "data.workers=0"]
    return [CONFIGS / f"{name}.yaml", f"output_dir={run}", *data, sizes, "log_every=1", "data.validation_clips=1"]


def assert_resumes_exactly(arguments, run, first, last):
    arguments = [*arguments, f"steps={last}", f"save_every={first}"]
    train_here(*arguments)
    shutil.rmtree(run / "model")
    unbroken = (run / f"checkpoint-{last}").rename(run.parent / "unbroken")
    assert checkpoint_steps(run) == [first]
    train_here(*arguments)
    for name in ("model.safetensors", "model/model.safetensors"):
        resumed = load_file(run / f"checkpoint-{last}" / name)
        torch.testing.assert_close(resumed, load_file(unbroken / name), atol=0, rtol=0)
    exported = load_model(run / "model").state_dict()
    saved = {key.partition(".")[2]: tensor for key, tensor in weights(run, last).items()}
    torch.testing.assert_close(dict(exported), {key: saved[key] for key in exported}, atol=0, rtol=0)
    return unbroken


@pytest.mark.usefixtures("_as_cudnn")
@pytest.mark.parametrize(
    "tiny_run", ["lace-dac", "lace-encodec", "lace-soundstream", "lace-mini", "tts"], indirect=True
)
def test_a_resumed_run_equals_the_unbroken_one(tiny_run, tmp_path):
    assert_resumes_exactly(tiny_run, tmp_path / "run", first=3, last=5)


@pytest.mark.parametrize("tiny_run", ["lace-encodec", "tts"], indirect=True)
def test_float16_finds_its_loss_scale_and_resumes_with_it(tiny_run, tmp_path, monkeypatch, capsys):
    """Accelerate turns float16 on only for a GPU. Torch's autocast and its scaler work on a CPU too."""

    class InFloat16(Accelerator):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.native_amp = True
            self.scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2**-12, growth_interval=2)

    monkeypatch.setattr("lace_hf.training.trainer.Accelerator", InFloat16)
    run = tmp_path / "run"
    unbroken = assert_resumes_exactly([*tiny_run, "mixed_precision=fp16"], run, first=5, last=8)
    assert "step 1: skipped" in capsys.readouterr().out
    scaler = torch.load(run / "checkpoint-8/scaler.pt")
    assert scaler == torch.load(unbroken / "scaler.pt")
    assert scaler["scale"] < 2**20
    # Steps were taken, and on gradients without the scale: no average of them exceeds the norm they are clipped to.
    averages = [each["exp_avg"].flatten() for each in torch.load(run / "checkpoint-8/optimizer.bin")["state"].values()]
    assert 0 < torch.cat(averages).norm() <= 1


@pytest.mark.launch
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("tiny_run", ["lace-dac", "lace-encodec", "lace-soundstream", "tts"], indirect=True)
def test_on_cuda_a_killed_run_resumes(tiny_run, precision, tmp_path):
    if precision == "bf16" and not torch.cuda.is_bf16_supported():
        pytest.skip("needs a CUDA device that has bfloat16")
    run = tmp_path / "run"
    script = "tts" if tiny_run[0].stem == "tts" else "codec"
    # Float16 may skip up to 25 steps while it finds its scale.
    command = [f"training/train_{script}.py", *tiny_run, f"mixed_precision={precision}", "save_every=30"]
    with launched(*command, on_gpu=True) as (machine,):
        machine.run_until((run / "checkpoint-30").exists)
    done = checkpoint_steps(run)[-1]
    assert f"Resuming from {run}/checkpoint-{done}" in launch(*command, f"steps={done + 10}", on_gpu=True)

    before, after = (torch.load(run / f"checkpoint-{step}/optimizer.bin")["state"][0] for step in (done, done + 10))
    assert after["exp_avg"].is_cuda
    assert 0 < before["step"] < after["step"] <= before["step"] + 10
    assert (run / f"checkpoint-{done + 10}/scaler.pt").exists() == (precision == "fp16")
    # Kernels need not be deterministic, but ten steps move a weight far less than starting it afresh would.
    lstms = [{key: each for key, each in weights(run, step).items() if "lstm" in key} for step in (done, done + 10)]
    assert len(lstms[0]) == 8
    torch.testing.assert_close(*lstms, atol=0.01, rtol=0)
    assert torch.tensor(curve(run, "train/loss")).isfinite().all()
    assert all(tensor.isfinite().all() for tensor in load_model(run / "model").state_dict().values())
