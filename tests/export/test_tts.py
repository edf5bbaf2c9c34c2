"""An exported TTS model says what the torch model does, and `lace export` writes it safely."""

import copy
import json
import logging
import shutil
import sys

import numpy as np
import pytest
import soundfile
import torch
from transformers import AutoModel, CompileConfig

import lace_hf
from lace_hf.backbones.registry import BACKBONES
from lace_hf.cli.main import run
from lace_hf.codec.fingerprint import weights_digest
from lace_hf.devices import open_graph
from lace_hf.export import models
from lace_hf.export.graph import write_graph
from lace_hf.export.models import export_model
from lace_hf.tts import onnx_model
from lace_hf.tts.sampling import generation_config_for
from tests.helpers.language_models import tiny_lm
from tests.helpers.own_backbone import Branching, own_codec
from tests.helpers.signals import speech
from tests.helpers.tiny_models import SMALL_MODEL, enliven, tiny_codec, tiny_tts
from tests.helpers.tts_inputs import collate, prompt

TEXT = "This is one of the sentences, and it is too long for one go. It ends."


@pytest.fixture(scope="module")
def small():
    model = tiny_tts(**SMALL_MODEL, text_dropout=0.1, max_phonemes=30, num_hidden_layers=1)
    model.generation_config = generation_config_for(guidance_scale=2, protect_timing=True, steady_timing=True)
    model.config.codec_config.credits = ["dataset:someone/speech"]
    return model


@pytest.fixture(scope="module")
def folder(small, tmp_path_factory):
    small.save_pretrained(saved := tmp_path_factory.mktemp("saved"))
    run(["export", str(saved), str(made := tmp_path_factory.mktemp("export")), "--no-int8"])
    return made


@pytest.fixture(scope="module")
def voice(folder):
    return lace_hf.load_tts(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"voice": speech(48_000).numpy(), "stream": True},
        {"stay_quantile": 0.9, "temperature": 0.6, "top_p": 0.5, "guidance_scale": 1, "repetition_share": 0.1},
    ],
)
def test_it_speaks_as_the_torch_model_does(small, voice, settings, monkeypatch):
    monkeypatch.setattr(onnx_model, "_LEAST_CAPACITY", 4)
    expected, found = (list(lace_hf.speak(model, TEXT, seed=3, **settings)) for model in (small, voice))
    assert [part.stop_reason for part in found] == [part.stop_reason for part in expected]
    audio = np.concatenate([part.audio for part in found])
    assert audio.std() > 0
    assert np.array_equal(audio, np.concatenate([part.audio for part in expected]))


def test_a_batch_is_said_in_turn_and_a_criterion_stops_it(small, voice):
    torch.manual_seed(0)
    items, stop = [prompt(9, 2), prompt(25, 0)], [lambda ids, scores: torch.tensor([ids.shape[1] >= 25 + 4])]
    found = voice.generate(**collate(items), seed=0, stopping_criteria=stop)
    first = small.generate(**items[0], seed=0, stopping_criteria=stop)
    assert torch.equal(found.audio[0], first.audio[0])
    assert (found.stop_reasons[1], int(found.durations[1, 0].count_nonzero())) == ("stopped", 4)


def test_a_language_models_decoder_exports_in_8_bits(tiny, tmp_path):
    language_model = enliven(tiny_lm("llama", num_hidden_layers=1, num_key_value_heads=1))
    model = lace_hf.LaceTTSForCausalLM.from_codec(tiny, decoder=language_model).eval()
    enliven(model.codes.head)
    export_model(model, tmp_path)
    assert logging.getLogger("onnxruntime.quantization.matmul_nbits_quantizer").level == logging.NOTSET
    assert logging.root.manager.disable == logging.NOTSET
    assert b"MatMulNBits" in (tmp_path / "step.onnx").read_bytes()
    torch.manual_seed(0)
    inputs = prompt(11, 6)
    made = lace_hf.load_tts(tmp_path).generate(**inputs, seed=0, max_new_tokens=12, output_logits=True)
    forced = model(**inputs, audio_codes=made.audio_codes, durations=made.durations).logits
    assert 0 < (torch.stack(made.logits, 1) - forced).abs().max() < 0.1 * forced.std()


def test_the_command_speaks_and_the_folder_has_credits_and_no_code(small, voice, folder, tmp_path):
    run(["speak", "Hello.", str(tmp_path / "out.wav"), "--model", str(folder), "--voice", "john", "--seed", "1"])
    assert soundfile.info(tmp_path / "out.wav").frames > 0
    assert {path.suffix for path in folder.iterdir()} == {".onnx", ".json", ".safetensors", ".md"}
    assert "someone/speech" in (folder / "CREDITS.md").read_text()
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in folder.iterdir())
    assert weights_digest(voice) not in (weights_digest(small), weights_digest(voice.codec))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda voice: voice.generate(**prompt(), top_k=5), "made with top_k=0"),
        (lambda voice: voice.generate(**prompt(), logits_processor=[lambda ids, scores: scores]), "no logits_proc"),
        (lambda voice: voice.generate(**prompt(), compile_config=CompileConfig()), "no compile_config"),
        (lambda voice: voice.generate(**prompt(), num_return_sequences=2, output_scores=True), "must come alone"),
        (lambda voice: voice.generate(torch.tensor([[9999]])), "ids from 0"),
        (lambda voice: voice(**prompt()), "only speaks"),
        (lambda voice: voice.to("cuda"), "only on a CPU"),
        (lambda voice: voice.train(), "only speaks"),
        (lambda voice: voice.save_pretrained("never"), "only speaks"),
        (lambda voice: export_model(voice, "never"), "export already"),
    ],
)
def test_what_an_export_cannot_do_is_one_clear_error(voice, use, message):
    with pytest.raises(ValueError, match=message):
        use(voice)


