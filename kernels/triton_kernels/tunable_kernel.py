"""`TunableKernel`: what `@foretune.tunable` returns. Importing this imports Triton."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from foretune.kernels import triton_internals
from foretune.kernels.errors import DefinitionError
from foretune.kernels.triton_kernels.candidates import ConfigList
from foretune.kernels.triton_kernels.compiling import hook_into_torch
from foretune.kernels.triton_kernels.definition import Tunable, argument_names, register
from foretune.kernels.triton_kernels.launcher import Launcher
from foretune.kernels.triton_kernels.pruning import Pruning, TritonConfig


def _pruning_attribute(field: str) -> Any:
    def write(self: "TunableKernel", value: Any) -> None:
        old = self._pruning
        fields = {"early_config_prune": old.early_config_prune, "perf_model": old.perf_model, "top_k": old.top_k}
        self._list_configs(self.configs, Pruning.parse(fields | {field: value}))

    return property(lambda self: getattr(self._pruning, field), write)


def _names_attribute(field: str) -> Any:
    def write(self: "TunableKernel", names: Sequence[str] | None) -> None:
        self._redefine(**{field: argument_names(field, names, self._tunable.kernel)})

    return property(lambda self: list(getattr(self._tunable, field)), write)


def _hook_attribute(field: str) -> Any:
    def write(self: "TunableKernel", hook: Callable[..., object] | None) -> None:
        self._redefine(**{field: None if hook is _no_hook else hook})

    return property(lambda self: getattr(self._tunable, field) or _no_hook, write)


def _no_hook(*args: Any, **kwargs: Any) -> None:
    """What Triton's autotuner has where it was given no hook."""


class TunableKernel(triton_internals.Autotuner):  # type: ignore[misc]
    """Launched as `kernel[grid](...)`. `best_config` is the `triton.Config` of the latest launch.

    Setting one of the autotuner's attributes redefines the kernel, for later launches and for the tuner alike. It is
    an autotuner only so that torch will trace it, and uses none of that class's code.
    """

    use_cuda_graph = False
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
        self.__name__, self.__doc__ = self.base_fn.__name__, self.base_fn.__doc__
        self.launcher = Launcher(self, tunable)
        if not hook_into_torch():
            # Torch refuses to trace a kernel that has this, so the graph breaks and Inductor times nothing.
            self.user_defined_pre_hook = True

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
        return self._tunable.candidates.worth_timing(self._tunable.named((), kwargs))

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
        self.launcher.define(self._tunable)

    def __repr__(self) -> str:
        return f"<tunable kernel {self._tunable.name}>"

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launch. `kwargs` includes `grid` and `warmup`."""
        return self.launcher.launch(args, kwargs)

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile what this launch would run. As in Triton, a dtype may stand for a tensor."""
        return [self.run(*map(triton_internals.MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)]
