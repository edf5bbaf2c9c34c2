"""The versions of a recording as one HTML page, which holds all that it needs."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import torch

from ..audio.samples import Samples
from ..quantization.segments import to_durations
from ..utils import printable
from .versions import Excerpt, Version, audio_file

_STATIC = Path(__file__).parent / "static"
_SPECTRA_PER_SECOND = 80
_WINDOW_SECONDS = 0.025
_BANDS = 80
# The bands are evenly spaced under this frequency, and widen above it, as the mel scale does.
_CORNER_HZ = 700
_DYNAMIC_RANGE = 75
_LONGEST_TAG = 300


def page_of(excerpt: Excerpt, versions: Sequence[Version], model: str, frame_rate: float) -> str:
    """The page. Its script shows all names and tags as text, and its policy lets it fetch nothing."""
    rate = excerpt.sampling_rate
    levels = [_band_levels(version.samples, rate) for version in versions]
    loudest = float(levels[0].max())
    content = {
        "name": printable(excerpt.name),
        "model": printable(model),
        "tags": [[printable(name), printable(value[:_LONGEST_TAG])] for name, value in excerpt.tags.items()],
        "seconds": len(excerpt.samples) / rate,
        "isCut": excerpt.is_cut,
        "samplingRate": rate,
        "frameRate": frame_rate,
        "bands": _BANDS,
        "versions": [_entry(version, own - loudest, rate) for version, own in zip(versions, levels, strict=True)],
    }
    parts = {name: (_STATIC / f"demo.{name}").read_text(encoding="utf-8") for name in ("html", "css", "js")}
    # Only a "<" could end the element that holds the content.
    return Template(parts["html"]).substitute(parts, content=json.dumps(content).replace("<", "\\u003c"))


def _entry(version: Version, levels: np.ndarray, sampling_rate: int) -> dict[str, Any]:
    shades = 255 * (1 + levels / _DYNAMIC_RANGE).clip(0, 1)
    return {
        "name": version.name,
        "note": version.note,
        "bytes": version.num_bytes,
        # A lossy format would add faults of its own to those that the listener is after.
        "flac": _base64(audio_file(version.samples, sampling_rate, "flac")),
        "spectrogram": _base64(shades.astype(np.uint8).tobytes()),
        "layers": [to_durations(ends, torch.device("cpu")).tolist() for ends in version.ends],
    }


def _band_levels(samples: Samples, sampling_rate: int) -> np.ndarray:
    """`(spectra, bands)` in decibels, from the lowest band up."""
    length = round(_WINDOW_SECONDS * sampling_rate)
    hop = sampling_rate // _SPECTRA_PER_SECOND
    window = torch.hann_window(length)
    spectra = torch.from_numpy(samples).stft(length, hop, window=window, pad_mode="constant", return_complex=True)
    edges = np.geomspace(_CORNER_HZ, _CORNER_HZ + sampling_rate / 2, _BANDS + 1)[:-1] - _CORNER_HZ
    powers = np.maximum.reduceat(spectra.abs().square().numpy(), (edges * length / sampling_rate).round().astype(int))
    return 10 * np.log10(powers.T + 1e-12)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
