"""Staging a model with its card, and uploading both to the Hub."""

import argparse
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, get_token
from huggingface_hub.utils import validate_repo_id

from ..cards.card import codec_config_of, task_of, write_card
from ..cards.credits import DATASET, NOTE, TRAINING_RECORD, add_credits, training_record
from ..hub.bundled import BUNDLED_MODELS
from ..hub.errors import hub_errors
from ..hub.source import Source
from ..tts.loading import load_model
from ..utils.atomic import atomic_folder
from ..utils.names import check_names
from .results import read_results, summarize

# The identifiers of https://huggingface.co/docs/hub/repositories-licenses, so that a dry run needs no network.
_LICENSES = Path(__file__).parent / "licenses.txt"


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
