"""Bad input ends a command with one message, not a traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """SIGTERM. A `SystemExit` inside a call from C would end the process before it has cleaned up."""


@contextmanager
def one_line_errors(program: str) -> Iterator[None]:
    """Exit with status 1 and the message of any error that the user can mend."""
    try:
        yield
    except BrokenPipeError:
        # The reader has all that it wanted. Python would fail again on flushing its output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (ValueError, OSError, ModuleNotFoundError, FloatingPointError) as error:
        raise SystemExit(f"{program}: error: {error}") from error
    except KeyboardInterrupt as interrupt:
        raise SystemExit(143 if isinstance(interrupt, Terminated) else 130) from None


def printable(text: str) -> str:
    """`text` with its control characters spelt out. Names and tags in a stranger's file could steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
