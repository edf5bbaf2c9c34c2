"""X-Codec and the Higgs tokenizer. tests/conversion/test_checkpoints.py compares their codes with transformers'."""

import copy
import json
import sys

import pytest
import soundfile
import torch

import lace_hf
from lace_hf import LaceCodecModel
from lace_hf.cli.main import run
from lace_hf.hub.source import Source
from tests.helpers.launching import small_codec_run, train_here
from tests.helpers.published import XCODECS, edit_json, transformers_xcodec
from tests.helpers.signals import speech

HUBERT, _, HIGGS = XCODECS


@pytest.fixture(scope="module", params=[HUBERT, HIGGS])
def published(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots") / ("0" * 40)
    transformers_xcodec(request.param).save_pretrained(folder)
    return folder


def test_a_file_names_the_hub_model_and_decodes_by_that_name(published, wav, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "_from_hub", lambda _, name: path if (path := published / name).exists() else None)
    run(["encode", str(wav), str(tmp_path / "a.lace"), "--model", "someone/codec"])
    run(["decode", str(tmp_path / "a.lace"), str(tmp_path / "by-name.wav")])
    run(["convert", "someone/codec", str(tmp_path / "lace")])
    run(["decode", str(tmp_path / "a.lace"), str(tmp_path / "converted.wav"), "--model", str(tmp_path / "lace")])
    by_name, converted = (soundfile.read(tmp_path / f"{name}.wav")[0] for name in ("by-name", "converted"))
    assert by_name.shape == (24_000,)
    assert by_name.any()
    assert (by_name == converted).all()
    assert lace_hf.load_codec(tmp_path / "lace").config.base_model == "someone/codec"


def test_fine_tuning_moves_all_but_the_speech_model(published, openslr, tmp_path):
    train_here("lace-dac.yaml", f"model={published}", "steps=2", "draw.depths=[4]", *small_codec_run(openslr, tmp_path))
    before, after = (lace_hf.load_codec(each).state_dict() for each in (published, tmp_path / "model"))
    assert {name for name in before if before[name].equal(after[name])} == {
        name for name in before if ".semantic_model." in name
    }


def test_tuning_only_the_decoder_keeps_the_tokens(published, openslr, tmp_path):
    freeze = "freeze=[codebooks,network.acoustic_encoder,network.encoder_semantic,network.fc]"
    train_here("lace-dac.yaml", f"model={published}", "steps=1", freeze, *small_codec_run(openslr, tmp_path))
    before, after = (
        lace_hf.load_codec(each)(speech()[None, None], compression_rate=1) for each in (published, tmp_path / "model")
    )
    assert after.audio_codes.equal(before.audio_codes)
    assert not after.audio_values.equal(before.audio_values)


def test_training_sees_the_latents_of_inference(published):
    codec = lace_hf.load_codec(published)
    audio = speech(9600)[None, None]
    torch.testing.assert_close(copy.deepcopy(codec).train()(audio).latents, codec.encode_latents(audio))


def test_merged_segments_leave_less_error_by_joint_than_by_dp(published):
    codec = lace_hf.load_codec(published)
    audio = speech(48_000)[None, None]
    joint, dp = (codec(audio, segmenter=name, num_quantizers=1).quantization_error for name in ("joint", "dp"))
    assert joint < dp


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_sub_config_cannot_ask_for_code(published, is_converted, tmp_path):
    codec = lace_hf.load_codec(published)
    (codec if is_converted else transformers_xcodec(HUBERT)).save_pretrained(tmp_path)

    def load(**changes):
        settings = json.loads((tmp_path / "config.json").read_text())
        settings.get("backbone_config", settings)["semantic_model_config"].update(changes)
        edit_json(tmp_path / "config.json", **settings)
        return lace_hf.load_codec(tmp_path).backbone.network.semantic_model.config

    config = load(attn_implementation="not-an-attention", auto_map={"AutoModel": "plugin.Model"})
    assert (config._attn_implementation, hasattr(config, "auto_map")) == ("sdpa", False)
    with pytest.raises(ValueError, match="Unknown semantic model bert"):
        load(model_type="bert")


def test_higgs_names_the_extra_that_brings_torchaudio(monkeypatch):
    model = transformers_xcodec(HIGGS)
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    with pytest.raises(ModuleNotFoundError, match=r"torchaudio is not installed.*\[train\]"):
        LaceCodecModel.from_backbone(model)
