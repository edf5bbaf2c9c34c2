"""Tables that hold their audio: parquet and tar files in a folder or on the Hub, and a user's `Dataset`."""

import fnmatch
import functools
import itertools
import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

import datasets
import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import yaml
from huggingface_hub import HfApi, constants, metadata_load, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from ..hub.source import hub_errors
from ..utils import free_bytes
from .cells import CELL, HOLDERS, stored
from .layouts import is_audio, is_split_name
from .rows import SCHEMA, Columns, Entries, Origin, Row, RowReader, find_columns
from .tables import METADATA


def pin(name: str) -> str:
    """`owner/name@commit`, for the commit that a name stands for now. Offline, that is the one in the cache."""
    repo_id, revision = split_revision(name)
    snapshot = functools.partial(snapshot_download, repo_id, repo_type="dataset", revision=revision)
    with hub_errors(repo_id):
        try:
            # Fetching any file makes the cache remember the commit, for later runs without the Hub.
            folder = snapshot(allow_patterns=".gitattributes")
        except LocalEntryNotFoundError:
            folder = snapshot(allow_patterns=[])
    return f"{repo_id}@{Path(folder).name}"


def split_revision(name: str) -> tuple[str, str | None]:
    """A name's Hub id, and its revision if it has one."""
    repo_id, _, revision = name.partition("@")
    return repo_id, revision or None


def list_files(name: str) -> list[str]:
    """The paths of all its files. Without the Hub, of those in the cache."""
    repo_id, revision = split_revision(name)
    try:
        with hub_errors(repo_id):
            return HfApi().list_repo_files(repo_id, repo_type="dataset", revision=revision)
    except OSError:
        folder = download(name, [])
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def missing_bytes(name: str, patterns: list[str]) -> int:
    """The size of the matching files that the cache lacks. Without the Hub, nothing can be fetched, so it is 0."""
    repo_id, revision = split_revision(name)
    with suppress(OSError), hub_errors(repo_id):
        plan = snapshot_download(repo_id, repo_type="dataset", revision=revision, allow_patterns=patterns, dry_run=True)
        return sum(file.file_size or 0 for file in plan if file.will_download)
    return 0


def download(name: str, patterns: list[str]) -> Path:
    """The folder in the Hub's cache that has the matching files. Nothing is fetched unless all of them fit."""
    repo_id, revision = split_revision(name)
    cache = Path(constants.HF_HUB_CACHE).absolute()
    needed = missing_bytes(name, patterns)
    free = free_bytes(cache)
    if needed > free:
        raise OSError(
            f"{repo_id} needs {needed / 1e9:.3g} GB in {cache}, where {free / 1e9:.3g} GB are free. "
            "Make room, set HF_HOME to a folder on a larger disk, or choose a smaller split."
        )
    with hub_errors(repo_id):
        return Path(snapshot_download(repo_id, repo_type="dataset", revision=revision, allow_patterns=patterns))


SHARD_SUFFIXES = (".parquet", ".tar")
CARD = "README.md"

_AS_DATASETS_WRITES = re.compile(r"data/[^/]+/[^/]+\.parquet|data/[^/]+-of-\d+.*\.parquet")
_NUMBERED = re.compile(r"(.+?)-\d+-of-\d+")


def find_shards(names: Iterable[str]) -> list[str]:
    """The shards among the paths of a corpus's files. Empty if its clips are files of their own."""
    shards = []
    has_files = False
    for name in names:
        if name.endswith(SHARD_SUFFIXES) and not name.endswith(METADATA) and "/." not in f"/{name}":
            shards.append(name)
        else:
            has_files = has_files or is_audio(name) or name in METADATA
    return sorted(filter(_AS_DATASETS_WRITES.fullmatch, shards) if has_files else shards)


def splits_of_shards(shards: list[str], card: Path | None) -> dict[str, list[str]]:
    """The files of each split, by their paths and by the `configs` of the data set's card."""
    splits = defaultdict(list)
    for name in shards:
        splits[_split_of(PurePosixPath(name))].append(name)
    try:
        configs = ((card and metadata_load(card)) or {}).get("configs") or []
        for config in configs:
            declared = _declared_splits(config, shards)
            if config.get("default") or config["config_name"] == "default" or len(configs) == 1:
                splits |= declared
            if len(configs) > 1:
                splits |= {f"{config['config_name']}/{name}": files for name, files in declared.items()}
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"Cannot read the configs in {card}: {error!r}") from error
    return {name: files for name, files in splits.items() if files}


def _split_of(path: PurePosixPath) -> str:
    """`de/test` for `de/test-00000-of-00002.parquet`, `data/de/test/0.parquet` and the like."""
    parts = list(path.parent.parts[path.parts[0] == "data" :])
    numbered = _NUMBERED.match(path.stem)
    name = numbered[1] if numbered else re.sub(r"[-_.]?\d+$", "", path.stem)
    if not any(map(is_split_name, parts)) and (is_split_name(name) or (numbered and not parts)):
        parts.append(name)
    return "/".join(parts) or "train"


