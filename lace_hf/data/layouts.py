"""A folder of audio files: the tables that list its clips, its splits, and the texts beside clips that none lists."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..audio.cells import as_cell
from .columns import Columns
from .delimited import COMMON_VOICE_HEADER, is_audio
from .rows import Reading, Row, names_of, read_text, shared_start, without_suffix
from .splits import UNASSIGNED, choose_splits, kind_of, matching_splits
from .tables import JSON_SUFFIXES, KALDI_TABLE, METADATA, TABLE_SUFFIXES, head_of, lists_clips, read_table

_MANIFEST_WORDS = r"^.*(cuts|supervisions)[_.-]?|[_.-]?(manifest|metadata)[_.-]?"
_TEXT_SUFFIXES = ("txt", "lab")
# Beside a clip, these may have its text, speakers or times.
_UNREAD_SUFFIXES = ("textgrid", "srt", "vtt", "stm", "ctm", "eaf", "json")
# The lines of HTK and Audacity, which start with two times.
_TIMED_LABELS = re.compile(r"([\d.]+[ \t]+[\d.]+[ \t].*\n)+[\d.]+[ \t]+[\d.]+[ \t].*")
_MICROPHONES = ("mic1", "mic2")


class Part(NamedTuple):
    """The audio files in one folder, with the `metadata` table that lists them if any. Or else a manifest's clips.

    Attributes:
        fault: Why it cannot be read as it lies. That matters only if it is chosen.
    """

    folder: Path
    table: Path | None = None
    is_manifest: bool = False
    fault: str = ""


class Folder:
    """The parts of the corpus in `root`. Links are left as they are: a clip belongs where its link is.

    Attributes:
        suffixes: How many files of each suffix it has.
        unlisted: The folders that could not be listed.
    """

    def __init__(self, root: Path, columns: Columns) -> None:
        self.root = root
        self.suffixes: Counter[str] = Counter()
        self.unlisted: list[OSError] = []
        self.parts: list[Part] = []
        metadata: dict[Path, Part] = {}
        strays: list[Path] = []
        for folder, names in walk(root, self.unlisted.append):
            self.suffixes.update(name[name.rfind(".") :].lower() for name in names if "." in name)
            owner = metadata.get(folder.parent)
            if columns.get("audio", True):
                owner = _own_table(folder, names, owner)
                manifests, others = ([], []) if owner else self._tables_in(folder, names, columns)
                self.parts += [Part(folder, manifest, is_manifest=True) for manifest in manifests]
                strays += others
            if owner:
                metadata[folder] = owner
            if any(map(is_audio, names)):
                self.parts.append(owner._replace(folder=folder) if owner else Part(folder))
        used = {part.table for part in self.parts}
        self.parts += dict.fromkeys(part for part in metadata.values() if part.table not in used)
        self._settle_loose_files(strays)

    def splits(self, under: Path, columns: Columns) -> dict[str, list[Part]]:
        """The parts in and under a folder, by their splits. A name leaves out the folders that all splits share."""
        by_path: dict[tuple[str, ...], list[Part]] = {}
        for part in self.parts:
            if part.folder.is_relative_to(under):
                by_path.setdefault(_split_path(part, under) if columns.get("audio", True) else (), []).append(part)
        shared = len(shared_start(path[:-1] for path in by_path if path))
        return {"/".join(path[shared:]) or UNASSIGNED: parts for path, parts in by_path.items()}

    def subfolders(self, split: str | None, splits: Collection[str], columns: Columns) -> dict[str, list[Part]]:
        """The parts for each name in `split` that is none of the `splits`, but a subfolder."""
        found = {}
        for name in split.split("+") if split else ():
            folder = Path(os.path.normpath(self.root / name))
            if not matching_splits(splits, name) and (within := self.splits(folder, columns)):
                found[name] = [part for each in choose_splits(within, None, folder) for part in within[each]]
        return found

    def rows_among(self, paths: Collection[str], reading: Reading) -> Iterator[Row]:
        """The rows of these files."""
        return (row for row in self.rows(self.parts, self.root, reading) if row["audio"]["path"] in paths)

    def rows(self, parts: Sequence[Part], top: Path, reading: Reading) -> Iterator[Row]:
        """The rows of some parts. Unless a manifest lists it, a clip is named by its path from `top`."""
        if fault := next((part.fault for part in parts if part.fault), None):
            raise ValueError(fault)
        others = {str(part.folder) for part in set(self.parts) - set(parts) if not part.is_manifest}
        for table, is_manifest in dict.fromkeys((part.table, part.is_manifest) for part in parts if part.table):
            rows = read_table(table, self.root if is_manifest else top, reading)
            yield from (row for row in rows if _folder_of(row) not in others) if others and not is_manifest else rows
        for part in parts:
            if part.table is None:
                yield from rows_of_files(part.folder, sorted(next(walk(part.folder))[1]), top, reading)

    def _tables_in(self, folder: Path, names: list[str], columns: Columns) -> tuple[list[Path], list[Path]]:
        """The manifests that a layout names, and any other tables of clips."""
        if any(part.table == parent / KALDI_TABLE for part in self.parts[-1:] for parent in folder.parents):
            return [], []  # Kaldi divides a folder's tables among its subfolders, for its jobs.
        if KALDI_TABLE in names:
            return [folder / KALDI_TABLE], []
        # A file that is named after a clip is about that clip alone.
        clips = {without_suffix(name) for name in names if is_audio(name)}
        candidates = [name for name in names if name.lower().endswith(TABLE_SUFFIXES)]
        tables = [folder / name for name in sorted(candidates) if without_suffix(name) not in clips or len(clips) == 1]
        tables = [table for table in tables if lists_clips(table, columns)]
        manifests = [table for table in tables if _is_manifest(table)]
        return manifests, [table for table in tables if table not in manifests]

    def _settle_loose_files(self, strays: list[Path]) -> None:
        """Manifests decide which files count, if they lie where they stand for the corpus or for its splits."""
        manifests = [part for part in self.parts if part.is_manifest]
        folders = {part.folder for part in manifests}
        loose = [
            part
            for part in self.parts
            if part.table is None and folders.isdisjoint([part.folder, *part.folder.parents])
        ]
        buried = [part.table for part in manifests if loose and not kind_of(_split_path(part, self.root)[-1])]
        if ignored := buried or ([] if manifests else strays):
            fault = (
                f"{ignored[0]} lists clips, and would be ignored. Give it as the source. To take the audio files "
                "without any table, give --columns audio="
            )
            self.parts = [part if part.table else part._replace(fault=fault) for part in self.parts]
            self.parts = self.parts or [Part(self.root, fault=fault)]
        elif manifests:
            self.parts = [part for part in self.parts if part.table]


def walk(folder: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[tuple[Path, list[str]]]:
    """Each folder in and under this one, with the names of its files. Unlike `list_files`, it keeps nothing of them."""
    visited = set(folder.resolve().parents)
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in visited)
        yield Path(parent), [name for name in names if name[0] != "."]


def _own_table(folder: Path, names: list[str], outer: Part | None) -> Part | None:
    """The part of the `metadata` table that lists a folder's clips, which may be that of a folder above it."""
    tables = [folder / name for name in METADATA if name in names]
    if not tables:
        return outer
    if len(tables) > 1:
        return Part(folder, tables[0], fault=f"{folder} has both {tables[0].name} and {tables[1].name}. Keep only one.")
    fault = (
        f"{outer.table} would hide {tables[0]}. Give the table to use as the source, or remove one." if outer else ""
    )
    return Part(folder, tables[0], fault=fault)


