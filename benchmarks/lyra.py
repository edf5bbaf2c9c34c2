"""The segmenters on a codec that was never trained with LACE: Google's Lyra v2, a SoundStream.

Needs `pip install ai-edge-litert`, and the folder `lyra/model_coeffs` of github.com/google/lyra (Apache-2.0).
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter

import lace_hf
from lace_hf.audio.samples import Samples
from lace_hf.evaluation.corpus import Clip, Corpus
from lace_hf.evaluation.metrics import MetricModels, Ratio
from lace_hf.evaluation.report import results_table
from lace_hf.evaluation.runner import Evaluator
from lace_hf.evaluation.systems import Opus, System, SystemOutput
from lace_hf.quantization.bitrate import count_bits
from lace_hf.quantization.options import Overrides

RATE, HOP, LAYERS, SIZE = 16_000, 320, 46, 16


@dataclass
class Lyra:
    """Lyra's networks, with its latents kept for each clip."""

    folder: Path
    latents: dict[str, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        decode = self._runner("quantizer", "decode")

        def codeword(layer: int, code: int) -> Samples:
            # An index of -1 leaves a layer out.
            indices = np.where(np.arange(LAYERS) == layer, code, -1).astype(np.int32).reshape(LAYERS, 1, 1)
            return decode(encoding_indices=indices)["output_0"].ravel()

        self.codebooks = torch.tensor(np.array([[codeword(n, code) for code in range(SIZE)] for n in range(LAYERS)]))

    def encode(self, clip: Clip) -> torch.Tensor:
        if clip.id not in self.latents:
            frames = np.pad(clip.audio, (0, -len(clip.audio) % HOP)).reshape(-1, 1, HOP)
            self.latents[clip.id] = torch.from_numpy(self._stream("soundstream_encoder", frames))[None]
        return self.latents[clip.id]

    def decode(self, latents: torch.Tensor) -> Samples:
        return self._stream("lyragan", latents[0, :, None, None].numpy()).ravel()

    def _stream(self, network: str, frames: Samples) -> Samples:
        # The networks keep state from frame to frame, so each clip gets a new interpreter.
        run = self._runner(network)
        return np.stack([run(input_audio=frame)["output_0"].ravel() for frame in frames])

    def _runner(self, network: str, signature: str | None = None) -> Any:
        return Interpreter(str(self.folder / f"{network}.tflite")).get_signature_runner(signature)


@dataclass
class LaceOnLyra:
    """A `System` that puts `lace_hf.quantize` between Lyra's networks."""

    lyra: Lyra
    options: Overrides
    sampling_rate: int = RATE

    def describe(self) -> dict[str, Any]:
        return {"kind": "lyra", "options": self.options}

    def __call__(self, clip: Clip) -> SystemOutput:
        latents = self.lyra.encode(clip)
        out = lace_hf.quantize(latents, self.lyra.codebooks, **self.options)
        bits = count_bits(out.durations, SIZE, 4, self.options.get("layerwise") is not False)
        audio = self.lyra.decode(out.quantized)[: len(clip.audio)]
        return SystemOutput([("", audio)], {"bitrate": Ratio(bits, latents.shape[1] * HOP / RATE)})


def systems(lyra: Lyra, corpus: Corpus, rate: float) -> dict[str, System]:
    """LACE with all layers at `rate`, and the others at the same bitrate."""
    bits_per_frame = rate * LAYERS * (4 + 2)
    return {
        "single compression": LaceOnLyra(
            lyra, {"layerwise": False, "compression_rate": bits_per_frame / (4 * LAYERS + 2)}
        ),
        "dp": LaceOnLyra(lyra, {"segmenter": "dp", "compression_rate": rate}),
        "joint": LaceOnLyra(lyra, {"segmenter": "joint", "compression_rate": rate}),
        "plain RVQ": LaceOnLyra(lyra, {"compression_rate": 1, "num_quantizers": int(bits_per_frame / 4 + 0.5)}),
        "Opus": Opus.matched(bits_per_frame * RATE / HOP, corpus.clips(RATE), RATE),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", type=Path, help="the folder of Lyra's .tflite files")
    parser.add_argument("data", help="a folder of audio, or LibriTTS")
    parser.add_argument("--limit", type=int, help="take this many clips, spread evenly")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.5], help="compression rates, up to 0.66")
    arguments = parser.parse_args()
    evaluator = Evaluator(Corpus(arguments.data, limit=arguments.limit), ["pesq", "stoi"], MetricModels())
    model = Lyra(arguments.weights)
    rows = {
        f"{name} ({rate:g})": evaluator.run(system, label=name)
        for rate in arguments.rates
        for name, system in systems(model, evaluator.corpus, rate).items()
    }
    print(results_table(rows))
