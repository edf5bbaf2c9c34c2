"""What `lace publish` does: staging a model with a card of its results, and uploading both to the Hub."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, HfApi, ModelInfo, get_token
from huggingface_hub.utils import validate_repo_id
from torch import nn

from ..atomic import atomic_folder
from ..codec.fingerprint import VBR_VERSION, weights_digest
from ..evaluation.report import COLUMNS, SEQUENCE_COSTS, describe_data, results_table
from ..hub.bundled import BUNDLED_MODELS
from ..hub.card import TEXTS, Measured, codec_config_of, describe_options, task_of, write_card
from ..hub.credits import DATASET, NOTE, TRAINING_RECORD, add_credits, training_record
from ..hub.source import Source, hub_errors
from ..quantization.resolution import from_record
from ..tts.loading import load_model
from ..utils import check_names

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


# The identifiers of https://huggingface.co/docs/hub/repositories-licenses, so that a dry run needs no network.
_LICENSES = TEXTS / "licenses.txt"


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


def upload(folder: Path, repo_id: str, private: bool, force: bool) -> str:
    """Publish `folder` in one commit, and return the commit's address."""
    if get_token() is None:
        raise PermissionError("You are not logged in to the Hub. Run `hf auth login`.")
    api = HfApi()
    with hub_errors(repo_id):
        existing = api.model_info(repo_id) if api.repo_exists(repo_id) else None
    if existing and private and not existing.private:
        raise ValueError(f"{repo_id} exists and is public, so --private would not hide the model. Choose another.")
    if existing and not force and not _is_empty(existing):
        raise ValueError(f"{repo_id} already holds files. To replace its model and card, pass --force.")
    with hub_errors(repo_id):
        if existing is None:
            api.create_repo(repo_id, private=private)
        try:
            commit = api.upload_folder(repo_id=repo_id, folder_path=folder, commit_message="Publish a LACE model")
        except BaseException:
            # A repository that was made for this upload must not stay behind empty.
            with suppress(Exception):
                if existing is None and _is_empty(api.model_info(repo_id)):
                    api.delete_repo(repo_id)
            raise
    return commit.commit_url


def _is_empty(repo: ModelInfo) -> bool:
    return all(file.rfilename == ".gitattributes" for file in repo.siblings or [])


def publish(arguments: argparse.Namespace) -> None:
    """Publish what the arguments of `lace publish` name."""
    if arguments.repo_id or not (arguments.dry_run and arguments.model in BUNDLED_MODELS):
        if "/" not in (arguments.repo_id or ""):
            raise ValueError("Name the repository with its owner, as in your-name/lace-dac.")
        validate_repo_id(arguments.repo_id)

    with atomic_folder(arguments.dry_run) if arguments.dry_run else tempfile.TemporaryDirectory() as folder:
        stage(arguments, Path(folder))
        if not arguments.dry_run:
            print("Published:", upload(Path(folder), arguments.repo_id, arguments.private, arguments.force))
    if arguments.dry_run:
        print(f"{arguments.dry_run} holds what would be published.")
