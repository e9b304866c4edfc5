"""The problems that a suite measures, and how the command line narrows them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.errors import UsageError
from foretune.kernels.ops import Call, Example, Op, get_op

Plan = Mapping[str, Sequence[Shape]]
"""A suite's own shapes, by op."""

TOKEN, PROMPT, WIDE_PROMPT = (1, 4096), (1024, 4096), (1024, 11008)
MODEL_SHAPES = (TOKEN, PROMPT, WIDE_PROMPT)
FILLS_A_GPU = 64 * 2**20
"""Elements."""


@dataclass(frozen=True)
class Case:
    """A problem, with its shape as it was written."""

    op: Op
    dtype: torch.dtype
    shape: Shape

    @property
    def stored(self) -> Shape:
        return self.op.stored_shape(self.shape)

    @property
    def example(self) -> Example:
        return self.op.example(self.stored)

    @property
    def traffic(self) -> int:
        """The bytes that a call must read and write."""
        return self.op.traffic(self.stored) * self.dtype.itemsize

    @property
    def labels(self) -> dict[str, str]:
        return {"op": self.op.name, "dtype": dtype_name(self.dtype), "shape": "x".join(map(str, self.shape))}

    def on_tensors(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`function`, which has the signature of the op's reference, as a function of the tensors alone."""
        rest = (*self.example.scalars, *self.example.options)
        return (lambda *tensors: function(*tensors, *rest)) if rest else function

    def as_users_call(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """The same for a function with the op's public signature."""
        shapes, scalars, options = self.example
        blanks = tuple(torch.empty(shape, device="meta") for shape in shapes)
        first, *rest = self.op.arguments(Call(blanks, scalars, options))
        places = [place for place, argument in enumerate([first, *rest]) if isinstance(argument, Tensor)]
        if places == list(range(len(blanks))):
            last = rest[len(blanks) - 1 :]
            return (lambda *tensors: function(*tensors, *last)) if last else function
        return lambda *tensors: function(*self.op.arguments(Call(tensors, scalars, options)))

    def __str__(self) -> str:
        return " ".join(self.labels.values())


@dataclass(frozen=True)
class CaseFilter:
    """What was asked for. Each part that isn't empty takes the place of the suite's own."""

    ops: Sequence[Op] = ()
    dtypes: Sequence[torch.dtype] = ()
    shapes: Sequence[Shape] = ()

    def cases(self, plan: Plan, dtypes: Sequence[torch.dtype] = DTYPES) -> list[Case]:
        """The cases of `plan` under this selection. A shape applies to the ops that can take it."""
        ops = self.ops or [get_op(name) for name in plan]
        cases = [
            Case(op, dtype, shape)
            for op in ops
            for shape in (_fitting(op, self.shapes) if self.shapes else _planned(op, plan))
            for dtype in self.dtypes or dtypes
        ]
        for shape in self.shapes:
            if all(case.shape != shape for case in cases):
                ops[0].stored_shape(shape)
        for op in self.ops:
            if all(case.op is not op for case in cases):
                op.stored_shape(self.shapes[0])
        return list(dict.fromkeys(cases))


def elements(shape_label: str) -> int:
    """The product of a row's `shape` label."""
    return math.prod(map(int, shape_label.split("x")))


def _planned(op: Op, plan: Plan) -> Sequence[Shape]:
    alike = (shapes for name, shapes in plan.items() if get_op(name).axes == op.axes)
    return plan.get(op.name) or next(alike, op.default_shapes)


def _fitting(op: Op, shapes: Sequence[Shape]) -> Iterator[Shape]:
    for shape in shapes:
        try:
            op.stored_shape(shape)
        except UsageError:
            continue
        yield shape
