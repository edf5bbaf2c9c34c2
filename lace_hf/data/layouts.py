"""A folder of audio files: its splits, the tables that list its clips, and the corpora that its paths give away."""

import functools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..audio.listing import AUDIO_SUFFIXES, find_audio
from .cells import as_cell
from .rows import Columns, Row, names_of
from .tables import METADATA, TABLE_SUFFIXES, lists_clips, read_table

_ALIASES = {
    "train": ("train.clean.100+train.clean.360+train.other.500", "training"),
    "validation": ("dev.clean", "dev", "valid", "val"),
    "test": ("test.clean", "eval"),
}
_USUAL = re.compile(r"(train|training|dev|val|valid|validation|test|eval)(?![a-z])")


def is_split_name(name: str) -> bool:
    """Whether a name begins as those of splits usually do."""
    return bool(_USUAL.match(name))


def matching_splits(names: Collection[str], wanted: str) -> list[str]:
    """Those of a corpus's splits that one name stands for. The name of a group, such as `de`, means its `train`."""
    spelled = {name.replace("-", "."): name for name in names}
    group, slash, last = (wanted := wanted.replace("-", ".")).rpartition("/")
    for alias in (last, *_ALIASES.get(last, ())):
        if found := [spelled[name] for part in alias.split("+") if (name := group + slash + part) in spelled]:
            return found
    members = [name for spelling, name in spelled.items() if spelling.startswith(f"{wanted}/")]
    if any(is_split_name(name.rpartition("/")[2]) for name in members):
        return matching_splits(members, f"{wanted}/train")
    return members


def choose_splits(names: Collection[str], split: str | None, source: object) -> list[str]:
    """The splits that `split` asks for, which joins names with `+`. The default is `train`, or the only one."""
    if split is None and len(names) == 1:
        return list(names)
    chosen = []
    for wanted in (split or "train").split("+"):
        if not (found := matching_splits(names, wanted)):
            listed = ", ".join(sorted(names)[:40]) + ", ..." * (len(names) > 40)
            raise FileNotFoundError(f"{source} has no split {wanted}. Choose with --split from {listed}.")
        if wanted == "train" and len(found) < 3 and found[0].startswith(("train-", "train.")):
            print(f"Of the three training subsets, {source} has only {' and '.join(found)}.", file=sys.stderr)
        chosen += found
    return list(dict.fromkeys(chosen))


SUBSETS = (
    "train-clean-100",
    "train-clean-360",
    "train-other-500",
    "dev-clean",
    "dev-other",
    "test-clean",
    "test-other",
)
"""Those of LibriSpeech and LibriTTS."""


class _Layout(NamedTuple):
    """How a corpus names its files.

    Attributes:
        clip: A pattern for a clip's path without the suffix, which has the groups `speaker` and `id`.
        transcript: The path of its text from its folder, in terms of those groups.
        is_shared: Whether that file has a line for each of several clips, which starts with its id.
    """

    clip: str
    transcript: str
    is_shared: bool = False


_LAYOUTS = {
    "LibriSpeech": _Layout(
        r"/(?P<speaker>\d+)/(?P<chapter>\d+)/(?P<id>\1-\2-\d+)", "{speaker}-{chapter}.trans.txt", is_shared=True
    ),
    "LibriTTS": _Layout(rf"/(?:{'|'.join(SUBSETS)})/(?P<speaker>[^/]+)/[^/]+/(?P<id>[^/]+)", "{id}.normalized.txt"),
    "VCTK": _Layout(
        r"/wav48(?:_silence_trimmed)?/(?P<speaker>\w+)/(?P<id>\1_\d+)(?:_mic[12])?", "../../txt/{speaker}/{id}.txt"
    ),
}
MICROPHONES = ("mic1", "mic2")
"""VCTK 0.92 has nearly every utterance twice. Some speakers lack the second microphone."""


