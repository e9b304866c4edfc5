"""An op of any family, on any backend, as a `KernelSpec`."""

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from foretune.kernels import backends
from foretune.kernels.backends.base import Template
from foretune.kernels.config import DeviceModel, Shape, parse_config
from foretune.kernels.dtypes import DTYPES, dtype_name, parse_dtype, torch_dtype
from foretune.kernels.errors import UsageError
from foretune.kernels.ops import Op
from foretune.kernels.problem import Problem
from foretune.kernels.spec import KernelSpec, Knobs, UncoveredError, knobs_key

# Of the right order for a CPU. Only their ratios matter.
_CALL_US, _BYTES_PER_US, _FLOPS_PER_US = 2, 2e4, 5e4
_SMALL_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
_LARGEST_POWER = 32


class OpSpec(KernelSpec):
    needs_evidence, has_fallback = False, True

    def __init__(self, op: Op) -> None:
        self.op, self.name, self.axes = op, op.name, op.axes
        # A weight that lies another way has no timings of its own, and takes only the config.
        self.lends_losing_configs = op.weight is not None
        self.lenders = (op.variant_of.name,) if op.variant_of else ()

    def template(self, model: DeviceModel) -> Template[Any, Any]:
        return backends.backend_named(model.backend).template(self.op)

    def problems(self, dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Problem]:
        if any(0 in shape for shape in shapes):
            raise UsageError("an empty tensor needs no kernel")
        stored = [self.op.stored_shape(shape) for shape in shapes] or self.op.default_shapes
        names = [dtype_name(dtype) for dtype in list(map(parse_dtype, dtypes)) or DTYPES]
        return [Problem(self.name, name, shape) for name in names for shape in stored]

    def check_problem(self, problem: Problem) -> None:
        try:
            parse_dtype(problem.typed)
        except UsageError as error:
            raise UncoveredError(error) if torch_dtype(problem.typed) else error from None
        if len(problem.shape) == len(self.op.axes) and 0 < math.prod(problem.shape) < 2**63 and not problem.unkeyed:
            return
        cause = f"no call has this shape; a stored shape of {self.name} is [{', '.join(self.op.axes)}]"
        with contextlib.suppress(UsageError):
            if (stored := self.op.stored_shape(problem.shape)) != problem.shape:
                cause += f"; did you mean {list(stored)}?"
        raise UsageError(cause)

    def check_device(self, model: DeviceModel) -> None:
        if self.op.family not in backends.backend_named(model.backend).templates:
            raise UsageError(f"{self.name} has no kernel for the {model.backend} backend, so its calls go to torch")

    def cost(self, problem: Problem) -> float:
        return _CALL_US + max(self.bytes_moved(problem) / _BYTES_PER_US, self.op.flops(problem.shape) / _FLOPS_PER_US)

    def bytes_moved(self, problem: Problem) -> int:
        return self.op.traffic(problem.shape) * parse_dtype(problem.dtype).itemsize

    def flops(self, problem: Problem) -> int | None:
        return None if self.op.weight is None else self.op.flops(problem.shape)

    def filling_problems(self, problem: Problem, model: DeviceModel) -> list[Problem]:
        shapes = backends.backend_named(model.backend).filling_shapes(self.op)
        return [problem.at(self.op.stored_shape(shape)) for shape in shapes]

    def space(self, problem: Problem, model: DeviceModel) -> list[Knobs]:
        configs = self.template(model).space(self.op, parse_dtype(problem.dtype), problem.shape, model)
        return [config.as_dict() for config in configs]

    def default(self, problem: Problem, model: DeviceModel) -> Knobs:
        return self.template(model).default(self.op, parse_dtype(problem.dtype), problem.shape, model).as_dict()

    def allows(self, problem: Problem, config: Knobs, model: DeviceModel) -> bool:
        return config in self.space(problem, model)

    def check_config(self, problem: Problem, config: Knobs, model: DeviceModel) -> None:
        self.template(model).validate(self.op, parse_dtype(problem.dtype), parse_config(config), model)

    def fingerprint(self, problem: Problem, model: DeviceModel) -> str:
        return self.template(model).kernel_hash(self.op, parse_dtype(problem.dtype), model)

    def elements(self, shape: Shape) -> int:
        return _largest_input(self.op, shape)

    def trusts_default(self, problem: Problem, model: DeviceModel) -> bool:
        return self.template(model).trusts_default(self.op, parse_dtype(problem.dtype), problem.shape, model)

    def is_alike(self, problem: Problem, tuned: Shape, model: DeviceModel) -> bool:
        return self.template(model).is_alike(parse_dtype(problem.dtype), problem.shape, tuned)

    def shares_verdict_with(self, name: str) -> bool:
        return self.op.shares_verdict_with(name)

    def traits(self, dtype: torch.dtype, shape: Shape, timed: Shape | None, model: DeviceModel) -> Hashable:
        """All that lookup asks about `shape`, in a quick form. `timed` is that of the entry whose verdict it takes."""
        template, op = self.template(model), self.op
        if timed is None:
            return template.default(op, dtype, shape, model), template.trusts_default(op, dtype, shape, model)
        return template.is_alike(dtype, shape, timed), model.backend != "cpu" and math.prod(shape) > math.prod(timed)

    def prepare(self, problem: Problem, config: Knobs, device: torch.device, example: Any = None) -> None:
        op = self.op.variant_of or self.op
        backends.require_backend(device).template(op).warm(op, parse_dtype(problem.dtype), parse_config(config), device)

    def build_key(self, problem: Problem, config: Knobs) -> Hashable:
        return self.op.variant_of or self.op, problem.dtype, knobs_key(config)

    def untuned_problems(self, model: DeviceModel, dtype: str) -> Iterator[Problem]:
        if (known := torch_dtype(dtype)) in DTYPES:
            template, shapes = self.template(model), (*self.op.default_shapes, *_ladder(len(self.op.axes)))
            trusted = (shape for shape in shapes if template.trusts_default(self.op, known, shape, model))
            for shape in {template.default(self.op, known, shape, model): shape for shape in trusted}.values():
                yield Problem(self.name, dtype, shape)


@functools.lru_cache(maxsize=1024)
def _largest_input(op: Op, shape: Shape) -> int:
    return max(map(math.prod, op.example(shape).shapes if len(shape) == len(op.axes) else [shape]))


@functools.cache
def _ladder(axes: int) -> list[Shape]:
    """Shapes of every proportion, close enough together that no step in a backend's defaults is missed."""
    sizes = [*_SMALL_SIZES, *(2**power for power in range(6, _LARGEST_POWER + 1, 1 if axes < 3 else 2))]
    sizes = sizes if axes < 4 else [1, 2, 4, 16, *sizes[len(_SMALL_SIZES) :]]  # Or there would be 100,000s.
    return [shape for shape in itertools.product(sizes, repeat=axes) if math.prod(shape) <= 2**_LARGEST_POWER]
