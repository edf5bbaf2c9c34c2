"""The folder of a token set: the record of how it was made, the plan of its files, and the card that lists them."""

import json
import os
import uuid
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.info import DatasetInfosDict
from filelock import FileLock
from huggingface_hub import DatasetCard
from tqdm.auto import tqdm

from ..atomic import PARTIAL_PREFIX, atomic_file, keep_private
from ..codec.defaults import token_set_options
from ..codec.flat_ids import IDS_VERSION, FlatIds
from ..codec.modeling_lace_codec import LaceCodecModel
from ..migrations import earlier_meanings, is_recorded_as, token_set_fault, upgrade_token_record
from ..quantization.options import Options, Overrides
from ..quantization.resolution import from_record
from .repositories import CARD
from .token_files import clip_ids_in, schema_of, write_table
from .token_plan import Plan, key_of

VERSION = 3
RECORD = "lace_tokens.json"
_PLAN = "lace_plan.npy"
_LOCK = ".lace-lock"
_UNPLANNED = "data/not-finished.parquet"
# All that a set's rows must have in common.
_SETTINGS = (
    "codec",
    "fingerprint",
    "options",
    "vbr_version",
    "aligned",
    "vocab_size",
    "batched",
    "max_seconds",
    "chunk_seconds",
    "channels",
)
_CARD_TEXT = f"Speech as LACE tokens, which lace-hf makes and decodes. `{RECORD}` names their codec and options.\n"

Record = dict[str, Any]


def read_record(folder: Path) -> Record:
    """How a token set was made, with the keys of today's records."""
    if not (folder / RECORD).is_file():
        raise FileNotFoundError(f"{folder} is not a token set: it has no {RECORD}. Make one with `lace tokenize`.")
    record = json.loads((folder / RECORD).read_bytes())
    if record.get("version") not in range(1, VERSION + 1):
        raise ValueError(f"{folder} has format version {record.get('version')}, which needs a newer lace-hf.")
    return upgrade_token_record(record | {"options": as_json(from_record(record["options"]))})


def as_json(options: Options) -> dict[str, Any]:
    return dict(json.loads(json.dumps(asdict(options))))


def recorded_codec(folder: Path) -> str | None:
    """The name of the codec that a token set was begun with, empty for a local one. None if there is no set."""
    return read_record(folder)["codec"] if (folder / RECORD).is_file() else None


def what_is_missing(folder: Path) -> str | None:
    """What a set lacks, unless it is whole."""
    if (files := read_record(folder)["files"]) is None:
        return "the end of its corpus"
    missing = sum(not (folder / name).exists() for name in files)
    return f"{missing:,} of its {len(files):,} files" if missing else None


def finished_record(folder: Path) -> Record:
    """`read_record`, unless the set is not whole."""
    if missing := what_is_missing(folder):
        raise ValueError(f"{folder} lacks {missing}. Run the same `lace tokenize` again, with each of its shards.")
    return read_record(folder)


def options_for(folder: Path, codec: LaceCodecModel, overrides: Overrides, flat: bool, chunk_frames: int) -> Options:
    """Those of a new set. One that exists goes on as it began, if its release meant that by the same call."""
    for_new_tts = not (flat or codec.belongs_to_tts)
    options = token_set_options(codec.config, overrides, for_new_tts, chunk_frames)
    if not (folder / RECORD).exists():
        return options
    recorded = read_record(folder)["options"]
    for meaning, has_tts_defaults in earlier_meanings(overrides):
        try:
            meant = token_set_options(codec.config, meaning, for_new_tts and has_tts_defaults, chunk_frames)
        except ValueError:
            continue
        if is_recorded_as(recorded, as_json(meant)):
            return from_record(recorded)
    return options


def lock(folder: Path) -> FileLock:
    """Held to read or write the record, the plan and the card together. Nobody codes while holding it."""
    return FileLock(folder / _LOCK)


