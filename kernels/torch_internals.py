"""All that the call path uses of torch's private API.

A name that only buys speed has a public fallback. If any other is gone, every call goes to torch, with one warning.
"""

import contextlib
import contextvars
import functools
import linecache
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from foretune.kernels.config import Shape
from foretune.kernels.errors import warn_once

AFunction = TypeVar("AFunction", bound=Callable[..., Any])

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

ENGINE_FRAME, MODULE_FRAME = "_engine_run_backward", "_call_impl"
"""The functions that are on the Python stack during a backward pass, and during a module's call."""

replaces_torch = contextvars.ContextVar[bool | None]("foretune.replaces_torch", default=None)
"""Whether those of torch's kernels that we have taken over are to run ours. With None, the program's patching says."""

_GUESSED_SIZE = 256

_needed: dict[str, bool] = {}
"""Each name that we can't do without, and whether this torch has it."""


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return None


def _need(name: str) -> Any:
    """What `module:attribute` names, or else a function that does nothing."""
    found = _find(name)
    _needed[name] = found is not None
    return (lambda *arguments: None) if found is None else found


# What torch.compile's own generated code calls. Reaching it doesn't import the compiler.
_guards: Any = _find("torch._C:_dynamo.guards")
_set_strategy = _find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("torch._C:_dynamo.eval_frame._FrameAction.SKIP")

_keeps_graph = _find("torch._C:_autograd._get_current_graph_task_keep_graph")

