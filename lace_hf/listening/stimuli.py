"""The audio of a test, made so that systems differ in nothing but their sound."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm.auto import tqdm

from ..audio import AudioProperties, AudioWriter, Samples, find_audio, read_mono

try:
    from torchaudio.functional import loudness
except OSError as error:
    raise OSError(f"torchaudio, whose build must match torch's, could not be loaded: {error}") from error

LONGEST_CLIP_SECONDS = 120
LONGEST_TEST_HOURS = 4

_LUFS = -26
_HIGHEST_PEAK = 0.99


def files_by_utterance(folder: Path) -> dict[str, Path]:
    """The audio under a folder, by its path there without the suffix."""
    found: dict[str, Path] = {}
    for path in find_audio(folder):
        if (first := found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)) != path:
            raise ValueError(f"{first} and {path} are the same utterance. Keep one of them.")
    return found


def read_equally_loud(paths: Sequence[Path], sampling_rate: int) -> list[Samples]:
    """Mono clips at -26 LUFS, or all lower by as much as keeps the highest peak from clipping."""
    clips, seconds = [], 0.0
    for path in tqdm(paths, "Reading", leave=False, unit="clip", delay=2):
        clip = read_mono(path, sampling_rate)
        if len(clip) == 0 or not np.isfinite(clip).all():
            raise ValueError(f"{path} is empty, or holds NaN or infinite samples.")
        if len(clip) > LONGEST_CLIP_SECONDS * sampling_rate:
            raise ValueError(f"{path} is longer than the {LONGEST_CLIP_SECONDS} s that a clip of a test may last.")
        if (seconds := seconds + len(clip) / sampling_rate) > LONGEST_TEST_HOURS * 3600:
            raise ValueError(f"The test would hold over {LONGEST_TEST_HOURS} hours of audio. Take fewer --utterances.")
        clips.append(_at_standard_loudness(clip, sampling_rate))
    peak = max(float(np.abs(clip).max()) for clip in clips)
    for clip in clips:
        clip *= _HIGHEST_PEAK / max(peak, _HIGHEST_PEAK)
    return clips


def write_stimulus(path: Path, clip: Samples, length: int, sampling_rate: int) -> None:
    """A 16-bit WAV file of `length` samples, with no tags.

    Fresh dither covers the padding too. No two files are then equal, even where a system's clip is the reference.
    """
    dither = np.random.default_rng().triangular(-1, 0, 1, length)
    samples = np.round(32_767 * np.pad(clip, (0, length - len(clip))) + dither) / 32_768
    with path.open("wb") as stream:
        AudioWriter(stream, path.name, "wav", AudioProperties(sampling_rate)).write(
            [samples[:, None].astype(np.float32)]
        )


def _at_standard_loudness(clip: Samples, sampling_rate: int) -> Samples:
    if np.ptp(clip) == 0:
        return np.zeros_like(clip)  # A system that says nothing is rated for that.
    # The meter's filters clip at full scale, and it needs a block of 0.4 s.
    scaled = clip / np.abs(clip).max() / 4
    measured = np.pad(scaled, (0, max(sampling_rate // 2 - len(clip), 0)))
    level = float(loudness(torch.from_numpy(measured)[None], sampling_rate))
    return scaled * 10 ** ((_LUFS - level) / 20) if np.isfinite(level) else scaled
