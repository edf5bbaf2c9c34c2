"""Whether the edges of windows can be heard: the same speech coded in windows and in one pass, around each edge."""

import argparse

import numpy as np
import torch

import lace_hf
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import SCORERS, MetricModels, Pair
from lace_hf.hub.bundled import DEFAULT_CODEC
from lace_hf.utils import markdown_table
from tests.helpers.tones import jumps

# One pass has a limit on its length.
STRETCH_SECONDS = 300


def seams(data: str, model: str, window_seconds: float | None, around: float) -> str:
    windowed, whole = lace_hf.load_codec(model), lace_hf.load_codec(model)
    windowed.config.window_seconds, whole.config.window_seconds = window_seconds or whole.config.window_seconds, None
    config, pesq = windowed.config, SCORERS["pesq"](MetricModels())
    rate, window = config.sampling_rate, (config.window_frames or 0) * config.hop_length
    speech, reach = np.concatenate([clip.audio for clip in Corpus(data).clips(rate)]), round(around * rate)
    scores: dict[str, list[float]] = {"windows": [], "one pass": []}
    peaks: dict[str, list[float]] = {name: [] for name in scores}
    for stretch in np.array_split(speech, range(STRETCH_SECONDS * rate, len(speech), STRETCH_SECONDS * rate)):
        edges = range(window, len(stretch) - reach, window)
        for name, codec in zip(scores, (windowed, whole), strict=True):
            decoded = codec.decode(**codec.encode(torch.from_numpy(stretch)[None, None])).audio_values[0, 0].numpy()
            spans = [slice(max(at - reach, 0), at + reach) for at in edges]
            scores[name] += [pesq(Pair(decoded[span], stretch[span], rate, "")).total for span in spans]
            peaks[name] += list(jumps(decoded, edges, config.hop_length) - jumps(stretch, edges, config.hop_length))
    rows = (
        [name, str(len(each)), f"{np.mean(scores[name]):.3f}", f"{np.mean(each):+.1f}", f"{np.max(each):+.1f}"]
        for name, each in peaks.items()
    )
    return markdown_table(["coded in", "edges", "PESQ", "mean jump over the original's (dB)", "largest"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of speech, whose clips are joined end to end")
    parser.add_argument("--model", default=DEFAULT_CODEC)
    parser.add_argument("--window-seconds", type=float, help="(default: the model's)")
    parser.add_argument("--around", type=float, default=4.0, help="seconds that PESQ hears on each side of an edge")
    print(seams(**vars(parser.parse_args())))
