"""Make many voices out of a corpus's few: each run of a speaker's clips gets its own speed, timbre and level.

python training/vary_voices.py LibriSpeech runs/voices/audiobooks --split train-clean-5 --copies 2

A model that learns from the result cannot know its speakers by heart, and so has to listen to the reference. Run the
same command again to go on after an interruption.
"""

import argparse
import csv
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
import soundfile
import torch
from tqdm.auto import tqdm
from transformers import pipeline

from lace_hf import load_speech
from lace_hf.atomic import atomic_file
from lace_hf.audio.reader import read_mono
from lace_hf.audio.samples import Samples
from lace_hf.codec.pauses import cut_at_pauses
from lace_hf.data.rows import Row, in_batches
from lace_hf.utils import one_line_errors

RATE = 24_000
_CLIPS_PER_VOICE = 4
_FASTEST = 1.1
_LEVELS_DB = (-30, -19)
# The timbre is a sum of this many cosines over log frequency. The first has this standard deviation, the others less.
_RIPPLES = 6
_RIPPLE_DB = 3.0
_FRAME = RATE // 50
_SILENCE_DB = -35
_MARGIN_FRAMES = 8
_WHISPER_RATE = 16_000


class Voice(NamedTuple):
    """A change of speed, which moves the pitch too, `(_RIPPLES,)` decibels of timbre, and a level in dBFS."""

    speed: float
    ripples: np.ndarray
    level: float

    @classmethod
    def named(cls, name: str) -> "Voice":
        """A random voice, which is the same whenever the name is."""
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        ripples = rng.normal(0, _RIPPLE_DB / np.sqrt(np.arange(1, _RIPPLES + 1)))
        return cls(_FASTEST ** rng.uniform(-1, 1), ripples, rng.uniform(*_LEVELS_DB))

    def say(self, clip: Row) -> Samples:
        """The clip in this voice, without the silence at its ends."""
        samples = trimmed(read_mono(clip["audio"], 100 * round(RATE / self.speed / 100)))
        size = scipy.fft.next_fast_len(len(samples) + _FRAME, real=True)
        heights = np.log1p(scipy.fft.rfftfreq(size, 1 / RATE) / 300)
        knots = np.linspace(0, heights[-1], 64)
        decibels = self.ripples @ np.cos(np.outer(np.arange(1, _RIPPLES + 1), np.linspace(0, np.pi, len(knots))))
        gains = np.interp(heights, knots, 10 ** (decibels / 20)).astype(np.float32)
        samples = scipy.fft.irfft(gains * scipy.fft.rfft(samples, size), size)[: len(samples)]
        return samples * min(10 ** (self.level / 20) / samples.std(), 0.99 / np.abs(samples).max())


def trimmed(samples: Samples) -> Samples:
    power = np.square(samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME)).mean(1)
    (loud,) = np.nonzero(power >= power.max() * 10 ** (_SILENCE_DB / 10))
    return samples[max(loud[0] - _MARGIN_FRAMES, 0) * _FRAME : (loud[-1] + 1 + _MARGIN_FRAMES) * _FRAME]


def transcribed(clips: Sequence[Row], model: str) -> list[Row]:
    """The clips in pieces with model-labelled texts. A speaker with one clip needs two, as one is the reference."""
    pieces: list[Row] = []
    for clip in clips:
        seconds = len(read_mono(clip["audio"], _WHISPER_RATE)) / _WHISPER_RATE
        offset = clip["audio"].get("start") or 0
        for number, cut in enumerate(cut_at_pauses(clip["audio"], _WHISPER_RATE, min(0.7 * seconds, 20))):
            span = {"start": offset + cut.start, "end": offset + cut.end}
            pieces.append(clip | {"id": f"{clip['id']}_{number}", "audio": clip["audio"] | span})
    recognize: Any = pipeline("automatic-speech-recognition", model, dtype=torch.bfloat16)
    pieces.sort(key=lambda piece: piece["audio"]["end"] - piece["audio"]["start"])
    settings = {"language": "en", "num_beams": 1, "max_new_tokens": 100}
    for batch in in_batches(tqdm(pieces, "Transcribing", unit="clip"), 16):
        audio = [read_mono(piece["audio"], _WHISPER_RATE) for piece in batch]
        for piece, result in zip(batch, recognize(audio, batch_size=len(batch), generate_kwargs=settings), strict=True):
            piece["text_normalized"] = result["text"].strip()
    return pieces


def voiced_clips(clips: Sequence[Row], copies: int, corpus: str) -> Iterator[tuple[str, Row]]:
    """Each copy of each clip, with the name of its voice. Neighbouring clips were most likely recorded together."""
    in_order = sorted(clips, key=lambda clip: (clip["speaker_id"], clip["id"]))
    for number, (_, group) in enumerate(itertools.groupby(in_order, lambda clip: clip["speaker_id"])):
        own = list(group)
        runs = np.array_split(np.arange(len(own)), math.ceil(len(own) / _CLIPS_PER_VOICE))
        for copy, (run, indices) in itertools.product(range(copies), enumerate(runs)):
            yield from ((f"{corpus}-{number}-{copy}-{run}", own[index]) for index in indices)


def write_voices(clips: Sequence[Row], folder: Path, copies: int) -> None:
    """Write each clip that is not there yet, and then metadata.csv."""
    rows = [("file_name", "speaker_id", "text")]
    for number, (name, clip) in enumerate(tqdm(list(voiced_clips(clips, copies, folder.name)), "Writing", unit="clip")):
        path = folder / f"{name}-{number}.flac"
        if not path.exists():
            with atomic_file(path) as partial:
                soundfile.write(partial, Voice.named(name).say(clip), RATE, format="FLAC", compression_level=0)
        rows.append((path.name, name, clip["text_normalized"]))
    with atomic_file(folder / "metadata.csv") as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a corpus whose speakers are known")
    parser.add_argument("folder", type=Path, help="a new folder, or that of an interrupted run")
    parser.add_argument("--split")
    parser.add_argument("--copies", type=int, default=1, help="how many voices say each clip")
    parser.add_argument("--without", nargs="+", default=[], metavar="SPEAKER", help="speakers to leave out")
    parser.add_argument(
        "--whisper", metavar="MODEL", help="transcribe the clips without text, and do not leave them out"
    )
    arguments = parser.parse_args()
    if (arguments.folder / "metadata.csv").exists():
        raise FileExistsError(f"{arguments.folder} is finished. Choose another folder.")
    speech = load_speech(arguments.data, arguments.split)
    clips = [clip for clip in speech if clip["speaker_id"] not in ("", *arguments.without)]
    if arguments.whisper:
        clips += transcribed([clip for clip in clips if not clip["text_normalized"]], arguments.whisper)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    write_voices([clip for clip in clips if clip["text_normalized"]], arguments.folder, arguments.copies)


if __name__ == "__main__":
    with one_line_errors("vary_voices"):
        main()
