"""The configs that a user's kernel may run with: a list of `triton.Config`, or a space of knob values."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from foretune.kernels.config import Knob
from foretune.kernels.configs.evidence import identity
from foretune.kernels.errors import DefinitionError, UsageError, quote, unknown
from foretune.kernels.triton_kernels.keys import Arguments
from foretune.kernels.triton_kernels.pruning import Pruning, Rule, TritonConfig
from foretune.kernels.triton_kernels.spelling import as_knob

Knobs = Mapping[str, Knob]
"""A config as it stands in a file."""

Finder = Callable[[Knobs], TritonConfig | None]
"""Gives Triton's config for a file's, or None."""

# What `triton.Config` takes beside its dict. With no value for the stages, Triton picks one for the device.
_OPTIONS = {"num_warps": 4, "num_stages": None, "num_ctas": 1, "maxnreg": None}
# Options that stand in a config's dict, beside the kernel's own arguments.
_AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")


class Candidates(ABC):
    """`rule` is the kernel's `valid`."""

    pruning: Pruning | None = None

    def __init__(self, rule: Rule | None) -> None:
        self.rule = rule
        self.default: Knobs | None = None

    @property
    @abstractmethod
    def values(self) -> Mapping[str, Sequence[Any]]:
        """Every value of each knob."""

    def complete_default(self, default: Any) -> Knobs:
        """The candidate that the decorator's `default` stands for."""
        is_config = hasattr(default, "all_kwargs")
        if not (is_config or isinstance(default, Mapping)):
            raise DefinitionError("default must be a dict of knob values or a triton.Config")
        knobs = self._complete(default.all_kwargs() if is_config else default, is_config)
        try:
            self.validate(knobs)
        except UsageError as error:
            raise DefinitionError(f"the default is no candidate: {error}") from None
        return knobs

    def obeys_rule(self, config: TritonConfig, arguments: Arguments) -> bool:
        return self.rule is None or bool(self.rule({**arguments, **config.all_kwargs()}))

    @abstractmethod
    def validate(self, knobs: Knobs, parameters: Collection[str] = ()) -> None:
        """Raise a `UsageError` if no launch of a kernel with these `parameters` could have this config."""

    @abstractmethod
    def knobs_of(self, config: TritonConfig) -> dict[str, Knob]:
        """The config as it stands in a file."""

    @abstractmethod
    def finder_before_rule(self, arguments: Arguments) -> Finder:
        """Like `finder`, but without asking the rule."""

    def finder(self, arguments: Arguments) -> Finder:
        """Finds the configs that are valid for `arguments`."""
        find = self.finder_before_rule(arguments)
        return lambda knobs: c if (c := find(knobs)) is not None and self.obeys_rule(c, arguments) else None

    @abstractmethod
    def _in_order(self, arguments: Arguments) -> Iterable[TritonConfig]: ...

    def _complete(self, settings: Mapping[str, Any], is_config: bool) -> Knobs:
        return settings

    def worth_timing(self, arguments: Arguments) -> list[TritonConfig]:
        """The valid configs. A space may have too many to ask for this."""
        return list(self._in_order(arguments))

    def defaults(self, arguments: Arguments) -> Iterator[TritonConfig]:
        """The configs that are valid for `arguments`. The default is the first of them that can be launched."""
        named = None if self.default is None else self.finder(arguments)(self.default)
        if named is not None:
            yield named
        yield from (config for config in self._in_order(arguments) if named is None or config != named)


