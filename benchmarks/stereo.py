"""Stereo images made from pairs of speakers, through a .lace file and with each channel coded on its own."""

import argparse
import io
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from tqdm.auto import tqdm

import lace_hf
from lace_hf.audio.reader import open_audio
from lace_hf.audio.samples import AudioProperties, Samples
from lace_hf.audio.writer import AudioWriter
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import SCORERS, MetricModels, Pair
from lace_hf.hub.bundled import DEFAULT_CODEC
from lace_hf.utils import markdown_table

SECONDS = 6
IMAGES: dict[str, Callable[[Samples, Samples, int], list[Samples]]] = {
    "mono": lambda a, b, rate: [a],
    "panned": lambda a, b, rate: [a, a / 2],
    "two microphones, 0.5 ms apart": lambda a, b, rate: [a, np.roll(a, rate // 2000)],
    "two talkers at once, each in both": lambda a, b, rate: [(7 * a + 3 * b) / 10, (3 * a + 7 * b) / 10],
    "a call": lambda a, b, rate: [a, b],
}


def round_trip(channels: list[Samples], codec: lace_hf.LaceCodecModel) -> tuple[Samples, int]:
    """The decoded `(channels, samples)`, and the bytes of the file."""
    source, packed, decoded = io.BytesIO(), io.BytesIO(), io.BytesIO()
    properties = AudioProperties(codec.config.sampling_rate, len(channels), depth="float")
    AudioWriter(source, "the image", "wav", properties).write([np.stack(channels, 1)])
    lace_hf.encode_file(io.BytesIO(source.getvalue()), packed, codec)
    lace_hf.decode_file(io.BytesIO(packed.getvalue()), decoded, codec)
    with open_audio(io.BytesIO(decoded.getvalue())) as audio:
        return np.concatenate(list(audio.chunks())).T, packed.tell()


def stereo(data: str, model: str) -> str:
    codec, pesq = lace_hf.load_codec(model), SCORERS["pesq"](MetricModels())
    rate, by_speaker = codec.config.sampling_rate, defaultdict(list)
    for clip in Corpus(data).clips(rate):
        by_speaker[clip.speaker_id].append(clip.audio)
    voices = [np.resize(np.concatenate(clips), SECONDS * rate) for clips in by_speaker.values()]
    figures = defaultdict(list)
    for a, b in zip(tqdm(voices, unit="pair", leave=False), voices[1:] + voices[:1], strict=True):
        for name, image in IMAGES.items():
            channels = image(a, b * (a.std() / b.std()), rate)
            channels = [each / max(np.abs(channels).max(), 1) for each in channels]
            results = {"as one file": round_trip(channels, codec)}
            if len(channels) > 1:
                decoded, sizes = zip(*(round_trip([each], codec) for each in channels), strict=True)
                results["apart"] = np.concatenate(decoded), sum(sizes)
            for way, (found, size) in results.items():
                scores = [pesq(Pair(*pair, rate)).total for pair in zip(found, channels, strict=True)]
                mix = pesq(Pair(found.mean(0), np.stack(channels).mean(0), rate)).total
                before, after = (np.corrcoef(each[0], each[-1])[0, 1] for each in (channels, found))
                figures[name, way].append([size / SECONDS / 125, abs(after - before), mix, np.mean(scores)])
    rows = ([*key, *(f"{mean:.2f}" for mean in np.array(values).mean(0))] for key, values in figures.items())
    return markdown_table(["image", "coded", "kbps", "error in correlation", "PESQ, mixed", "PESQ, each side"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of speech by several speakers")
    parser.add_argument("--model", default=DEFAULT_CODEC)
    print(stereo(**vars(parser.parse_args())))
