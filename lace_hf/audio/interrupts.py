"""Ctrl-C inside a call from C.

FFmpeg and libsndfile read and write by calling our Python methods, and that is where a signal's handler tends to run.
Its exception cannot pass through C. It is only reported as unraisable, and the library takes the call for the end of
the data. Unless it is raised again, an interrupted recording would stand as if it were whole.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..utils.streams import Input

_hooks_before: list[Callable[[Any], object]] = []
_interrupts: list[BaseException] = []


@contextmanager
def interrupts_kept() -> Iterator[None]:
    """Keep such an exception for `raise_interrupt`, or for the end of the block."""
    if not _gets_signals():
        yield
        return
    _hooks_before.append(sys.unraisablehook)
    sys.unraisablehook = _keep
    try:
        yield
    finally:
        sys.unraisablehook = _hooks_before.pop()
        raise_interrupt()


def raise_interrupt() -> None:
    """Raise the exception that was kept, if there is one."""
    if _interrupts and _gets_signals():
        raise _interrupts.pop()


def _keep(unraisable: Any) -> None:
    if isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit):
        _interrupts[:] = [unraisable.exc_value]
    else:
        _hooks_before[0](unraisable)


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


class GuardedInput:
    """An `Input` for FFmpeg to call. Ctrl-C while it waits for a pipe is kept without a traceback being printed."""

    def __init__(self, source: Input) -> None:
        self._source, self.seek, self.tell, self.seekable = source, source.seek, source.tell, source.seekable
        # FFmpeg knows a few formats by their suffix alone.
        self.name = "input" + Path(source.label).suffix.encode("ascii", "ignore").decode()

    def read(self, size: int) -> bytes:
        try:
            return b"" if _interrupts and _gets_signals() else self._source.read(size)
        except (KeyboardInterrupt, SystemExit) as interrupt:
            if not _gets_signals():
                raise
            _interrupts[:] = [interrupt]
            return b""
