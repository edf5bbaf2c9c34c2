"""The arguments that several commands share, and `-` as standard input or output."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from ..devices import choose_device
from ..hub.bundled import BUNDLED_MODELS, DEFAULT_CODEC
from ..interrupts import STOP_SIGNALS, interrupts_held
from ..quantization.options import OPTION_NAMES, OptionFields, Overrides

if TYPE_CHECKING:
    import torch

PIPE = "-"

Action = Callable[[argparse.Namespace], None]
"""What a command does. A command is a function that adds its arguments to a parser and returns its action.

Every start builds every parser, so an action imports whatever is slow to import, such as torch or NumPy, when it runs.
"""


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_CODEC, help="a folder or a Hub id (default: %(default)s)")


def model_files(arguments: argparse.Namespace) -> list[Path]:
    """The files of the given model and of the bundled ones. No output may replace one."""
    from ..hub.source import Source

    folders: list[Path | None] = [Path(folder) for folder in BUNDLED_MODELS.values()]
    if arguments.model and arguments.model not in BUNDLED_MODELS:
        folders.append(Source.named(arguments.model).local_folder())
    patterns = ("*.json", "*.safetensors", "*.bin", "*.pth", "*.yaml", "*.py")
    return [path for folder in filter(None, folders) for pattern in patterns for path in folder.glob(pattern)]


def add_corpus(parser: argparse.ArgumentParser, default_split: str) -> None:
    parser.add_argument("data", help="a corpus: a folder, a table or manifest, or a Hub id")
    hint = f"a split or a subfolder, or several joined with + (default: {default_split} if there are splits)"
    parser.add_argument("--split", help=hint)
    hint = "the columns that have no usual name, such as text=words,speaker_id=who"
    parser.add_argument("--columns", type=_columns, action=_Merge, metavar="KEY=NAME,...", help=hint)


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="replace existing files")


def add_device(parser: argparse.ArgumentParser) -> None:
    hint = "a torch device, such as cuda (default: cpu, or the GPU that `accelerate launch` gives)"
    # argparse converts a default too, if it is a string.
    parser.add_argument("--device", type=device_named, default="", help=hint)


def device_named(text: str) -> "torch.device":
    """The device that the value of `--device` chooses."""
    import torch

    try:
        return torch.empty(0, device=choose_device(text or None)).device
    except (RuntimeError, AssertionError):  # A build of torch without CUDA raises the second.
        raise argparse.ArgumentTypeError(f"torch has no device {text!r} on this machine") from None


def add_batch_size(parser: argparse.ArgumentParser) -> None:
    """Add `--batch-size`, which is None unless it is given."""
    hint = "code N clips together; 1 is exact (default: 1 on a CPU, and batches by seconds of audio on a GPU)"
    parser.add_argument("--batch-size", type=_at_least_one, metavar="N", help=hint)


def add_codec_options(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each option, under its name in the config."""
    group = parser.add_argument_group("compression (the defaults are the model's)")
    for option in fields(OptionFields):
        flag = "--" + option.name.replace("_", "-")
        if option.type in (bool, bool | None):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=option.metadata["help"])
        else:
            aliases = ["--bitrate"] if option.name == "bandwidth" else []
            group.add_argument(flag, *aliases, type=_option_value, **option.metadata)


def codec_options(arguments: argparse.Namespace) -> Overrides:
    """The overrides that the flags of `add_codec_options` ask for."""
    return {name: getattr(arguments, name) for name in OPTION_NAMES}


class _Merge(argparse.Action):
    """A flag that is given again adds to its mapping."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | values)


def _columns(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(sign for _, sign, _ in pairs):
        raise argparse.ArgumentTypeError(f"must be pairs such as text=words,speaker_id=who, not {text!r}")
    return {key.strip(): name.strip() for key, _, name in pairs}


def _option_value(text: str) -> Any:
    """A number, a list of numbers with commas between them, or else a word. `Options` says which would be right."""
    try:
        numbers = [int(part) if part.removeprefix("-").isdecimal() else float(part) for part in text.split(",")]
    except ValueError:
        return text
    return numbers if len(numbers) > 1 else numbers[0]


def _at_least_one(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def input_of(argument: str) -> Path | BinaryIO:
    """The path, or standard input."""
    if argument != PIPE:
        return Path(argument)
    if sys.stdin.isatty():
        raise ValueError("- reads standard input, which is the terminal. Pipe a file in.")
    return sys.stdin.buffer


def output_of(argument: str) -> Path | BinaryIO:
    """The path, or standard output."""
    if argument != PIPE:
        return Path(argument)
    if sys.stdout.isatty():
        raise ValueError("- writes to standard output, which is the terminal. Pipe it on, or name a file.")
    return cast(BinaryIO, _StandardOutput())


@contextmanager
def recording_from(source: Path | BinaryIO) -> Iterator[None]:
    """If this is a pipe, hold interrupts while the model loads too, so that they do not cost the audio in it."""
    with nullcontext() if isinstance(source, Path) or source.seekable() else interrupts_held():
        if os.name == "posix":  # `__main__.py` has blocked them until now.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield


class _StandardOutput(io.RawIOBase):
    """Never seeks, even in a file: after a shell's `>>`, every write lands at the end."""

    name = "<stdout>"

    def write(self, data: Any) -> int:
        size = sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return size

    def fileno(self) -> int:
        return sys.stdout.fileno()
