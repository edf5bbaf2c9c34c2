"""Catching misspelt names."""

import difflib
from collections.abc import Collection, Iterable


def check_names(given: Iterable[str], known: Collection[str], kind: str) -> None:
    """Raise a `ValueError` for the first name that is not known, with the one that was probably meant."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
            raise ValueError(f"Unknown {kind} {name}. {hint}")
