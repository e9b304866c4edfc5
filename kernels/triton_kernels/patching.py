"""`patch_triton`: making every kernel in the process look its config up."""

import functools
import importlib.util
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from foretune.kernels import triton_internals
from foretune.kernels.configs import lookup
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.errors import UnknownTritonError, warn_once
from foretune.kernels.factory.call_site import register_plan_holder
from foretune.kernels.modes import current_mode
from foretune.kernels.triton_kernels import compiling
from foretune.kernels.triton_kernels.adopted import AutotunersLauncher, PlainLauncher, is_plain, name_of
from foretune.kernels.triton_kernels.choosing import model_of
from foretune.kernels.triton_kernels.definition import layers_of
from foretune.kernels.triton_kernels.launcher import Args, Kwargs, Launcher

# What an autotuner must have for us to stand in for it.
_AUTOTUNERS_FIELDS = (
    *("fn", "arg_names", "configs", "keys", "cache", "reset_to_zero", "restore_value", "early_config_prune"),
    *("perf_model", "pre_hook", "post_hook", "user_defined_pre_hook", "user_defined_post_hook"),
)
_LAUNCHER = "_foretune_launcher"
"""The attribute in which a kernel keeps its launcher. It is None for one that is left to Triton."""

_lock = threading.RLock()
_patch: "_Patch | None" = None


def patch_triton() -> None:
    """From now on, every `triton.autotune` kernel in this process looks its config up, and times nothing.

    So does each plain `triton.jit` kernel that has entries. It doesn't matter whether they are imported yet.
    """
    global _patch
    with _lock:
        if _patch is None and importlib.util.find_spec("triton"):
            try:
                _patch = _Patch()
            except UnknownTritonError as error:
                warn_once(f"Triton is left as it is, and may time configs at a launch: {error}")


def unpatch_triton() -> None:
    """Undo `patch_triton`. Triton's autotuner then times each key that it meets, as if it were new."""
    global _patch
    with _lock:
        if _patch is not None:
            _patch.undo()
            _patch = None


