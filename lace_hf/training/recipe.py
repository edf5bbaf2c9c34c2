"""The settings that every training run has, and how a recipe is read."""

import difflib
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast, get_type_hints

import yaml
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..quantization.resolution import replaced_by
from ..utils import check_names
from .record import RECORD, checkpoint_steps, read_record

_INSTALLED = Path(__file__).parent / "configs"
RECIPES = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[2] / "training/configs"
"""The folder of the bundled recipes. A clone has it at its top, and setup.py puts it inside the wheel."""

_UNREADABLE = (OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError)


@dataclass
class OptimizerRecipe:
    """The optimizer and its schedule.

    Attributes:
        name: `"adam"` (with decoupled weight decay) or `"soap"`.
        warmup_steps: The learning rate rises linearly over these steps.
        decay: It is multiplied by this at each step.
        cooldown: It falls linearly to zero over this last fraction of the steps.
        min_learning_rate: It never falls below this after the warm-up.
        max_grad_norm: Gradients are clipped to this norm, if given.
    """

    name: str = "adam"
    learning_rate: float = 1e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    weight_decay: float = 0.0
    warmup_steps: int = 0
    decay: float = 1.0
    cooldown: float = 0.0
    min_learning_rate: float = 0.0
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.cooldown <= 1:
            raise ValueError(f"optimizer.cooldown is a fraction of the steps, from 0 to 1, not {self.cooldown}.")


