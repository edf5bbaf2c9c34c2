"""Many live streams in one pass, against as many separate ones."""

import argparse
import functools
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

import lace_hf
from lace_hf.cli.flags import add_device
from lace_hf.utils import markdown_table

from .backbones import speech
from .timing import hardware, now

_WARM_UP_CHUNKS = 3

Push = Callable[[dict[int, Any]], dict[int, Any]]


def separately(make: Callable[[], Any], streams: int) -> Push:
    coders = [make() for _ in range(streams)]
    return lambda pieces: {key: coders[key].push(piece) for key, piece in pieces.items()}


def row(codec: lace_hf.LaceCodecModel, arguments: argparse.Namespace, pausing: float, **options: Any) -> list[str]:
    """Each stream starts elsewhere in the speech, and sits out this fraction of the pushes. The sides take turns."""
    streams = arguments.streams
    seconds = arguments.chunk_seconds
    chunks = arguments.chunks + _WARM_UP_CHUNKS
    sides: dict[str, tuple[Push, Push]] = {
        "together": (codec.live_encoders(streams, seconds, **options).push, codec.live_decoders(streams).push),
        "separate": (
            separately(functools.partial(codec.live_encoder, seconds, **options), streams),
            separately(codec.live_decoder, streams),
        ),
    }
    audio = speech(20)[0, 0]
    size = round(seconds * codec.config.sampling_rate)
    random = np.random.default_rng(0)
    encoding: dict[str, list[float]] = {name: [] for name in sides}
    decoding: dict[str, list[float]] = {name: [] for name in sides}
    is_same = []
    errors = []
    for chunk in range(chunks):
        keys = np.flatnonzero(random.random(streams) >= pausing).tolist()
        pieces = {key: audio.roll(-9973 * key - chunk * size)[:size] for key in keys}
        tokens = {}
        decoded = {}
        for name, (encode, decode) in sides.items():
            start = now()
            coded = encode(pieces)
            middle = now()
            tokens[name] = {key: own[0] for key, own in coded.items() if own}
            # Both sides decode the same tokens, so that their samples can be compared.
            decoded[name] = decode(tokens["together"])
            decoding[name].append(now() - middle)
            encoding[name].append(middle - start)
        for key, own in tokens["separate"].items():
            is_same.append(own.audio_codes.equal(tokens["together"][key].audio_codes))
        for key, own in decoded["separate"].items():
            if len(own):
                errors.append(float((decoded["together"][key] - own).abs().max()))
    return [_ratio(encoding), _ratio(decoding), f"{sum(is_same)} of {len(is_same)}", f"{max(errors, default=0):.0e}"]


def _ratio(seconds: dict[str, list[float]]) -> str:
    together = 1000 * median(seconds["together"][_WARM_UP_CHUNKS:])
    separate = 1000 * median(seconds["separate"][_WARM_UP_CHUNKS:])
    return f"{together:.0f} / {separate:.0f} = {together / separate:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="kyutai/mimi")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--chunk-seconds", type=float, default=0.08)
    parser.add_argument("--chunks", type=int, default=12, help="how many to time")
    add_device(parser)
    arguments = parser.parse_args()
    model = lace_hf.load_codec(arguments.model).to(arguments.device)
    rows = [
        ["the defaults", *row(model, arguments, 0)],
        ["8 plain layers", *row(model, arguments, 0, compression_rate=1, num_quantizers=8)],
        ["the defaults, and a tenth of the streams pause", *row(model, arguments, 0.1)],
    ]
    headings = ["options", "encoding, ms: together / separate", "decoding", "chunks with the same codes"]
    print(hardware(str(model.device)))
    print(markdown_table([*headings, "largest error in a sample"], rows))


if __name__ == "__main__":
    main()
