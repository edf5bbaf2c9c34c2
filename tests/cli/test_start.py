"""A command imports only what it needs."""

import pytest

from lace_hf import encode_file
from lace_hf.cli.main import COMMANDS
from tests.helpers.subprocesses import run_python

SLOW = {"torch", "transformers", "huggingface_hub", "datasets", "av", "soundfile", "tqdm", "numpy", "numba"}
LIST_MODULES_AT_EXIT = """
import atexit, runpy, sys
atexit.register(lambda: print("\\n", *sys.modules))
runpy.run_module("lace_hf", run_name="__main__")
"""


def lace(*arguments, status=0):
    """What the command printed, and the modules that it imported."""
    result = run_python("-c", LIST_MODULES_AT_EXIT, *arguments, check=False)
    assert result.returncode == status, result.stderr
    printed, _, modules = result.stdout.rstrip().rpartition("\n")
    assert "lace_hf.cli.main" in modules.split()
    return printed + result.stderr, set(modules.split())


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("--help", 0, COMMANDS[-1].__name__),
        ("--version", 0, "lace-hf 0."),
        ("encode --help", 0, "density"),
        ("listen create --help", 0, "--utterances"),
        ("", 2, "required: COMMAND"),
        ("encode a.wav", 2, "required: output"),
        ("encode a.wav a.lace --device cpu --bitrat3 2", 2, "Did you mean --bitrate?"),
        ("decode a.lace - --format mp5", 2, "opus"),
    ],
)
def test_help_and_usage_errors_import_nothing_slow(line, status, expected):
    printed, modules = lace(*line.split(), status=status)
    assert expected in printed
    assert modules & SLOW == set()


def test_info_imports_only_what_the_format_needs(tiny, wav, tmp_path):
    encode_file(wav, tmp_path / "a.lace", tiny)
    printed, modules = lace("info", tmp_path / "a.lace")
    assert "1.00 s, 24000 Hz" in printed
    assert modules & SLOW == {"numpy", "numba"}


def test_the_codecs_commands_import_no_other_model_and_no_training(tmp_path):
    printed, modules = lace("demo", tmp_path)
    assert "decoded.wav" in printed
    unused = ("lace_hf.tts", "lace_hf.lm", "lace_hf.data", "lace_hf.training", "lace_hf.cli.publishing")
    assert [name for name in modules if name.startswith(unused)] == []
