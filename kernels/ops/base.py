"""`Op`: all that the factory, the backends and the tuner know about an op. A family is a subclass."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from foretune.kernels.config import Shape
from foretune.kernels.errors import DefinitionError, UsageError
from foretune.kernels.ops import tolerance
from foretune.kernels.ops.geometry import Arrangement, Scalars, Tensors
from foretune.kernels.ops.parameters import Call, Options, Parameters, Reference

if TYPE_CHECKING:
    from typing_extensions import Self

Run = Callable[..., Any]
"""Does a call, given an op and the fields of a `Call`, and returns its result or a tuple of them."""
Gradients = Sequence[Tensor | None]
Problems = Iterator[tuple["Op", Shape]]

MAX_TENSORS = 64
"""The most inputs and results, together, that a kernel has."""


class Example(NamedTuple):
    """A call that stands for a problem: the shapes of its dense tensors, and its other arguments."""

    shapes: tuple[Shape, ...]
    scalars: Scalars = ()
    options: Options = ()


@dataclass(eq=False)
class Op(ABC):
    """An op. `reference(*tensors, *scalars, *options)` is torch's way to compute it, in any dtype."""

    name: str
    reference: Reference
    parameters: Parameters
    _: KW_ONLY
    doc: str | None = None
    has_function: bool = True
    """Whether `foretune.NAME` is made from it. Otherwise an argument of another function selects it."""
    backward: Backward | None = None
    """With none, a call that needs a gradient goes to torch."""
    accepts: Callable[..., bool] | None = None
    """Whether the kernel holds for these scalars. If not, torch gives the result or the error."""
    autocasts: bool = True
    """Whether autocast may change the dtype in which the reference computes."""
    variant_of: Op | None = None
    """The op whose calls of one form have this name in files, and whose entries serve where this has none."""
    works_in_place: bool = False
    """Whether a kernel may write its result over an input of the same layout, though the op isn't local."""
    graph_name: str | None = None
    """Its name in `torch.ops.foretune`, if a compiled graph may keep its calls. That takes an op that is one kernel
    in torch too: where eager torch makes several passes, an entry says nothing of the compiler's one."""

    family: ClassVar[str]
    """The template that backends build it from."""
    axes: ClassVar[tuple[str, ...]]
    """What the numbers in a problem's shape mean."""
    default_shapes: ClassVar[tuple[Shape, ...]]
    """What is tuned when no shape is given, in the stored form."""
    filling_shapes: ClassVar[tuple[Shape, ...]] = ()
    """Larger ones, with a tensor of 64M elements each, for devices that the default shapes leave mostly idle."""
    is_local: ClassVar[bool] = False
    """Whether each element of a result depends only on the inputs' elements at the same place.

    A kernel may then work in place, and a NaN in an input hides no other element from a check.
    """
    autocasts_on_cpus: ClassVar[bool] = True
    """False where only a GPU's autocast acts on the reference."""
    is_opaque: ClassVar[bool] = False
    """Whether a compiler only calls torch's kernel for it. Its graphs keep every call that the op `covers`, and the
    result lies as `on_meta` says."""
    weight: ClassVar[int | None] = None
    """Which input a model reads once in a pass, so that it is timed as it comes from memory and not from a cache."""
    has_large_results: ClassVar[bool] = True
    """Whether results have as many elements as inputs, so that a check holds many float64 tensors of that size."""

    def __post_init__(self) -> None:
        self.scalars: Scalars = tuple(self.parameters.scalars.values())
        """What the op is tuned with."""
        self.bind: Callable[..., Call] = self.parameters.forwarding(self.name, Call)
        """Sorts the arguments of a call made with the op's public signature."""

    @classmethod
    def from_torch(cls, function: Reference, name: str = "", scalars: Sequence[str] = (), **fields: Any) -> Self:
        """The op with the parameters, the doc and by default the name of a `function` that computes it in torch.

        Every parameter must be annotated. Those named in `scalars` are tuned at their defaults.
        """
        signature = inspect.signature(function, eval_str=True)
        parameters = Parameters(signature, {each: signature.parameters[each].default for each in scalars})
        reference = parameters.as_reference(function)
        return cls(name or function.__name__, reference, parameters, doc=function.__doc__, **fields)

    # Calls.

    def arguments(self, call: Call) -> tuple[Any, ...]:
        """The inverse of `bind`, less any arguments that must be passed by keyword."""
        return self.parameters.arguments(*call.tensors, *call.scalars, *call.options)[0]

    @abstractmethod
    def arrange(self, tensors: Tensors, options: Options) -> Arrangement | None:
        """How a kernel would do the call, or None to leave its result or its error to torch.

        The tensors are plain, not empty, on one device and pass `takes_dtypes`. Only their shapes and strides count.
        """

    def covers(self, tensors: Tensors, options: Options) -> bool:
        """Whether the op's kernels and backward pass are for the function that torch computes with these options."""
        return True

    def input_dtypes(self, dtype: torch.dtype, count: int) -> tuple[torch.dtype, ...]:
        """What a kernel takes, in a call of `count` tensors whose first is of `dtype`."""
        return (dtype,) * count

    def is_cast(self, device: torch.device) -> bool:
        """Whether autocast is on, and may change a call on `device`."""
        acts = self.autocasts and (device.type != "cpu" or self.autocasts_on_cpus)
        return acts and torch.is_autocast_enabled(device.type)

    def takes_dtypes(self, tensors: Tensors) -> bool:
        """Whether a kernel takes tensors of these dtypes. By default they must be the `input_dtypes`."""
        return tuple([x.dtype for x in tensors]) == self.input_dtypes(tensors[0].dtype, len(tensors))

    def inputs_for(self, out: Any, tensors: Tensors) -> Tensors:
        """The tensors as torch would convert them to compute into `out`."""
        return tensors

    def on_meta(self, call: Call) -> Any:
        """The results of a call on tensors that have no data."""
        return self.reference(*call.tensors, *call.scalars, *call.options)

    def express(self, call: Call) -> Any:
        """The results as expressions, for a call inside another op's definition."""
        raise DefinitionError(f"{self.name} can't be part of an op; use the functions in foretune.math")

    # Problems.

    def stored_shape(self, shape: Shape) -> Shape:
        """The form in which `shape` is a key, or a `UsageError`."""
        if len(shape) != len(self.axes):
            given = "x".join(map(str, shape)) or "()"
            raise UsageError(f"a shape of {self.name} is [{', '.join(self.axes)}], not {given}")
        return shape

    def variant_for(self, tensors: Tensors, options: Options = ()) -> Op:
        """The op by whose name a call that `arrange` covers is looked up and recorded."""
        return self

    def shares_verdict_with(self, name: str) -> bool:
        """Whether the timings in an entry of that op say anything of this one."""
        return True

    def example(self, shape: Shape) -> Example:
        """A call whose problem has the stored shape `shape`. By default every tensor has that shape."""
        return self.example_call(*[shape] * len(self.parameters.tensors), **self.parameters.scalars)

    def example_call(self, /, *args: Any, **kwargs: Any) -> Example:
        """The example with these arguments, where a shape stands for each tensor."""
        call: Any = self.bind(*args, **kwargs)
        return Example(*call[:3])

    def traffic(self, shape: Shape) -> int:
        """How many elements the problem must read and write."""
        example = self.example(shape)
        tensors = tuple(torch.empty(size, device="meta") for size in example.shapes)
        arrangement = self.arrange(tensors, example.options)
        assert arrangement is not None, "an op covers its own example"
        return sum(map(math.prod, [*example.shapes, *(output.shape for output in arrangement.outputs)]))

    def flops(self, shape: Shape) -> int:
        """The arithmetic operations in the problem as it is written, with a function counted as one."""
        return math.prod(shape)

    # Checks of a kernel.

    def answers(self, call: Call) -> list[tolerance.Answers]:
        """What each result of `call` must be. Its tensors may have any layout."""
        return tolerance.as_float32_reduces(self.reference, call)

    def random_inputs(self, shape: Shape, dtype: torch.dtype, generator: torch.Generator) -> Tensors:
        """The tensors of the problem's example, on the CPU. An integer is a position along the problem's last axis."""
        shapes = self.example(shape).shapes
        return tuple(
            torch.randn(size, generator=generator).to(own)
            if own.is_floating_point
            else torch.randint(shape[-1], size, generator=generator)
            for size, own in zip(shapes, self.input_dtypes(dtype, len(shapes)), strict=True)
        )

    def plant_specials(self, tensors: Tensors) -> None:
        """Put NaN and its like at both ends of random inputs."""
        flat = tensors[0].view(-1)
        flat[0], flat[-1] = torch.inf, torch.nan

    def tiled_axes(self, shape: Shape) -> Sequence[int]:
        """The axes along which a kernel's blocks end raggedly. To check a small problem, the first grows."""
        return range(len(shape))

    def axis_to_shorten(self, shape: Shape) -> int:
        """The axis to halve, so that a large problem is quick to check."""
        return shape.index(max(shape))

    def repeats_by_slices(self) -> bool:
        """Whether repeating a problem along its first axis just repeats every result."""
        return True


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
    """What `Backward.layout` said of each operand."""


