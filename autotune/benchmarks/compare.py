"""Timing our kernels beside torch and a plain copy, all in the same rounds and on the same memory."""

import itertools
import math
import types
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.benchmarks.harness import Bench, Case, Function, Timed
from foretune.autotune.benchmarks.results import Row, versus
from foretune.autotune.verify.verifier import random_call
from foretune.kernels.config import Config, Shape
from foretune.kernels.errors import ForetuneError
from foretune.kernels.factory import Kernel
from foretune.kernels.ops import get_op
from foretune.kernels.ops.geometry import Tensors


class SharedMemory:
    """Random inputs, and outputs, for cases of one op and dtype. They overlap, so none has luckier addresses."""

    def __init__(self, device: torch.device, *cases: Case) -> None:
        by_input = zip(*(case.op.example(case.stored).shapes for case in cases), strict=True)
        lengths = [max(map(math.prod, shapes)) for shapes in by_input]
        lengths[0] = max(lengths[0], *map(_copied_elements, cases))
        relu, dtype = get_op("relu"), cases[0].dtype
        self._inputs = [random_call(relu, dtype, (size,), device, seed).tensors[0] for seed, size in enumerate(lengths)]
        self._target = self._inputs[0].new_empty(0)
        self._target_length = max(max(_copied_elements(case), _starts(self._out_shapes(case))[-1]) for case in cases)

    def inputs(self, case: Case) -> Tensors:
        tensors = tuple(map(front, self._inputs, case.op.example(case.stored).shapes))
        dtypes = case.op.input_dtypes(case.dtype, len(tensors))
        if set(dtypes) == {case.dtype}:
            return tensors
        # The others are small, such as a target for each row.
        own = random_call(case.op, case.dtype, case.stored, tensors[0].device).tensors
        return tuple(x if dtype == case.dtype else other for x, dtype, other in zip(tensors, dtypes, own, strict=True))

    def into_output(self, case: Case, kernel: Kernel) -> Timed:
        """The outputs are among the call's tensors, so that a timer which rotates buffers rotates them too."""
        (_, scalars, options), outs = case.op.example(case.stored), self._outs(self._out_shapes(case))
        count, tensors = len(outs), (*outs, *self.inputs(case))
        if count > 1:
            return (lambda *tensors: kernel.call(tensors[count:], scalars, options, tensors[:count])), tensors
        return (lambda out, *inputs: kernel.call(inputs, scalars, options, out)), tensors

    def copy(self, case: Case) -> Timed:
        """`dst.copy_(src)`, moving as many bytes as the case does."""
        shape = (_copied_elements(case),)
        return Tensor.copy_, (*self._outs([shape]), front(self._inputs[0], shape))

    def fill(self, case: Case) -> Timed:
        """Allocating the case's output and filling it with a constant."""
        shape = self._out_shapes(case)[0]
        return (lambda like: like.new_full(shape, 1.0)), self.inputs(case)[:1]

    def _out_shapes(self, case: Case) -> list[Shape]:
        arrangement = case.op.arrange(self.inputs(case), case.op.example(case.stored).options)
        assert arrangement is not None, "an op covers its own examples"
        return [output.shape for output in arrangement.outputs]

    def _outs(self, shapes: Sequence[Shape]) -> Tensors:
        if not len(self._target):  # Zeros, so that its pages have been touched.
            self._target = self._target.new_zeros(self._target_length)
        return tuple(front(self._target[start:], shape) for start, shape in zip(_starts(shapes), shapes, strict=False))


def compare(
    bench: Bench,
    contenders: Sequence[tuple[Case, Config | None]],
    compiles: bool = False,
    fills: bool = False,
    relative: str = "",
) -> list[Row]:
    """A row for each of our kernels, all of one op and dtype. One with no config has the config in force.

    `compiles` adds `torch.compile`, and `fills` a fill. `relative` adds each one's `time` or `out` over the first's.
    """
    cases = dict.fromkeys(case for case, _ in contenders)
    memory = SharedMemory(bench.device, *cases)
    calls: dict[tuple[str, Hashable], Timed] = {}
    for number, (case, config) in enumerate(contenders):
        calls["time", number] = bench.call(case, config), memory.inputs(case)
        calls["out", number] = memory.into_output(case, bench.kernel(case, config))
    for case in cases:
        calls["torch", case] = case.reference, memory.inputs(case)
        calls["copy", case] = memory.copy(case)
        if compiles:
            calls["compiled", case] = compiled(case.reference, *memory.inputs(case)), memory.inputs(case)
        if fills:
            calls["fill", case] = memory.fill(case)
    timings = bench.time(calls, alone=[name for name in calls if name[0] in ("out", "copy")])
    rows = []
    for number, (case, config) in enumerate(contenders):
        own = {role: timing for (role, owner), timing in timings.items() if owner in (number, case)}
        row = case.labels | versus(own["time"], own["torch"]) | rates(case, own["out"].median)
        row["of_copy"] = own["copy"].over(own["out"]).median
        row |= {f"{role}_us": timing.median for role, timing in own.items()}
        if compiles:
            row["vs_compiled"] = own["compiled"].over(own["time"]).median
            row["vs_best"] = min(row["vs_torch"], row["vs_compiled"])
        if relative:
            row["relative"] = own[relative].over(timings[relative, 0]).median
        rows.append(row | ({"config": config.as_dict(), "source": "explicit"} if config else in_force(bench, case)))
    return rows


def rates(case: Case, microseconds: float) -> Row:
    nanoseconds = microseconds * 1e3
    return {"gb_per_s": case.traffic / nanoseconds, "gflop_per_s": case.op.flops(case.stored) / nanoseconds}


def in_force(bench: Bench, case: Case, mode: str = "tuned") -> Row:
    choice = bench.choice(case, mode)
    return {"config": choice.config.as_dict(), "source": choice.source}


def compiled(function: Function, *arguments: object, **options: Any) -> Function:
    """`torch.compile` at its best: compiled whole for these arguments, and never quietly eager."""

    def call(*tensors: Tensor) -> Tensor:
        # Tracing removes this branch. It is only ever taken if Dynamo gave up or is switched off.
        if not torch.compiler.is_compiling():
            raise ForetuneError("torch.compile ran the function eagerly; is TORCHDYNAMO_DISABLE set?")
        return function(*tensors)

    # Dynamo keeps guards and counts recompiles by code object. With a shared one, each case would pay for
    # checking the earlier cases' guards, and the ninth would pass the recompile limit.
    alone = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    ready = torch.compile(alone, fullgraph=True, dynamic=False, options=options or None)
    ready(*arguments)  # A timer would take the compile for a slow call.
    return ready


def front(buffer: Tensor, shape: Shape) -> Tensor:
    # Detached, or torch.compile would guard on the buffer behind the view.
    return buffer[: math.prod(shape)].view(shape).detach()


def _starts(shapes: Sequence[Shape]) -> list[int]:
    """Where each of several tensors starts in one buffer, aligned, and where the last ends."""
    return [0, *itertools.accumulate(-(-math.prod(shape) // 64) * 64 for shape in shapes)]


def _copied_elements(case: Case) -> int:
    return max(case.op.traffic(case.stored) // 2, 1)
