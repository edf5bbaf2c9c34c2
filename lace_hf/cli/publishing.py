"""What `lace publish` does: staging a model with a card of its results, and uploading both to the Hub."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult
from huggingface_hub.utils import validate_repo_id
from torch import nn

from ..atomic import atomic_folder
from ..codec.fingerprint import VBR_VERSION, weights_digest
from ..evaluation.report import COLUMNS, SEQUENCE_COSTS, describe_data, results_table
from ..hub.bundled import BUNDLED_MODELS
from ..hub.card import TEXTS, Measured, codec_config_of, describe_options, task_of, write_card
from ..hub.credits import DATASET, NOTE, TRAINING_RECORD, add_credits, training_record
from ..hub.source import Source
from ..hub.upload import logged_in_api, upload
from ..quantization.resolution import from_record
from ..tts.loading import load_model
from ..utils import check_names

# The real-time factor belongs to a machine, not to a checkpoint.
_LEFT_OUT = ("rtf", *SEQUENCE_COSTS)
# The identifiers of https://huggingface.co/docs/hub/repositories-licenses, so that a dry run needs no network.
_LICENSES = TEXTS / "licenses.txt"


def publish(arguments: argparse.Namespace) -> None:
    """Publish what the arguments of `lace publish` name."""
    previews_bundled_model = arguments.dry_run and arguments.model in BUNDLED_MODELS
    if arguments.repo_id or not previews_bundled_model:
        if "/" not in (arguments.repo_id or ""):
            raise ValueError("Name the repository with its owner, as in your-name/lace-dac.")
        validate_repo_id(arguments.repo_id)

    if arguments.dry_run:
        with atomic_folder(arguments.dry_run) as preview:
            stage(arguments, preview)
        print(f"{arguments.dry_run} holds what would be published.")
        return
    with tempfile.TemporaryDirectory() as folder:
        stage(arguments, Path(folder))
        commit = upload(
            logged_in_api(),
            Path(folder),
            arguments.repo_id,
            private=arguments.private,
            overwrite=arguments.force,
            commit_message="Publish a LACE model",
        )
    print("Published:", commit.commit_url)


def stage(arguments: argparse.Namespace, folder: Path) -> None:
    """Fill `folder` with all that is published. The model is saved afresh, so no stray file can go with it."""
    model = load_model(arguments.model)
    results = read_results(arguments.results, model)
    config = codec_config_of(model.config)
    config.license = arguments.license or config.license
    check_names([config.license or "unknown"], _LICENSES.read_text(encoding="utf-8").split(), "--license")
    for repo_id in filter(None, [config.base_model, *arguments.datasets]):
        validate_repo_id(repo_id)
    notes = "\n".join(path.read_text(encoding="utf-8-sig") for path in arguments.notes).strip()
    add_credits(config, *(DATASET + name for name in arguments.datasets), notes and NOTE + notes)
    model.save_pretrained(folder)
    source = Source.named(BUNDLED_MODELS.get(arguments.model, arguments.model))
    if source.has(TRAINING_RECORD):
        shutil.copyfile(source.file(TRAINING_RECORD), folder / TRAINING_RECORD)
    training = training_record(folder)
    measured = summarize(results, config.texture, task_of(model.config))
    write_card(model.config, arguments.repo_id or arguments.model, training, measured, notes).save(folder / "README.md")


def read_results(paths: Sequence[Path], model: nn.Module) -> list[dict[str, Any]]:
    """The JSON files of `lace evaluate`. Results of any other weights, or of an earlier `vbr`, are refused."""
    digest = weights_digest(model)
    found = []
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
        ranker = system["ranking_model"]
        samples = f"best of {system['candidates']} by {ranker}" if ranker else "one sample"
        reference = "" if system["use_voice"] else ", no reference"
        return samples + reference + other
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
