"""The files of a data set in a folder or on the Hub, and which of them `datasets` takes for each config and split."""

import functools
import glob
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import DatasetCard, get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from ..hub.source import hub_errors
from ..utils import free_bytes
from .layouts import walk
from .splits import UNASSIGNED, kind_of

CARD = "README.md"
Splits = dict[str, list[str]]


def is_on_hub(source: str) -> bool:
    """Whether `source` is a Hub id, and not a file or a folder. It is an error if it can be neither."""
    if Path(source).exists():
        return False
    name = Path(source.partition("@")[0])
    if len(name.parts) != 2 or name.is_absolute() or name.parent.exists():
        raise FileNotFoundError(f"{source} is not a folder or a file, nor a Hub id like owner/name.")
    return True


class Repository:
    """A folder, or one commit of a data set on the Hub, whose name may end in `@revision`.

    Attributes:
        folder: Where its files are, or will be once they are fetched.
        sizes: On the Hub, those of all its files, by their paths. The Hub's cache keeps that list for use offline, so
            a part of a download is never taken for the whole.
    """

    def __init__(self, source: str) -> None:
        self.folder = Path(source).resolve()
        self.hub_id: str | None = None
        self.sizes: dict[str, int] = {}
        if not is_on_hub(source):
            return
        self.hub_id, _, revision = source.partition("@")
        snapshot = functools.partial(snapshot_download, self.hub_id, repo_type="dataset", revision=revision or None)
        with hub_errors(self.hub_id):
            try:
                # Fetching any file makes the cache remember the commit.
                self.folder = Path(snapshot(allow_patterns=[CARD, ".gitattributes"]))
            except LocalEntryNotFoundError:
                self.folder = Path(snapshot(allow_patterns=[]))
            files = get_cached_repo_tree(self.hub_id, repo_type="dataset", revision=self.folder.name)
        self.sizes = {file.path: file.size for file in files}

    @property
    def pinned(self) -> str:
        """`owner/name@commit`."""
        return f"{self.hub_id}@{self.folder.name}"

    def names(self) -> Iterator[str]:
        """The paths of its files, without the hidden ones."""
        if self.hub_id:
            yield from (name for name in self.sizes if "/." not in f"/{name}")
            return
        for parent, names in walk(self.folder):
            prefix = "".join(f"{part}/" for part in parent.relative_to(self.folder).parts)
            yield from (prefix + name for name in names)

    def location(self, name: str) -> str:
        """A file's path, or its URL if it has not been fetched."""
        return f"hf://datasets/{self.pinned}/{name}" if self.missing_bytes([name]) else str(self.folder / name)

    def missing_bytes(self, names: Iterable[str]) -> int:
        """What `fetch` would download."""
        return sum(self.sizes[name] for name in names if self.hub_id and not (self.folder / name).exists())

    def fetch(self, names: Collection[str]) -> None:
        """Download those of these files that the cache lacks. Nothing is fetched unless all of them fit."""
        if not (needed := self.missing_bytes(names)):
            return
        if needed > (free := free_bytes(self.folder)):
            raise OSError(
                f"{self.hub_id} needs {needed / 1e9:.3g} GB in {self.folder.parents[2]}, where {free / 1e9:.3g} GB are "
                "free. Make room, set HF_HOME to a folder on a larger disk, or choose a smaller split."
            )
        with hub_errors(str(self.hub_id)):
            snapshot_download(
                str(self.hub_id), repo_type="dataset", revision=self.folder.name, allow_patterns=self._patterns(names)
            )

    def declared_splits(self) -> Splits:
        """The files of each `config/split` in the card. A split that means only one thing needs no config."""
        if not (self.folder / CARD).is_file():
            return {}
        try:
            card = DatasetCard.load(self.folder / CARD, ignore_metadata_errors=True)
            configs = MetadataConfigs.from_dataset_card_data(card.data)
            default = configs.get_default_config_name()
        except UnicodeDecodeError:
            return {}
        except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"Cannot read the configs in {self.folder / CARD}: {error}") from error
        if not configs:
            return {}
        with tempfile.TemporaryDirectory() as scratch:
            top = _stand_ins(self.names(), Path(scratch))
            found = {
                name: _resolve(top, each.get("data_dir"), each.get("data_files")) for name, each in configs.items()
            }
        splits = {f"{config}/{name}": files for config, own in found.items() for name, files in own.items()}
        if default:
            return found[default] | (splits if len(found) > 1 else {})
        meanings = defaultdict(set)
        for name, files in splits.items():
            meanings[name.rpartition("/")[2]].add(tuple(files))
        return {name: list(*files) for name, files in meanings.items() if len(files) == 1} | splits

    def _patterns(self, names: Collection[str]) -> list[str]:
        """The library tries each pattern on each file, so a folder of which all is wanted is one pattern."""
        in_part = {parent for name in self.sizes.keys() - set(names) for parent in Path(name).parents} | {Path()}
        whole = {Path(name).parent for name in names} - in_part
        singles = [glob.escape(name) for name in names if Path(name).parent not in whole]
        return singles + [f"{glob.escape(folder.as_posix())}/*" for folder in whole]


def splits_of_shards(shards: list[str]) -> Splits:
    """The splits that `datasets` finds in the paths of shards, and `folder/split` for those in each of its folders."""
    with tempfile.TemporaryDirectory() as scratch:
        top = _stand_ins(shards, Path(scratch))
        splits = _resolve(top)
        paths = [re.match(r"(?:data/)?(?!data/)([^/]+)/", name) for name in shards]
        folders = {path[1]: path[0] for path in paths if path}
        if all(paths) and all(map(kind_of, folders)):
            splits = {}  # The folders are finer splits, such as dev.clean and dev.other.
        for name, folder in folders.items():
            if kind_of(name):
                splits.setdefault(name, [shard for shard in shards if shard.startswith(folder)])
            else:
                splits |= {f"{name}/{split}": files for split, files in _resolve(top, folder).items()}
    assigned = {shard for files in splits.values() for shard in files}
    rest = [shard for shard in shards if shard not in assigned]
    return splits | ({UNASSIGNED: rest} if rest else {})


def _stand_ins(names: Iterable[str], top: Path) -> Path:
    """A folder of empty files, in which `datasets` can look without the Hub, and sees nothing but these."""
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    return top.resolve()


def _resolve(top: Path, data_dir: str | None = None, data_files: Any = None) -> Splits:
    base = (top / (data_dir or "")).resolve()
    splits: Splits = {}
    with suppress(FileNotFoundError):  # A copy may lack some configs or splits.
        _check_inside(base, top)
        for split, patterns in (sanitize_patterns(data_files) if data_files else get_data_patterns(str(base))).items():
            for pattern in patterns:
                _check_inside(base / pattern, top)
                with suppress(FileNotFoundError):
                    files = resolve_pattern(pattern, str(base))
                    splits.setdefault(str(split), []).extend(Path(file).relative_to(top).as_posix() for file in files)
    return {split: list(dict.fromkeys(files)) for split, files in splits.items()}


def _check_inside(path: Path, top: Path) -> None:
    if ":" in str(path).removeprefix(str(top)) or not path.resolve().is_relative_to(top):
        raise ValueError("The data set's card names files that are outside the data set.")