def _declared_splits(config: dict[str, Any], shards: list[str]) -> dict[str, list[str]]:
    """`data_files` is a pattern, a list of them, or a list of splits that each have such a `path`."""
    folder = config.get("data_dir", "")
    entries = config.get("data_files") or []
    splits: dict[str, list[str]] = defaultdict(list)
    for entry in [entries] if isinstance(entries, str) else entries:
        split, patterns = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            splits[split] += fnmatch.filter(shards, str(PurePosixPath(folder, pattern.replace("**/", "*"))))
    return splits


FEATURES = datasets.Features.from_arrow_schema(SCHEMA)
"""Those of a stream."""

# A stream learns its columns from this many rows, as it holds their audio meanwhile.
_STREAMED_ROWS = 8
_DATASET_ROWS = 1000


def read_shard(file: str, columns: Columns, fence: Path | None, is_streamed: bool = False) -> Iterator[Row]:
    """The rows of a parquet or tar file. Unless it is streamed, which a URL must be, the audio stays where it is."""
    read = _parquet_entries if file.endswith(".parquet") else _tar_entries
    filesystem, path = fsspec.url_to_fs(file)
    folder = Path(path).parent
    folders = (folder, folder.parent, Path.cwd()) if folder.name == "data" else (folder, Path.cwd())
    origin = Origin(file, tuple(map(str, folders)), str(folder), fence, f"{Path(path).stem}_")
    with filesystem.open(path) as stream:
        try:
            entries = read(stream, file, columns, is_streamed)
            reader = RowReader(origin, columns)
            yield from reader.rows(entries, _STREAMED_ROWS) if is_streamed else reader.rows(entries)
        # A stream that is left half read is closed at exit, when only builtin names can still be looked up.
        except Exception as error:
            if isinstance(error, pa.ArrowException | tarfile.TarError | UnicodeDecodeError | json.JSONDecodeError):
                raise ValueError(f"Cannot read {file}. {error}") from error
            raise


def stream_shards(files: list[str], columns: Columns, fence: Path | None) -> datasets.IterableDataset:
    """The rows of files or URLs, with a shard for each."""
    arguments = {"files": files, "columns": dict(columns), "fence": fence}
    return datasets.IterableDataset.from_generator(_streamed_rows, FEATURES, arguments)


def read_dataset(dataset: datasets.Dataset, columns: Columns) -> Iterator[Row]:
    """The rows of a `Dataset`, in which their audio stays."""
    origin = Origin("the Dataset", (str(Path.cwd()),), str(Path.cwd()))
    names = _needed(dataset.features.arrow_schema, columns, origin.name)

    def entries() -> Iterator[dict[str, Any]]:
        for number, table in enumerate(dataset.select_columns(names).with_format("arrow").iter(_DATASET_ROWS)):
            yield from _without_audio(table, names[0], {}, number * _DATASET_ROWS)

    return RowReader(origin, columns).rows(enumerate(entries()))


def map_stream(stream: datasets.IterableDataset, columns: Columns) -> datasets.IterableDataset:
    """A user's stream as rows of speech, with the shards that it had."""
    reader = RowReader(Origin("the stream", (str(Path.cwd()),), str(Path.cwd())), columns)
    rows = stream.with_format(None).map(functools.partial(_one_row, reader), with_indices=True)
    return rows.select_columns(SCHEMA.names)


def undecoded(dataset: Any) -> Any:
    """A `Dataset` or a stream that leaves its audio as it is stored. To decode it, `datasets` would need torchcodec."""
    for name, feature in (dataset.features or {}).items():
        if isinstance(feature, datasets.Audio) and feature.decode:
            dataset = dataset.cast_column(name, datasets.Audio(decode=False))
    return dataset


def _streamed_rows(files: list[str], columns: Columns, fence: Path | None) -> Iterator[Row]:
    for file in files:
        for row in read_shard(file, columns, fence, is_streamed=True):
            yield {name: row[name] for name in SCHEMA.names}


def _one_row(reader: RowReader, entry: dict[str, Any], index: int) -> Row:
    return next(reader.rows([(index, dict(entry))]))


