"""Scoring a system on a corpus, clip by clip and resumably."""

import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from .. import __version__
from ..utils.atomic import atomic_file, check_free
from ..utils.names import check_names
from .corpus import Corpus
from .scorers import SCORERS, ClipMetric, MetricModels, Pair, Ratio, Unavailable
from .systems import Clip, System

Results = dict[str, Any]
"""`setup`, `metrics` (each with `value`, `low`, `high`, `clips` and `failed`) and `unavailable`, as JSON."""

_RESAMPLES = 2000


class Evaluator:
    """Holds a corpus and the loaded scorers, for any number of systems.

    A metric whose model cannot be loaded is listed under `unavailable` in the results, with the reason.
    """

    def __init__(self, corpus: Corpus, metrics: Iterable[str], metric_models: MetricModels) -> None:
        metrics = list(metrics)
        check_names(metrics, SCORERS, "metric")
        self.corpus = corpus
        self.scorers: dict[str, ClipMetric] = {}
        self.unavailable: dict[str, str] = {}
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
        journal = _Journal(output, setup, overwrite)
        records = []
        for clip in tqdm(
            self.corpus.clips(system.sampling_rate), label, len(self.corpus.rows), leave=False, unit="clip"
        ):
            checksum = zlib.crc32(clip.audio.tobytes() + clip.text.encode())
            record = journal.find(clip.id, checksum) or journal.add(self._score(system, clip) | {"checksum": checksum})
            records.append(record | {"speaker_id": clip.speaker_id})
        results = {"setup": setup, "metrics": summarise(records), "unavailable": self.unavailable}
        if output is not None:
            with atomic_file(output, overwrite=True) as partial:
                partial.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        return results

    def _setup(self, system: System) -> dict[str, Any]:
        scorers = {name: self.scorers[name].model_name for name in sorted(self.scorers)}
        return {"lace_hf": __version__, "system": system.describe(), "data": self.corpus.describe(), "scorers": scorers}

    def _score(self, system: System, clip: Clip) -> dict[str, Any]:
        output = system(clip)
        reference = clip.audio if output.reference is None else output.reference
        scores: dict[str, list[Ratio]] = defaultdict(list, {name: [cost] for name, cost in output.costs.items()})
        failed = dict.fromkeys(self.scorers, output.failure) if output.failure else {}
        for prefix, audio in output.audio:
            for name, scorer in self.scorers.items():
                try:
                    score = scorer(Pair(audio, reference, system.sampling_rate, clip.text))
                    if not math.isfinite(score.total):
                        raise ValueError("not a number")
                    scores[prefix + name].append(score)
                except ValueError as error:
                    failed[prefix + name] = str(error)
        means = {name: np.mean(ratios, 0).tolist() for name, ratios in scores.items()}
        return {"id": clip.id, "speaker_id": clip.speaker_id, "scores": means, "failed": failed}


def summarise(records: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each metric over the clips that it could score, with a 95% interval from resampling whole speakers."""
    summary = {}
    for name in dict.fromkeys(name for record in records for name in (*record["scores"], *record["failed"])):
        scored = [record for record in records if name in record["scores"]]
        by_speaker: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for record in scored:
            by_speaker[record["speaker_id"]] += record["scores"][name]
        sums, value, low, high = np.array(list(by_speaker.values())), None, None, None
        if len(sums) > 0:
            value = float(sums[:, 0].sum() / sums[:, 1].sum())
        if len(sums) > 1:
            draws = (
                np.random.default_rng(0).multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLES) @ sums
            )
            low, high = np.percentile(draws[:, 0] / draws[:, 1], [2.5, 97.5]).tolist()
        failed = Counter(record["failed"][name] for record in records if name in record["failed"])
        summary[name] = {"value": value, "low": low, "high": high, "clips": len(scored), "failed": dict(failed)}
    return summary


class _Journal:
    """A line with the setup, then a line per clip."""

    def __init__(self, output: Path | None, setup: dict[str, Any], overwrite: bool) -> None:
        self.path = None if output is None else output.with_suffix(".clips.jsonl")
        self.records: dict[tuple[str, int], dict[str, Any]] = {}
        if output is None or self.path is None:
            return
        # A kill can cut the last line short, so only lines that have their end count.
        lines = self.path.read_text(encoding="utf-8").split("\n")[:-1] if self.path.exists() and not overwrite else []
        if lines[:1] != [json.dumps(setup)]:
            if lines:
                raise FileExistsError(f"{self.path} holds results of another setup. To replace them, pass --force.")
            for path in (output, self.path):
                check_free(path, overwrite)
            lines = [json.dumps(setup)]
        self.records = {(record["id"], record["checksum"]): record for record in map(json.loads, lines[1:])}
        with atomic_file(self.path, overwrite=True) as partial:
            partial.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def find(self, clip_id: str, checksum: int) -> dict[str, Any] | None:
        return self.records.get((clip_id, checksum))

    def add(self, record: dict[str, Any]) -> dict[str, Any]:
        if self.path is not None:
            with self.path.open("a", encoding="utf-8") as stream:
                stream.write(json.dumps(record) + "\n")
        return record
