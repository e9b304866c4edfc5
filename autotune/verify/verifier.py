"""Inputs for a problem, and the check of a kernel's output against float64."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foretune.autotune.failures import WrongResultError
from foretune.autotune.verify.guarded import Guarded
from foretune.autotune.verify.tolerance import WithinBounds, poison
from foretune.kernels.config import Shape
from foretune.kernels.ops import Call, Op, Options, Scalars
from foretune.kernels.ops.geometry import Output, Tensors

Run = Callable[[Tensors, Scalars, Options, Any], object]
"""`run(tensors, scalars, options, out)`, as `Kernel.call` is."""

# Large problems repeat a block of about this many elements, which spares them a float64 copy.
_BLOCK = 2**17
# What a probe moves for each core or multiprocessor: several of the largest blocks that a kernel has.
_TRAFFIC_PER_UNIT = 2**17
_MOST_TRAFFIC = 2**22
_WIDEST_VECTOR = 16


@dataclass(frozen=True)
class OpCase:
    """A call, and what its outputs must be. Along its first axis, an output may repeat what is `expected`."""

    call: Call
    outputs: tuple[Output, ...]
    expected: list[WithinBounds]

    def check(self, run: Run, offset: int = 0) -> None:
        """Raise a `WrongResultError` unless `run` fills poisoned outputs rightly and writes nothing else.

        `offset` misaligns them by that many elements.
        """
        inputs, scalars, options, *_ = self.call
        outs = tuple(_poisoned(output, inputs[0], offset) for output in self.outputs)
        guarded = Guarded({"tensors": inputs, "out": outs if outs[1:] else outs[0]})
        expected = {("out", index): each for index, each in enumerate(self.expected)}
        copy = guarded.bind(arenas := guarded.copy())
        run(copy["tensors"], scalars, options, copy["out"])
        try:
            ran = guarded.effects(arenas)
            ran.check(expected, inputs=ran.after.keys() - expected.keys())
        except WrongResultError as error:
            raise WrongResultError(f"on shape {list(inputs[0].shape)}, {error}") from None


class Verifier:
    """Checks kernels for one problem. References are computed once, when they are first needed.

    `units` is the device's count of cores or multiprocessors.
    """

    def __init__(
        self, op: Op, dtype: torch.dtype, shape: Shape, device: torch.device, units: int = 2, seed: int = 0
    ) -> None:
        self._shape = shape
        scaled = _scaled_shape(op, shape, min(_TRAFFIC_PER_UNIT * max(units, 2), _MOST_TRAFFIC))
        ragged = tuple((size + 36) | 1 if axis in op.tiled_axes(scaled) else size for axis, size in enumerate(scaled))
        self._wanted = [(ragged, True)]
        if not op.is_local:  # Then a special value hides all the other inputs of its output.
            self._wanted.append((ragged, False))
        if len(shape) > 1:  # Rows of odd length may take other code than the problem's own rows do.
            steps = (math.gcd(size, _WIDEST_VECTOR) for size in shape)
            self._wanted.append(
                (tuple((size // step | 1) * step for size, step in zip(scaled, steps, strict=True)), False)
            )
        self._case = functools.partial(make_case, op, dtype, device=device, seed=seed)
        self._probes: list[OpCase] = []

    @property
    def shapes(self) -> list[Shape]:
        """What `check` runs a kernel on."""
        return [shape for shape, _ in self._wanted]

    def prepare(self) -> None:
        """Compute the references now, so that an error in them isn't taken for a kernel's."""
        self._probes = self._probes or [self._case(shape, special=flag) for shape, flag in self._wanted]

    def check(self, run: Run) -> None:
        """Check on a ragged shape like the problem's, with special values. It takes a few milliseconds."""
        self.prepare()
        for case in self._probes:
            case.check(run)

    def check_in_full(self, run: Run) -> None:
        """Check on the problem's own shape, and on a small one that is ragged along every axis."""
        self._case(self._shape).check(run)
        self._case(tuple(min(size, 64) // 2 * 2 + 3 for size in self._shape)).check(run)


def expect(op: Op, call: Call) -> list[WithinBounds]:
    """What each output of `call` must be. Its tensors may have any layout."""
    return [WithinBounds(*answers) for answers in op.answers(call)]


def random_call(op: Op, dtype: torch.dtype, shape: Shape, device: torch.device, seed: int = 0) -> Call:
    """Dense, normally distributed inputs for the problem with the stored shape `shape`."""
    return _repeated(op, _draw(op, dtype, _block_shape(op, shape), device, seed), shape)


def memory_needed(op: Op, dtype: torch.dtype, shape: Shape) -> int:
    """About how many bytes it takes to hold the problem's tensors and to check it in full."""
    float64_copies = 12 if op.has_large_results else 2
    return 3 * op.traffic(shape) * dtype.itemsize + 8 * float64_copies * op.traffic(_block_shape(op, shape))


def make_case(
    op: Op, dtype: torch.dtype, shape: Shape, device: torch.device, seed: int = 0, special: bool = False
) -> OpCase:
    """A case for the stored shape `shape`. With `special`, NaN and its like are at both ends of the input."""
    block = _draw(op, dtype, shape if special else _block_shape(op, shape), device, seed)
    if special:
        op.plant_specials(block.tensors)
    call = _repeated(op, block, shape)
    arrangement = op.arrange(call.tensors, call.options)
    assert arrangement is not None, "an op covers its own examples"
    return OpCase(call, arrangement.outputs, expect(op, block))


def _draw(op: Op, dtype: torch.dtype, shape: Shape, device: torch.device, seed: int) -> Call:
    example = op.example(shape)
    tensors = op.random_inputs(shape, dtype, torch.Generator().manual_seed(seed))
    return Call(tuple(x.to(device) for x in tensors), example.scalars, example.options)


def _poisoned(output: Output, first: Tensor, offset: int) -> Tensor:
    dtype = output.dtype or first.dtype
    return first.new_full((offset + math.prod(output.shape),), poison(dtype), dtype=dtype)[offset:].view(output.shape)


def _block_shape(op: Op, shape: Shape) -> Shape:
    """The first slices of `shape`, where the op computes them independently of the rest."""
    if not op.repeats_by_slices():
        return shape
    per_slice = op.traffic((2, *shape[1:])) - op.traffic((1, *shape[1:]))
    # An odd period lines up with no block of a kernel's, so a block in the wrong place shows.
    return (min(shape[0], max(2 * _BLOCK // per_slice, 6) | 1), *shape[1:])


def _repeated(op: Op, block: Call, shape: Shape) -> Call:
    def repeat(tensor: Tensor, size: Shape) -> Tensor:
        if tensor.shape == size:
            return tensor
        whole = tensor.new_empty(size)
        for piece in whole.split(len(tensor)):
            piece.copy_(tensor[: len(piece)])
        return whole

    return block._replace(tensors=tuple(map(repeat, block.tensors, op.example(shape).shapes)))


def _scaled_shape(op: Op, shape: Shape, traffic: int) -> Shape:
    """`shape`, scaled along its long axes to about `traffic` elements."""
    sizes = list(shape)
    while op.traffic(tuple(sizes)) > 2 * traffic:
        sizes[op.axis_to_shorten(tuple(sizes))] //= 2
    growing = op.tiled_axes(tuple(sizes))[0]
    while op.traffic(tuple(sizes)) < traffic:
        sizes[growing] *= 2
    return tuple(sizes)
