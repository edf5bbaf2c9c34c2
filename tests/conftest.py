import os
import re

import pytest
import soundfile
import torch
from hypothesis import settings
from transformers import AutoModel

import lace_hf
from tests.helpers.corpora import write_openslr, write_parquet, write_tokenized
from tests.helpers.signals import speech
from tests.helpers.tiny_models import SMALL_MODEL, TINY, tiny_codec, tiny_tts

# The models are tiny, and torch's threads slow down badly when tests share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# Seeded, and with no deadline: the first example compiles the kernels.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--only-skip", metavar="PATTERN", help="fail any test that skips for a reason that does not match")


def _fail_unexpected_skip(report, config):
    allowed = config.getoption("--only-skip")
    if allowed and report.skipped and not re.search(allowed, str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"This skip was not expected: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_unexpected_skip((yield), collector.config)


@pytest.fixture(scope="session")
def mini():
    return AutoModel.from_pretrained(lace_hf.MINI_CODEC)


@pytest.fixture(scope="session")
def small():
    return AutoModel.from_pretrained(lace_hf.SMALL_CODEC)


@pytest.fixture(scope="session")
def tiny():
    return tiny_codec()


@pytest.fixture(scope="session", params=TINY)
def codec(request):
    """A tiny codec on each backbone in turn."""
    return tiny_codec(request.param)


@pytest.fixture
def wav(tmp_path):
    """One second of speech in a file."""
    soundfile.write(tmp_path / "speech.wav", speech(), 24_000)
    return tmp_path / "speech.wav"


@pytest.fixture(scope="session")
def openslr(tmp_path_factory):
    return write_openslr(tmp_path_factory.mktemp("openslr"))


@pytest.fixture(scope="session")
def parquet(tmp_path_factory):
    return write_parquet(tmp_path_factory.mktemp("parquet"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_tokenized(tmp_path_factory.mktemp("tts"))


@pytest.fixture(scope="session", autouse=True)
def _datasets_cache(tmp_path_factory):
    """Keeps the tests' data sets out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("datasets")
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        patch.setattr("datasets.config.HF_DATASETS_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def tts():
    return tiny_tts()


@pytest.fixture(scope="session", params=["paper", "all", "voices", *SMALL_MODEL])
def any_tts(request):
    """A tiny model in the paper's layout, then with the options for small models together and one by one."""
    layouts = {"paper": {}, "all": SMALL_MODEL, "voices": SMALL_MODEL | {"attend_to_reference": True}}
    return tiny_tts(text_dropout=0.1, **layouts.get(request.param, {request.param: True}))
