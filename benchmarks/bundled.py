"""The quality of the bundled codecs, on speech and on other sounds."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import lace_hf
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import MetricModels
from lace_hf.evaluation.report import SEQUENCE_COSTS, results_table
from lace_hf.evaluation.runner import Evaluator
from lace_hf.evaluation.systems import Codec, Opus, Original, System
from lace_hf.utils import markdown_table
from tests.helpers import tones

RATE = 24_000
CODECS = ["lace-mini", "lace-small"]
METRICS = ["wer", "mos", "pesq", "stoi", "voice_similarity"]
# Opus cannot go under this many kbps.
LOWEST_OPUS = 4.0


def speech(arguments: argparse.Namespace) -> str:
    """Scores on speech, beside those of Opus and of the original audio."""
    corpus = Corpus(arguments.data, limit=arguments.limit)
    evaluator = Evaluator(corpus, METRICS, MetricModels(asr_model=arguments.asr_model))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rows = {
        label: evaluator.run(system, arguments.folder / f"{label}.json", label=label)
        for label, system in _systems(corpus, arguments.models, arguments.bitrates)
    }
    return results_table(rows, without=["rtf", "frame_rate", *SEQUENCE_COSTS])


def _systems(corpus: Corpus, models: list[str], bitrates: list[float]) -> Iterator[tuple[str, System]]:
    yield "original", Original(RATE)
    for kbps in bitrates:
        if kbps >= LOWEST_OPUS:
            yield f"Opus at {kbps:g}", Opus.matched(1000 * kbps, corpus.clips(RATE), RATE)
    for name in models:
        codec = lace_hf.load_codec(name)
        for kbps in bitrates:
            yield f"{name} at {kbps:g}", Codec(codec, codec.config.options_for_bitrate(1000 * kbps))


def sounds(arguments: argparse.Namespace) -> str:
    """Changes in the level and the pitch of tones, keypad tones, chords and noise."""
    codecs = {name: lace_hf.load_codec(name) for name in arguments.models}
    kinds = tones.sounds(arguments.tones)
    rows = []
    for name, kbps, kind in itertools.product(codecs, arguments.bitrates, kinds):
        changes = _changes(codecs[name], kinds[kind], kbps, arguments.vbr)
        rows.append([name, f"{kbps:g}", f"{len(kinds[kind])} {kind}", *changes])
    headings = ["level (dB)", "each sine's level (dB)", "pitch error, median (%)", "worst (%)"]
    return markdown_table(["codec", "kbps", "sounds", *headings], rows)


def _changes(codec: lace_hf.LaceCodecModel, kind: list[tones.Sound], kbps: float, vbr: bool) -> list[str]:
    options = {"bandwidth": kbps} if vbr else codec.config.options_for_bitrate(1000 * kbps)
    levels, sine_levels, pitches = np.array([tones.errors(codec, sound, **options) for sound in kind]).T
    spans = [f"{each.min():+.1f} to {each.max():+.1f}" for each in (levels, sine_levels)]
    if not kind[0].hertz:  # Noise has no sines and no pitch.
        return [spans[0], "", "", ""]
    return [*spans, f"{np.median(abs(pitches)):.2f}", f"{abs(pitches).max():.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = parser.add_subparsers(required=True)

    of_speech = jobs.add_parser("speech", help=speech.__doc__)
    of_speech.set_defaults(job=speech, bitrates=[8.6, 4.4, 2.2])
    of_speech.add_argument("data", help="a folder of audio, or LibriTTS")
    of_speech.add_argument("folder", type=Path, help="for each row's numbers; an interrupted run resumes from them")
    of_speech.add_argument("--limit", type=int, help="take this many clips, spread evenly")
    of_speech.add_argument("--asr-model", default="facebook/wav2vec2-base-960h")

    of_sounds = jobs.add_parser("sounds", help=sounds.__doc__)
    of_sounds.set_defaults(job=sounds, bitrates=[8.6])
    of_sounds.add_argument("--tones", type=int, default=200, help="how many, from 100 Hz to 8 kHz")
    of_sounds.add_argument("--vbr", action="store_true", help="take each bitrate as the cap of a variable one")

    for own in (of_speech, of_sounds):
        own.add_argument("--models", nargs="+", default=CODECS)
        own.add_argument("--bitrates", type=float, nargs="+", metavar="KBPS")
    arguments = parser.parse_args()
    print(arguments.job(arguments))


if __name__ == "__main__":
    main()
