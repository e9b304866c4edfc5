"""The built-in ops as functions, with torch's signatures and `out=`."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels.dispatch import library
from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.factory import site_of
from foretune.kernels.ops import activations, fused, matmul, reductions
from foretune.kernels.torch_internals import compiled_like_torchs

_relu = site_of(activations.relu)
_silu = site_of(activations.silu)
_mish = site_of(activations.mish)
_selu = site_of(activations.selu)
_elu = site_of(activations.elu)
_leaky_relu = site_of(activations.leaky_relu)
_hardtanh = site_of(activations.hardtanh)
_hardswish = site_of(activations.hardswish)
_hardsigmoid = site_of(activations.hardsigmoid)
_softplus = site_of(activations.softplus)
_erf = site_of(activations.erf)
_sigmoid = site_of(activations.sigmoid)
_tanh = site_of(activations.tanh)
_gelu = {"none": site_of(activations.gelu), "tanh": site_of(activations.gelu_tanh)}
_bias_add = {activation: site_of(op) for activation, op in fused.BIAS_ADDS.items()}
_silu_and_mul = site_of(fused.silu_and_mul)
_gelu_and_mul = {"none": site_of(fused.gelu_and_mul), "tanh": site_of(fused.gelu_tanh_and_mul)}
_sum = site_of(reductions.total)
_amax = site_of(reductions.amax)
_linear = site_of(matmul.linear)

Dim = int | Sequence[int] | None


@compiled_like_torchs
def relu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`max(x, 0)`."""
    return _relu.call((input,), (), (), out, inplace)


@compiled_like_torchs
def silu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`."""
    return _silu.call((input,), (), (), out, inplace)


@compiled_like_torchs
def mish(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _mish.call((input,), (), (), out, inplace)


@compiled_like_torchs
def selu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The scaled exponential linear unit."""
    return _selu.call((input,), (), (), out, inplace)


@compiled_like_torchs
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`x` if it is positive, else `alpha * (exp(x) - 1)`."""
    return _elu.call((input,), (alpha,), (), out, inplace)


@compiled_like_torchs
def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`x` if it is positive, else `negative_slope * x`."""
    return _leaky_relu.call((input,), (negative_slope,), (), out, inplace)


@compiled_like_torchs
def hardtanh(
    input: Tensor,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` clamped to the bounds."""
    return _hardtanh.call((input,), (min_val, max_val), (), out, inplace)


@compiled_like_torchs
def hardswish(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _hardswish.call((input,), (), (), out, inplace)


@compiled_like_torchs
def hardsigmoid(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`clamp(x / 6 + 1 / 2, 0, 1)`."""
    return _hardsigmoid.call((input,), (), (), out, inplace)


@compiled_like_torchs
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0, *, out: Tensor | None = None) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x > threshold`."""
    return _softplus.call((input,), (beta, threshold), (), out)


@compiled_like_torchs
def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The error function."""
    return _erf.call((input,), (), (), out)


@compiled_like_torchs
def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _sigmoid.call((input,), (), (), out)


@compiled_like_torchs
def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent."""
    return _tanh.call((input,), (), (), out)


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
    if is_dynamo_compiling() and out is None and library.graph_gains_by_linear(input, weight, bias):
        return library.linear(input, weight, bias)
    return _linear.call((input, weight) if bias is None else (input, weight, bias), (), (), out)


class _UnknownApproximation(UsageError, RuntimeError):
    """Torch raises a `RuntimeError` for this."""
