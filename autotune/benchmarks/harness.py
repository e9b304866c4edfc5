"""What every suite runs on: its cases, our kernels for them, and interleaved rounds on the device's timer."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from foretune.autotune.measure.timing import Timing, interleave
from foretune.kernels.backends import require_backend
from foretune.kernels.backends.base import Backend, Sampler, Timer
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.configs.lookup import Choice, choose
from foretune.kernels.dispatch import functional
from foretune.kernels.dtypes import DTYPES, dtype_name, parse_dtype
from foretune.kernels.errors import UsageError
from foretune.kernels.factory import Kernel, get_kernel, site_of
from foretune.kernels.modes import current_mode
from foretune.kernels.ops import Call, Op, get_op
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.problem import Problem

Name = TypeVar("Name", bound=Hashable)
Function = Callable[..., Tensor]
Timed = tuple[Callable[..., object], Tensors]
"""A function, and the tensors to call it with."""
Plan = Mapping[str, Sequence[Shape]]
"""A suite's own shapes, by op."""

TOKEN, PROMPT, WIDE_PROMPT = MODEL_SHAPES = (1, 4096), (1024, 4096), (1024, 11008)


class Case(NamedTuple):
    """A problem, with its shape as it was written."""

    op: Op
    dtype: torch.dtype
    shape: Shape

    @staticmethod
    def of(problem: Problem) -> "Case":
        return Case(get_op(problem.op), parse_dtype(problem.dtype), problem.shape)

    @property
    def stored(self) -> Shape:
        return self.op.stored_shape(self.shape)

    @property
    def traffic(self) -> int:
        """The bytes that a call must read and write."""
        return self.op.traffic(self.stored) * self.dtype.itemsize

    @property
    def labels(self) -> dict[str, str]:
        return {"op": self.op.name, "dtype": dtype_name(self.dtype), "shape": "x".join(map(str, self.shape))}

    @property
    def reference(self) -> Function:
        """Torch's way to compute the op, as a function of the tensors alone."""
        _, scalars, options = self.op.example(self.stored)
        return _followed_by(self.op.reference, *scalars, *options)

    def on_tensors(self, function: Function) -> Function:
        """`function`, which has the op's public signature, as a function of the tensors alone."""
        shapes, scalars, options = self.op.example(self.stored)
        blanks = tuple(torch.empty(shape, device="meta") for shape in shapes)
        arguments = self.op.arguments(Call(blanks, scalars, options))
        if all(isinstance(argument, Tensor) for argument in arguments[: len(blanks)]):
            return _followed_by(function, *arguments[len(blanks) :])
        return lambda *tensors: function(*self.op.arguments(Call(tensors, scalars, options)))

    def __reduce__(self) -> tuple[object, ...]:
        return _named_case, (self.op.name, self.dtype, self.shape)

    def __str__(self) -> str:
        return " ".join(self.labels.values())


