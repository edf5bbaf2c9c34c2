"""The settings that every training run has, and how a recipe is read."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException


@dataclass
class OptimizerRecipe:
    """The optimizer and its schedule.

    Attributes:
        name: `"adam"` (with decoupled weight decay) or `"soap"`.
        warmup_steps: The learning rate rises linearly over these steps.
        decay: It is multiplied by this at each step.
        cooldown: It falls linearly to zero over this last share of the steps.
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


RecipeT = TypeVar("RecipeT", bound=Recipe)


def read_recipe(schema: type[RecipeT], path: str | Path, overrides: list[str]) -> RecipeT:
    """Read a YAML recipe, under `key=value` overrides. Its `base`, if any, names a recipe beside it to start from."""
    for override in overrides:
        if "=" not in override:
            raise ValueError(f"Write overrides as key=value, not {override!r}.")
    try:
        merged = OmegaConf.merge(OmegaConf.structured(schema), *_layers(Path(path)), OmegaConf.from_dotlist(overrides))
        return cast(RecipeT, OmegaConf.to_object(merged))
    except (OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise ValueError(f"Bad recipe {path}: {error}") from error


def parse_recipe(schema: type[RecipeT], description: str | None) -> RecipeT:
    """The recipe that the command line names."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", help="a YAML file, such as those in training/configs")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example steps=1000 data.batch_size=8")
    arguments = parser.parse_args()
    return read_recipe(schema, arguments.recipe, arguments.overrides)


def _layers(path: Path) -> list[Any]:
    layer = OmegaConf.load(path)
    if not isinstance(layer, DictConfig):
        raise ValueError(f"Bad recipe {path}: it must be a mapping of keys to values.")
    base = layer.pop("base", None)
    return [layer] if base is None else [*_layers(path.parent / base), layer]