class ConfigList(Candidates):
    pruning: Pruning

    def __init__(self, configs: Sequence[TritonConfig], pruning: Pruning, rule: Rule | None) -> None:
        super().__init__(rule)
        self.configs, self.pruning = configs, pruning
        for config in self.configs:
            if not hasattr(config, "all_kwargs"):
                raise DefinitionError(f"configs must hold triton.Config objects, not {quote(repr(config))}")

    @property
    def values(self) -> Mapping[str, Sequence[Any]]:
        values: dict[str, list[Any]] = {}
        for config in self.configs:
            for name, value in config.all_kwargs().items():
                values.setdefault(name, []).append(value)
        return values

    def validate(self, knobs: Knobs, parameters: Collection[str] = ()) -> None:
        # A pruning function may return configs of its own making, so only a launch can tell.
        if self.pruning.makes_configs and knobs:
            possible = {*self.values, *parameters, *_OPTIONS, *_AMD_OPTIONS}
            if knobs.keys() <= possible:
                return
        if identity(knobs) not in self._index(self.configs):
            raise UsageError(f"{describe(knobs)} is not among the kernel's configs")

    def set_by_all(self, arguments: Arguments) -> set[str]:
        """The names that every config sets, once the pruning rule has made or edited them."""
        names = [set(config.all_kwargs()) for config in self.pruning.allowed(self.configs, arguments)]
        return set.intersection(*names) if names else set()

    def knobs_of(self, config: TritonConfig) -> dict[str, Knob]:
        return {name: as_knob(value) for name, value in config.all_kwargs().items() if value is not None}

    def finder_before_rule(self, arguments: Arguments) -> Finder:
        index = self._index(self.pruning.allowed(self.configs, arguments))
        return lambda knobs: index.get(identity(knobs))

    def _in_order(self, arguments: Arguments) -> list[TritonConfig]:
        allowed = self.pruning.allowed(self.configs, arguments)
        return [config for config in allowed if self.obeys_rule(config, arguments)]

    def _complete(self, settings: Mapping[str, Any], is_config: bool) -> Knobs:
        wanted = {name: as_knob(value) for name, value in settings.items()}
        listed = map(self.knobs_of, self.configs)
        return next((knobs for knobs in listed if all(knobs.get(n) == v for n, v in wanted.items())), wanted)

    def _index(self, configs: Sequence[TritonConfig]) -> dict[Hashable, TritonConfig]:
        return {identity(self.knobs_of(config)): config for config in reversed(configs)}


class ConfigSpace(Candidates):
    def __init__(self, space: Mapping[str, Iterable[Any]], rule: Rule | None) -> None:
        super().__init__(rule)
        if not isinstance(space, Mapping) or not space:
            raise DefinitionError('space must be a dict of each knob\'s values, such as {"BLOCK": [64, 128]}')
        self._values = {name: _values_of(name, values) for name, values in space.items()}
        self._by_stored = {
            name: {_typed(as_knob(value)): value for value in values} for name, values in self.values.items()
        }

    @property
    def values(self) -> Mapping[str, Sequence[Any]]:
        return self._values

    @property
    def stored_space(self) -> dict[str, list[Knob]]:
        """Each knob's values as they stand in a file."""
        return {name: list(map(as_knob, values)) for name, values in self.values.items()}

    def validate(self, knobs: Knobs, parameters: Collection[str] = ()) -> None:
        for name in knobs:
            if name not in self.values:
                raise UsageError(unknown("knob", name, self.values))
        for name, known in self._by_stored.items():
            if _typed(knobs.get(name)) not in known:
                raise UsageError(f"{describe({name: knobs.get(name)})} is outside the kernel's space")

    def knobs_of(self, config: TritonConfig) -> dict[str, Knob]:
        settings = config.all_kwargs()
        return {name: as_knob(settings.get(name)) for name in self.values}

    def finder_before_rule(self, arguments: Arguments) -> Finder:
        def find(knobs: Knobs) -> TritonConfig | None:
            try:
                return _config({n: known[_typed(knobs.get(n))] for n, known in self._by_stored.items()})
            except KeyError:
                return None

        return find

    def _in_order(self, arguments: Arguments) -> Iterator[TritonConfig]:
        for values in itertools.product(*self.values.values()):
            config = _config(dict(zip(self.values, values, strict=True)))
            if self.obeys_rule(config, arguments):
                yield config

    def _complete(self, settings: Mapping[str, Any], is_config: bool) -> Knobs:
        # A `triton.Config` has every option, whether or not its writer meant to set it.
        unmeant = _OPTIONS.keys() - self.values.keys() if is_config else ()
        firsts = {name: values[0] for name, values in self.values.items()}
        return {name: as_knob(value) for name, value in {**firsts, **settings}.items() if name not in unmeant}


def describe(knobs: Knobs) -> str:
    return quote(" ".join(f"{name}={value}" for name, value in knobs.items()))


def _typed(value: Knob) -> tuple[type, Knob]:
    # 1, 1.0 and True are equal, and compile to different kernels.
    return type(value), value


def _values_of(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise DefinitionError(f"knob {quote(str(name))} is {quote(repr(values))}; give a list of its values")
    # A set's order changes between processes, and the default must not.
    ordered = tuple(sorted(values, key=lambda v: (len(repr(v)), repr(v))) if isinstance(values, Set) else values)
    if not ordered:
        raise DefinitionError(f"knob {quote(str(name))} has no values; give it at least one")
    return ordered


def _config(settings: dict[str, Any]) -> TritonConfig:
    import triton

    options = {name: settings.pop(name, default) for name, default in _OPTIONS.items()}
    return triton.Config(settings, **options)
