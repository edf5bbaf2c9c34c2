"""From each clip's scores to the figures of a corpus."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from .journal import Record

_RESAMPLES = 2000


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
            draws = (
                np.random.default_rng(0).multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLES) @ sums
            )
            low, high = np.percentile(draws[:, 0] / draws[:, 1], [2.5, 97.5]).tolist()
        failed = Counter(record["failed"][name] for record in records if name in record["failed"])
        summary[name] = {"value": value, "low": low, "high": high, "clips": len(scored), "failed": dict(failed)}
    return summary
