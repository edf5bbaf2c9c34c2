import os
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, DacModel, EncodecConfig, EncodecModel, MimiConfig, PreTrainedModel

import lace_hf
from lace_hf import LaceCodecConfig, LaceCodecModel
from lace_hf.cli.main import run
from lace_hf.hub.source import Source
from tests.helpers.published import (
    ESPNET_CODECS,
    TRANSFORMERS_CODECS,
    XCODECS,
    as_espnet3,
    edit_json,
    espnet_generator,
    espnet_module,
    espnet_params,
    espnet_state,
    pack_authors,
    pack_espnet,
    transformers_codec,
    transformers_xcodec,
)
from tests.helpers.signals import speech


@torch.no_grad()
def assert_same_at_rate_one(codec, reference, length=20_001, fraction=1.0):
    """`fraction` of the codes must be equal. With trained weights, a near tie can fall either way."""
    clip = speech(length)[None, None]
    padded = torch.nn.functional.pad(clip, (0, -length % codec.config.hop_length))
    if isinstance(reference, DacModel):
        codes = reference.encode(padded).audio_codes
        audio = reference.decode(audio_codes=codes).audio_values.flatten()
    elif isinstance(reference, EncodecModel):
        codes = reference.encode(padded, bandwidth=reference.config.target_bandwidths[-1]).audio_codes[0]
        audio = reference.decode(codes[None], [None]).audio_values.flatten()
    elif isinstance(reference, PreTrainedModel):
        codes = reference.encode(padded).audio_codes
        audio = reference.decode(codes).audio_values.flatten()
    else:
        codes = reference.encode(padded).transpose(0, 1)
        audio = reference.decode(codes.transpose(0, 1)).flatten()
    assert length < 1000 or min(len(layer.unique()) for layer in codes[0]) > 3
    tokens = codec.encode(clip, compression_rate=1, num_quantizers=codec.config.num_codebooks)
    assert tokens.audio_codes.shape == codes.shape
    assert (tokens.audio_codes == codes).float().mean() >= fraction
    decoded = codec.decode(codes, tokens.durations, tokens.audio_lengths).audio_values.flatten()
    torch.testing.assert_close(decoded[: len(audio)], audio[:length], atol=1e-4 * float(audio.abs().max()), rtol=0)


@pytest.mark.parametrize("name", [*TRANSFORMERS_CODECS, *XCODECS])
def test_transformers_codecs_from_a_folder_an_object_and_after_saving(name, tmp_path):
    if name in XCODECS:
        (reference := transformers_xcodec(name)).save_pretrained(tmp_path / "source")
    else:
        reference = transformers_codec(name, tmp_path / "source")
    codec = LaceCodecModel.from_backbone(tmp_path / "source")
    codec.save_pretrained(tmp_path / "lace")
    assert codec.config.sampling_rate == getattr(
        reference.config, "sample_rate" if name in XCODECS else "sampling_rate"
    )
    for each in (codec, LaceCodecModel.from_backbone(reference), AutoModel.from_pretrained(tmp_path / "lace")):
        assert each.fingerprint() == codec.fingerprint()
        assert_same_at_rate_one(each, reference)
    assert_same_at_rate_one(codec, reference, length=1)


def test_encodec_with_the_old_weight_norm_names(tmp_path):
    reference = transformers_codec("facebook/encodec_24khz", tmp_path)
    renamed = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(renamed, tmp_path / "model.safetensors", {"format": "pt"})
    assert_same_at_rate_one(LaceCodecModel.from_backbone(tmp_path), reference)


@pytest.mark.parametrize("kind", ESPNET_CODECS.values())
@pytest.mark.parametrize("old_names", [False, True])
def test_espnet_codecs(kind, old_names, tmp_path):
    generator = espnet_generator(kind)
    spellings = [("weight_g", "parametrizations.weight.original0"), ("weight_v", "parametrizations.weight.original1")]
    state = generator.state_dict()
    for old, new in spellings:
        state = {name.replace(*((new, old) if old_names else (old, new))): tensor for name, tensor in state.items()}
    codec = LaceCodecModel.from_backbone(pack_espnet(tmp_path / "source", kind, state))
    codec.save_pretrained(tmp_path / "lace")
    assert codec.config.license == "cc-by-4.0"
    for length in (1, 321, 20_001):
        assert_same_at_rate_one(codec, generator, length)
    assert_same_at_rate_one(AutoModel.from_pretrained(tmp_path / "lace"), generator)


@torch.no_grad()
def test_an_old_espnet_dac_without_alphas_still_gets_snake(tmp_path):
    generator = espnet_generator("dac")
    for name, parameter in generator.named_parameters():
        if name.endswith("alpha"):
            parameter.fill_(1)
    state = {name: tensor for name, tensor in generator.state_dict().items() if not name.endswith("alpha")}
    assert_same_at_rate_one(LaceCodecModel.from_backbone(pack_espnet(tmp_path, "dac", state)), generator)


