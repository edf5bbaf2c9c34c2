"""The `lace` command line, parsed and run."""

import argparse
import difflib
import re

from .. import __version__
from ..utils import one_line_errors
from .codec import decode, demo, encode, info
from .evaluation import evaluate, listen, plot
from .flags import device_named
from .models import convert, export, publish, train
from .reproduce import reproduce
from .tts import speak, tokenize

COMMANDS = [demo, encode, decode, info, plot, convert, evaluate, reproduce, listen, tokenize, speak, train, publish]
COMMANDS += [export]
_WITHOUT_MODELS = (info, listen)


def parse(argv: list[str]) -> argparse.Namespace:
    """The arguments in `argv`, which lacks the program's name, with the command's `action`."""
    parser = argparse.ArgumentParser(prog="lace", description="Compress, tokenize and synthesize speech with LACE.")
    parser.add_argument("--version", action="version", version=f"lace-hf {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        own = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        own.set_defaults(action=command(own), parser=own, needs_models=command not in _WITHOUT_MODELS)
        own.register("type", device_named, str)  # It needs torch, so it waits until the rest is known to be right.
    arguments, unknown = parser.parse_known_args(argv)
    if "overrides" in arguments:  # argparse leaves over those that follow a flag.
        arguments.overrides = [*arguments.overrides, *(word for word in unknown if not word.startswith("-"))]
        unknown = [word for word in unknown if word.startswith("-")]
    if unknown:
        arguments.parser.error(_unknown_argument(unknown[0], arguments.parser))
    if "device" in arguments:
        try:
            arguments.device = device_named(arguments.device)
        except argparse.ArgumentTypeError as error:
            arguments.parser.error(f"argument --device: {error}")
    return arguments


def execute(arguments: argparse.Namespace) -> None:
    """Run the command that `parse` found."""
    with one_line_errors("lace"):
        arguments.action(arguments)


def run(argv: list[str]) -> None:
    """Run the command that `argv` gives."""
    execute(parse(argv))


def _unknown_argument(word: str, parser: argparse.ArgumentParser) -> str:
    flags = re.findall(r"--[\w-]+", parser.format_help())
    close = difflib.get_close_matches(word.partition("=")[0], flags, n=1)
    return f"unknown argument {word}. Did you mean {close[0]}?" if close else f"unknown argument {word}"
