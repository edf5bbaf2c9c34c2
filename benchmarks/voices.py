"""Whether the reference clip selects lace-mini-tts's voice, by the pitch of what it says."""

import argparse

import numpy as np

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.data.speech import load_speech
from lace_hf.utils import markdown_table
from tests.helpers.tones import pitch

RATE = 24_000


def voices(data: str, split: str | None) -> str:
    model, texts = lace_hf.load_tts(lace_hf.MINI_TTS), list(load_speech(data, split)["text_normalized"])
    clips = {name: read_mono(path, RATE) for name, path in lace_hf.MINI_VOICES.items()}
    own, rows = {name: pitch(clip, RATE) for name, clip in clips.items()}, []
    for name, clip in [("none", None), *clips.items()]:
        spoken = model.generate(**model.config.processor()(texts, clip, RATE), seed=0)["audio"]
        pitches = np.array([pitch(audio.numpy(), RATE) for audio in spoken])
        nearest = np.abs(np.log(pitches[:, None] / list(own.values()))).argmin(-1)
        counts = np.bincount(nearest, minlength=len(own))
        rows.append([name, f"{own[name]:.0f}" if name in own else "", f"{np.median(pitches):.0f}", *map(str, counts)])
    return markdown_table(["reference", "its pitch (Hz)", "the speech's", *(f"nearest {name}" for name in own)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of speech, whose texts are said")
    parser.add_argument("--split", help="a subfolder")
    print(voices(**vars(parser.parse_args())))
