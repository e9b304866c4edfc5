"""`TunableKernel`: what `@foretune.tunable` returns. Importing this imports Triton."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from foretune.kernels import triton_internals
from foretune.kernels.errors import DefinitionError, UsageError
from foretune.kernels.problem import Kind
from foretune.kernels.triton_kernels.candidates import Candidates, ConfigList, ConfigSpace
from foretune.kernels.triton_kernels.compiling import hook_into_torch
from foretune.kernels.triton_kernels.definition import Tunable, argument_names, fields_of, register
from foretune.kernels.triton_kernels.launcher import Launcher
from foretune.kernels.triton_kernels.pruning import Rule, TritonConfig, TunablePruning

_NAME_LISTS = ("keys", "reset_to_zero", "restore_value")
_HOOKS = ("pre_hook", "post_hook")
_DEFINING = (*_NAME_LISTS, *_HOOKS, "configs", "early_config_prune", "perf_model", "configs_top_k")


class TunableKernel(triton_internals.Autotuner):  # type: ignore[misc]
    """Triton's autotuner, launched as under `patch_triton`, with `metadata` for the tuner.

    `options` are the autotuner's own. A kernel with a `space` has no `configs`.
    """

    configs: list[TritonConfig]

    def __init__(
        self,
        kernel: Any,
        options: Mapping[str, Any],
        name: str,
        space: Mapping[str, Any] | None,
        valid: Rule | None,
        default: Any,
        metadata: Mapping[str, Any],
    ) -> None:
        super().__init__(kernel, kernel.arg_names, **options)
        self._name, self._valid, self._metadata = name, valid, metadata
        self._space = None if space is None else ConfigSpace(space, valid)
        self.configs = self.configs if space is None else []
        self.best_config, self.nargs = None, {}  # type: ignore[var-annotated]
        self.__name__, self.__doc__ = self.base_fn.__name__, self.base_fn.__doc__
        self._default = None if default is None else self._candidates().complete_default(default)
        self.launcher = Launcher(self, self._define)
        if not hook_into_torch():
            # Torch refuses to trace a kernel that has this, so the graph breaks and Inductor times nothing.
            self.user_defined_pre_hook = True

    def __setattr__(self, name: str, value: Any) -> None:
        """The tuner reads the definition without a launch, so a change redefines the kernel at once."""
        if name not in _DEFINING or "launcher" not in vars(self):
            super().__setattr__(name, value)
            return
        if name in _NAME_LISTS:
            value = argument_names(name, value, self.fn)
        elif name in _HOOKS:
            super().__setattr__(f"user_defined_{name}", value is not None)
        elif name == "configs" and not isinstance(value, list):
            value = list(value)
        super().__setattr__(name, value)
        self.launcher.follow_edits()

    def _candidates(self) -> Candidates:
        if self.configs:
            return ConfigList(self.configs, TunablePruning(self, self._valid), self._valid)
        if self._space is None or self.early_config_prune or self.perf_model:
            raise DefinitionError(f"{self._name} needs a list of configs, or a space with valid= in place of pruning")
        return self._space

    def _define(self) -> Tunable:
        candidates = self._candidates()
        candidates.default = self._default
        self._tunable = Tunable(**fields_of(self, self._name, candidates), **self._metadata)
        try:
            for dtype in self._tunable.dtypes:
                self._tunable.layout.parse_kind(Kind.parse(self._name, dtype))
        except UsageError as error:
            raise DefinitionError(f"dtypes: {error}") from None
        register(self._tunable)
        return self._tunable

    def __repr__(self) -> str:
        return f"<tunable kernel {self._name}>"

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launch. `kwargs` includes `grid` and `warmup`."""
        return self.launcher.launch(args, kwargs)

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile what this launch would run. As in Triton, a dtype may stand for a tensor."""
        mocked = tuple(map(triton_internals.MockTensor.wrap_dtype, args))
        return [self.launcher.compile(mocked, {"grid": grid, "warmup": True, **kwargs})]
