"""A problem's arguments, from the user's `inputs` function."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foretune.autotune.failures import first_line
from foretune.autotune.verify.guarded import Guarded, tensors_by_slot, without_repeats
from foretune.autotune.verify.tolerance import poison
from foretune.kernels import triton_internals
from foretune.kernels.errors import DefinitionError, unknown
from foretune.kernels.problem import Problem
from foretune.kernels.triton_kernels.candidates import ConfigList
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import Arguments

_UNINITIALISED = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    Tensor.new_empty,
    Tensor.new_empty_strided,
)


def build_arguments(tunable: Tunable, problem: Problem, device: torch.device) -> dict[str, Any]:
    """The arguments as they reach the tunable kernel, alike each time. They may belong to another problem."""
    if tunable.inputs is None:
        raise DefinitionError(f"{tunable.name} has no inputs=, a function that builds its arguments for a key")
    key, dtype = tunable.layout.parse(problem)
    poisoning = contextlib.nullcontext() if device.type == "meta" else _PoisonUninitialised()
    with torch.random.fork_rng([device.index or 0] if device.type == "cuda" else []), poisoning:
        torch.manual_seed(0)
        given = tunable.inputs(key, dtype, device)
    what = f"the inputs of {tunable.name}"
    if not isinstance(given, Mapping) or "grid" not in given:
        raise DefinitionError(f'{what} must be a dict of its arguments by name, with its grid under "grid"')
    knobs = set(tunable.candidates.values)
    arguments = tunable.named((), {**given, "warmup": False})
    for layer in _heuristics_above(tunable):
        for name, heuristic in layer.values.items():
            arguments[name] = heuristic(dict(arguments))
    missing = [name for name in tunable.layout.parameters if name not in arguments and name not in knobs]
    if missing and isinstance(tunable.candidates, ConfigList):
        # The pruning rule may supply them. If it fails, that is most likely for want of them.
        with contextlib.suppress(Exception):
            knobs |= tunable.candidates.set_by_all(arguments)
    if clashes := [name for name in given if name in knobs]:
        raise DefinitionError(f"{what} include {clashes[0]}, which its configs set")
    if missing := [name for name in missing if name not in knobs]:
        strays = [name for name in given if name != "grid" and name not in tunable.kernel.arg_names]
        hint = f"; {unknown('argument', str(strays[0]), missing)}" if strays else ""
        raise DefinitionError(f"{what} lack {', '.join(missing)}{hint}")
    return arguments


def arguments_of(tunable: Tunable, problem: Problem, device: torch.device) -> dict[str, Any]:
    """Like `build_arguments`, but an error unless a launch with them would look up `problem`."""
    arguments = build_arguments(tunable, problem, device)
    if problem not in (built := tunable.layout.problems_of(arguments)):
        raise DefinitionError(
            f"asked for {problem}, inputs= built {built[0]}; it must follow every item of `key`, and `dtype`"
        )
    return arguments


def with_extreme_ends(arguments: Arguments) -> dict[str, Any]:
    """A copy in which each input ends with its greatest value, after its least.

    A config that loses a tail would otherwise get a maximum right by luck, and a long sum within the tolerance.
    """
    memory = Guarded(arguments)
    copy = memory.bind(memory.copy())
    for tensor in map(without_repeats, tensors_by_slot(copy).values()):
        if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 2:
            low, high = (float(end) for end in tensor.aminmax())
            if low < high and math.isfinite(high - low):  # Otherwise it is an output, a constant or a mask.
                row = tensor[(-1,) * (tensor.ndim - 1)]
                # Signs stay as they were, since a kernel may take a logarithm.
                row[-2:-1] = 2 * low if low < 0 else low / 2
                row[-1] = 4 * high if high > 0 else high / 2
    return copy


def without_the_device(attempt: Callable[[torch.device], Any]) -> Any:
    """`attempt(device)` on the cheapest device that it works on, since the GPU is for the worker."""
    with contextlib.suppress(Exception):  # It may need values, which meta tensors lack.
        return attempt(torch.device("meta"))
    try:
        return attempt(torch.device("cpu"))
    except Exception as error:
        if torch.cuda.is_available():
            return attempt(torch.device("cuda", torch.cuda.current_device()))
        if isinstance(error, DefinitionError):
            raise
        raise DefinitionError(f"building the kernel's arguments and configs failed: {first_line(error)}") from error


class _PoisonUninitialised(TorchFunctionMode):
    """Fresh memory may still hold a right answer, and then a kernel that writes nothing would pass."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNINITIALISED:
            result.detach().fill_(poison(result.dtype))
        return result


@functools.lru_cache(maxsize=256)
def _heuristics_above(tunable: Tunable) -> list[Any]:
    """The `triton.heuristics` around the tunable kernel, outermost first."""
    heuristics = triton_internals.Heuristics

    def layers_of(wrapper: Any) -> list[Any]:
        layers = []
        while type(wrapper) is heuristics:
            layers.append(wrapper)
            wrapper = wrapper.fn
        return layers if getattr(wrapper, "_tunable", None) is tunable else []

    if tunable.function.__qualname__ == tunable.function.__name__:
        named = tunable.function.__globals__.get(tunable.function.__name__)
        if layers := layers_of(named):
            return layers
        if getattr(named, "_tunable", None) is tunable:
            return []
    # A wrapper knows what it wraps, and not the reverse. A kernel made in a function has no name to find it by.
    return max((layers_of(x) for x in gc.get_objects() if type(x) is heuristics), key=len, default=[])
