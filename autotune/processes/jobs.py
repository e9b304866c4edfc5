"""A list of jobs on a few child processes, so that a crash costs one job and a deadline is really kept."""

import math
import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Literal, NamedTuple

from foretune.autotune.failures import StepError
from foretune.autotune.processes.steps import StepFile
from foretune.autotune.processes.supervisor import Supervisor

_SILENCE_LIMIT_S = 600.0
_POLL_S = 0.5


@dataclass(frozen=True)
class ChildJob:
    """`run` can be pickled, and yields what it finds. No two `exclusive` jobs run at once."""

    name: str
    run: Callable[[], Iterable[object]]
    exclusive: bool = False


class Doing(NamedTuple):
    """A job yields this to say what a crash from here on is due to."""

    step: str


class Ended(NamedTuple):
    """The last that is heard of a job."""

    status: Literal["done", "failed", "out of time"]
    cause: str = ""


def run_jobs(
    jobs: Sequence[ChildJob], imports: Sequence[str] = (), processes: int = 1, deadline: float = math.inf
) -> Generator[tuple[ChildJob, object], None, None]:
    """Yield each job's findings as they come, then its `Ended`. A job that never starts yields nothing.

    `deadline` is on `time.monotonic`'s clock.
    """
    pending, supervisors = list(jobs), [Supervisor(imports) for _ in range(processes)]
    running: dict[Supervisor, ChildJob] = {}
    arrivals: queue.SimpleQueue[tuple[Supervisor, object]] = queue.SimpleQueue()

    def arrive(supervisor: Supervisor, finding: object) -> None:
        arrivals.put((supervisor, finding))

    # A child ends with the thread that started it, and a pool's threads last until it is shut down.
    with ThreadPoolExecutor(processes) as threads:
        try:
            while (pending or running) and (left_s := deadline - monotonic()) > 0:
                for supervisor in supervisors:
                    blocked = any(job.exclusive for job in running.values())
                    ready = next((job for job in pending if not (job.exclusive and blocked)), None)
                    if ready and supervisor not in running:
                        pending.remove(ready)
                        running[supervisor], forward = ready, partial(arrive, supervisor)
                        threads.submit(_supervise, supervisor, ready, forward).add_done_callback(forward)
                try:
                    supervisor, finding = arrivals.get(timeout=min(left_s, _POLL_S))
                except queue.Empty:
                    continue
                if isinstance(finding, Future):
                    yield running.pop(supervisor), finding.result()
                else:
                    yield running[supervisor], finding
            yield from ((job, Ended("out of time")) for job in running.values())
        finally:
            for supervisor in supervisors:
                supervisor.close(limit_s=1)


def _supervise(supervisor: Supervisor, job: ChildJob, on_finding: Callable[[object], None]) -> Ended:
    try:
        for finding in supervisor.run(partial(_run_in_child, job, _SILENCE_LIMIT_S)):
            on_finding(finding)
    except StepError as error:
        return Ended("failed", ": ".join(filter(None, [error.step, error.failure.cause])))
    return Ended("done")


def _run_in_child(job: ChildJob, limit_s: float, steps: StepFile) -> Iterator[object]:
    steps.write("", limit_s)
    for finding in job.run():
        steps.write(finding.step if isinstance(finding, Doing) else steps.step.name, limit_s)
        if not isinstance(finding, Doing):
            yield finding
