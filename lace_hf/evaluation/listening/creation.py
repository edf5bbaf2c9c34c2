"""From folders of audio to the folder that raters get, in which systems differ in nothing but their sound."""

import json
import math
import os
import random
import secrets
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import soxr
import torch
from scipy.ndimage import minimum_filter1d, uniform_filter1d
from tqdm.auto import tqdm

from ...atomic import atomic_folder, check_free, keep_private
from ...audio.listing import find_audio
from ...audio.reader import AudioReader, mix_down, open_audio
from ...audio.samples import AudioProperties, Samples
from ...audio.writer import AudioWriter
from ...utils import check_names, printable
from .key import SCALES, Key

try:
    from torchaudio.functional import loudness
except OSError as error:
    raise OSError(f"torchaudio, whose build must match torch's, could not be loaded: {error}") from error

_LUFS = -26
# BS.1770 takes all below this for silence.
_SILENT_LUFS = -70
_HIGHEST_PEAK = 0.99
_LIMITER_SECONDS = 0.005
# Speech at `_LUFS` peaks near this. A hum or a hiss stays well below it, and a click goes far above.
_SPEECH_PEAK = 0.35


def at_standard_loudness(clip: Samples, sampling_rate: int) -> tuple[Samples, str | None]:
    """The clip at -26 LUFS, and what the experimenter should know if it took more than a gain."""
    if (level := _lufs(clip, sampling_rate)) < _SILENT_LUFS:
        # A system that says nothing is rated for that, and not for its noise floor turned up.
        return np.zeros_like(clip), f"it is below {_SILENT_LUFS} LUFS, so raters will hear silence"
    clip = clip * 10 ** ((_LUFS - level) / 20)
    if (excess := 20 * math.log10(_peak(clip) / _HIGHEST_PEAK)) > 0:
        return _limited(clip, sampling_rate), f"its peaks would clip, so they are turned down by up to {excess:.1f} dB"
    return clip, None


def volume_example(clips: Iterable[Samples]) -> Samples:
    """Of equally loud clips, the one to set the volume by. Its peak is the most like that of speech."""
    if not (audible := [clip for clip in clips if clip.any()]):
        raise ValueError("Every clip of the test is silent, so there is nothing to rate.")
    return min(audible, key=lambda clip: abs(np.log(_peak(clip) / _SPEECH_PEAK)))


def _limited(clip: Samples, sampling_rate: int) -> Samples:
    """Fade down around each peak that would clip. Turning all of the clip down would let its level tell its system."""
    width = 2 * round(_LIMITER_SECONDS * sampling_rate) + 1
    allowed = _HIGHEST_PEAK / np.maximum(np.abs(clip), _HIGHEST_PEAK)
    return clip * uniform_filter1d(minimum_filter1d(allowed, width), width)


