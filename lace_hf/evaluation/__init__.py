"""The paper's metrics, tables and figures. Needs the `eval` extra."""

from ..extras import needs_extra

with needs_extra("eval"):
    from .modules import load

__all__ = ["load"]
