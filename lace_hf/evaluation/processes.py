"""Work that is shared among the processes of `accelerate launch`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

from accelerate.utils import gather_object

from ..devices import processes

CLIPS_PER_ROUND = 16
"""How many clips each process takes before they meet. More even out long and short ones, and a kill loses more."""

Job = TypeVar("Job")
Result = TypeVar("Result")


def distribute(jobs: Sequence[Job], work: Callable[[Job], Iterable[Result]], jobs_per_round: int) -> Iterator[Result]:
    """Deal out the jobs, and give every process the results of all, in the order of the jobs."""
    count = processes().num_processes
    rank = processes().process_index
    if count == 1:
        for job in jobs:
            yield from work(job)
        return
    size = count * jobs_per_round
    for start in range(0, len(jobs), size):
        indices = range(len(jobs))[start + rank : start + size : count]
        own = [(index, list(work(jobs[index]))) for index in indices]
        for _, results in sorted(gather_object(own)):
            yield from results


def on_main(action: Callable[[], Result]) -> Result:
    """Run `action` in the main process alone. Every process gets its result, or raises its refusal."""
    outcome: list[tuple[Result | None, Exception | None]] = []
    if processes().is_main_process:
        try:
            outcome = [(action(), None)]
        except (ValueError, OSError) as error:
            outcome = [(None, error)]
    ((result, refusal),) = _gather(outcome)
    if refusal is not None:
        raise refusal
    return cast(Result, result)


def check_alike(value: object, what: str) -> None:
    """Raise in every process unless they all hold the same value."""
    if any(other != value for other in _gather([value])):
        raise ValueError(f"The processes differ in {what}, so their results cannot be put together.")


def _gather(own: list[Result]) -> list[Result]:
    """`gather_object` would set up Accelerate for a single process too."""
    return own if processes().num_processes == 1 else list(gather_object(own))
