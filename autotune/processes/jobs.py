"""A list of jobs on a few child processes, so that a crash costs one job and a deadline is really kept."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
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
    pending, idle = list(jobs), [Supervisor(imports) for _ in range(processes)]
    running: dict[Future[object], tuple[ChildJob, Supervisor, Iterator[object]]] = {}
    # A child ends with the thread that started it, and a pool's threads last until it is shut down.
    with ThreadPoolExecutor(processes) as threads, contextlib.ExitStack() as stack:
        for supervisor in idle:
            stack.callback(supervisor.close, limit_s=1)
        while (pending or running) and (left_s := deadline - monotonic()) > 0:
            for job in list(pending):
                if idle and not (job.exclusive and any(other.exclusive for other, *_ in running.values())):
                    pending.remove(job)
                    findings = _findings(job, supervisor := idle.pop())
                    running[threads.submit(next, findings)] = job, supervisor, findings
            for future in wait(running, min(left_s, _POLL_S), FIRST_COMPLETED).done:
                job, supervisor, findings = running.pop(future)
                yield job, (finding := future.result())
                if isinstance(finding, Ended):
                    idle.append(supervisor)
                else:
                    running[threads.submit(next, findings)] = job, supervisor, findings
        yield from ((job, Ended("out of time")) for job, *_ in running.values())


def _findings(job: ChildJob, supervisor: Supervisor) -> Iterator[object]:
    try:
        yield from supervisor.run(partial(_run_in_child, job, _SILENCE_LIMIT_S))
        yield Ended("done")
    except StepError as error:
        yield Ended("failed", ": ".join(filter(None, [error.step, error.failure.cause])))


def _run_in_child(job: ChildJob, limit_s: float, steps: StepFile) -> Iterator[object]:
    steps.write("", limit_s)
    for finding in job.run():
        steps.write(finding.step if isinstance(finding, Doing) else steps.step.name, limit_s)
        if not isinstance(finding, Doing):
            yield finding
