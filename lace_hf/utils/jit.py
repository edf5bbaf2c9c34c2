"""numba's compiler, with a cache wherever one can be written."""

from collections.abc import Callable
from typing import Any

import numba


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` with these options. The function runs without the GIL."""

    def compiled(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # The installation and the home folder are both read-only.
            return numba.njit(nogil=True, **options)(function)

    return compiled
