"""Under `torch.compile` and `wrap_triton`, where a launch never reaches `run` and Inductor would time the configs.

Both trace a launch through one method of torch's. We look the config up there, and hand on a kernel with only that.
"""

import contextlib
import functools
import hashlib
import re
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from foretune.kernels import triton_internals
from foretune.kernels.configs import lookup
from foretune.kernels.errors import warn_once
from foretune.kernels.folders import config_folders
from foretune.kernels.modes import current_mode
from foretune.kernels.triton_kernels.autotuner_state import Args, Kwargs, would_time
from foretune.kernels.triton_kernels.choosing import model_of
from foretune.kernels.triton_kernels.launcher import Launcher
from foretune.kernels.triton_kernels.pruning import LaunchArguments, TritonConfig
from foretune.kernels.triton_kernels.resetting import define_op, trace_reset
from foretune.kernels.triton_kernels.symbolic import chooser_for_symbols

LauncherFinder = Callable[[Any, Args, Kwargs], Launcher | None]

_find_launcher: LauncherFinder | None = None
# Torch keeps every kernel that it is handed, and `wrap_triton` may come here at every launch.
_with_one_config: weakref.WeakKeyDictionary[Launcher, dict[str, Any]] = weakref.WeakKeyDictionary()
_best_config_is_read: weakref.WeakSet[Launcher] = weakref.WeakSet()


def take_over(find_launcher: LauncherFinder | None) -> None:
    """Say how to find the launchers of kernels that aren't `tunable`, or with None that they have none."""
    global _find_launcher
    _find_launcher = find_launcher
    if not hook_into_torch() and find_launcher:
        warn_once(
            "this torch traces Triton kernels in a way that we don't know, so torch.compile may time their configs"
        )


def outside_the_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return torch.compiler.disable(function)(*args, **kwargs)


def hook_into_torch() -> bool:
    """Whether traced launches now come here."""
    _tag_compile_caches()
    return _hook()


@functools.cache
def _hook() -> bool:
    try:
        from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier

        torchs = TritonHOPifier.call_triton_kernel
    except (ImportError, AttributeError):
        return False

    def call_triton_kernel(tracer: Any, variable: Any, args: Any, kwargs: Kwargs, frame: Any) -> Any:
        return torchs(tracer, *_with_config(tracer, variable, args, kwargs, frame), frame)

    define_op()
    TritonHOPifier.call_triton_kernel = call_triton_kernel  # type: ignore[method-assign, assignment]
    return True


def _tag_compile_caches() -> None:
    """Torch's cache of traced `triton_op`s goes by their source, so it would go on serving the configs of old files."""
    digest = hashlib.sha256(f"{current_mode()} {_find_launcher is None} {lookup.tuner is None}".encode())
    for folder in config_folders():
        with contextlib.suppress(OSError):
            for path in sorted(folder.glob("*.json")):
                digest.update(_digest_of(path, path.stat().st_mtime_ns) if path.is_file() else b"")
    theirs = re.sub(r"\+foretune-\w+", "", torch.compiler.config.cache_key_tag)
    torch.compiler.config.cache_key_tag = f"{theirs}+foretune-{digest.hexdigest()[:12]}"


