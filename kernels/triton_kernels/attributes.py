"""The attributes of Triton's autotuner that programs read and set after a kernel is defined."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from foretune.kernels.errors import DefinitionError
from foretune.kernels.triton_kernels.candidates import ConfigList
from foretune.kernels.triton_kernels.definition import Tunable, argument_names, register
from foretune.kernels.triton_kernels.pruning import Pruning, TritonConfig
from foretune.kernels.triton_kernels.spelling import spell


def _pruning_attribute(field: str) -> Any:
    def write(self: "AutotunerAttributes", value: Any) -> None:
        old = self._pruning
        fields = {"early_config_prune": old.early_config_prune, "perf_model": old.perf_model, "top_k": old.top_k}
        self._list_configs(self.configs, Pruning.parse(fields | {field: value}))

    return property(lambda self: getattr(self._pruning, field), write)


def _names_attribute(field: str) -> Any:
    def write(self: "AutotunerAttributes", names: Sequence[str] | None) -> None:
        self._redefine(**{field: argument_names(field, names, self._tunable.kernel)})

    return property(lambda self: list(getattr(self._tunable, field)), write)


def _hook_attribute(field: str) -> Any:
    def write(self: "AutotunerAttributes", hook: Callable[..., object] | None) -> None:
        self._redefine(**{field: None if hook is _no_hook else hook})

    return property(lambda self: getattr(self._tunable, field) or _no_hook, write)


def _no_hook(*args: Any, **kwargs: Any) -> None:
    """What Triton's autotuner has where it was given no hook."""


class AutotunerAttributes:
    """Setting one redefines the kernel, for later launches and for the tuner alike.

    `cache` has the config of each key that was launched, under Triton's form of the key. A config that the program
    puts there is used in place of an entry's.
    """

    early_config_prune = _pruning_attribute("early_config_prune")
    perf_model = _pruning_attribute("perf_model")
    configs_top_k = _pruning_attribute("top_k")
    reset_to_zero = _names_attribute("reset_to_zero")
    restore_value = _names_attribute("restore_value")
    pre_hook = _hook_attribute("pre_hook")
    post_hook = _hook_attribute("post_hook")

    def __init__(self, tunable: Tunable) -> None:
        self._tunable = tunable
        self.fn, self.base_fn, self.arg_names = tunable.kernel, tunable.function, tunable.kernel.arg_names
        self.best_config: TritonConfig | None = None
        self.cache: dict[Hashable, TritonConfig] = {}
        self._cached_by_us: dict[Hashable, TritonConfig] = {}

    def forget_plans(self) -> None:
        """Make later launches choose afresh. What the program put in `cache` stays."""
        ours, self._cached_by_us = self._cached_by_us, {}
        for key, config in list(ours.items()):
            if self.cache.get(key) is config:
                self.cache.pop(key, None)

    @property
    def configs(self) -> list[TritonConfig]:
        """The list itself, so that editing it counts too. It is empty for a kernel with a space."""
        return self._tunable.candidates.configs

    @configs.setter
    def configs(self, configs: Iterable[TritonConfig]) -> None:
        self._list_configs(configs, self._pruning)

    @property
    def keys(self) -> list[str]:
        return list(self._tunable.layout.key)

    @keys.setter
    def keys(self, names: Sequence[str]) -> None:
        layout = self._tunable.layout
        key = tuple(name for name in argument_names("key", names, self._tunable.kernel) if name in layout.parameters)
        self._redefine(layout=dataclasses.replace(layout, key=key))

    def prune_configs(self, kwargs: Mapping[str, Any]) -> list[TritonConfig]:
        """The configs worth timing for a launch with these arguments by name."""
        candidates, arguments = self._tunable.candidates, self._tunable.named((), kwargs)
        if isinstance(candidates, ConfigList):
            return candidates.worth_timing(arguments)
        return list(candidates.defaults(arguments))

    @property
    def _pruning(self) -> Pruning:
        return self._tunable.candidates.pruning

    def _list_configs(self, configs: Iterable[TritonConfig], pruning: Pruning) -> None:
        old, listed = self._tunable.candidates, configs if isinstance(configs, list) else list(configs)
        # A kernel with a space has an empty list, and putting that back must not end its space.
        if listed or isinstance(old, ConfigList):
            candidates = ConfigList(listed, pruning, old.rule)
            # As in Triton, whoever holds the list can go on editing it.
            candidates.configs, candidates.default = listed or candidates.configs, old.default
            self._redefine(candidates=candidates)
        elif pruning.early_config_prune or pruning.perf_model:
            raise DefinitionError("pruning needs a list of configs; with a space, give valid=")

    def _redefine(self, **changes: Any) -> None:
        self._tunable = dataclasses.replace(self._tunable, **changes)
        register(self._tunable)
        self.forget_plans()

    def _cache_key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
        """The key under which Triton would cache this launch. None for a lone config, which it never caches."""
        if len(self.configs) == 1:
            return None
        passed = dict(zip(self.arg_names, args, strict=False)) | {n: kwargs[n] for n in kwargs if n in self.arg_names}
        values = (_as_key(passed[name]) for name in self._tunable.layout.key if name in passed)
        return (*values, *(str(value.dtype) for value in passed.values() if hasattr(value, "dtype")))

    def _pinned(self, cache_key: Hashable) -> TritonConfig | None:
        """The config that the program has put in `cache` for a launch, if it has."""
        config = self.cache.get(cache_key)
        return None if config is self._cached_by_us.get(cache_key) else config


def _as_key(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_as_key, value))
    # Triton would keep a tensor alive here.
    return value if isinstance(value, Hashable) and not isinstance(value, Tensor) else spell(value)
