"""`KernelSpec`: all that lookup, warm-up, the commands and the tuner know about a thing that can be tuned."""

import functools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.problem import Problem

Knobs = dict[str, Any]
"""A config as it stands in a file."""

Arguments = Mapping[str, Any]
"""A call's arguments by name."""


def knobs_key(config: Mapping[str, Any]) -> str:
    """A name for `config` that is the same in every process."""
    return json.dumps(config, sort_keys=True)


class KnobSpace(NamedTuple):
    """Configs too many to list: each knob's values, and the test that a combination must pass."""

    values: Mapping[str, Sequence[Any]]
    valid: Callable[[Knobs], object] | None = None

    def __contains__(self, config: Any) -> bool:
        fits = config.keys() == self.values.keys() and all(config[name] in self.values[name] for name in config)
        return fits and (self.valid is None or bool(self.valid(dict(config))))


Space = list[Knobs] | KnobSpace


class UncoveredError(UsageError):
    """A problem is well-formed, and the kernel doesn't cover it. A later version may."""


class KernelSpec(ABC):
    """One kernel. Give it to `ops.registry.register`, and get each call's config from `configs.lookup.choose_knobs`.

    Only `prepare`, `arguments`, `run`, `timed` and `run_reference` may touch a device.
    """

    name: str

    axes: tuple[str, ...] = ()
    """Names for the sizes of a shape, where its problems have none."""

    needs_evidence = True
    """Whether a config may be wrong at other sizes or after an edit, as with any kernel that we didn't generate."""

    depends_on_device = False
    """Whether its code and configs may depend on the device that was present when it was imported."""

    lends_losing_configs = False
    """Whether an entry's config may run at other problems, even where the entry says that torch is faster."""

    has_fallback = False
    """Whether a call can go to torch in its place."""

    lenders: tuple[str, ...] = ()
    """The kernels whose entries serve it, at the same shape, where it has none of its own."""

    tolerance: float | None = None
    """How far, relatively, a config's results may be from the reference's. None goes by their dtype."""

    may_draw_random = True
    """Whether `run` may use the global random generators. Keeping it from a program's slows each of torch's ops."""

    launches_kernels = False
    """Whether a call may launch other kernels that are tuned."""

    heeds_alignment = True
    """Whether its size rule may keep other configs for multiples of 16 and the like."""

    # Problems.

    def problems(self, dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Problem]:
        """What `--dtype` and `--shape` name, or a `UsageError`. No dtypes or no shapes means the usual ones."""
        raise UsageError(f"{self.name} can only be tuned inside a program that calls it: foretune tune -- COMMAND")

    def check_problem(self, problem: Problem) -> None:  # noqa: B027
        """Raise a `UsageError` if no call could have this problem."""

    def with_names(self, problem: Problem) -> Problem:
        """`problem`, with its sizes called as the kernel calls them. Format 1 files didn't say."""
        return problem

    def check_device(self, model: DeviceModel) -> None:  # noqa: B027
        """Raise a `UsageError` if it can't be tuned for `model`."""

    def tune_command(self, problem: Problem) -> str | None:
        """What would give `problem` an entry, unless it is enough to name that on the command line."""
        return None

    def cost(self, problem: Problem) -> float:
        """A guess at the microseconds that a call takes. It only puts work in order."""
        return 2 + math.prod(problem.shape) / 5e3

    def bytes_moved(self, problem: Problem) -> int | None:
        """What one call reads and writes, if that is known."""
        return None

    def flops(self, problem: Problem) -> int | None:
        """One call's arithmetic, if that is what its speed is judged by."""
        return None

    def filling_problems(self, problem: Problem, model: DeviceModel) -> list[Problem]:
        """Larger ones of this kind, if the usual `problems` don't keep `model` busy."""
        return []

    # Configs.

    @abstractmethod
    def space(self, problem: Problem, model: DeviceModel) -> Space:
        """The configs worth trying."""

    @abstractmethod
    def default(self, problem: Problem, model: DeviceModel) -> Knobs:
        """The config that runs where there is no entry."""

    def allows(self, problem: Problem, config: Knobs, model: DeviceModel) -> bool:
        """Whether tuning `problem` today could choose `config`."""
        return config == self.default(problem, model) or config in self.space(problem, model)

    def suits(self, problem: Problem, config: Knobs) -> bool:
        """Whether the kernel's own rule lets a config that won at another size run at this one."""
        return True

    def check_config(self, problem: Problem, config: Knobs, model: DeviceModel) -> None:
        """Raise a `UsageError` unless `config` can run."""
        if not self.allows(problem, config, model):
            raise UsageError(f"{quote(knobs_key(config))} is not among the configs of {self.name}")

    @abstractmethod
    def fingerprint(self, problem: Problem, model: DeviceModel) -> str:
        """A short digest that changes when the kernel's code does, and is alike on every host."""

    def compiler(self) -> str | None:
        """The name and version of what compiles it, unless that is the backend's compiler."""
        return None

    def stands_for(self, example: Any) -> str:
        """Which operations of a model an entry with this `example` is for, where the kernel's name doesn't say."""
        return ""

    # Other sizes. These matter only to a kernel that needs no evidence or has a fallback.

    def elements(self, shape: Shape) -> int:
        """How many the largest input has. It is at most the product of the sizes."""
        return math.prod(shape)

    def trusts_default(self, problem: Problem, model: DeviceModel) -> bool:
        """Whether a call with no entry runs the default config, and not torch."""
        return True

    def is_alike(self, problem: Problem, tuned: Shape, model: DeviceModel) -> bool:
        """Whether `problem` runs the code that was timed at the shape `tuned`. If not, it goes to torch."""
        return True

    def shares_verdict_with(self, name: str) -> bool:
        """Whether the timings in an entry of that kernel say anything of this one."""
        return True

    # Warm-up.

    def prepare(self, problem: Problem, config: Knobs, device: torch.device, example: Any = None) -> None:  # noqa: B027
        """Compile into the disk cache, or raise a `CompileError`. `example` is what the entry holds under that name."""

    def example(self, config: Knobs) -> Any:
        """What `prepare` needs beside the problem, as plain data for the entry."""
        return None

    def build_key(self, problem: Problem, config: Knobs) -> Hashable:
        """What `prepare` compiles. It is the same for problems that share their code."""
        return problem, knobs_key(config)

    def untuned_problems(self, model: DeviceModel, dtype: str) -> Iterable[Problem]:
        """Problems whose defaults are all that untuned calls can run, if they can be listed."""
        return ()

    # Running and checking. The tuner has its own, stricter ways for ops and Triton kernels.

    def arguments(self, problem: Problem, device: torch.device) -> Arguments:
        """Those of a call that has one of the `problems`."""
        raise NotImplementedError

    def run(self, config: Knobs, arguments: Arguments) -> Any:
        """Make the call. The tuner checks the tensors that it returns, and all that it changes in the arguments."""
        raise NotImplementedError

    def timed(self, config: Knobs, arguments: Arguments) -> Callable[[], object]:
        """What to time. It is made once for each copy of the arguments, so work that is done here doesn't count."""
        return functools.partial(self.run, config, arguments)

    def run_reference(self, problem: Problem, model: DeviceModel, arguments: Arguments) -> Any:
        """Make the call in the way that counts as right."""
        return self.run(self.default(problem, model), arguments)
