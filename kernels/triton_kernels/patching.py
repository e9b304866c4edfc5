"""`patch_triton`: making every kernel in the process look its config up."""

import functools
import importlib.util
import math
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from foretune.kernels import triton_internals
from foretune.kernels.configs import lookup
from foretune.kernels.configs.in_force import in_force
from foretune.kernels.errors import UnknownTritonError, warn_once
from foretune.kernels.factory.call_site import register_plan_holder
from foretune.kernels.inductor import hooks
from foretune.kernels.modes import current_mode
from foretune.kernels.triton_kernels import compiling
from foretune.kernels.triton_kernels.autotuner_state import is_refusal, run_once
from foretune.kernels.triton_kernels.candidates import twin_of
from foretune.kernels.triton_kernels.choosing import model_of
from foretune.kernels.triton_kernels.definition import PlainSpec, TritonSpec, name_of, under_heuristics
from foretune.kernels.triton_kernels.keys import Args, Kwargs, TritonConfig
from foretune.kernels.triton_kernels.launcher import Launcher
from foretune.kernels.triton_kernels.source import layers_of, with_heuristics

_LAUNCHER = "_foretune_launcher"
"""The attribute in which a kernel keeps its launcher."""
_AS_WRITTEN = "_foretune_as_written"
"""An attribute of each plain kernel that is known to have no entries."""

_lock = threading.RLock()
_patch: "_Patch | None" = None


def patch_triton() -> None:
    """From now on, every `triton.autotune` kernel in this process looks its config up, and times nothing.

    So does each plain `triton.jit` kernel that has entries. It doesn't matter whether they are imported yet.
    `torch.compile` likewise looks up the choices that it would make by timing.
    """
    global _patch
    with _lock:
        hooks.is_patched = True
        hooks.install()
        if _patch is None and importlib.util.find_spec("triton"):
            try:
                _patch = _Patch()
            except UnknownTritonError as error:
                warn_once(f"Triton is left as it is, and may time configs at a launch: {error}")


def unpatch_triton() -> None:
    """Undo `patch_triton`. Triton's autotuner then times each key that it has not timed before."""
    global _patch
    with _lock:
        hooks.is_patched = False
        if _patch is not None:
            _patch.undo()
            _patch = None


