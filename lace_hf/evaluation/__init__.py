"""The paper's metrics, tables and figures. All but `report` needs the `eval` extra."""

from typing import Any

from ..utils import needs_extra

__all__ = ["load"]


def load(name: str, **models: Any) -> Any:
    """A metric as a module of the `evaluate` library. docs/reference/evaluation.md lists them and their inputs.

    Args:
        name: Such as `"pesq"`.
        models: Fields of `MetricModels`, such as `asr_model="openai/whisper-base"`.
    """
    with needs_extra("eval"):
        from .modules import load_module

    return load_module(name, **models)
