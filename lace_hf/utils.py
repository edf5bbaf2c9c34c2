"""Small helpers that know nothing of LACE. Importing them is quick, as every start of `lace` does it."""

import difflib
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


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


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into a message that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error.name} is not installed. In a clone of lace-hf, run: pip install ".[{extra}]"', name=error.name
        ) from error


def check_names(given: Iterable[str], known: Collection[str], kind: str) -> None:
    """Raise a `ValueError` for the first name that is not known, with the one that was probably meant."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
            raise ValueError(f"Unknown {kind} {name}. {hint}")


def differing_keys(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[str]:
    """The dotted keys in which two nested settings differ, such as `data.batch_size`."""
    for key in {**one, **other}:
        if isinstance(one.get(key), dict) and isinstance(other.get(key), dict):
            yield from (f"{key}.{inner}" for inner in differing_keys(one[key], other[key]))
        elif one.get(key, ...) != other.get(key, ...):
            yield key


def counted(count: int, thing: str) -> str:
    """Such as `1 clip` or `2,000 clips`."""
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def escape(text: object) -> str:
    """Text that Markdown shows as it is, on one line, in a table too."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", " ".join(str(text).split()))


def markdown_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """A table whose columns also line up as plain text. The cells must be escaped already."""
    lines = [list(headings), *map(list, rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def nearest_existing(path: Path) -> Path:
    """The path, or else the closest folder above it that exists."""
    return next(filter(Path.exists, [path.absolute(), *path.absolute().parents]))


def free_bytes(path: Path) -> int:
    """On the disk that has this path, or will have it."""
    return shutil.disk_usage(nearest_existing(path)).free


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` with these options, and a cache wherever one can be written. The function runs without the GIL."""
    import numba

    def compiled(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # The installation and the home folder are both read-only.
            return numba.njit(nogil=True, **options)(function)

    return compiled
