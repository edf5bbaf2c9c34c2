"""Tables that hold their audio: parquet files, WebDataset's tar files and the sets of `datasets`.

`datasets.load_dataset` would copy all the audio into its cache, and its `Audio` feature needs torchcodec. Here the
audio stays where it is, and each row's cell has its `place`.
"""

import functools
import itertools
import json
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, cast

import datasets
import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..audio.cells import HOLDERS
from .columns import find_columns
from .delimited import is_audio
from .rows import BATCH_ROWS, Entries, Origin, Reading, Row, RowReader, shared_start

SHARD_SUFFIXES = (".parquet", ".tar")

# A stream learns its columns from this many rows, as it holds their audio meanwhile.
_STREAMED_ROWS = 8


def read_shard(file: str, reading: Reading, is_streamed: bool = False, lookahead: int = 0) -> Iterator[Row]:
    """The rows of a parquet or tar file. Only those of a stream hold their audio, which for a URL they must."""
    read = _parquet_entries if file.endswith(".parquet") else _tar_entries
    filesystem, path = fsspec.url_to_fs(file)
    folder = Path(path).parent
    top = folder.parent if folder.name == "data" else folder
    origin = Origin(file, (str(folder), str(top), str(Path.cwd())), str(top), f"{Path(path).stem}_")
    with filesystem.open(path) as stream:
        try:
            entries = read(stream, file, reading, is_streamed)
            yield from RowReader(origin, reading).rows(
                entries, lookahead or (_STREAMED_ROWS if is_streamed else BATCH_ROWS)
            )
        # A stream that is left half read is closed at exit, when only builtin names can still be looked up.
        except Exception as error:
            if isinstance(error, pa.ArrowException | tarfile.TarError | UnicodeDecodeError | json.JSONDecodeError):
                raise ValueError(f"Cannot read {file}. {error}") from error
            raise


def read_dataset(
    dataset: datasets.Dataset | datasets.IterableDataset, reading: Reading, prefix: str = ""
) -> Iterator[Row]:
    """The rows of a `Dataset`, in which their audio stays, or of a stream. A `prefix` goes before the rows' numbers."""
    reader = RowReader(Origin("the Dataset", (str(Path.cwd()),), str(Path.cwd()), prefix), reading)
    if isinstance(dataset, datasets.IterableDataset):
        return reader.rows(enumerate(map(_flat, _undecoded(dataset).with_format(None))), _STREAMED_ROWS)
    if dataset.format["type"] == "custom":  # The transform may be what gives the audio.
        return reader.rows(enumerate(map(_flat, dataset)), _STREAMED_ROWS)
    audio, *others = _needed(dataset.features.arrow_schema, reading, "the Dataset")
    tables = dataset.select_columns([audio, *others]).with_format("arrow").iter(BATCH_ROWS)
    entries = (_without_audio(table, audio, functools.partial(InArrow, table[audio])) for table in tables)
    return reader.rows(enumerate(itertools.chain.from_iterable(entries)))


class InArrow(NamedTuple):
    """The place of a cell in a column of a `Dataset`. Calling it reads the cell."""

    cells: pa.ChunkedArray
    row: int

    def __call__(self) -> Any:
        return self.cells[self.row].as_py()


def holder_fields(places: Sequence[InArrow]) -> dict[str, pa.ChunkedArray]:
    """The fields of these cells that hold their audio, as views of the `Dataset`'s own memory."""
    chunks = []
    for _, run in itertools.groupby(enumerate(places), lambda each: (id(each[1].cells), each[1].row - each[0])):
        first, *rest = (place for _, place in run)
        chunks += first.cells.slice(first.row, 1 + len(rest)).chunks
    cells = pa.chunked_array(chunks)
    if pa.types.is_struct(cells.type):
        return {name: pc.struct_field(cells, name) for name in _holders(cells.type)}
    return {"bytes" if _is_binary(cells.type) else "array": cells}


def _undecoded(stream: datasets.IterableDataset) -> datasets.IterableDataset:
    for name, feature in (stream.features or {}).items():
        if isinstance(feature, datasets.Audio) and feature.decode:
            stream = stream.cast_column(name, datasets.Audio(decode=False))
    return stream


def _flat(entry: Mapping[str, Any]) -> dict[str, Any]:
    """In a WebDataset sample, the keys of its `.json` are columns too."""
    if not isinstance(fields := entry.get("json"), Mapping):
        return dict(entry)
    return {**fields, **{name: value for name, value in entry.items() if name != "json"}}


def _needed(schema: pa.Schema, reading: Reading, source: str) -> list[str]:
    """The audio's column, and then the others that rows are made of."""
    cells = [field.name for field in schema if _is_binary(field.type) or _holders(field.type)]
    inner = (
        schema.field("json").type.names
        if "json" in schema.names and pa.types.is_struct(schema.field("json").type)
        else []
    )
    found = find_columns([*schema.names, *inner], reading.columns, source, cells)
    named = {"sampling_rate", "json", *itertools.chain(*found.values())}
    others = [name for name in schema.names if name not in cells and (name in named or reading.keeps_other)]
    return list(dict.fromkeys([*found["audio"], *others]))


