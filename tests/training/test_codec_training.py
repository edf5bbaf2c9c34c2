import pytest
import torch
from safetensors.torch import load_file
from torchaudio.transforms import Spectrogram
from transformers import AutoModel

import lace_hf
from lace_hf import load_codec
from lace_hf.quantization.paper import TABLE_1_ROWS
from lace_hf.training.codec.discriminators import DISCRIMINATORS
from lace_hf.training.codec.recipe import CodecRecipe
from lace_hf.training.codec.task import CodecTask
from lace_hf.training.recipe import read_recipe
from tests.helpers.launching import CONFIGS, curve, from_scratch, small_codec_run, tracked, train_here
from tests.helpers.published import espnet_state, pack_espnet, transformers_codec
from tests.helpers.tiny_models import tiny_codec


@pytest.fixture
def small(tmp_path, openslr):
    return small_codec_run(openslr, tmp_path / "run")


def saved(tmp_path, name):
    """A folder laid out like a published codec."""
    if "/" in name:
        transformers_codec(name, tmp_path / "source")
        return tmp_path / "source"
    return pack_espnet(tmp_path / "source", name, espnet_state(name))


@pytest.mark.parametrize(
    ("recipe", "source", "extra"),
    [
        ("lace-dac", "dac", ["optimizer.learning_rate=5e-4"]),  # Random Snakes are unstable at the others' rate.
        ("lace-dac", "descript/dac_44khz", ["accumulation=2"]),
        ("lace-encodec", "facebook/encodec_24khz", ["mixed_precision=bf16"]),
        ("lace-soundstream", "soundstream", ["data.streaming=true", "table_row=cosine+lace"]),
    ],
)
def test_fine_tuning_lowers_the_loss(recipe, source, extra, small, tmp_path, capsys):
    folder = saved(tmp_path, source)
    settings = [f"model={folder}", "steps=20", "validate_every=4", "optimizer.learning_rate=2e-3", *extra]
    train_here(f"{recipe}.yaml", *small, *settings)
    assert "warms up for 2 steps" in capsys.readouterr().out
    run = tmp_path / "run"
    mel = curve(run, "validation/mel_loss")
    assert mel[-1] < 0.9 * mel[0]
    assert tracked(run).Scalars("train/discriminator_loss")[0].step == 1
    assert tracked(run).Scalars("train/adversarial_loss")[0].step == 3
    assert "decoded/0" in tracked(run).Tags()["audio"]
    before = load_codec(folder).state_dict()
    after = AutoModel.from_pretrained(run / "model")
    assert [name for name, tensor in after.state_dict().items() if torch.equal(tensor, before[name])] == []
    assert (after.config.threshold is None) == (after.config.segmenter == "dp")
    assert not any(str(tmp_path) in path.read_text() for path in (run / "model").glob("*.json"))


def test_the_mini_recipe_learns_from_scratch(small, tmp_path):
    train_here("lace-mini.yaml", *small, *from_scratch(), "steps=60", "validate_every=5")
    losses = curve(tmp_path / "run", "validation/reconstruction_loss")
    assert losses[-1] < 0.7 * losses[0]
    assert all(len(layer.embed.unique(dim=0)) == 32 for layer in load_codec(tmp_path / "run/model").codebooks)


def test_the_first_steps_leave_pretrained_codebooks_nearly_unchanged(small, tmp_path):
    source = saved(tmp_path, "encodec")
    train_here("lace-encodec.yaml", *small, f"model={source}", "steps=3")
    for before, after in zip(load_codec(source).codebooks, load_codec(tmp_path / "run/model").codebooks, strict=True):
        moves = (after.embed - before.embed).norm(dim=-1)
        assert 0 < moves.mean() < 0.05 * torch.pdist(before.embed).mean()
        assert after.usage.min() > 0.9, "no code may have been declared dead and replaced"


