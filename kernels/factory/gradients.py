"""Each kind of op's backward pass: what its node is given, what it saves, and which calls give the gradients.

A program can tell which tensor a node saved: it may overwrite one, or swap its `.data`, between the passes. So
each rule saves what torch's node would, be that an argument, a view of one or an intermediate result.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels import modes
from foretune.kernels.config import Shape
from foretune.kernels.factory.gradient_layouts import as_torch_lays_out, is_column_major, lay_out
from foretune.kernels.ops import Op, Options, Scalars, fused, matmul, reductions
from foretune.kernels.ops.backward import BACKWARDS, Backward, Partial
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.ops.pointwise import Biased, Elementwise, Gated
from foretune.kernels.torch_internals import is_saving_hooked

Run = Callable[[Op, Tensors, Scalars, Options], Tensor]
Gradients = Sequence[Tensor | None]
Problems = Iterator[tuple[Op, Shape]]


class Forward(NamedTuple):
    """What a backward pass knows of its forward call, besides the saved tensors."""

    op: Op
    scalars: Scalars
    options: Options
    run: Run
    """Does the backward pass's calls."""
    needs: Sequence[bool]
    """Which operands need a gradient."""
    layouts: Sequence[Any]
    """What `Rule.layout` said of each operand."""


class Rule(ABC):
    """A backward pass. Under grad mode, what it returns can be differentiated in its turn."""

    saves_result = False

    def operands(self, tensors: Tensors) -> Tensors:
        """The node's inputs, one for each of the call's tensors. Torch differentiates the way from those to these."""
        return tensors

    def layout(self, operand: Tensor) -> Any:
        """What the backward pass must know of an operand that may not be saved."""
        return operand.shape

    def intermediates(self, forward: Forward, operands: Tensors) -> Tensors:
        """Further results that the node makes only to save them. Second derivatives flow back through these."""
        return ()

    @abstractmethod
    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        """The tensors to keep. `results` are the call's and then the intermediates."""

    @abstractmethod
    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        """One for each operand, given one for each result. Any but not all of those may be None."""

    def problems(self, tensors: Tensors, result: Tensor, shape: Shape) -> Problems:
        """The calls that the node would make for a call of the stored `shape`, with a gradient laid out as `result`."""
        yield from ()


@functools.cache
def rule_of(op: Op) -> Rule | None:
    """The op's backward pass. A backward op has none, and leaves its own gradients to torch."""
    if isinstance(op, Biased):
        return _BiasAdd(op.activation)
    if isinstance(op, Elementwise):
        backward = BACKWARDS.get(op)
        if backward is None:
            return None
        return _Gated(backward) if isinstance(op, Gated) else _Activation(op) if op.vetted else _Expression(op)
    if isinstance(op, matmul.Matmul):
        return _Linear(op)
    return _Sum() if op is reductions.total else _Amax() if op is reductions.amax else None


class _Activation(Rule):
    """An op that is one node in torch too, and saves its input or its result."""

    def __init__(self, op: Elementwise) -> None:
        partial = BACKWARDS[op].partials[0]
        assert partial is not None
        self._op, self._partial, self.saves_result = op, partial, BACKWARDS[op].reads_result

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return results if self.saves_result else operands

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        if torch.is_grad_enabled() and not self.saves_result:
            return _by_reference(forward, grads[0], saved)
        result = _evaluate(self._partial, forward.run, grads[0], saved, forward.scalars)
        return [as_torch_lays_out(result, self._partial.op, grads[0], saved[0])]

    def problems(self, tensors: Tensors, result: Tensor, shape: Shape) -> Problems:
        return _problems_of([self._partial], result)


class _BiasAdd(Rule):
    """Torch's add saves nothing, so neither argument is saved: an activation that reads its input gets their sum."""

    def __init__(self, activation: Elementwise | None) -> None:
        self._activation, self._rule = activation, _Activation(activation) if activation else None
        self.saves_result = bool(self._rule and self._rule.saves_result)

    def intermediates(self, forward: Forward, operands: Tensors) -> Tensors:
        if self._rule is None or self.saves_result:
            return ()
        # A strict program that never runs a backward pass has had no reason to tune this.
        with modes.mode("tuned") if modes.current_mode() == "strict" else contextlib.nullcontext():
            return (forward.run(fused.BIAS_ADDS[None], operands, (), ()),)

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return results[-1:] if self._rule else ()

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        grad = grads[0]
        if self._activation is not None and self._rule is not None and grad is not None:
            inner = Forward(self._activation, self._activation.scalars, (), forward.run, (True,), ())
            (grad,) = self._rule.gradients(inner, saved, grad)
        if len(grads) == 2 and grads[1] is not None:
            grad = grads[1] if grad is None else grad + grads[1]
        return [_sum_to(grad, forward, index) if needed else None for index, needed in enumerate(forward.needs)]

    def problems(self, tensors: Tensors, result: Tensor, shape: Shape) -> Problems:
        if self._rule is not None:
            yield from [] if self.saves_result else [(fused.BIAS_ADDS[None], shape)]
            yield from self._rule.problems(tensors, result, shape)
        yield from _sums_to([x for x in tensors if x.requires_grad], result)


