"""Failures of the Hub as ordinary errors."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    """Turn whatever a request in the block raises into an `OSError` that names the repository."""
    try:
        yield
    except Exception as error:  # Which HTTP library's errors these are depends on the version of huggingface_hub.
        reason = " ".join(str(error).split())[:400]
        raise OSError(f"A request to the Hub for {repo_id} failed ({type(error).__name__}): {reason}") from error
