"""Streaming: the time for each chunk, or with a folder of speech, quality against the length of a chunk."""

import argparse
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import MimiModel

import lace_hf
from lace_hf.evaluation.corpus import Clip, Corpus
from lace_hf.evaluation.metrics import MetricModels, Ratio
from lace_hf.evaluation.report import results_table
from lace_hf.evaluation.runner import Evaluator
from lace_hf.evaluation.systems import Codec, SystemOutput
from lace_hf.utils import markdown_table
from tests.helpers.streaming import round_trip

from .backbones import speech
from .timing import hardware, now, race

_WARM_UP_CHUNKS = 3

# How to encode a piece of audio, and how to decode one of its chunks.
Steps = tuple[Callable[[torch.Tensor], list[Any]], Callable[[Any], object]]


@dataclass(frozen=True)
class LiveCodec:
    """A system for the evaluator."""

    system: Codec
    chunk_seconds: float | None

    @property
    def sampling_rate(self) -> int:
        return self.system.sampling_rate

    def describe(self) -> dict[str, Any]:
        return self.system.describe() | {"chunk_seconds": self.chunk_seconds}

    def __call__(self, clip: Clip) -> SystemOutput:
        codec = self.system.codec
        audio = torch.from_numpy(clip.audio)
        tokens = codec.encode(audio[None, None], chunk_seconds=self.chunk_seconds, **self.system.options)
        (ids,) = lace_hf.flatten_tokens(tokens, codec.config.codebook_size)
        decoded = codec.decode(**tokens).audio_values[0, 0].numpy(force=True)
        if self.chunk_seconds and codec.live_decoder().delay_seconds:  # Otherwise that is the streamed audio too.
            _, decoded = round_trip(codec, audio, self.chunk_seconds, **self.system.options)
        return SystemOutput([("", decoded)], {"segments": Ratio(len(ids), len(audio) / self.sampling_rate)})


def quality(codec: lace_hf.LaceCodecModel, corpus: Corpus, folder: Path, lengths: list[float]) -> str:
    evaluator = Evaluator(corpus, ["wer", "mos", "pesq"], MetricModels(asr_model="facebook/wav2vec2-base-960h"))
    systems = {"plain": LiveCodec(Codec(codec, {"num_quantizers": 8, "compression_rate": 1}), None)}
    systems["the whole clip"] = LiveCodec(Codec(codec, {}), None)
    systems |= {f"chunks of {each:g} s": LiveCodec(Codec(codec, {}), each) for each in lengths}
    folder.mkdir(parents=True, exist_ok=True)
    rows = {label: evaluator.run(system, folder / f"{label}.json", label=label) for label, system in systems.items()}
    return results_table(rows, without=[]).replace("segments/s, all layers", "flat ids/s")


def corpus_speed(codec: lace_hf.LaceCodecModel, lengths: list[float]) -> str:
    """Sixteen clips of 4 s, as `lace tokenize` codes them with and without `--batch-size 16`."""
    clips = speech(64).view(16, 1, -1)
    rows = []
    for seconds in [None, *lengths]:
        encode = functools.partial(codec.encode, clips, chunk_seconds=seconds)
        times = race({"alone": encode, "together": functools.partial(encode, batched=True)}, 1, warm_up=seconds is None)
        is_same = (lace_hf.expand_codes(encode()) == lace_hf.expand_codes(encode(batched=True))).flatten(1).all(1)
        rows.append(
            [str(seconds or "whole"), *(f"{64 / each:.1f}" for each in times.values()), f"{is_same.sum()} of 16"]
        )
    return markdown_table(["chunk (s)", "times real time, alone", "together", "clips with the same codes"], rows)


def our_steps(codec: lace_hf.LaceCodecModel, chunk_seconds: float, **options: Any) -> Steps:
    return codec.live_encoder(chunk_seconds, **options).push, codec.live_decoder().push


def transformers_steps(model: Any) -> Steps:
    """With every cache that `MimiModel` has. Its decoder has none for its convolutions."""
    suffix = "cache" if "encoder_cache" in inspect.signature(model.encode).parameters else "past_key_values"
    encoding = dict.fromkeys([f"encoder_{suffix}", "padding_cache"])
    decoding = dict.fromkeys([f"decoder_{suffix}"])
    model.config.use_cache = True

    def encode(samples: torch.Tensor) -> list[torch.Tensor]:
        output = model.encode(samples[None, None], num_quantizers=8, use_streaming=True, **encoding)
        encoding.update({name: output.get(name) for name in encoding})
        return [output.audio_codes]

    def decode(codes: torch.Tensor) -> None:
        output = model.decode(codes, **decoding)
        decoding.update({name: output.get(name) for name in decoding})

    return encode, decode


@torch.no_grad()
def times(contenders: dict[str, Steps], chunk_seconds: float, count: int) -> Iterator[list[str]]:
    """They take turns at each chunk."""
    spent: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in contenders}
    for samples in speech(chunk_seconds * (count + _WARM_UP_CHUNKS))[0, 0].chunk(count + _WARM_UP_CHUNKS):
        for name, (encode, decode) in contenders.items():
            start = now()
            chunks = encode(samples)
            middle = now()
            for chunk in chunks:
                decode(chunk)
            spent[name][0].append(middle - start)
            spent[name][1].append(now() - middle)
    for name, sides in spent.items():
        figures = (1000 * np.percentile(side[_WARM_UP_CHUNKS:], [50, 99]) for side in sides)
        yield [f"{1000 * chunk_seconds:.0f}", name, *(f"{median:.0f} ({worst:.0f})" for median, worst in figures)]


def speed(codec: lace_hf.LaceCodecModel, lengths: list[float], count: int) -> str:
    rows: list[list[str]] = []
    for seconds in lengths:
        contenders = {"ours": our_steps(codec, seconds)}
        if codec.config.backbone_type == "mimi":
            contenders["ours, 8 plain layers"] = our_steps(codec, seconds, compression_rate=1, num_quantizers=8)
            contenders["transformers, the same"] = transformers_steps(MimiModel.from_pretrained("kyutai/mimi"))
        rows += times(contenders, seconds, count)
    headings = ["chunk (ms)", "coder", "encoding, ms: median (99th percentile)", "decoding"]
    return f"{hardware()}\n\n{markdown_table(headings, rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="kyutai/mimi")
    parser.add_argument("--chunk-seconds", type=float, nargs="+", default=[0.08, 0.32], help="whole frames")
    parser.add_argument("--chunks", type=int, default=140, help="how many to time")
    parser.add_argument("--quality", nargs=2, metavar=("DATA", "FOLDER"), help="speech, and a folder for the numbers")
    parser.add_argument("--corpus", action="store_true", help="time whole clips that are coded in chunks")
    parser.add_argument("--split", help="a subfolder of the speech")
    parser.add_argument("--limit", type=int, help="take this many clips, spread evenly")
    arguments = parser.parse_args()
    model = lace_hf.load_codec(arguments.model)
    if arguments.quality:
        clips = Corpus(arguments.quality[0], arguments.split, limit=arguments.limit)
        print(quality(model, clips, Path(arguments.quality[1]), arguments.chunk_seconds))
    elif arguments.corpus:
        print(corpus_speed(model, arguments.chunk_seconds))
    else:
        print(speed(model, arguments.chunk_seconds, arguments.chunks))


if __name__ == "__main__":
    main()
