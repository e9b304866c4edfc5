"""`Bench`: the device, the timer and the options that every suite runs with."""

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from foretune.autotune.benchmarks.cases import Case, CaseFilter, Plan
from foretune.autotune.measure.timing import Timing, interleave
from foretune.kernels.backends import require_backend
from foretune.kernels.backends.base import Backend, Sampler, Timer
from foretune.kernels.config import Config, DeviceModel
from foretune.kernels.configs.lookup import Choice, choose
from foretune.kernels.dispatch import functional
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.factory import Kernel, get_kernel, search_space, site_of
from foretune.kernels.modes import current_mode
from foretune.kernels.ops import get_op
from foretune.kernels.ops.geometry import Tensors

Name = TypeVar("Name", bound=Hashable)
Timed = tuple[Callable[..., object], Tensors]
"""A function, and the tensors to call it with."""

ROUNDS, WARMUP_ROUNDS = 9, 1


@dataclass(frozen=True)
class Bench:
    """One run of a suite. `rivals` says whether `torch.compile` takes part."""

    device: torch.device
    timer: Timer
    selection: CaseFilter = field(default_factory=CaseFilter)
    rivals: bool = True
    rounds: int = ROUNDS
    warmup: int = WARMUP_ROUNDS
    imports: Sequence[str] = ()
    """What `--import` named, for suites that start processes."""
    models: Sequence[str] = ()
    """What `--model` named."""

    @property
    def backend(self) -> Backend:
        return require_backend(self.device)

    @property
    def model(self) -> DeviceModel:
        return self.backend.identify(self.device)

    def cases(self, plan: Plan, dtypes: Sequence[torch.dtype] = DTYPES) -> list[Case]:
        """The suite's cases, as the command line narrowed them."""
        return self.selection.cases(plan, dtypes)

    def filling(self, plan: Plan) -> Plan:
        """`plan`, with the shapes that it takes to fill this device."""
        return {name: (*shapes, *self.backend.filling_shapes(get_op(name))) for name, shapes in plan.items()}

    def choice(self, case: Case) -> Choice:
        """What lookup selects. Its config is our best kernel, even where calls go to torch."""
        return choose(case.op, case.dtype, case.stored, self.model)

    def default(self, case: Case) -> Config:
        return self.backend.template(case.op).default(case.op, case.dtype, case.stored, self.model)

    def space(self, case: Case) -> list[Config]:
        return search_space(case.op.name, case.dtype, case.stored, device=self.device)

    def kernel(self, case: Case, config: Config | None = None) -> Kernel:
        """Our own kernel, never torch's, with `config` or else the one in force."""
        config = config or self.choice(case).config
        return get_kernel(case.op.name, case.dtype, case.stored, device=self.device, config=config)

    def public_function(self, case: Case) -> Callable[..., Tensor] | None:
        """The op's function in `foretune`, if it has one and that would run our kernel in force."""
        if self.choice(case).uses_torch or current_mode() != "tuned":
            return None
        return _exported(case.op.name)

    def ordinary_function(self, case: Case) -> Callable[..., Tensor]:
        """What a user calls, which follows the mode and so may go to torch."""
        return _exported(case.op.name) or (lambda *arguments: site_of(case.op).call(*case.op.bind(*arguments)))

    def call(self, case: Case, config: Config | None = None) -> Callable[..., Tensor]:
        """A whole call of our own kernel, on the tensors alone, made as a user makes it where that is possible."""
        public = None if config else self.public_function(case)
        return case.as_users_call(public or self.kernel(case, config))

    def time(
        self, calls: Mapping[Name, Timed], on_host: bool = False, alone: Collection[Name] = ()
    ) -> dict[Name, Timing]:
        """Warm the calls up, then time them in interleaved rounds, as a program uses them unless named in `alone`.

        `on_host` asks for the host's time in each call instead.
        """

        def sampler(name: Name, timed: Timed) -> Sampler:
            if on_host:
                return self.timer.host_sampler(*timed) or self.timer.alone_sampler(*timed)
            return self.timer.alone_sampler(*timed) if name in alone else self.timer.sampler(*timed)

        samplers = {name: sampler(name, timed) for name, timed in calls.items()}
        interleave(samplers, self.warmup)
        return interleave(samplers, self.rounds, seed=1)

    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


def _exported(name: str) -> Callable[..., Tensor] | None:
    if name == "gelu_tanh":
        return functools.partial(functional.gelu, approximate="tanh")
    function = getattr(functional, name, None)
    return function if getattr(function, "__module__", None) == functional.__name__ else None
