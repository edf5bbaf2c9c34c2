"""Any corpus of speech as a `datasets` set. See docs/reference/data.md."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import datasets

from ..utils import check_names
from .cells import with_audio_cells
from .layouts import Folder, choose_splits, is_audio, openslr_root, rows_of_files, walk
from .rows import ROLES, Columns, as_dataset, check_texts_have_their_own_audio
from .shards import (
    CARD,
    SHARD_SUFFIXES,
    download,
    find_shards,
    list_files,
    map_stream,
    missing_bytes,
    read_dataset,
    read_shard,
    split_revision,
    splits_of_shards,
    stream_shards,
    undecoded,
)
from .tables import METADATA, TABLE_SUFFIXES, read_table

LIBRITTS = "mythicinfinity/libritts"

Speech: TypeAlias = datasets.Dataset | datasets.IterableDataset
Source: TypeAlias = str | os.PathLike[str] | Speech | datasets.DatasetDict | datasets.IterableDatasetDict

_MOST_SHARDS = 256
_TABLE_OF_TEXTS = re.compile(r"(\.csv|\.tsv|\.jsonl|manifest.*\.json)(\.gz)?$")


def load_speech(
    source: Source, split: str | None = None, columns: Columns | None = None, streaming: bool = False
) -> Speech:
    """Load speech with the columns `audio`, `id`, `speaker_id` and `text_normalized`, without copying the audio.

    The audio is not decoded: `lace_hf.audio.read_mono(row["audio"], sampling_rate)` gives a row's samples, within its
    span and of its channels.

    Args:
        source: A folder of audio files, with or without tables; a table or a manifest; a parquet or tar file, or a
            folder of those; a Hub id, which may end in `@revision`; or any `datasets` set that has audio.
        split: A split, such as `"test"`, `"dev.clean"` or `"de/train"`, or a subfolder. `+` joins several. The default
            is `"train"` where there are splits, and otherwise everything.
        columns: The column for any of `audio`, `text`, `speaker_id`, `id`, `start`, `end`, `duration` and `channel`,
            where it has no usual name. None or `""` ignores a column that has one.
        streaming: Give an `IterableDataset`, as an iterable source always does. From the Hub, nothing is then stored.
    """
    columns = {role: name if name is None else str(name) for role, name in (columns or {}).items()}
    check_names(columns, ROLES, "key of columns:")
    if not isinstance(source, str | os.PathLike | Speech | dict):
        raise ValueError(f"The source must be a path, a Hub id or a datasets.Dataset, not {type(source).__name__}.")
    if isinstance(source, dict):
        parts = [source[name] for name in choose_splits(source, split, "The DatasetDict")]
        source = parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)
        split = None
    if split and (isinstance(source, Speech) or Path(source).is_file()):
        raise ValueError(f"A single file or Dataset has no splits, so it has no split {split}.")
    if isinstance(source, Speech):
        return _from_dataset(source, columns, streaming)
    if (files := _Files(os.fspath(source))).path.is_file():
        speech = _from_file(files.path.parent.resolve() / files.path.name, columns, streaming)
    else:
        speech = (_from_shards if files.shards else _from_folder)(files, split, columns, streaming)
    speech.info.dataset_name = hub_id_of(source)
    if isinstance(speech, datasets.IterableDataset):
        return speech
    if not len(speech):
        raise FileNotFoundError(f"{source} lists no clip{f' in {split}' if split else ''}.")
    if "end" not in columns:
        check_texts_have_their_own_audio(speech)
    return speech.to_iterable_dataset(min(len(speech), _MOST_SHARDS)) if streaming else speech


def splits_of(source: str | os.PathLike[str], columns: Columns | None = None) -> list[str]:
    """The names of a corpus's splits. A plain subfolder does not count."""
    if (files := _Files(os.fspath(source))).path.is_file():
        return []
    return list(files.splits if files.shards or files.hub_id else Folder(files.path.resolve(), columns or {}).splits())


def bytes_to_download(source: str, split: str | None) -> int | None:
    """What `load_speech` would fetch of a corpus of shards on the Hub. None for any other, which cannot be streamed."""
    if not is_on_hub(source) or not (files := _Files(source)).shards:
        return None
    return missing_bytes(source, list(map(glob.escape, files.shards_of(split))))


