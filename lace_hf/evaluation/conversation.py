"""`lace reproduce conversation`: what variable bitrate and gain bring, beside plain RVQ and a silence gate."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from ..audio.samples import Samples
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import LaceTokens
from ..quantization.bitrate import expected_bitrate
from ..quantization.segments import Bools, cap_durations, to_durations
from ..utils import markdown_table
from .corpus import Corpus
from .journal import Record, read_records
from .plots import plot_segments
from .report import COLUMNS, results_table
from .runner import Evaluator, summarise
from .systems import Codec

_PLAIN = "plain RVQ"
_GATE = "silence gate with gain"
_WHOLE_CAP = "LACE without vbr"
_OURS = "LACE"
_GATE_DEPTHS_DB = np.arange(0, 90, 0.25)
_PICTURE_SECONDS = 20


@dataclass(frozen=True)
class Gate(Codec):
    """Plain RVQ that holds its codes wherever the audio is `depth_db` under the clip's level."""

    depth_db: float = 30.0
    max_duration: int = 32

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"gate_db": self.depth_db, "max_duration": self.max_duration}

    def encode(self, clips: list[Samples]) -> LaceTokens:
        (clip,) = clips
        plain = super().encode(clips)
        ends = _gate(_levels(clip, self.codec), self.depth_db, self.max_duration)
        durations = to_durations(ends, self.codec.device)
        # A run holds the codes of its middle frame, which is furthest from the speech.
        codes = plain.audio_codes[..., durations.cumsum(0) - 1 - durations // 2]
        return LaceTokens(codes, durations.expand_as(codes), plain.audio_lengths, plain.audio_scales)


def compare(codec: LaceCodecModel, evaluator: Evaluator, folder: Path, overwrite: bool) -> str:
    """Score the systems, keep their numbers in `folder`, and return a table of them and one of paired differences."""

    def path(row: str) -> Path:
        return folder / f"{row.replace(' ', '-')}.json"

    our_results = evaluator.run(Codec(codec, {"vbr": True}), path(_OURS), overwrite, _OURS)
    baselines = _baselines(codec, evaluator.corpus, our_results["metrics"]["segments"]["value"])
    rows = {row: evaluator.run(system, path(row), overwrite, row) for row, system in baselines}
    rows[_OURS] = our_results

    names = list(evaluator.metrics)
    ours = read_records(path(_OURS))
    paired = {row: summarise(list(_differences(ours, read_records(path(row))))) for row in (_PLAIN, _GATE, _WHOLE_CAP)}
    differences = markdown_table(
        ["LACE less", *(COLUMNS[name].heading for name in names)],
        ([row, *(_signed(metrics.get(name)) for name in names)] for row, metrics in paired.items()),
    )
    return f"{results_table(rows, without=['rtf', 'frame_rate'])}\n\n{differences}"


def picture(codec: LaceCodecModel, corpus: Corpus) -> Figure:
    """The start of the first clip, with its segments."""
    rate = codec.config.sampling_rate
    audio = next(corpus.clips(rate)).audio[: _PICTURE_SECONDS * rate]
    tokens = codec.encode(torch.from_numpy(audio)[None, None], vbr=True)
    figure = plot_segments(audio, rate, tokens.durations[0], codec.config.frame_rate)
    figure.set_figwidth(12)  # A page's width, as it is the pauses that should show, and not each frame.
    return figure


def _baselines(codec: LaceCodecModel, corpus: Corpus, segment_rate: float) -> Iterator[tuple[str, Codec]]:
    """From plain RVQ, each adds one thing. The gate has as many segments a second as LACE."""
    config = codec.config
    ours = codec.config.options(vbr=True)
    depth = max(int(expected_bitrate(ours, config.sizes) / config.sizes.layer_bitrate + 1e-9), 1)
    plain = {"compression_rate": 1.0, "num_quantizers": depth, "normalize": False}
    yield _PLAIN, Codec(codec, plain)
    yield _WHOLE_CAP, Codec(codec, {"vbr": False, "normalize": False})
    if ours.normalize:
        yield "plain RVQ with gain", Codec(codec, plain | {"normalize": True})

    levels = [_levels(clip.audio, codec) for clip in corpus.clips(config.sampling_rate)]
    wanted = segment_rate * sum(map(len, levels)) / config.frame_rate / depth
    counts = np.array([sum(_gate(each, db, ours.max_duration).sum() for each in levels) for db in _GATE_DEPTHS_DB])
    depth_db = float(_GATE_DEPTHS_DB[np.abs(counts - wanted).argmin()])
    yield _GATE, Gate(codec, plain | {"normalize": True}, depth_db=depth_db, max_duration=ours.max_duration)

    shared = {"bandwidth": depth * config.sizes.layer_bitrate / 1000, "rate_control": "fixed", "nominal_rate": 1.0}
    yield "LACE with shared steps only", Codec(codec, shared | {"vbr": True})


def _levels(clip: Samples, codec: LaceCodecModel) -> np.ndarray:
    """Each frame's power in dB over the clip's level, which is Σp² / Σp of those powers."""
    hop = codec.config.hop_length
    powers = np.pad(clip, (0, -len(clip) % hop)).reshape(-1, hop).var(1, dtype=np.float64) + 1e-14
    return np.asarray(10 * np.log10(powers * powers.sum() / (powers**2).sum()))


def _gate(levels: np.ndarray, depth_db: float, max_duration: int) -> Bools:
    """The `(frames,)` ends that merge each run of quiet frames."""
    is_quiet = levels < -depth_db
    return cap_durations(np.append(~(is_quiet[:-1] & is_quiet[1:]), True), np.ones_like(is_quiet), max_duration)


def _differences(ours: list[Record], theirs: list[Record]) -> Iterator[Record]:
    by_clip = {(record["id"], record["checksum"]): record["scores"] for record in theirs}
    for record in ours:
        other = by_clip.get((record["id"], record["checksum"]), {})
        both = {name: score for name, score in record["scores"].items() if name in other}
        yield record | {"scores": {name: (total - other[name][0], weight) for name, (total, weight) in both.items()}}


def _signed(metric: dict[str, Any] | None) -> str:
    if not metric or metric["value"] is None:
        return "failed"
    if metric["low"] is None:
        return f"{metric['value']:+.2f}"
    return "{value:+.2f} ({low:+.2f} to {high:+.2f})".format(**metric)
