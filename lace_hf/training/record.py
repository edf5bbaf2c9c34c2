"""What a run keeps to when it resumes: the settings, the commits and the data that it began with."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..codec.loading import load_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..data.repositories import Repository, is_on_hub
from ..hub.credits import TRAINING_RECORD
from ..hub.source import Source
from ..utils import differing_keys

RECORD = "recipe.yaml"
SUMMARY = TRAINING_RECORD
CHECKSUMS = "data.json"

# A resumed run may change these. Anything else would make it another experiment under the same name.
_MAY_CHANGE = {
    "output_dir",
    "steps",
    "log_with",
    "log_every",
    "validate_every",
    "save_every",
    "keep_checkpoints",
    "data.workers",
}
# It may find these at another path, if it has checksums to recognize its data by.
_MAY_MOVE = ("source", "tokens", "validation_source", "validation_tokens")
_IN_EVERY_RECORD = {"seed", "accumulation", "mixed_precision", "optimizer"} | _MAY_CHANGE - {"data.workers"}


def as_text(recipe: Any) -> str:
    """The record of a recipe: every key, with its value."""
    return yaml.safe_dump(asdict(recipe), sort_keys=False)


def is_record(path: Path) -> bool:
    """Whether a file is as `as_text` writes one. A recipe of the user's has comments, or leaves keys out."""
    try:
        text = path.read_text(encoding="utf-8")
        settings = yaml.safe_load(text)
    except (yaml.YAMLError, UnicodeDecodeError):
        return False
    is_complete = isinstance(settings, dict) and settings.keys() >= _IN_EVERY_RECORD
    return is_complete and text == yaml.safe_dump(settings, sort_keys=False)


def read_record(schema: type, folder: Path) -> Any:
    """The recorded settings, as a `DictConfig`. A key that came after the record was written had its default."""
    try:
        return OmegaConf.merge(OmegaConf.structured(schema), OmegaConf.load(folder / RECORD))
    except (OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise ValueError(f"{folder} holds no run of this trainer. Choose another output_dir. {error}") from error


def contradictions(recipe: Any) -> list[str]:
    """The keys in which a recipe may not differ from the record in its `output_dir`, but does."""
    before: Any = OmegaConf.to_container(read_record(type(recipe), Path(recipe.output_dir)))
    changed = set(differing_keys(before, asdict(recipe))) - _MAY_CHANGE
    if last_checksums(recipe.output_dir):
        paths = {key: getattr(recipe.data, key) for key in _MAY_MOVE if before["data"].get(key)}
        changed -= {f"data.{key}" for key, path in paths.items() if path and Path(path).exists()}
    return sorted(changed)


def checkpoint_steps(folder: Path) -> list[int]:
    """The steps of a run's checkpoints, in order. A folder that only has such a name does not count."""
    steps = {path.name: steps_of(path / "model") for path in folder.glob("checkpoint-*")}
    return sorted(step for name, step in steps.items() if step and name == f"checkpoint-{step}")


def steps_of(model: Path) -> int:
    """How long a saved model was trained, or 0 if this trainer did not save it."""
    try:
        return int(json.loads((model / SUMMARY).read_bytes())["steps"])
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return 0


def last_model(output_dir: str) -> Path | None:
    """The folder of the model in a run's last checkpoint, if it has one."""
    steps = checkpoint_steps(Path(output_dir))
    return Path(output_dir, f"checkpoint-{steps[-1]}", "model") if steps else None


def last_checksums(output_dir: str) -> dict[str, int]:
    """Those of the data, in a run's last checkpoint. A new run has none yet, nor has one from before release 0.4."""
    model = last_model(output_dir)
    if model is None or not model.with_name(CHECKSUMS).exists():
        return {}
    return dict(json.loads(model.with_name(CHECKSUMS).read_bytes()))


class Revisions(dict[str, str]):
    """`owner/name@commit` for each of a recipe's Hub ids. They are published with the model, so none is a path."""

    @classmethod
    def of_run(cls, output_dir: str) -> "Revisions":
        """Those of the last checkpoint. A new run has none yet, nor has one of release 0.1 or 0.2."""
        last = last_model(output_dir)
        return cls(json.loads((last / SUMMARY).read_bytes()).get("revisions", {})) if last else cls()

    def speech(self, source: str) -> str:
        """What to give `load_speech` for this source."""
        if source not in self and is_on_hub(source):
            self[source] = Repository(source).pinned
        return self.get(source, source)

    def model(self, name: str) -> str:
        """The name of any transformers model, with its commit if it is on the Hub."""
        source = Source.named(self.get(name, name))
        if source.repo_id:
            source.file("config.json")
            self[name] = source.origin
        return self.get(name, name)

    def codec(self, name: str) -> LaceCodecModel:
        """As `load_codec`."""
        codec = load_codec(self.get(name, name))
        if "@" in codec.origin and not Path(name).is_dir():
            self[name] = codec.origin
        return codec
