"""TTS models on speakers that they never heard, with 3 s of one recording as the reference for other sentences."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import soxr
import torch
from tqdm.auto import tqdm

import lace_hf
from lace_hf.audio import read_mono
from lace_hf.audio.samples import Samples
from lace_hf.data.rows import Row, in_batches
from lace_hf.evaluation.metrics import MetricModels, Pair, WordErrors
from lace_hf.evaluation.metrics.quality import DistillMos
from lace_hf.evaluation.metrics.speakers import VoiceSimilarity
from lace_hf.utils import markdown_table

from .timing import now

RATE = 24_000
_WORDS = range(10, 25)
_OTHER_RECORDINGS = 3
_HEADINGS = ["system", "VoiceSim", "nearest (%)", "WER (%)", "MOS (predicted)", "real-time factor"]


class Trial(NamedTuple):
    """A sentence as its speaker said it, and the reference from another of their recordings."""

    speaker: int
    text: str
    recording: Samples
    reference: Samples


def with_noise(samples: Samples) -> tuple[Samples, int]:
    """White noise, 15 dB under the speech."""
    noise = np.random.default_rng(0).normal(0, samples.std() * 10 ** (-15 / 20), len(samples))
    return samples + noise.astype(np.float32), RATE


REFERENCES: dict[str, Callable[[Samples], tuple[Samples, int]]] = {
    "clean": lambda samples: (samples, RATE),
    "quiet": lambda samples: (samples * 10 ** (-30 / 20), RATE),
    "noisy": with_noise,
    "48-khz": lambda samples: (soxr.resample(samples, RATE, 48_000), 48_000),
}


class Judge:
    """Samples each speaker's sentences, reference and recordings to compare with, in a fixed order."""

    def __init__(self, speakers: list[list[Row]], num_sentences: int, models: MetricModels) -> None:
        self.voice = VoiceSimilarity(models)
        self.words = WordErrors(models)
        self.mos = DistillMos(models)
        self.trials = []
        voices = []
        for number, rows in enumerate(tqdm(speakers, "Speakers", leave=False)):
            shuffled = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
            sentences = [row for row in shuffled if len(row["text_normalized"].split()) in _WORDS][:num_sentences]
            clips = (read_mono(row["audio"], RATE) for row in shuffled if row not in sentences)
            long_clips = (clip for clip in clips if len(clip) > 4 * RATE)
            reference = next(long_clips)[RATE // 2 :][: 3 * RATE]
            voices.append(self._embed(next(long_clips) for _ in range(_OTHER_RECORDINGS)).mean(0))
            self.trials += [
                Trial(number, row["text_normalized"], read_mono(row["audio"], RATE), reference) for row in sentences
            ]
        self.voices = torch.stack(voices)

    def __call__(self, spoken: list[Samples]) -> list[str]:
        """The scores of one clip for each trial. VoiceSim is the mean over the speaker's other recordings."""
        similarities = (self._embed(spoken) @ self.voices.T).numpy()
        speakers = [trial.speaker for trial in self.trials]
        own = similarities[range(len(speakers)), speakers]
        pairs = [Pair(clip, clip, RATE, trial.text) for clip, trial in zip(spoken, self.trials, strict=True)]
        errors, words = np.sum([self.words(pair) for pair in tqdm(pairs, "Listening", leave=False)], 0)
        mos = np.mean([self.mos(pair).total for pair in pairs])
        nearest = 100 * np.mean(similarities.argmax(1) == speakers)
        return [f"{own.mean():.3f}", f"{nearest:.0f}", f"{errors / words:.1f}", f"{mos:.2f}"]

    def _embed(self, clips: Iterable[Samples]) -> torch.Tensor:
        return torch.stack([self.voice.embed(clip, RATE) for clip in clips])


def say(model: lace_hf.LaceTTSForCausalLM, trials: list[Trial], kind: str, **settings: Any) -> list[Samples]:
    """One sample for each sentence."""
    spoken = []
    for batch in in_batches(tqdm(trials, "Speaking", leave=False), 8):
        references, rates = zip(*(REFERENCES[kind](trial.reference) for trial in batch), strict=True)
        inputs = model.config.processor()([trial.text.lower() for trial in batch], list(references), rates[0])
        spoken += [audio.numpy() for audio in model.generate(**inputs, **settings, seed=0)["audio"]]
    return spoken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="transcribed speech, with a dozen clips or more of each speaker")
    parser.add_argument("models", nargs="+", help="TTS models, and `recordings` for the speakers themselves")
    parser.add_argument("--speakers", nargs="+", help="take only these")
    parser.add_argument("--sentences", type=int, default=2, help="for each speaker")
    parser.add_argument("--references", nargs="+", choices=REFERENCES, default=["clean"])
    parser.add_argument("--asr-model", default="facebook/wav2vec2-base-960h")
    arguments = parser.parse_args()
    by_speaker = defaultdict(list)
    for row in lace_hf.load_speech(arguments.data):
        by_speaker[row["speaker_id"]].append(row)
    speakers = [by_speaker[name] for name in arguments.speakers or by_speaker]
    judge = Judge(speakers, arguments.sentences, MetricModels(asr_model=arguments.asr_model))

    rows = []
    for name in arguments.models:
        if name == "recordings":
            rows.append([name, *judge([trial.recording for trial in judge.trials]), ""])
            continue
        model = lace_hf.load_tts(name)
        for kind in arguments.references:
            start = now()
            spoken = say(model, judge.trials, kind)
            factor = (now() - start) * RATE / sum(map(len, spoken))
            rows.append([f"{name}, {kind}", *judge(spoken), f"{factor:.3f}"])
    print(markdown_table(_HEADINGS, rows))
    print(f"\n{len(judge.trials)} sentences by {len(speakers)} speakers.")


if __name__ == "__main__":
    main()