class NodeAdjustments(NamedTuple):
    """What a node does so that a program can't tell it from torch's graph. Each field has positions."""

    copied_operands: tuple[int, ...] = ()
    """Those that torch doesn't save. A program may overwrite them, so the node gets copies."""
    copied_results: tuple[int, ...] = ()
    """Likewise, and the caller gets copies."""
    constant_results: tuple[int, ...] = ()
    """Those that need no gradient."""
    snapshot_operands: tuple[int, ...] = ()
    """Those that torch saves beside something computed from them, which no edit through `.data` reaches.

    The node saves each for its version check, and reads a snapshot of it.
    """
    snapshot_results: tuple[int, ...] = ()
    """Likewise."""


NO_ADJUSTMENTS = NodeAdjustments()


class LeastSizes(NamedTuple):
    """With no timings on file, the product of a problem's shape from which our kernels repay a node's cost."""

    float32_on_cpus: float = math.inf
    half_on_cpus: float = math.inf
    on_gpus: float = 2**23
    """There a node's cost is the host's, and is hidden only behind a kernel that runs as long."""


class Backward(ABC):
    """A backward pass. Under grad mode, what it returns can be differentiated in its turn.

    A program can tell which tensor a node saved: it may overwrite one, or swap its `.data`, between the passes. So
    each saves what torch's node would, be that an argument, a view of one or an intermediate result.
    """

    results = 1
    """How many tensors the op returns."""
    saves_result = False
    is_known_to_checkpoints = False
    """Whether there is an `as_torchs_op`."""
    least_sizes = LeastSizes(on_gpus=math.inf)
    ops: Sequence[Op] = ()
    """The backward ops that exist for this pass, and are registered with its op."""
    extra_ops: Sequence[Op] = ()
    """Those in `problems` that do work which torch's nodes don't."""

    def least_size(self, is_half: bool, on_cpu: bool) -> float:
        return self.least_sizes[is_half] if on_cpu else self.least_sizes.on_gpus

    def as_torchs_op(self, tensors: Tensors, operands: Tensors) -> tuple[Any, ...] | None:
        """The ATen op, and its arguments, by which a selective checkpoint's policy would know the call."""
        return None

    def operands(self, tensors: Tensors) -> Tensors:
        """The node's inputs, one for each of the call's tensors. Torch differentiates the way from those to these."""
        return tensors

    def adjustments(self, op: Op, tensors: Tensors, options: Options) -> NodeAdjustments:
        """None are needed where `save` keeps just what torch does."""
        return NO_ADJUSTMENTS

    def layout(self, operand: Tensor) -> Any:
        """What the backward pass must know of an operand that may not be saved."""
        return operand.shape

    def intermediates(self, forward: Forward, operands: Tensors) -> Tensors:
        """Further results that the node makes only to save them. Second derivatives flow back through these."""
        return ()

    def save(self, forward: Forward, operands: Tensors, results: Tensors) -> Sequence[Any]:
        """The tensors to keep. `results` are the call's and then the intermediates."""
        return results if self.saves_result else operands

    @abstractmethod
    def gradients(self, forward: Forward, saved: Tensors, *grads: Any) -> Gradients:
        """One for each operand, given one for each result. Any but not all of those may be None."""

    def problems(self, tensors: Tensors, options: Options, result: Tensor, shape: Shape) -> Problems:
        """The calls that the node would make after one of the stored `shape`, with gradients laid out as `result`."""
        return ((op, op.stored_shape(shape)) for op in self.ops)
