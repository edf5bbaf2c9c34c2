"""The exported voice beside Piper and the torch model, from text to waveform, in CPU time on one thread."""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from tqdm.auto import tqdm

import lace_hf
from lace_hf.audio.samples import Samples
from lace_hf.export.models import export_model
from lace_hf.utils import markdown_table

from .backbones import speech
from .timing import hardware, now, race

PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
EVERYDAY = Path(__file__).with_name("everyday.txt").read_text(encoding="utf-8").splitlines()[:8]
LONG = (
    "When the rain had stopped and the last of the guests had gone home, we carried the chairs back into the "
    "house, washed the plates and the glasses, and sat for a long time on the steps, talking about the years "
    "that we had spent in the old town by the river."
)

# Says a text, and gives the seconds of its speech.
Speaker = Callable[[str], float]


def against_piper(models: dict[str, lace_hf.LaceTTSForCausalLM], rounds: int) -> str:
    speakers: dict[str, Speaker] = {"Piper": piper()}
    speakers |= {name: partial(say, model) for name, model in models.items()}
    columns = [real_time_factors(speakers, texts, rounds) for texts in (EVERYDAY, [LONG])]
    rows = []
    for name in speakers:
        cells = [f"{factors[name]:.3f} ({factors['Piper'] / factors[name]:.2f})" for factors in columns]
        rows.append([name, *cells])
    return markdown_table(["real-time factor (times as fast as Piper)", "everyday", "long"], rows)


def waits(models: dict[str, lace_hf.LaceTTSForCausalLM], rounds: int) -> str:
    """How long a listener waits for the first sound of the long sentence, when it is streamed."""
    seconds = race({name: partial(first_sound, model) for name, model in models.items()}, rounds)
    return markdown_table(["system", "first sound (s)"], ([name, f"{each:.2f}"] for name, each in seconds.items()))


def voices(source: str) -> dict[str, lace_hf.LaceTTSForCausalLM]:
    """A model and its two exports."""
    model = lace_hf.load_tts(source)
    models = {"torch": model}
    for name, int8 in {"export, float32": False, "export, 8 bits": True}.items():
        with tempfile.TemporaryDirectory() as folder:
            export_model(model, folder, int8)
            models[name] = lace_hf.load_tts(folder)
    return models


def piper() -> Speaker:
    """It needs `pip install piper-tts`."""
    from piper import PiperConfig, PiperVoice

    graph = hf_hub_download("rhasspy/piper-voices", PIPER)
    config = Path(hf_hub_download("rhasspy/piper-voices", f"{PIPER}.json"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    voice = PiperVoice(session, PiperConfig.from_dict(json.loads(config.read_bytes())))
    return lambda text: sum(len(each.audio_float_array) / each.sample_rate for each in voice.synthesize(text))


def reference_for(model: lace_hf.LaceTTSForCausalLM) -> Samples | None:
    return None if model.has_two_voices else speech(3)[0, 0].numpy()


def say(model: lace_hf.LaceTTSForCausalLM, text: str) -> float:
    samples = sum(len(part.audio) for part in lace_hf.speak(model, text, reference_for(model), seed=0))
    return samples / model.config.codec_config.sampling_rate


def first_sound(model: lace_hf.LaceTTSForCausalLM) -> None:
    next(part for part in lace_hf.speak(model, LONG, reference_for(model), seed=0, stream=True) if len(part.audio))


def real_time_factors(speakers: dict[str, Speaker], texts: list[str], rounds: int) -> dict[str, float]:
    """The median of each speaker. They take turns at each text, after a round to warm up."""
    factors: dict[str, list[float]] = {name: [] for name in speakers}
    for _ in tqdm(range(rounds + 1), leave=False):
        spent = dict.fromkeys(speakers, 0.0)
        spoken = dict.fromkeys(speakers, 0.0)
        for text in texts:
            for name, speaker in speakers.items():
                start = now()
                spoken[name] += speaker(text)
                spent[name] += now() - start
        for name in speakers:
            factors[name].append(spent[name] / spoken[name])
    return {name: median(each[1:]) for name, each in factors.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="lace-mini-tts", help="any other reads a reference for each text")
    arguments = parser.parse_args()
    rounds = arguments.rounds
    torch.set_num_threads(1)
    models = voices(arguments.model)
    print(hardware(), against_piper(models, rounds), waits(models, rounds), sep="\n\n")


if __name__ == "__main__":
    main()