def is_on_hub(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is a Hub id, and not a file or a folder. It is an error if it can be neither."""
    if Path(source).exists():
        return False
    name = Path(split_revision(str(source))[0])
    if len(name.parts) != 2 or name.is_absolute() or name.parent.exists():
        raise FileNotFoundError(f"{source} is not a folder or a file, nor a Hub id like {LIBRITTS}.")
    return True


def hub_id_of(source: Source) -> str | None:
    """The Hub id to credit for `source`, which may be LibriTTS from OpenSLR. None for any other local corpus."""
    if not isinstance(source, str | os.PathLike):
        name = source.info.dataset_name if isinstance(source, Speech) else None
        return name if name and "/" in name else None
    if not Path(source).exists():
        return split_revision(str(source))[0]
    # LibriSpeech and LibriTTS-R have the same layout under other names.
    root = openslr_root(Path(source))
    return LIBRITTS if root and root.resolve().name == "LibriTTS" else None


class _Files:
    """The files of a corpus on this machine or on the Hub, by their paths from its top."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.path = Path(source)
        self.hub_id = source if is_on_hub(source) else None

    @functools.cached_property
    def on_hub(self) -> list[str]:
        return list_files(self.source) if self.hub_id else []

    @functools.cached_property
    def shards(self) -> list[str]:
        return find_shards(self.names())

    @property
    def splits(self) -> dict[str, list[str]]:
        has_card = CARD in self.on_hub or (self.path / CARD).is_file()
        return splits_of_shards(self.shards, self.fetch([CARD]) / CARD if has_card else None)

    def shards_of(self, split: str | None) -> list[str]:
        splits = self.splits
        return list(dict.fromkeys(name for each in choose_splits(splits, split, self.source) for name in splits[each]))

    def names(self) -> Iterator[str]:
        yield from self.on_hub
        for parent, names in walk(self.path):
            folder = "".join(f"{part}/" for part in parent.relative_to(self.path).parts)
            yield from (folder + name for name in names)

    def fetch(self, names: Iterable[str]) -> Path:
        """The folder that has these files. Naming them keeps other splits, of tens of gigabytes, from being fetched."""
        return download(self.source, list(map(glob.escape, names))) if self.hub_id else self.path.resolve()


def _from_dataset(dataset: Speech, columns: Columns, streaming: bool) -> Speech:
    if isinstance(dataset, datasets.IterableDataset):
        return map_stream(undecoded(dataset), columns)
    if not len(dataset):
        raise ValueError("The Dataset has no rows.")
    if streaming:
        return map_stream(undecoded(dataset).to_iterable_dataset(min(len(dataset), _MOST_SHARDS)), columns)
    speech = as_dataset(read_dataset(dataset, columns))
    speech.info.dataset_name = hub_id_of(dataset)
    # A transform may be what makes the audio readable, as in our own rows.
    has_transform = dataset.format["type"] == "custom"
    return with_audio_cells(speech, dataset if has_transform else undecoded(dataset).with_format(None))


def _from_file(file: Path, columns: Columns, streaming: bool) -> Speech:
    if file.suffix in SHARD_SUFFIXES and file.name not in METADATA:
        return _read_shards([str(file)], columns, None, streaming)
    if is_audio(file.name):
        return as_dataset(rows_of_files([file], file.parent, columns))
    return as_dataset(read_table(file, file.parent, columns))


def _from_shards(files: _Files, split: str | None, columns: Columns, streaming: bool) -> Speech:
    names = files.shards_of(split)
    root = f"hf://datasets/{files.source}" if files.hub_id and streaming else str(files.fetch(names))
    fence = Path(root) if files.hub_id else None
    speech = _read_shards([f"{root}/{name}" for name in names], columns, fence, streaming)
    table = next(filter(_TABLE_OF_TEXTS.search, files.names()), None)
    if table and "text" not in columns and not any(row["text_normalized"] for row in itertools.islice(speech, 10)):
        raise ValueError(
            f"The shards of {files.source} have no texts, and {table} would be ignored. Unpack the audio beside that "
            "table, or do without texts with --columns text="
        )
    return speech


def _from_folder(files: _Files, split: str | None, columns: Columns, streaming: bool) -> Speech:
    if any((files.path / name).is_file() for name in ("dataset_dict.json", "state.json")) and any(
        files.path.rglob("*.arrow")
    ):
        raise ValueError(f"{files.source} is from save_to_disk. In Python, pass datasets.load_from_disk of it instead.")
    if not files.hub_id:
        return as_dataset(Folder(files.path.resolve(), columns).rows(split))
    if not any(map(is_audio, files.on_hub)):
        raise FileNotFoundError(f"{files.source} has no parquet, tar or audio files.")
    if streaming:
        raise ValueError(f"{files.source} has a file for each clip. Only parquet and tar files can be streamed.")
    patterns = ["*"]
    if any(name.startswith(f"{split}/") for name in files.on_hub):
        patterns = [f"{glob.escape(str(split))}/*", *(f"*{suffix}" for suffix in TABLE_SUFFIXES)]
    root = download(files.source, patterns)
    return as_dataset(Folder(root, columns, fence=root).rows(split))


def _read_shards(files: list[str], columns: Columns, fence: Path | None, streaming: bool) -> Speech:
    if streaming:
        return stream_shards(files, columns, fence)
    return with_audio_cells(as_dataset(row for file in files for row in read_shard(file, columns, fence)))
