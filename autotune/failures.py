"""The kinds of failure that a candidate, or a whole command, can meet."""

import re
from typing import Literal, NamedTuple, get_args

from foretune.kernels.errors import CompileError, ForetuneError

WrongKind = Literal["wrong", "disputed", "layout", "unsteady", "too large"]
"""`wrong` holds whichever config is right. `disputed` results differ from the default's, and no reference says who is
right: configs that agree with each other have the same cause. One with another `layout` wrote more or fewer partial
sums than the default, with the same totals. The bits of an `unsteady` one vary between runs. A probe above the tuned
size may be `too large` for a config, which then gives a wrong result."""
FatalKind = Literal["out of memory", "illegal access", "device error", "crash", "hang"]
"""After one of these, the process can no longer be trusted."""
Kind = WrongKind | FatalKind | Literal["dropped", "compile", "error"]

# Torch and Triton raise plain RuntimeErrors for these, so only the words tell them apart.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc")
_DEVICE_FAULTS = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "device-side assert",
    "launch failure",
    "memory access fault",
)
# How torch, Triton and the vendors' libraries pass on any other error of the driver's. Many of those are permanent.
_DRIVER_ERROR = re.compile(
    r"\b(cuda|hip)( driver| runtime)? ?error|error \[(cuda|hip)\]|\b(cu|hip|roc)[a-z]+_status_|\bcuda_error_"
    r"|during (cuda graph )?capture|stream is capturing"
)


class Failure(NamedTuple):
    """Why a candidate has no time."""

    kind: Kind
    cause: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.cause}"

    @property
    def spoils_process(self) -> bool:
        return self.kind in get_args(FatalKind)


class WrongResultError(ForetuneError):
    """A kernel's output is not the reference's."""


class CandidateError(ForetuneError):
    """Carries a `Failure` that is already known."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class StepError(CandidateError):
    """A failure, and the name of the step at which it happened, which may be empty."""

    def __init__(self, failure: Failure, step: str = "") -> None:
        super().__init__(failure)
        self.step = step


class ProblemError(ForetuneError):
    """The problem can't be tuned, through no one candidate's fault."""


class Stopped(BaseException):
    """The run is ending. Not an `Exception`, so that it is never recorded against a candidate."""


def failure_kind(error: BaseException) -> Kind:
    """What `error` means for the candidate that raised it."""
    text = str(error).lower()
    if isinstance(error, WrongResultError):
        return "wrong"
    if isinstance(error, MemoryError) or any(words in text for words in _NO_MEMORY):
        return "out of memory"
    if any(words in text for words in _DEVICE_FAULTS):
        return "illegal access"
    if _DRIVER_ERROR.search(text):
        return "device error"
    return "compile" if isinstance(error, CompileError) else "error"


def failure_of(error: BaseException) -> Failure:
    """The record of `error`."""
    if isinstance(error, CandidateError):
        return error.failure
    return Failure(failure_kind(error), first_line(error))


def first_line(error: BaseException) -> str:
    """The start of what `error` says, after its type unless it is one of ours."""
    line = str(error).strip().partition("\n")[0][:300]
    return line if isinstance(error, ForetuneError) else f"{type(error).__name__}: {line}".removesuffix(": ")
