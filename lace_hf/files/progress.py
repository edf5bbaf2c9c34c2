"""What encoding and decoding say on standard error."""

import sys
from collections.abc import Iterable, Iterator

from tqdm.auto import tqdm

from ..audio.samples import Samples
from ..byte_io import PathOrFile, name_of
from ..interrupts import held_interrupt
from ..utils import printable
from .timeline import Gap


def with_progress(
    chunks: Iterable[Samples], label: str, sampling_rate: int, seconds: float | None
) -> Iterator[Samples]:
    """Pass `(samples, channels)` chunks on, and show how far they are through `seconds`, if that is known."""
    known = "{l_bar}{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"
    layout = known if seconds else "{desc}: {n:.0f} s of audio [{elapsed}]"
    with tqdm(desc=label, total=seconds, bar_format=layout, delay=2, leave=False) as progress:
        for chunk in chunks:
            yield chunk
            done = len(chunk) / sampling_rate
            # The length that a file states can be too short.
            progress.total = seconds and max(seconds, progress.n + done)
            progress.update(done)


def note_kept(target: PathOrFile, seconds: float) -> None:
    """If an interrupt is being held, have it say how much audio was stored in spite of it."""
    if interrupt := held_interrupt():
        interrupt.add_note(f"The {seconds:.2f} s up to then are kept in {name_of(target)}.")


def report(message: str) -> None:
    """Print a line above any progress bars."""
    tqdm.write(f"lace: {printable(message)}", sys.stderr)


def report_gaps(source: PathOrFile, gaps: list[Gap]) -> None:
    """List the damage that was salvaged."""
    for gap in gaps:
        report(f"{name_of(source)} is damaged {gap.description}.")
