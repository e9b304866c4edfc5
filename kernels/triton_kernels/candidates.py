"""The configs that a kernel may run with: an autotuner's list, a space of knob values, or a plain kernel's options."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from foretune.kernels import triton_internals
from foretune.kernels.configs.evidence import identity
from foretune.kernels.errors import DefinitionError, UsageError, quote, unknown
from foretune.kernels.spec import Arguments, Knobs
from foretune.kernels.triton_kernels.keys import Launch, TritonConfig
from foretune.kernels.triton_kernels.spelling import as_knob

# What `triton.Config` takes beside its dict. With no value for the stages, Triton picks one for the device.
OPTIONS = {"num_warps": 4, "num_stages": None, "num_ctas": 1, "maxnreg": None}
# Options that stand in a config's dict, beside the kernel's own arguments.
_AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
_PLAIN_OPTIONS = {"num_warps": (1, 2, 4, 8, 16, 32), "num_stages": (1, 2, 3, 4)}
# What a tensor's shape, strides, device and dtype settle, by the names under which torch reports that it was read.
_METADATA = (
    *("shape", "size", "stride", "dim", "ndim", "numel", "nelement", "__len__", "is_contiguous", "nbytes"),
    *("dtype", "element_size", "itemsize", "is_floating_point", "device", "get_device", "is_cuda", "is_cpu"),
)


class Candidates(ABC):
    """None of these asks the kernel's `valid`."""

    values: Mapping[str, Sequence[Any]]
    """Every value of each knob."""
    is_pruned = False
    tensors_read: frozenset[str] = frozenset()
    """The arguments whose shape, strides or the like a `tunable` kernel's pruning has been seen to read."""
    reads_values = False
    """Whether it has been seen to read a tensor's values or address, which may differ at every launch."""

    @abstractmethod
    def in_order(self, launch: Launch) -> Iterable[TritonConfig]:
        """Those that `launch` may have. A space may have too many to list."""

    @abstractmethod
    def find(self, knobs: Knobs, launch: Launch) -> TritonConfig | None:
        """Triton's config for a file's, if `launch` may have it."""

    @abstractmethod
    def check(self, knobs: Knobs) -> None:
        """Raise a `UsageError` if no launch could have this config."""

    def knobs_of(self, config: TritonConfig) -> Knobs:
        """The config as it stands in a file."""
        return {name: as_knob(value) for name, value in config.all_kwargs().items() if value is not None}


class ConfigList(Candidates):
    """An autotuner's configs, as its `prune_configs` leaves them."""

    def __init__(self, autotuner: Any) -> None:
        self._autotuner, self._configs = autotuner, list(autotuner.configs)
        self.values = values = dict[str, list[Any]]()
        for config in self._configs:
            if not hasattr(config, "all_kwargs"):
                raise DefinitionError(f"configs must hold triton.Config objects, not {quote(repr(config))}")
            for name, value in config.all_kwargs().items():
                values.setdefault(name, []).append(value)
        is_inherited = type(autotuner).prune_configs is triton_internals.Autotuner.prune_configs
        self._may_make_configs = autotuner.early_config_prune is not None or not is_inherited
        self.is_pruned = self._may_make_configs or autotuner.perf_model is not None

    def in_order(self, launch: Launch) -> list[TritonConfig]:
        """The configs that Triton would time. It never prunes a lone one."""
        if len(self._configs) < 2 or not launch:
            return self._configs
        if launch.pruned is None:
            copies = list(map(copy_config, self._configs))  # Some rules edit what they are given.
            originals = dict(zip(map(id, copies), self._configs, strict=True))
            kept = self._prune(twin_of(self._autotuner, configs=copies, nargs=dict(launch.positional)), launch)
            launch.pruned = [old if (old := originals.get(id(new), new)) == new else new for new in kept]
        return launch.pruned

    def _prune(self, twin: Any, launch: Launch) -> list[TritonConfig]:
        return list(twin.prune_configs(dict(launch.kwargs)))

    def find(self, knobs: Knobs, launch: Launch) -> TritonConfig | None:
        return self._among(self.in_order(launch), knobs)

    def check(self, knobs: Knobs) -> None:
        possible = {*self.values, *self._autotuner.arg_names, *OPTIONS, *_AMD_OPTIONS}
        # Where pruning returns configs of its own making, only a launch can tell.
        if not ((self._may_make_configs and knobs and knobs.keys() <= possible) or self._among(self._configs, knobs)):
            raise UsageError(f"{describe(knobs)} is not among the kernel's configs")

    def _among(self, configs: Iterable[TritonConfig], knobs: Knobs) -> TritonConfig | None:
        wanted = identity(knobs)
        return next((config for config in configs if identity(self.knobs_of(config)) == wanted), None)


class TunableList(ConfigList):
    """A `tunable` kernel's, whose pruning also meets the arguments of `inputs`, and may have `valid` beside it."""

    def __init__(self, autotuner: Any, valid: Callable[[dict[str, Any]], object] | None) -> None:
        super().__init__(autotuner)
        self._valid = valid

    def _prune(self, twin: Any, launch: Launch) -> list[TritonConfig]:
        rule, model = twin.early_config_prune, twin.perf_model

        def ask_rule(configs: list[TritonConfig], positional: Arguments, /, **keywords: Any) -> Any:
            # The tuner can't know which arguments go by keyword, so a rule must also do with all in both places.
            ways = [(positional, keywords), (dict(launch), dict(launch))]
            first, second = reversed(ways) if launch.is_made_up else ways
            with _ReadWatcher(self, launch):
                try:
                    return list(rule(configs, first[0], **first[1]) or ())
                except (KeyError, TypeError):
                    return list(rule(configs, second[0], **second[1]) or ())

        def estimate(**given: Any) -> Any:
            """An invalid config must not take one of the `top_k` places."""
            return model(**given) if self._valid is None or self._valid({**launch, **given}) else math.inf

        vars(twin).update(early_config_prune=rule and ask_rule, perf_model=model and estimate)
        try:
            kept = super()._prune(twin, launch)
        except triton_internals.AutotunerError:  # The rule has left nothing.
            if not launch.is_made_up:
                raise
            return []
        # The best estimate is the default.
        return sorted(kept, key=lambda config: estimate(**launch.for_hooks(config))) if model and kept[1:] else kept


