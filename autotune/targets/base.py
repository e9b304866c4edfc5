"""What the tuning loop knows of the things that it tunes."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from foretune.autotune.failures import Failure
from foretune.kernels.backends import backend_named
from foretune.kernels.backends.base import Timer
from foretune.kernels.config import DeviceModel, Problem, Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import is_for_code
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.errors import UsageError
from foretune.kernels.ops.geometry import Tensors

Knobs = dict[str, Any]
"""A config as it stands in a file."""


OPEN, SCREEN = "copying the arguments", "compiling the configs"
"""The steps of tuning a problem that are no one config's. The others are named by `knobs_key`."""


def knobs_key(config: Mapping[str, Any]) -> str:
    """A name for `config` that is the same in every process."""
    return json.dumps(config, sort_keys=True)


class KnobSpace(NamedTuple):
    """Candidates too many to list: each knob's values, and the rule that a combination must pass."""

    values: Mapping[str, Sequence[Any]]
    valid: Callable[[Knobs], object] | None = None


class Timed(NamedTuple):
    """What a timer is given. It runs `call(*tensors)`, perhaps on copies."""

    call: Callable[..., object]
    tensors: Tensors


@dataclass(eq=False)
class DeviceProblem(ABC):
    """One problem on one device.

    Both the tuner and its worker build one, so building must be cheap. The methods from `open` on run only
    in the worker, and only they may touch the device. An exception from one that takes a config fails that
    config, and a `WrongResultError` marks it as wrong.
    """

    problem: Problem
    model: DeviceModel
    device: torch.device

    trials = 100
    """How many configs to measure, unless the user says."""
    time_limit_s = 60.0
    """How long one step with one candidate may take, compiling included, before it counts as hung."""
    needs_evidence = False
    """Whether a config may be wrong at other sizes or after an edit, as with any kernel that we didn't generate."""

    @abstractmethod
    def candidates(self) -> list[Knobs] | KnobSpace:
        """The configs worth trying."""

    @abstractmethod
    def default(self) -> Knobs:
        """The config that runs where there is no entry."""

    @abstractmethod
    def kernel_hash(self) -> str:
        """A digest that changes when the kernel's code does."""

    def compiler(self) -> str:
        return backend_named(self.model.backend).compiler()

    def bytes_moved(self) -> int | None:
        """What one call reads and writes, if that is known."""
        return None

    def remark(self) -> str:
        """Anything that the user should be told beside the result."""
        return ""

    def allows(self, config: Knobs) -> bool:
        """Whether `config` is the default or one of the candidates."""
        candidates = self.candidates()
        if config == self.default():
            return True
        if isinstance(candidates, list):
            return config in candidates
        values, valid = candidates
        fits = config.keys() == values.keys() and all(config[name] in values[name] for name in values)
        return fits and (valid is None or bool(valid(dict(config))))

    def can_run(self, config: Knobs) -> bool:
        """Whether a call of this size may get `config`, which has won at another."""
        return self.allows(config)

    def is_current(self, entry: Entry) -> bool:
        """Whether `entry` was tuned with today's kernel, compiler and space."""
        same_code = is_for_code(entry.kernel_hash, self.kernel_hash()) and entry.compiler == self.compiler()
        return same_code and self.allows(entry.config)

    def free_axes(self) -> list[int]:
        """The axes along which `probe` can try other sizes."""
        return []

    def lacks_span(self, entry: Entry) -> bool:
        """Whether `entry` could be probed at other sizes, and hasn't been."""
        return entry.checked is None and bool(self.free_axes())

    @abstractmethod
    def open(self) -> None:
        """Make the inputs. An exception fails the whole problem."""

    def screen(self) -> list[tuple[Knobs, str]]:
        """Get candidates ready, and return those that aren't worth timing, each with the reason."""
        return []

    @abstractmethod
    def verify(self, config: Knobs) -> None:
        """Check a candidate's results. No config is timed until it has passed."""

    def confirm(self, config: Knobs) -> None:  # noqa: B027
        """Make any check that is too slow for every candidate. No config is saved until it has passed."""

    def probe(self, shape: Shape, configs: Sequence[Knobs]) -> dict[str, Failure | None]:
        """By `knobs_key`, how configs fail at another shape, if they do. Those that no launch gets there are left out.

        All but the first two are witnesses, which needn't run if those have settled what is right.
        """
        raise NotImplementedError

    @abstractmethod
    def timed(self, config: Knobs) -> Timed:
        """A call with `config`, as users make it."""

    def into_existing_output(self, configs: Sequence[Knobs]) -> dict[str, Timed]:
        """Calls into one existing output, by `knobs_key`, if mapping a new output takes much of the usual call."""
        return {}

    def baseline(self) -> Timed | None:
        """Torch's way to make the same call, if calls can go there."""
        return None

    def fallback(self) -> Timed | None:
        """The call as it runs when its entry says torch, which adds our dispatch to the baseline."""
        return self.baseline()

    def timer(self) -> Timer:
        return backend_named(self.model.backend).timer(self.device)


class TuningTarget(ABC):
    """What `--op` names: an op, or any other kernel that has problems to tune."""

    name: str
    needs_evidence = False
    """As for each of its problems."""

    @abstractmethod
    def problems(self, dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Problem]:
        """The problems, in stored form, or a `UsageError`. No dtypes or no shapes means the usual ones."""

    @abstractmethod
    def on_device(self, problem: Problem, model: DeviceModel, device: torch.device) -> DeviceProblem:
        """One of the problems, on a device."""

    def choice(self, problem: Problem, model: DeviceModel, mode: str) -> Choice[Knobs]:
        """What a call would run, for `show`."""
        raise UsageError(f"{self.name} has no calls to look a config up for")

    def cost(self, problem: Problem) -> float:
        """A guess at the microseconds that a call takes. It only puts a workload in order."""
        return 2 + math.prod(problem.shape) / 5e3
