"""Fine-tune the bundled voice on five minutes of one speaker, and compare it with that speaker's other clips."""

import argparse
import csv
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.data.speech import load_speech
from lace_hf.evaluation.metrics import MetricModels, Pair, WordErrors
from lace_hf.evaluation.metrics.quality import DistillMos
from lace_hf.evaluation.metrics.speakers import VoiceSimilarity
from lace_hf.training.recipe import read_recipe
from lace_hf.training.trainer import train
from lace_hf.training.tts.recipe import TTSRecipe
from lace_hf.training.tts.task import TTSTask
from lace_hf.utils import markdown_table

RATE = 24_000
RECIPE = Path(__file__).parents[1] / "training/configs/finetune-tts.yaml"
TRAINING_SECONDS = 300
_CLIPS_OF_EACH_OTHER = 2

Row = dict[str, Any]


def split(rows: Iterable[Row]) -> tuple[list[Row], list[Row]]:
    """Clips with texts up to five minutes, in a fixed random order, and the other clips with texts."""
    clips = [row for row in rows if row["text_normalized"]]
    clips = [clips[index] for index in np.random.default_rng(0).permutation(len(clips))]
    ends = np.cumsum([len(read_mono(row["audio"], RATE)) for row in clips])
    count = int(np.searchsorted(ends, TRAINING_SECONDS * RATE, side="right"))
    if not 0 < count < len(clips):
        raise ValueError(f"The speaker needs over {TRAINING_SECONDS} s of clips with texts.")
    return clips[:count], clips[count:]


def write_folder(rows: list[Row], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    names = [Path(shutil.copy(row["audio"]["path"], folder)).name for row in rows]
    with (folder / "metadata.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "text"])
        table.writerows(zip(names, (row["text_normalized"] for row in rows), strict=True))


class Comparison:
    """Scores a model's speech against the held-out clips of `speaker`, and against those of each other speaker."""

    def __init__(self, clips: dict[str, list[Row]], speaker: str, models: MetricModels) -> None:
        self.speaker = speaker
        self.voice = VoiceSimilarity(models)
        self.words = WordErrors(models)
        self.mos = DistillMos(models)
        self.voices = {
            name: self._mean_voice(read_mono(row["audio"], RATE) for row in rows)
            for name, rows in tqdm(clips.items(), "Speakers", leave=False)
        }

    def __call__(self, model: lace_hf.LaceTTSForCausalLM, texts: list[str]) -> list[str]:
        spoken = [audio.numpy() for audio in model.generate(**model.config.processor()(texts), seed=0)["audio"]]
        pairs = [Pair(audio, audio, RATE, text) for audio, text in zip(spoken, texts, strict=True)]
        errors, words = np.sum([self.words(pair) for pair in tqdm(pairs, "Listening", leave=False)], 0)
        own = self._mean_voice(spoken)
        others = {name: float(own @ voice) for name, voice in self.voices.items()}
        alike = others.pop(self.speaker)
        nearest = max(others, key=others.__getitem__)
        mos = fmean(self.mos(pair).total for pair in pairs)
        return [f"{alike:.3f}", f"{others[nearest]:.3f} ({nearest})", f"{errors / words:.1f}", f"{mos:.2f}"]

    def _mean_voice(self, clips: Iterable[np.ndarray]) -> torch.Tensor:
        """The product of two such means is the mean `voice_similarity` over all pairs of their clips."""
        return torch.stack([self.voice.embed(clip, RATE) for clip in clips]).mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of speech with texts, by many speakers")
    parser.add_argument("speaker")
    parser.add_argument("folder", type=Path, help="for the chosen clips and the run")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="of finetune-tts.yaml")
    parser.add_argument("--sentences", type=int, default=50, help="how many of everyday.txt to say")
    parser.add_argument("--asr-model", default="openai/whisper-base")
    arguments = parser.parse_args()
    by_speaker = defaultdict(list)
    for row in load_speech(arguments.data):
        by_speaker[row["speaker_id"]].append(row)
    training, held_out = split(by_speaker[arguments.speaker])
    write_folder(training, arguments.folder / "clips")
    places = [f"data.source={arguments.folder / 'clips'}", f"output_dir={arguments.folder / 'run'}"]
    recipe = read_recipe(TTSRecipe, RECIPE, [*places, *arguments.overrides])
    start = time.perf_counter()
    tuned = train(recipe, lambda: TTSTask(recipe))
    print(f"{len(training)} clips took {(time.perf_counter() - start) / 60:.1f} minutes. {len(held_out)} are held out.")

    clips = {name: rows[:_CLIPS_OF_EACH_OTHER] for name, rows in by_speaker.items()} | {arguments.speaker: held_out}
    compare = Comparison(clips, arguments.speaker, MetricModels(asr_model=arguments.asr_model))
    texts = Path(__file__).with_name("everyday.txt").read_text(encoding="utf-8").splitlines()[: arguments.sentences]
    models = {"base": str(recipe.model), "fine-tuned": str(tuned)}
    headings = [
        "model",
        "VoiceSim to the speaker",
        f"to the nearest of {len(clips) - 1} others",
        "WER (%)",
        "MOS (predicted)",
    ]
    print(markdown_table(headings, [[name, *compare(lace_hf.load_tts(each), texts)] for name, each in models.items()]))


if __name__ == "__main__":
    main()