def _without_audio(table: pa.Table, audio: str, place_of: Callable[[int], Any]) -> list[dict[str, Any]]:
    """A table's entries. A cell that holds audio gives way to the place of its row, without being copied."""
    cells = table[audio]
    if not (_is_binary(cells.type) or pa.types.is_nested(cells.type)):
        return list(map(_flat, table.to_pylist()))
    entries = table.drop_columns(audio).to_pylist() or [{} for _ in range(len(table))]
    notes: list[dict[str, Any]] = [{}] * len(table)
    is_held = [True] * len(table)
    if pa.types.is_struct(cells.type):
        fields = {name: pc.struct_field(cells, name) for name in cells.type.names}
        notes = pa.table({name: fields[name] for name in fields if name not in HOLDERS}).to_pylist() or notes
        holders = [fields[name].is_valid() for name in _holders(cells.type)]
        is_held = functools.reduce(pc.or_, holders, cells.is_null()).to_pylist()
    for row, entry in enumerate(entries):
        cell = {"bytes": None, "sampling_rate": entry.get("sampling_rate"), **notes[row], "origin": place_of(row)}
        entry[audio] = cell | {"place": cell["origin"]} if is_held[row] else cell
    return list(map(_flat, entries))


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _holders(kind: pa.DataType) -> list[str]:
    return [name for name in HOLDERS if pa.types.is_struct(kind) and name in kind.names]


def _parquet_entries(stream: IO[bytes], file: str, reading: Reading, is_streamed: bool) -> Entries:
    # The reader of `datasets` hands a Python file to Arrow's threads, and the process aborts if one of them still holds
    # it at exit. Without pre-buffering and threads, only the calling thread touches the file.
    with pq.ParquetFile(stream, pre_buffer=False) as parquet:
        audio, *others = _needed(parquet.schema_arrow, reading, file)
        numbers = itertools.count(1)
        for group in range(parquet.num_row_groups):
            read = functools.partial(parquet.read_row_group, group, use_threads=False)
            place_of = functools.partial(_in_parquet, file, group, audio)
            if is_streamed:
                entries = read([audio, *others]).to_pylist()
            elif _are_all_embedded(parquet, group, audio):
                # Only the paths are read, if the cells have any.
                entries = read([f"{audio}.path", *others]).to_pylist()
                for row, entry in enumerate(entries):
                    entry[audio] = {**(entry.get(audio) or {}), "place": place_of(row)}
            else:
                entries = _without_audio(read([audio, *others]), audio, place_of)
            yield from zip(numbers, map(_flat, entries), strict=False)


def _in_parquet(file: str, row_group: int, column: str, row: int) -> dict[str, Any]:
    return {"file": file, "row_group": row_group, "column": column, "row": row}


def _are_all_embedded(parquet: pq.ParquetFile, group: int, audio: str) -> bool:
    metadata = parquet.metadata.row_group(group)
    for column in map(metadata.column, range(metadata.num_columns)):
        if column.path_in_schema == f"{audio}.bytes":
            return not column.statistics.null_count if column.is_stats_set else column.physical_type == "BYTE_ARRAY"
    return False


def _tar_entries(stream: IO[bytes], file: str, reading: Reading, is_streamed: bool) -> Entries:
    """Neighbouring files that agree up to the first dot of their names are a sample."""
    with tarfile.open(fileobj=stream, mode="r|" if is_streamed else "r:") as archive:
        members = (each for each in archive if each.isfile() and not PurePosixPath(each.name).name.startswith("."))
        keys: set[str] = set()
        for number, (key, sample) in enumerate(itertools.groupby(members, _key_of), 1):
            if key in keys:
                raise ValueError(f"The files of {key} are not neighbours in {file}. Make it with `tar --sort=name`.")
            keys.add(key)
            files = {member.name: _member_value(archive, member, file, is_streamed) for member in sample}
            if any(map(is_audio, files)):
                yield number, _sample_entry(files, "audio" in reading.columns)


def _key_of(member: tarfile.TarInfo) -> str:
    path = PurePosixPath(member.name)
    return str(path.parent / path.name.partition(".")[0])


def _member_value(archive: tarfile.TarFile, member: tarfile.TarInfo, file: str, is_streamed: bool) -> Any:
    name = member.name.lower()
    if name.endswith((".csv", ".tsv", ".jsonl", ".trans.txt")):
        raise ValueError(f"{file} is not a WebDataset shard, as it holds {member.name}. Unpack it.")
    if is_audio(name) and not is_streamed:
        return {"path": member.name, "place": {"file": file, "offset": member.offset_data, "size": member.size}}
    if not is_audio(name) and not name.endswith((".json", ".txt", ".text", ".transcript", ".lab", ".cls")):
        return None
    content = cast(IO[bytes], archive.extractfile(member)).read()
    if is_audio(name):
        return {"path": member.name, "bytes": content}
    return json.loads(content) if name.endswith(".json") else content.decode("utf-8-sig").strip()


def _sample_entry(files: dict[str, Any], is_audio_named: bool) -> dict[str, Any]:
    """What the files' names share is the sample's id, which may have dots too. The rest of each names its column."""
    key = ".".join(shared_start(name.split(".")[:-1] for name in files))
    entry = {name[len(key) + 1 :].lower(): value for name, value in files.items() if value is not None}
    audio = [column for column in entry if is_audio(f".{column}")]
    if len(audio) == 1 and not is_audio_named:  # Its suffix may differ from those of other samples.
        entry["audio"] = entry.pop(audio[0])
    return _flat(entry) | {"__key__": str(PurePosixPath(key))}
