"""Our kernels in the place of torch's own on the CPU.

Below autograd a call has been cast by autocast, and torch's nodes have saved what they need. So dtypes, gradients,
checkpoints and hooks are torch's by construction, and a backward pass's products arrive here like any other.

A kernel that has been taken over stays so, since another thread may be inside it. It hands a call back to torch's
unless the whole program is patched, or the call is one of a patched layer.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey, Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from foretune.kernels import torch_internals
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.factory import CallSite
from foretune.kernels.factory.plan import CallForm, FormKey
from foretune.kernels.modes import call_in_mode, chosen_mode, current_mode
from foretune.kernels.observe import callers, hook
from foretune.kernels.observe.profiler import PROFILER
from foretune.kernels.ops import Call, Op, Options, Scalars, activations, attention, get_op, matmul, row_ops
from foretune.kernels.ops.geometry import Tensors
from foretune.kernels.torch_internals import PLAIN_TYPES, is_tracing, never_compiled_alone, replaces_torch, running_node

ByTorch = Callable[[], Any]
Translation = Callable[..., Any]
"""Does the call of an ATen op, given a `ByTorch` for it and then its arguments."""

is_everywhere = False
"""Whether the whole program is patched."""

_TAG = "foretune.mode"
_GENERIC = DispatchKey.CompositeExplicitAutogradNonFunctional
_REDUCTIONS = ("none", "mean", "sum")
_library, _taken, _lock = torch.library.Library("aten", "IMPL"), set[str](), threading.Lock()


class _Tensors(tuple[Tensor, ...]):
    """A call's tensors, with torch's kernel for it. The op's reference would come back here."""

    by_torch: ByTorch


class _Site(CallSite):
    def by_torch(self, tensors: Any, scalars: Scalars, options: Options) -> Any:
        return tensors.by_torch()

    def in_torch(self, tensors: Any, scalars: Scalars, options: Options, out: Any, inplace: bool) -> Any:
        return tensors.by_torch()

    def do(self, by_torch: ByTorch, tensors: Tensors, *rest: Any) -> Any:
        own = _Tensors(tensors)
        own.by_torch = by_torch
        return self.call(own, *rest)


class _SiteBelowAutograd(_Site):
    """Torch has made the node already, though the tensors still say that they need one."""

    def _form_for(self, tensors: Tensors, key: FormKey) -> CallForm | None:
        if form := super()._form_for(tensors, key):
            form.has_gradients = False
        return form


_product = _SiteBelowAutograd(matmul.linear_in_out)


def _mm(by_torch: ByTorch, a: Tensor, b: Tensor) -> Any:
    if a.dim() != 2 or b.dim() != 2:
        return by_torch()
    # Our kernels copy a transposed `a`. For the gradient of a thin weight, it is far less to copy `b` and the result.
    if not a.is_contiguous() and a.stride(0) == 1 and b.size(1) * sum(a.shape) < a.numel():
        return _product.do(lambda: by_torch().t(), (b.t(), a.t())).t().clone(memory_format=torch.contiguous_format)
    return _product.do(by_torch, (a, b))