def _parquet_entries(stream: IO[bytes], file: str, columns: Columns, is_streamed: bool) -> Entries:
    # The reader of `datasets` hands a Python file to Arrow's threads, and the process aborts if one of them still holds
    # it at exit. Without pre-buffering and threads, only the calling thread touches the file.
    with pq.ParquetFile(stream, pre_buffer=False) as parquet:
        audio, *others = _needed(parquet.schema_arrow, columns, file)
        numbers = itertools.count(1)
        for group in range(parquet.num_row_groups):
            read = functools.partial(parquet.read_row_group, group, use_threads=False)
            place = {"file": file, "row_group": group, "column": audio}
            if is_streamed:
                entries = read([audio, *others]).to_pylist()
            elif _are_all_embedded(parquet, group, audio):
                # Only the paths are read, if the cells have any.
                entries = read([f"{audio}.path", *others]).to_pylist()
                for row, entry in enumerate(entries):
                    entry[audio] = stored((entry.get(audio) or {}).get("path"), **place, row=row)
            else:
                entries = _without_audio(read([audio, *others]), audio, place, 0)
            yield from zip(numbers, entries, strict=False)


def _are_all_embedded(parquet: pq.ParquetFile, group: int, audio: str) -> bool:
    metadata = parquet.metadata.row_group(group)
    for column in map(metadata.column, range(metadata.num_columns)):
        if column.path_in_schema == f"{audio}.bytes":
            return not column.statistics.null_count if column.is_stats_set else column.physical_type == "BYTE_ARRAY"
    return False


def _needed(schema: pa.Schema, columns: Columns, source: str) -> list[str]:
    """The audio's column, and then the others that a row is made of."""
    cells = [field.name for field in schema if _is_binary(field.type) or _holders(field.type)]
    found = find_columns(schema.names, columns, source, cells)
    rate = [name for name in schema.names if name == "sampling_rate"]
    return list(dict.fromkeys([*found["audio"], *itertools.chain(*found.values()), *rate]))


def _without_audio(table: pa.Table, audio: str, place: dict[str, Any], first_row: int) -> list[dict[str, Any]]:
    """A table's entries. A cell that holds audio gives way to its place, without being copied."""
    cells = table[audio]
    entries = table.drop_columns(audio).to_pylist() or [{} for _ in range(len(table))]
    values = [None] * len(table)
    is_held = [True] * len(table)
    if pa.types.is_struct(cells.type):
        fields = {name: pc.struct_field(cells, name) for name in cells.type.names}
        values = pa.table({name: fields[name] for name in CELL.names[1:] if name in fields}).to_pylist() or values
        holders = [fields[name].is_valid() for name in _holders(cells.type)]
        is_held = functools.reduce(pc.or_, holders, cells.is_null()).to_pylist()
    elif not (_is_binary(cells.type) or pa.types.is_nested(cells.type)):
        values = cells.to_pylist()
        is_held = [False] * len(table)
    for row, (entry, value) in enumerate(zip(entries, values, strict=True)):
        own = {"column": audio, "row": first_row + row, "sampling_rate": entry.get("sampling_rate")}
        entry[audio] = stored(None, **place | own) | (value or {}) if is_held[row] else value
    return entries


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _holders(kind: pa.DataType) -> list[str]:
    return [name for name in HOLDERS if pa.types.is_struct(kind) and name in kind.names]


def _tar_entries(stream: IO[bytes], file: str, columns: Columns, is_streamed: bool) -> Entries:
    """Neighbouring files that agree up to the first dot of their names are a sample. The rest names a column."""
    with tarfile.open(fileobj=stream, mode="r|" if is_streamed else "r:") as archive:
        members = (each for each in archive if each.isfile() and not PurePosixPath(each.name).name.startswith("."))
        keys = set[str]()
        for number, (key, sample) in enumerate(itertools.groupby(members, lambda each: _key_and_column(each)[0]), 1):
            if key in keys:
                raise ValueError(f"The files of {key} are not neighbours in {file}. Make it with `tar --sort=name`.")
            keys.add(key)
            entry = {}
            notes = {"id": key}
            for member in sample:
                column = _key_and_column(member)[1]
                content = archive.extractfile(member)
                assert content is not None
                if is_audio(member.name):
                    place = {"file": file, "offset": member.offset_data, "size": member.size}
                    entry[column] = (
                        {"bytes": content.read(), "path": member.name} if is_streamed else stored(member.name, **place)
                    )
                elif column.endswith(("csv", "tsv", "jsonl", "trans.txt")):
                    raise ValueError(f"{file} is not a WebDataset shard, as it holds {member.name}. Unpack it.")
                elif column == "json" and isinstance(fields := json.load(content), dict):
                    notes |= fields
                elif column.endswith(("txt", "text", "transcript", "cls")):
                    notes[column] = content.read().decode("utf-8-sig").strip()
            if len(entry) == 1 and "audio" not in columns:  # Its suffix may differ from those of other samples.
                entry = {"audio": entry.popitem()[1]}
            if entry:
                yield number, notes | entry


def _key_and_column(member: tarfile.TarInfo) -> tuple[str, str]:
    path = PurePosixPath(member.name)
    stem, _, column = path.name.partition(".")
    return str(path.parent / stem), column.lower()