class _Patch:
    def __init__(self) -> None:
        autotuner, plain = triton_internals.Autotuner, (triton_internals.JITFunction, triton_internals.Heuristics)
        run, prune, bench = triton_internals.attributes(autotuner, "run", "prune_configs", "_bench")
        triton_internals.refusals()
        triton_internals.attributes(_sample_autotuner(), *_AUTOTUNERS_FIELDS)
        self._is_on = True
        self._kernels: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        changes = [
            (autotuner, "run", self._run(run)),
            (autotuner, "prune_configs", self._prune(prune)),
            (autotuner, "_bench", self._bench(bench)),
            *((kind, "__getitem__", self._with_grid(kind.__getitem__)) for kind in plain),
        ]
        self._changes = [(kind, name, vars(kind).get(name), ours) for kind, name, ours in changes]
        for kind, name, ours in changes:
            setattr(kind, name, ours)
        register_plan_holder(self)
        compiling.take_over(self._launcher_for)

    def undo(self) -> None:
        # A library that has wrapped one of our methods since keeps its wrapper, and ours just passes calls on.
        self._is_on = False
        for kind, name, tritons, ours in self._changes:
            if vars(kind).get(name) is ours:
                setattr(kind, name, tritons) if tritons else delattr(kind, name)
        for kernel in list(self._kernels.values()):
            if launcher := vars(kernel).pop(_LAUNCHER, None):
                launcher.forget_plans()
        compiling.take_over(None)

    def forget_plans(self) -> None:
        """A plain kernel may have entries now."""
        for kernel in list(self._kernels.values()):
            if vars(kernel).get(_LAUNCHER) is None:
                vars(kernel).pop(_LAUNCHER, None)

    def _launcher_for(self, kernel: Any, args: Args, kwargs: Kwargs) -> Launcher | None:
        """What launches an autotuner or a jit function, or None if there is nothing to choose."""
        launcher: Launcher | None = vars(kernel).get(_LAUNCHER)
        with _lock:
            if isinstance(kernel, triton_internals.Autotuner):
                if len(kernel.configs) < 2:
                    return None
                if launcher is None or launcher.kernel is not kernel:  # A copy has its original's attributes.
                    launcher = AutotunersLauncher(kernel)
            elif _LAUNCHER not in vars(kernel):
                name, model = name_of(kernel), model_of(dict(enumerate(args)) | kwargs)
                is_wanted = lookup.tuner is not None and lookup.tuner.names(name)
                if is_wanted or (model and in_force(model).has_entries_of(name)):
                    launcher = PlainLauncher(kernel, name)
            self._keep(kernel, launcher)
        return launcher

    def _keep(self, kernel: Any, launcher: Launcher | None) -> None:
        vars(kernel)[_LAUNCHER], self._kernels[id(kernel)] = launcher, kernel

    def _run(self, tritons: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(tritons)
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            launcher = kernel.__dict__.get(_LAUNCHER)
            if launcher is None or launcher.kernel is not kernel:
                if is_dynamo_compiling():
                    return compiling.outside_the_graph(run, kernel, *args, **kwargs)
                launcher = self._launcher_for(kernel, args, kwargs) if self._is_on else None
            return launcher.launch(args, kwargs) if launcher else tritons(kernel, *args, **kwargs)

        return run

    def _prune(self, tritons: Callable[..., Any]) -> Callable[..., Any]:
        """For a subclass with a `run` of its own, which gets one config to choose from."""

        def prune_configs(kernel: Any, kwargs: Kwargs) -> Any:
            if self._is_on and "warmup" in kwargs and not getattr(kernel, "is_pruning", False):
                args = tuple(kernel.nargs.values())
                if launcher := self._launcher_for(kernel, args, kwargs):
                    return [next(launcher.chooser(args, kwargs).choices(current_mode())).config]
            return tritons(kernel, kwargs)

        return prune_configs

    def _bench(self, tritons: Callable[..., Any]) -> Callable[..., Any]:
        def bench(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            return [0.0] * 3 if self._is_on else tritons(kernel, *args, **kwargs)

        return bench

    def _with_grid(self, tritons: Callable[..., Any]) -> Callable[..., Any]:
        """`kernel[grid]`, which unlike `run` is not on the path of an autotuner's launches."""

        def with_grid(kernel: Any, grid: Any) -> Any:
            if is_dynamo_compiling():
                return tritons(kernel, grid)
            if kernel.__dict__.get(_LAUNCHER, self._is_on):
                return functools.partial(self._run_plain, kernel, grid=grid, warmup=False)
            return functools.partial(kernel.run, grid=grid, warmup=False)

        return with_grid

    def _run_plain(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return compiling.outside_the_graph(self._run_plain, kernel, *args, **kwargs)
        if launcher := kernel.__dict__.get(_LAUNCHER):
            return launcher.launch(args, kwargs)
        *heuristics, jitted = layers_of(kernel)
        launcher = self._launcher_for(jitted, args, kwargs) if is_plain(kernel) else None
        if launcher is None:
            self._keep(kernel, None)
            return kernel.run(*args, **kwargs)
        for layer in heuristics:
            for name, heuristic in layer.values.items():
                kwargs[name] = heuristic({**dict(zip(layer.arg_names, args, strict=False)), **kwargs})
        return launcher.launch(args, kwargs)


def _sample_autotuner() -> Any:
    import triton

    def function() -> None:
        pass

    try:
        sample = triton_internals.Autotuner(function, [], [triton.Config({})], [], None, None)
        sample.configs[0].all_kwargs()
        inspect.signature(sample.prune_configs).bind({})
    except (TypeError, AttributeError) as error:
        raise UnknownTritonError(f"this Triton's autotuner is not one that we know ({error})") from error
    return sample
