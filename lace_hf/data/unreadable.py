"""A clip that cannot be read is reported and skipped, so that it does not end a long run."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ..audio.samples import Samples
from ..utils import printable


class SkippedClip(NamedTuple):
    """A clip without usable audio. Its `reason` is a word or two to publish, and its `detail` may hold a local path."""

    id: str
    reason: str
    detail: str


def try_read(row: Mapping[str, Any], read: Callable[..., Samples], *arguments: Any) -> Samples | SkippedClip:
    """The samples of `read(row["audio"], *arguments)`, unless that fails or they are empty or not finite."""
    try:
        samples = read(row["audio"], *arguments)
    except (ValueError, OSError) as error:
        return skipped_for(row, error)
    return if_usable(row, samples)


def skipped_for(row: Mapping[str, Any], error: Exception) -> SkippedClip:
    """A row whose audio raised this error."""
    return SkippedClip(row["id"], "missing" if isinstance(error, FileNotFoundError) else "unreadable", str(error))


def if_usable(row: Mapping[str, Any], samples: Samples) -> Samples | SkippedClip:
    """A row's samples, unless they are empty or not finite."""
    if not samples.size:
        return SkippedClip(row["id"], "empty", "It is empty.")
    if not np.isfinite(samples).all():
        return SkippedClip(row["id"], "not finite", "It holds NaN or infinite samples.")
    return samples


@functools.cache
def warn_skipped(clip_id: str, detail: str) -> None:
    """Tell the user once, however often training comes back to the clip."""
    tqdm.write(printable(f"Skipping clip {clip_id}. {detail}"), sys.stderr)
