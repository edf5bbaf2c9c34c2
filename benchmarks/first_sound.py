"""How long a listener waits for the first sound, with and without streaming, once the model is loaded."""

import argparse
from collections.abc import Callable
from functools import partial

import lace_hf
from lace_hf.hub.bundled import DEFAULT_TTS
from lace_hf.utils import markdown_table

from .timing import hardware, race

TEXTS = {
    "short": "Good morning to you all.",
    "long": (
        "When the rain had stopped and the last of the guests had gone home, we carried the chairs back into the "
        "house, washed the plates and the glasses, and sat for a long time on the steps, talking about the years "
        "that we had spent in the old town by the river."
    ),
}


def first_sound(model: lace_hf.LaceTTSForCausalLM, text: str, stream: bool) -> None:
    next(part for part in lace_hf.speak(model, text, seed=0, stream=stream) if len(part.audio))


def seconds_of_speech(model: lace_hf.LaceTTSForCausalLM, text: str) -> float:
    samples = sum(len(part.audio) for part in lace_hf.speak(model, text, seed=0, stream=True))
    return samples / model.config.codec_config.sampling_rate


def row(model: lace_hf.LaceTTSForCausalLM, name: str) -> list[str]:
    text, seconds = TEXTS[name], seconds_of_speech(model, TEXTS[name])
    runs: dict[str, Callable[[], object]] = {
        "whole": partial(first_sound, model, text, False),
        "first": partial(first_sound, model, text, True),
        "streamed": partial(seconds_of_speech, model, text),
    }
    whole, first, streamed = race(runs, rounds=3).values()
    return [name, f"{seconds:.1f}", *(f"{each:.2f}" for each in (whole, first, whole / seconds, streamed / seconds))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_TTS)
    voice = lace_hf.load_tts(parser.parse_args().model)
    headings = ["sentence", "speech (s)", "first sound (s)", "streamed", "real-time factor", "streamed"]
    print(hardware(), markdown_table(headings, [row(voice, name) for name in TEXTS]), sep="\n\n")
