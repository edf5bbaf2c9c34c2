"""Choosing the readers and the splits for any source of speech."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import datasets
from tqdm.auto import tqdm

from ..utils import check_names, counted
from .account import Account
from .columns import ROLES, Columns
from .delimited import is_audio
from .layouts import Folder, Part, rows_of_files
from .repositories import Repository, splits_of_shards
from .rows import Reading, Row
from .shards import SHARD_SUFFIXES, read_dataset, read_shard
from .splits import ALL, SplitColumn, choose_splits, kind_of, matching_splits
from .tables import METADATA, TABLE_SUFFIXES, read_table

Speech: TypeAlias = datasets.Dataset | datasets.IterableDataset
Source: TypeAlias = str | os.PathLike[str] | Speech | datasets.DatasetDict | datasets.IterableDatasetDict
Reader = Callable[[], Iterable[Row]]

_NUMBERED = re.compile(r"(\d|-of-\d+-\w+)\.\w+$")
_TABLE_OF_TEXTS = re.compile(r"(\.csv|\.tsv|\.jsonl|manifest.*\.json)(\.gz)?$")


class CorpusReader:
    """Reads the chosen splits of a source, as often as it is asked to. Its arguments are those of `load_speech`.

    Attributes:
        splits: The names of the splits that its files have. Those of a folder of clips are known once it has `readers`.
        shards: The chosen parquet or tar files of a folder or of a data set on the Hub, which are not fetched yet.
        is_stream: Whether its rows hold their audio, so that each pass over them costs as much as the first.
    """

    def __init__(
        self,
        source: Source,
        split: str | None = None,
        columns: Columns | None = None,
        streaming: bool = False,
        keeps_other: bool = False,
    ) -> None:
        if not isinstance(source, str | os.PathLike | Speech | dict):
            raise ValueError(f"The source must be a path, a Hub id or a datasets.Dataset, not {type(source).__name__}.")
        columns = {role: name if name is None else str(name) for role, name in (columns or {}).items()}
        check_names(columns, ROLES, "key of columns:")
        self.source = source
        self.split = split or None
        self.repository = Repository(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
        self.name = str(source) if self.repository else "The Dataset"
        fence = self.repository.folder if self.repository and self.repository.hub_id else None
        self.reading = Reading(columns, fence, keeps_other)
        self.account = Account(self.name, self.reading)
        self.splits: list[str] = []
        self._column = SplitColumn(self.name, self.split)

        self._files = self._choose_files(self.repository) if self.repository else []
        self.shards = list(filter(_is_shard, self._files))
        has_shards = bool(self.shards) or (self.repository is not None and _is_shard(self.name))
        self.is_stream = isinstance(source, datasets.IterableDataset | datasets.IterableDatasetDict)
        self.is_stream |= streaming and has_shards
        if streaming and fence and not has_shards:
            raise ValueError(f"{self.name} has a file for each clip. Only parquet and tar files can be streamed.")

    @functools.cached_property
    def readers(self) -> list[Reader]:
        """One for each shard. Unlike `rows`, they neither make the ids unique nor keep an account."""
        if self.repository is None:
            readers = self._of_datasets(self.source)
        elif self.shards:
            readers = self._of_shards(self.repository)
        elif self.repository.folder.is_file():
            readers = [self._of_file(Path(self.name).parent.resolve() / Path(self.name).name)]
        else:
            readers = self._of_folder(self.repository)
        return [functools.partial(self._column.wanted_rows, read) for read in readers]

    def rows(self) -> Iterator[Row]:
        """All the rows, with unique ids. The first pass that ends shows the account."""
        rows = (row for read in self.readers for row in read())
        is_quiet = self.is_stream or self.account.is_shown
        yield from self.account.checked(
            tqdm(rows, "Listing clips", unit="clip", delay=2, leave=False, disable=is_quiet)
        )
        self._column.check_found()
        if not self.account.clips:
            raise FileNotFoundError(f"{self.name} lists no clip.")
        if self._column.taken:
            self.account.note_splits(self._column.taken, self._column.left_out)
        self.account.show()

    def _choose(self, splits: Mapping[str, Sequence[Any]]) -> list[Any]:
        """The parts of the chosen splits. If there is only one, its name or another may be in a column."""
        self.splits = list(splits)
        is_one = len({tuple(parts) for parts in splits.values()}) == 1
        if is_one and not matching_splits(splits, self.split or "train"):
            names = self.splits[:1]
            self._column = SplitColumn(self.name, self.split or kind_of(names[0]), names if self.split else None)
        else:
            names = choose_splits(splits, self.split, self.name)
            kinds = "+".join(kind_of(name) or "train" for name in names)
            self._column = SplitColumn(self.name, self.split if self.split in (None, ALL) else kinds, None)
        chosen = dict.fromkeys(part for name in names for part in splits[name])
        self.account.note_splits(names, [name for name, parts in splits.items() if chosen.keys().isdisjoint(parts)])
        return list(chosen)

    def _choose_files(self, repository: Repository) -> list[str]:
        """Those that `datasets` would take. None if that is for our own layouts to say."""
        if repository.folder.is_file() or not self.reading.columns.get("audio", True):
            return []
        shards = []
        num_clips = 0
        for name in repository.names():
            num_clips += is_audio(name)
            if _is_shard(name):
                shards.append(name)
            elif name in ("dataset_dict.json", "state.json") and any(repository.folder.rglob("*.arrow")):
                raise ValueError(f"{self.name} is from save_to_disk. In Python, pass datasets.load_from_disk of it.")
        if num_clips:  # Then only a number in its name shows that a file is a shard, and not an archive or a table.
            shards = list(filter(_NUMBERED.search, shards))
        if num_clips and shards:
            self.account.left_out.append(f"{counted(num_clips, 'audio file')} beside the shards")
        splits = repository.declared_splits() or (splits_of_shards(sorted(shards)) if shards else {})
        return self._choose(splits) if splits else []

    def _of_datasets(self, source: Any) -> list[Reader]:
        parts = [source]
        if isinstance(source, dict):
            parts = [source[name] for name in self._choose({name: [name] for name in source})]
        if self.is_stream:
            parts = [part.shard(part.num_shards, index) for part in parts for index in range(part.num_shards)]
        if len(parts) == 1:
            return [functools.partial(read_dataset, parts[0], self.reading)]
        return [functools.partial(read_dataset, part, self.reading, f"{index}_") for index, part in enumerate(parts)]

    def _of_file(self, file: Path) -> Reader:
        if _is_shard(file.name):
            return functools.partial(read_shard, str(file), self.reading, self.is_stream)
        if is_audio(file.name):
            beside = [path.name for path in file.parent.iterdir() if not is_audio(path.name)]
            return functools.partial(rows_of_files, file.parent, [file.name, *beside], file.parent, self.reading)
        return functools.partial(read_table, file, file.parent, self.reading)

    def _of_shards(self, repository: Repository) -> list[Reader]:
        # The first row shows whether the columns will do, before any download.
        for row in read_shard(repository.location(self.shards[0]), self.reading, lookahead=1):
            self._column.is_wanted(row)
            break
        table = next(filter(_TABLE_OF_TEXTS.search, repository.names()), None)
        if table and "text" not in self.reading.fields and "text" not in self.reading.columns:
            raise ValueError(
                f"The shards of {self.name} have no texts, and {table} would be ignored. Shards with a separate table "
                "are not read. Give a table of the original files, or do without texts with --columns text="
            )
        if not self.is_stream:
            repository.fetch(self.shards)
        files = map(repository.location, self.shards)
        return [functools.partial(read_shard, file, self.reading, self.is_stream) for file in files]

    def _of_folder(self, repository: Repository) -> list[Reader]:
        """A file for each clip. A card may have chosen some of those, or some tables."""
        root = repository.folder
        clips = set(filter(is_audio, self._files))
        if repository.hub_id:
            wanted = clips or {name for name in repository.names() if name.startswith(f"{self.split}/")}
            repository.fetch(
                [name for name in repository.names() if not wanted or name in wanted or not is_audio(name)]
            )
        if self._files and not clips:
            tables = [root / name for name in self._files if name.endswith(TABLE_SUFFIXES)]
            return [functools.partial(read_table, table, root, self.reading) for table in tables]

        folder = Folder(root, self.reading.columns)
        self.account.note_folder(folder)
        if not folder.parts:
            raise FileNotFoundError(f"{self.name} holds no files that end in .wav, .flac, .parquet or the like.")
        if clips:
            return [functools.partial(folder.rows_among, {str(root / name) for name in clips}, self.reading)]
        splits = folder.splits(root, self.reading.columns)
        parts: list[Part] = self._choose(splits | folder.subfolders(self.split, splits, self.reading.columns))
        # Clips keep their ids whether a subfolder is given as the source or as its split.
        top = Path(os.path.normpath(root / (self.split or ("train" if len(splits) > 1 else ""))))
        return [functools.partial(folder.rows, parts, top if top.is_dir() else root, self.reading)]


def _is_shard(name: str) -> bool:
    return name.endswith(SHARD_SUFFIXES) and not name.endswith(METADATA)
