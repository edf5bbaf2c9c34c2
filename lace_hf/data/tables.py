"""A file that lists clips: delimited text, parquet, a JSON manifest such as NeMo's or Lhotse's, or Kaldi's wav.scp."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .columns import Columns, names_for, plain
from .delimited import AUDIO_NAME, DELIMITERS, DelimitedTable, open_text
from .rows import BATCH_ROWS, Entries, Origin, Reading, Row, RowReader, names_of

METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
"""The names of a folder's own table."""
KALDI_TABLE = "wav.scp"
JSON_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".csv.gz", ".tsv", ".tsv.gz", ".parquet")

_HEAD_CHARACTERS = 2**16
_ROUNDING_SECONDS = 1e-3
_Object = Mapping[str, Any]


def read_table(table: Path, root: Path, reading: Reading) -> Iterator[Row]:
    """The rows of speech that a table lists, in the corpus whose top is `root`."""
    folders = [table.parent]
    try:
        if table.suffix == ".parquet":
            entries = _parquet_entries(table)
        elif table.name == KALDI_TABLE or table.name.lower().endswith(JSON_SUFFIXES):
            entries = _kaldi_entries(table) if table.name == KALDI_TABLE else _manifest_entries(table, reading.columns)
            # The toolkits keep paths as they were given, and so from the folder that they ran in.
            folders += [] if table.name in METADATA else [root, Path.cwd()]
        else:
            delimited = DelimitedTable.open(table, reading.columns)
            prefix = names_of(str(table), str(root))[0].removesuffix(table.name)
            entries = delimited.entries(reading.columns, prefix)
            folders += [table.parent / name for name in delimited.dialect.folders]
        yield from RowReader(Origin(str(table), tuple(map(str, folders)), str(root)), reading).rows(entries)
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {table}: {error}. Save it in UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error, pa.ArrowInvalid) as error:
        raise ValueError(f"Cannot read {table}: {error}.") from error


def head_of(path: Path) -> str:
    """The start of a table as text, or nothing if it cannot be read."""
    with suppress(OSError, ValueError, EOFError, zlib.error):
        if path.suffix == ".parquet":
            return json.dumps(next(iter(_parquet_entries(path)), None), default=lambda _: "audio.wav")
        with open_text(path, "replace") as file:
            return file.read(_HEAD_CHARACTERS)
    return ""


def lists_clips(path: Path, columns: Columns) -> bool:
    """Whether a file begins as a table does that says more of clips than their names, however badly it goes on."""
    head = head_of(path)
    if '"supervisions":' in head or ('"recording_id":' in head and "supervisions" in path.name):
        return True
    cells = set(map(plain, re.split(rf'[{DELIMITERS}"\n]', head)))
    roles = {
        role
        for role in ("audio", "text", "speaker_id", "start", "split")
        if cells & set(names_for(role, columns)) - {""}
    }
    says_more = len(roles) > 1 or "manifest" in path.name
    return "audio" in roles and says_more and bool(AUDIO_NAME.search(head))


def _parquet_entries(table: Path) -> Entries:
    with pq.ParquetFile(table) as parquet:
        batches = parquet.iter_batches(BATCH_ROWS, use_threads=False)
        yield from enumerate((entry for batch in batches for entry in batch.to_pylist()), 1)


def _manifest_entries(table: Path, columns: Columns) -> Entries:
    _, first = next(iter(_json_entries(table)), (0, {}))
    return _lhotse_entries(table, columns) if _is_lhotse(first) else _json_entries(table)


def _json_entries(table: Path) -> Entries:
    """An object on each line, or one list of objects."""
    with open_text(table) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            is_list = number == 1 and line.lstrip().startswith("[")
            try:
                value = json.loads(line + file.read() if is_list else line.rstrip())
            except json.JSONDecodeError as error:
                where = f"{table}, line {number + error.lineno - 1}"
                raise ValueError(f"Cannot read {where}, as a JSON object on one line: {error.msg}.") from error
            for index, entry in enumerate(value if is_list else [value], number):
                if not isinstance(entry, dict):
                    raise ValueError(f"{table}, row {index}: each row must be a JSON object that has file_name.")
                yield index, entry


def _kaldi_entries(table: Path) -> Entries:
    """An utterance is a line of `segments` if there is such a file, and otherwise a recording."""
    recordings = dict(_kaldi_lines(table))
    for name, path in recordings.items():
        if path.endswith("|") or re.search(r"\.ark:\d+$", path):
            raise ValueError(
                f"In {table}, {name} comes from a command or an archive. Only files are read, and nothing is run. "
                "Save that audio as files, and list their paths."
            )
    files = [path for path in (table.with_name("text"), *sorted(table.parent.glob("utt2*"))) if path.is_file()]
    fields = {path.name.removeprefix("utt2"): dict(_kaldi_lines(path)) for path in files}
    segments = table.with_name("segments")
    utterances = _kaldi_lines(segments) if segments.exists() else ((name, name) for name in recordings)
    for number, (name, span) in enumerate(utterances, 1):
        recording, *numbers = span.split() or [""]
        if recording not in recordings:
            raise ValueError(f"{segments}, line {number}: {table.name} has no recording {recording}.")
        entry = {"id": name, "audio": recordings[recording]} | dict(
            zip(("start", "end", "channel"), numbers, strict=False)
        )
        if re.fullmatch(r"-1(\.0*)?", entry.get("end", "")):  # It stands for the recording's end.
            entry["end"] = ""
        yield number, {field: values.get(name) for field, values in fields.items()} | entry


