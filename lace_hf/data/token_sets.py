"""Speech as a parquet data set of tokens, coded by any number of shards. See docs/reference/data.md."""

import functools
import glob
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from torch import distributed
from tqdm.auto import tqdm

from ..audio.cells import encoded_audio, holds_audio
from ..audio.reader import Span
from ..codec.defaults import chunk_frames, whole_frames
from ..codec.fingerprint import VBR_VERSION
from ..codec.flat_ids import IDS_VERSION, FlatIds
from ..codec.loading import load_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..devices import launched_rank
from ..quantization.options import check_count
from ..utils import counted
from . import token_folder
from .batches import ClipCoder, default_batch_size
from .calls import as_calls
from .columns import Columns
from .rows import Row
from .sources import CorpusReader, Source
from .speech import hub_id_of
from .token_files import check_unchanged, schema_of, unreadable_in, widen, write_file
from .token_folder import RECORD, VERSION, Record, read_plan, read_record
from .token_plan import Plan, Planner

_BYTES_PER_SECOND = 32_000
# A minute of a call is about 3,500 of Mimi's ids.
_CALL_SECONDS = 60


class Report(NamedTuple):
    """How many clips a set or a shard has, how many of those lack text, and the id and fault of each that it omits."""

    clips: int
    without_text: int
    unreadable: list[tuple[str, str]]


def tokenize_corpus(
    speech: Source,
    folder: str | os.PathLike[str],
    codec: LaceCodecModel | str | os.PathLike[str],
    split: str | None = None,
    *,
    columns: Columns | None = None,
    streaming: bool = False,
    align: bool | None = None,
    flat: bool = False,
    max_seconds: float | None = None,
    chunk_seconds: float | None = None,
    channels: int = 1,
    clips_per_file: int = 500,
    batch_size: int | None = None,
    shard: str | tuple[int, int] | None = None,
    **options: Any,
) -> Report:
    """Tokenize speech into `folder`. Run again, it keeps the files that are done, and codes the clips that are new.

    A clip that cannot be read is left out and reported, so that it does not cost the hours before it, and the next run
    tries it again.

    Args:
        speech, split, columns, streaming: As for `load_speech`, whose result is a source too.
        folder: A new folder, or that of the same job.
        codec: The model, or a name for `load_codec`.
        align: Whether to union-align the tokens, as TTS needs. By default they are, unless `flat`.
        flat: Whether to store `flatten_tokens` of each clip too, as `input_ids`.
        max_seconds: A longer clip that has no text is cut at its pauses, into rows of at most this length.
        chunk_seconds: Code each clip as a stream in such chunks, so that a model learns the tokens that it will hear.
        channels: With 1, channels are mixed down. With more, each recording is one call whose channels share their flat
            ids, and the rows of a table are its turns. It is cut at 60 s unless `max_seconds` says otherwise.
        clips_per_file: A file is the unit of work and of memory.
        batch_size: Up to this many clips of like length are coded together, and 1 is exact. By default a GPU takes
            batches by their seconds of audio, a CPU takes one clip at a time, and a resumed set goes on as it began.
        shard: `"I/N"` or `(I, N)`, to code only every Nth file from number I on, counted from 0. Shards wait for no
            other, and the set is whole when the last has ended. The processes of `accelerate launch` divide the work in
            the same way.
        options: As for `LaceCodecModel.encode`. The defaults are those of `lace tokenize`, which suit a new TTS model.
            With `flat`, or for the `codec` of a TTS model, they are the codec's own.
    """
    for name, number in [("clips_per_file", clips_per_file), ("batch_size", batch_size), ("max_seconds", max_seconds)]:
        if number is not None and not 1 <= number < math.inf:
            raise ValueError(f"{name} must be at least 1, not {number}.")
    check_count("channels", channels)
    if channels > 1:
        flat = True
        max_seconds = max_seconds or _CALL_SECONDS
    share = _Share(*_parse_shard(shard), *launched_rank())
    folder = Path(folder)
    codec = codec if isinstance(codec, LaceCodecModel) else load_codec(codec)
    chosen = token_folder.options_for(folder, codec, options, flat, chunk_frames(chunk_seconds, codec.config))
    if batch_size is None and not (folder / RECORD).exists():
        batch_size = default_batch_size(codec)
    elif batch_size is None and not read_record(folder)["batched"]:
        batch_size = 1
    align = not flat if align is None else align
    chunk_seconds = whole_frames(chunk_seconds, codec.config)
    coder = ClipCoder(codec, chosen, align, batch_size, flat, max_seconds, chunk_seconds, channels)
    corpus = CorpusReader(speech, split, columns, streaming, keeps_other=True)
    if flat:
        token_folder.upgrade_ids(folder)

    record = _record_of(coder) | {
        "data": {"hub_id": hub_id_of(speech), "split": split},
        "clips_per_file": clips_per_file,
    }
    job = _Job(folder, corpus, coder, record, [speech] if isinstance(speech, str | os.PathLike) else [])
    paths = job.code_stream(share) if corpus.is_stream else job.code(share)
    if shard is None and distributed.is_initialized():
        distributed.barrier()  # The caller has joined its processes, so each may go on to read the whole set.
    return _report(paths, is_whole=share.num_shards * share.num_ranks == 1)