@pytest.mark.parametrize("kind", ["dac", "encodec"])
def test_the_state_that_other_tests_use_is_laid_out_like_espnets(kind):
    def layout(state):
        spelt = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
        return {re.sub("|".join(spelt), lambda new: spelt[new[0]], name): each.shape for name, each in state.items()}

    assert layout(espnet_state(kind)) == layout(espnet_generator(kind).state_dict())


@pytest.mark.parametrize(("run", "settings"), [("exp/a", "exp/a"), ("exp/a", "."), (".", ".")])
def test_the_authors_checkpoints(run, settings, tmp_path):
    state = espnet_state("dac")
    base = pack_espnet(tmp_path / "base", "dac", state)
    state = {name: 1.01 * tensor for name, tensor in state.items()}
    tuned = pack_authors(tmp_path / "tuned", state, base, run)
    (tuned / run / "lace_model.yaml").rename(tuned / settings / "lace_model.yaml")
    codec = LaceCodecModel.from_backbone(tuned)
    options = codec.config.options()
    assert (options.segmenter, options.compression_rate, options.num_quantizers) == ("dp", 0.3, 4)
    expected = LaceCodecModel.from_backbone(pack_espnet(tmp_path / "plain", "dac", state))
    torch.testing.assert_close(codec.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("cosine_similarity", {}, {"segmenter": "cosine", "max_duration": 4, "compression_rate": 0.3}),
        ("cosine_similarity", {"max_tokens_per_group": 6}, {"segmenter": "cosine", "max_duration": 6}),
        (
            "density_peak",
            {"k": 3, "beta": 0.5},
            {"segmenter": "density", "density_neighbors": 3, "density_penalty": 0.5},
        ),
        ("dp_segmentation", {"max_span": 2}, {"segmenter": "dp", "max_duration": 2, "compression_rate": 0.5}),
        ("dp_segmentation", {"max_span": None}, {"max_duration": 255}),
        ("identity", None, {"compression_rate": 1}),
    ],
)
def test_an_authors_checkpoint_keeps_its_compression_model(name, params, expected, tmp_path):
    base = pack_espnet(tmp_path / "base", "dac", state := espnet_state("dac"))
    tuned = pack_authors(tmp_path / "tuned", state, base, compression_model={"name": name, "params": params})
    options = LaceCodecModel.from_backbone(tuned).config.options()
    assert {key: getattr(options, key) for key in expected} == expected
    assert options.num_quantizers == 4


def test_the_architecture_is_found_wherever_espnet3_keeps_it(tmp_path):
    state = espnet_state("dac")
    architecture = {"codec": "dac", "codec_conf": {"generator_params": espnet_params("dac")}}
    expected = LaceCodecModel.from_backbone(base := pack_espnet(tmp_path / "base", "dac", state)).fingerprint()
    bundles = [
        as_espnet3(base),
        pack_authors(tmp_path / "by-tag", state, base),
        pack_authors(tmp_path / "by-folder", state, None, pretrained_model_dir=str(base)),
        pack_authors(tmp_path / "from-scratch", state, None, **architecture),
        pack_authors(tmp_path / "only-listed", state, base, "."),
    ]
    (tmp_path / "only-listed/lace_model.yaml").unlink()
    codecs = list(map(LaceCodecModel.from_backbone, bundles))
    assert {codec.fingerprint() for codec in codecs} == {expected}
    assert [codec.config.segmenter for codec in codecs] == ["joint", "dp", "dp", "dp", "dp"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"compression_model": {"name": "learned"}}, "compression model learned"),
        ({"compression_model": {"name": "density_peak", "params": {"gamma": 1}}}, "gamma"),
        ({"pretrained_model_tag": None, "pretrained_model_dir": "exp/gone"}, "from the folder exp/gone"),
    ],
)
def test_an_authors_checkpoint_that_cannot_be_followed_is_refused(model, message, tmp_path):
    tuned = pack_authors(tmp_path / "tuned", {}, pack_espnet(tmp_path / "base", "dac", {}), **model)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        LaceCodecModel.from_backbone(tuned)


def test_an_authors_checkpoint_without_its_settings_says_where_they_belong(tmp_path):
    (tmp_path / "meta.yaml").write_text("files: {model_file: exp/a/last.ckpt}")
    with pytest.raises(FileNotFoundError, match=r"has no exp/a/lace_model\.yaml"):
        LaceCodecModel.from_backbone(tmp_path)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"codebook_dim": 4}, "projections"),
        ({"encdec_lstm": 0}, "no LSTM"),
        ({"decoder_final_activation": "Tanh"}, "final activation"),
        ({"encdec_activation": "ELU"}, "do not fit"),
        ({"encdec_n_residual_layers": 2}, "do not fit"),
        ({"quantizer_n_q": 5}, "do not fit"),
    ],
)
def test_an_espnet_model_that_would_load_wrongly_is_refused(params, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        LaceCodecModel.from_backbone(pack_espnet(tmp_path, "dac", espnet_state("dac"), **params))


def test_a_pickle_that_holds_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match="more than tensors"):
        LaceCodecModel.from_backbone(pack_espnet(tmp_path, "dac", {"weight": MakesAFolder()}))
    assert not (tmp_path / "ran").exists()