@pytest.mark.parametrize("name", ["step.onnx", "codec.safetensors", "config.json"])
def test_a_damaged_or_newer_export_is_refused(folder, name, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    newer = json.loads((folder / "config.json").read_text()) | {"export": {"format_version": 2}}
    (tmp_path / name).write_text(json.dumps(newer))
    with pytest.raises(ValueError, match="Export it again" if name == "config.json" else name):
        lace_hf.load_tts(tmp_path)


def test_the_auto_classes_name_the_way_to_load_an_export(folder):
    with pytest.raises(ValueError, match=r"lace_hf\.load_tts"):
        AutoModel.from_pretrained(folder)


def test_a_missing_extra_is_named(folder, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for command in (["speak", "Hi.", f"{tmp_path}/out.wav", "--model", str(folder)], ["export", "lace-mini-tts", "x"]):
        with pytest.raises(SystemExit, match=r"\[onnx\]"):
            run(command)


def test_only_a_whole_export_replaces_an_export_and_only_by_force(small, folder, tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def write(model, partial, *_, **smaller):
        (partial / "decoder.json").write_text("new")
        if model is small:
            raise KeyboardInterrupt

    monkeypatch.setattr(models, "write_tts", write)
    monkeypatch.setattr(models, "export_decoder", write)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    before = contents()
    with pytest.raises(FileExistsError, match="--force"):
        export_model(small, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        export_model(small, tmp_path, overwrite=True)
    assert contents() == before
    run(["export", "lace-mini", str(tmp_path), "--force"])
    assert contents() == {"decoder.json": b"new"}
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for name in ("notes.txt", "config.json"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(FileExistsError, match="not an empty folder"):
            export_model(small, tmp_path, overwrite=True)
        (tmp_path / name).unlink()


@pytest.mark.parametrize(("kind", "message"), [("gemma3_text", "sliding window"), ("bloom", "its attention")])
def test_a_decoder_that_cannot_be_a_graph_leaves_no_folder(tiny, kind, message, tmp_path):
    with pytest.raises(ValueError, match=f"{kind} decoder, cannot be exported: .*{message}"):
        export_model(lace_hf.LaceTTSForCausalLM.from_codec(tiny, decoder=tiny_lm(kind)), tmp_path / "export")
    assert not list(tmp_path.iterdir())


def test_graphs_that_differ_from_the_model_are_not_kept(small, folder, tmp_path, monkeypatch):
    def of_another_model(model, partial, int8):
        shutil.copytree(folder, partial, dirs_exist_ok=True)

    monkeypatch.setattr("lace_hf.export.tts._write_graphs", of_another_model)
    other = copy.deepcopy(small)
    other.codes.bias.data.normal_()
    with pytest.raises(ValueError, match="of the probability"):
        export_model(other, tmp_path, int8=False)
    assert not list(tmp_path.iterdir())


def test_a_voice_whose_codec_fails_its_check_is_not_exported(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "own", Branching)
    with pytest.raises(ValueError, match="own backbone's decoder cannot be exported"):
        export_model(lace_hf.LaceTTSForCausalLM.from_codec(own_codec(), decoder=tiny_lm()), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_graph_keeps_the_small_constant_that_guards_a_logarithm(tmp_path):
    class Guarded(torch.nn.Module):
        def forward(self, values):
            return ((values + 1e-9).log(),)

    write_graph(Guarded(), {"values": torch.ones(2)}, ["logs"], {}, tmp_path / "graph.onnx")
    (found,) = open_graph(tmp_path / "graph.onnx").run(None, {"values": np.zeros(2, np.float32)})
    assert found == pytest.approx(np.log(1e-9))


DESCRIPTION = json.dumps({"format_version": 1, "fingerprints": []})


@pytest.mark.parametrize(
    "files",
    [
        {"decoder.json": "{}", "CREDITS.md": "Mine."},
        {"decoder.json": DESCRIPTION},
        {"decoder.json": "{}", "decoder.onnx": "Mine."},
        {"decoder.json": "Not JSON.", "decoder.onnx": "Mine."},
        {"decoder.json": DESCRIPTION, "decoder.onnx": "", "CREDITS.md": "Mine."},
        {"config.json": "[]", "prompt.onnx": "", "step.onnx": ""},
    ],
)
def test_files_that_only_have_the_names_of_an_export_are_not_replaced(tiny, files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(FileExistsError, match="not an empty folder"):
        export_model(tiny, tmp_path, overwrite=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_a_codec_has_no_int8(tmp_path):
    with pytest.raises(ValueError, match="int8 is for a TTS model"):
        export_model(tiny_codec(), tmp_path, int8=True)
