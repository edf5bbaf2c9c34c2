"""What codecs do to the level and the pitch of tones, keypad tones, chords and noise."""

import argparse
import itertools

import numpy as np

import lace_hf
from lace_hf.utils import markdown_table
from tests.helpers.tones import Sound, errors, sounds


def _row(codec: lace_hf.LaceCodecModel, kind: list[Sound], kbps: float, vbr: bool) -> list[str]:
    options = {"bandwidth": kbps} if vbr else codec.config.options_for_bitrate(1000 * kbps)
    levels, sine_levels, pitches = np.array([errors(codec, sound, **options) for sound in kind]).T
    spans = [f"{each.min():+.1f} to {each.max():+.1f}" for each in (levels, sine_levels)]
    pitch = [f"{np.median(abs(pitches)):.2f}", f"{abs(pitches).max():.2f}"]
    return [*spans, *pitch] if kind[0].hertz else [spans[0], "", "", ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["lace-mini", "lace-small"])
    parser.add_argument("--bitrates", type=float, nargs="+", default=[8.6], metavar="KBPS")
    parser.add_argument("--tones", type=int, default=200, help="how many, from 100 Hz to 8 kHz")
    parser.add_argument("--vbr", action="store_true", help="take each bitrate as the cap of a variable one")
    arguments = parser.parse_args()
    codecs, kinds = {name: lace_hf.load_codec(name) for name in arguments.models}, sounds(arguments.tones)
    rows = (
        [name, f"{kbps:g}", f"{len(kinds[kind])} {kind}", *_row(codecs[name], kinds[kind], kbps, arguments.vbr)]
        for name, kbps, kind in itertools.product(codecs, arguments.bitrates, kinds)
    )
    headings = ["level (dB)", "each sine's level (dB)", "pitch error, median (%)", "worst (%)"]
    print(markdown_table(["codec", "kbps", "sounds", *headings], rows))
