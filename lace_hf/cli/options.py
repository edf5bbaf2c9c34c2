"""The flags that several commands share."""

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import cast

import torch

from ..codec.configuration_lace_codec import LaceCodecConfig
from ..hub.bundled import DEFAULT_CODEC
from ..quantization.options import Options, Overrides
from ..segmentation import SEGMENTERS

Action = Callable[[argparse.Namespace], None]
"""What a command does. A command is a function that adds its arguments to a parser and returns its action."""


def add_model(parser: argparse.ArgumentParser, default: str = DEFAULT_CODEC) -> None:
    parser.add_argument("--model", default=default, help="a folder or a Hub id (default: %(default)s)")


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="replace existing files")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", help="a torch device, such as cuda (default: cpu)")


def add_codec_options(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of the options that a user would set, under its name in the config."""
    group = parser.add_argument_group("compression (the defaults are the model's)")
    group.add_argument("--bitrate", type=float, metavar="KBPS", help="choose a rate and depth for this, per channel")
    group.add_argument("--segmenter", choices=list(SEGMENTERS), help="how frames are merged")
    group.add_argument(
        "--compression-rate", type=_rates, metavar="RATE[,RATE...]", help="segments per frame, for all layers or each"
    )
    group.add_argument("--threshold", type=float, help="for cosine and density, in place of the rate")
    group.add_argument("--num-quantizers", type=int, metavar="N", help="layers used")
    group.add_argument("--max-duration", type=int, metavar="FRAMES", help="the longest segment")
    group.add_argument("--anchor-layer", type=_anchor, metavar="N|all", help="layers that choose boundaries freely")
    group.add_argument(
        "--layerwise", action=argparse.BooleanOptionalAction, help="whether each layer has segments of its own"
    )


def codec_options(arguments: argparse.Namespace, config: LaceCodecConfig) -> Overrides:
    """The overrides that the flags of `add_codec_options` ask for."""
    overrides = cast(Overrides, {field.name: getattr(arguments, field.name, None) for field in fields(Options)})
    if arguments.bitrate is None:
        return overrides
    return config.options_for_bitrate(1000 * arguments.bitrate, **overrides)


def _rates(text: str) -> float | list[float]:
    try:
        rates = [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers with commas between them") from None
    return rates if len(rates) > 1 else rates[0]


def _anchor(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError):  # A build of torch without CUDA raises the second.
        raise argparse.ArgumentTypeError(f"torch has no device {text!r} on this machine") from None
