"""Exported decoders give the audio of `codec.decode`."""

import copy
import json
import sys

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional as F

import lace_hf
from lace_hf.backbones.registry import BACKBONES
from lace_hf.devices import open_graph
from lace_hf.export import export_decoder
from lace_hf.export.models import export_model
from lace_hf.quantization.quantizer import Quantizer, Stack
from tests.helpers import ROOT
from tests.helpers.own_backbone import Branching, OwnBackbone, own_codec
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec

CLIPS = torch.stack([speech(9600), speech(9600, 30_000)])[:, None]


class TwoStacks(OwnBackbone):
    """Its second stack adds a bias, which must be left out with that stack's layers."""

    @property
    def quantizer(self):
        books = list(self.codebooks)
        return Quantizer([Stack(books[:1]), Stack(books[1:], project_out=lambda vectors: vectors + 0.3)])

    def decode(self, latents):
        """The small constant matters, and the exporter's own rewrites would drop it."""
        return super().decode(latents) + 1e7 * (0 * latents[:, 0, :1] + 1e-9)


def assert_decodes_alike(codec, folder, atol=1e-5):
    session = open_graph(folder / "decoder.onnx")
    for layers in (1, 3):
        tokens = codec.encode(CLIPS, num_quantizers=layers, compression_rate=0.5)
        expected = codec.decode(**tokens).audio_values[:, 0]
        (found,) = session.run(None, {"codes": lace_hf.expand_codes(tokens).numpy()})
        assert (expected[0] - expected[1]).abs().max() > 1e-3
        np.testing.assert_allclose(found, expected, atol=atol)
    return session


def test_seanet(tmp_path):
    export_decoder(codec := tiny_codec("seanet"), tmp_path)
    assert_decodes_alike(codec, tmp_path)
    with pytest.raises(FileExistsError, match="holds an export already"):
        export_model(codec, tmp_path)


def test_a_smaller_decoder_has_only_its_layers_and_nearly_the_same_audio(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "own", OwnBackbone)
    export_model(codec := own_codec(), tmp_path, num_quantizers=3, float16=True)
    weights = onnx.load(tmp_path / "decoder.onnx").graph.initializer
    assert {each.data_type for each in weights if np.prod(each.dims) >= 1024} == {onnx.TensorProto.FLOAT16}
    assert json.loads((tmp_path / "decoder.json").read_bytes())["num_codebooks"] == 3
    session = assert_decodes_alike(codec, tmp_path, atol=1e-3)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"codes": np.zeros((1, 4, 3), np.int64)})
    with pytest.raises(ValueError, match="num_quantizers"):
        export_model(codec, tmp_path, overwrite=True, num_quantizers=5)


def test_a_users_backbone_and_its_description(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "own", TwoStacks)
    codec = own_codec().train()
    codec.config.credits, codec.config.license = ["someone/codec"], "mit"
    export_decoder(codec, tmp_path)
    assert codec.backbone.training
    session = assert_decodes_alike(codec.eval(), tmp_path)
    assert [each.shape for each in session.get_inputs()] == [["batch", "layers", "frames"]]
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"codes": np.zeros((1, 5, 3), np.int64)})
    assert bytes(ROOT) not in (tmp_path / "decoder.onnx").read_bytes()

    described = json.loads((tmp_path / "decoder.json").read_bytes())
    sizes = {"sampling_rate": 24_000, "hop_length": 320, "num_codebooks": 4, "codebook_size": 32, "state": []}
    assert described.items() >= {**sizes, "fingerprints": codec.fingerprints(), "license": "mit"}.items()
    assert described["made_from"] == ["someone/codec"]
    assert "Its licence is mit" in described["credit"]
    with pytest.raises(FileExistsError, match="not an empty folder"):
        export_decoder(codec, tmp_path)


def test_a_decoder_that_no_graph_equals_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "own", Branching)
    with pytest.raises(ValueError, match=r"The own backbone's decoder cannot be exported: .*other audio than torch"):
        export_decoder(own_codec(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named(mini, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r"onnxscript is not installed.*\[onnx\]"):
        export_decoder(mini, tmp_path)


def test_the_spectral_backbone_needs_consent_and_gives_the_same_magnitudes(mini, tmp_path):
    with pytest.raises(ValueError, match=r"spectral backbone .* cannot be exported exactly.*exact=False"):
        export_decoder(mini, tmp_path / "out")
    assert not list(tmp_path.iterdir())

    # Each layer and iteration takes time to trace. With one iteration, the result shows how good the first phase is.
    codec = copy.deepcopy(mini)
    codec.config = mini.config.changed(num_codebooks=4, num_quantizers=4)
    codec.backbone.codebooks, codec.backbone.phase_iterations = codec.backbone.codebooks[:4], 1
    export_decoder(codec, tmp_path, exact=False)
    tokens = codec.encode(F.pad(CLIPS, (0, 16_000)))
    (found,) = open_graph(tmp_path / "decoder.onnx").run(None, {"codes": lace_hf.expand_codes(tokens).numpy()})
    best, searched = (each.decode(**tokens).audio_values[:, 0] for each in (mini, codec))
    target, theirs, ours = (mini.backbone.stft.analyse(each).abs() for each in (best, searched, torch.tensor(found)))
    assert (ours - target).norm() < 1.4 * (theirs - target).norm() < 0.2 * target.norm()
    assert np.abs(found[:, -3200:]).max() < 2**-15
