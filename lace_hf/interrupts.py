"""Ctrl-C and its kin, put off until they can do no harm.

FFmpeg and libsndfile read and write by calling our Python methods, and that is where a signal's handler tends to run.
Its exception cannot pass through C, and the library would take the failed call for the end of the data. And a
recording from a pipe cannot be made again, so it has to be stored before the program stops.
"""

import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]

# Wrappers such as `timeout` deliver one signal twice. Only a later one is a user who insists.
_INSISTING_SECONDS = 1.0

Result = TypeVar("Result")


class _State(threading.local):
    is_holding = is_waiting = False
    interrupt: BaseException | None = None
    since = 0.0


_state = _State()


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Raise what a signal's handler raises only at the end of the outermost such block. A second one is not held.

    The block must not span a `yield`.
    """
    if _state.is_holding:
        yield
        return
    try:
        with ExitStack() as handlers:
            _state.is_holding = True
            gets_signals = threading.current_thread() is threading.main_thread()
            for number in STOP_SIGNALS if gets_signals else ():
                handler = signal.getsignal(number)
                if callable(handler):
                    handlers.callback(signal.signal, number, handler)
                    signal.signal(number, functools.partial(_handle, handler))
            yield
    finally:
        interrupt = _state.interrupt
        _state.interrupt = None
        _state.is_holding = False
        if interrupt is not None:
            raise interrupt


def held_interrupt() -> BaseException | None:
    """The interrupt that the enclosing `interrupts_held` will raise, if one has come."""
    return _state.interrupt


def wait_for(call: Callable[[], Result], otherwise: Result) -> Result:
    """The result of a call that may block for ever, or `otherwise` if an interrupt cuts it short and is held."""
    if not _state.is_holding:
        return call()
    try:
        try:
            _state.is_waiting = True
            return call()
        finally:
            _state.is_waiting = False
    except (KeyboardInterrupt, SystemExit) as interrupt:
        _hold(interrupt)
        return otherwise


def _handle(handler: Callable[..., Any], *arguments: Any) -> None:
    try:
        handler(*arguments)
    except (KeyboardInterrupt, SystemExit) as interrupt:
        _hold(interrupt)
        if _state.is_waiting or time.monotonic() > _state.since + _INSISTING_SECONDS:
            raise


def _hold(interrupt: BaseException) -> None:
    if _state.interrupt is None:
        _state.interrupt = interrupt
        _state.since = time.monotonic()
