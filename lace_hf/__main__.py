"""The process of the `lace` command, which is `python -m lace_hf` too: its signals, and its slow imports."""

import gc
import os
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .interrupts import STOP_SIGNALS
from .utils import Terminated

_PIPE_BYTES = 2**20


def main() -> None:
    """Run the command line of this process."""
    if sys.argv[1:2] in (["encode"], ["decode"]) and "-" in sys.argv and os.name == "posix":
        _wait_with_the_recording()
    if sys.argv[1:2] == ["train"]:
        # A Mac's GPU lacks some operators of the optimizers. Torch reads this once, when it is imported.
        os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    with _importing():
        from .cli.main import execute, parse

        arguments = parse(sys.argv[1:])
        if arguments.needs_models:
            from transformers.utils import logging

            from .codec import loading  # noqa: F401 (nearly all that any model needs)

            logging.disable_progress_bar()
    # An exception, unlike the default end, lets a command store a recording or remove its partial output.
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _terminate)
    execute(arguments)


@contextmanager
def _importing() -> Iterator[None]:
    """The seconds in which torch and transformers are imported. Ctrl-C ends the process at once."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _stop)
    # Imports make a million objects that last, which the collector would search again and again, and once more at exit.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        if signal.getsignal(signal.SIGINT) is _stop:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _terminate(number: int, frame: object) -> None:
    raise Terminated(number)


def _stop(number: int, frame: object) -> None:
    # There is nothing to clean up yet, and an exception in the middle of importing torch can crash it.
    print("lace: interrupted.", file=sys.stderr, flush=True)
    os._exit(128 + number)


def _wait_with_the_recording() -> None:
    """A recorder is running already. Give its audio room in the pipe, and keep a signal until that can be stored."""
    import fcntl

    with suppress(OSError, AttributeError):  # Only Linux resizes pipes.
        if stat.S_ISFIFO(os.fstat(0).st_mode):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            if sys.argv[1] == "encode":
                fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


if __name__ == "__main__":
    main()
