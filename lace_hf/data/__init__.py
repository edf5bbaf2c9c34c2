"""Corpora of speech, and token sets."""

from ..utils import needs_extra

with needs_extra("train"):
    import datasets  # noqa: F401 (this one check speaks for every module here)
