"""Bad input or an interrupt ends a command with one line, not a traceback."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Terminated(KeyboardInterrupt):
    """A signal other than Ctrl-C asks the program to stop."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        self.number = number


@contextmanager
def one_line_errors(program: str) -> Iterator[None]:
    """Exit with status 1 and the message of any error that the user can fix, or with a signal's usual status."""
    try:
        yield
    except BrokenPipeError:
        # The reader has all that it wanted. Python would fail again on flushing its output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (ValueError, OSError, ModuleNotFoundError, FloatingPointError) as error:
        raise SystemExit(_with_notes(f"{program}: error: {error}", error)) from error
    except KeyboardInterrupt as interrupt:
        with suppress(OSError):  # The terminal may be gone.
            print(_with_notes(f"{program}: interrupted.", interrupt), file=sys.stderr)
        raise SystemExit(128 + (interrupt.number if isinstance(interrupt, Terminated) else signal.SIGINT)) from None


def printable(text: str) -> str:
    """`text` with its control characters spelt out. Names and tags in a stranger's file could steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _with_notes(message: str, error: BaseException) -> str:
    notes = getattr(error, "__notes__", [])
    if notes and not message.endswith((".", "?")):  # The system's own messages have no full stop.
        message += "."
    return " ".join([message, *map(printable, notes)])
