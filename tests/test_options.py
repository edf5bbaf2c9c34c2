"""An option is declared once, and all else follows."""

import json
import re
import shutil

import pytest

from lace_hf import LaceCodecConfig, load_codec
from lace_hf.cli.main import parse
from lace_hf.cli.options import codec_options
from lace_hf.data.token_sets import read_tokens
from lace_hf.quantization.options import OPTION_NAMES, OptionFields

from .corpora import tokenize
from .helpers import ROOT


def test_the_manual_explains_every_option():
    table = (ROOT / "docs/codec.md").read_text(encoding="utf-8").split("| option |")[1].split("\n\n")[0]
    first_cells = "".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(OPTION_NAMES)


@pytest.mark.parametrize(
    "given",
    [
        {"segmenter": "density", "threshold": -0.5, "density_neighbors": 3, "density_penalty": 0.1, "layerwise": False},
        {"compression_rate": 0.5, "num_quantizers": 2, "max_duration": 3, "anchor_layer": 1},
        {"bandwidth": 2.5, "beam_size": 4},
        {"threshold": 2.5, "full_rate_layers": 1},
    ],
)
def test_flags_and_saved_configs_carry_the_options(given, tmp_path):
    flags = [f"--no-{name}" if value is False else f"--{name}={value}" for name, value in given.items()]
    options = codec_options(parse(["encode", "a", "b", *(flag.replace("_", "-") for flag in flags)]))
    assert options == dict.fromkeys(OPTION_NAMES) | given
    LaceCodecConfig(**given).save_pretrained(tmp_path)
    assert LaceCodecConfig.from_pretrained(tmp_path).options() == LaceCodecConfig().options(**given)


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
