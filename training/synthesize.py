"""Make synthetic speech to train on: voices of rhasspy/piper-voices read a text file into an audio folder.

python training/synthesize.py sentences.txt runs/speech --sentences 4000

The folder gets train/, validation/ and test/, each with a folder per voice. No sentence is in two of them. Run the same
command again to go on after an interruption. It needs `pip install piper-tts`.
"""

import argparse
import csv
import json
import os
import random
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from tqdm.auto import tqdm

from lace_hf import normalize_text
from lace_hf.atomic import atomic_file, open_output
from lace_hf.audio.samples import AudioProperties, Samples
from lace_hf.audio.writer import AudioWriter
from lace_hf.hub.source import hub_errors
from lace_hf.utils import one_line_errors

REPOSITORY = "rhasspy/piper-voices"
# Each was trained on public-domain recordings.
VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
_WHOLE_SENTENCE = re.compile(r"[A-Z]\S*(?: \S+){4,14}[.?!]")
# Less than Piper's own variation in sound and in timing, so that a small model has less randomness to learn.
_VARIATION = 0.333

Reader = Callable[[str], tuple[Samples, int]]


class Clip(NamedTuple):
    """A row of metadata.csv."""

    file_name: str
    speaker_id: str
    text_normalized: str


def plan_clips(
    lines: Sequence[str], voices: Sequence[str], sentences: int | None, held_out: int, long_every: int = 0
) -> list[Clip]:
    """Who reads what. The voices take turns at the training sentences, and each reads all that are held out.

    Args:
        sentences: The most to train on.
        held_out: For validation and for testing, this many whole sentences of 5 to 15 words each.
        long_every: Of this many training clips, one goes on with a second line, so that a model meets long texts.
    """
    by_words = {tuple(re.findall(r"\w+", line.lower())): " ".join(line.split()) for line in lines}
    texts = [text for words, text in by_words.items() if words]
    random.Random(0).shuffle(texts)
    reserved = [text for text in texts if _WHOLE_SENTENCE.fullmatch(text)][: 2 * held_out]
    training = list(_with_long_ones([text for text in texts if text not in reserved], long_every))[:sentences]
    if len(reserved) < 2 * held_out or not training:
        raise ValueError(
            f"The text needs {2 * held_out} lines that are whole sentences of 5 to 15 words, and more to train on. "
            f"It has {len(reserved)} and {len(training)}. Add text, or lower --held-out."
        )

    clips = []
    for split, part in (("test", reserved[:held_out]), ("validation", reserved[held_out:]), ("train", training)):
        for index, text in enumerate(part):
            readers = [voices[index % len(voices)]] if split == "train" else voices
            clips += [Clip(f"{split}/{voice}/{index:06}.flac", voice, text) for voice in readers]
    return clips


def _with_long_ones(texts: list[str], every: int) -> Iterator[str]:
    remaining = iter(texts)
    for number, text in enumerate(remaining, 1):
        if every and number % every == 0:
            text = f"{text} {next(remaining, '')}".rstrip()
        yield text


def write_clips(clips: Sequence[Clip], folder: Path, readers: dict[str, Reader]) -> None:
    """Write metadata.csv, and then each clip that is not there yet."""
    table = folder / "metadata.csv"
    rows = [Clip._fields, *clips]
    if table.exists():
        with table.open(encoding="utf-8", newline="") as file:
            if list(map(tuple, csv.reader(file))) != rows:
                raise FileExistsError(f"{folder} holds other sentences or voices. Choose another folder.")
    elif folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose another folder.")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_file(table) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    for clip in tqdm(clips, "Reading aloud", unit="clip"):
        path = folder / clip.file_name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            samples, rate = readers[clip.speaker_id](clip.text_normalized)
            with open_output(path) as stream:
                AudioWriter(stream, str(path), "flac", AudioProperties(rate)).write([samples[:, None]])


def piper_reader(voice: str) -> Reader:
    """Download a voice, and give a function from text to `(samples,)` and their sampling rate."""
    try:
        import onnxruntime
        from piper import PiperConfig, PiperVoice, SynthesisConfig
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("This script needs Piper: pip install piper-tts") from error
    with hub_errors(REPOSITORY):
        model, config = (hf_hub_download(REPOSITORY, VOICES[voice] + suffix) for suffix in ("", ".json"))
    # onnxruntime reads no thread count from the environment, and would starve a training run beside it.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    session = onnxruntime.InferenceSession(model, options)
    piper = PiperVoice(session, PiperConfig.from_dict(json.loads(Path(config).read_bytes())))
    style = SynthesisConfig(noise_scale=_VARIATION, noise_w_scale=_VARIATION, volume=0.5)

    def read(text: str) -> tuple[Samples, int]:
        chunks = [chunk.audio_float_array for chunk in piper.synthesize(normalize_text(text), style)]
        return np.concatenate(chunks), piper.config.sample_rate

    return read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="UTF-8, with a sentence on each line")
    parser.add_argument("folder", type=Path, help="a new folder, or that of an interrupted run")
    parser.add_argument("--voices", nargs="+", choices=VOICES, default=["ljspeech", "john"])
    parser.add_argument("--sentences", type=int, help="the most to train on (default: all)")
    parser.add_argument("--held-out", type=int, default=100, help="sentences for validation, and as many for testing")
    parser.add_argument("--long-every", type=int, default=0, metavar="N", help="one training clip in N has two lines")
    arguments = parser.parse_args()
    lines = arguments.text.read_text(encoding="utf-8-sig").splitlines()
    voices = list(dict.fromkeys(arguments.voices))
    clips = plan_clips(lines, voices, arguments.sentences, arguments.held_out, arguments.long_every)
    write_clips(clips, arguments.folder, {voice: piper_reader(voice) for voice in voices})


if __name__ == "__main__":
    with one_line_errors("synthesize"):
        main()