@dataclass
class Recipe:
    """The loop's settings.

    Attributes:
        output_dir: Gets the checkpoints, the logs and, at the end, `model/`. A run resumes from what is there.
        steps: Optimizer steps in all.
        accumulation: Batches per step, on each process.
        mixed_precision: `"no"`, `"fp16"` or `"bf16"`. None takes the choice of `accelerate launch`.
        log_with: A tracker that Accelerate knows, or None.
    """

    output_dir: str = MISSING
    steps: int = MISSING
    seed: int = 0
    accumulation: int = 1
    mixed_precision: str | None = None
    optimizer: OptimizerRecipe = field(default_factory=OptimizerRecipe)
    log_with: str | None = "tensorboard"
    log_every: int = 50
    validate_every: int = 1000
    save_every: int = 1000
    keep_checkpoints: int = 2

    def __post_init__(self) -> None:
        for name in ("steps", "accumulation", "log_every", "validate_every", "save_every", "keep_checkpoints"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")
        check_names([self.mixed_precision or "no"], ("no", "fp16", "bf16"), "mixed_precision")


RecipeT = TypeVar("RecipeT", bound=Recipe)


class _Layer(NamedTuple):
    """The settings of one file or override, and the keys that it lists as `revised`."""

    settings: DictConfig
    revised: list[str]


def read_recipe(schema: type[RecipeT], path: str | Path, overrides: list[str]) -> RecipeT:
    """Read a YAML recipe, under `key=value` overrides. `path` is a file, or a bundled recipe's name such as `lace-dac`.

    A file may have two keys of its own. `base` is a recipe to start from: a path from the file's folder, or such a
    name. `revised` lists the keys whose values it has changed since a release: a run that is under way in
    `output_dir` keeps what it recorded for those.
    """
    try:
        layers = _layers(schema, path, overrides)
        recipe = _merge(schema, layers)
        folder = Path(recipe.output_dir)
        if not (checkpoint_steps(folder) and (folder / RECORD).is_file()):
            return recipe
        resumed = _merge(schema, layers, read_record(schema, folder))
    except _UNREADABLE as error:
        raise ValueError(f"Bad recipe {path}: {_plain_message(error)}") from error
    if resumed != recipe:
        print(f"The recipe has been revised since this run began. The run keeps the settings in {folder / RECORD}.")
    return resumed


def written_keys(path: str | Path, overrides: list[str]) -> set[str]:
    """The keys that a recipe, its bases and its overrides set: those at the top, and those under `data` with a dot."""
    try:
        layers = _layers(Recipe, path, overrides)
    except _UNREADABLE as error:
        raise ValueError(f"Bad recipe {path}: {error}") from error
    keys: set[str] = set()
    for settings, _ in layers:
        keys.update(map(str, settings))
        if isinstance(settings.get("data"), DictConfig):
            keys.update(f"data.{key}" for key in settings.data)
    return keys


def _layers(schema: type, path: str | Path, overrides: list[str]) -> list[_Layer]:
    """The recipe's bases, the recipe and its overrides. Each wins over those before it."""
    files = _files(schema, _find(str(path), Path()))
    return files + [_override(schema, override) for override in overrides]


def _find(name: str, folder: Path) -> Path:
    """A file of the user's wins over a bundled recipe of the same name."""
    bundled = {path.stem: path for path in RECIPES.glob("*.yaml")}
    if (folder / name).is_file():
        return folder / name
    stem = name.removesuffix(".yaml")
    if stem not in bundled:
        close = difflib.get_close_matches(Path(stem).name, bundled, 1)
        advice = f" Did you mean {close[0]}?" if close else ""
        raise FileNotFoundError(f"{folder / name} is not a file, nor a recipe that `lace train` lists.{advice}")
    return bundled[stem]


def _files(schema: type, path: Path, derived: tuple[Path, ...] = ()) -> list[_Layer]:
    if path.resolve() in derived:
        raise ValueError(f"Bad recipe {path}: it is its own base.")
    settings = OmegaConf.load(path)
    if not isinstance(settings, DictConfig):
        raise ValueError(f"Bad recipe {path}: it must be a mapping of keys to values.")
    _keep_text(schema, settings, yaml.load(path.read_bytes(), yaml.BaseLoader))
    base = settings.pop("base", None)
    layer = _Layer(settings, list(settings.pop("revised", [])))
    if base is None:
        return [layer]
    return [*_files(schema, _find(str(base), path.parent), (*derived, path.resolve())), layer]


def _override(schema: type, override: str) -> _Layer:
    key, is_pair, value = override.partition("=")
    if not is_pair:
        raise ValueError(f"Write overrides as key=value, not {override!r}.")
    settings = OmegaConf.from_dotlist([override])
    written = yaml.load(value, yaml.BaseLoader)
    for name in reversed(key.split(".")):
        written = {name: written}
    _keep_text(schema, settings, written)
    return _Layer(settings, [])


def _keep_text(schema: type, settings: DictConfig, written: Any) -> None:
    """Give the fields that hold text what was written. YAML would read `no` as False, and speaker `0337` as 223."""
    read = cast(dict[str, Any], OmegaConf.to_container(settings))
    for name, kind in get_type_hints(schema).items():
        if read.get(name) is None or name not in written:
            continue
        if is_dataclass(kind) and isinstance(kind, type) and isinstance(read[name], dict):
            _keep_text(kind, settings[name], written[name])
        elif kind in (str, str | None, list[str]):
            settings[name] = written[name]


def _merge(schema: type[RecipeT], layers: list[_Layer], record: DictConfig | None = None) -> RecipeT:
    merged: Any = OmegaConf.structured(schema)
    for settings, revised in layers:
        merged = OmegaConf.merge(merged, settings)
        config = cast(dict[str, Any], OmegaConf.to_container(settings)).get("config")
        if isinstance(config, dict):
            for name in replaced_by(config):
                merged.config.pop(name, None)
        if record is not None:
            for key in revised:
                _restore(merged, record, key)
    return cast(RecipeT, OmegaConf.to_object(merged))


def _restore(settings: DictConfig, record: DictConfig, key: str) -> None:
    """Give a dotted key its recorded value. One that the record lacks, in a mapping such as `config`, is removed."""
    value = OmegaConf.select(record, key, default=...)
    if value is not ...:
        OmegaConf.update(settings, key, value, merge=False)
    else:
        mapping, _, name = key.rpartition(".")
        OmegaConf.select(settings, mapping, default={}).pop(name, None)


def _plain_message(error: Exception) -> str:
    """OmegaConf's message, with the key in place of its account of our classes."""
    if not isinstance(error, OmegaConfBaseException) or not error.full_key:
        return str(error)
    hint = " In a file, write a dotted key as nested mappings." if "." in str(error.key) else ""
    return f"{error.full_key}: {str(error).splitlines()[0].rstrip('.')}.{hint}"
