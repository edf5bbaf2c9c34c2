"""Follow the guide to speaking language models on a few clips, and have Whisper listen to what it says from text."""

import argparse
import contextlib
import re
import shlex
import time
from pathlib import Path
from typing import Any

import datasets
import soundfile
import torch

from lace_hf.cli.main import run
from lace_hf.evaluation.corpus import Clip, Corpus
from lace_hf.evaluation.metrics import MetricModels, Pair, WordErrors
from lace_hf.utils import markdown_table

from .timing import hardware

GUIDE = Path(__file__).parents[1] / "docs/guides/language-model.md"
RATE = 24_000


def short_clips(corpus: Corpus) -> list[Clip]:
    """For each speaker, the clip with a text whose length is nearest to three seconds."""
    clips = sorted(corpus.clips(RATE), key=lambda clip: -abs(len(clip.audio) - 3 * RATE))
    return list({clip.speaker_id: clip for clip in clips if clip.text}.values())


def follow_the_guide(clips: list[Clip]) -> dict[str, Any]:
    """Run its blocks as they stand, and return the names that they define."""
    Path("recordings").mkdir()
    for index, clip in enumerate(clips):
        soundfile.write(f"recordings/{index}.wav", clip.audio, RATE)
    table = {"file_name": [f"{index}.wav" for index in range(len(clips))], "text": [clip.text for clip in clips]}
    datasets.Dataset.from_dict(table).to_csv("recordings/metadata.csv")
    names: dict[str, Any] = {}
    for language, text in re.findall(r"```(sh|python)\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL):
        run(shlex.split(text)[1:]) if language == "sh" else exec(text, names)
    return names


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="speech with texts")
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--asr-model", default="openai/whisper-small")
    arguments = parser.parse_args()
    clips, start = short_clips(Corpus(arguments.data)), time.perf_counter()
    arguments.folder.mkdir()
    with contextlib.chdir(arguments.folder):
        made = follow_the_guide(clips)
    minutes, processor = (time.perf_counter() - start) / 60, made["processor"]
    learned = [processor.decode(row["input_ids"]) for row in made["rows"]]
    said = [torch.cat(list(processor.stream(made["model"], **processor(text=clip.text)))) for clip in clips]
    exact = sum(a.shape == b.shape and torch.allclose(a, b, atol=1e-4) for a, b in zip(learned, said, strict=True))
    whisper, rows = WordErrors(MetricModels(asr_model=arguments.asr_model)), []
    heard = {"the recordings": [clip.audio for clip in clips], "their flat ids": learned, "the model": said}
    for name, audio in heard.items():
        pairs = (
            Pair(torch.as_tensor(each).numpy(), clip.audio, RATE, clip.text)
            for each, clip in zip(audio, clips, strict=True)
        )
        errors, words = map(sum, zip(*map(whisper, pairs), strict=True))
        rows.append([name, f"{errors / 100:.0f} of {words:.0f}"])
    print(markdown_table(["audio", "word errors"], rows), end="\n\n")
    seconds = sum(len(clip.audio) for clip in clips) / RATE
    print(f"{exact} of {len(clips)} clips ({seconds:.0f} s) came back exactly. The guide took {minutes:.0f} minutes.")
    print(hardware())
