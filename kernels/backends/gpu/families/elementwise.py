"""The elementwise family.

Blocks are laid over the dense output, so that no shape leaves threads idle or meets a limit on a grid's second
axis. An input that lies as the output does is read at the same offsets. For any other, the row and column of each
vector are found with a multiplication. Where there are several results, each is located as an input is.
"""

import enum
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from foretune.kernels.backends.base import cached_config, powers_of_two
from foretune.kernels.backends.gpu import launching
from foretune.kernels.backends.gpu.launching import KernelCall, ceil_div
from foretune.kernels.backends.gpu.lowering import expression_source
from foretune.kernels.backends.gpu.targets import MAX_THREADS, VECTOR_BYTES, target_of
from foretune.kernels.backends.gpu.template import GpuTemplate, vector_width
from foretune.kernels.backends.gpu.variant import Parameter, Variant, jit_function, pointer, sizes
from foretune.kernels.config import Config, DeviceModel, Shape
from foretune.kernels.ops.elementwise import Elementwise
from foretune.kernels.ops.geometry import Operand, Walk

_MOST_ELEMENTS = 32


class _Reading(enum.Enum):
    """How an operand is located."""

    DENSE = enum.auto()
    SINGLE = enum.auto()
    """One value for the whole call."""
    STRIDED = enum.auto()
    """Rows with a stride of their own, as in a bias or one half of a gated op's input."""
    PER_ROW = enum.auto()
    """One value for each row."""


class _Layout(NamedTuple):
    """All of a walk that shapes the code."""

    readings: tuple[_Reading, ...]
    """Of each input, and of each result if there are several. The device code stores a lone result."""
    vectors: bool
    """Whether the output and the dense inputs move as vectors."""
    group: int = 1
    """How many neighbours are sure to lie in one row. Strided inputs are read in vectors of this length."""
    has_planes: bool = False

    @property
    def locates(self) -> bool:
        return _Reading.STRIDED in self.readings or _Reading.PER_ROW in self.readings

    def needs_alignment(self, reading: _Reading) -> bool:
        return self.vectors if reading is _Reading.DENSE else reading is _Reading.STRIDED and self.group > 1