def _is_manifest(table: Path) -> bool:
    if table.name.lower().endswith(JSON_SUFFIXES):
        return bool(re.search(_MANIFEST_WORDS, table.name) or kind_of(table.name))
    return head_of(table).startswith(COMMON_VOICE_HEADER)


def _split_path(part: Part, top: Path) -> tuple[str, ...]:
    """The path up to the first name that is a split's. Without one, only a manifest is a split of its own."""
    path = part.folder.relative_to(top).parts
    if part.is_manifest and part.table and part.table.name != KALDI_TABLE:
        stem = without_suffix(part.table.name.removesuffix(".gz"))
        path += (re.sub(_MANIFEST_WORDS, "", stem) or stem,)
    ends = [index + 1 for index, name in enumerate(path) if kind_of(name)]
    if ends:
        return path[: ends[0]]
    return path if part.is_manifest else ()


def _folder_of(row: Row) -> str:
    return str(Path(os.path.normpath(row["audio"]["path"])).parent)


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
    "LibriTTS": _Layout(r"/(?P<speaker>\d+)/(?P<chapter>\d+)/(?P<id>\1_\2_\d+_\d+)", "{id}.normalized.txt"),
    "VCTK": _Layout(
        r"/wav48(?:_silence_trimmed)?/(?P<speaker>\w+)/(?P<id>\1_\d+)(?:_mic[12])?", "../../txt/{speaker}/{id}.txt"
    ),
}