class _Patch:
    def __init__(self) -> None:
        autotuner, plain = triton_internals.Autotuner, (triton_internals.JITFunction, triton_internals.Heuristics)
        run, prune, bench = triton_internals.attributes(autotuner, "run", "prune_configs", "_bench")
        triton_internals.refusals()
        triton_internals.times_a_lone_config()  # It runs the autotuner, which must still be Triton's.
        self._is_on, self._thread = True, threading.local()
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
        compiling.find_launcher = self._launcher_for
        if not compiling.hook_into_torch():
            warn_once("this torch traces Triton kernels in an unknown way, so torch.compile may time their configs")

    def undo(self) -> None:
        # A library that has wrapped one of our methods since keeps its wrapper, and ours just passes calls on.
        self._is_on = False
        for kind, name, tritons, ours in self._changes:
            if vars(kind).get(name) is ours:
                setattr(kind, name, tritons) if tritons else delattr(kind, name)
        self.forget_plans()
        for kernel in list(self._kernels.values()):
            if launcher := vars(kernel).pop(_LAUNCHER, None):
                launcher.state.withdraw()
        compiling.find_launcher = None
        compiling.hook_into_torch()

    def forget_plans(self) -> None:
        """A plain kernel may have entries now."""
        for kernel in list(self._kernels.values()):
            vars(kernel).pop(_AS_WRITTEN, None)

    def _launcher_for(self, kernel: Any, args: Args, kwargs: Kwargs) -> Launcher | None:
        """What launches an autotuner or a jit function, or None if there is nothing to choose."""
        with _lock:
            launcher: Launcher | None = vars(kernel).get(_LAUNCHER)
            if isinstance(kernel, triton_internals.Autotuner):
                if len(kernel.configs) < 2 or not self._is_on or vars(kernel).keys() & {"is_twin", "launcher"}:
                    return None
                if launcher is None or launcher.autotuner is not kernel:  # A copy has its original's attributes.
                    launcher = Launcher(TritonSpec(name_of(kernel), kernel))
            elif launcher is None and _AS_WRITTEN not in vars(kernel):
                name, model = name_of(kernel), model_of((*args, *kwargs.values()))
                is_wanted = lookup.tuner is not None and lookup.tuner.names(name)
                if is_wanted or (model and in_force(model).has_entries_of(name)):
                    launcher = Launcher(PlainSpec.of(name, kernel))
            self._keep(kernel, launcher)
        return launcher

    def _keep(self, kernel: Any, launcher: Launcher | None) -> None:
        vars(kernel).update({_LAUNCHER: launcher} if launcher else {_AS_WRITTEN: True})
        self._kernels[id(kernel)] = kernel

    def _run(self, tritons: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(tritons)
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            launcher = kernel.__dict__.get(_LAUNCHER)
            if launcher is None or launcher.autotuner is not kernel:
                if is_dynamo_compiling():
                    return torch.compiler.disable(run)(kernel, *args, **kwargs)
                launcher = self._launcher_for(kernel, args, kwargs)
            return launcher.launch(args, kwargs) if launcher else tritons(kernel, *args, **kwargs)

        return run

    def _prune(self, tritons: Callable[..., Any]) -> Callable[..., Any]:
        """Only a subclass with a `run` of its own comes here with a launch's arguments."""

        def prune_configs(kernel: Any, kwargs: Kwargs) -> Any:
            args = tuple((getattr(kernel, "nargs", None) or {}).values())
            if "warmup" in kwargs and (launcher := self._launcher_for(kernel, args, kwargs)):
                self._thread.offer = _Offer(launcher, args, kwargs)
                return list(self._thread.offer.configs)
            return tritons(kernel, kwargs)

        return prune_configs

    def _bench(self, tritons: Callable[..., Any]) -> Callable[..., Any]:
        def bench(kernel: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
            offer = getattr(self._thread, "offer", None)
            if self._is_on and offer and any(config is offered for offered in offer.configs):
                return offer.times(config, lambda autotuner: tritons(autotuner, *args, config=config, **kwargs))
            if self._is_on and "is_twin" not in vars(kernel):
                hooks.refuse_timing(name_of(kernel), "Triton")
            return tritons(kernel, *args, config=config, **kwargs)

        return bench

    def _with_grid(self, tritons: Callable[..., Any]) -> Callable[..., Any]:
        """`kernel[grid]`, which unlike `run` is not on the path of an autotuner's launches."""
        partial = functools.partial

        def with_grid(kernel: Any, grid: Any) -> Any:
            try:
                if kernel._foretune_as_written:  # One Python call fewer than Triton's way, which pays for the test.
                    return partial(kernel.run, grid=grid, warmup=False)
            except AttributeError:
                pass
            if is_dynamo_compiling() or not self._is_on:
                return tritons(kernel, grid)
            return partial(self._run_plain, kernel, grid=grid, warmup=False)

        return with_grid

    def _run_plain(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(self._run_plain)(kernel, *args, **kwargs)
        if not self._is_on:
            return kernel.run(*args, **kwargs)
        if launcher := kernel.__dict__.get(_LAUNCHER):
            return launcher.launch(args, kwargs)
        *heuristics, jitted = layers_of(kernel)
        is_plain = under_heuristics(kernel) is jitted and isinstance(jitted, triton_internals.JITFunction)
        if is_plain and (launcher := self._launcher_for(jitted, args, kwargs)):
            positional = dict(zip(jitted.arg_names, args, strict=False))
            return launcher.launch(args, with_heuristics(heuristics, positional, kwargs))
        self._keep(kernel, None)
        return kernel.run(*args, **kwargs)


class _Offer:
    """The configs that a subclass with its own `run` gets for a launch: our choice, and the others in case that fails.

    It may store their times, so none is invented. The first config that runs gets a true one, and the rest get NaN.
    In mode `strict` that one gets NaN too, unless its entry has the time.
    """

    def __init__(self, launcher: Launcher, args: Args, kwargs: Kwargs) -> None:
        chooser = launcher.chooser(launcher.follow_edits().launch_of(args, kwargs))
        first = next(chooser.choices(current_mode()))
        others = [choice.config for choice in chooser.choices("default") if choice.config != first.config]
        self.configs = [launcher.state.mark(config) for config in (first.config, *others)]
        self._autotuner, self._entry = launcher.autotuner, first.entry if first.source == "exact" else None
        self._winner: TritonConfig | None = None

    def times(self, config: TritonConfig, bench: Callable[[Any], Any]) -> Any:
        """What `_bench` returns for one of `configs`. `bench(autotuner)` calls Triton's own."""
        if self._winner is not None and config is not self._winner:
            return [math.nan] * 3
        autotuner, entry = self._autotuner, self._entry if config is self.configs[0] else None
        if entry or current_mode() == "strict":
            autotuner, inner = twin_of(autotuner, do_bench=run_once), autotuner.fn
            if not autotuner.user_defined_post_hook:  # Which would need a trial run to clean up after.
                # Only to see that the config still fits the device, which a new compiler may change.
                autotuner.fn = SimpleNamespace(run=lambda *args, **kwargs: triton_internals.load(inner, args, kwargs))
        if is_refusal(times := bench(autotuner)):
            return times
        self._winner = config
        return [entry.time_us / 1000] * 3 if entry and entry.time_us else times
