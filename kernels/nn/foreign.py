"""Replacements for the classes of transformers, which are known by their names so that it is never imported."""

import functools
import math
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from foretune.kernels.compiler_internals import is_exporting
from foretune.kernels.dispatch import functional
from foretune.kernels.dispatch.takeover import below_autograd, is_for_training
from foretune.kernels.dtypes import DTYPES
from foretune.kernels.factory import site_of
from foretune.kernels.nn import foreign_norms, modules  # noqa: F401  Makes the subclasses of torch's classes.
from foretune.kernels.nn.norm_probe import ANOTHER_FUNCTION, calls_of, may_be_rms_norm
from foretune.kernels.nn.standing_in import SUBCLASSES, forward_of, stand_in
from foretune.kernels.ops import matmul
from foretune.kernels.ops.references import as_shipped
from foretune.kernels.torch_internals import PLAIN_TYPES, is_intercepted

_linear_in_out = site_of(matmul.linear_in_out)
_SLOPE = math.sqrt(2 / math.pi)


def _gelu(self: Any, x: Tensor) -> Tensor:
    # The class's own Python version saves only what it has made of its input.
    is_copied = x.requires_grad and isinstance(getattr(self, "act", None), MethodType)
    return functional.gelu(x.clone() if is_copied else x)


def _gelu_tanh(self: Any, x: Tensor) -> Tensor:
    return functional.gelu(x, "tanh")


def _conv1d(self: Any, x: Tensor) -> Any:
    """GPT-2's linear layer, whose weight is [in, out].

    The weight is used as it lies. Restriding it would break `view` and safetensors, and a transposed copy that
    was kept would miss changes made through `.data`.
    """
    bias, weight = self.bias, self.weight
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if is_for_training(x, weight, bias):
        return below_autograd(matmul.linear_in_out.reference, *tensors)
    if not x.is_cpu and not reads_in_place(weight):
        return matmul.linear_in_out.reference(*tensors)
    return _linear_in_out.call(tensors)


def reads_in_place(weight: Tensor) -> bool:
    """Whether our kernels take an [in, out] weight as it lies. A GPU's would copy a row-major one at each call."""
    return weight.is_cpu or weight.t().is_contiguous()


# For the classes whose own `forward` TorchScript can't always compile.
def _scripted_gelu(self: Any, input: Tensor) -> Tensor:
    return F.gelu(input)


def _scripted_gelu_tanh(self: Any, input: Tensor) -> Tensor:
    return F.gelu(input, approximate="tanh")


def _scripted_conv1d(self: Any, x: Tensor) -> Tensor:
    return F.linear(x, self.weight.t(), self.bias)


def _holding(name: str, **keywords: str) -> Callable[[Any], bool]:
    """A test of whether a module's `act` is torch's function of this name, or the class's own Python version."""
    function = as_shipped(F, name)

    def holds(module: Any) -> bool:
        act = getattr(module, "act", function)
        if isinstance(act, functools.partial):
            return act.func is function and not act.args and act.keywords == keywords
        return (act is function and not keywords) or (isinstance(act, MethodType) and act.__self__ is module)

    return holds


def _is_usual_formula(module: Any) -> bool:
    """A GPU's autocast makes float32 of `torch.pow`, and so of the result."""
    return getattr(module, "precomputed_constant", _SLOPE) == _SLOPE and not torch.is_autocast_enabled("cuda")


class _Recipe(NamedTuple):
    """Our `forward` for a class, and the other arguments of `stand_in`."""

    forward: Callable[[Any, Tensor], Tensor]
    calls: tuple[tuple[Any, str], ...] = ()
    holds: Callable[[Any], bool] | None = None
    scripted: Callable[[Any, Tensor], Tensor] | None = None


_TANH_FORMULA = _Recipe(_gelu_tanh, ((torch, "tanh"), (torch, "pow")), _is_usual_formula)
_RECIPES = {
    "activations.AccurateGELUActivation": _TANH_FORMULA,
    "activations.FastGELUActivation": _TANH_FORMULA,
    "activations.GELUActivation": _Recipe(_gelu, (), _holding("gelu"), _scripted_gelu),
    "activations.GELUTanh": _Recipe(_gelu_tanh, (), _holding("gelu", approximate="tanh"), _scripted_gelu_tanh),
    "activations.MishActivation": _Recipe(lambda self, x: functional.mish(x), (), _holding("mish")),
    "activations.NewGELUActivation": _TANH_FORMULA,
    "activations.PytorchGELUTanh": _Recipe(_gelu_tanh, ((F, "gelu"),)),
    "activations.SiLUActivation": _Recipe(lambda self, x: functional.silu(x), ((F, "silu"),)),
    "pytorch_utils.Conv1D": _Recipe(_conv1d, ((torch, "addmm"),), None, _scripted_conv1d),
}
_PROBES = (-1000.0, -30.0, -5.0, -2.5, -1.0, -0.25, 0.0, 0.25, 1.0, 2.5, 5.0, 30.0, 1000.0)


def is_known(kind: type) -> bool:
    """Whether exactly this class, torch's or foreign, has a replacement."""
    return kind in SUBCLASSES or bool(_recipe_for(kind)) or may_be_rms_norm(kind)


def replacement_for(known: type[nn.Module]) -> type[nn.Module]:
    """Our subclass of a class that `is_known`."""
    return SUBCLASSES.get(known) or _subclass(known)


def _recipe_for(kind: type) -> _Recipe | None:
    package, _, path = f"{kind.__module__}.{kind.__qualname__}".partition(".")
    return _RECIPES.get(path) if package == "transformers" else None


def difference(module: nn.Module) -> str | None:
    """How a module of a known class differs from our subclass, if it does, in words that follow its name.

    A name is no proof: another release may mean something else by it, and some of these classes keep their
    function in an attribute. So a foreign activation is tried, in float64, which we leave to torch.
    """
    if may_be_rms_norm(type(module)):
        return foreign_norms.difference(module)
    recipe = _recipe_for(type(module))
    if recipe is None or recipe.forward is _conv1d:
        return None
    x = torch.tensor(_PROBES, dtype=torch.float64, device="cpu")
    try:
        theirs = type(module).forward(module, x.clone())
        return None if torch.allclose(theirs, recipe.forward(module, x), rtol=1e-9, atol=1e-9) else ANOTHER_FUNCTION
    except Exception:
        return ANOTHER_FUNCTION


def _subclass(original: type[nn.Module]) -> type[nn.Module]:
    # `torch.compile` is shown a norm's own `forward` alone.
    ours, calls, holds, scripted = _recipe_for(original) or _Recipe(
        functools.partial(foreign_norms.forward, original), calls_of(original), lambda module: not is_dynamo_compiling()
    )

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The original takes other steps than our op's reference, which shows in a trace and in other dtypes.
        is_watched = is_exporting() if is_dynamo_compiling() else is_intercepted()
        x: Any = args[0] if len(args) == 1 and not (kwargs or is_watched) else None
        if type(x) in PLAIN_TYPES and x.dtype in DTYPES:
            return ours(self, x)
        return forward_of(original)(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not SUBCLASSES[original]:
            return super(SUBCLASSES[original], self).__reduce_ex__(protocol)
        # Pickle can't find this class by name, so it is told how to make it.
        return _blank, (original,), self.__getstate__()

    return stand_in(original, forward, *calls, holds=holds, scripted=scripted, __reduce_ex__=reduce)


def _blank(original: type[nn.Module]) -> nn.Module:
    """Saved models name this function, so it can't be moved or renamed."""
    return object.__new__(replacement_for(original) if is_known(original) else original)
