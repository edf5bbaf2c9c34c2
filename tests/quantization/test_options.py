"""An option is declared once, and means the same as a field, a keyword and a flag."""

import copy
import itertools
import json
import pickle
import re
import shutil
from dataclasses import FrozenInstanceError, asdict

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoModel

from lace_hf import LaceCodecConfig, describe_file, encode_file, load_codec
from lace_hf.cli.flags import codec_options
from lace_hf.cli.main import parse
from lace_hf.data.token_sets import read_tokens
from lace_hf.quantization.options import CONTROL_NAMES, OPTION_NAMES, Control, OptionFields
from lace_hf.quantization.resolution import from_record
from tests.helpers import ROOT
from tests.helpers.corpora import tokenize
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec

# Mimi's defaults, as they are now and as 0.2 saved them.
SEARCH = {"bandwidth": 1.1, "full_rate_layers": 1, "beam_size": 8, "max_duration": 8}
MIMI = SEARCH | {"rate_control": "search", "nominal_rate": 0.8, "initial_penalty": 0.1}
OLD_MIMI = SEARCH | {"threshold": 0.1, "compression_rate": 0.8}
SIZES = {"hop_length": 1920, "codebook_size": 2048}
MODELS = [{}, MIMI, {"bandwidth": 2}, {"threshold": 2}, {"segmenter": "cosine", "threshold": 0.5, "anchor_layer": 2}]
MODELS += [{"compression_rate": [1, 0.5, 0.3], "num_quantizers": 3}, {"layerwise": False}]
VALUES = {
    "compression_rate": [1, 0.5, 0.2, [0.5, 1]],
    "threshold": [0.3, -0.5],
    "bandwidth": [0.55, 2, 99],
    "vbr": [True, False],
    "normalize": [True, False],
    "num_quantizers": [2, 10],
    "segmenter": ["joint", "dp", "cosine"],
    "max_duration": [2, 8],
    "anchor_layer": [1, "all"],
    "layerwise": [True, False],
    "full_rate_layers": [0, 2],
    "beam_size": [1, 4],
    "density_neighbors": [3],
    "density_penalty": [0.1],
    "rate_control": ["fixed", "search"],
    "nominal_rate": [0.6],
    "initial_penalty": [0.5],
}
calls = st.lists(st.sampled_from(OPTION_NAMES), max_size=4).flatmap(
    lambda names: st.fixed_dictionaries({name: st.sampled_from(VALUES[name]) for name in names})
)


def outcome(resolve):
    try:
        return resolve()
    except ValueError as error:
        return str(error)


def flags(options):
    values = {name: ",".join(map(str, v)) if isinstance(v, list) else v for name, v in options.items() if v is not None}
    words = ({"True": f"--{name}", "False": f"--no-{name}"}.get(str(v), f"--{name}={v}") for name, v in values.items())
    return [word.replace("_", "-") for word in words]


def test_the_manual_explains_every_option():
    table = (ROOT / "docs/reference/options.md").read_text(encoding="utf-8").split("| option |")[1].split("\n\n")[0]
    first_cells = "".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(OPTION_NAMES)


@settings(max_examples=400)
@given(st.sampled_from(MODELS), calls)
def test_a_field_a_keyword_and_a_flag_agree(model, call):
    config = LaceCodecConfig(**SIZES, **model)
    expected = outcome(lambda: config.options(**call))
    assert outcome(lambda: LaceCodecConfig.from_dict(config.to_dict(), **call).options()) == expected
    assert outcome(lambda: config.changed(**call).options()) == expected
    assert outcome(lambda: config.options(**codec_options(parse(["encode", "a", "b", *flags(call)])))) == expected
    if len(call) == 1:
        setattr(config, *next(iter(call.items())))
        assert outcome(config.options) == expected


@settings(max_examples=300)
@given(st.sampled_from(MODELS), calls, st.sampled_from(MODELS))
def test_stored_options_mean_the_same_to_any_model(model, call, other_model):
    options = outcome(lambda: LaceCodecConfig(**SIZES, **model).options(**call))
    assume(not isinstance(options, str))
    record, other = json.loads(json.dumps(asdict(options))), LaceCodecConfig(**SIZES, **other_model)
    assert sum(record[name] is not None for name in CONTROL_NAMES) == 1
    assert from_record(record) == other.options(**record) == options
    other.update(record)
    assert LaceCodecConfig.from_dict(json.loads(other.to_json_string())).options() == options


