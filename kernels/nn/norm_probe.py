"""Whether one of transformers' norms computes `rms_norm`, found by running its own `forward`.

There are hundreds of these classes, copied from a few forms that their names don't tell apart. The probe runs on a
blank instance on the CPU, so the module and its parameters are never touched. A verdict holds for all modules with
the same class, width and settings.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foretune.kernels.torch_internals import as_in_a_new_thread

Settings = tuple[tuple[str, Any], ...]

_NAME = re.compile(r"RMSNorm|LayerNorm$")
_PLAIN = (bool, int, float, str, type(None))
# Far from a usual eps, so that it shows where in the formula it stands.
_LARGE_EPS = 0.5
# With no weight any width is allowed, and no size of group divides both of these.
_ANY_WIDTHS = (24, 35)
# The squares of the last row overflow float16.
_ROW_SCALES = (1e-3, 0.5, 3.0, 400.0)

ANOTHER_FUNCTION = "computes another function"


class Form(NamedTuple):
    """The arguments with which `rms_norm` computes what a module does."""

    eps: float
    has_weight: bool
    original: Callable[..., Any]
    """The class's own `forward`, as a function of the input and any weight."""


def may_be_rms_norm(kind: type) -> bool:
    """Whether a class is worth a probe. T5 and its like call theirs a layer norm."""
    return (
        kind.__module__.startswith("transformers.")
        and kind.__bases__ == (nn.Module,)
        and bool(_NAME.search(kind.__name__))
    )


def calls_of(kind: type) -> tuple[tuple[Any, str], ...]:
    """The functions that such a `forward` may look up: its class's own, such as `_norm`, and torch's."""
    own = [name for name, value in vars(kind).items() if isinstance(value, FunctionType) and not name.startswith("__")]
    helpers = [(kind, name) for name in own if name not in ("forward", "extra_repr")]
    return *helpers, (torch, "rsqrt"), (torch, "pow"), (F, "rms_norm")


def form_of(kind: type, module: nn.Module, weight: Any) -> Form | str:
    """What `kind.forward` computes for `module` as it is now, or what keeps that from being `rms_norm`."""
    state = vars(module)
    if state["_modules"] or state["_buffers"].keys() - {"weight"} or state["_parameters"].keys() - {"weight"}:
        return ANOTHER_FUNCTION
    settings = tuple([(name, state[name]) for name in _names_read(kind) if name in state])
    for name, value in settings:
        if type(value) not in _PLAIN:
            return f"depends on its attribute {name}"
    return _verdict(kind, None if weight is None else weight.shape, settings)


def is_changed_by(subclass: type, kind: type) -> bool:
    """Whether a subclass overrides anything that `kind.forward` reads, as a parametrization does the weight."""
    names = ("weight", "__getattr__", *_names_read(kind))
    return any(getattr(subclass, name, None) is not getattr(kind, name, None) for name in names if name != "forward")


@functools.cache
def _names_read(kind: Any) -> tuple[str, ...]:
    functions = [kind.forward, *(getattr(kind, name) for owner, name in calls_of(kind) if owner is kind)]
    codes = [inspect.unwrap(function).__code__ for function in functions]
    # A string may be an argument of `getattr`.
    return tuple(
        {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str} - {"weight"}
    )


@functools.lru_cache(maxsize=1024)
def _verdict(kind: Any, shape: tuple[int, ...] | None, settings: Settings) -> Form | str:
    if len(inspect.signature(kind.forward).parameters) != 2:
        return "takes more than one argument"
    epsilons = [(name, value) for name, value in settings if "eps" in name and type(value) in (int, float)]
    if len(epsilons) != 1 or (shape is not None and len(shape) != 1):
        return ANOTHER_FUNCTION
    with as_in_a_new_thread():
        return _probe(kind, shape, settings, *epsilons[0])


def _on_a_blank(kind: Any, settings: Settings, x: Tensor, *weight: Tensor) -> Any:
    blank = object.__new__(kind)
    nn.Module.__init__(blank)
    vars(blank).update(settings, **{"weight": weight[0]} if weight else {})
    return inspect.unwrap(kind.forward)(blank, x)


def _probe(kind: Any, shape: tuple[int, ...] | None, settings: Settings, eps_name: str, eps: float) -> Form | str:
    scales = {"weight", "one", "1 + weight"} if shape else {"one"}
    for x, weight, tried_eps in _trials(shape or _ANY_WIDTHS, eps):
        try:
            result = _on_a_blank(kind, (*settings, (eps_name, tried_eps)), x.clone(), *[weight.clone()] * bool(shape))
        except Exception:
            return ANOTHER_FUNCTION
        if type(result) is not Tensor or result.shape != x.shape:
            return ANOTHER_FUNCTION
        if result.dtype != x.dtype:
            return f"gives {result.dtype} for {x.dtype}"
        wide = x.double()
        normed = wide / (wide.square().mean(-1, keepdim=True) + tried_eps).sqrt()
        expected = {"weight": normed * weight, "one": normed, "1 + weight": normed * (1 + weight.double())}
        # The forms round to a half type up to three times, and may do so below its normal numbers.
        limits = torch.finfo(x.dtype)
        close = functools.partial(torch.allclose, rtol=max(2 * limits.eps, 2e-6), atol=limits.tiny)
        scales = {scale for scale in scales if close(result.double(), expected[scale])}
        if not scales:
            return ANOTHER_FUNCTION
    if "1 + weight" in scales:
        return "scales by 1 + weight"
    return Form(eps, "weight" in scales, functools.partial(_on_a_blank, kind, settings))


def _trials(widths: tuple[int, ...], eps: float) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Inputs, weights and epsilons. The inputs' mean is far from zero, and their numbers of axes differ."""
    generator = torch.Generator().manual_seed(0)
    cases = (
        (torch.float32, (4,), _LARGE_EPS),
        (torch.float32, (2, 2), eps),
        (torch.float16, (1, 2, 2), _LARGE_EPS),
        (torch.bfloat16, (4,), eps),
    )
    for width in widths:
        x = torch.rand(len(_ROW_SCALES), width, generator=generator, dtype=torch.float32) * 3 - 1
        x = x * x.new_tensor(_ROW_SCALES)[:, None]
        weight = 1.25 + torch.rand(width, generator=generator, dtype=torch.float32)
        for dtype, rows, tried_eps in cases:
            yield x.view(*rows, width).to(dtype), weight.to(dtype), tried_eps
