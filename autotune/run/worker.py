"""Where a problem's measurements are taken: in a child process, so that a candidate can take nothing else down."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from foretune.autotune.measure.measurer import Measurer
from foretune.autotune.processes.child import mark_step
from foretune.autotune.processes.supervisor import SETUP_LIMIT_S, RequestError, Supervisor
from foretune.autotune.targets.base import DeviceProblem
from foretune.kernels.errors import ForetuneError

Args = ParamSpec("Args")
Result = TypeVar("Result")

_CHILDS_MEASURER = Measurer(mark_step)


class ProblemError(ForetuneError):
    """The problem can't be tuned, through no one candidate's fault."""


class Worker(Protocol):
    def call(
        self,
        subject: DeviceProblem,
        method: Callable[Concatenate[Measurer, Args], Result],
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        """Call `method` of a `Measurer` that has `subject` open.

        Raises `ProblemError` if it can't be opened, and `RequestError` if the method fails.
        """

    def close(self) -> None:
        """Stop whatever is in progress."""


class ChildWorker:
    """A `Worker` whose process lasts from one problem to the next, until a failure spoils it."""

    def __init__(self, imports: Sequence[str] = ()) -> None:
        self._supervisor = Supervisor(imports)
        self._opened: DeviceProblem | None = None

    def call(
        self,
        subject: DeviceProblem,
        method: Callable[Concatenate[Measurer, Args], Result],
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        if subject is not self._opened or not self._supervisor.has_child:
            opening = partial(_in_child, Measurer.open, subject.problem, subject.model, subject.device)
            try:
                self._supervisor.call(opening, SETUP_LIMIT_S)
            except RequestError as error:
                self._supervisor.end_child()
                raise ProblemError(str(error)) from None
            self._opened = subject
        limit_s = SETUP_LIMIT_S if method.__name__ == Measurer.screen.__name__ else subject.time_limit_s
        return self._supervisor.call(partial(_in_child, method, *args, **kwargs), limit_s)

    def close(self) -> None:
        """End the process. Any thread may call this, and a call in progress then raises `Stopped`."""
        self._supervisor.close()


def _in_child(method: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    return method(_CHILDS_MEASURER, *args, **kwargs)
