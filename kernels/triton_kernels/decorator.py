"""`@foretune.tunable`, which checks what it is given when the kernel is defined."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from foretune.kernels import triton_internals
from foretune.kernels.errors import DefinitionError, UsageError, quote, unknown
from foretune.kernels.ops.registry import is_free
from foretune.kernels.triton_kernels.candidates import Candidates, ConfigList, ConfigSpace, Rule
from foretune.kernels.triton_kernels.definition import (
    Inputs,
    Reference,
    Tunable,
    argument_names,
    as_list,
    layers_of,
    layout_of,
    register,
)
from foretune.kernels.triton_kernels.keys import KeyLayout
from foretune.kernels.triton_kernels.pruning import Pruning
from foretune.kernels.triton_kernels.source import python_function
from foretune.kernels.triton_kernels.spelling import plain_value, spell

# How `triton.autotune` times and caches, which is the tuner's business here.
_IGNORED = ("warmup", "rep", "use_cuda_graph", "do_bench", "cache_results")


def tunable(
    configs: Iterable[Any] | None = None,
    key: Sequence[str] = (),
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    *,
    space: Mapping[str, Iterable[Any]] | None = None,
    valid: Rule | None = None,
    default: Any = None,
    inputs: Inputs | None = None,
    reference: Reference | None = None,
    tolerance: float | None = None,
    shapes: Iterable[int | Sequence[int]] = (),
    dtypes: Iterable[Any] = (),
    name: str | None = None,
    **ignored: Any,
) -> Callable[[Any], Any]:
    """Stand in for `triton.autotune`: `foretune tune` picks the configs, and a launch only looks one up.

    The positional parameters are those of `triton.autotune`. The others:

    - `space` gives each knob's values, in place of `configs`.
    - `valid(meta)` says whether a config may run, given one dict of the launch's arguments and the knobs.
    - `default` is the config for launches that no entry covers. Without it, the first valid config is.
    - `inputs(key, dtype, device)` returns arguments for tuning by name, and their `"grid"`. Tuning inside a
      program, with `foretune tune -- COMMAND`, needs none.
    - `reference(arguments)` returns the right value of each output by name, to within the relative `tolerance`.
    - `shapes` and `dtypes` are tuned when the command line names none.
    - `name` is the op's name in files and commands, by default the function's.
    """
    for option in ignored:
        if option not in _IGNORED:
            raise DefinitionError(unknown("option", option, inspect.signature(tunable).parameters.keys() - {"ignored"}))
    hooks = {
        "valid": valid,
        "inputs": inputs,
        "reference": reference,
        "pre_hook": pre_hook,
        "post_hook": post_hook,
    }
    for option, function in hooks.items():
        if not (function is None or callable(function)):
            raise DefinitionError(f"{option} must be a function, not {quote(repr(function))}")
    if not (tolerance is None or (isinstance(tolerance, int | float) and 0 <= tolerance < 1)):
        raise DefinitionError(f"tolerance is relative, so it must be from 0 to under 1, not {tolerance!r}")
    candidates = _candidates(configs, space, prune_configs_by, valid)
    if default is not None:
        candidates.set_default(default)
    sizes = tuple(size if isinstance(size, tuple) else (size,) for size in map(plain_value, shapes))
    spellings = tuple(dtype if isinstance(dtype, str) else spell(dtype) for dtype in as_list(dtypes))

    def decorate(kernel: Any) -> Any:
        from foretune.kernels.triton_kernels.tunable_kernel import TunableKernel

        layout = _layout(kernel, name, key, candidates)
        definition = Tunable(
            name=layout.op,
            kernel=kernel,
            layout=layout,
            candidates=candidates,
            reset_to_zero=argument_names("reset_to_zero", reset_to_zero, kernel),
            restore_value=argument_names("restore_value", restore_value, kernel),
            pre_hook=pre_hook,
            post_hook=post_hook,
            inputs=inputs,
            reference=reference,
            tolerance=tolerance,
            shapes=sizes,
            dtypes=spellings,
        )
        try:
            for dtype in spellings:
                layout.parse_dtype(dtype)
        except UsageError as error:
            raise DefinitionError(f"dtypes: {error}") from None
        register(definition)
        return TunableKernel(definition)

    return decorate


def _candidates(configs: Any, space: Any, pruning: Mapping[str, Any] | None, valid: Rule | None) -> Candidates:
    if hasattr(configs, "arg_names") or callable(configs):
        raise DefinitionError("tunable takes arguments: write @foretune.tunable(configs=[...], key=[...])")
    if (configs is None) == (space is None):
        raise DefinitionError("give tunable either configs=[triton.Config(...)] or space={knob: values}")
    if space is None:
        return ConfigList(configs, Pruning.parse(pruning), valid)
    if pruning:
        raise DefinitionError("prune_configs_by needs a list of configs; with a space, give valid=")
    return ConfigSpace(space, valid)


def _layout(kernel: Any, name: str | None, key: Sequence[str], candidates: Candidates) -> KeyLayout:
    function = python_function(kernel)
    if function is None or not hasattr(kernel, "arg_names"):
        raise DefinitionError("@foretune.tunable must stand above @triton.jit")
    if any(isinstance(layer, triton_internals.Autotuner) for layer in layers_of(kernel)):
        raise DefinitionError(f"{function.__name__} is tuned twice; tunable takes the place of triton.autotune")
    op = function.__name__ if name is None else name
    if not (isinstance(op, str) and re.fullmatch(r"\w[\w.-]*", op)):
        raise DefinitionError(f"name must be one word of letters, digits, dots, - and _, not {op!r}")
    if not is_free(op) or op == "all":
        raise DefinitionError(f"the name {quote(op)} is taken; give the kernel another, as in name={quote(f'my_{op}')}")
    return layout_of(kernel, op, argument_names("key", key, kernel), candidates.values)