def rows_of_files(files: Iterable[Path], root: Path, columns: Columns) -> Iterator[Row]:
    """Rows for audio files that no table lists. Outside a known layout, a clip's speaker is its folder."""
    if unknown := [name for name in columns.values() if name and name not in MICROPHONES]:
        raise ValueError(f"{root} has clips that no table lists, so they have no column {unknown[0]}.")
    _read_transcripts.cache_clear()
    for path in files:
        name, suffix, speaker = names_of(str(path), str(root))
        labels: Row | None = {"id": name, "speaker_id": speaker, "text_normalized": "", "suffix": suffix}
        if columns.get("audio", True):
            labels = _by_layout(path, columns, labels)
        if labels:
            yield labels | {"audio": as_cell(path)}


def _by_layout(path: Path, columns: Columns, otherwise: Row | None) -> Row | None:
    for layout in _LAYOUTS.values():
        if match := re.search(rf"{layout.clip}\.\w+$", path.as_posix()):
            if _is_other_microphone(path, columns.get("audio")):
                return None
            transcript = path.parent / layout.transcript.format_map(match.groupdict())
            texts = _read_transcripts(transcript, layout.is_shared) if columns.get("text", True) else {}
            text = texts.get(match["id"] if layout.is_shared else "", "")
            return {"id": match["id"], "speaker_id": match["speaker"], "text_normalized": text, "suffix": ""}
    return otherwise


def _is_other_microphone(path: Path, wanted: str | None) -> bool:
    utterance, _, microphone = path.stem.rpartition("_")
    if wanted or microphone not in MICROPHONES:
        return microphone in MICROPHONES and microphone != wanted
    return microphone != MICROPHONES[0] and path.with_stem(f"{utterance}_{MICROPHONES[0]}").exists()


@functools.lru_cache(maxsize=1)
def _read_transcripts(path: Path, is_shared: bool) -> dict[str, str]:
    """The texts in a file by their ids, or its only text under an empty id."""
    try:
        content = path.read_text(encoding="utf-8-sig").strip()
    except FileNotFoundError:
        return {}
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {path}: {error}. Save it in UTF-8.") from error
    lines = (line.partition(" ") for line in content.splitlines())
    return {name: text.strip() for name, _, text in lines} if is_shared else {"": content}


def walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder in and under this one, with the names of its files. Unlike `list_files`, it keeps nothing of them."""
    visited = set(folder.resolve().parents)
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in visited)
        yield Path(parent), [name for name in names if name[0] != "."]


def is_audio(name: str) -> bool:
    """Whether a file's name has a suffix of audio."""
    return name[name.rfind(".") :].lower() in AUDIO_SUFFIXES


def openslr_root(folder: Path) -> Path | None:
    """The folder that has the subsets of LibriTTS or LibriSpeech, if this is it or was unpacked into."""
    roots = (folder / name for name in ("", "LibriTTS", "LibriTTS_R", "LibriSpeech"))
    return next((root for root in roots if any((root / subset).is_dir() for subset in SUBSETS)), None)


