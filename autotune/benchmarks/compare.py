"""Timing our kernels beside torch and a plain copy, all in the same rounds and on the same memory."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from foretune.autotune.benchmarks.cases import Case, Plan
from foretune.autotune.benchmarks.harness import Bench, Timed
from foretune.autotune.benchmarks.results import Row
from foretune.autotune.benchmarks.rival import compiled
from foretune.autotune.measure.timing import Timing
from foretune.autotune.verify.verifier import random_call
from foretune.kernels.config import Config, Shape
from foretune.kernels.factory import Kernel
from foretune.kernels.ops.activations import relu
from foretune.kernels.ops.geometry import Tensors


@dataclass(frozen=True)
class Contender:
    """One of our kernels on one case. With no config, it has the one in force."""

    case: Case
    config: Config | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


class SharedInputs:
    """Random inputs for cases of one op and dtype. They share memory, so none has luckier addresses."""

    def __init__(self, cases: Sequence[Case], device: torch.device) -> None:
        dtype = cases[0].dtype
        by_input = zip(*(case.example.shapes for case in cases), strict=True)
        lengths = [max(map(math.prod, shapes)) for shapes in by_input]
        lengths[0] = max(lengths[0], *map(_copied_elements, cases))
        self._inputs = [
            random_call(relu, dtype, (length,), device, seed).tensors[0] for seed, length in enumerate(lengths)
        ]
        self._target = torch.empty(0, dtype=dtype, device=device)
        self._target_length = max(max(_copied_elements(case), _starts(self.out_shapes(case))[-1]) for case in cases)

    def inputs(self, case: Case) -> Tensors:
        example = case.example
        dtypes = case.op.input_dtypes(case.dtype, len(example.shapes))
        tensors = tuple(map(_front, self._inputs, example.shapes))
        if set(dtypes) == {case.dtype}:
            return tensors
        # The others are small, such as a target for each row.
        own = random_call(case.op, case.dtype, case.stored, tensors[0].device).tensors
        return tuple(x if dtype == case.dtype else other for x, dtype, other in zip(tensors, dtypes, own, strict=True))

    def out_shapes(self, case: Case) -> list[Shape]:
        arrangement = case.op.arrange(self.inputs(case), case.example.options)
        assert arrangement is not None, "an op covers its own examples"
        return [output.shape for output in arrangement.outputs]

    def outs(self, shapes: Sequence[Shape]) -> Tensors:
        """Existing outputs, whose pages have been touched."""
        if not len(self._target):
            self._target = self._target.new_zeros(self._target_length)
        return tuple(_front(self._target[start:], shape) for start, shape in zip(_starts(shapes), shapes, strict=False))

    def copy(self, case: Case) -> Timed:
        """`dst.copy_(src)`, moving as many bytes as the case does."""
        shape = (_copied_elements(case),)
        return Tensor.copy_, (*self.outs([shape]), _front(self._inputs[0], shape))


def compare(
    bench: Bench, contenders: Sequence[Contender], rivals: bool = False, floor: bool = False, allocating: bool = True
) -> list[Row]:
    """A row for each contender. All have one op and dtype, and `relative` is the time over the first's.

    `rivals` adds `torch.compile`, unless the run leaves it out, and `floor` a fill of a fresh output.
    Without `allocating`, `relative` compares the calls into an existing output.
    """
    cases = list(dict.fromkeys(contender.case for contender in contenders))
    shared = SharedInputs(cases, bench.device)
    kernels = [bench.kernel(contender.case, contender.config) for contender in contenders]
    calls: dict[tuple[str, Hashable], Timed] = {}
    for number, (contender, kernel) in enumerate(zip(contenders, kernels, strict=True)):
        case = contender.case
        calls["time", number] = bench.call(case, contender.config), shared.inputs(case)
        calls["out", number] = _into_output(case, kernel, shared)
    for case in cases:
        calls["torch", case] = case.on_tensors(case.op.reference), shared.inputs(case)
        calls["copy", case] = shared.copy(case)
        if rivals and bench.rivals:
            rival = compiled(case.on_tensors(case.op.reference))
            rival(*shared.inputs(case))  # A timer would take the compile for a slow call.
            calls["compiled", case] = rival, shared.inputs(case)
        if floor:
            calls["fill", case] = _fill(shared.out_shapes(case)[0]), shared.inputs(case)[:1]
    timings = bench.time(calls, alone=[name for name in calls if name[0] in ("out", "copy")])
    rows = []
    for number, (contender, kernel) in enumerate(zip(contenders, kernels, strict=True)):
        case = contender.case
        own = {role: timing for (role, owner), timing in timings.items() if owner in (number, case)}
        figures = _figures(case, own)
        if len(contenders) > 1:
            role = "time" if allocating else "out"
            figures["relative"] = own[role].over(timings[role, 0]).median
        source = "explicit" if contender.config else bench.choice(case).source
        details = {"config": kernel.config.as_dict(), "source": source}
        rows.append(Row({**case.labels, **contender.labels}, figures, details))
    return rows


def beside_torch(bench: Bench, plan: Plan, floor: bool = False) -> Iterator[Row]:
    """The config in force for each case of `plan`, beside eager torch and `torch.compile`."""
    for case in bench.cases(bench.filling(plan)):
        yield from compare(bench, [Contender(case)], rivals=True, floor=floor)


def _figures(case: Case, timings: Mapping[str, Timing]) -> dict[str, float]:
    ours = timings["time"]
    figures = {f"{role}_us": timing.median for role, timing in timings.items()}
    figures["spread"] = ours.spread
    figures["gb_per_s"] = case.traffic / timings["out"].median / 1e3
    figures["gflop_per_s"] = case.op.flops(case.stored) / timings["out"].median / 1e3
    figures["of_copy"] = timings["copy"].over(timings["out"]).median
    figures["vs_torch"] = timings["torch"].over(ours).median
    if "compiled" in timings:
        figures["vs_compiled"] = timings["compiled"].over(ours).median
        figures["vs_best"] = min(figures["vs_torch"], figures["vs_compiled"])
    return figures


def _into_output(case: Case, kernel: Kernel, shared: SharedInputs) -> Timed:
    # The output is among the tensors, so that a timer which rotates buffers rotates it too.
    _, scalars, options = case.example
    outs = shared.outs(shared.out_shapes(case))
    count, tensors = len(outs), (*outs, *shared.inputs(case))
    if count > 1:
        return (lambda *tensors: kernel.call(tensors[count:], scalars, options, tensors[:count])), tensors
    return (lambda out, *inputs: kernel.call(inputs, scalars, options, out)), tensors


def _starts(shapes: Sequence[Shape]) -> list[int]:
    """Where each of several tensors starts in one buffer, aligned, and where the last ends."""
    return [0, *itertools.accumulate(-(-math.prod(shape) // 64) * 64 for shape in shapes)]


def _fill(shape: Shape) -> Callable[[Tensor], Tensor]:
    return lambda like: like.new_full(shape, 1.0)


def _copied_elements(case: Case) -> int:
    return max(case.op.traffic(case.stored) // 2, 1)


def _front(buffer: Tensor, shape: Shape) -> Tensor:
    # Detached, or torch.compile would guard on the buffer behind the view.
    return buffer[: math.prod(shape)].view(shape).detach()