class _Gated(Rule):
    def __init__(self, backward: Backward) -> None:
        self._partials = [partial for partial in backward.partials if partial]

    def operands(self, tensors: Tensors) -> Tensors:
        # Torch saves views of the two halves.
        return (tensors[0][...],)

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return operands

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        if torch.is_grad_enabled():
            return _by_reference(forward, grads[0], saved)
        halves = saved[0].chunk(2, -1)
        parts = [_evaluate(partial, forward.run, grads[0], halves, ()) for partial in self._partials]
        return [torch.cat(parts, -1).contiguous()]

    def problems(self, tensors: Tensors, result: Tensor, shape: Shape) -> Problems:
        return _problems_of(self._partials, result)


class _Expression(Rule):
    """A user's op. In torch it is many nodes, and which of them hold an argument itself isn't known here.

    So each argument is saved with a second handle on its memory. If the two have parted by the backward pass, the
    argument's `.data` was swapped, and the reference is put through the same swap.
    """

    def __init__(self, op: Elementwise) -> None:
        self._partials = BACKWARDS[op].partials
        self._reads_inputs = any(partial and partial.reads for partial in self._partials)
        # A reference of the user's own may give zeros where the expression has no slope, as `torch.sign` does.
        self._is_connected = [partial is not None or op.autocasts for partial in self._partials]

    def operands(self, tensors: Tensors) -> Tensors:
        return tuple(x if is_on else x.detach() for x, is_on in zip(tensors, self._is_connected, strict=True))

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        if not self._reads_inputs:
            return ()
        # What a hook gives back is a new tensor in any case.
        return operands if is_saving_hooked() else (*operands, *[x.detach() for x in operands])

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        now, earlier = saved[: len(self._partials)], saved[len(self._partials) :]
        if earlier and not is_dynamo_compiling() and not all(map(_is_same_memory, now, earlier)):
            return _by_reference(forward, grads[0], now, earlier)
        if now and torch.is_grad_enabled():
            return _by_reference(forward, grads[0], now)
        full: dict[str, Tensor] = {}
        gradients: list[Tensor | None] = [None] * len(self._partials)
        for index, partial in enumerate(self._partials):
            if partial is not None and forward.needs[index]:
                name = "" if partial.op is None else partial.op.name
                if name not in full:
                    full[name] = _evaluate(partial, forward.run, grads[0], now, forward.scalars)
                gradients[index] = _sum_to(full[name], forward, index)
        return gradients

    def problems(self, tensors: Tensors, result: Tensor, shape: Shape) -> Problems:
        wanted = [
            (x, partial) for x, partial in zip(tensors, self._partials, strict=True) if partial and x.requires_grad
        ]
        yield from _problems_of([partial for _, partial in wanted], result)
        yield from _sums_to([x for x, _ in wanted], result)


class _Sum(Rule):
    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return ()

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        shape = forward.layouts[0]
        return [_with_reduced_axes(grads[0], forward.options, len(shape)).expand(shape)]


class _Amax(Rule):
    saves_result = True

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        return operands[0], results[0]

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        (x, result), options = saved, forward.options
        # Equal maxima share the gradient evenly.
        is_maximum = _with_reduced_axes(result, options, x.dim()) == x
        count = is_maximum.sum(_axes(options, x.dim()), True)
        return [_with_reduced_axes(grads[0], options, x.dim()) / count * is_maximum]


