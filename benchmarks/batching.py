"""What batches change: the tokens of `lace tokenize`, its speed, and how often a call would wait for a GPU."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from lace_hf import LaceCodecModel, load_codec, tokenize_corpus
from lace_hf.audio.reader import read_mono
from lace_hf.audio.samples import Samples
from lace_hf.cli.flags import add_device, add_model
from lace_hf.data.batches import encode_batch
from lace_hf.data.speech import load_speech
from lace_hf.data.token_sets import read_tokens
from lace_hf.quantization.segments import expand
from lace_hf.utils import markdown_table
from tests.helpers.waits import AsOnGPU

from .timing import hardware, race

# The defaults of `lace tokenize` for a bundled codec. Mimi has its own.
_TTS_OPTIONS = {"compression_rate": 0.7, "anchor_layer": 2}
_LAST = 15


def compare(codec: LaceCodecModel, data: str, batch_size: int, options: dict[str, Any]) -> None:
    codes: dict[int, list[torch.Tensor]] = {}

    def tokenize(size: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            tokenize_corpus(data, Path(folder), codec, batch_size=size, **options)
            rows = read_tokens(folder)[0].with_format("torch")
            codes[size] = [expand(row["audio_codes"], row["durations"].long()) for row in rows]

    codec.encode(torch.randn(1, 1, 48_000) / 10, **options)
    times = race({"alone": partial(tokenize, 1), "in batches": partial(tokenize, batch_size)}, rounds=1, warm_up=False)
    alone, together = codes[1], codes[batch_size]
    seconds = sum(clip.shape[-1] for clip in alone) / codec.config.frame_rate
    print("Times real time:", ", ".join(f"{seconds / each:.0f} {name}" for name, each in times.items()))
    differ = [index for index, clip in enumerate(alone) if not clip.equal(together[index])]
    print(f"{len(alone) - len(differ)} of {len(alone)} clips get the same frame codes.")
    if not differ:
        return
    clips = (torch.from_numpy(clip) for clip in read_clips(codec, data, differ))
    latents, rows = [codec.encode_latents(clip[None, None])[0] for clip in clips], []
    for name, part in [(f"last {_LAST} frames", slice(-_LAST, None)), ("the rest", slice(-_LAST))]:
        target = torch.cat([clip[part] for clip in latents])
        exact, batched = (
            torch.cat([each[i][:, part] for i in differ], -1).to(codec.device) for each in (alone, together)
        )
        ratios = [target.norm() / (codec.quantizer.decode(each) - target).norm() for each in (exact, batched)]
        rows.append([name, f"{(exact != batched).float().mean():.0%}", *(f"{20 * r.log10():.2f}" for r in ratios)])
    print(markdown_table(["part of the others", "codes that differ", "latent SNR alone (dB)", "in batches"], rows))


def count_waits(codec: LaceCodecModel, clips: list[Samples], options: dict[str, Any]) -> None:
    def count(clips: list[Samples]) -> tuple[int, int]:
        with AsOnGPU(codec) as gpu:
            encode_batch(codec, clips, codec.config.options(**options))
        return len(gpu.waits), gpu.calls

    rows = zip(
        ["waits", "torch calls"], zip(*(count([clip]) for clip in clips), strict=True), count(clips), strict=True
    )
    cells = [[name, *(f"{n:,.0f}" for n in (median(each), max(each), batch))] for name, each, batch in rows]
    print(markdown_table(["", "the median clip", "the slowest clip", f"a batch of {len(clips)}"], cells))


def read_clips(codec: LaceCodecModel, data: str, numbers: list[int]) -> list[Samples]:
    speech = load_speech(data)
    return [read_mono(speech[number]["audio"], codec.config.sampling_rate) for number in numbers]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of audio")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--waits", action="store_true", help="count them for the first clips, on a CPU")
    add_model(parser)
    add_device(parser)
    arguments = parser.parse_args()
    codec = load_codec(arguments.model).to("cpu" if arguments.waits else arguments.device)
    options = {} if codec.config.bandwidth else _TTS_OPTIONS
    print(hardware(str(codec.device)))
    if arguments.waits:
        count_waits(codec, read_clips(codec, arguments.data, list(range(arguments.batch_size))), options)
    else:
        compare(codec, arguments.data, arguments.batch_size, options)


if __name__ == "__main__":
    main()