_DeviceContext = _need("torch.utils._device:DeviceContext")
_function_mode_at = _need("torch._C:_get_function_stack_at")
_dispatch_mode_at = _need("torch._C:_get_dispatch_stack_at")
_is_zero_tensor = _need("torch:Tensor._is_zerotensor")
_is_functional = _need("torch:_is_functional_tensor")
_is_wrapped = _need("torch._C:_functorch.is_functorch_wrapped_tensor")
_is_legacy_batched = _need("torch._C:_functorch.is_legacy_batchedtensor")
_are_transforms_on = _need("torch._C:_are_functorch_transforms_active")
_is_key_on = _need("torch._C:_dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _need("torch._C:DispatchKey.PreDispatch")
_TensorGuards = _need("torch._C:_dynamo.guards.TensorGuards")
_saving_hooks = _need("torch._C:_autograd._top_saved_tensors_default_hooks")
_will_engine_run = _need("torch._C:_will_engine_execute_node")
_tracing_state, _set_tracing_state = _need("torch._C:_get_tracing_state"), _need("torch._C:_set_tracing_state")
_without_transforms, _without_autocast = _need("torch._C:_DisableFuncTorch"), _need("torch._C:_DisableAutocast")
# These are read where they are used.
_need("torch.autograd.forward_ad:_current_level")
_need("torch:Tensor._base")

NATIVE_LIBRARY = torch._C.__file__
"""The file through which torch has loaded its OpenMP runtime."""

data_ptr: Callable[[Tensor], int] = _need("torch._C:TensorBase.data_ptr")
"""A tensor's address, whatever a program has put in the place of the method."""

empty_strided_cuda: Callable[..., Tensor] | None = getattr(_guards, "_empty_strided_cuda", None)
"""Allocates on the current GPU, without torch's argument parser and dispatcher."""

forward_mode: Any = forward_ad
"""`forward_mode._current_level` is -1 unless tensors may be carrying tangents."""

dispatch_modes: Callable[[], int] = _need("torch._C:_len_torch_dispatch_stack")
"""How many dispatch modes are on. Ask at every call: a guard doesn't notice those of make_fx and fake tensors."""

function_modes: Callable[[], int] = _need("torch._C:_len_torch_function_stack")
"""How many `TorchFunctionMode`s are on."""

is_tracing: Callable[[], bool] = _need("torch._C:_is_tracing")
"""Whether `torch.jit.trace` is on."""

is_any_autocast_on: Callable[[], bool] = _need("torch._C:_is_any_autocast_enabled")

running_node: Callable[[], Any] = _need("torch._C:_current_autograd_node")
"""The autograd node that this thread is running, or None."""

below_autograd: Callable[[], Any] = _need("torch._C:_AutoDispatchBelowAutograd")
"""Gives a context in which a registered op's call skips its autograd kernel."""

keys_after: Callable[[Any], Any] = _need("torch._C:_dispatch_keyset_full_after")
"""The set of dispatch keys that follow this one."""

assert_on_device: Callable[[Tensor, str], None] = _need("torch:_assert_async")
"""Fails as torch's own device-side asserts do, and doesn't make the host wait."""

_GONE = ", ".join(name.replace(":", ".") for name, is_there in _needed.items() if not is_there)


def _is_unsupported() -> bool:
    """Whether this torch lacks a name that we need. It warns at a call, since a warning may be made an error."""
    if _GONE and not is_dynamo_compiling():
        warn_once(f"torch {torch.__version__} has no {_GONE}, so every call goes to torch; try a newer Foretune")
    return bool(_GONE)


if _GONE:
    # Every call asks these first, and goes to torch as it would under a mode.
    forward_mode, dispatch_modes, function_modes = SimpleNamespace(_current_level=-1), _is_unsupported, _is_unsupported


def is_rewritten() -> bool:
    """Whether a function mode may change what torch's functions do. A default device's changes only factories."""
    if _is_unsupported():
        return True
    modes = [_function_mode_at(index) for index in range(function_modes())]
    return not all(isinstance(mode, _DeviceContext) for mode in modes)


def is_strided(x: Any) -> bool:
    """Whether `x` is a tensor of a plain type that has sizes and strides."""
    return type(x) in PLAIN_TYPES and x.layout == torch.strided and not x.is_nested


def is_plain(x: Tensor) -> bool:
    """Whether a tensor of a plain type is just the numbers that its address and strides lead to."""
    if x.layout != torch.strided or x.is_nested or x.is_neg() or _is_zero_tensor(x):
        return False
    return not (_is_functional(x) or _is_wrapped(x) or _is_legacy_batched(x) or any(getattr(x, "names", ())))


def is_batched(grad: Tensor) -> bool:
    """Whether this is a batch of gradients, as `is_grads_batched=True` and a vectorized jacobian make."""
    return not is_dynamo_compiling() and bool(_is_legacy_batched(grad))


def is_intercepted() -> bool:
    """Whether a tracer, a transform such as vmap, or a dispatch mode needs to see this thread's ops."""
    return bool(dispatch_modes() or is_tracing() or _are_transforms_on() or _is_key_on(_PRE_DISPATCH))


def is_transformed() -> bool:
    """Whether tensors may carry tangents, or a `torch.func` transform may be on."""
    return bool(_is_unsupported() or forward_mode._current_level >= 0 or _are_transforms_on())


@contextlib.contextmanager
def torchs_own_kernels() -> Iterator[None]:
    """Have this block's calls of torch run torch's kernels, however the program is patched."""
    token = replaces_torch.set(False)
    try:
        yield
    finally:
        replaces_torch.reset(token)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Hide this block's ops from us, and from the thread's modes, such as a default device."""
    # Asking torch to lift dispatch modes imports much of the compiler, even where there are none.
    lift = _find("torch.utils._python_dispatch:_disable_current_modes") if is_intercepted() else contextlib.nullcontext
    with lift(), _find("torch._C:DisableTorchFunction")(), torchs_own_kernels():
        yield


def leave_graph_pool(index: int, pool: Any) -> None:
    """Tell a GPU's allocator that a broken capture is over, which older versions of torch leave undone."""
    with contextlib.suppress(RuntimeError, TypeError):
        _find("torch._C:_cuda_endAllocateToPool")(index, pool)
        _find("torch._C:_cuda_releasePool")(index, pool)


@contextlib.contextmanager
def as_in_a_new_thread() -> Iterator[None]:
    """Run a probe under none of the caller's modes, tracers and transforms. A real thread can't always be started."""
    if _GONE:
        yield
        return
    tracing = _tracing_state()
    _set_tracing_state(None)
    try:
        with without_modes(), _without_transforms(), _without_autocast(), torch.inference_mode(False):
            yield
    finally:
        _set_tracing_state(tracing)


def is_last_backward_pass() -> bool:
    """Whether the running node's saved tensors are freed once it has run."""
    return _keeps_graph is not None and not _keeps_graph()


def is_saving_hooked() -> bool:
    """Whether hooks on saved tensors are on, as they are inside a checkpoint."""
    return _saving_hooks(True) is not None


def viewed_tensor(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or else `x`."""
    return x if x._base is None else x._base


def wanted_gradients(node: Any, needs: Sequence[bool]) -> Sequence[bool]:
    """Those of a running node's `needs` that this backward pass has a use for: `inputs=` may name only some."""
    if sum(needs) < 2 or running_node() is not node:
        return needs
    return [needed and _will_run(edge[0]) for needed, edge in zip(needs, node.next_functions, strict=True)]


def bare_apply(function: Any) -> Callable[..., Any]:
    """A `Function`'s `apply`, without the Python that prepares for `torch.func`, for calls never under that."""
    apply: Callable[..., Any] = getattr(super(torch.autograd.Function, function), "apply", function.apply)
    return apply


def _will_run(node: Any) -> bool:
    try:
        return bool(_will_engine_run(node))
    except RuntimeError:  # It refuses to answer for just those leaves that `torch.autograd.grad` is to return.
        return True


@contextlib.contextmanager
def shown_to_checkpoints_as(op: Any, *arguments: Tensor) -> Iterator[None]:
    """Have the policies of selective checkpoints judge a registered op of ours as if it were this call of torch's."""

    def ask(policy: Callable[..., Any], context: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = getattr(asked, "namespace", None) == "foretune"
        return policy(context, op, *arguments) if is_ours else policy(context, asked, *args, **kwargs)

    modes: list[Any] = [_dispatch_mode_at(index) for index in range(dispatch_modes())]
    policies = [(mode, mode.policy_fn) for mode in modes if hasattr(mode, "policy_fn")]
    try:
        for mode, policy in policies:
            mode.policy_fn = functools.partial(ask, policy)
        yield
    finally:
        for mode, policy in policies:
            mode.policy_fn = policy


def wrap_recomputations(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on, each non-reentrant checkpoint passes the function that will recompute it through `wrap`."""
    if frame := _find("torch.utils.checkpoint:_CheckpointFrame"):
        init = frame.__init__
        frame.__init__ = lambda self, recompute_fn, *args, **kwargs: init(self, wrap(recompute_fn), *args, **kwargs)


def hide_cpu_kernels(names: Sequence[str]) -> None:
    """Have torch's tracers decompose these composite ops as before. They keep an op whole if it has a CPU kernel."""

    def has_torchs_kernel(name: str, key: Any) -> bool:
        return not (name in names and key in ("CPU", torch.DispatchKey.CPU)) and has_kernel(name, key)

    if has_kernel := _find("torch._C:_dispatch_has_kernel_for_dispatch_key"):
        vars(torch._C)["_dispatch_has_kernel_for_dispatch_key"] = has_torchs_kernel


def bypass_dispatcher(overload: Any, kernel: Callable[..., Any]) -> None:
    """Have calls of a registered op from Python go straight to its CPU `kernel`, unless something is watching them."""

    @never_compiled_alone
    def call(*args: Any, **kwargs: Any) -> Any:
        is_direct = args and type(args[0]) is Tensor and args[0].is_cpu and not (dispatch_modes() or function_modes())
        return (kernel if is_direct else dispatch)(*args, **kwargs)

    dispatch: Any = getattr(overload, "_op", None)
    if dispatch:
        overload._op = call


def constant_when_compiled(function: AFunction) -> AFunction:
    """What `torch.compiler.assume_constant_result` does, without importing the compiler, which takes seconds."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def guarded_answers(answer: Callable[[str], object]) -> object:
    """An object whose attribute `question` is `answer(question)`, where a question is a tuple's `repr` with no dot.

    `torch.compile` doesn't trace `answer`. It takes the result as a constant, and asks again before each use of the
    graph, since that is how it guards any attribute of a Python module.
    """

    @never_compiled_alone
    def attribute(name: str) -> object:
        if not name.startswith("("):
            raise AttributeError(name)
        return answer(name)

    module = ModuleType("foretune_answers")
    vars(module)["__getattr__"] = attribute
    return module


def traced_layouts(tensors: Sequence[Tensor]) -> tuple[list[tuple[Shape, Shape]], bool]:
    """Each tensor's sizes and strides in the call being traced, and whether any is dynamic. It adds no guard."""
    layouts, is_dynamic = [], False
    for x in tensors:
        numbers = (*x.shape, *x.stride())
        if not torch.fx.experimental.symbolic_shapes.has_static_value(sum(numbers)):
            numbers, is_dynamic = tuple([_hint(number) for number in numbers]), True
        layouts.append((numbers[: x.dim()], numbers[x.dim() :]))
    return layouts, is_dynamic


def traced_size(size: int) -> tuple[int, bool]:
    """A size in the call being traced, and whether it is dynamic. It adds no guard."""
    return _hint(size), not torch.fx.experimental.symbolic_shapes.has_static_value(size)


def _hint(size: int) -> int:
    """It is a guess where torch can't say."""
    shapes = torch.fx.experimental.symbolic_shapes
    if hasattr(shapes, "optimization_hint"):
        return shapes.optimization_hint(size, _GUESSED_SIZE)
    if hasattr(shapes, "size_hint"):
        return int(shapes.size_hint(size, _GUESSED_SIZE))
    return int(size) if shapes.has_static_value(size) else _GUESSED_SIZE


def never_compiled_alone(function: AFunction) -> AFunction:
    """Let `function`, and all that it calls, run eagerly where `torch.compile` has left its caller uncompiled.

    After a graph break the compiler would take each Python function that is called for a graph of its own. A
    caller that is being compiled still traces into this one. Unlike `torch.compiler.disable`, this adds nothing
    to a call, and doesn't import the compiler.
    """
    if None not in (_set_strategy, _Strategy, _SKIP):
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


def filed_under_torch(function: AFunction) -> AFunction:
    """Have `torch.compile` treat `function` as it does those of `torch.nn`.

    It traces into those, and compiles one that it is handed, but makes no graph for one that uncompiled code calls.
    It knows them only by their folder, so the function is given a file name in that one. Tracebacks and `inspect`
    still get its source, from `linecache`.
    """
    path = function.__code__.co_filename
    alias = os.path.join(os.path.dirname(torch.nn.__file__), "<foretune>", os.path.basename(path))
    lines = linecache.getlines(path)
    # With no time of last change, the entry is never checked against the disk.
    linecache.cache[alias] = sum(map(len, lines)), None, lines, alias
    function.__code__ = function.__code__.replace(co_filename=alias)
    return function


def compiled_like_torchs(function: AFunction) -> AFunction:
    """For a public function, which then causes no graph or recompile that a function of torch's wouldn't."""
    return never_compiled_alone(filed_under_torch(function))


def guard_for(*tensors: Tensor, any_size: bool = False) -> Callable[..., bool]:
    """A quick test of whether other tensors, and the thread's dispatch state, are like these now.

    It covers dtype, device, rank and `requires_grad`, and unless `any_size` sizes and strides. It holds no tensor.
    Give it as many tensors as here, all of which pass `is_strided`. On any other, torch may abort the process.
    """
    # Torch's test fails when it meets one tensor twice.
    if len(tensors) > 1 and len(set(map(id, tensors))) < len(tensors):
        each = [guard_for(x, any_size=any_size) for x in tensors]
        return lambda *others: all(fits(x) for fits, x in zip(each, others, strict=True))
    free = [[None] * x.dim() for x in tensors] if any_size else None
    check: Callable[..., bool] = _TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free).check
    return check


def cpu_allocator(shape: Shape, strides: Shape, dtype: torch.dtype) -> Callable[[], Tensor]:
    """`torch.empty_strided` on the CPU, in half the time."""
    if hasattr(_guards, "_empty_strided_cpu"):
        return functools.partial(_guards._empty_strided_cpu, shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device="cpu")
