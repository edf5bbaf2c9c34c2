"""Many live streams in one pass, against as many separate ones."""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import numpy as np
import torch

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


def row(codec: lace_hf.LaceCodecModel, arguments: argparse.Namespace, pausing: float, **options: Any) -> Iterator[str]:
    """Each stream starts elsewhere in the speech, and sits out this fraction of the pushes. The sides take turns."""
    streams, seconds, chunks = arguments.streams, arguments.chunk_seconds, arguments.chunks + _WARM_UP_CHUNKS
    sides: dict[str, tuple[Push, Push]] = {
        "together": (codec.live_encoders(streams, seconds, **options).push, codec.live_decoders(streams).push),
        "separate": (
            separately(functools.partial(codec.live_encoder, seconds, **options), streams),
            separately(codec.live_decoder, streams),
        ),
    }
    # On a CPU, a process's own time is not upset by others.
    clock = time.process_time if codec.device.type == "cpu" and torch.get_num_threads() == 1 else now
    audio, random, size = speech(20)[0, 0], np.random.default_rng(0), round(seconds * codec.config.sampling_rate)
    spent: dict[tuple[int, str], list[float]] = {(stage, name): [] for stage in (0, 1) for name in sides}
    worst, is_same = 0.0, list[bool]()
    for chunk in range(chunks):
        keys = np.flatnonzero(random.random(streams) >= pausing).tolist()
        pieces, tokens, outputs = {key: audio.roll(-9973 * key - chunk * size)[:size] for key in keys}, [], []
        for name, (encode, decode) in sides.items():
            start, coded, middle = clock(), encode(pieces), clock()
            tokens.append({key: own[0] for key, own in coded.items() if own})
            outputs.append(decode(tokens[0]))
            spent[0, name].append(middle - start)
            spent[1, name].append(clock() - middle)
        is_same += [own.audio_codes.equal(tokens[0][key].audio_codes) for key, own in tokens[1].items()]
        worst = max(
            [worst, *(float((outputs[0][key] - own).abs().max()) for key, own in outputs[1].items() if len(own))]
        )
    for stage in (0, 1):
        together, separate = (1000 * median(spent[stage, name][_WARM_UP_CHUNKS:]) for name in sides)
        yield f"{together:.0f} / {separate:.0f} = {together / separate:.2f}"
    yield f"{sum(is_same)} of {len(is_same)}"
    yield f"{worst:.0e}"


if __name__ == "__main__":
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
    print(hardware(str(model.device)))
    print(
        markdown_table(
            [
                "options",
                "encoding, ms: together / separate",
                "decoding",
                "chunks with the same codes",
                "largest error in a sample",
            ],
            rows,
        )
    )
