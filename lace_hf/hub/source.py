"""Where a model's files come from: a folder, or one commit of a Hub repository."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from huggingface_hub import hf_hub_download, metadata_load, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

from .bundled import BUNDLED_CODECS

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)
# Descript's Hub cards name no licence; their repository's README puts the weights under MIT.
_KNOWN_LICENSES = {"descript/dac_16khz": "mit", "descript/dac_24khz": "mit", "descript/dac_44khz": "mit"}


class NotCachedError(FileNotFoundError):
    """A file of a Hub repository is not in the cache, and could not or must not be downloaded."""


@dataclass
class Source:
    """A `folder`, or a `repo_id` whose `revision` becomes a commit at the first download.

    With `cached_only`, nothing is asked of the Hub.
    """

    folder: Path | None = None
    repo_id: str | None = None
    revision: str | None = None
    cached_only: bool = False

    @classmethod
    def named(cls, name: str | os.PathLike[str]) -> "Source":
        """The folder `name` if there is one, or else the Hub repository."""
        return cls(folder=Path(name)) if Path(name).is_dir() else cls.on_hub(str(name))

    @classmethod
    def on_hub(cls, name: str) -> "Source":
        """The repository `owner/name` or `owner/name@revision`, whatever lies on the disk."""
        if not (match := _HUB_NAME.fullmatch(name)):
            raise FileNotFoundError(f"There is no model {name}: it is not a folder, nor a Hub id like owner/name.")
        return cls(repo_id=match[1], revision=match[2])

    def related(self, name: str) -> "Source":
        """A model that this one's files name. Only a local model may name a folder."""
        return replace(self.named(name) if self.folder else self.on_hub(name), cached_only=self.cached_only)

    def __str__(self) -> str:
        return str(self.repo_id or self.folder)

    @property
    def origin(self) -> str:
        """`owner/name@commit` after a download, or empty for a folder."""
        return f"{self.repo_id}@{self.revision}" if self.repo_id else ""

    def has(self, name: str) -> bool:
        """Whether the file exists. From the Hub, this downloads it."""
        return self._find(name) is not None

    def file(self, name: str) -> Path:
        """The local path of a file, by its path in the model's folder."""
        if (path := self._find(name)) is None:
            raise FileNotFoundError(f"{self} has no {name}.")
        return path

    def settings(self, name: str) -> dict[str, Any]:
        """The mapping in a JSON or YAML file."""
        try:
            text = self.file(name).read_text(encoding="utf-8-sig")
            content = json.loads(text) if name.endswith(".json") else yaml.safe_load(text)
        except (ValueError, yaml.YAMLError) as error:
            raise ValueError(f"Cannot read {name} of {self}: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"Cannot read {name} of {self}: it is not a mapping of keys to values.")
        return content

    def local_folder(self) -> Path | None:
        """Where the files are on this machine, if they are. Nothing is downloaded."""
        if self.folder is not None:
            return self.folder
        try:
            return replace(self, cached_only=True).file("config.json").parent
        except FileNotFoundError:
            return None

    def transformers_folder(self) -> Path:
        """A local folder with the config and weights that `from_pretrained` reads, and no code."""
        folder = self.file("config.json").parent
        for name in ("model.safetensors", "pytorch_model.bin"):
            if self.has(name):
                return folder
            if self.has(f"{name}.index.json"):
                for shard in set(self.settings(f"{name}.index.json")["weight_map"].values()):
                    self.file(shard)
                return folder
        raise FileNotFoundError(f"{self} has no weights (model.safetensors).")

    def license(self) -> str | None:
        """The licence that the model's card names, as the Hub spells it."""
        named = self._card_metadata().get("license")
        return named if isinstance(named, str) else _KNOWN_LICENSES.get(self.repo_id or "")

    def license_terms(self) -> dict[str, str] | None:
        """The card's `license_name` and `license_link`, which say what the licence `other` is."""
        metadata = self._card_metadata()
        if metadata.get("license") != "other":
            return None
        link = str(metadata.get("license_link") or "")
        # A link such as `LICENSE` is to a file of this model, which those that are made from it lack.
        if link and "://" not in link:
            link = f"https://huggingface.co/{self.repo_id}/blob/{self.revision}/{link}" if self.repo_id else ""
        terms = {"license_name": metadata.get("license_name"), "license_link": link}
        return {key: str(value) for key, value in terms.items() if value} or None

    def _card_metadata(self) -> dict[str, Any]:
        try:
            return metadata_load(self.file("README.md")) or {}
        except FileNotFoundError:  # transformers does not fetch the card, so a cached model may lack it.
            return {}

    def _find(self, name: str) -> Path | None:
        parts = PurePosixPath(name.replace("\\", "/")).parts
        if not parts or parts[0] == "/" or ".." in parts:
            raise ValueError(f"{self} names a file outside its own folder: {name}.")
        if self.folder is not None:
            path = self.folder.joinpath(*parts)
            return path if path.is_file() else None
        if (cached := self._from_hub("/".join(parts))) is None:
            return None
        # The cache keeps a repository's files in a folder named after their commit.
        self.revision = cached.parents[len(parts) - 1].name
        return cached

    def _from_hub(self, name: str) -> Path | None:
        reason = "it is not in the cache"
        if not self.cached_only:
            try:
                return Path(hf_hub_download(str(self.repo_id), name, revision=self.revision))
            except LocalEntryNotFoundError as error:
                reason = _first_line(error)
            except EntryNotFoundError:
                return None
            except HfHubHTTPError as error:
                raise OSError(f"{self} is not a folder, and the Hub did not give it: {_first_line(error)}") from error
        # The cache also remembers that a file does not exist, which is all there is to go by offline.
        if (remembered := try_to_load_from_cache(str(self.repo_id), name, revision=self.revision)) is None:
            raise NotCachedError(f"{self} is not a folder, and the Hub did not give it: {reason}")
        return Path(remembered) if isinstance(remembered, str) else None


def origin_of(name: str | os.PathLike[str] | None, **load_arguments: Any) -> str:
    """A bundled name or `owner/name@commit` for what `from_pretrained` just loaded. A local path is never given."""
    if name is None or load_arguments.get("subfolder"):
        return ""
    if Path(name).is_dir():
        bundled = {Path(path).resolve(): short for short, path in BUNDLED_CODECS.items()}
        return bundled.get(Path(name).resolve(), "")
    cached = try_to_load_from_cache(
        str(name), "config.json", cache_dir=load_arguments.get("cache_dir"), revision=load_arguments.get("revision")
    )
    return f"{name}@{Path(cached).parent.name}" if isinstance(cached, str) else ""


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    """Turn whatever a request in the block raises into an `OSError` that names the repository."""
    try:
        yield
    except Exception as error:  # Which HTTP library's errors these are depends on the version of huggingface_hub.
        reason = " ".join(str(error).split())[:400]
        raise OSError(f"A request to the Hub for {repo_id} failed ({type(error).__name__}): {reason}") from error


def _first_line(error: BaseException) -> str:
    if isinstance(error.__cause__, HfHubHTTPError):
        error = error.__cause__
    return str(error).strip().partition("\n")[0]
