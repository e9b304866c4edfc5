"""`TunableKernel`: what `@foretune.tunable` returns. Importing this imports Triton."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from foretune.kernels import triton_internals
from foretune.kernels.errors import DefinitionError, UsageError, unknown
from foretune.kernels.spec import Arguments, Knobs
from foretune.kernels.triton_kernels.candidates import OPTIONS, ConfigList, ConfigSpace
from foretune.kernels.triton_kernels.compiling import hook_into_torch
from foretune.kernels.triton_kernels.launcher import Launcher
from foretune.kernels.triton_kernels.spelling import as_knob, as_list
from foretune.kernels.triton_kernels.tunable_spec import TunableSpec

_NAME_LISTS = ("keys", "reset_to_zero", "restore_value")
_HOOKS = ("pre_hook", "post_hook")
_DEFINING = (*_NAME_LISTS, *_HOOKS, "configs", "early_config_prune", "perf_model", "configs_top_k")


class TunableKernel(triton_internals.Autotuner):  # type: ignore[misc]
    """Triton's autotuner, launched as under `patch_triton`. A kernel with a space has no `configs`.

    `names` and `options` are the autotuner's own, and `fields` are those of its spec.
    """

    def __init__(self, kernel: Any, names: Arguments, options: Arguments, default: Any, fields: Arguments) -> None:
        names = {option: _argument_names(option, listed, kernel) for option, listed in names.items()}
        super().__init__(kernel, kernel.arg_names, **names, **options)
        if space := fields["knob_space"]:
            self.configs: list[Any] = []
        self.best_config, self.nargs = None, {}  # type: ignore[var-annotated]
        self.__name__, self.__doc__ = self.base_fn.__name__, self.base_fn.__doc__
        knobs = None if default is None else self._complete(default, space)
        self.launcher = Launcher(TunableSpec(autotuner=self, default_knobs=knobs, **fields))
        if not hook_into_torch():
            # Torch refuses to trace a kernel that has this, so the graph breaks and Inductor times nothing.
            self.user_defined_pre_hook = True

    def _complete(self, default: Any, space: ConfigSpace | None) -> Knobs:
        """The first candidate that has the values in `default`."""
        if hasattr(default, "all_kwargs"):
            # A `triton.Config` has every option, whether or not its writer meant to set it.
            unmeant = OPTIONS.keys() - space.values.keys() if space else ()
            default = {name: value for name, value in default.all_kwargs().items() if name not in unmeant}
        if not isinstance(default, Mapping):
            raise DefinitionError("default must be a dict of knob values or a triton.Config")
        candidates = space or ConfigList(self)
        firsts = {name: values[0] for name, values in space.values.items()} if space else {}
        wanted = {name: as_knob(value) for name, value in {**firsts, **default}.items()}
        listed = map(candidates.knobs_of, self.configs)
        knobs = next((each for each in listed if all(each.get(n) == v for n, v in wanted.items())), wanted)
        try:
            candidates.check(knobs)
        except UsageError as error:
            raise DefinitionError(f"the default is no candidate: {error}") from None
        return knobs

    def __setattr__(self, name: str, value: Any) -> None:
        """The tuner reads the spec without a launch, so a change redefines the kernel at once."""
        if name not in _DEFINING or "launcher" not in vars(self):
            super().__setattr__(name, value)
            return
        if name in _NAME_LISTS:
            value = _argument_names(name, value, self.fn)
        elif name in _HOOKS:
            super().__setattr__(f"user_defined_{name}", value is not None)
        elif name == "configs" and not isinstance(value, list):
            value = list(value)
        super().__setattr__(name, value)
        self.launcher.redefine()

    def __repr__(self) -> str:
        return f"<tunable kernel {self.launcher.spec.name}>"

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launch. `kwargs` includes `grid` and `warmup`."""
        return self.launcher.launch(args, kwargs)

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile what this launch would run. As in Triton, a dtype may stand for a tensor."""
        mocked = tuple(map(triton_internals.MockTensor.wrap_dtype, args))
        return [self.launcher.compile(mocked, {"grid": grid, "warmup": True, **kwargs})]


def _argument_names(option: str, names: Any, kernel: Any) -> list[str]:
    """The distinct `names`, which `option` gave and which must be the kernel's arguments."""
    listed = as_list(names or ())
    for name in listed:
        if name not in kernel.arg_names:
            raise DefinitionError(f"{option}: {unknown('argument', str(name), kernel.arg_names)}")
    return list(dict.fromkeys(listed))
