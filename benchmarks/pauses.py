"""What `vbr` and `normalize` do to the size of files, to speech that is turned down, and to the time to encode."""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import lace_hf
from lace_hf.audio.samples import Samples
from lace_hf.evaluation.corpus import Clip, Corpus
from lace_hf.evaluation.metrics import SCORERS, MetricModels, Pair
from lace_hf.evaluation.systems import Codec
from lace_hf.utils import markdown_table

from .search import ThroughFile
from .timing import hardware, race


def _decibels(audio: Samples) -> float:
    return float(10 * np.log10(np.mean(np.square(audio, dtype=np.float64))))


def _pesq(clips: list[Clip], decoded: list[Samples], rate: int) -> str:
    score = SCORERS["pesq"](MetricModels())
    scores = [score(Pair(audio, clip.audio, rate)).total for clip, audio in zip(clips, decoded, strict=True)]
    return f"{np.mean(scores):.2f}"


def files(codec: lace_hf.LaceCodecModel, clips: list[Clip]) -> Iterator[list[str]]:
    """The kbps count every byte of the files."""
    yield ["vbr", "kbps", "PESQ"]
    for vbr in (False, True):
        outputs = list(map(ThroughFile(Codec(codec, {"vbr": vbr})), clips))
        bits, seconds = np.sum([output.costs["bitrate"] for output in outputs], 0)
        decoded = [output.audio[0][1] for output in outputs]
        yield [str(vbr), f"{bits / seconds / 1000:.2f}", _pesq(clips, decoded, codec.config.sampling_rate)]


def levels(codec: lace_hf.LaceCodecModel, clips: list[Clip]) -> Iterator[list[str]]:
    """Each clip is scaled so that its RMS is at the row's level."""
    yield ["level (dBFS)", "normalize", "PESQ", "level out less in (dB), mean", "worst"]
    for level, normalize in [(None, True), (-45, True), (-60, True), (-45, False), (-60, False)]:
        gains = [0 if level is None else level - _decibels(clip.audio) for clip in clips]
        systems = (Codec(codec, {"normalize": normalize}, gain_db=gain) for gain in gains)
        decoded = [system(clip).audio[0][1] for system, clip in zip(systems, clips, strict=True)]
        errors = [_decibels(audio) - _decibels(clip.audio) for audio, clip in zip(decoded, clips, strict=True)]
        scores = [_pesq(clips, decoded, codec.config.sampling_rate), f"{np.mean(errors):+.1f}"]
        yield [str(level or "as recorded"), str(normalize), *scores, f"{max(errors, key=abs):+.1f}"]


def time(codec: lace_hf.LaceCodecModel, clips: list[Clip]) -> Iterator[list[str]]:
    """The first 30 s of each clip."""
    yield ["vbr", f"seconds to encode ({hardware()})"]
    inputs = [torch.from_numpy(clip.audio[: 30 * codec.config.sampling_rate])[None, None] for clip in clips]

    def encode(vbr: bool) -> list[lace_hf.LaceTokens]:
        return [codec.encode(audio, vbr=vbr) for audio in inputs]

    for name, seconds in race({str(vbr): partial(encode, vbr) for vbr in (False, True)}, rounds=3).items():
        yield [name, f"{seconds:.2f}"]


def main() -> None:
    jobs = {job.__name__: job for job in (files, levels, time)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=jobs)
    parser.add_argument("data", help="a folder of audio, or LibriTTS")
    parser.add_argument("--model", default="kyutai/mimi")
    parser.add_argument("--limit", type=int, help="take this many clips, spread evenly")
    arguments = parser.parse_args()
    model = lace_hf.load_codec(arguments.model)
    corpus = Corpus(arguments.data, limit=arguments.limit)
    headings, *rows = jobs[arguments.what](model, list(corpus.clips(model.config.sampling_rate)))
    print(markdown_table(headings, rows))


if __name__ == "__main__":
    main()
