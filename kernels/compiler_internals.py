"""Every private name that we use from torch's compiler, but for Inductor's. Each is imported when first needed."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import SymInt
from torch.utils import _pytree as pytree

_INDUCTOR = "torch._inductor.compile_fx"
_ZEROS = ("zeros", "zeros_like", "new_zeros")
_stamp: ContextVar[Callable[[Any], None] | None] = ContextVar("foretune.stamp", default=None)


@dataclass
class TracedLaunch:
    """A Triton kernel's launch. Under Dynamo its arguments are variables, and under `wrap_triton` `frame` is None."""

    tracer: Any
    variable: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    frame: Any
    stamp: Callable[[Any], None] | None = None
    """Gets the kernel, and each copy of it that torch makes to apply its heuristics and options."""

    @property
    def kernel(self) -> Any:
        return self.variable.kernel

    def values(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of the kernel's `run`, as constants, fake tensors and symbolic numbers."""
        value_of = _value_of if self.frame else lambda value: value
        kwargs = {name: value_of(value) for name, value in (self.kwargs | {"grid": self.variable.grid}).items()}
        return tuple(map(value_of, self.args)), kwargs | {"warmup": False}

    def replace_kernel(self, kernel: Any) -> None:
        self.variable = type(self.variable)(kernel, None, self.variable.grid)

    def break_graph(self, cause: str) -> None:
        self.tracer.raise_unsupported(cause)

    def is_new_zeros(self, argument: Any) -> bool:
        """Whether the graph is known to have just made this tensor, full of zeros."""
        node = argument.realize().as_proxy().node if self.frame else None
        is_made = node and node.op != "placeholder" and not node.users
        return bool(node and is_made and getattr(node.target, "__name__", node.target) in _ZEROS)

    def call_first(self, op: Any, argument: Any, text: str, arguments: list[Any]) -> None:
        """Add `op(argument, text, arguments)` to the graph, before the launch."""
        if self.frame is None:
            op(argument, text, arguments)
            return
        from torch._dynamo.variables import ConstantVariable, ListVariable, TorchInGraphFunctionVariable

        variables = [argument, ConstantVariable.create(text), ListVariable(arguments)]
        TorchInGraphFunctionVariable(op).call_function(self.frame, variables, {})


@functools.cache
def edit_triton_launches(edit: Callable[[TracedLaunch], None]) -> bool:
    """From now on `edit` gets each launch before torch traces it. False if this torch has no such place."""
    try:
        from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier

        torchs = TritonHOPifier.call_triton_kernel
    except (ImportError, AttributeError):
        return False

    def call_triton_kernel(tracer: Any, variable: Any, args: Any, kwargs: Any, frame: Any) -> Any:
        traced, outer = TracedLaunch(tracer, variable, args, kwargs, frame), _stamp.get()
        if variable.grid is not None and outer is None:
            edit(traced)
        if stamp := outer or traced.stamp:
            stamp(traced.kernel)
        token = _stamp.set(stamp)
        try:
            return torchs(tracer, traced.variable, args, traced.kwargs, frame)
        finally:
            _stamp.reset(token)

    TritonHOPifier.call_triton_kernel = call_triton_kernel  # type: ignore[method-assign, assignment]
    return True


def when_inductor_is_imported(action: Callable[[], object]) -> None:
    """Importing it takes seconds, so that is left to the program."""

    def find_spec(name: str, *where: Any) -> Any:
        if name != _INDUCTOR:
            return None
        sys.meta_path.remove(finder)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), action())
        return spec

    finder: Any = SimpleNamespace(find_spec=find_spec)
    if _INDUCTOR in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)


def before_inductor_compiles(action: Callable[[], object]) -> None:
    module: Any = sys.modules[_INDUCTOR]
    torchs = module.compile_fx
    module.compile_fx = functools.wraps(torchs)(lambda *args, **kwargs: (action(), torchs(*args, **kwargs))[1])


def _value_of(variable: Any) -> Any:
    variable = variable.realize()
    if hasattr(variable, "get_tensor"):  # A tensor descriptor.
        return SimpleNamespace(base=_value_of(variable.get_tensor()))
    if "proxy" in vars(variable):
        return variable.proxy.node.meta["example_value"]
    if isinstance(vars(variable).get("items"), list):
        return tuple(map(_value_of, variable.items))
    return variable.as_python_constant() if variable.is_python_constant() else variable


class Symbols:
    """The symbols in some sizes of a dynamic graph. `traced` is None for one that depends on a tensor's values."""

    def __init__(self, sizes: Iterable[SymInt]) -> None:
        self._environments = {symbol: size.node.shape_env for size in sizes for symbol in size.node.expr.free_symbols}
        self.traced: dict[Any, int | None] = {}
        for symbol, shapes in sorted(self._environments.items(), key=lambda pair: str(pair[0])):
            known = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
            self.traced[symbol] = int(known[symbol]) if symbol in known else None

    def guard(self, symbol: Any, condition: Any) -> None:
        self._environments[symbol].evaluate_expr(condition)


def evaluate(size: SymInt, values: Mapping[Any, int]) -> int:
    """`size`, with `values` in place of its symbols."""
    return int(size.node.expr.xreplace(values))


def is_exporting() -> bool:
    """Dynamo calls this and doesn't trace it, since in torch 2.11 a traced `is_exporting` is always true."""
    return torch.compiler.is_exporting()


vars(is_exporting)["_dynamo_marked_constant"] = True


def always_holds(condition: Any) -> bool:
    """Whether it holds wherever the graph runs. That may add a guard, except in an export, which may get none."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    return statically_known_true(condition) if is_exporting() else guard_or_false(condition)


def as_constant(value: Any) -> Any:
    """`value`, with a guard on it if it is a dynamic number."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if type(value) in (tuple, list, torch.Size):
        return type(value)([as_constant(item) for item in value])
    return guard_scalar(value) if type(value) in (int, float, bool, SymInt, torch.SymFloat, torch.SymBool) else value


taken_out: list[Any] = []


def take_out(value: Any) -> None:
    """While Dynamo traces this, it adds the real `value` to `taken_out`, or a stand-in if the graph makes that."""
    from torch._dynamo.comptime import comptime

    comptime(_take_out)


def _take_out(context: Any) -> None:
    variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if variable.is_python_constant():
        taken_out.append(variable.as_python_constant())
    else:
        taken_out.append(variable.value if variable.source and hasattr(variable, "value") else _MadeInGraph())


class _MadeInGraph:
    def __deepcopy__(self, memo: Any) -> None:
        raise TypeError("an object that a compiled function makes exists only while that is traced")


def flattened_tree(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and an outline of those that is a constant to the compiler."""
    return pytree.tree_leaves(tree), pytree.tree_map(lambda leaf: 0, tree)


def rebuilt_tree(leaves: list[Any], outline: Any) -> Any:
    return pytree.tree_unflatten(leaves, pytree.tree_structure(outline))


def keep_in_graph(truth: torch.Tensor) -> None:
    """Assert it, so that no compiler drops the op that made it."""
    torch._assert_async(truth, "an op of Foretune's failed")


def allow_another_compile() -> None:
    torch._dynamo.config.recompile_limit += 1
