"""Damage that FFmpeg only logs. Where a page or a frame fails its checksum, it drops that audio and goes on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import av.logging

_LOCK = threading.Lock()
_settings_before: list[tuple[int | None, bool]] = []


@contextmanager
def errors_logged() -> Iterator[None]:
    """Have PyAV pass every error on to `av.logging.Capture`. That setting is the process's, so it is put back."""
    with _LOCK:
        level = av.logging.get_level()
        _settings_before.append((level, av.logging.get_skip_repeated()))
        av.logging.set_level(max(level or 0, av.logging.ERROR))
        av.logging.set_skip_repeated(False)
    try:
        yield
    finally:
        with _LOCK:
            # Whichever reader closes last gets what the first one found.
            level, skip_repeated = _settings_before.pop()
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skip_repeated)


def first_error(logs: list[tuple[int, str, str]], author: str | None = None) -> str | None:
    """The first error among captured logs, of one demuxer or decoder if `author` names it."""
    errors = (text for level, name, text in logs if level <= av.logging.ERROR and author in (None, name))
    return next((" ".join(text.split()).rstrip(".!") for text in errors), None)
