"""The results of `lace evaluate`, as a card shows them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult
from torch import nn

from ..cards.card import Measured, describe_options
from ..codec.fingerprint import weights_digest
from ..codec.identity import VBR_VERSION
from ..evaluation.report import COLUMNS, SEQUENCE_COSTS, describe_data, results_table
from ..quantization.resolution import from_record

# The real-time factor belongs to a machine, not to a checkpoint.
_LEFT_OUT = ("rtf", *SEQUENCE_COSTS)


def read_results(paths: Sequence[Path], model: nn.Module) -> list[dict[str, Any]]:
    """The JSON files of `lace evaluate`. Results of any other weights, or of an earlier `vbr`, are refused."""
    digest, found = weights_digest(model), []
    for path in paths:
        try:
            results = json.loads(path.read_text(encoding="utf-8-sig"))
            system = results["setup"]["system"]
            measured_on = system.get("weights")
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not the JSON of `lace evaluate`.") from error
        if measured_on != digest:
            raise ValueError(f"{path} was not measured on this checkpoint. Run `lace evaluate` with it.")
        if system.get("options", {}).get("vbr") and system.get("vbr_version") != VBR_VERSION:
            raise ValueError(f"{path} was measured with the `vbr` of another release. Run `lace evaluate` again.")
        found.append(results)
    return found


def summarize(results: Sequence[Mapping[str, Any]], texture: float, task: str) -> Measured | None:
    """A table and the Hub's entries, for a model that has this `texture` and this task on the Hub."""
    if not results:
        return None
    labels = [_label(each["setup"]["system"], texture) for each in results]
    if len(set(labels)) < len(labels):
        labels = [
            f"{label}, on {each['setup']['data']['name']} ({n})"
            for n, (label, each) in enumerate(zip(labels, results, strict=True), 1)
        ]
    rows = dict(zip(labels, results, strict=True))
    entries = [entry for label, each in rows.items() for entry in _entries(label, each, task)]
    return Measured(results_table(rows, _LEFT_OUT), entries)


def _label(system: Mapping[str, Any], texture: float) -> str:
    """It names the texture of a result where that is not the model's own."""
    other = "" if system.get("texture", 0) == texture else f", texture {system.get('texture', 0):g}"
    if system["kind"] == "tts":
        best = (
            f"best of {system['candidates']} by {system['ranking_model']}" if system["ranking_model"] else "one sample"
        )
        return best + ("" if system["use_voice"] else ", no reference") + other
    gain = f", input at {system['gain_db']:+g} dB" if system["gain_db"] else ""
    return describe_options(from_record(system["options"])) + gain + other


def _entries(label: str, results: Mapping[str, Any], task: str) -> list[EvalResult]:
    data = results["setup"]["data"]
    return [
        EvalResult(
            task_type=task,
            dataset_type=data["hub_id"] or "audiofolder",
            dataset_name=describe_data(data),
            dataset_split=data["split"],
            metric_type=name,
            metric_name=f"{COLUMNS[name].heading}; {label}",
            metric_value=round(COLUMNS[name].scale * metric["value"], COLUMNS[name].digits),
        )
        for name, metric in results["metrics"].items()
        if metric["value"] is not None and name not in _LEFT_OUT
    ]
