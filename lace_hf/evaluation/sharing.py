"""Work that the processes of `accelerate launch` share. They need no common disk: only the main one writes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

from accelerate.utils import gather_object

from ..utils.processes import processes

CLIPS_PER_ROUND = 16
"""How many clips each process takes before they meet. More even out long and short ones, and a kill loses more."""

Job = TypeVar("Job")
Result = TypeVar("Result")


def distribute(jobs: Sequence[Job], work: Callable[[Job], Iterable[Result]], jobs_per_round: int) -> Iterator[Result]:
    """Deal out the jobs, and give every process the results of all, in the order of the jobs."""
    count, rank = processes().num_processes, processes().process_index
    if count == 1:
        yield from (result for job in jobs for result in work(job))
        return
    size = count * jobs_per_round
    for start in range(0, len(jobs), size):
        own = [(index, list(work(jobs[index]))) for index in range(len(jobs))[start + rank : start + size : count]]
        yield from (result for _, results in sorted(gather_object(own)) for result in results)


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
