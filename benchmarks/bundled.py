"""The bundled codecs on speech, with and without texture, beside Opus and the original audio."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import lace_hf
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import MetricModels
from lace_hf.evaluation.report import SEQUENCE_COSTS, results_table
from lace_hf.evaluation.runner import Evaluator
from lace_hf.evaluation.systems import Codec, Opus, Original, System

RATE = 24_000
CODECS = {"lace-mini, no texture": ("lace-mini", 0), "lace-mini": ("lace-mini", 1), "lace-small": ("lace-small", 1)}
# Opus cannot go under this many kbps.
LOWEST_OPUS = 4.0


def systems(corpus: Corpus, bitrates: list[float]) -> Iterator[tuple[str, System]]:
    yield "original", Original(RATE)
    for kbps in bitrates:
        if kbps >= LOWEST_OPUS:
            yield f"Opus at {kbps:g}", Opus.matched(1000 * kbps, corpus.clips(RATE), RATE)
    for label, (name, texture) in CODECS.items():
        codec = lace_hf.load_codec(name)
        codec.config.texture = texture
        for kbps in bitrates:
            yield f"{label} at {kbps:g}", Codec(codec, codec.config.options_for_bitrate(1000 * kbps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of audio, or LibriTTS")
    parser.add_argument("folder", type=Path, help="for each row's numbers; an interrupted run resumes from them")
    parser.add_argument("--limit", type=int, help="take this many clips, spread evenly")
    parser.add_argument("--bitrates", type=float, nargs="+", default=[8.6, 4.4, 2.2], metavar="KBPS")
    parser.add_argument("--asr-model", default="facebook/wav2vec2-base-960h")
    arguments = parser.parse_args()
    clips = Corpus(arguments.data, limit=arguments.limit)
    metrics = ["wer", "mos", "pesq", "stoi", "voice_similarity"]
    evaluator = Evaluator(clips, metrics, MetricModels(asr_model=arguments.asr_model))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rows = {
        label: evaluator.run(system, arguments.folder / f"{label}.json", label=label)
        for label, system in systems(clips, arguments.bitrates)
    }
    print(results_table(rows, without=["rtf", "frame_rate", *SEQUENCE_COSTS]))
