"""The tokens that each option gives stay as they were recorded, through tensors, windows, live chunks and files.

`python -m tests.codec.test_golden_tokens` records them again, for a change that is meant to alter them.
"""

import functools
import io
import json

import numpy as np
import pytest
import soundfile
import torch

import lace_hf
from lace_hf.format.reader import LaceReader
from tests.helpers import ROOT
from tests.helpers.signals import noise, speech

GOLDEN = ROOT / "tests/codec/golden_tokens.npz"
# What 0.2 saved for Mimi, at the size of these models.
SEARCH = {"bandwidth": 1.1, "threshold": 0.1, "compression_rate": 0.8, "full_rate_layers": 1}
SEARCH |= {"beam_size": 4, "max_duration": 8}
CASES = [
    ({}, {}),
    *(({}, {"segmenter": name, "compression_rate": 0.5}) for name in ("dp", "cosine", "density")),
    ({}, {"compression_rate": 1}),
    ({}, {"compression_rate": [1, 0.5, 0.3], "num_quantizers": 3}),
    ({}, {"compression_rate": 0.7, "anchor_layer": 2, "max_duration": 3}),
    ({}, {"compression_rate": 0.8, "beam_size": 4}),
    ({}, {"layerwise": False}),
    ({}, {"threshold": 0.05}),
    ({}, {"segmenter": "dp", "threshold": 0.05, "full_rate_layers": 1, "beam_size": 2}),
    ({}, {"segmenter": "cosine", "threshold": 0.5, "anchor_layer": 1}),
    ({}, {"segmenter": "density", "threshold": 0.5, "density_neighbors": 3, "layerwise": False}),
    ({}, {"bandwidth": 0.6}),
    ({}, {"bandwidth": 0.9, "anchor_layer": 1}),
    ({}, {"bandwidth": 0.6, "layerwise": False}),
    ({"compression_rate": 0.8}, {"bandwidth": 0.9}),
    ({"threshold": 0.05}, {"bandwidth": 0.6}),
    ({"segmenter": "cosine", "threshold": 0.5}, {"segmenter": "dp"}),
    (SEARCH, {}),
    (SEARCH, {"bandwidth": 0.7, "anchor_layer": 2}),
    (SEARCH, {"layerwise": False}),
    (SEARCH, {"segmenter": "cosine"}),
    (SEARCH, {"segmenter": "cosine", "threshold": 0.5}),
    (SEARCH, {"threshold": 0.02}),
    (SEARCH, {"compression_rate": 0.5}),
    (SEARCH, {"compression_rate": 1, "num_quantizers": 3}),
    ({}, {"vbr": True}),
    ({}, {"vbr": True, "bandwidth": 0.6, "anchor_layer": 1}),
    ({}, {"vbr": True, "bandwidth": 0.6, "layerwise": False}),
    (SEARCH, {"vbr": True}),
    (SEARCH, {"vbr": True, "normalize": False, "max_duration": 16}),
]
BACKBONES = ("spectral", "dac", "seanet", "mimi")
SENTENCE = speech(24_001)
# A quiet word, which `normalize` turns up, a pause and an ordinary word.
CALL = torch.cat([0.02 * speech(12_000), torch.zeros(60_000), speech(12_001)]) + noise(84_001, -80)
# Another CPU rounds a near-tie the other way now and then, which changes a few codes around it.
LEAST_EQUAL_CODES, MOST_OTHER_SEGMENTS = 0.97, 0.05


@functools.cache
def stored_codec(backbone):
    return lace_hf.load_codec(ROOT / "tests/fixtures/0.2" / backbone)


def with_fields(backbone, fields):
    """The stored model, as if 0.2 had saved it with these fields."""
    settings = json.loads((ROOT / "tests/fixtures/0.2" / backbone / "config.json").read_bytes())
    codec = stored_codec(backbone)
    codec.config = lace_hf.LaceCodecConfig.from_dict(settings | fields)
    return codec


def of_tokens(*pieces):
    """`(batch, layers, frames)` codes, and the `(batch, layers)` numbers of segments."""
    codes = torch.cat([lace_hf.expand_codes(piece) for piece in pieces], -1)
    return codes.numpy(), sum((piece.durations > 0).sum(-1) for piece in pieces).numpy()


def whole(codec, audio, options):
    return of_tokens(codec.encode(audio[None, None], **options))


def live(codec, audio, options, chunk_seconds):
    encoder = codec.live_encoder(chunk_seconds, **options)
    return of_tokens(*encoder.push(audio[: len(audio) // 2 + 1]), *encoder.flush())


def in_a_file(codec, audio, options):
    """The second channel is silent for one block, so that its stream starts late.

    No digital silence is coded, as all ways to split its equal frames tie.
    """
    samples = torch.stack([speech(96_000), speech(96_000, 50_000)], 1) + noise(192_000, -40).view(-1, 2)
    samples[: len(audio), 0] = audio
    samples[:38_400, 1] = 0
    soundfile.write(source := io.BytesIO(), samples, 24_000, "FLOAT", format="wav")
    lace_hf.encode_file(io.BytesIO(source.getvalue()), packed := io.BytesIO(), codec, chunk_seconds=1.6, **options)
    blocks = list(LaceReader(io.BytesIO(packed.getvalue())).blocks())
    return np.concatenate([block.codes for block in blocks], -1), sum(block.ends.sum(-1) for block in blocks)


WAYS = {
    "whole": ({}, whole),
    "windows": ({"window_seconds": 0.4, "context_seconds": 0.1}, whole),
    "live": ({"context_seconds": 0.1}, functools.partial(live, chunk_seconds=0.2)),
    "short chunks": ({"context_seconds": 0.1}, functools.partial(live, chunk_seconds=0.08)),
    "file": ({"context_seconds": 0.1}, in_a_file),
}


def encodings(fields, options):
    """The name, codes and numbers of segments of each backbone in each way."""
    options = ({"vbr": False} if "bandwidth" in options else {}) | options
    audio = CALL if options.get("vbr") else SENTENCE
    for backbone in BACKBONES:
        for way, (own_fields, encode) in WAYS.items():
            yield f"{backbone}, {way}", *encode(with_fields(backbone, fields | own_fields), audio, options)


def flattened(codes, counts):
    return np.append(codes, counts).astype(np.int16)


@pytest.mark.parametrize("case", CASES, ids=json.dumps)
def test_tokens_are_as_recorded(case):
    """Boundaries are only counted, because rounding places one that lies between equal codes."""
    with np.load(GOLDEN) as golden:
        recorded = golden[json.dumps(case)]
    for name, codes, counts in encodings(*case):
        old_codes, old_counts, recorded = np.split(recorded, [codes.size, codes.size + counts.size])
        assert np.mean(codes.ravel() == old_codes) >= LEAST_EQUAL_CODES, name
        assert np.abs(counts.ravel() - old_counts).sum() <= MOST_OTHER_SEGMENTS * old_counts.sum(), name
    assert recorded.size == 0


if __name__ == "__main__":
    rows = {json.dumps(case): [flattened(codes, counts) for _, codes, counts in encodings(*case)] for case in CASES}
    np.savez_compressed(GOLDEN, **{case: np.concatenate(row) for case, row in rows.items()})
