"""`@foretune.tunable`, which checks what it is given when the kernel is defined."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from foretune.kernels import triton_internals
from foretune.kernels.errors import DefinitionError, quote, unknown
from foretune.kernels.functions.calling import tunable_function
from foretune.kernels.functions.spec import FunctionSpec
from foretune.kernels.ops.registry import find_op
from foretune.kernels.triton_kernels.candidates import ConfigSpace
from foretune.kernels.triton_kernels.source import layers_of
from foretune.kernels.triton_kernels.spelling import as_list, plain_value, spell

# How `triton.autotune` times and caches, which is the tuner's business here.
_IGNORED = ("warmup", "rep", "use_cuda_graph", "do_bench", "cache_results")
_PRUNING_FIELDS = ("early_config_prune", "perf_model", "top_k")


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
    valid: Callable[[dict[str, Any]], object] | None = None,
    default: Any = None,
    inputs: Callable[[dict[str, Any], Any, Any], Mapping[str, Any]] | None = None,
    reference: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    tolerance: float | None = None,
    shapes: Iterable[int | Sequence[int]] = (),
    dtypes: Iterable[Any] = (),
    name: str | None = None,
    probe: Sequence[str] | None = None,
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

    On a plain function, the keyword arguments in `space` are knobs, and their values in the signature are the default.
    A tensor in `key` stands for its sizes, which `"x[M, K]"` names. `valid` and `inputs` get the key by name, `inputs`
    returns no grid, and `reference` is called as the function is. `probe` names the sizes that vary from call to call,
    if only some do.
    """
    for option in ignored:
        if option not in _IGNORED:
            raise DefinitionError(unknown("option", option, inspect.signature(tunable).parameters.keys() - {"ignored"}))
    hooks = {"pre_hook": pre_hook, "post_hook": post_hook}
    functions = {"valid": valid, "inputs": inputs, "reference": reference}
    for option, function in {**hooks, **functions}.items():
        if not (function is None or callable(function)):
            raise DefinitionError(f"{option} must be a function, not {quote(repr(function))}")
    if not (tolerance is None or (isinstance(tolerance, int | float) and 0 <= tolerance < 1)):
        raise DefinitionError(f"tolerance is relative, so it must be from 0 to under 1, not {tolerance!r}")
    _check_configs(configs, space, prune_configs_by or {})
    names = {"key": key, "reset_to_zero": reset_to_zero, "restore_value": restore_value}
    options = {
        **hooks,
        "configs": configs if isinstance(configs, list) else list(configs or ()),
        "prune_configs_by": {field: value for field, value in (prune_configs_by or {}).items() if value is not None},
    }
    fields: dict[str, Any] = {
        **functions,
        "tolerance": tolerance,
        "knob_space": None if space is None else ConfigSpace(space),
        "shapes": tuple(size if isinstance(size, tuple) else (size,) for size in map(plain_value, shapes)),
        "dtypes": tuple(dtype if isinstance(dtype, str) else spell(dtype) for dtype in as_list(dtypes)),
    }

    def decorate(kernel: Any) -> Any:
        if inspect.isfunction(kernel):
            others = {**hooks, "reset_to_zero": reset_to_zero, "restore_value": restore_value, "default": default}
            if odd := [option for option, value in ({"configs": configs} | others).items() if value is not None]:
                raise DefinitionError(
                    f"with {odd[0]}=, @foretune.tunable must stand above @triton.jit; "
                    "a plain function takes space=, and has its default in its signature"
                )
            op = _checked_name(kernel.__qualname__.rpartition("<locals>.")[2] if name is None else name)
            probed = None if probe is None else as_list(probe)
            return tunable_function(FunctionSpec(op, kernel, key_items=as_list(key), probe=probed, **fields))
        if probe is not None:
            raise DefinitionError("probe= is for a plain function; a kernel is probed along all but its constexprs")
        from foretune.kernels.triton_kernels.tunable_kernel import TunableKernel

        return TunableKernel(kernel, names, options, default, {**fields, "name": _name_for(kernel, name)})

    return decorate


def _check_configs(configs: Any, space: Any, pruning: Mapping[str, Any]) -> None:
    if hasattr(configs, "arg_names") or callable(configs):
        raise DefinitionError("tunable takes arguments: write @foretune.tunable(configs=[...], key=[...])")
    if (configs is None) == (space is None):
        raise DefinitionError("give tunable either configs=[triton.Config(...)] or space={knob: values}")
    if space is not None and pruning:
        raise DefinitionError("prune_configs_by needs a list of configs; with a space, give valid=")
    for field in pruning:
        if field not in _PRUNING_FIELDS:
            raise DefinitionError(unknown("field of prune_configs_by", field, _PRUNING_FIELDS))
    if pruning.get("perf_model") and (top_k := pruning.get("top_k")) is not None:
        is_count, is_share = isinstance(top_k, int) and top_k >= 1, isinstance(top_k, float) and 0 < top_k <= 1
        if not (is_count or is_share):
            raise DefinitionError(f"top_k must be a count of 1 or more or a share up to 1.0, not {top_k!r}")


def _name_for(kernel: Any, name: str | None) -> str:
    if not (hasattr(kernel, "arg_names") and hasattr(kernel, "fn")):
        raise DefinitionError("@foretune.tunable must stand above @triton.jit, or on a plain function")
    layers = layers_of(kernel)
    op = layers[-1].fn.__name__ if name is None else name
    if any(isinstance(layer, triton_internals.Autotuner) for layer in layers):
        raise DefinitionError(f"{op} is tuned twice; tunable takes the place of triton.autotune")
    return _checked_name(op)


def _checked_name(op: str) -> str:
    if not (isinstance(op, str) and re.fullmatch(r"\w[\w.-]*", op)):
        raise DefinitionError(f"name must be one word of letters, digits, dots, - and _, not {op!r}")
    if find_op(op) or op == "all":
        raise DefinitionError(f"the name {quote(op)} is taken; give the kernel another, as in name={quote(f'my_{op}')}")
    return op