@dataclass(frozen=True)
class Bench:
    """One run of a suite. `ops`, `dtypes` and `shapes`, where given, take the place of the suite's own."""

    device: torch.device
    ops: Sequence[Op] = ()
    dtypes: Sequence[torch.dtype] = ()
    shapes: Sequence[Shape] = ()
    models: Sequence[str] = ()
    imports: Sequence[str] = ()
    compiles: bool = True
    """Whether `torch.compile` takes part."""
    rounds: int = 9
    warmup: int = 1

    @property
    def backend(self) -> Backend:
        return require_backend(self.device)

    @property
    def model(self) -> DeviceModel:
        return self.backend.identify(self.device)

    @functools.cached_property
    def timer(self) -> Timer:
        return self.backend.timer(self.device)

    def cases(self, plan: Plan, dtypes: Sequence[torch.dtype] = DTYPES, filling: bool = False) -> list[Case]:
        """With `filling`, the plan gains the shapes that it takes to fill this device."""
        ops = self.ops or [get_op(name) for name in plan]
        pairs = [(op, shape) for op in ops for shape in self._shapes(op, plan, filling)]
        # A shape that no op takes, or a named op that takes no shape, is an error. The op knows how to say why.
        for shape in set(self.shapes).difference(shape for _, shape in pairs):
            ops[0].stored_shape(shape)
        for op in set(self.ops).difference(op for op, _ in pairs):
            op.stored_shape(self.shapes[0])
        return [Case(op, dtype, shape) for op, shape in dict.fromkeys(pairs) for dtype in self.dtypes or dtypes]

    def _shapes(self, op: Op, plan: Plan, filling: bool) -> list[Shape]:
        if self.shapes:
            return [shape for shape in self.shapes if _takes(op, shape)]
        alike = (shapes for name, shapes in plan.items() if get_op(name).axes == op.axes)
        planned = plan.get(op.name) or next(alike, op.default_shapes)
        return [*planned, *(self.backend.filling_shapes(op) if filling else ())]

    def choice(self, case: Case, mode: str = "tuned") -> Choice:
        """What lookup selects. Its config is our best kernel, even where calls go to torch."""
        return choose(case.op, case.dtype, case.stored, self.model, mode)

    def space(self, case: Case) -> list[Config]:
        return self.backend.template(case.op).space(case.op, case.dtype, case.stored, self.model)

    def kernel(self, case: Case, config: Config | None = None) -> Kernel:
        """Our own kernel, never torch's, with `config` or else the one in force."""
        return get_kernel(case.op.name, case.dtype, case.stored, self.device, config=config or self.choice(case).config)

    def public_function(self, case: Case) -> Function | None:
        """The op's function in `foretune`, if it has one and that would run our kernel."""
        return None if self.choice(case).uses_torch or current_mode() != "tuned" else _exported(case.op.name)

    def call(self, case: Case, config: Config | None = None) -> Function:
        """A whole call of our own kernel, made as a user makes it where that is possible."""
        return case.on_tensors((None if config else self.public_function(case)) or self.kernel(case, config))

    def time(
        self, calls: Mapping[Name, Timed], on_host: bool = False, alone: Collection[Name] = ()
    ) -> dict[Name, Timing]:
        """Time the calls as a program uses them, or by themselves if named in `alone`, or only their host's part."""

        def sampler(name: Name, timed: Timed) -> Sampler:
            if on_host:
                return self.timer.host_sampler(*timed) or self.timer.alone_sampler(*timed)
            return self.timer.alone_sampler(*timed) if name in alone else self.timer.sampler(*timed)

        samplers = {name: sampler(name, timed) for name, timed in calls.items()}
        interleave(samplers, self.warmup)
        return interleave(samplers, self.rounds, seed=1)


def ordinary_call(case: Case) -> Function:
    """What a user calls, which follows the mode and so may go to torch."""
    op = case.op
    return case.on_tensors(_exported(op.name) or (lambda *arguments: site_of(op).call(*op.bind(*arguments))))


def nearest_first(configs: Sequence[Config], anchor: Config) -> list[Config]:
    """By how many knobs differ from `anchor`'s, and then by how far apart the tiles are."""

    def distance(config: Config) -> tuple[int, float]:
        mine, theirs = config.as_dict(), anchor.as_dict()
        ratio = config.elements_per_thread / anchor.elements_per_thread
        return sum(mine.get(name) != theirs.get(name) for name in mine | theirs), max(ratio, 1 / ratio)

    return sorted(configs, key=distance)


def _named_case(name: str, dtype: torch.dtype, shape: Shape) -> Case:
    return Case(get_op(name), dtype, shape)


def _exported(name: str) -> Function | None:
    if name == "gelu_tanh":
        return functools.partial(functional.gelu, approximate="tanh")
    function = getattr(functional, name, None)
    return function if getattr(function, "__module__", None) == functional.__name__ else None


def _followed_by(function: Function, *last: object) -> Function:
    # A wrapper's time would show in the figures of small calls.
    return (lambda *tensors: function(*tensors, *last)) if last else function


def _takes(op: Op, shape: Shape) -> bool:
    with contextlib.suppress(UsageError):
        return bool(op.stored_shape(shape))
    return False