@pytest.mark.parametrize("fields", [{"compression_rate": 1}, {"num_quantizers": 3}])
def test_a_rate_of_1_or_a_depth_alone_is_plain_rvq_on_mimi(fields, tmp_path):
    codec, audio = tiny_codec("mimi", **MIMI), speech()[None, None]
    codec.save_pretrained(tmp_path)
    plain = tiny_codec("mimi").encode(audio, compression_rate=1).audio_codes[:, : fields.get("num_quantizers")]
    assert not codec.encode(audio).audio_codes[:, :3].equal(plain[:, :3])
    assert codec.encode(audio, **fields).audio_codes.equal(plain)
    assert AutoModel.from_pretrained(tmp_path, **fields).encode(audio).audio_codes.equal(plain)


def test_frozen_options_are_taken_as_they_are(tmp_path, wav):
    codec, audio = tiny_codec("mimi", **MIMI), speech()[None, None]
    tokens = codec.encode(audio, compression_rate=0.5, num_quantizers=3)
    again = codec.encode(audio, options=tokens.options)
    assert again.options is tokens.options
    assert again.audio_codes.equal(tokens.audio_codes)
    assert codec(audio, options=tokens.options).options is tokens.options
    assert codec.live_encoder(options=(own := codec.config.options())).options is own
    encode_file(wav, tmp_path / "a.lace", codec, options=tokens.options)
    assert describe_file(tmp_path / "a.lace")["num_quantizers"] == 3
    with pytest.raises(ValueError, match="contradicts beam_size"):
        codec.encode(audio, options=tokens.options, beam_size=2)
    with pytest.raises(ValueError, match=r"write \*\*options"):
        codec.encode(audio, options=asdict(tokens.options))
    with pytest.raises(ValueError, match="num_quantizers must be"):
        codec.encode(audio, options=LaceCodecConfig(num_codebooks=99).options())


def assigned(config, pairs):
    for name, value in pairs:
        setattr(config, name, value)
    return config


@pytest.mark.parametrize("model", [{}, MIMI])
@pytest.mark.parametrize(
    "call",
    [
        {"threshold": 0.9, "segmenter": "cosine"},
        {"beam_size": 4, "compression_rate": 0.5, "full_rate_layers": 2},
        {"num_quantizers": 8, "threshold": 0.1},
    ],
)
def test_assignments_in_any_order_are_one_call(model, call):
    expected = LaceCodecConfig(**SIZES, **model).changed(**call)
    for pairs in itertools.permutations(call.items()):
        config = assigned(LaceCodecConfig(**SIZES, **model), pairs)
        assert config == expected
        assert config.to_json_string() == expected.to_json_string()


@pytest.mark.parametrize(
    ("pairs", "call"),
    [
        ([("threshold", 2), ("compression_rate", 0.5)], {"compression_rate": 0.5}),
        ([("threshold", 2), ("bandwidth", 2)], {"bandwidth": 2, "rate_control": "search", "initial_penalty": 2}),
        ([("num_quantizers", 3), ("bandwidth", 0.3)], {"bandwidth": 0.3}),
        ([("bandwidth", 2), ("num_quantizers", 3)], {"compression_rate": 1, "num_quantizers": 3}),
        ([("threshold", 2), ("threshold", None), ("max_duration", 8)], {"max_duration": 8}),
    ],
)
def test_a_later_assignment_replaces_one_that_it_contradicts(pairs, call):
    assert assigned(LaceCodecConfig(), pairs).options() == LaceCodecConfig().options(**call)


def test_a_copy_remembers_assignments_and_an_update_makes_them_defaults():
    config = assigned(LaceCodecConfig(), [("beam_size", 4)])
    for other in (copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert assigned(other, [("compression_rate", 0.5)]).beam_size == 4
    config.update({"max_duration": 8})
    config.compression_rate = 0.5
    assert (config.beam_size, config.max_duration) == (1, 8)


def test_a_bandwidth_follows_the_latest_rate_unless_the_model_says_how_to_meet_it():
    config = LaceCodecConfig().changed(threshold=1).changed(compression_rate=0.8)
    assert config.options(bandwidth=4) == LaceCodecConfig(compression_rate=0.8).options(bandwidth=4)
    assert LaceCodecConfig(**SIZES, **MIMI).changed(compression_rate=0.5).nominal_rate == 0.8


def test_none_in_from_pretrained_keeps_the_models_own_value(tmp_path):
    codec = tiny_codec("mimi", **MIMI)
    codec.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, **dict.fromkeys(OPTION_NAMES))
    assert loaded.config.options() == codec.config.options()