def test_a_non_finite_loss_never_reaches_a_checkpoint(small, tmp_path):
    # The learning rate grows tenfold at each step, until the network overflows.
    settings = [*from_scratch("dac"), "steps=60", "save_every=1", "keep_checkpoints=99", "optimizer.decay=10"]
    with pytest.raises(SystemExit, match="lace: error: The loss or its gradients were not finite for 25 steps"):
        train_here("lace-encodec.yaml", *small, *settings)
    checkpoints = list((tmp_path / "run").glob("checkpoint-*"))
    assert 1 <= len(checkpoints) == len(curve(tmp_path / "run", "train/loss"))
    assert all(
        tensor.isfinite().all() for each in checkpoints for tensor in load_file(each / "model.safetensors").values()
    )
    assert not (tmp_path / "run/model").exists()


def test_a_published_discriminator_that_fits_is_used(small, tmp_path):
    discriminator = DISCRIMINATORS["encodec"](1.0)
    discriminator.networks[0].spec_transform = Spectrogram(1024)  # ESPnet's networks store these with their weights.
    source = pack_espnet(tmp_path / "source", "encodec", espnet_state("encodec"), discriminator)
    recipe = read_recipe(
        CodecRecipe, CONFIGS / "lace-encodec.yaml", [*small, f"model={source}", "discriminator.width=1"]
    )
    assert CodecTask(recipe).adversary.warmup_steps == 0


@pytest.mark.parametrize("row", TABLE_1_ROWS)
def test_one_option_makes_a_row_of_table_1(row, small, tmp_path):
    tiny_codec("seanet", num_quantizers=2).save_pretrained(tmp_path / "source")
    recipe = read_recipe(
        CodecRecipe, CONFIGS / "lace-dac.yaml", [*small, f"model={tmp_path / 'source'}", f"table_row={row}"]
    )
    task = CodecTask(recipe).train()
    task(next(task.batches(0, 0, 1)), step=2)["loss"].backward()
    task.export(tmp_path / "model")
    options = (config := load_codec(tmp_path / "model").config).options()
    assert (options.segmenter, options.layerwise, options.num_quantizers) == (row.split("+")[0], "+lace" in row, 4)
    # A calibrated threshold replaces the rate, which stays as the nominal one.
    assert 75 * (config.compression_rate or config.nominal_rate) == pytest.approx(22.5 if options.layerwise else 27)
    assert (options.threshold is None) == row.startswith("dp")


def changed_modules(before, folder):
    old = before.backbone.state_dict()
    new = lace_hf.load_codec(folder).backbone.state_dict()
    return {".".join(name.split(".")[:2]) for name in old if not old[name].equal(new[name])}


def test_the_mimi_recipe_keeps_the_tokens_and_leaves_plain_rvq_nothing_to_learn(small, tmp_path):
    before = tiny_codec("mimi", threshold=0.1, bandwidth=1.0, full_rate_layers=1, beam_size=2)
    before.save_pretrained(tmp_path / "source")

    def train(name, *more):
        settings = [f"model={tmp_path}/source", "steps=8", "optimizer.learning_rate=2e-3", "optimizer.warmup_steps=0"]
        train_here("lace-mimi.yaml", *small, *settings, "log_every=1", f"output_dir={tmp_path}/{name}", *more)
        return changed_modules(before, tmp_path / name / "model"), curve(tmp_path / name, "train/teacher_loss")

    changed, merged = train("merged", "mixed_precision=bf16", "draw.rates=[0.4,0.5]")
    assert changed == {"decoder.0"}
    assert lace_hf.load_codec(tmp_path / "merged/model").fingerprint() == before.fingerprint()
    assert train("plain", "draw.rates=[1,1]", "draw.price_share=0")[1][0] < 1e-6 * merged[0]
    thawed, _ = train(
        "thawed", "freeze=[encoder,semantic,codebooks.0]", "losses.mel_loss=1", "config.codebook_decay=0.9"
    )
    assert thawed == {"decoder.0", "decoder.1", "acoustic.0", "acoustic.1", "codebooks.1", "codebooks.2", "codebooks.3"}
    with pytest.raises(SystemExit, match="Did you mean encoder"):
        train("mistyped", "freeze=[encoders]")
