"""From folders of audio to the folder that raters get, in which systems differ in nothing but their sound."""

import json
import os
import random
import secrets
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...atomic import atomic_folder, check_free, keep_private
from ...audio.listing import find_audio
from ...utils import check_names
from .key import SCALES, Key
from .stimuli import read_equally_loud, volume_example, write_stimulus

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
    files = [_files_by_utterance(source) for source in sources]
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


def _files_by_utterance(folder: Path) -> dict[str, Path]:
    """The audio under a folder, by its path there without the suffix."""
    found: dict[str, Path] = {}
    for path in find_audio(folder):
        utterance = path.relative_to(folder).with_suffix("").as_posix()
        first = found.setdefault(utterance, path)
        if first != path:
            raise ValueError(f"{first} and {path} are the same utterance. Keep one of them.")
    return found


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