class ConfigSpace(Candidates):
    """Every combination of the knobs' values."""

    def __init__(self, space: Mapping[str, Iterable[Any]]) -> None:
        if not isinstance(space, Mapping) or not space:
            raise DefinitionError('space must be a dict of each knob\'s values, such as {"BLOCK": [64, 128]}')
        self.values = {name: _values_of(name, values) for name, values in space.items()}
        # By `repr`, since 1, 1.0 and True are equal and compile to different kernels.
        self._by_text = {name: {repr(as_knob(x)): x for x in values} for name, values in self.values.items()}

    def in_order(self, launch: Launch) -> Iterator[TritonConfig]:
        return (_config(OPTIONS | settings) for settings in _combinations(self.values))

    def find(self, knobs: Knobs, launch: Launch) -> TritonConfig | None:
        try:
            return _config(OPTIONS | {name: known[repr(knobs.get(name))] for name, known in self._by_text.items()})
        except KeyError:
            return None

    def settings(self, knobs: Knobs) -> dict[str, Any]:
        """The values that a file's stand for."""
        return {name: self._by_text[name][repr(word)] for name, word in knobs.items()}

    def check(self, knobs: Knobs) -> None:
        for name in (*knobs, *self.values):
            if name not in self.values:
                raise UsageError(unknown("knob", name, self.values))
            if repr(knobs.get(name)) not in self._by_text[name]:
                raise UsageError(f"{describe({name: knobs.get(name)})} is outside the kernel's space")

    def knobs_of(self, config: TritonConfig) -> Knobs:
        settings = config.all_kwargs()
        return {name: as_knob(settings.get(name)) for name in self.values}


class PlainOptions(Candidates):
    """A plain kernel's warps and stages. One that it has a parameter for is computed with, so it stays as given."""

    def __init__(self, parameters: Sequence[str]) -> None:
        self.values = {name: values for name, values in _PLAIN_OPTIONS.items() if name not in parameters}

    def in_order(self, launch: Launch) -> Iterator[TritonConfig]:
        """The caller's own come first."""
        given = {**OPTIONS, **launch}
        callers = {name: int(given[name]) for name in self.values if given[name] is not None}
        return map(_config, (callers, *_combinations(self.values)))

    def find(self, knobs: Knobs, launch: Launch | None = None) -> TritonConfig | None:
        are_counts = all(name in self.values and type(value) is int and value >= 0 for name, value in knobs.items())
        return _config(knobs) if are_counts and knobs.get("num_warps", 1) in _PLAIN_OPTIONS["num_warps"] else None

    def check(self, knobs: Knobs) -> None:
        if self.find(knobs) is None:
            raise UsageError(f"{describe(knobs)} is not a choice of {' and '.join(self.values)}")


def describe(knobs: Knobs) -> str:
    return quote(" ".join(f"{name}={value}" for name, value in knobs.items()))


def twin_of(autotuner: Any, **fields: Any) -> Any:
    """A copy to call Triton's methods on, since other threads may be launching. `patch_triton` leaves it alone."""
    twin = copy.copy(autotuner)
    vars(twin).update(fields, is_twin=True)
    return twin


def copy_config(config: TritonConfig) -> TritonConfig:
    # Not `copy.copy`: Triton's `__setstate__` drops any field that it doesn't know.
    other = object.__new__(type(config))
    vars(other).update(vars(config), kwargs=copy.copy(config.kwargs))
    return other


class _ReadWatcher(TorchFunctionMode):
    def __init__(self, candidates: Candidates, launch: Launch) -> None:
        super().__init__()
        self._candidates, self._launch = candidates, launch

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # An attribute such as `shape` arrives as its descriptor's `__get__`.
        name = getattr(func.__self__ if getattr(func, "__name__", "") == "__get__" else func, "__name__", "")
        given = (*args, *(kwargs or {}).values())
        if name not in _METADATA and any(isinstance(value, Tensor | tuple | list) for value in given):
            self._candidates.reads_values = True
        self._candidates.tensors_read |= {name for name, x in self._launch.items() if id(x) in map(id, given)}
        return func(*args, **(kwargs or {}))


def _values_of(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise DefinitionError(f"knob {quote(str(name))} is {quote(repr(values))}; give a list of its values")
    # A set's order changes between processes, and the default must not.
    ordered = tuple(sorted(values, key=lambda v: (len(repr(v)), repr(v))) if isinstance(values, Set) else values)
    if not ordered:
        raise DefinitionError(f"knob {quote(str(name))} has no values; give it at least one")
    return ordered


def _combinations(values: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))


def _config(settings: Arguments) -> TritonConfig:
    """It sets no option that `settings` leaves out."""
    import triton

    own = {name: value for name, value in settings.items() if name not in OPTIONS}
    return triton.Config(own, **{name: settings.get(name) for name in OPTIONS})