def rows_of_files(folder: Path, names: list[str], top: Path, reading: Reading) -> Iterator[Row]:
    """Rows for those of a folder's files that are audio, which no table lists. The others may have their texts."""
    columns = reading.columns
    if unknown := [name for name in columns.values() if name and name not in (*_MICROPHONES, *_TEXT_SUFFIXES)]:
        raise ValueError(f"{top} has clips that no table lists, so they have no column {unknown[0]}.")
    by_lowercase = {name.lower(): folder / name for name in names}
    stems = Counter(without_suffix(name) for name in names if is_audio(name))
    _shared_texts.cache_clear()
    for path in (folder / name for name in names if is_audio(name)):
        recording, speaker = names_of(str(path), str(top))
        name = without_suffix(recording) if stems[path.stem] == 1 else recording
        row = {"id": name, "speaker_id": speaker, "text_normalized": ""}
        if columns.get("audio", True):
            if _is_other_microphone(path, columns.get("audio"), by_lowercase):
                continue
            row |= _by_layout(path, reading)
            if not row["text_normalized"] and columns.get("text", True):
                row["text_normalized"] = _text_beside(path, by_lowercase, reading)
        yield row | {"audio": as_cell(path), "recording": recording}


def _by_layout(path: Path, reading: Reading) -> Row:
    for name, layout in _LAYOUTS.items():
        if match := re.search(rf"{layout.clip}\.\w+$", path.as_posix()):
            labels = {"id": match["id"], "speaker_id": match["speaker"]}
            transcript = path.parent / layout.transcript.format_map(match.groupdict())
            if "text" not in reading.columns and transcript.exists():
                texts = _shared_texts(transcript) if layout.is_shared else {match["id"]: read_text(transcript)}
                labels["text_normalized"] = texts.get(match["id"], "")
                reading.note("text", f"{name}'s transcripts")
            for role in ("id", "speaker_id"):
                reading.note(role, f"{name}'s names")
            return labels
    return {}


@functools.lru_cache(maxsize=1)
def _shared_texts(path: Path) -> dict[str, str]:
    lines = (line.partition(" ") for line in read_text(path).splitlines())
    return {name: text.strip() for name, _, text in lines}


def _text_beside(clip: Path, files: dict[str, Path], reading: Reading) -> str:
    def beside(*suffixes: str) -> list[Path]:
        return [files[name] for suffix in suffixes if (name := f"{clip.stem}.{suffix}".lower()) in files]

    chosen = reading.columns.get("text")
    texts = beside(chosen) if chosen else beside("normalized.txt") or beside(*_TEXT_SUFFIXES)
    if len({read_text(path) for path in texts}) > 1:
        raise ValueError(f"{texts[0]} and {texts[1].name} differ. Choose with --columns text=txt or text=lab.")
    if not texts and not chosen and (unread := beside(*_UNREAD_SUFFIXES)):
        raise ValueError(
            f"{unread[0]} may have its clip's text, speakers or times, but such files are not read. Put those in a "
            "metadata.csv, or take the clips whole and without texts with --columns text="
        )
    if not texts:
        return ""
    reading.note("text", f"{texts[0].suffix} files")
    text = read_text(texts[0])
    if _TIMED_LABELS.fullmatch(text):
        raise ValueError(
            f"{texts[0]} has labels with their times, and not a text. Put the texts in a metadata.csv, or take the "
            "clips without them with --columns text="
        )
    words = text.split()
    # TIMIT, which alone has these files, starts each text with the numbers of its first and last sample.
    return " ".join(words[2:] if beside("phn") and beside("wrd") else words)


def _is_other_microphone(path: Path, wanted: str | None, files: dict[str, Path]) -> bool:
    """VCTK 0.92 has nearly every utterance twice. Some speakers lack the second microphone."""
    utterance, _, microphone = path.stem.rpartition("_")
    if microphone not in _MICROPHONES or path.parent.parent.name != "wav48_silence_trimmed":
        return False
    if wanted:
        return microphone != wanted
    return microphone != _MICROPHONES[0] and f"{utterance}_{_MICROPHONES[0]}{path.suffix}".lower() in files