def test_meta_yaml_cannot_point_outside_its_folder(tmp_path):
    (tmp_path / "meta.yaml").write_text("yaml_files: {train_config: ../config.yaml}")
    with pytest.raises(ValueError, match="outside its own folder"):
        LaceCodecModel.from_backbone(tmp_path)


def test_missing_weights_are_refused(tmp_path):
    transformers_codec("descript/dac_24khz", tmp_path)
    edit_json(tmp_path / "config.json", n_codebooks=5)
    with pytest.raises(ValueError, match="5 missing"):
        LaceCodecModel.from_backbone(tmp_path)


def test_other_codecs_are_refused_with_the_list(tmp_path):
    EncodecConfig(audio_channels=2, normalize=True).save_pretrained(tmp_path / "48khz")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text('{"model_type": "xcodec2"}')
    MimiConfig(use_causal_conv=False).save_pretrained(tmp_path / "mimi")
    for source in (tmp_path, tmp_path / "48khz", tmp_path / "other", tmp_path / "mimi", torch.nn.Linear(1, 1)):
        with pytest.raises(ValueError, match=r"supported codecs are.*descript/dac_16khz.*espnet/libritts_dac_24k"):
            LaceCodecModel.from_backbone(source)


def test_untuned_defaults():
    assert LaceCodecConfig().untuned_options() == {"compression_rate": pytest.approx(0.4), "num_quantizers": 24}
    assert LaceCodecConfig(sampling_rate=16_000, num_codebooks=12).untuned_options() == {"compression_rate": 0.5}
    reference = transformers_codec("descript/dac_24khz")
    assert LaceCodecModel.from_backbone(reference, segmenter="dp").config.segmenter == "dp"
    with pytest.raises(ValueError, match="Did you mean segmenter"):
        LaceCodecModel.from_backbone(reference, segmentor="dp")


def test_lace_convert(tmp_path, wav):
    transformers_codec("descript/dac_44khz", tmp_path / "source")
    command = ["convert", str(tmp_path / "source"), str(tmp_path / "lace"), "--compression-rate", "0.7"]
    run(command)
    assert AutoModel.from_pretrained(tmp_path / "lace").config.compression_rate == 0.7
    run(["encode", str(wav), str(tmp_path / "a.lace"), "--model", str(tmp_path / "source")])
    run(["decode", str(tmp_path / "a.lace"), str(tmp_path / "out.wav"), "--model", str(tmp_path / "lace")])
    with pytest.raises(SystemExit, match="already exists"):
        run(command)


@pytest.mark.real_weights
@pytest.mark.parametrize("name", [*TRANSFORMERS_CODECS, *XCODECS, *ESPNET_CODECS, "NewGame/libritts_lace_dac"])
def test_real_weights(name):
    source = Source.on_hub(name)
    try:
        source.file("config.json" if name in TRANSFORMERS_CODECS | XCODECS else "meta.yaml")
    except OSError as error:
        pytest.skip(f"cannot download: {error}")
    codec = lace_hf.load_codec(name)
    if name in TRANSFORMERS_CODECS | XCODECS:
        assert_same_at_rate_one(codec, AutoModel.from_pretrained(name), fraction=0.95)
    elif name in ESPNET_CODECS:
        assert_same_at_rate_one(codec, real_espnet_generator(source), fraction=0.95)
    stoi = pytest.importorskip("pystoi").stoi
    clip = torch.from_numpy(lace_hf.audio.read_mono(lace_hf.hub.bundled.DEMO_CLIP, codec.config.sampling_rate))
    assert stoi(clip.numpy(), codec(clip[None, None]).audio_values[0, 0].numpy(), codec.config.sampling_rate) > 0.7


def real_espnet_generator(source):
    meta = source.settings("meta.yaml")
    settings = source.settings(meta["yaml_files"]["train_config"])
    is_dac = settings["codec"] == "dac"
    module = espnet_module("gan_codec.dac.dac" if is_dac else "gan_codec.soundstream.soundstream")
    generator = (module.DACGenerator if is_dac else module.SoundStreamGenerator)(
        **settings["codec_conf"]["generator_params"]
    )
    stored = torch.load(source.file(meta["files"]["model_file"]), "cpu", weights_only=True)
    report = generator.load_state_dict({k.removeprefix("codec.generator."): v for k, v in stored.items()}, strict=False)
    assert all(name.endswith("alpha") for name in report.missing_keys)
    return generator.eval()
