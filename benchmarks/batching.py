"""What batches change in `lace tokenize`: its speed, and the tokens."""

import argparse
import tempfile
from functools import partial

import torch

from lace_hf import LaceCodecModel, load_codec, tokenize_corpus
from lace_hf.cli.flags import add_device, add_model
from lace_hf.data.token_sets import read_tokens
from lace_hf.quantization.segments import expand

from .timing import hardware, race


def compare(codec: LaceCodecModel, data: str, batch_size: int) -> None:
    frame_codes: dict[int, list[torch.Tensor]] = {}

    def tokenize(size: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            tokenize_corpus(data, folder, codec, batch_size=size)
            rows = read_tokens(folder)[0].with_format("torch")
            frame_codes[size] = [expand(row["audio_codes"], row["durations"].long()) for row in rows]

    # A short clip warms the codec up, as a whole pass over the corpus would take long.
    codec.encode(torch.randn(1, 1, 48_000) / 10)
    times = race({"alone": partial(tokenize, 1), "in batches": partial(tokenize, batch_size)}, rounds=1, warm_up=False)
    alone = frame_codes[1]
    seconds = sum(clip.shape[-1] for clip in alone) / codec.config.frame_rate
    same = sum(map(torch.equal, alone, frame_codes[batch_size]))
    print("Times real time:", ", ".join(f"{seconds / each:.0f} {name}" for name, each in times.items()))
    print(f"{same} of {len(alone)} clips get the same frame codes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of audio")
    parser.add_argument("--batch-size", type=int, default=16)
    add_model(parser)
    add_device(parser)
    arguments = parser.parse_args()
    codec = load_codec(arguments.model).to(arguments.device)
    print(hardware(str(codec.device)))
    compare(codec, arguments.data, arguments.batch_size)


if __name__ == "__main__":
    main()