def begin(folder: Path, record: Record, fingerprints: list[str], sources: Iterable[str | os.PathLike[str]]) -> None:
    """Begin a set, which is no more open to others than its `sources`. Raise if the folder holds anything else."""
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if not (folder / RECORD).exists() and any(not name.startswith((PARTIAL_PREFIX, _LOCK)) for name in names):
        raise FileExistsError(f"{folder} is not empty and holds no tokens. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with lock(folder):
        if (folder / RECORD).exists() and not _remove_if_useless(folder):
            _check_same_settings(folder, read_record(folder), record, fingerprints)
        else:
            keep_private(folder, sources)
            _write_record(folder, record)
            write_card(folder)
    (folder / "data").mkdir(exist_ok=True)


def _remove_if_useless(folder: Path) -> bool:
    """Remove a set that has ended without a single row, as nothing is lost by that."""
    files = read_record(folder)["files"]
    if not files or what_is_missing(folder) or any(pq.read_metadata(folder / name).num_rows for name in files):
        return False
    for name in (*files, _PLAN):
        (folder / name).unlink(missing_ok=True)
    return True


def _check_same_settings(folder: Path, before: Record, record: Record, fingerprints: list[str]) -> None:
    if fault := token_set_fault(before):
        raise FileExistsError(
            f"{folder} {fault}, so it cannot go on. "
            "To redo it, remove it or choose another folder, and run the same command again."
        )
    changed = [key for key in _SETTINGS if before[key] != record[key]]
    if "fingerprint" in changed and before["fingerprint"] in fingerprints:
        changed.remove("fingerprint")
    if changed == ["batched"]:
        how = "in batches" if before["batched"] else "clip by clip"
        raise FileExistsError(f"{folder} was coded {how}. Drop --batch-size, or choose another folder.")
    if "options" in changed and not set(changed) - {"options", "vbr_version", "vocab_size"}:
        old = (f"{name}={value}" for name, value in before["options"].items() if record["options"][name] != value)
        raise FileExistsError(
            f"{folder} holds tokens that differ in options: {', '.join(old)}. Give those, or choose another folder."
        )
    if changed:
        names = ["flat ids" if key == "vocab_size" else key for key in changed]
        raise FileExistsError(f"{folder} holds tokens that differ in {', '.join(names)}. Choose another folder.")


def read_plan(folder: Path) -> Plan:
    """The stored plan. A set that has none, as those of older releases do not, has the files that it has written."""
    record = read_record(folder)
    if record["version"] == VERSION and record["files"] is None:
        return Plan()
    if record["version"] == VERSION and (folder / _PLAN).exists():
        clips = np.load(folder / _PLAN)
        return Plan(record["files"], clips[:, clips[1] < len(record["files"])])
    files = sorted(f"data/{path.name}" for path in folder.glob("data/train-*.parquet"))
    clips = [(key_of(name), number) for number, file in enumerate(files) for name in clip_ids_in(folder / file)]
    return Plan.of(files, (key for key, _ in clips), (number for _, number in clips))


def write_plan(folder: Path, plan: Plan, changes: Record) -> None:
    """Store a plan, under the `lock`. The record comes last, so that a plan which was cut off counts for nothing."""
    record = read_record(folder) | changes | {"version": VERSION, "files": plan.files}
    write_card(folder, record)
    with atomic_file(folder / _PLAN, overwrite=True) as partial:
        np.save(partial, plan.clips)
    _write_record(folder, record)


def write_card(folder: Path, record: Record | None = None) -> None:
    """List every planned file, so that `datasets` raises while one is missing. The rest of a user's card stays."""
    record = record or read_record(folder)
    card = DatasetCard.load(folder / CARD) if (folder / CARD).exists() else DatasetCard(f"---\n{{}}\n---\n{_CARD_TEXT}")
    info = datasets.DatasetInfo(features=datasets.Features.from_arrow_schema(schema_of(record)))
    card.data.pop("dataset_info", None)
    DatasetInfosDict(default=info).to_dataset_card_data(card.data)
    # `datasets` keys its cache by the folder's name and this config, and not by the files' contents.
    config = {"config_name": "default", "description": f"Revision {uuid.uuid4().hex}"}
    card.data["configs"] = [config | {"data_files": [{"split": "train", "path": record["files"] or [_UNPLANNED]}]}]
    with atomic_file(folder / CARD, overwrite=True) as partial:
        card.save(partial)


def _write_record(folder: Path, record: Record) -> None:
    with atomic_file(folder / RECORD, overwrite=True) as partial:
        partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def upgrade_ids(folder: Path) -> bool:
    """Rewrite the flat ids of a set that 0.2 made, from its codes. Return whether the folder holds such a set."""
    if not (folder / RECORD).is_file() or read_record(folder)["ids_version"] != 1:
        return False
    with lock(folder):
        stored = json.loads((folder / RECORD).read_bytes())
        longest = stored["options"]["max_duration"]
        if "ids_version" in stored:  # Another process was first.
            return True
        layout = FlatIds(stored["vocab_size"] // longest, stored["options"]["num_quantizers"], longest)
        for path in tqdm(sorted(folder.glob("data/train-*.parquet")), "Rewriting ids", unit="file", delay=2):
            table = pq.read_table(path)
            rows = zip(table["audio_codes"].to_pylist(), table["durations"].to_pylist(), strict=True)
            ids = [layout.flatten(np.array(codes), np.array(durations)) for codes, durations in rows]
            column = table.schema.get_field_index("input_ids")
            write_table(path, table.set_column(column, table.field(column), pa.array(ids, table.field(column).type)))
        # The record changes last, so that an interrupted upgrade is done again.
        _write_record(folder, stored | {"version": 2, "vocab_size": len(layout), "ids_version": IDS_VERSION})
    return True
