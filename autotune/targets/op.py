"""Foretune's ops, of any family and on any backend, as things to tune."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.failures import CandidateError, Failure
from foretune.autotune.targets.base import DeviceProblem, Knobs, Timed, TuningTarget, knobs_key
from foretune.autotune.verify.verifier import Verifier, memory_needed, random_call
from foretune.kernels.backends import backend_named
from foretune.kernels.backends.base import Template
from foretune.kernels.config import DeviceModel, Problem, Shape, parse_config
from foretune.kernels.configs.lookup import Choice, choose
from foretune.kernels.dtypes import DTYPES, dtype_name, parse_dtype
from foretune.kernels.errors import UsageError
from foretune.kernels.factory import Kernel, get_kernel
from foretune.kernels.ops import Op
from foretune.kernels.ops.geometry import as_tuple

# Of the right order for a CPU. Only their ratios matter.
_CALL_US, _BYTES_PER_US, _FLOPS_PER_US = 2, 2e4, 5e4


class OpTarget(TuningTarget):
    def __init__(self, op: Op) -> None:
        self.op, self.name = op, op.name

    def problems(self, dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Problem]:
        if any(0 in shape for shape in shapes):
            raise UsageError("an empty tensor needs no kernel")
        stored = [self.op.stored_shape(shape) for shape in shapes] or self.op.default_shapes
        names = [dtype_name(dtype) for dtype in list(map(parse_dtype, dtypes)) or DTYPES]
        return [Problem(self.name, name, shape) for name in names for shape in stored]

    def on_device(self, problem: Problem, model: DeviceModel, device: torch.device) -> DeviceProblem:
        return OpProblem(problem, model, device, self.op)

    def choice(self, problem: Problem, model: DeviceModel, mode: str) -> Choice[Knobs]:
        found = choose(self.op, parse_dtype(problem.dtype), problem.shape, model, mode)
        return Choice(found.config.as_dict(), found.source, found.path, found.uses_torch, found.entry, found.reason)

    def cost(self, problem: Problem) -> float:
        moved = self.op.traffic(problem.shape) * parse_dtype(problem.dtype).itemsize
        return _CALL_US + max(moved / _BYTES_PER_US, self.op.flops(problem.shape) / _FLOPS_PER_US)


@dataclass(eq=False)
class OpProblem(DeviceProblem):
    op: Op

    trials = 48

    def __post_init__(self) -> None:
        self._dtype = parse_dtype(self.problem.dtype)
        self._backend = backend_named(self.model.backend)
        self._what = (self.op, self._dtype, self.problem.shape)

    @property
    def _template(self) -> Template[Any, Any]:
        return self._backend.template(self.op)

    def candidates(self) -> list[Knobs]:
        return [config.as_dict() for config in self._template.space(*self._what, self.model)]

    def default(self) -> Knobs:
        return self._template.default(*self._what, self.model).as_dict()

    def can_run(self, config: Knobs) -> bool:
        try:
            self._template.validate(self.op, self._dtype, parse_config(config), self.model)
        except UsageError:
            return False
        return True

    def kernel_hash(self) -> str:
        return self._template.kernel_hash(self.op, self._dtype, self.model)

    def bytes_moved(self) -> int:
        return self.op.traffic(self.problem.shape) * self._dtype.itemsize

    def remark(self) -> str:
        return "" if self.op.weight is None else "timed with weights that are in no cache, as in a model"

    def open(self) -> None:
        needed, free = memory_needed(*self._what), self._backend.free_memory(self.device)
        if needed > free:
            sizes = f"tuning it takes about {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB is free"
            raise CandidateError(Failure("out of memory", f"{sizes}; choose a smaller shape"))
        self._call = random_call(*self._what, self.device)
        self._verifier = Verifier(*self._what, self.device, self.model.units)
        self._verifier.prepare()

    def screen(self) -> list[tuple[Knobs, str]]:
        space = self._template.space(*self._what, self.model)
        dropped = self._backend.screen(*self._what, space, self.device, self._verifier.shapes)
        return [(config.as_dict(), reason) for config, reason in dropped.items()]

    def _kernel(self, config: Knobs) -> Kernel:
        shape = self.problem.shape
        return get_kernel(self.op.name, self._dtype, shape, device=self.device, config=parse_config(config))

    def verify(self, config: Knobs) -> None:
        self._verifier.check(self._kernel(config).call)

    def confirm(self, config: Knobs) -> None:
        self._verifier.check_in_full(self._kernel(config).call)

    def timed(self, config: Knobs) -> Timed:
        return self._through(self._kernel(config))

    def into_existing_output(self, configs: Sequence[Knobs]) -> dict[str, Timed]:
        least = self._backend.fresh_pages_from
        if least is None or self.bytes_moved() < least:
            return {}
        call, tensors = self.timed(configs[0])
        out = call(*tensors)
        is_large = as_tuple(out)[0].nbytes >= least
        return {knobs_key(c): self._through(self._kernel(c), out) for c in configs} if is_large else {}

    def fallback(self) -> Timed:
        choice = Choice(parse_config(self.default()), "default", uses_torch=True)
        return self._through(Kernel(self.op, choice, self.model.backend))

    def _through(self, kernel: Kernel, out: object = None) -> Timed:
        call, (_, scalars, options, *_) = kernel.call, self._call
        return self._as_in_a_model(lambda *tensors: call(tensors, scalars, options, out))

    def baseline(self) -> Timed:
        reference, rest = self.op.reference, (*self._call.scalars, *self._call.options)
        # A function of our own on this side too, so that both sides pay for one.
        return self._as_in_a_model(lambda *tensors: reference(*tensors, *rest))

    def _as_in_a_model(self, call: Callable[..., object]) -> Timed:
        """`call`, with another copy of the op's weight each time."""
        at, tensors = self.op.weight, self._call.tensors
        if at is None or self._weights is None:
            return Timed(call, tensors)
        weights = self._weights
        return Timed(lambda *tensors: call(*tensors[:at], next(weights), *tensors[at + 1 :]), tensors)

    @functools.cached_property
    def _weights(self) -> Iterator[Tensor] | None:
        copies = self.timer().cold_copies(self._call.tensors[self.op.weight or 0])
        return itertools.cycle(copies) if len(copies) > 1 else None
