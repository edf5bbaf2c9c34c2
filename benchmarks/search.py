"""A model's own search against its plain RVQ, with and without the same beam, through .lace files."""

import argparse
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import soundfile

import lace_hf
from lace_hf.evaluation.corpus import Clip, Corpus
from lace_hf.evaluation.metrics import MetricModels, Ratio
from lace_hf.evaluation.report import results_table
from lace_hf.evaluation.runner import Evaluator
from lace_hf.evaluation.systems import Codec, System, SystemOutput
from lace_hf.format.bits import bit_width


@dataclass(frozen=True)
class ThroughFile:
    """A codec whose bitrate counts every byte of each clip's file."""

    system: Codec

    @property
    def sampling_rate(self) -> int:
        return self.system.sampling_rate

    def describe(self) -> dict[str, object]:
        return self.system.describe() | {"kind": "file"}

    def __call__(self, clip: Clip) -> SystemOutput:
        source = io.BytesIO()
        packed = io.BytesIO()
        decoded = io.BytesIO()
        soundfile.write(source, clip.audio, self.sampling_rate, "FLOAT", format="wav")
        lace_hf.encode_file(io.BytesIO(source.getvalue()), packed, self.system.codec, **self.system.options)
        lace_hf.decode_file(io.BytesIO(packed.getvalue()), decoded, self.system.codec)
        audio, _ = soundfile.read(io.BytesIO(decoded.getvalue()), dtype="float32")
        bitrate = Ratio(8 * len(packed.getvalue()), len(clip.audio) / self.sampling_rate)
        return SystemOutput([("", audio)], {"bitrate": bitrate})


def systems(codec: lace_hf.LaceCodecModel, depths: list[int]) -> Iterator[tuple[str, System]]:
    config = codec.config
    for depth in depths:
        kbps = depth * config.frame_rate * bit_width(config.codebook_size) / 1000
        plain = {"compression_rate": 1, "num_quantizers": depth}
        settings: dict[str, dict[str, Any]] = {
            "plain": plain,
            "plain with the beam": plain | {"beam_size": config.beam_size},
            "LACE": {"bandwidth": kbps, "vbr": False},
        }
        for name, options in settings.items():
            yield f"{name} at {kbps:g}", ThroughFile(Codec(codec, options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of audio, or LibriTTS")
    parser.add_argument("folder", type=Path, help="for each row's numbers; an interrupted run resumes from them")
    parser.add_argument("--model", default="kyutai/mimi")
    parser.add_argument("--limit", type=int, help="take this many clips, spread evenly")
    parser.add_argument("--depths", type=int, nargs="+", default=[4, 8, 16], help="the layers of plain RVQ")
    parser.add_argument("--metrics", default="wer,mos,pesq,stoi")
    parser.add_argument("--asr-model", default="facebook/wav2vec2-base-960h")
    arguments = parser.parse_args()
    clips = Corpus(arguments.data, limit=arguments.limit)
    evaluator = Evaluator(clips, arguments.metrics.split(","), MetricModels(asr_model=arguments.asr_model))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rows = {
        label: evaluator.run(system, arguments.folder / f"{label}.json", label=label)
        for label, system in systems(lace_hf.load_codec(arguments.model), arguments.depths)
    }
    print(results_table(rows))


if __name__ == "__main__":
    main()
