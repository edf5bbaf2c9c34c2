from argparse import ArgumentParser

import pytest
import torch
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import patch_environment, prepare_simple_launcher_cmd_env

from lace_hf.cli.flags import add_device
from lace_hf.devices import choose_device


def launcher(*flags):
    """The environment that `accelerate launch` makes for one process."""
    arguments = launch_command_parser().parse_args([*flags, "--mixed_precision=no", "--dynamo_backend=no", "script.py"])
    arguments.num_machines, arguments.use_cpu = 1, False
    return prepare_simple_launcher_cmd_env(arguments)[1]


@pytest.mark.parametrize(
    ("flags", "rank", "name", "expected"),
    [
        (None, None, None, "cpu"),
        (None, None, "cuda", "cuda"),
        ([], None, None, "cuda:0"),
        (["--cpu"], None, None, "cpu"),
        ([], 3, None, "cuda:3"),
        ([], 3, "cuda", "cuda:3"),
        ([], 3, "cuda:1", "cuda:1"),
        ([], 3, "cpu", "cpu"),
    ],
)
def test_the_device_on_a_machine_with_four_gpus(flags, rank, name, expected, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("os.environ", {} if flags is None else launcher(*flags))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    with patch_environment(**{} if rank is None else {"local_rank": rank}):
        assert choose_device(name) == torch.device(expected)


def test_the_flag_defaults_to_the_launchers_device(monkeypatch):
    monkeypatch.setattr("lace_hf.cli.flags.choose_device", lambda name: torch.device(name or "meta"))
    add_device(parser := ArgumentParser())
    assert [parser.parse_args(flags).device.type for flags in ([], ["--device", "cpu"])] == ["meta", "cpu"]
