"""The exported voice beside Piper and the torch model, from text to waveform, in CPU time on one thread."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from tqdm.auto import tqdm

import lace_hf
from lace_hf.export.models import export_model
from lace_hf.utils import markdown_table

from .first_sound import TEXTS as SHORT_AND_LONG
from .timing import hardware

PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
EVERYDAY = Path(__file__).with_name("everyday.txt").read_text(encoding="utf-8").splitlines()
TEXTS = {"everyday": EVERYDAY[:8], "long": [SHORT_AND_LONG["long"]]}
Speaker = Callable[[str], float]
"""Says a text, and gives the seconds of its speech."""


def piper() -> Speaker:
    """It needs `pip install piper-tts`."""
    from piper import PiperConfig, PiperVoice

    graph, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (PIPER, f"{PIPER}.json"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    voice = PiperVoice(session, PiperConfig.from_dict(json.loads(Path(config).read_bytes())))
    return lambda text: sum(len(each.audio_float_array) / each.sample_rate for each in voice.synthesize(text))


def say(model: lace_hf.LaceTTSForCausalLM, text: str) -> float:
    return sum(len(part.audio) for part in lace_hf.speak(model, text, seed=0)) / model.config.codec_config.sampling_rate


def factors(speakers: dict[str, Speaker], texts: list[str], rounds: int) -> dict[str, float]:
    """The median real-time factors. The speakers take turns at each text, after a round to warm up."""
    found: dict[str, list[float]] = {name: [] for name in speakers}
    for _ in tqdm(range(rounds + 1), leave=False):
        spent, spoken = dict.fromkeys(speakers, 0.0), dict.fromkeys(speakers, 0.0)
        for text in texts:
            for name, speaker in speakers.items():
                start = time.process_time()
                spoken[name] += speaker(text)
                spent[name] += time.process_time() - start
        for name in speakers:
            found[name].append(spent[name] / spoken[name])
    return {name: median(each[1:]) for name, each in found.items()}


def compare(rounds: int) -> str:
    model = lace_hf.load_tts("lace-mini-tts")
    speakers: dict[str, Speaker] = {"Piper": piper(), "torch, eager": partial(say, model)}
    for name, int8 in {"export, float32": False, "export, int8": True}.items():
        with tempfile.TemporaryDirectory() as folder:
            export_model(model, folder, int8)
            speakers[name] = partial(say, lace_hf.load_tts(folder))
    columns = [factors(speakers, texts, rounds) for texts in TEXTS.values()]
    rows = ([name, *(f"{each[name]:.3f} ({each['Piper'] / each[name]:.2f})" for each in columns)] for name in speakers)
    return markdown_table(["real-time factor (times as fast as Piper)", *TEXTS], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware(), compare(arguments.rounds), sep="\n\n")
