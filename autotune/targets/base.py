"""What the tuning loop knows of the things that it tunes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from foretune.autotune.failures import Failure
from foretune.kernels.backends import backend_named
from foretune.kernels.backends.base import Timer
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import is_for_code
from foretune.kernels.configs.validity import is_for_other_torch
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.problem import Problem
from foretune.kernels.spec import KernelSpec, Knobs, Space

OPEN, SCREEN = "copying the arguments", "compiling the configs"
"""The steps of tuning a problem that are no one config's. The others are named by `knobs_key`."""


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

    spec: KernelSpec
    problem: Problem
    model: DeviceModel
    device: torch.device

    trials = 100
    """How many configs to measure, unless the user says."""
    time_limit_s = 60.0
    """How long one step with one candidate may take, compiling included, before it counts as hung."""
    may_draw_random = False
    """Whether a user's function runs, which may draw from the global random generators."""

    def candidates(self) -> Space:
        """The configs worth trying. A call's own arguments may say more than the spec knows."""
        return self.spec.space(self.problem, self.model)

    def default(self) -> Knobs:
        return self.spec.default(self.problem, self.model)

    def kernel_hash(self) -> str:
        return self.spec.fingerprint(self.problem, self.model)

    def example(self, config: Knobs) -> Any:
        """What the spec's `prepare` needs beside the problem, as plain data for the entry. Ask only after `open`."""
        return self.spec.example(config)

    def launched(self, config: Knobs) -> tuple[Problem, ...]:
        """The problems of the kernels that a call with `config` launches. Ask only after `open`."""
        return ()

    def compiler(self) -> str:
        return self.spec.compiler() or backend_named(self.model.backend).compiler()

    def remark(self) -> str:
        """Anything that the user should be told beside the result."""
        return ""

    def allows(self, config: Knobs) -> bool:
        """Whether `config` is the default or one of the candidates."""
        return config == self.default() or config in self.candidates()

    def can_run(self, config: Knobs) -> bool:
        """Whether a call of this size may get `config`, which has won at another."""
        return self.allows(config)

    def is_current(self, entry: Entry) -> bool:
        """Whether `entry` was tuned with today's kernel, compiler, space and torch."""
        same_code = is_for_code(entry.kernel_hash, self.kernel_hash()) and entry.compiler == self.compiler()
        return same_code and self.allows(entry.config) and not is_for_other_torch(entry)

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
