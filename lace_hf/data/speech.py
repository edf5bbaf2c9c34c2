"""Any corpus of speech, as rows or as a `datasets` set. See docs/reference/data.md."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..audio.cells import encoded_audio
from .columns import Columns
from .repositories import is_on_hub
from .rows import BATCH_ROWS, COLUMNS, Row, in_batches
from .shards import InArrow, holder_fields
from .sources import CorpusReader, Reader, Source, Speech
from .splits import ALL, UNASSIGNED

LIBRITTS = "mythicinfinity/libritts"

CELL = pa.struct(
    {
        "bytes": pa.binary(),
        "path": pa.string(),
        "start": pa.float64(),
        "end": pa.float64(),
        "channels": pa.list_(pa.int64()),
    }
)
_PLACE = pa.struct(
    {"file": pa.string(), "column": pa.string()} | dict.fromkeys(("row_group", "row", "offset", "size"), pa.int64())
)
_STORED_CELL = pa.struct([*CELL, ("sampling_rate", pa.int64()), ("place", _PLACE)])
_LABELS = dict.fromkeys(COLUMNS[1:], pa.string())
_MOST_SHARDS = 256


def load_speech(
    source: Source, split: str | None = None, columns: Columns | None = None, streaming: bool = False
) -> Speech:
    """Load speech with the columns `audio`, `id`, `speaker_id` and `text_normalized`, without copying the audio.

    The audio is not decoded: `lace_hf.audio.read_mono(row["audio"], sampling_rate)` gives a row's samples, within its
    span and of its channels. An unknown speaker is `""`. An account of what was read goes to standard error.

    Args:
        source: A folder of audio files, with or without tables; a table or a manifest; a parquet or tar file, or a
            folder of those; a Hub id, which may end in `@revision`; or any `datasets` set that has audio.
        split: A split, such as `"test"`, `"dev.clean"` or `"de/train"`, a subfolder, or `"all"`. `+` joins several. The
            default is `"train"` where there are splits, and otherwise everything.
        columns: The column for any of `audio`, `text`, `speaker_id`, `id`, `start`, `end`, `duration`, `channel` and
            `split`, where it has no usual name. None or `""` ignores a column that has one.
        streaming: Give an `IterableDataset`, as an iterable source always does. From the Hub, nothing is then stored.
    """
    corpus = CorpusReader(source, split, columns, streaming)
    if corpus.is_stream:
        features = datasets.Features.from_arrow_schema(pa.schema({"audio": CELL} | _LABELS))
        corpus.account.show()
        speech = datasets.IterableDataset.from_generator(_stream, features, {"readers": corpus.readers})
    else:
        speech = _as_dataset(corpus.rows())
        speech = speech.to_iterable_dataset(min(len(speech), _MOST_SHARDS)) if streaming else speech
    speech.info.dataset_name = hub_id_of(source)
    return speech


def splits_of(source: str | os.PathLike[str], columns: Columns | None = None) -> list[str]:
    """The names of a corpus's splits. Those that only a column gives count where it lies on this machine."""
    corpus = CorpusReader(source, ALL, columns)
    readers = [] if is_on_hub(os.fspath(source)) else corpus.readers
    if len(corpus.splits) <= 1:
        rows = (row for read in readers for row in read())
        in_column = itertools.takewhile(lambda row: "split" in row, rows)
        if names := {row["split"] or UNASSIGNED: None for row in in_column}:
            return list(names)
    return [] if corpus.splits == [UNASSIGNED] else corpus.splits


def bytes_to_download(source: str, split: str | None) -> int | None:
    """What `load_speech` would fetch of a corpus of shards on the Hub. None for any other, which cannot be streamed."""
    corpus = CorpusReader(source, split) if is_on_hub(source) else None
    return corpus.repository.missing_bytes(corpus.shards) if corpus and corpus.repository and corpus.shards else None


def row_groups(speech: datasets.Dataset) -> np.ndarray | None:
    """`(rows,)` a number for each row's row group. None unless all the audio is in parquet files."""
    if "place" not in speech.features["audio"]:
        return None
    places = speech.with_format("arrow")["audio"].combine_chunks().field("place")
    files = pc.struct_field(places, "file").dictionary_encode().indices
    groups = pc.struct_field(places, "row_group")
    return None if groups.null_count else np.asarray((files.to_numpy().astype(np.int64) << 32) + groups.to_numpy())


def with_bytes(row: Row) -> Row:
    """The row with a cell of the type `CELL`, into which any audio that lies in a shard has been read."""
    cell = {name: row["audio"].get(name) for name in CELL.names}
    return row | {"audio": cell | {"bytes": encoded_audio(row["audio"])}}


def hub_id_of(source: Source) -> str | None:
    """The Hub id to credit for `source`, which may be LibriTTS from OpenSLR. None for any other local corpus."""
    if not isinstance(source, str | os.PathLike):
        name = source.info.dataset_name if isinstance(source, Speech) else None
        return name if name and "/" in name else None
    if not Path(source).exists():
        return str(source).partition("@")[0]
    roots = (Path(source).resolve(), Path(source, "LibriTTS"))
    return LIBRITTS if any(root.name == "LibriTTS" and any(root.glob("*-clean*/")) for root in roots) else None


def _stream(readers: Sequence[Reader]) -> Iterator[Row]:
    for read in readers:
        for row in read():
            yield with_bytes({name: row[name] for name in COLUMNS})


def _as_dataset(rows: Iterable[Row]) -> datasets.Dataset:
    """The rows in Arrow's memory. The cells have only the fields that some row uses."""
    tables = []
    digest = hashlib.sha256()
    for batch in in_batches(rows, BATCH_ROWS):
        cells = [row["audio"] for row in batch]
        places = [cell["origin"] for cell in cells if isinstance(cell.get("origin"), InArrow)]
        for cell in cells:
            if places:
                cell["place"] = None
            elif cell.get("array") is not None:
                cell["bytes"] = encoded_audio(cell)
        flat = pa.RecordBatch.from_struct_array(pa.array(batch, pa.struct({"audio": _STORED_CELL} | _LABELS)))
        digest.update(flat.serialize())
        fields = dict(zip(_STORED_CELL.names, flat["audio"].flatten(), strict=True))
        used = {name: each for name, each in fields.items() if name in ("bytes", "path") or each.null_count < len(each)}
        if places:
            used |= holder_fields(places)
            digest.update(os.urandom(8))  # Only reading that audio would tell it from another set's.
        tables.append(pa.table(flat).set_column(0, "audio", pc.make_struct(*used.values(), field_names=list(used))))
    table = pa.concat_tables(tables, promote_options="permissive")
    # `datasets` would copy the whole table to make a fingerprint.
    return datasets.Dataset(table, fingerprint=digest.hexdigest()[:16])