class _Linear(Rule):
    """The node stands for torch's `addmm` or `mm`, and gets the same two matrices: [m, k] and [k, n]."""

    def __init__(self, op: matmul.Matmul) -> None:
        self._matrices = op.matrices

    def operands(self, tensors: Tensors) -> Tensors:
        return *self._matrices(tensors[0], tensors[1]), *tensors[2:]

    def layout(self, operand: Tensor) -> Any:
        return operand.shape, is_column_major(operand)

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        saved = operands[0] if forward.needs[1] else None, operands[1] if forward.needs[0] else None
        # `mm` saves its second matrix first, and a checkpoint pairs the tensors of its two runs by their order.
        return saved if len(operands) == 3 else saved[::-1]

    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        needs, run = forward.needs, forward.run
        left, right = saved if len(needs) == 3 else saved[::-1]
        grad = matmul.as_rows(grads[0])
        gradients: list[Tensor | None] = [None] * len(needs)
        if needs[0]:
            # Making a view checks the storage, and so gives torch's error for a weight that is still released.
            gradients[0] = lay_out(run(matmul.linear, (grad, right.t().t()), (), ()), forward.layouts[0][1])
        if needs[1]:
            # Always as [n, k], whichever way the weight lies, since that is the problem that files have entries for.
            gradients[1] = lay_out(run(matmul.linear, (grad.t(), left.t()), (), ()).t(), forward.layouts[1][1])
        if len(needs) == 3 and needs[2]:
            gradients[2] = grads[0] if is_dynamo_compiling() else _summed(grads[0], forward.layouts[2][0], run)
        return gradients

    def problems(self, tensors: Tensors, result: Tensor, shape: Shape) -> Problems:
        m, k, n = shape
        products = zip(tensors, [(m, n, k), (n, m, k)], strict=False)
        yield from [(matmul.linear, product) for x, product in products if x.requires_grad]
        yield from _sums_to([bias for bias in tensors[2:] if bias.requires_grad], result)


def _problems_of(partials: Sequence[Partial], result: Tensor) -> Problems:
    return ((op, (result.numel(),)) for op in dict.fromkeys(partial.op for partial in partials) if op)


def _sums_to(tensors: Sequence[Tensor], result: Tensor) -> Problems:
    for x in tensors:
        options = _spread_axes(x.shape, result.dim()), False
        if x.shape != result.shape and (arrangement := reductions.total.arrange((result,), options)):
            yield reductions.total, arrangement.shape


def _evaluate(partial: Partial, run: Run, grad: Tensor, operands: Tensors, scalars: Scalars) -> Tensor:
    if partial.op is None:
        return grad
    return run(partial.op, (grad, *[operands[index] for index in partial.reads]), scalars, ())


def _is_same_memory(x: Tensor, other: Tensor) -> bool:
    return x.dtype == other.dtype and x.device == other.device and x.is_set_to(other)


def _by_reference(forward: Forward, grad: Tensor, tensors: Tensors, earlier: Tensors = ()) -> Gradients:
    """Torch's own gradients, with their graph under grad mode. `earlier` is what the tensors held before a swap."""
    has_graph = torch.is_grad_enabled()
    # New handles keep apart the gradients of a tensor that is passed twice, or of one input computed from another.
    inputs = [x.view_as(x) if has_graph else x.detach() for x in tensors]
    for x, held, needed in zip(inputs, earlier, forward.needs, strict=False):
        x.data = held
        if needed and not has_graph:
            x.requires_grad_()
    # The forward call wasn't cast, wherever the backward pass is started from.
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        result = forward.op.reference(*inputs, *forward.scalars)
    if not result.requires_grad:
        return [None] * len(inputs)
    wanted = [torch.autograd.graph.get_gradient_edge(x) for x, on in zip(inputs, forward.needs, strict=True) if on]
    for x, holds in zip(inputs, tensors if earlier else (), strict=False):
        x.data = holds
    found = iter(torch.autograd.grad(result, wanted, grad, create_graph=has_graph, allow_unused=True))
    return [next(found) if needed else None for needed in forward.needs]


def _sum_to(grad: Tensor, forward: Forward, index: int) -> Tensor:
    """Undo the broadcasting of an operand. Compiled autograd does that itself, with no guard on the shape."""
    return grad if is_dynamo_compiling() else _summed(grad, forward.layouts[index], forward.run)


def _summed(grad: Tensor, shape: Shape, run: Run) -> Tensor:
    if grad.shape == shape:
        return grad
    total = run(reductions.total, (grad,), (), (_spread_axes(shape, grad.dim()), False))
    return total.reshape(shape) if 1 in shape else total


def _spread_axes(shape: Shape, rank: int) -> tuple[int, ...]:
    """The axes along which `shape` is repeated when it is broadcast to `rank` axes."""
    extra = rank - len(shape)
    return *range(extra), *[axis for axis, size in enumerate(shape, extra) if size == 1]


def _axes(options: Options, rank: int) -> list[int]:
    named = (options[0],) if isinstance(options[0], int) else options[0] or range(rank)
    return sorted(axis % rank for axis in named) if rank else []


def _with_reduced_axes(result: Tensor, options: Options, rank: int) -> Tensor:
    for axis in _axes(options, rank) if result.dim() < rank else ():
        result = result.unsqueeze(axis)
    return result