def _addmm(by_torch: ByTorch, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return _product.do(by_torch, (a, b, bias)) if a.dim() == 2 and beta == alpha == 1 else by_torch()


def _like(
    op: Op, bind: Callable[..., Call | None] | None = None, kind: type[_Site] = _SiteBelowAutograd
) -> Translation:
    """For an ATen op whose arguments `bind` sorts into a call of `op`, or None for one that isn't."""
    site, sort = kind(op), bind or op.bind

    def translate(by_torch: ByTorch, *args: Any, **kwargs: Any) -> Any:
        call = sort(*args, **kwargs)
        return by_torch() if call is None else site.do(by_torch, *call)

    return translate


def _gradient(op: Op) -> Translation:
    # Where the two lie differently, torch's kernels differ in whose layout the result takes.
    gradient = get_op(f"{op.name}_backward")
    return _like(gradient, lambda grad, x: Call((grad, x)) if grad.stride() == x.stride() else None)


def _by_approximation(exact: Translation, tanh: Translation) -> Translation:
    def translate(by_torch: ByTorch, *tensors: Tensor, approximate: str = "none") -> Any:
        chosen = {"none": exact, "tanh": tanh}.get(approximate)
        return chosen(by_torch, *tensors) if chosen else by_torch()

    return translate


def _softmax(op: Op) -> Translation:
    return _like(op, lambda x, dim, half_to_float: None if half_to_float else op.bind(x, dim))


def _cross_entropy(x: Tensor, y: Tensor, weight: Any = None, how: int = 1, ignored: int = -100, eps: float = 0) -> Call:
    return row_ops.cross_entropy.bind(x, y, weight, None, ignored, None, _REDUCTIONS[how], eps)


def _translations() -> dict[str, Translation]:
    """By ATen op."""
    ops, norm, flash = activations.ACTIVATIONS, row_ops.layer_norm, attention.flash_attention
    table: dict[str, Translation] = {}
    for name in ops.keys() - {"gelu", "gelu_tanh", "selu", "elu"}:
        table[name] = _like(op := ops[name])
        if "inplace" in op.parameters.signature.parameters:
            table[f"{name}_"] = _like(op, functools.partial(op.bind, inplace=True))
    for name in ("silu", "mish", "sigmoid", "tanh", "hardswish", "hardsigmoid"):
        table[f"{name}_backward"] = _gradient(ops[name])
    return table | {
        "elu": _like(ops["elu"], lambda x, alpha=1.0, *scales: None if scales else Call((x,), (alpha,))),
        "gelu": _by_approximation(_like(ops["gelu"]), _like(ops["gelu_tanh"])),
        "gelu_backward": _by_approximation(_gradient(ops["gelu"]), _gradient(ops["gelu_tanh"])),
        "_softmax": _softmax(row_ops.softmax),
        "_log_softmax": _softmax(row_ops.log_softmax),
        _ATTENTION: _like(flash, lambda x, *rest, **named: flash.bind(x, *rest, **named) if x.is_cpu else None, _Site),
        # Torch makes these of other ops, whose results our kernels don't give. So they are taken above autograd.
        "selu": _like(ops["selu"], kind=_Site),
        "layer_norm": _like(norm, lambda *arguments: norm.bind(*arguments[:5]), _Site),
        "rms_norm": _like(row_ops.rms_norm, kind=_Site),
        "cross_entropy_loss": _like(row_ops.cross_entropy, _cross_entropy, _Site),
    }


_PRODUCTS: dict[str, Translation] = {"mm": _mm, "addmm": _addmm}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_COMPOSITES = ("selu", "layer_norm", "rms_norm", "cross_entropy_loss")


def take_over_everywhere() -> None:
    """From now on, send every thread's calls of torch's CPU kernels to ours."""
    global is_everywhere
    _take_over(_PRODUCTS | _translations())
    torch_internals.hide_cpu_kernels([f"aten::{name}" for name in _COMPOSITES])
    is_everywhere = True


def _take_over(translations: dict[str, Translation]) -> None:
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in translations.keys() - _taken:
            keys, torchs = _place_of(name)
            for key in keys:
                _library.impl(name, _kernel(torchs, translations[name]), key, with_keyset=True)
            _taken.add(name)


def _place_of(name: str) -> tuple[list[str], Callable[..., Any]]:
    """The dispatch keys for our kernel, and the way from there to torch's.

    A kernel that is called directly keeps the GIL, and so stops the program's other threads. The dispatcher frees it.
    """
    op, kernel = getattr(torch.ops.aten, name).default, torch.library.get_kernel(f"aten::{name}", "CPU")
    # Only a CPU has this op, so ours can sit above torch's kernel at no cost to a GPU.
    if name == _ATTENTION and (below := torch_internals.keys_after(DispatchKey.BackendSelect)):
        return ["BackendSelect"], lambda keys, *args, **kwargs: op.redispatch(keys & below, *args, **kwargs)
    places, no_keys = ["AutogradCPU"] * (name in _COMPOSITES) + ["CPU"], torch.DispatchKeySet(DispatchKey.Undefined)
    # With no keys an op runs its generic kernel, which reaches the CPU's by `out=`. That would miss an extension's.
    is_generic = name in _COMPOSITES or op.has_kernel_for_dispatch_key(_GENERIC)
    if is_generic and "ATen/Register" in repr(kernel):
        return places, lambda _, *args, **kwargs: op.redispatch(no_keys, *args, **kwargs)
    return places, kernel.call_boxed


def _kernel(torchs: Callable[..., Any], translate: Translation) -> Callable[..., Any]:
    @never_compiled_alone
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        by_torch, is_ours = functools.partial(torchs, keys, *args, **kwargs), replaces_torch.get()
        if has_torch_function(args):  # A subclass or a mode would see our questions about sizes, and may refuse them.
            return by_torch()
        # A node's own products have gradients off. With them on, a checkpoint may be running its whole block again.
        if is_ours is None and not is_grad_enabled() and (node := running_node()) and _TAG in node.metadata:
            return call_in_mode(node.metadata[_TAG], functools.partial(translate, by_torch, *args, **kwargs))
        return translate(by_torch, *args, **kwargs) if is_ours or (is_everywhere and is_ours is None) else by_torch()

    return kernel


def is_for_training(x: Any, weight: Any, bias: Any) -> bool:
    """Whether a layer's product should be `below_autograd`: it is on the CPU, and needs a gradient or may be cast."""
    if is_dynamo_compiling() or not (is_grad_enabled() or torch.is_autocast_enabled("cpu")):
        return False
    if type(x) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES or not x.is_cpu or x.dtype not in DTYPES:
        return False
    needs_gradient = x.requires_grad or weight.requires_grad or getattr(bias, "requires_grad", False)
    is_wanted = needs_gradient or torch.is_autocast_enabled("cpu")
    return is_wanted and current_mode() != "torch" and not is_tracing()


def below_autograd(product: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call torch's `product`, with our kernels for it and for its gradients."""
    if not _taken >= _PRODUCTS.keys():
        _take_over(_PRODUCTS)
    token = replaces_torch.set(replaces_torch.get() is not False)
    try:
        result = product(*arguments)
    finally:
        replaces_torch.reset(token)
    node: Any = result.grad_fn
    while node and node.name().startswith(("View", "UnsafeView", "Squeeze", "AddB")):
        node = node.next_functions[0][0]
    if node and node.name() in ("MmBackward0", "AddmmBackward0"):
        node.metadata[_TAG] = chosen_mode.get()
        if PROFILER in hook.active:
            callers.tag(node, callers.find_caller()[0])
    return result