def read_tokens(folder: str | os.PathLike[str]) -> tuple[datasets.Dataset, Record]:
    """The rows and the record of a finished token set."""
    record = token_folder.finished_record(Path(folder))
    files = [glob.escape(str(Path(folder, name).resolve())) for name in record["files"]]
    # Files that were added later may have more columns.
    features = datasets.Features.from_arrow_schema(schema_of(record)) if record["version"] == VERSION else None
    return datasets.load_dataset("parquet", data_files=files, features=features, split="train"), record


class _Share(NamedTuple):
    """The files of one shard, and among those, of one of its launched processes."""

    shard: int
    num_shards: int
    rank: int
    num_ranks: int

    def has(self, number: int) -> bool:
        turn, shard = divmod(number, self.num_shards)
        return shard == self.shard and turn % self.num_ranks == self.rank


def _parse_shard(shard: str | tuple[int, int] | None) -> tuple[int, int]:
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str("0/1" if shard is None else shard)
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or int(match[1]) >= int(match[2]):
        raise ValueError(f"The shard must be I/N, with I from 0 to N - 1, such as 0/8. It is {text}.")
    return int(match[1]), int(match[2])


def _record_of(coder: ClipCoder) -> Record:
    options = coder.options
    layout = FlatIds(coder.codec.config.codebook_size, coder.channels * options.num_quantizers, options.max_duration)
    return {
        "version": VERSION,
        "codec": coder.codec.origin,
        "fingerprint": coder.codec.fingerprint(),
        "options": token_folder.as_json(options),
        "vbr_version": VBR_VERSION if options.vbr else None,
        "aligned": coder.align,
        "vocab_size": len(layout) if coder.flat else None,
        "ids_version": IDS_VERSION if coder.flat else None,
        # Not the size, so that a run that ran out of memory can go on with smaller batches.
        "batched": coder.batch_size != 1,
        "max_seconds": coder.max_seconds,
        "chunk_seconds": coder.chunk_seconds,
        "channels": coder.channels,
        "columns": {},
        "files": None,
    }


