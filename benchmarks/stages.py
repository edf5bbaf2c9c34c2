"""Where the time of a whole encode and decode goes, for 10 s of the demo clip."""

import argparse
from collections.abc import Callable

import numpy as np
import torch

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.backbones.spectral.backbone import SpectralBackbone
from lace_hf.backbones.spectral.phase import rebuild_waveform
from lace_hf.hub.bundled import DEFAULT_CODEC, DEMO_CLIP
from lace_hf.utils import markdown_table

from .timing import hardware, race

SECONDS = 10


@torch.no_grad()
def stages(model: str, against: str | None, device: str, rounds: int) -> str:
    codec = lace_hf.load_codec(model).to(device)
    backbone, rate = codec.backbone, codec.config.sampling_rate
    audio = torch.from_numpy(np.resize(read_mono(DEMO_CLIP, rate), SECONDS * rate))[None, None].to(device)
    (latents,), tokens = codec.latent_windows(audio), codec.encode(audio)
    contenders: dict[str, Callable[[], object]] = {
        "encode and decode": lambda: codec.decode(**codec.encode(audio)),
        "encoder": lambda: codec.latent_windows(audio),
        "quantizer": lambda: codec.quantizer.encode(latents, codec.config.options()),
        "decoder": lambda: codec.decode(**tokens),
    }
    if isinstance(backbone, SpectralBackbone):
        magnitudes = backbone.stft.analyse(audio[0]).abs()
        contenders["  its phase"] = lambda: rebuild_waveform(magnitudes, backbone.stft, backbone.phase_iterations)
    if against is not None:
        other = lace_hf.load_codec(against).to(device)
        if other.config.sampling_rate != rate:
            raise ValueError(f"--against needs a codec of the same sampling rate, {rate} Hz.")
        contenders[f"encode and decode by {against}"] = lambda: other.decode(**other.encode(audio))
    seconds = race(contenders, rounds)
    whole = seconds["encode and decode"]
    rows = ([name, f"{1000 * t:.0f}", f"{t / whole:.0%}", f"{t / SECONDS:.4f}"] for name, t in seconds.items())
    return markdown_table(["stage", "ms", "share", "real-time factor"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_CODEC)
    parser.add_argument("--against", metavar="MODEL", help="another codec to time in the same rounds")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print(hardware(arguments.device), stages(**vars(arguments)), sep="\n\n")
