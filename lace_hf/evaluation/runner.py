"""Scoring a system on a corpus: resumably, and shared among the processes of `accelerate launch`."""

import functools
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from .. import __version__
from ..data.batches import READERS, batches_by_length, map_ahead
from ..data.unreadable import SkippedClip
from ..devices import processes
from ..utils import check_names
from .corpus import Clip, Corpus, read_clip
from .journal import Journal, Record
from .metrics import SCORERS, ClipMetric, MetricModels, Pair, Ratio, Unavailable
from .processes import CLIPS_PER_ROUND, check_alike, distribute, on_main
from .systems import Codec, System, SystemOutput

Results = dict[str, Any]
"""`setup`, `metrics` (each with `value`, `low`, `high`, `clips` and `failed`), `unavailable` and `passed_over`."""

# This many batches' worth of neighbouring clips are read together, and sorted by length.
_BATCHES_PER_JOB = 8
_TYPICAL_BATCH = 16
_RESAMPLES = 2000


class Evaluator:
    """Holds a corpus and the loaded metrics, for any number of systems.

    A metric whose model cannot be loaded is listed under `unavailable` in the results, with the reason. Under
    `accelerate launch`, every process must make the same calls.
    """

    def __init__(self, corpus: Corpus, metrics: Iterable[str], metric_models: MetricModels) -> None:
        metrics = list(dict.fromkeys(metrics))
        check_names(metrics, SCORERS, "metric")
        self.corpus = corpus
        self.device_type = torch.device(metric_models.device).type
        self.metrics: dict[str, ClipMetric] = {}
        self.unavailable: dict[str, str] = {}
        with processes().local_main_process_first():  # `torch.hub` does not lock its downloads.
            for name in metrics:
                try:
                    self.metrics[name] = SCORERS[name](metric_models)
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
        records = []
        skipped = []
        is_main = processes().is_main_process
        total = len(self.corpus.rows)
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
            "scorers": {name: self.metrics[name].model_name for name in sorted(self.metrics)},
            "device": self.device_type,
        }

    def _all_records(self, system: System, done: dict[tuple[str, int], Record]) -> Iterator[Record | SkippedClip]:
        # The batches follow from the corpus and their size alone, so neither resuming nor sharing changes a score.
        batch_size = system.batch_size if isinstance(system, Codec) else 1
        job_size = 1 if batch_size == 1 else _BATCHES_PER_JOB * (batch_size or _TYPICAL_BATCH)
        readers = READERS if job_size > 1 else 0
        read_one = functools.partial(read_clip, sampling_rate=system.sampling_rate)

        def work(job: range) -> Iterator[Record | SkippedClip]:
            read = list(map_ahead(read_one, (self.corpus.rows[index] for index in job), readers))
            yield from (each for each in read if isinstance(each, SkippedClip))
            clips = [each for each in read if isinstance(each, Clip)]
            for batch in batches_by_length([len(clip.audio) / system.sampling_rate for clip in clips], batch_size):
                yield from self._batch_records(system, [clips[index] for index in batch], done)

        rows = range(len(self.corpus.rows))
        jobs = [rows[start : start + job_size] for start in rows[::job_size]]
        return distribute(jobs, work, max(CLIPS_PER_ROUND // job_size, 1))

    def _batch_records(
        self, system: System, clips: list[Clip], done: dict[tuple[str, int], Record]
    ) -> Iterator[Record]:
        outputs: list[SystemOutput] = []
        for index, clip in enumerate(clips):
            checksum = zlib.crc32(clip.audio.tobytes() + clip.text.encode())
            record = done.get((clip.id, checksum))
            if record is None:
                if not outputs:
                    outputs = system.round_trip(clips) if isinstance(system, Codec) else [system(clip)]
                record = {"id": clip.id, "checksum": checksum} | self._score(outputs[index], clip, system.sampling_rate)
            yield record | {"speaker_id": clip.speaker_id}

    def _score(self, output: SystemOutput, clip: Clip, sampling_rate: int) -> dict[str, Any]:
        reference = clip.audio if output.reference is None else output.reference
        scores: dict[str, list[Ratio]] = defaultdict(list, {name: [cost] for name, cost in output.costs.items()})
        failed = dict.fromkeys(self.metrics, output.failure) if output.failure else {}
        for prefix, audio in output.audio:
            for name, metric in self.metrics.items():
                try:
                    score = metric(Pair(audio, reference, sampling_rate, clip.text))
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
        failed = Counter(record["failed"][name] for record in records if name in record["failed"])
        summary[name] = _estimate(scored, name) | {"clips": len(scored), "failed": dict(failed)}
    return summary


def _estimate(records: list[Record], name: str) -> dict[str, Any]:
    """A metric's `value`, `low` and `high`. What too few records leave undefined is None."""
    if not records:
        return {"value": None, "low": None, "high": None}
    unit = "speaker_id" if len({record["speaker_id"] for record in records}) > 1 else "id"
    by_unit: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for record in records:
        by_unit[record["id"] if record[unit] == "" else record[unit]] += record["scores"][name]
    sums = np.array(list(by_unit.values()))
    value = float(sums[:, 0].sum() / sums[:, 1].sum())
    if len(sums) == 1:
        return {"value": value, "low": None, "high": None}
    counts = np.random.default_rng(0).multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLES)
    totals, weights = (counts @ sums).T
    low, high = np.percentile(totals / weights, [2.5, 97.5]).tolist()
    return {"value": value, "low": low, "high": high}