def _kaldi_lines(path: Path) -> Iterator[tuple[str, str]]:
    with open_text(path) as file:
        for words in filter(None, (line.strip().split(None, 1) for line in file)):
            yield words[0], words[1] if len(words) > 1 else ""


def _is_lhotse(entry: _Object) -> bool:
    """Whether a manifest's entry is a cut, a recording or a supervision."""
    return _is_cut(entry) or _is_recording(entry) or _is_supervision(entry)


def _lhotse_entries(manifest: Path, columns: Columns) -> Entries:
    """Flat entries for a manifest. A supervision's `custom` fields count if `columns` names them.

    Recordings and supervisions are read as a pair, whichever of the two is given.
    """
    _, first = next(iter(_json_entries(manifest)))
    recordings = manifest.with_name(manifest.name.replace("supervisions", "recordings"))
    supervisions = manifest.with_name(manifest.name.replace("recordings", "supervisions"))
    by_id = {}
    if not _is_cut(first) and recordings != supervisions and recordings.is_file() and supervisions.is_file():
        manifest = supervisions
        by_id = {each["id"]: each for _, each in _json_entries(recordings)}
    elif _is_supervision(first):
        raise FileNotFoundError(
            f"{manifest} has supervisions. Their recordings must lie beside it, under the same name but for "
            "'recordings' in place of 'supervisions'."
        )
    # Cuts that overlap each list the supervisions that they share.
    seen: set[int] = set()
    for number, recording, part in _parts(_json_entries(manifest), by_id):
        try:
            entry = _flat(recording, part, columns)
        except (ValueError, LookupError, TypeError) as error:
            reason = error if isinstance(error, ValueError) else f"it is not as Lhotse writes it ({error!r})."
            raise ValueError(f"{manifest}, row {number}: {reason}") from error
        if (key := hash((entry["id"], entry["audio"], round(entry["start"] or 0, 3)))) not in seen:
            seen.add(key)
            yield number, entry


def _parts(entries: Entries, recordings: dict[str, _Object]) -> Iterator[tuple[int, _Object | None, _Object]]:
    """Each supervision, with times from the start of its recording. A cut or a recording with none stands for one."""
    for number, entry in entries:
        if _is_cut(entry):
            for part in entry.get("supervisions") or [entry | {"start": 0}]:  # type: ignore[operator]
                channel = entry["channel"] if entry["type"] in ("MonoCut", "Cut") else part.get("channel")
                start = entry.get("start", 0) + part.get("start", 0)
                yield number, entry.get("recording"), {**part, "start": start, "channel": channel}
        else:
            yield number, recordings.get(entry["recording_id"]) if _is_supervision(entry) else entry, entry


def _flat(recording: _Object | None, part: _Object, columns: Columns) -> dict[str, Any]:
    if recording is None:
        raise ValueError("it has no recording. If it is a mixed or padded cut, save its audio first.")
    if changes := [each["name"] for each in recording.get("transforms") or () if each["name"] != "Resample"]:
        raise ValueError(f"its audio is changed by Lhotse's {changes[0]}. Save that audio first.")
    channels = part.get("channel")
    if isinstance(channels, int):
        channels = [channels]
    channels = channels or [channel for source in recording["sources"] for channel in source["channels"]]
    if not (source := next((each for each in recording["sources"] if set(channels) <= set(each["channels"])), None)):
        raise ValueError(f"no one file of its recording has the channels {channels}. Give each a supervision.")
    if source["type"] != "file":
        raise ValueError(f"its audio comes from a {source['type']}, and only files are read.")
    start = part.get("start", 0)
    if start < -_ROUNDING_SECONDS:
        raise ValueError(f"its supervision {part['id']} starts before the recording. Leave it out of the manifest.")
    start = max(start, 0)
    is_whole = not start and part["duration"] >= recording["duration"]
    return {name: value for name, value in (part.get("custom") or {}).items() if name in columns.values()} | {
        "id": part["id"],
        "audio": source["source"],
        "text": part.get("text"),
        "speaker": part.get("speaker"),
        **{name: part[name] for name in ("language", "gender", "custom") if name in part},
        "start": None if is_whole else start,
        "end": None if is_whole else start + part["duration"],
        "channel": None if channels == source["channels"] else [source["channels"].index(each) for each in channels],
    }


def _is_cut(entry: _Object) -> bool:
    return entry.get("type") in ("Cut", "MonoCut", "MultiCut", "MixedCut", "PaddingCut")


def _is_recording(entry: _Object) -> bool:
    return entry.keys() >= {"id", "sources", "num_samples"}


def _is_supervision(entry: _Object) -> bool:
    names_a_file = not entry.keys().isdisjoint(names_for("audio", {}))
    return entry.keys() >= {"id", "recording_id", "start", "duration"} and not names_a_file
