"""Under `torch.compile` and `wrap_triton`, where a launch never reaches `run` and Inductor would time the configs.

Both trace a launch through one method of torch's. We look the config up there, and hand on a kernel with only that.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor

from foretune.kernels import triton_internals
from foretune.kernels.compiler_internals import TracedLaunch, edit_triton_launches
from foretune.kernels.configs import lookup
from foretune.kernels.inductor import hooks, launches
from foretune.kernels.modes import current_mode
from foretune.kernels.triton_kernels.autotuner_state import would_time
from foretune.kernels.triton_kernels.definition import TritonSpec
from foretune.kernels.triton_kernels.keys import Args, Kwargs, Launch, TritonConfig, tensors_in
from foretune.kernels.triton_kernels.launcher import Launcher
from foretune.kernels.triton_kernels.symbolic import chooser_for_symbols

find_launcher: Callable[[Any, Args, Kwargs], Launcher | None] | None = None
"""Finds the launchers of kernels that aren't `tunable`, while Triton is patched."""

_MOST_GRIDS = 1024
# Torch keeps every kernel that it is handed, and `wrap_triton` may come here at every launch.
_with_one_config: weakref.WeakKeyDictionary[Launcher, dict[str, Any]] = weakref.WeakKeyDictionary()
_best_config_is_read: weakref.WeakSet[Launcher] = weakref.WeakSet()
_zeroed: set[tuple[Any, ...]] = set()


def hook_into_torch() -> bool:
    """Whether traced launches now come here."""
    hooks.install()  # Torch's cache of traced `triton_op`s goes by their source, and would serve old files' configs.
    _zeroing_op()  # Before anything is traced, since a graph from torch's cache may hold it.
    return edit_triton_launches(_give_one_config)


def _give_one_config(traced: TracedLaunch) -> None:
    import triton

    kernel, is_exporting = traced.kernel, torch.compiler.is_exporting()
    launcher = getattr(kernel, "launcher", None)
    if not isinstance(launcher, Launcher):
        launcher = find_launcher(kernel, *traced.values()) if find_launcher else None
    if launcher is None:
        return
    spec = launcher.follow_edits()
    launch = spec.launch_of(*traced.values())
    tensors = tensors_in(*launch.values())
    is_real = not torch.compiler.is_compiling() and all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
    try:
        config = spec.autotuner.best_config = _choose(launcher, launch, traced.frame, is_real)
    except Exception as error:
        if traced.frame:  # The launch is then an ordinary one, which raises any error as it is.
            traced.break_graph(str(error))
        raise
    if is_real:
        launcher.state.enter(spec, config, launch)
        launcher.state.note(config, launch)
    # An exported program must run without us.
    elif spec.autotuner.reset_to_zero and not is_exporting and would_time(spec, launch):
        _trace_reset(spec, launch, traced)
    is_tuned_later = lookup.tuner is not None and not (is_real or is_exporting)
    # The graph needs a grid for each config that tuning may try.
    configs = [config, *itertools.islice(spec.configs(launch), _MOST_GRIDS)] if is_tuned_later else [config]
    if spec.is_plain:  # Its config names only what was tuned, and Inductor wants every option.
        given = {name: x for name, x in launch.kwargs.items() if name in ("num_warps", "num_stages") and x is not None}
        configs = [triton.Config({}, **given | config.all_kwargs())]
        traced.kwargs = {name: value for name, value in traced.kwargs.items() if name not in config.all_kwargs()}
    if is_tuned_later:
        # Inductor finds a config's grid by its stages too, and misses where those are left to Triton.
        configs = [triton.Config(each.kwargs, each.num_warps, each.num_stages or 1) for each in configs]
        traced.replace_kernel(triton.autotune(configs, key=[])(spec.autotuner.fn))
        traced.stamp = _ordinary_launches(launcher, launch)
        return
    known = _with_one_config.setdefault(launcher, {})
    if (text := repr(configs[0].all_kwargs())) not in known:
        known[text] = triton.autotune(configs, key=[])(spec.autotuner.fn)
    traced.replace_kernel(known[text])


def _ordinary_launches(launcher: Launcher, traced: Launch) -> Callable[[Any], None]:
    """A stamp that has the graph make an ordinary launch, which is tuned, in place of the one that it holds."""

    def launch(given: Kwargs, grid: Any) -> Any:
        if not callable(traced["grid"]) and isinstance(traced["grid"], tuple | list):
            grid = tuple((grid(traced) if callable(grid) else grid)[: len(traced["grid"])])
        args = tuple(given.get(name, value) for name, value in traced.positional.items())
        kwargs = {name: given.get(name, value) for name, value in traced.kwargs.items()}
        return launcher.launch(args, kwargs | {"grid": grid})

    def by_inductor(kernel: Any, args: Any) -> bool:
        if kernel.saves_binary:  # A C++ wrapper, as in AOTInductor, is built from what the kernel's own launch saves.
            return False
        given = {name: value for name, value in kernel.named(args).items() if name in kernel.types}
        launch(given, functools.partial(kernel.grid, args))
        return True

    def stamp(kernel: Any) -> None:
        kernel.restore_value = [word]  # Inductor copies this into the source.
        kernel.run = lambda *args, grid, **kwargs: launch(
            dict(zip(kernel.arg_names, args, strict=False)) | kwargs, grid
        )

    word = launches.watch(by_inductor)
    return stamp


def _choose(launcher: Launcher, launch: Launch, frame: Any, is_real: bool) -> TritonConfig:
    spec, mode = launcher.spec, current_mode()
    if frame and "best_config" in frame.f_code.co_names:
        _best_config_is_read.add(launcher)
    # Remembered, because after the break Dynamo tries each function on the way to the launch.
    if frame and launcher in _best_config_is_read:
        raise NotImplementedError(f"the function that launches {spec.name} reads best_config, which no graph sets")
    if (mode == "torch" and spec.reference) or not isinstance(spec.jitted, triton_internals.JITFunction):
        raise NotImplementedError(f"{spec.name} can't be in a graph in mode torch, or under TRITON_INTERPRET")
    chooser = launcher.chooser(launch) if is_real else chooser_for_symbols(spec, launch, mode)
    return next(chooser.choices(mode)).config


def _trace_reset(spec: TritonSpec, launch: Launch, traced: TracedLaunch) -> None:
    """Inductor zeroes the `reset_to_zero` tensors after it has timed configs, and we hand it only one."""
    given = dict(zip(spec.autotuner.arg_names, traced.args, strict=False)) | traced.kwargs
    sizes = [name for name in spec.layout.key if name in given and type(launch[name]) in (int, SymInt)]
    kind = spec.layout.problem_of(launch | dict.fromkeys(sizes, 1)).typed
    for name in spec.autotuner.reset_to_zero:
        if isinstance(launch.get(name), Tensor) and not traced.is_new_zeros(given[name]):
            traced.call_first(_zeroing_op(), given[name], f"{spec.name}:{name}:{kind}", [given[n] for n in sizes])


@functools.cache
def _zeroing_op() -> Any:
    @torch.library.custom_op("foretune_triton::zero_at_first_launch", mutates_args=["tensor"])
    def zero_at_first_launch(tensor: Tensor, name: str, sizes: list[int]) -> None:
        if (key := (name, tensor.device, *sizes)) not in _zeroed:
            _zeroed.add(key)
            tensor.zero_()

    return torch.ops.foretune_triton.zero_at_first_launch.default
