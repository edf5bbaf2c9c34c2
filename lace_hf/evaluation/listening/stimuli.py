"""The clips that raters hear: read within limits, made equally loud, and written with nothing to tell them apart."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import soxr
import torch
from scipy.ndimage import minimum_filter1d, uniform_filter1d
from tqdm.auto import tqdm

from ...audio.reader import AudioReader, mix_down, open_audio
from ...audio.samples import AudioProperties, Samples
from ...audio.writer import AudioWriter
from ...utils import printable

try:
    from torchaudio.functional import loudness
except OSError as error:
    raise OSError(f"torchaudio, whose build must match torch's, could not be loaded: {error}") from error


LONGEST_CLIP_SECONDS = 120
LONGEST_TEST_HOURS = 4

_LUFS = -26
# BS.1770 takes all below this for silence.
_SILENT_LUFS = -70
_HIGHEST_PEAK = 0.99
_LIMITER_SECONDS = 0.005
# Speech at `_LUFS` peaks near this. A hum or a hiss stays well below it, and a click goes far above.
_SPEECH_PEAK = 0.35


def read_equally_loud(paths: Sequence[Path], sampling_rate: int) -> list[Samples]:
    """Mono clips of one loudness, with a warning for each odd one. The limits are checked before any is kept."""
    _check_total(sum(map(_expected_seconds, tqdm(paths, "Checking", leave=False, unit="clip", delay=2))))
    clips = []
    warnings = {}
    seconds = 0.0
    for path in tqdm(paths, "Reading", leave=False, unit="clip", delay=2):
        clip, warnings[path] = _at_standard_loudness(_read(path, sampling_rate), sampling_rate)
        seconds += len(clip) / sampling_rate
        _check_total(seconds)  # A header can state too little.
        clips.append(clip)
    for path, warning in warnings.items():
        if warning:
            print(f"Warning: {printable(str(path))}: {warning}.", file=sys.stderr)
    return clips


def volume_example(clips: Iterable[Samples]) -> Samples:
    """Of equally loud clips, the one to set the volume by. Its peak is the most like that of speech."""
    audible = [clip for clip in clips if clip.any()]
    if not audible:
        raise ValueError("Every clip of the test is silent, so there is nothing to rate.")
    return min(audible, key=lambda clip: abs(np.log(_peak(clip) / _SPEECH_PEAK)))


def write_stimulus(path: Path, clip: Samples, length: int, sampling_rate: int) -> None:
    """A 16-bit WAV file of `length` samples, with no tags.

    Fresh dither covers the padding too. No two files are then equal, even where a system's clip is the reference.
    """
    dither = np.random.default_rng().triangular(-1, 0, 1, length)
    samples = np.round(32_767 * np.pad(clip, (0, length - len(clip))) + dither) / 32_768
    with path.open("wb") as stream:
        writer = AudioWriter(stream, path.name, "wav", AudioProperties(sampling_rate))
        writer.write([samples[:, None].astype(np.float32)])


def _expected_seconds(path: Path) -> float:
    """A clip's length by its header. That can be an estimate, so only decoding shows that a clip is too long."""
    with open_audio(path) as audio:
        if audio.seconds and audio.seconds <= LONGEST_CLIP_SECONDS:
            return audio.seconds
        return sum(map(len, _chunks_within_limit(audio, path))) / audio.properties.sampling_rate


def _chunks_within_limit(audio: AudioReader, path: Path) -> Iterator[Samples]:
    samples = 0
    for chunk in audio.chunks():
        samples += len(chunk)
        if samples > LONGEST_CLIP_SECONDS * audio.properties.sampling_rate:
            raise ValueError(f"{path} is longer than the {LONGEST_CLIP_SECONDS} s that a clip of a test may last.")
        yield chunk


def _check_total(seconds: float) -> None:
    if seconds > LONGEST_TEST_HOURS * 3600:
        raise ValueError(f"The test would hold over {LONGEST_TEST_HOURS} hours of audio. Take fewer --utterances.")


def _read(path: Path, sampling_rate: int) -> Samples:
    with open_audio(path) as audio:
        clip = mix_down(np.concatenate(list(_chunks_within_limit(audio, path))))
    if np.isfinite(clip).all():
        # A DC offset cannot be heard, but it takes up headroom, and clicks where the padding begins.
        clip = soxr.resample(clip - float(clip.mean(dtype=np.float64)), audio.properties.sampling_rate, sampling_rate)
    if len(clip) == 0 or not np.isfinite(clip).all():
        raise ValueError(f"{path} is empty, or holds NaN or infinite samples.")
    return clip


def _at_standard_loudness(clip: Samples, sampling_rate: int) -> tuple[Samples, str | None]:
    """The clip at -26 LUFS, and what the experimenter should know if it took more than a gain."""
    level = _lufs(clip, sampling_rate)
    if level < _SILENT_LUFS:
        # A system that says nothing is rated for that, and not for its noise floor turned up.
        return np.zeros_like(clip), f"it is below {_SILENT_LUFS} LUFS, so raters will hear silence"
    clip = clip * 10 ** ((_LUFS - level) / 20)
    excess = 20 * math.log10(_peak(clip) / _HIGHEST_PEAK)
    if excess > 0:
        return _limited(clip, sampling_rate), f"its peaks would clip, so they are turned down by up to {excess:.1f} dB"
    return clip, None


def _limited(clip: Samples, sampling_rate: int) -> Samples:
    """Fade down around each peak that would clip. Turning all of the clip down would let its level tell its system."""
    width = 2 * round(_LIMITER_SECONDS * sampling_rate) + 1
    allowed = _HIGHEST_PEAK / np.maximum(np.abs(clip), _HIGHEST_PEAK)
    return clip * uniform_filter1d(minimum_filter1d(allowed, width), width)


def _lufs(clip: Samples, sampling_rate: int) -> float:
    peak = _peak(clip)
    if peak == 0:
        return -np.inf
    # The meter's filters clip at full scale, and it needs a block of 0.4 s.
    scaled = np.pad(clip / peak / 4, (0, max(sampling_rate // 2 - len(clip), 0)))
    level = float(loudness(torch.from_numpy(scaled)[None], sampling_rate))
    return level + 20 * math.log10(4 * peak) if math.isfinite(level) else -np.inf


def _peak(clip: Samples) -> float:
    return float(np.abs(clip).max())
