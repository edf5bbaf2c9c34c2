"""Scoring a system on a corpus: resumably, and shared among the processes of `accelerate launch`."""

import functools
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from .. import __version__
from ..atomic import atomic_file, check_free
from ..data.batches import READERS, batches_by_length, map_ahead
from ..data.unreadable import SkippedClip
from ..devices import processes
from ..utils import check_names, differing_keys
from .corpus import Clip, Corpus, read_clip
from .metrics import SCORERS, ClipMetric, MetricModels, Pair, Ratio, Unavailable
from .systems import Codec, System, SystemOutput

Record = dict[str, Any]
"""One clip's `id`, `speaker_id`, `checksum`, `scores` and `failed`."""


class Journal:
    """Claims `output` and its `.clips.jsonl`, which has a line with the setup and then a line per clip.

    `overwrite` discards the files of an earlier run. A file that no run wrote is never replaced.

    Attributes:
        records: What an earlier run with the same setup has scored.
    """

    def __init__(self, output: Path, setup: dict[str, Any], overwrite: bool) -> None:
        self.output, self.setup, self.overwrite = output, setup, overwrite
        self.path = _journal_of(output)
        self._check_output()
        first, *lines = _content(self.path).split(b"\n")
        if first or lines:
            self._check_setup(self.path, _parse(first))
        # A kill can cut a line short. Its clip is then scored again.
        self.records: list[Record] = [] if overwrite else [each for each in map(_parse, lines) if "checksum" in each]
        with atomic_file(self.path, overwrite=True) as partial:
            partial.write_text(_lines([setup, *self.records]), encoding="utf-8")
        if overwrite:
            # Results of another setup would keep this run from resuming.
            output.unlink(missing_ok=True)

    def add(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as stream:
            stream.write(_lines([record]))

    def finish(self, results: dict[str, Any]) -> None:
        self._check_output()
        with atomic_file(self.output, overwrite=True) as partial:
            partial.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")

    def _check_output(self) -> None:
        if content := _content(self.output):
            self._check_setup(self.output, _parse(content).get("setup"))

    def _check_setup(self, path: Path, found: Any) -> None:
        if not isinstance(found, dict) or not found.keys() >= {"lace_hf", "system"}:
            raise FileExistsError(f"{path} already exists, and is not from `lace evaluate`. Choose another name.")
        if found != self.setup and not self.overwrite:
            raise FileExistsError(
                f"{path} holds results of another setup, which differs in "
                f"{', '.join(differing_keys(found, self.setup))}. To go on, give the settings that are at the top "
                "of that file. Or choose another name, or replace them with --force."
            )


def read_records(output: Path) -> list[Record]:
    """Each clip's scores, of the run whose results are in `output`."""
    return [each for each in map(_parse, _journal_of(output).read_bytes().splitlines()) if "checksum" in each]


def _journal_of(output: Path) -> Path:
    # Only `.json` is dropped from the name, so that `run.1` and `run.2` do not share a journal.
    return output.with_name(output.name.removesuffix(".json") + ".clips.jsonl")


def _content(path: Path) -> bytes:
    check_free(path, overwrite=True)
    return path.read_bytes() if path.exists() else b""


def _parse(content: bytes) -> dict[str, Any]:
    try:
        return value if isinstance(value := json.loads(content), dict) else {}
    except ValueError:
        return {}


def _lines(values: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(value) + "\n" for value in values)


CLIPS_PER_ROUND = 16
"""How many clips each process takes before they meet. More even out long and short ones, and a kill loses more."""

Job = TypeVar("Job")
Result = TypeVar("Result")


def distribute(jobs: Sequence[Job], work: Callable[[Job], Iterable[Result]], jobs_per_round: int) -> Iterator[Result]:
    """Deal out the jobs, and give every process the results of all, in the order of the jobs."""
    count, rank = processes().num_processes, processes().process_index
    if count == 1:
        yield from (result for job in jobs for result in work(job))
        return
    size = count * jobs_per_round
    for start in range(0, len(jobs), size):
        own = [(index, list(work(jobs[index]))) for index in range(len(jobs))[start + rank : start + size : count]]
        yield from (result for _, results in sorted(gather_object(own)) for result in results)


def on_main(action: Callable[[], Result]) -> Result:
    """Run `action` in the main process alone. Every process gets its result, or raises its refusal."""
    outcome: list[tuple[Result | None, Exception | None]] = []
    if processes().is_main_process:
        try:
            outcome = [(action(), None)]
        except (ValueError, OSError) as error:
            outcome = [(None, error)]
    ((result, refusal),) = _gather(outcome)
    if refusal is not None:
        raise refusal
    return cast(Result, result)


def check_alike(value: object, what: str) -> None:
    """Raise in every process unless they all hold the same value."""
    if any(other != value for other in _gather([value])):
        raise ValueError(f"The processes differ in {what}, so their results cannot be put together.")


def _gather(own: list[Result]) -> list[Result]:
    """`gather_object` would set up Accelerate for a single process too."""
    return own if processes().num_processes == 1 else list(gather_object(own))


Results = dict[str, Any]
"""`setup`, `metrics` (each with `value`, `low`, `high`, `clips` and `failed`), `unavailable` and `passed_over`."""

# This many batches' worth of neighbouring clips are read together, and sorted by length.
_BATCHES_PER_JOB, _TYPICAL_BATCH = 8, 16
_RESAMPLES = 2000


class Evaluator:
    """Holds a corpus and the loaded scorers, for any number of systems.

    A metric whose model cannot be loaded is listed under `unavailable` in the results, with the reason. Under
    `accelerate launch`, every process must make the same calls.
    """

    def __init__(self, corpus: Corpus, metrics: Iterable[str], metric_models: MetricModels) -> None:
        metrics = list(dict.fromkeys(metrics))
        check_names(metrics, SCORERS, "metric")
        self.corpus, self.device_type = corpus, torch.device(metric_models.device).type
        self.scorers: dict[str, ClipMetric] = {}
        self.unavailable: dict[str, str] = {}
        with processes().local_main_process_first():  # `torch.hub` does not lock its downloads.
            for name in metrics:
                try:
                    self.scorers[name] = SCORERS[name](metric_models)
                except Unavailable as error:
                    self.unavailable[name] = str(error)

    def run(self, system: System, output: Path | None = None, overwrite: bool = False, label: str = "") -> Results:
        """Score every clip, and write the results to the JSON file `output` if it is given.

        Each clip's scores then go to a `.clips.jsonl` beside it as they come. A run with the same setup picks up
        from there; one with another setup is refused unless `overwrite` is set.
        """
        setup = json.loads(json.dumps(self._setup(system)))
        check_alike(setup, "their models, data, devices or metrics")
        journal = on_main(lambda: Journal(output, setup, overwrite)) if output else None
        done = {(record["id"], record["checksum"]): record for record in journal.records} if journal else {}
        records, skipped = [], []
        is_main, total = processes().is_main_process, len(self.corpus.rows)
        for each in tqdm(self._all_records(system, done), label, total, leave=False, disable=not is_main, unit="clip"):
            if isinstance(each, SkippedClip):
                skipped.append({"id": each.id, "reason": each.reason})
                continue
            records.append(each)
            if journal and is_main and (each["id"], each["checksum"]) not in done:
                journal.add(each)
        if not records:
            raise self.corpus.nothing_readable()
        metrics = summarise(records)
        results = {"setup": setup, "metrics": metrics, "unavailable": self.unavailable, "passed_over": skipped}
        on_main(lambda: journal.finish(results) if journal else None)
        return results

    def _setup(self, system: System) -> dict[str, Any]:
        return {
            "lace_hf": __version__,
            "system": system.describe(),
            "data": self.corpus.describe(),
            "scorers": {name: self.scorers[name].model_name for name in sorted(self.scorers)},
            "device": self.device_type,
        }

    def _all_records(self, system: System, done: dict[tuple[str, int], Record]) -> Iterator[Record | SkippedClip]:
        # The batches follow from the corpus and their size alone, so neither resuming nor sharing changes a score.
        batch_size = system.batch_size if isinstance(system, Codec) else 1
        size, rows = (
            1 if batch_size == 1 else _BATCHES_PER_JOB * (batch_size or _TYPICAL_BATCH),
            range(len(self.corpus.rows)),
        )
        read_one = functools.partial(read_clip, sampling_rate=system.sampling_rate)

        def work(job: range) -> Iterator[Record | SkippedClip]:
            read = list(map_ahead(read_one, (self.corpus.rows[index] for index in job), READERS * (size > 1)))
            yield from (each for each in read if isinstance(each, SkippedClip))
            clips = [each for each in read if isinstance(each, Clip)]
            for batch in batches_by_length([len(clip.audio) / system.sampling_rate for clip in clips], batch_size):
                yield from self._batch_records(system, [clips[index] for index in batch], done)

        return distribute([rows[start : start + size] for start in rows[::size]], work, max(CLIPS_PER_ROUND // size, 1))

    def _batch_records(
        self, system: System, clips: list[Clip], done: dict[tuple[str, int], Record]
    ) -> Iterator[Record]:
        outputs: list[SystemOutput] = []
        for index, clip in enumerate(clips):
            checksum = zlib.crc32(clip.audio.tobytes() + clip.text.encode())
            if (record := done.get((clip.id, checksum))) is None:
                outputs = outputs or (system.round_trip(clips) if isinstance(system, Codec) else [system(clip)])
                record = {"id": clip.id, "checksum": checksum} | self._score(outputs[index], clip, system.sampling_rate)
            yield record | {"speaker_id": clip.speaker_id}

    def _score(self, output: SystemOutput, clip: Clip, sampling_rate: int) -> dict[str, Any]:
        reference = clip.audio if output.reference is None else output.reference
        scores: dict[str, list[Ratio]] = defaultdict(list, {name: [cost] for name, cost in output.costs.items()})
        failed = dict.fromkeys(self.scorers, output.failure) if output.failure else {}
        for prefix, audio in output.audio:
            for name, scorer in self.scorers.items():
                try:
                    score = scorer(Pair(audio, reference, sampling_rate, clip.text))
                    if not math.isfinite(score.total):
                        raise ValueError("not a number")
                    scores[prefix + name].append(score)
                except ValueError as error:
                    failed[prefix + name] = str(error)
        return {"scores": {name: np.mean(ratios, 0).tolist() for name, ratios in scores.items()}, "failed": failed}


def summarise(records: list[Record]) -> dict[str, dict[str, Any]]:
    """Each metric over the clips that it could score, with a 95% interval from resampling whole speakers.

    Where all have one speaker, the clips are resampled, and the interval holds for that speaker alone.
    """
    summary = {}
    for name in dict.fromkeys(name for record in records for name in (*record["scores"], *record["failed"])):
        scored = [record for record in records if name in record["scores"]]
        by_unit: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        unit = "speaker_id" if len({record["speaker_id"] for record in scored}) > 1 else "id"
        for record in scored:
            by_unit[record[unit]] += record["scores"][name]
        sums, value, low, high = np.array(list(by_unit.values())), None, None, None
        if len(sums) > 0:
            value = float(sums[:, 0].sum() / sums[:, 1].sum())
        if len(sums) > 1:
            counts = np.random.default_rng(0).multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLES)
            totals, weights = (counts @ sums).T
            low, high = np.percentile(totals / weights, [2.5, 97.5]).tolist()
        failed = Counter(record["failed"][name] for record in records if name in record["failed"])
        summary[name] = {"value": value, "low": low, "high": high, "clips": len(scored), "failed": dict(failed)}
    return summary