def _lufs(clip: Samples, sampling_rate: int) -> float:
    if (peak := _peak(clip)) == 0:
        return -np.inf
    # The meter's filters clip at full scale, and it needs a block of 0.4 s.
    scaled = np.pad(clip / peak / 4, (0, max(sampling_rate // 2 - len(clip), 0)))
    level = float(loudness(torch.from_numpy(scaled)[None], sampling_rate))
    return level + 20 * math.log10(4 * peak) if math.isfinite(level) else -np.inf


def _peak(clip: Samples) -> float:
    return float(np.abs(clip).max())


LONGEST_CLIP_SECONDS = 120
LONGEST_TEST_HOURS = 4


def files_by_utterance(folder: Path) -> dict[str, Path]:
    """The audio under a folder, by its path there without the suffix."""
    found: dict[str, Path] = {}
    for path in find_audio(folder):
        if (first := found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)) != path:
            raise ValueError(f"{first} and {path} are the same utterance. Keep one of them.")
    return found


def read_equally_loud(paths: Sequence[Path], sampling_rate: int) -> list[Samples]:
    """Mono clips of one loudness, with a warning for each odd one. The limits are checked before any is kept."""
    _check_total(sum(map(_expected_seconds, tqdm(paths, "Checking", leave=False, unit="clip", delay=2))))
    clips, warnings, seconds = [], {}, 0.0
    for path in tqdm(paths, "Reading", leave=False, unit="clip", delay=2):
        clip, warnings[path] = at_standard_loudness(_read(path, sampling_rate), sampling_rate)
        _check_total(seconds := seconds + len(clip) / sampling_rate)  # A header can state too little.
        clips.append(clip)
    for path, warning in warnings.items():
        if warning:
            print(f"Warning: {printable(str(path))}: {warning}.", file=sys.stderr)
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


def _expected_seconds(path: Path) -> float:
    """A clip's length by its header. That can be an estimate, so only decoding shows that a clip is too long."""
    with open_audio(path) as audio:
        if audio.seconds and audio.seconds <= LONGEST_CLIP_SECONDS:
            return audio.seconds
        return sum(map(len, _chunks_within_limit(audio, path))) / audio.properties.sampling_rate


def _chunks_within_limit(audio: AudioReader, path: Path) -> Iterator[Samples]:
    samples = 0
    for chunk in audio.chunks():
        if (samples := samples + len(chunk)) > LONGEST_CLIP_SECONDS * audio.properties.sampling_rate:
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


_PAGE = Path(__file__).parent / "page"
_PAGE_FILES = ("index.html", "listen.js", "sessions.js", "style.css")
# The first day of 2000. A zip file cannot hold a date before 1980.
_FILE_TIME = 946_684_800


def create_test(
    folder: Path,
    key_path: Path,
    systems: Mapping[str, Path],
    reference: Path | None = None,
    scales: Sequence[str] | None = None,
    num_utterances: int = 25,
    seed: int = 0,
    sampling_rate: int = 48_000,
) -> Key:
    """Write a test into the new or empty `folder`, and its key to the new file `key_path`.

    Args:
        systems: A folder for each system. All hold the same utterances, under the same names.
        reference: A folder with a clip of the right voice for each utterance, which `smos` needs.
        scales: By default `mos`, and `smos` too if there is a reference.
        num_utterances: At most this many are sampled.
        seed: Decides that sample and nothing else. The clips' names cannot be derived from anything.
    """
    scales = _checked_scales(scales, reference)
    if num_utterances < 1:
        raise ValueError(f"A test needs at least 1 utterance, not {num_utterances}.")
    if not 8000 <= sampling_rate <= 96_000:
        raise ValueError(f"The sampling rate must be from 8000 to 96000 Hz, not {sampling_rate}.")
    _check_key_path(key_path, folder)

    sources = [*systems.values(), *([reference] if reference else [])]
    files = [files_by_utterance(source) for source in sources]
    everything = sorted({name for found in files[: len(systems)] for name in found})
    for source, found in zip(sources, files, strict=True):
        # Leaving these out would favour the system that failed on them.
        if missing := [name for name in everything if name not in found]:
            raise ValueError(
                f"{source} lacks {len(missing)} of the {len(everything)} utterances, such as {missing[0]}."
            )
    utterances = sorted(random.Random(seed).sample(everything, min(num_utterances, len(everything))))

    names = [[secrets.token_hex(8) for _ in utterances] for _ in sources]
    paths = {
        name: found[each]
        for row, found in zip(names, files, strict=True)
        for name, each in zip(row, utterances, strict=True)
    }
    key = Key(secrets.token_hex(8), scales, list(systems), utterances, names[: len(systems)])
    with atomic_folder(folder) as partial:
        _write_folder(partial, key, names[-1] if reference else None, paths, sampling_rate)
        # The folder alone: permissions that differed from file to file would tell their systems.
        keep_private(partial, [*sources, *paths.values()])
        key.save(key_path)
    return key


def _checked_scales(scales: Sequence[str] | None, reference: Path | None) -> list[str]:
    scales = scales or (["mos", "smos"] if reference else ["mos"])
    check_names(scales, SCALES, "scale")
    if ("smos" in scales) != (reference is not None):
        raise ValueError("smos needs --reference, and no other scale uses it.")
    return [scale for scale in SCALES if scale in scales]


def _check_key_path(key_path: Path, folder: Path) -> None:
    if key_path.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"The key tells which system is which, so it must lie outside {folder}, which raters get.")
    if key_path.exists():
        raise FileExistsError(f"{key_path} already exists. A key is never replaced: choose another name.")
    check_free(key_path, overwrite=False)


def _write_folder(
    folder: Path, key: Key, references: list[str] | None, paths: Mapping[str, Path], sampling_rate: int
) -> None:
    audio = dict(zip(paths, read_equally_loud(list(paths.values()), sampling_rate), strict=True))
    lengths = {name: len(clip) for name, clip in audio.items()}
    entries: dict[str, object] = {}
    for index, versions in enumerate(zip(*key.clips, strict=True)):
        # All that the page and the files say of a clip holds for every system's version of its utterance.
        own = [len(audio[name]) for name in versions]
        lengths |= dict.fromkeys(versions, max(own))
        seconds = round(statistics.median(own) / sampling_rate, 1)
        entry = {"seconds": seconds, "reference": references[index] if references else None}
        entries |= dict.fromkeys(versions, entry)

    (folder / "audio").mkdir()
    # A file of its own, as pointing at one of the clips would say that its system did not fail.
    example = volume_example(audio.values())
    write_stimulus(folder / "audio/volume.wav", example, len(example), sampling_rate)
    # A file system remembers the order in which files were made. That of random names says nothing.
    for name in sorted(audio):
        write_stimulus(folder / "audio" / f"{name}.wav", audio[name], lengths[name], sampling_rate)
    for name in _PAGE_FILES:
        (folder / name).write_bytes((_PAGE / name).read_bytes())
    test = {"id": key.test, "scales": key.scales, "clips": entries}
    (folder / "test.js").write_text(f"const TEST = {json.dumps(test, indent=1, sort_keys=True)};\n", encoding="utf-8")
    for path in folder.rglob("*"):
        os.utime(path, (_FILE_TIME, _FILE_TIME))
