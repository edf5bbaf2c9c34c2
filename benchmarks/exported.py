"""The CPU time of an exported decoder in ONNX Runtime beside torch's, on one thread, for a clip and for a stream.

With `--data`, it scores the speech of both in place of timing them.
"""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm.auto import tqdm

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.devices import open_graph
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics.base import MetricModels, Pair
from lace_hf.evaluation.metrics.quality import DistillMos, Pesq
from lace_hf.export.codec import DESCRIPTION_NAME, GRAPH_NAME, export_decoder
from lace_hf.hub.bundled import DEMO_CLIP
from lace_hf.utils import markdown_table

from .timing import hardware, race

Pieces = Sequence[torch.Tensor]


class Decoders:
    """Both turn a stream's `(1, layers, frames)` codes into its samples."""

    def __init__(self, model: str, folder: Path) -> None:
        self.codec = lace_hf.load_codec(model)
        if not (folder / GRAPH_NAME).exists():
            export_decoder(self.codec, folder, exact=False)
        self.session = open_graph(folder / GRAPH_NAME)
        self.rate = self.codec.config.sampling_rate
        self.states = json.loads((folder / DESCRIPTION_NAME).read_bytes())["state"]

    def codes(self, clip: np.ndarray) -> torch.Tensor:
        return lace_hf.expand_codes(self.codec.encode(torch.from_numpy(clip)[None, None]))

    def in_torch(self, pieces: Pieces) -> np.ndarray:
        tokens = [lace_hf.LaceTokens(piece, torch.ones_like(piece)) for piece in pieces]
        if len(pieces) == 1:
            return self.codec.decode(**tokens[0]).audio_values.numpy().ravel()
        decoder = self.codec.live_decoder()
        return np.concatenate([*map(decoder.push, tokens), decoder.flush()], -1).ravel()

    def in_onnx(self, pieces: Pieces) -> np.ndarray:
        state = {each["name"]: np.zeros([1, *each["shape"]], each["dtype"]) for each in self.states}
        played = []
        for piece in pieces:
            audio, *tensors = self.session.run(None, {"codes": piece.contiguous().numpy(), **state})
            state = dict(zip(state, tensors, strict=True))
            played.append(audio[0])
        return np.concatenate(played)


def times(decoders: Decoders, seconds: float, sizes: list[int], rounds: int) -> str:
    codes = decoders.codes(np.resize(read_mono(DEMO_CLIP, decoders.rate), round(seconds * decoders.rate)))
    lengths = [codes.shape[-1]]
    if decoders.states:  # Only a graph with a state can stream.
        lengths += sizes
    rows = []
    for frames in lengths:
        pieces = codes.split(frames, -1)
        difference = np.abs(decoders.in_torch(pieces) - decoders.in_onnx(pieces)).max()
        runs = {"torch": partial(decoders.in_torch, pieces), "onnx": partial(decoders.in_onnx, pieces)}
        theirs, ours = race(runs, rounds, warm_up=False).values()
        factors = [f"{theirs / seconds:.3f}", f"{ours / seconds:.3f}", f"{theirs / ours:.2f}"]
        rows.append([str(frames), *factors, f"{difference:.0e}"])
    header = ["frames in a call", "real-time factor in torch", "in ONNX Runtime", "times as fast", "largest difference"]
    return markdown_table(header, rows)


def scores(decoders: Decoders, corpus: Corpus) -> str:
    scorers = [Pesq(MetricModels()), DistillMos(MetricModels())]
    found = []
    for clip in tqdm(corpus.clips(decoders.rate), total=len(corpus.rows), leave=False, unit="clip"):
        codes = decoders.codes(clip.audio)
        outputs = (run([codes])[: len(clip.audio)] for run in (decoders.in_torch, decoders.in_onnx))
        found.append([[score(Pair(audio, clip.audio, decoders.rate)).total for score in scorers] for audio in outputs])
    theirs, ours = np.mean(found, 0)
    changes = np.diff(found, axis=1)[:, 0]
    errors = changes.std(0, ddof=1) / np.sqrt(len(changes))
    rows = {"torch": theirs, "ONNX Runtime": ours, "difference": ours - theirs, "its standard error": errors}
    return markdown_table(
        ["", "PESQ", "MOS (predicted)"], ([name, *map("{:.3f}".format, row)] for name, row in rows.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="its export, which is made if it is not there")
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--pieces", type=int, nargs="*", default=[4, 1], metavar="FRAMES", help="for the streams")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", help="a folder of audio, or LibriTTS")
    parser.add_argument("--limit", type=int, help="take this many clips, spread evenly")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    loaded = Decoders(arguments.model, arguments.folder)
    if arguments.data:
        print(scores(loaded, Corpus(arguments.data, limit=arguments.limit)))
    else:
        print(hardware(), times(loaded, arguments.seconds, arguments.pieces, arguments.rounds), sep="\n\n")


if __name__ == "__main__":
    main()
