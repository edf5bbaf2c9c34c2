"""Bad input ends a command with one message, not a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def one_line_errors(program: str) -> Iterator[None]:
    """Exit with status 1 and the message of any error that the user can mend."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError, FloatingPointError) as error:
        raise SystemExit(f"{program}: error: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit(130) from None