def test_numpy_scalars_can_be_saved():
    call = {"threshold": np.float32(0.5), "num_quantizers": np.int64(3), "layerwise": np.False_}
    saved = json.loads(LaceCodecConfig().changed(**call).to_json_string())
    assert {name: saved[name] for name in call} == {"threshold": 0.5, "num_quantizers": 3, "layerwise": False}


def test_a_negative_flag_is_refused_as_it_was_written():
    with pytest.raises(ValueError, match=r'if not "all", .* at least 1, not -1\.$'):
        LaceCodecConfig().options(**codec_options(parse(["encode", "a", "b", "--anchor-layer", "-1"])))


def test_a_control_replaces_the_one_before_it():
    config = LaceCodecConfig(**SIZES, **MIMI)
    assert [config.options(bandwidth=kbps).num_quantizers for kbps in (None, 0.55, 2.2)] == [10, 5, 20]
    rate, penalty = config.options(compression_rate=0.5), config.options(threshold=2)
    assert (rate.control, rate.beam_size, rate.full_rate_layers, rate.num_quantizers) == (Control.FIXED_RATE, 1, 0, 32)
    assert (penalty.control, penalty.beam_size, penalty.full_rate_layers) == (Control.PENALTY, 8, 1)
    assert config.options(segmenter="cosine", threshold=0.5).control is Control.SIMILARITY
    assert config.options(compression_rate=0.5, full_rate_layers=1).full_rate_layers == 1
    with pytest.raises(FrozenInstanceError):
        rate.threshold = 1


@pytest.mark.parametrize(
    ("old", "call"),
    [
        ({"num_quantizers": 10}, {}),
        ({"bandwidth": None, "num_quantizers": 8}, {"threshold": 0.1, "num_quantizers": 8}),
        ({"bandwidth": None, "threshold": None, "compression_rate": 0.5, "beam_size": 1}, {"compression_rate": 0.5}),
    ],
)
def test_options_that_0_2_stored_keep_their_meaning(old, call):
    stored = json.loads((ROOT / "tests/fixtures/0.2/flat/lace_tokens.json").read_bytes())["options"]
    stored |= OLD_MIMI | {"num_quantizers": 32} | old
    config = LaceCodecConfig(**SIZES, **MIMI)
    assert from_record(stored) == config.options(**stored) == config.options(**call, vbr=False)
    assert LaceCodecConfig.from_dict(SIZES | stored).options() == config.options(**call, vbr=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bandwidth": 2, "num_quantizers": 2}, "contradicts num_quantizers"),
        ({"bandwidth": 2, "threshold": 1}, "contradicts threshold"),
        ({"bandwidth": float("nan")}, "positive number of kbps"),
        ({"bandwidth": 1100}, "out of this model's range"),
        ({"bandwidth": 2, "full_rate_layers": 1}, 'needs rate_control="search"'),
        ({"bandwidth": 2, "rate_control": "search", "segmenter": "cosine"}, "cosine does not take"),
        ({"bandwidth": 2, "rate_control": "vbr"}, '"fixed" or "search"'),
        ({"rate_control": "serach"}, '"fixed" or "search"'),
        ({"nominal_rate": 2, "threshold": 1}, "nominal_rate must be above 0"),
        ({"initial_penalty": -1}, "initial_penalty must be a positive"),
        ({"bandwidth": 2, "rate_control": "search", "full_rate_layers": 33}, "full_rate_layers .* from 0 to 32"),
        ({"segmenter": ["dp"]}, "Unknown segmenter"),
        ({"beam_size": 0}, "from 1 to 256"),
        ({"full_rate_layers": -1, "threshold": 1}, "at least 0"),
        ({"full_rate_layers": 1, "threshold": 1, "layerwise": False}, "contradicts layerwise"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LaceCodecConfig().options(**options)


def test_a_config_and_a_token_set_from_before_an_option_open_and_resume(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
    config, record = tmp_path / "codec/config.json", tmp_path / "tokens/lace_tokens.json"
    for path in (config, record):
        settings = json.loads(path.read_text())
        del settings.get("options", settings)["density_neighbors"]
        path.write_text(json.dumps(settings))
    assert load_codec(tmp_path / "codec").config.density_neighbors == OptionFields().density_neighbors
    next((tmp_path / "tokens/data").iterdir()).unlink()
    rows, resumed = read_tokens(tokenize(tmp_path, tmp_path / "tokens"))
    assert (rows.to_list(), resumed) == (read_tokens(corpus / "tokens")[0].to_list(), read_tokens(corpus / "tokens")[1])
