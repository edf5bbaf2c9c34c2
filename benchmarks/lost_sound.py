"""What `vbr` loses of faint sounds and of real speech, and what steady backgrounds cost under it."""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

import lace_hf
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import SCORERS, MetricModels, Pair
from lace_hf.quantization.bitrate import expected_bitrate
from lace_hf.utils import markdown_table
from tests.helpers.scenes import BACKGROUNDS, MOST_STOI_LOSS, RATE, Scene, background, round_trip, scenes, sound_scores

_WAYS = {"whole": None, "streamed": 0.32}
_CLIP_SECONDS = (2.5, 7)

Record = dict[str, Any]


def _measure(arguments: argparse.Namespace) -> list[Record]:
    """A record for each scene and way, with the scores without `vbr` and with it. Those in the journal are kept."""
    codec = lace_hf.load_codec(arguments.model)
    shortest, longest = (seconds * RATE for seconds in _CLIP_SECONDS)
    clips = [clip for clip in Corpus(arguments.data).clips(RATE) if shortest < len(clip.audio) < longest and clip.text]
    word_errors = SCORERS["wer"](MetricModels(asr_model=arguments.asr_model))

    def scores(scene: Scene, vbr: bool, chunk_seconds: float | None) -> Record:
        decoded = round_trip(codec, scene.audio, vbr, chunk_seconds)
        errors = words = 0.0
        if scene.said is not None:
            sound = decoded[scene.is_sound]
            percent, words = word_errors(Pair(sound, sound, RATE, clips[scene.said].text))
            # A recognizer that loops on one clip must not outweigh all the others.
            errors = min(percent / 100, words)
        return sound_scores(scene, decoded) | {"errors": errors, "words": words}

    journal: Path = arguments.journal
    records = list(map(json.loads, journal.read_text().splitlines())) if journal.exists() else []
    chosen = itertools.islice(scenes([clip.audio.astype(float) for clip in clips], arguments.seed), arguments.count)
    total = arguments.count * len(_WAYS)
    left = itertools.islice(itertools.product(chosen, _WAYS), len(records), None)
    for scene, way in tqdm(left, total=total, initial=len(records), unit="scene"):
        without, with_vbr = (scores(scene, vbr, _WAYS[way]) for vbr in (False, True))
        records.append({"scene": scene.name, "way": way, "without": without, "with": with_vbr})
        with journal.open("a") as stream:
            print(json.dumps(records[-1]), file=stream)
    return records[:total]


def _column(records: list[Record], name: str) -> np.ndarray:
    """`(2, records)`: a score without `vbr` and with it."""
    return np.array([[record[side][name] for record in records] for side in ("without", "with")])


def lost(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Pairs of figures are without `vbr` and with it. The scenes that lose too much are listed first."""
    records = _measure(arguments)
    yield ["way", "scenes kept", "mean STOI", "worst change of STOI", "of level (dB)", "word errors", "words"]
    for way in _WAYS:
        own = [record for record in records if record["way"] == way]
        stois, levels, errors, words = (_column(own, name) for name in ("stoi", "level", "errors", "words"))
        changes = stois[1] - stois[0]
        for index in np.flatnonzero(changes < -MOST_STOI_LOSS):
            print(f"{way}: {own[index]['scene']}: {stois[0, index]:.2f} → {stois[1, index]:.2f}")
        yield [
            way,
            f"{(changes >= -MOST_STOI_LOSS).sum()} of {len(own)}",
            "{:.3f} → {:.3f}".format(*stois.mean(1)),
            f"{changes.min():+.2f}",
            f"{(levels[1] - levels[0]).min():+.1f}",
            "{:.0f} → {:.0f}".format(*errors.sum(1)),
            f"{words[0].sum():.0f}",
        ]


def recordings(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Word errors and PESQ on real speech, without `vbr` and with it. A clip with no text is judged by its original."""
    codec = lace_hf.load_codec(arguments.model)
    models = MetricModels(asr_model=arguments.asr_model, transcribes_references=True)
    scorers = [SCORERS[name](models) for name in ("wer", "pesq")]
    clips = list(Corpus(arguments.data, arguments.split).clips(RATE))
    # The frames fall elsewhere in each copy, which averages out the codec's and the recognizer's luck.
    shifts = np.arange(arguments.copies) * codec.config.hop_length // arguments.copies
    rows = []
    for clip, shift in tqdm(list(itertools.product(clips, shifts)), unit="clip"):
        decoded = (round_trip(codec, np.pad(clip.audio, (shift, 0)), vbr, None)[shift:] for vbr in (False, True))
        try:
            rows.append([[score(Pair(audio, clip.audio, RATE, clip.text)) for score in scorers] for audio in decoded])
        except ValueError as error:
            tqdm.write(f"{clip.id} is left out: {error}")
    scores = np.array(rows)  # (clips, without and with vbr, metrics, total and weight)

    picks = np.random.default_rng(arguments.seed).integers(len(scores), size=(1000, len(scores)))
    resampled = np.array([_means(scores[pick]) for pick in picks])
    lows, highs = np.percentile(resampled[:, 1] - resampled[:, 0], [2.5, 97.5], axis=0)
    yield ["metric", "without vbr", "with it", "95% interval of the change", "words or clips"]
    for index, name in enumerate(["WER (%)", "PESQ"]):
        means = (f"{mean:.2f}" for mean in _means(scores)[:, index])
        yield [name, *means, f"{lows[index]:+.2f} to {highs[index]:+.2f}", f"{scores[:, 0, index, 1].sum():.0f}"]


def _means(scores: np.ndarray) -> np.ndarray:
    return np.asarray(scores[..., 0].sum(0) / scores[..., 1].sum(0))


def steady(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """The bitrate of a minute of each background, in percent of the cap."""
    codec = lace_hf.load_codec(arguments.model)
    cap = expected_bitrate(codec.config.options(vbr=True), codec.config.sizes)
    random = np.random.default_rng(arguments.seed)
    yield ["level (dBFS)", *BACKGROUNDS]
    for level in (-30, -60):
        minutes = (torch.from_numpy(background(kind, 60 * RATE, level, random)).float() for kind in BACKGROUNDS)
        bitrates = (codec.bitrate(codec.encode(audio[None, None], vbr=True)) for audio in minutes)
        yield [str(level), *(f"{100 * bitrate / cap:.0f}%" for bitrate in bitrates)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="kyutai/mimi")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--asr-model", default="openai/whisper-tiny")
    jobs = parser.add_subparsers(required=True)
    jobs.add_parser("steady", help=steady.__doc__).set_defaults(job=steady)
    of_scenes = jobs.add_parser("scenes", help=lost.__doc__)
    of_scenes.set_defaults(job=lost)
    of_scenes.add_argument("data", help="transcribed speech")
    of_scenes.add_argument("journal", type=Path, help="a file for each scene's scores, from which the same run resumes")
    of_scenes.add_argument("--count", type=int, default=180)
    of_recordings = jobs.add_parser("recordings", help=recordings.__doc__)
    of_recordings.set_defaults(job=recordings)
    of_recordings.add_argument("data", help="a folder of audio, or LibriTTS")
    of_recordings.add_argument("--split")
    of_recordings.add_argument("--copies", type=int, default=1, help="code each clip this many times, shifted")
    parsed = parser.parse_args()
    headings, *rows = parsed.job(parsed)
    print(markdown_table(headings, rows))


if __name__ == "__main__":
    main()
