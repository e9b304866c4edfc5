"""Asking an autotuner which configs it would time for a launch, and telling when it must be asked again."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from foretune.kernels import triton_internals
from foretune.kernels.triton_kernels.keys import Arguments, tensors_in
from foretune.kernels.triton_kernels.spelling import SCALARS, plain_value

TritonConfig = Any

Rule = Callable[[dict[str, Any]], object]
"""Says whether a config is valid, given one dict of the arguments and the knobs."""

# What a tensor's outline and dtype settle, by the names under which torch reports that it was read.
_OUTLINED = frozenset(
    (
        *("shape", "size", "stride", "dim", "ndim", "numel", "nelement", "__len__", "is_contiguous", "nbytes"),
        *("dtype", "element_size", "itemsize", "is_floating_point", "device", "get_device", "is_cuda", "is_cpu"),
    )
)


class LaunchArguments(dict[str, Any]):
    """A launch's arguments by name, which remembers how they were passed, and what pruning made of them."""

    args: Sequence[Any]
    kwargs: Arguments
    pruned: list[TritonConfig] | None = None

    def tensors(self) -> list[Tensor]:
        return tensors_in(list(self.values()))


class Pruning:
    """The `prune_configs` of an autotuner, which applies its `early_config_prune`, `perf_model` and `top_k`."""

    reads_beyond_outline = False
    """Whether the rule has been seen to read a tensor's values or address, which may differ at every launch."""

    def __init__(self, autotuner: Any) -> None:
        self._autotuner = autotuner
        self.outlines_read: set[str] = set()
        """The arguments whose shape, strides or the like the rule has been seen to read."""

    @property
    def functions(self) -> tuple[Any, ...]:
        return self._autotuner.early_config_prune, self._autotuner.perf_model

    @property
    def makes_configs(self) -> bool:
        """Whether it may return configs that aren't in the list."""
        is_inherited = type(self._autotuner).prune_configs is triton_internals.Autotuner.prune_configs
        return self._autotuner.early_config_prune is not None or not is_inherited

    def allowed(self, configs: Sequence[TritonConfig], arguments: Arguments) -> list[TritonConfig]:
        """The configs that Triton would time. It never prunes a lone one."""
        if len(configs) < 2:
            return list(configs)
        if not isinstance(arguments, LaunchArguments):
            # The tuner's own. What a config sets is left out, as a caller would.
            knobs = {name for config in configs for name in config.all_kwargs()}
            given = {name: value for name, value in arguments.items() if name not in knobs}
            options: Arguments = {name: given.pop(name) for name in ("grid", "warmup") if name in given}
            try:
                return self._ask(configs, arguments, given, options)
            except triton_internals.AutotunerError:
                return []
        if arguments.pruned is None:
            positional = dict(zip(self._autotuner.arg_names, arguments.args, strict=False))
            arguments.pruned = self._ask(configs, arguments, positional, arguments.kwargs)
        return arguments.pruned

    def _ask(
        self, configs: Sequence[TritonConfig], arguments: Arguments, positional: Arguments, keywords: Arguments
    ) -> list[TritonConfig]:
        copies = list(map(copy_config, configs))  # Some rules edit what they are given.
        originals = dict(zip(map(id, copies), configs, strict=True))
        kept = self._prune(twin_of(self._autotuner, configs=copies, nargs=dict(positional)), arguments, keywords)
        return [old if (old := originals.get(id(new), new)) == new else new for new in kept]

    def _prune(self, twin: Any, arguments: Arguments, keywords: Arguments) -> list[TritonConfig]:
        return list(twin.prune_configs(dict(keywords)))


class TunablePruning(Pruning):
    """For a `tunable` kernel, whose rules also meet the arguments of `inputs`, and may have `valid` beside them."""

    def __init__(self, autotuner: Any, valid: Rule | None) -> None:
        super().__init__(autotuner)
        self._valid = valid

    def _prune(self, twin: Any, arguments: Arguments, keywords: Arguments) -> list[TritonConfig]:
        rule, model = twin.early_config_prune, twin.perf_model

        def ask_rule(configs: list[TritonConfig], positional: Arguments, /, **keywords: Any) -> Any:
            # The tuner can't know which arguments go by keyword, so a rule must also do with all in both places.
            ways = [(positional, keywords), (dict(arguments), dict(arguments))]
            first, second = ways if isinstance(arguments, LaunchArguments) else reversed(ways)
            with _ReadWatcher(self, arguments):
                try:
                    return list(rule(configs, first[0], **first[1]) or ())
                except (KeyError, TypeError):
                    return list(rule(configs, second[0], **second[1]) or ())

        def estimate(**given: Any) -> Any:
            """An invalid config must not take one of the `top_k` places."""
            return model(**given) if self._valid is None or self._valid({**arguments, **given}) else math.inf

        vars(twin).update(early_config_prune=rule and ask_rule, perf_model=model and estimate)
        kept = super()._prune(twin, arguments, keywords)
        if model and len(kept) > 1:  # The best estimate is the default.
            kept.sort(key=lambda config: estimate(**{**twin.nargs, **keywords, **config.all_kwargs()}))
        return kept


def twin_of(autotuner: Any, **fields: Any) -> Any:
    """A copy to call Triton's methods on, since other threads may be launching. `patch_triton` leaves it alone."""
    twin = copy.copy(autotuner)
    vars(twin).update(fields, is_twin=True)
    return twin


def outline(value: Any) -> object:
    """All that a rule can read of an argument, short of a tensor's values and address.

    A rule may query the driver and take far longer than a launch, so it is asked only when an outline is new.
    """
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.device
    if type(value) in SCALARS:
        return type(value), value
    if isinstance(value, tuple | list):
        return tuple(map(outline, value))
    if isinstance(getattr(value, "base", None), Tensor):  # A tensor descriptor or a reinterpreted tensor.
        return outline(list(vars(value).values()))
    if (plain := plain_value(value)) is not value:
        return outline(plain)
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


class _ReadWatcher(TorchFunctionMode):
    def __init__(self, pruning: Pruning, arguments: Arguments) -> None:
        super().__init__()
        self._pruning, self._arguments = pruning, arguments

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # An attribute such as `shape` arrives as its descriptor's `__get__`.
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        given = (*args, *(kwargs or {}).values())
        if name not in _OUTLINED and any(isinstance(value, Tensor | tuple | list) for value in given):
            self._pruning.reads_beyond_outline = True
        read = set(map(id, given))
        self._pruning.outlines_read |= {argument for argument, value in self._arguments.items() if id(value) in read}
        return func(*args, **(kwargs or {}))


def copy_config(config: TritonConfig) -> TritonConfig:
    # Not `copy.copy`: Triton's `__setstate__` drops any field that it doesn't know.
    other = object.__new__(type(config))
    vars(other).update(vars(config), kwargs=copy.copy(config.kwargs))
    return other
