"""`import lace_hf` imports nothing slow, and yet registers the Auto classes, whatever is imported when."""

import pickle

import pytest
import transformers

import lace_hf
from lace_hf.hub import registration
from tests.helpers.subprocesses import run_python

# Only the Auto classes name our classes here, and the first two calls read no config.
LOAD_ALL = """
from transformers import AutoConfig, AutoFeatureExtractor, AutoModel, AutoModelForCausalLM, AutoProcessor, AutoTokenizer

extractor = AutoFeatureExtractor.from_pretrained(lace_hf.MINI_CODEC)
codec = AutoModel.from_pretrained(lace_hf.MINI_CODEC)
assert not [name for name in sys.modules if name.startswith(("lace_hf.tts", "lace_hf.lm"))]
processor = AutoProcessor.from_pretrained(lace_hf.MINI_TTS)
tokenizer = AutoTokenizer.from_pretrained(lace_hf.MINI_TTS)
tts = AutoModelForCausalLM.from_pretrained(lace_hf.MINI_TTS)
found = [extractor, codec, processor, tokenizer, tts, AutoConfig.for_model("lace_codec")]
assert all(type(each) is getattr(lace_hf, type(each).__name__) for each in found)
"""
# The other order, with transformers first, is that of `conftest.py`, and so of all other tests.
ORDERS = {
    "ours first": "import lace_hf\nassert not {'torch', 'transformers', 'numpy'} & set(sys.modules)",
    # The modules of the Auto classes are imported in the middle of ours, as in a worker that unpickles a config.
    "unpickled": """
config = pickle.loads(bytes.fromhex(sys.argv[1]))
from transformers import AutoModel
assert type(AutoModel.from_config(config)).__name__ == "LaceCodecModel"
import lace_hf
""",
    "threads": """
import lace_hf
from concurrent.futures import ThreadPoolExecutor
names = ["load_codec", "LaceFeatureExtractor", "LaceTokens", "encode_file", "register_backbone"]
assert [each.__name__ for each in ThreadPoolExecutor(5).map(lambda name: getattr(lace_hf, name), names)] == names
""",
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_auto_classes_load_our_models(order, tiny):
    # Without the collector, the imports take a fifth less time.
    program = f"import gc, pickle, sys\ngc.disable()\n{ORDERS[order]}\n{LOAD_ALL}\ngc.freeze()\nprint('loaded')"
    assert run_python("-c", program, pickle.dumps(tiny.config).hex()).stdout == "loaded\n"


def test_a_class_that_has_been_imported_replaces_its_placeholder():
    assert transformers.CONFIG_MAPPING[lace_hf.LaceCodecConfig.model_type] is lace_hf.LaceCodecConfig
    assert transformers.CONFIG_MAPPING[lace_hf.LaceTTSConfig.model_type] is lace_hf.LaceTTSConfig
    model_class = lace_hf.LaceTTSForCausalLM
    assert transformers.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING[lace_hf.LaceTTSConfig] is model_class


def test_each_placeholder_finds_its_class():
    for name, placeholder in registration._PLACEHOLDERS.items():
        real = placeholder.from_pretrained.__self__
        assert (real.__name__, real.__module__) == (name, placeholder.__module__)
    assert type(registration._PLACEHOLDERS["LaceCodecConfig"]()) is lace_hf.LaceCodecConfig


def test_the_public_names_are_listed_and_work():
    exec("from lace_hf import *", starred := {})
    assert starred["load_codec"] is lace_hf.codec.loading.load_codec
    assert "load_speech" not in starred
    assert {"__version__", "load_speech", "backbones", *lace_hf.__all__} <= set(dir(lace_hf))
    assert all(hasattr(lace_hf, name) for name in dir(lace_hf))
    with pytest.raises(AttributeError, match="has no attribute 'load_codecs'"):
        lace_hf.load_codecs  # noqa: B018
