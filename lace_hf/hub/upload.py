"""`push_to_hub` with a full card, where transformers would write a blank one."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, ModelCard
from transformers import PreTrainedModel

from .credits import TRAINING_RECORD, training_record
from .source import hub_errors

_PUSH_ARGUMENTS = ("commit_message", "commit_description", "private", "revision", "create_pr")


class PushesCard(PreTrainedModel):
    """A part of both models."""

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
        from .card import extend_card, write_card

        api = HfApi(token=token)
        with hub_errors(repo_id):
            if "/" not in repo_id:
                repo_id = f"{api.whoami()['name']}/{repo_id}"
            would_be_public = private and api.repo_exists(repo_id) and not api.model_info(repo_id).private
        if would_be_public:
            raise ValueError(f"{repo_id} exists and is public, so private=True would not hide the model.")
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, **saving)
            if training := self._own_training_record():
                shutil.copyfile(Path(str(self.name_or_path), TRAINING_RECORD), Path(folder, TRAINING_RECORD))
            card = write_card(self.config, repo_id, training)
            with hub_errors(repo_id):
                api.create_repo(repo_id, private=private, exist_ok=True)
                if revision and not revision.startswith("refs/pr"):
                    api.create_branch(repo_id, branch=revision, exist_ok=True)
                if api.file_exists(repo_id, "README.md", revision=revision):
                    existing = api.hf_hub_download(repo_id, "README.md", revision=revision)
                    card = extend_card(ModelCard.load(existing), card)
                wanted = [tags] if isinstance(tags, str) else tags or []
                card.data["tags"] = list(dict.fromkeys([*card.data["tags"], *wanted]))
                card.save(Path(folder, "README.md"))
                return api.upload_folder(
                    repo_id=repo_id,
                    folder_path=folder,
                    revision=revision,
                    create_pr=create_pr,
                    commit_message=commit_message,
                    commit_description=commit_description,
                    delete_patterns=TRAINING_RECORD,  # That of earlier weights.
                )

    def save_pretrained(  # type: ignore[override]
        self, save_directory: str | os.PathLike[str], *args: Any, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """The licence and the credits go in a file of their own, as `Trainer` replaces a folder's card with its own.

        With `push_to_hub=True`, the upload has the card too.
        """
        from .card import credit_of, write_card

        pushing = {name: kwargs.pop(name) for name in _PUSH_ARGUMENTS if name in kwargs}
        repo_id = kwargs.pop("repo_id", None) or Path(save_directory).resolve().name
        super().save_pretrained(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True) and Path(save_directory).is_dir():
            credit = credit_of(write_card(self.config, "saved/model", None))
            Path(save_directory, "CREDITS.md").write_text(credit + "\n", encoding="utf-8")
        if push_to_hub:
            self.push_to_hub(repo_id, **pushing, **kwargs)

    def _own_training_record(self) -> dict[str, Any] | None:
        """That of the folder that the model was loaded from, unless its weights have changed since."""
        if not self.name_or_path or not (record := training_record(self.name_or_path)):
            return None
        own, saved = self.state_dict(), type(self).from_pretrained(self.name_or_path).state_dict()
        is_same = own.keys() == saved.keys() and all(torch.equal(own[name].cpu(), saved[name]) for name in own)
        return record if is_same else None
