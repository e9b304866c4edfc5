# mypy: disable-error-code="no-any-return"
"""The built-in ops as functions, with torch's signatures and `out=`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from foretune.kernels.dispatch import library  # noqa: F401  Registers the ops that compiled graphs call.
from foretune.kernels.errors import UsageError, unknown
from foretune.kernels.factory import site_of
from foretune.kernels.ops import FORWARD_OPS, Op, activations, fused
from foretune.kernels.torch_internals import compiled_like_torchs

_gelu = {"none": site_of(activations.gelu), "tanh": site_of(activations.gelu_tanh)}
_gelu_and_mul = {"none": site_of(fused.gelu_and_mul), "tanh": site_of(fused.gelu_tanh_and_mul)}
_bias_add = {activation: site_of(op) for activation, op in fused.BIAS_ADDS.items()}


def gelu(input: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """The Gaussian error linear unit, exact or with `approximate="tanh"`."""
    if approximate not in _gelu:
        raise _UnknownApproximation(unknown("approximation", str(approximate), _gelu))
    return _gelu[approximate].call((input,), (), (), out)


def gelu_and_mul(x: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """`gelu(gate, approximate) * up`, where the last axis of `x` is the gate and then up."""
    if approximate not in _gelu_and_mul:
        raise _UnknownApproximation(unknown("approximation", str(approximate), _gelu_and_mul))
    return _gelu_and_mul[approximate].call((x,), (), (), out)


def bias_add(x: Tensor, bias: Tensor, activation: str | None = None, *, out: Tensor | None = None) -> Tensor:
    """`x + bias`, and then the named activation with its default arguments, in one pass."""
    if activation not in _bias_add:
        raise UsageError(unknown("activation", str(activation), activations.ACTIVATIONS))
    return _bias_add[activation].call((x, bias), (), (), out)


class _UnknownApproximation(UsageError, RuntimeError):
    """Torch raises a `RuntimeError` for this."""


def _function_of(op: Op) -> Callable[..., Any]:
    function = op.parameters.forwarding(op.name, site_of(op).call)
    function.__module__, function.__doc__ = __name__, op.doc
    return function


# Those above select an op by an argument. Every other op gets a function from its definition.
_made: list[Callable[..., Any]] = [gelu, gelu_and_mul, bias_add]
_made += [_function_of(op) for op in FORWARD_OPS if op.has_function]
FUNCTIONS = {function.__name__: compiled_like_torchs(function) for function in _made}
globals().update(FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
