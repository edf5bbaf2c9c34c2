"""The one upload to the Hub, which `lace publish` and the models' `push_to_hub` both use."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo, HfApi, ModelCard, ModelInfo, get_token
from transformers import PreTrainedModel

from .card import extend_card, write_card, write_credits
from .credits import TRAINING_RECORD, training_record
from .source import hub_errors

_PUSH_ARGUMENTS = ("commit_message", "commit_description", "private", "revision", "create_pr")


def upload(
    api: HfApi,
    folder: Path,
    repo_id: str,
    *,
    private: bool | None,
    overwrite: bool,
    revision: str | None = None,
    **commit: Any,
) -> CommitInfo:
    """Upload a saved model with its card in one commit. If that fails, a repository that was made for it is removed.

    Args:
        api: From `logged_in_api`.
        overwrite: Whether the repository may hold files already.
        revision: A branch, which is made if need be, or a pull request.
        commit: For `HfApi.upload_folder`, such as the `commit_message`.
    """
    with hub_errors(repo_id):
        existing = api.model_info(repo_id) if api.repo_exists(repo_id) else None
    if existing and private and not existing.private:
        raise ValueError(f"{repo_id} exists and is public, so the model would not be private. Choose another name.")
    if existing and not overwrite and not _is_empty(existing):
        raise ValueError(f"{repo_id} already holds files. To replace its model and card, pass --force.")

    with hub_errors(repo_id):
        if existing is None:
            api.create_repo(repo_id, private=private, exist_ok=overwrite)
        try:
            if revision and not revision.startswith("refs/pr"):
                api.create_branch(repo_id, branch=revision, exist_ok=True)
            # A training record that is there already describes the weights that are being replaced.
            return api.upload_folder(
                repo_id=repo_id, folder_path=folder, revision=revision, delete_patterns=TRAINING_RECORD, **commit
            )
        except BaseException:
            with suppress(Exception):
                if existing is None and _is_empty(api.model_info(repo_id)):
                    api.delete_repo(repo_id)
            raise


def logged_in_api(token: bool | str | None = None) -> HfApi:
    """A client of the Hub with this token, or else with that of the user who is logged in."""
    if not isinstance(token, str) and get_token() is None:
        raise PermissionError("You are not logged in to the Hub. Run `hf auth login`.")
    return HfApi(token=token)


def _is_empty(repo: ModelInfo) -> bool:
    return all(file.rfilename == ".gitattributes" for file in repo.siblings or [])


class PushesCard(PreTrainedModel):
    """A base of both models. It saves their credits and uploads a full card, where transformers writes a blank one."""

    def push_to_hub(  # type: ignore[override]
        self,
        repo_id: str,
        *,
        commit_message: str = "Upload model",
        private: bool | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        commit_description: str | None = None,
        tags: list[str] | str | None = None,
        **saving: Any,
    ) -> Any:
        """Upload the model as transformers does, with the card of `lace publish`.

        A card that the repository has already is kept, and gains any credit that it lacks.
        """
        api = logged_in_api(token)
        with hub_errors(repo_id):
            if "/" not in repo_id:
                repo_id = f"{api.whoami()['name']}/{repo_id}"
            existing_card = _download_card(api, repo_id, revision)

        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, **saving)
            training = self._own_training_record()
            if training:
                shutil.copyfile(Path(str(self.name_or_path), TRAINING_RECORD), Path(folder, TRAINING_RECORD))
            card = write_card(self.config, repo_id, training)
            if existing_card is not None:
                card = extend_card(existing_card, card)
            if isinstance(tags, str):
                tags = [tags]
            card.data["tags"] = list(dict.fromkeys([*card.data["tags"], *(tags or [])]))
            card.save(Path(folder, "README.md"))
            return upload(
                api,
                Path(folder),
                repo_id,
                private=private,
                overwrite=True,
                revision=revision,
                create_pr=create_pr,
                commit_message=commit_message,
                commit_description=commit_description,
            )

    def save_pretrained(  # type: ignore[override]
        self, save_directory: str | os.PathLike[str], *args: Any, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """The licence and the credits go in a file of their own, as `Trainer` replaces a folder's card with its own.

        With `push_to_hub=True`, the upload has the card too.
        """
        pushing = {name: kwargs.pop(name) for name in _PUSH_ARGUMENTS if name in kwargs}
        repo_id = kwargs.pop("repo_id", None) or Path(save_directory).resolve().name
        super().save_pretrained(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True) and Path(save_directory).is_dir():
            write_credits(self.config, save_directory)
        if push_to_hub:
            self.push_to_hub(repo_id, **pushing, **kwargs)

    def _own_training_record(self) -> dict[str, Any] | None:
        """That of the folder that the model was loaded from, unless its weights have changed since."""
        record = training_record(self.name_or_path) if self.name_or_path else None
        if not record:
            return None
        own = self.state_dict()
        saved = type(self).from_pretrained(str(self.name_or_path)).state_dict()
        is_same = own.keys() == saved.keys() and all(torch.equal(own[name].cpu(), saved[name]) for name in own)
        return record if is_same else None


def _download_card(api: HfApi, repo_id: str, revision: str | None) -> ModelCard | None:
    """The card that an upload would replace. A new branch starts with that of the main one."""
    if revision and not api.revision_exists(repo_id, revision):
        revision = None
    if not api.file_exists(repo_id, "README.md", revision=revision):
        return None
    return ModelCard.load(api.hf_hub_download(repo_id, "README.md", revision=revision))
