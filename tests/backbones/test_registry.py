"""A user's own backbone, by `register_backbone` and by an entry point."""

from unittest.mock import patch

import pytest
import soundfile
import torch
from transformers import AutoModel

import lace_hf
from lace_hf import LaceCodecModel, LaceTTSForCausalLM, register_backbone
from lace_hf.backbones import BACKBONES, Backbone
from lace_hf.cli.main import run
from lace_hf.data.token_sets import read_tokens
from tests.helpers.commands import publish
from tests.helpers.launching import small_codec_run, train_here
from tests.helpers.own_backbone import OwnBackbone, own_codec, own_config
from tests.helpers.published import edit_json
from tests.helpers.signals import speech

AUDIO = speech(5000)[None, None]


@pytest.fixture(autouse=True)
def _registered():
    with patch.dict(BACKBONES):
        register_backbone("own", OwnBackbone)
        yield


@pytest.fixture
def saved(tmp_path):
    """The folder of a model whose backbone is no longer registered."""
    own_codec().save_pretrained(tmp_path / "model")
    del BACKBONES["own"]
    return tmp_path / "model"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write_metadata(package, entry_point):
        (folder := tmp_path / package / f"{package}-1.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[lace_hf.backbones]\n{entry_point}\n")
        monkeypatch.syspath_prepend(folder.parent)

    return write_metadata


def test_a_new_model_keeps_the_weights_that_its_backbone_was_built_with():
    config = own_config()
    torch.manual_seed(0)
    expected = OwnBackbone(config.geometry).state_dict()
    torch.manual_seed(0)
    torch.testing.assert_close(LaceCodecModel(config).backbone.state_dict(), expected, atol=0, rtol=0)


def test_tensors_that_are_not_saved_come_back_alone_and_inside_a_tts_model(tmp_path):
    codec = own_codec()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    codec.save_pretrained(tmp_path / "codec")
    (tts := LaceTTSForCausalLM.from_codec(codec, **sizes)).save_pretrained(tmp_path / "tts")
    for each in (lace_hf.load_codec(tmp_path / "codec"), tts.codec, lace_hf.load_tts(tmp_path / "tts").codec):
        assert each.backbone.gain == 3
        assert each(AUDIO).audio_values.equal(codec(AUDIO).audio_values)


def test_an_entry_point_serves_files_token_sets_and_training(saved, install, wav, openslr, tmp_path):
    install("own", "own = tests.helpers.own_backbone:OwnBackbone\nunused = a_module_that_is_missing:Backbone")
    model = ["--model", str(saved)]
    run(["encode", str(wav), str(tmp_path / "a.lace"), *model, "--compression-rate", "0.4"])
    run(["decode", str(tmp_path / "a.lace"), str(tmp_path / "out.wav"), *model])
    codec = lace_hf.load_codec(saved)
    expected = codec(speech()[None, None]).audio_values.clamp(-1, 1)[0, 0]
    assert soundfile.read(tmp_path / "out.wav")[0] == pytest.approx(expected.numpy(), abs=1e-3)

    run(["tokenize", str(wav.parent), str(tmp_path / "tokens"), *model])
    assert read_tokens(tmp_path / "tokens")[1]["fingerprint"] == codec.fingerprint()

    train_here("lace-dac.yaml", f"model={saved}", "steps=2", *small_codec_run(openslr, tmp_path / "run"))
    for before, after in zip(codec.codebooks, lace_hf.load_codec(tmp_path / "run/model").codebooks, strict=True):
        assert (after.embed - before.embed).norm(dim=-1).max() > 0
        assert torch.cdist(after.embed, before.embed).argmin(-1).tolist() == list(range(32))


@pytest.mark.parametrize("load", [lace_hf.load_codec, AutoModel.from_pretrained])
@pytest.mark.parametrize("name", ["own", "plugin", "plugin:Own", "plugin.Own"])
def test_a_backbone_that_is_not_registered_gets_advice_and_nothing_in_its_folder_runs(saved, load, name, monkeypatch):
    (saved / "plugin.py").write_text("raise SystemExit('this must never run')")
    edit_json(saved / "config.json", backbone_type=name)
    monkeypatch.syspath_prepend(saved)
    with pytest.raises(ValueError, match=rf"register_backbone\('{name}', .*entry point in lace_hf.backbones"):
        load(saved)


def test_the_card_says_that_the_backbone_must_be_installed(tmp_path):
    own_codec().save_pretrained(tmp_path / "model")
    publish([str(tmp_path / "model"), "someone/own", "--dry-run", str(tmp_path / "dry")])
    assert "the package that provides its backbone, `own`" in (tmp_path / "dry/README.md").read_text()


def test_two_packages_cannot_offer_one_name(saved, install):
    install("first", "own = first:Backbone")
    install("second", "own = second:Backbone")
    with pytest.raises(ValueError, match="Both first:Backbone and second:Backbone"):
        lace_hf.load_codec(saved)


@pytest.mark.parametrize(
    ("name", "backbone", "message"),
    [
        ("mimi", OwnBackbone, "built-in"),
        ("my codec", OwnBackbone, "letters, digits"),
        ("mine", torch.nn.Linear, "subclass of"),
        ("mine", OwnBackbone(own_config().geometry), "the class itself"),
        ("mine", Backbone, "must define decode, encode"),
    ],
)
def test_a_bad_registration_is_refused(name, backbone, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_backbone(name, backbone)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    ("method", "slip"),
    [
        ("encode", lambda latents: latents.mT),
        ("encode", lambda latents: latents.repeat(1, 2, 1)),
        ("decode", lambda audio: audio[:, None]),
        ("decode", lambda audio: audio[:, :-8]),
    ],
)
def test_a_backbone_that_gives_a_wrong_shape_is_told_the_right_one(method, slip, is_training):
    codec = own_codec().train(is_training)
    right = getattr(codec.backbone, method)
    setattr(codec.backbone, method, lambda values: slip(right(values)))
    with pytest.raises(ValueError, match=rf"backbone's {method} must give \(batch, frames"):
        codec(AUDIO)


def test_a_backbone_must_have_the_configs_number_of_codebooks():
    class Short(OwnBackbone):
        def __init__(self, geometry):
            super().__init__(geometry)
            del self.codebooks[0]

    register_backbone("short", Short)
    with pytest.raises(ValueError, match=r"num_codebooks=4, but its backbone.* gives 3"):
        LaceCodecModel(own_config("short"))