@functools.lru_cache(maxsize=256)
def _digest_of(path: Any, stamp: int) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _with_config(tracer: Any, variable: Any, args: Any, kwargs: Kwargs, frame: Any) -> tuple[Any, Any, Kwargs]:
    """What torch is to trace instead. `frame` is Dynamo's, and None under `wrap_triton`."""
    import triton

    kernel, launcher = variable.kernel, getattr(variable.kernel, "launcher", None)
    if not isinstance(launcher, Launcher):
        launcher = None
    if variable.grid is None or not (launcher or _find_launcher):
        return variable, args, kwargs
    # While tuning, only a branch of `torch.cond` or the like is traced, and its graph can make an ordinary launch.
    is_simple = type(kernel) is triton_internals.Autotuner and not (kernel.early_config_prune or kernel.perf_model)
    if lookup.tuner and frame and is_simple and not torch.compiler.is_exporting():
        return variable, args, kwargs
    example = _example if frame else lambda value: value
    launch = (
        tuple(map(example, args)),
        {**{name: example(value) for name, value in kwargs.items()}, "grid": example(variable.grid), "warmup": False},
    )
    launcher = launcher or (_find_launcher and _find_launcher(kernel, *launch))
    if not launcher:
        return variable, args, kwargs
    try:
        config = _choose(launcher, *launch, frame)
    except Exception as error:
        if frame is None:
            raise
        # The graph breaks, and the launch is an ordinary one, which raises any error as it is.
        tracer.raise_unsupported(str(error))
    tunable, examples = launcher.tunable, launcher.tunable.named(*launch)
    if not _is_traced(examples):
        launcher.state.enter(key := launcher.state.key(*launch), config, tunable, examples)
        launcher.state.note(key, config, examples)
    # An exported program must run without us.
    elif tunable.reset_to_zero and not torch.compiler.is_exporting() and would_time(tunable, examples):
        trace_reset(tunable, examples, dict(zip(kernel.arg_names, args, strict=False)) | kwargs, frame)
    if launcher.is_plain:
        config = _complete(config, launch[1])
        kwargs = {name: value for name, value in kwargs.items() if name not in config.all_kwargs()}
    known = _with_one_config.setdefault(launcher, {})
    if (text := repr(config.all_kwargs())) not in known:
        known[text] = triton.autotune([config], key=[])(launcher.tunable.kernel)
    return type(variable)(known[text], None, variable.grid), args, kwargs


def _choose(launcher: Launcher, args: Args, kwargs: Kwargs, frame: Any) -> TritonConfig:
    mode = current_mode()
    launcher.follow_edits_if_any()
    tunable = launcher.tunable
    if frame and "best_config" in frame.f_code.co_names:
        _best_config_is_read.add(launcher)
    # Remembered, because after the break Dynamo tries each function on the way to the launch.
    if frame and launcher in _best_config_is_read:
        raise NotImplementedError(f"the function that launches {tunable.name} reads best_config, which no graph sets")
    if (mode == "torch" and tunable.reference) or not isinstance(tunable.jitted, triton_internals.JITFunction):
        raise NotImplementedError(f"{tunable.name} can't be in a graph in mode torch, or under TRITON_INTERPRET")
    arguments = tunable.named(args, kwargs)
    if _is_traced(arguments):
        chooser = chooser_for_symbols(tunable, arguments, model_of(arguments), mode)
    else:
        chooser = launcher.chooser(args, kwargs)
    config = launcher.kernel.best_config = next(chooser.choices(mode)).config
    return config


def _is_traced(arguments: LaunchArguments) -> bool:
    real = (torch.Tensor, torch.nn.Parameter)
    return torch.compiler.is_compiling() or any(type(value) not in real for value in arguments.tensors())


def _complete(options: TritonConfig, kwargs: Kwargs) -> TritonConfig:
    """A plain kernel's config names only what was tuned, and Inductor wants every option."""
    import triton

    given = {name: kwargs[name] for name in ("num_warps", "num_stages") if kwargs.get(name) is not None}
    return triton.Config({}, **given | options.all_kwargs())


def _example(variable: Any) -> Any:
    """The constant, fake tensor or symbolic number that one of Dynamo's variables stands for."""
    variable = variable.realize()
    if hasattr(variable, "get_tensor"):  # A tensor descriptor.
        return SimpleNamespace(base=_example(variable.get_tensor()))
    if "proxy" in vars(variable):
        return variable.proxy.node.meta["example_value"]
    if isinstance(vars(variable).get("items"), list):
        return tuple(map(_example, variable.items))
    return variable.as_python_constant() if variable.is_python_constant() else variable