class ElementwiseTemplate(GpuTemplate[Elementwise, Walk]):
    elements_per_thread = powers_of_two(1, _MOST_ELEMENTS)

    def space(self, op: Elementwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> list[Config]:
        warp = target_of(model).warp_size
        counts = {
            "direct": [1],
            "explicit_parallel": powers_of_two(2, _MOST_ELEMENTS),
            "register_copy": powers_of_two(VECTOR_BYTES // 2 // dtype.itemsize, _MOST_ELEMENTS),
        }
        # A tile that is half empty does nothing that a smaller one doesn't. Every strategy keeps its smallest.
        elements = math.prod(shape)
        configs = [
            Config(strategy, threads, count)
            for strategy, choices in counts.items()
            for threads in powers_of_two(warp, MAX_THREADS)
            for count in choices
            if threads * count < 2 * elements or (threads, count) == (warp, choices[0])
        ]
        return list(dict.fromkeys([*configs, self.default(op, dtype, shape, model)]))

    def default(self, op: Elementwise, dtype: torch.dtype, shape: Shape, model: DeviceModel) -> Config:
        return cached_config("register_copy", 256, VECTOR_BYTES // dtype.itemsize)

    def likely_shapes(self, op: Elementwise) -> list[Shape]:
        return [(64,)] if len(op.axes) == 1 else [(2, 64), (1, 64), (2, 63)]

    def bind(
        self, op: Elementwise, dtype: torch.dtype, config: Config, geometry: Walk, aligned: bool, units: int
    ) -> list[KernelCall]:
        width = vector_width(config, dtype) if aligned else 1
        return [_call(op, dtype, config, walk, width) for walk in _pieces(geometry)]


TEMPLATE = ElementwiseTemplate()


def _call(op: Elementwise, dtype: torch.dtype, config: Config, walk: Walk, width: int) -> KernelCall:
    inputs = [operand._replace(source=walk.results[-1].source + 1 + operand.source) for operand in walk.operands]
    located = [*inputs, *walk.results] if walk.results[1:] else inputs
    layout, numbers = _Layout(tuple([_reading(walk, operand) for operand in located]), width > 1), [walk.elements]
    if layout.locates:
        read = list(zip(located, layout.readings, strict=True))
        steps = [stride for operand, reading in read if reading is _Reading.STRIDED for stride in operand.strides[:2]]
        group = 1 if math.gcd(walk.columns, *steps) % width else width
        layout = layout._replace(group=group, has_planes=walk.planes > 1)
        numbers += divisor(walk.columns // group) + (divisor(walk.rows) if layout.has_planes else ())
        for operand, reading in read:
            if reading in (_Reading.STRIDED, _Reading.PER_ROW):
                unit = group if reading is _Reading.STRIDED else 1
                numbers += [stride // unit for stride in operand.strides[0 if layout.has_planes else 1 : 2]]
    pointers = located if walk.results[1:] else [*walk.results, *inputs]
    buffers, offsets = [each.source for each in pointers], [each.offset * dtype.itemsize for each in pointers]
    blocks = ceil_div(walk.elements, config.threads * config.elements_per_thread)
    return KernelCall(_variant(op, dtype, config, layout), blocks, buffers, numbers, offsets)


def _pieces(walk: Walk) -> Iterator[Walk]:
    """Halve a walk along its slowest axis until each piece fits in a launch, and its indices in 31 bits."""
    if walk.elements <= launching.THREADS_PER_LAUNCH:
        yield walk
        return
    shape = [walk.planes, walk.rows, walk.columns]
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    size, half = shape[axis], shape[axis] // 2
    cut = half - half % VECTOR_BYTES or half  # So that the second piece is aligned if the first is.
    for begin, shape[axis] in ((0, cut), (cut, size - cut)):
        operands, results = (
            tuple(o._replace(offset=o.offset + begin * o.strides[axis]) for o in group)
            for group in (walk.operands, walk.results)
        )
        yield from _pieces(Walk(shape[0], shape[1], shape[2], operands, results))


def _reading(walk: Walk, operand: Operand) -> _Reading:
    shape, dense = (walk.planes, walk.rows, walk.columns), (walk.rows * walk.columns, walk.columns, 1)
    steps = [(own, out) for size, own, out in zip(shape, operand.strides, dense, strict=True) if size > 1]
    if all(own == out for own, out in steps):
        return _Reading.DENSE
    if all(own == 0 for own, _ in steps):
        return _Reading.SINGLE
    return _Reading.STRIDED if operand.strides[2] else _Reading.PER_ROW


def divisor(size: int) -> tuple[int, int, int]:
    """`size`, and a 32-bit multiplier and a shift such that `i * multiplier >> shift` is `i // size` below 2^31."""
    shift = 31 + (size - 1).bit_length()
    return size, ceil_div(1 << shift, size), shift


@functools.lru_cache(maxsize=4096)
def _variant(op: Elementwise, dtype: torch.dtype, config: Config, layout: _Layout) -> Variant:
    inputs = [pointer(f"in{i}", dtype, layout.needs_alignment(r)) for i, r in enumerate(layout.readings)]
    scalars = [Parameter(f"s{i}", "fp32") for i in range(op.program.scalars)]
    axes = ["plane", "row"] if layout.has_planes else ["row"]
    count, block = op.program.tensors, config.threads * config.elements_per_thread
    code = "elementwise" if len(layout.readings) == count else "results"
    numbers: list[Parameter] = []
    lines: list[str] = []
    stores: list[str] = []
    if layout.locates:
        lines.append(f"group = {code}.groups(first, lanes, {layout.group})")
        for index, quotient, rest in [("group", "row", "column"), ("row", "plane", "row")][: len(axes)]:
            names = f"{rest}s", f"{rest}_multiplier", f"{rest}_shift"
            numbers += map(Parameter, names, ("i32", "u32", "u32"))
            lines.append(f"{quotient}, {rest} = {code}.divide({index}, {', '.join(names)})")
    for i, reading in enumerate(layout.readings):
        row = " + ".join(f"{axis} * in{i}_{axis}" for axis in axes)
        place = {
            _Reading.DENSE: " + first + lanes",
            _Reading.SINGLE: "",
            _Reading.STRIDED: f" + (({row} + column) * {layout.group} + lanes % {layout.group})",
            _Reading.PER_ROW: f" + ({row})",
        }[reading]
        if i < count:
            lines.append(f"x{i} = {code}.read(in{i}{place}, {'mask' if place else 'None'})")
        else:
            stores.append(f"tl.store(in{i}{place}, y[{i - count}], mask)")
        if reading in (_Reading.STRIDED, _Reading.PER_ROW):
            numbers += sizes(*(f"in{i}_{axis}" for axis in axes))
    expression = f"expression({', '.join([f'x{i}' for i in range(count)] + [scalar.name for scalar in scalars])})"
    lines += [f"y = {expression}", *stores] if stores else [f"return {expression}"]
    arguments = f"({', '.join(parameter.name for parameter in (*inputs, *scalars, *numbers))},)"
    compute = jit_function("compute", ["arguments", "first", "lanes", "mask"], [f"{arguments} = arguments", *lines])
    kernel = "each_block" if stores else "one_each" if config.elements_per_thread == 1 else "several_each"
    out = [] if stores else [pointer("out", dtype, layout.vectors)]
    parameters = (*out, *inputs, *scalars, *sizes("count"), *numbers)
    call = f"{code}.{kernel}(compute, {arguments}, {'out, ' * len(out)}count, {block})"
    functions = f"{expression_source(op, dtype)}\n\n{compute}"
    return Variant(f"{op.name} {config.strategy}", parameters, call, config.threads, functions, code)