@dataclass(frozen=True)
class Folder:
    """A corpus in `root`, whose tables may name no file outside a `fence`.

    Links are left as they are: a clip belongs where its link is, wherever that leads.
    """

    root: Path
    columns: Columns
    fence: Path | None = None

    def splits(self) -> dict[str, Path]:
        """The subsets of LibriTTS or LibriSpeech, or else the manifests at its top. A `metadata` table has none."""
        if not self.columns.get("audio", True) or _own_table(self.root):
            return {}
        if subsets := openslr_root(self.root):
            return {name: subsets / name for name in SUBSETS if (subsets / name).is_dir()}
        if any(map(_own_table, self.root.glob("*/"))):
            return {}
        manifests = self._manifests(self.root, next(walk(self.root), (self.root, []))[1])
        by_name = {_split_of(path): path for path in manifests}
        return by_name if len(by_name) == len(manifests) else {path.name: path for path in manifests}

    def rows(self, split: str | None) -> Iterator[Row]:
        """The rows of some of its splits, of some subfolders, or of all."""
        parts = self._parts(split)
        for part in parts:
            if part.is_file():
                yield from read_table(part, self.root, self.columns, self.fence)
            else:
                yield from self._rows_under(part, part if len(parts) == 1 else self.root)

    def _parts(self, split: str | None) -> list[Path]:
        """The manifests and folders that `split` names. A split wins over a subfolder of its name."""
        splits = self.splits()
        is_subfolder = bool(split) and (self.root / str(split)).is_dir()
        if splits and (not is_subfolder or matching_splits(splits, str(split))):
            return [splits[name] for name in choose_splits(splits, split, self.root)]
        if not split and len(found := sorted(filter(is_split_name, (each.name for each in self.root.glob("*/"))))) > 1:
            print(f"Taking all of {self.root}, with {' and '.join(found)}. --split chooses one.", file=sys.stderr)
        names = [str(split)] if is_subfolder else (split or "").split("+")
        return [Path(os.path.normpath(self.root / name)) for name in names]

    def _rows_under(self, folder: Path, base: Path) -> Iterator[Row]:
        """A clip that has no id is named by its path from `base`."""
        if not self.columns.get("audio", True):
            yield from rows_of_files(find_audio(folder), base, self.columns)
            return
        tables, has_other_clips = self._tables_under(folder)
        for table in tables.values():
            rows = read_table(table, base, self.columns, self.fence)
            yield from rows if table.is_relative_to(folder) else (row for row in rows if _is_under(row, folder))
        if has_other_clips or not tables:
            others = (path for path in find_audio(folder) if tables.keys().isdisjoint(path.parents))
            yield from rows_of_files(others, base, self.columns)

    def _tables_under(self, folder: Path) -> tuple[dict[Path, Path], bool]:
        """The `metadata` table of each folder that has one, and whether there are clips outside those folders."""
        above = (_own_table(each) for each in (folder, *folder.parents) if each.is_relative_to(self.root))
        tables = {folder: table} if (table := next(filter(None, above), None)) else {}
        manifests = [path for path in self.splits().values() if path.is_file()]
        has_other_clips = False
        for parent, names in walk(folder):
            outer = next((tables[each] for each in (parent, *parent.parents) if each in tables), None)
            if (table := _own_table(parent)) and outer not in (None, table):
                raise ValueError(f"{outer} would hide {table}. Give the table to use as the source, or remove one.")
            if table:
                tables[parent] = table
            elif not outer:
                has_other_clips |= any(map(is_audio, names))
                manifests += self._manifests(parent, names)
        if manifests and (has_other_clips or not tables):
            raise ValueError(
                f"{manifests[0]} lists clips, and would be ignored. Give it as the source. To take the audio files "
                "without any table, give --columns audio="
            )
        return tables, has_other_clips

    def _manifests(self, folder: Path, names: list[str]) -> list[Path]:
        # A file that is named after a clip is about that clip alone.
        clips = {name.partition(".")[0] for name in names if is_audio(name)}
        tables = (name for name in names if name.lower().endswith(TABLE_SUFFIXES))
        found = (folder / name for name in tables if not (name.partition(".")[0] in clips and len(clips) > 1))
        return sorted(path for path in found if lists_clips(path, self.columns))


def _own_table(folder: Path) -> Path | None:
    found = [folder / name for name in METADATA if os.path.exists(folder / name)]  # noqa: PTH110 (it may be closed to us)
    if len(found) > 1:
        raise ValueError(f"{folder} has both {found[0].name} and {found[1].name}. Keep only one.")
    return found[0] if found else None


def _is_under(row: Row, folder: Path) -> bool:
    return Path(os.path.normpath(row["audio"]["path"])).is_relative_to(folder)


def _split_of(manifest: Path) -> str:
    """`train` for `train.tsv`, `train_manifest.json` and Lhotse's `corpus_cuts_train.jsonl.gz`."""
    stem = Path(manifest.name.removesuffix(".gz")).stem
    return re.sub(r"^.*(cuts|supervisions)[_.-]|[_.-]?(manifest|metadata|cuts)[_.-]?", "", stem) or stem