@dataclass
class _Job:
    """One process's work on a set. `record` is that of a new set, and `sources` say how private it must be."""

    folder: Path
    corpus: CorpusReader
    coder: ClipCoder
    record: Record
    sources: list[str | os.PathLike[str]]

    def code(self, share: _Share) -> list[Path]:
        """Plan all the files, which checks the whole corpus before hours are spent on it, and then code our own."""
        while True:
            stored = self._stored_plan()
            planner = self._planner(stored)
            for _ in self._groups(planner):
                pass
            if stored.files and planner.plan != stored:
                self._check_files(stored)  # Another corpus may have the same ids, and must not add to the set.
            self._begin()
            if self._commit(stored, planner.plan):
                break
        paths = self._code_files(self._planner(planner.plan), share)
        if len(paths) < len(planner.files) and not token_folder.what_is_missing(self.folder):
            self._check_files(planner.plan)  # The corpus may have changed since the other shards ran.
        return paths

    def _check_files(self, plan: Plan) -> None:
        for number, clips in self._groups(self._planner(plan)):
            if number < len(plan.files) and (path := self.folder / plan.files[number]).exists():
                check_unchanged(path, clips)

    def code_stream(self, share: _Share) -> list[Path]:
        """A stream is read only once, so its plan is known only at its end."""
        self._begin()
        stored = self._stored_plan()
        if read_record(self.folder)["files"] is None:  # Only the same groups fit the files that were written.
            self.record["clips_per_file"] = read_record(self.folder)["clips_per_file"]
        planner = self._planner(stored)
        paths = self._code_files(planner, share)
        if not self._commit(stored, planner.plan):
            raise FileExistsError(f"Another process has tokenized another stream into {self.folder}.")
        return paths

    def _begin(self) -> None:
        token_folder.begin(self.folder, self.record, self.coder.codec.fingerprints(), self.sources)

    def _stored_plan(self) -> Plan:
        if not (self.folder / RECORD).exists():
            return Plan()
        self._begin()
        with token_folder.lock(self.folder):
            stored = read_record(self.folder)
            self.record |= {key: stored[key] for key in ("fingerprint", "columns")}
            return read_plan(self.folder)

    def _planner(self, plan: Plan) -> Planner:
        return Planner(plan, self.record["clips_per_file"], functools.partial(_bytes_of, self.coder.max_seconds))

    def _groups(self, planner: Planner) -> Iterator[tuple[int, list[Row]]]:
        rows = self.corpus.rows()
        for number, clips in planner.groups(as_calls(rows, self.coder.channels) if self.coder.channels > 1 else rows):
            for clip in clips:
                widen(self.record["columns"], clip.get("other", {}))
            yield number, clips

    def _commit(self, stored: Plan, plan: Plan) -> bool:
        """Store the plan, unless another process has stored a different one since we read ours."""
        with token_folder.lock(self.folder):
            current = read_plan(self.folder)
            if current == stored and plan != stored:
                changes = {key: self.record[key] for key in ("data", "columns", "clips_per_file")}
                token_folder.write_plan(self.folder, plan, changes)
            return current in (stored, plan)

    def _code_files(self, planner: Planner, share: _Share) -> list[Path]:
        paths = []
        busy: dict[Path, list[Row]] = {}
        counts = planner.plan.sizes()
        total = sum(count for number, count in enumerate(counts) if share.has(number))
        is_known = counts and not self.coder.max_seconds
        with tqdm(
            desc="Tokenizing", total=total if is_known else None, unit="clip", delay=2, disable=share.rank > 0
        ) as progress:
            for number, clips in self._groups(planner):
                if not share.has(number):
                    continue
                paths.append(path := self.folder / planner.files[number])
                try:
                    self._code_file(path, clips, progress, wait=False)
                except Timeout:
                    _warn(f"Another process is coding {path}, so this one goes on with the next file.")
                    busy = {other: own for other, own in busy.items() if not other.exists()} | {path: clips}
            for path, clips in busy.items():  # That process may yet die.
                self._code_file(path, clips, progress, wait=True)
        if planner.num_lost:
            _warn(f"The corpus no longer has {counted(planner.num_lost, 'clip')} that the set was planned with.")
        return paths

    def _code_file(self, path: Path, clips: list[Row], progress: tqdm, wait: bool) -> None:
        if path.exists():
            num_coded = check_unchanged(path, clips)
            progress.update(num_coded)
            if num_coded == len(clips) and not unreadable_in(path):
                return
        lock = FileLock(path.with_name(f".{path.name}.lock"))
        with lock.acquire(blocking=wait):
            existed = path.exists()
            has_changed = write_file(path, clips, self.coder, self.record, progress)
        with suppress(OSError):  # Whoever takes the lock from now on finds the file.
            Path(lock.lock_file).unlink()
        if existed and has_changed and read_record(self.folder)["version"] == VERSION:
            with token_folder.lock(self.folder):
                token_folder.write_card(self.folder)


def _bytes_of(max_seconds: float | None, clip: Row) -> float:
    """The audio that a row of a stream holds, or that of a recording which may have to be cut."""
    cell = clip["audio"]
    if cell["bytes"] is not None or not max_seconds or clip["text_normalized"]:
        return len(cell["bytes"] or b"")
    if (span := Span.of(cell)).end:
        return (span.end - (span.start or 0)) * _BYTES_PER_SECOND
    try:
        return len(encoded_audio(cell) or b"") if holds_audio(cell) else Path(cell["path"]).stat().st_size
    except (OSError, ValueError):
        return 0


def _report(paths: list[Path], is_whole: bool) -> Report:
    clips = without_text = 0
    for path in paths:
        texts = pq.read_table(path, columns=["text"])["text"].to_pylist()
        clips += len(texts)
        without_text += texts.count("")
    unreadable = [each for path in paths for each in unreadable_in(path)]
    if is_whole and not clips:
        raise ValueError(" ".join(["None of the clips could be read.", *(reason for _, reason in unreadable[:1])]))
    return Report(clips, without_text, unreadable)


def _warn(message: str) -> None:
    tqdm.write(message, sys.stderr)
