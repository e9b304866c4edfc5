# mypy: disable-error-code="no-any-return"
"""The built-in ops as functions, with torch's signatures and `out=`."""

import linecache
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foretune.kernels.dispatch import library  # noqa: F401  Registers the ops that compiled graphs call.
from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.factory import site_of
from foretune.kernels.ops import activations, fused, matmul, reductions, row_ops
from foretune.kernels.torch_internals import compiled_like_torchs

_gelu = {"none": site_of(activations.gelu), "tanh": site_of(activations.gelu_tanh)}
_bias_add = {activation: site_of(op) for activation, op in fused.BIAS_ADDS.items()}
_silu_and_mul = site_of(fused.silu_and_mul)
_gelu_and_mul = {"none": site_of(fused.gelu_and_mul), "tanh": site_of(fused.gelu_tanh_and_mul)}
_sum = site_of(reductions.total)
_amax = site_of(reductions.amax)
_linear = site_of(matmul.linear)
_softmax = site_of(row_ops.softmax)
_log_softmax = site_of(row_ops.log_softmax)
_layer_norm = site_of(row_ops.layer_norm)
_rms_norm = site_of(row_ops.rms_norm)
_add_rms_norm = site_of(row_ops.add_rms_norm)
_cross_entropy = site_of(row_ops.cross_entropy)

Dim = int | Sequence[int] | None


def __getattr__(name: str) -> Callable[..., Tensor]:
    """Each activation that has no function below gets one from its definition."""
    if name not in activations.ACTIVATIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    op = activations.ACTIVATIONS[name]
    parameters = list(op.signature.parameters)
    scalars = "".join(f"{scalar}, " for scalar in parameters[1 : 1 + len(op.scalars)])
    # Written out, as a dataclass's methods are: binding `*args` would take longer than the rest of a small call.
    source = (
        f"def {name}({str(op.signature)[1:-1]}, *, out=None):\n"
        f"    {op.doc!r}\n"
        f"    return _{name}.call(({parameters[0]},), ({scalars}), (), out{', inplace' * ('inplace' in parameters)})\n"
    )
    path = f"<foretune.{name}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    globals()[f"_{name}"] = site_of(op)
    exec(compile(source, path, "exec"), globals())
    function: Callable[..., Tensor] = compiled_like_torchs(globals()[name])
    return function


@compiled_like_torchs
def gelu(input: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """The Gaussian error linear unit, exact or with `approximate="tanh"`."""
    if approximate not in _gelu:
        raise _UnknownApproximation(unknown("approximation", str(approximate), _gelu))
    return _gelu[approximate].call((input,), (), (), out)


@compiled_like_torchs
def bias_add(x: Tensor, bias: Tensor, activation: str | None = None, *, out: Tensor | None = None) -> Tensor:
    """`x + bias`, and then the named activation with its default arguments, in one pass."""
    if activation not in _bias_add:
        raise UsageError(unknown("activation", str(activation), activations.ACTIVATIONS))
    return _bias_add[activation].call((x, bias), (), (), out)


@compiled_like_torchs
def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, where the last axis of `x` is the gate and then up."""
    return _silu_and_mul.call((x,), (), (), out)


@compiled_like_torchs
def gelu_and_mul(x: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """`gelu(gate, approximate) * up`, where the last axis of `x` is the gate and then up."""
    if approximate not in _gelu_and_mul:
        raise _UnknownApproximation(unknown("approximation", str(approximate), _gelu_and_mul))
    return _gelu_and_mul[approximate].call((x,), (), (), out)


@compiled_like_torchs
def sum(input: Tensor, dim: Dim = None, keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The sum over `dim`, or over everything. One config always adds in one order."""
    return _sum.call((input,), (), (tuple(dim) if isinstance(dim, list) else dim, keepdim), out)


@compiled_like_torchs
def amax(input: Tensor, dim: Dim = (), keepdim: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The maximum over `dim`, or over everything. It is NaN where any element is."""
    return _amax.call((input,), (), (tuple(dim) if isinstance(dim, list) else dim, keepdim), out)


@compiled_like_torchs
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    return _linear.call((input, weight) if bias is None else (input, weight, bias), (), (), out)


@compiled_like_torchs
def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`."""
    return _softmax.call((input,), (), (dim, _stacklevel, dtype), out)


@compiled_like_torchs
def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x - log(sum(exp(x)))` along `dim`."""
    return _log_softmax.call((input,), (), (dim, _stacklevel, dtype), out)


@compiled_like_torchs
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last axes, which have `normalized_shape`."""
    return _layer_norm.call(*_layer_norm.op.bind(input, normalized_shape, weight, bias, eps, out=out))


@compiled_like_torchs
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axes, which have `normalized_shape`."""
    return _rms_norm.call(*_rms_norm.op.bind(input, normalized_shape, weight, eps, out=out))


@compiled_like_torchs
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The `rms_norm` of `input + residual` along the last axis, and that sum."""
    return _add_rms_norm.call(*_add_rms_norm.op.bind(input, residual, weight, eps, out=out))


@compiled_like_torchs
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The loss of logits against class numbers. It keeps no probabilities for the backward pass."""
    rest = weight, size_average, ignore_index, reduce, reduction, label_smoothing
    return _cross_entropy.call(*_cross_entropy.op.bind(input, target, *rest, out=out))


class _UnknownApproximation(UsageError, RuntimeError):
    """Torch raises a `RuntimeError` for this."""
