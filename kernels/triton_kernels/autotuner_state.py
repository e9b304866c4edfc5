"""What Triton's autotuner leaves behind when it times a key: an entry in its `cache`, and its hooks' effects.

We time nothing, and a program may rely on both.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from foretune.kernels import triton_internals
from foretune.kernels.errors import UsageError
from foretune.kernels.triton_kernels.candidates import ConfigList
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import dtype_of, flattened, tensors_in
from foretune.kernels.triton_kernels.pruning import LaunchArguments, TritonConfig, copy_config, twin_of
from foretune.kernels.triton_kernels.spelling import spell

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class PassedOverError(UsageError):
    """The autotuner's own `_bench` gave a config an infinite time."""


class _Untimed(float):
    """The time of a config that runs and was not timed: not a number, yet less than a refused config's infinity."""

    def __lt__(self, other: float) -> bool:
        return other == math.inf


class AutotunerState:
    """As in Triton, a key is in `cache` from its first launch until the program removes it.

    What we put there are copies, whose ids are in `ours`. Any other config is the program's, and comes before an entry.
    """

    def __init__(self, autotuner: Any) -> None:
        self._autotuner = autotuner
        self.ours: set[int] = set()
        self._copies: dict[str, TritonConfig] = {}
        # What Triton has timed differs from rank to rank, so it is set aside. Its keys are not new, though.
        self._timed = {key: config for key, config in (autotuner.cache or {}).items() if self._was_timed(config)}
        for key, config in self._timed.items():
            autotuner.cache[key] = self.mark(config)

    def _was_timed(self, config: TritonConfig) -> bool:
        """Where in doubt, it counts as the program's, and is used as Triton would use it."""
        timings = getattr(self._autotuner, "configs_timings", None)
        return timings is not None and any(config is known for known in (*self._autotuner.configs, *timings))

    @property
    def resets(self) -> bool:
        """Whether a key's first launch may differ from the later ones."""
        names = ("reset_to_zero", "user_defined_pre_hook", "user_defined_post_hook")
        return any(getattr(self._autotuner, name, None) for name in names)

    def key(self, args: Args, kwargs: Kwargs) -> Hashable:
        """The key under which Triton would cache a launch. None for a lone config, which it never caches."""
        autotuner = self._autotuner
        if autotuner.cache is None or len(autotuner.configs) == 1:
            return None
        names = autotuner.arg_names
        passed = dict(zip(names, args, strict=False)) | {name: kwargs[name] for name in kwargs if name in names}
        values = (as_key(passed[name], self.resets) for name in autotuner.keys if name in passed)
        return (*values, *(str(value.dtype) for value in passed.values() if hasattr(value, "dtype")))

    def pinned(self, key: Hashable) -> TritonConfig | None:
        """The config that the program has put in `cache` for a key, if it has."""
        config = None if key is None else self._autotuner.cache.get(key)
        return None if id(config) in self.ours else config

    def mark(self, config: TritonConfig) -> TritonConfig:
        """A copy of `config` that is known for ours if it turns up in `cache`."""
        ours = self._copies.setdefault(repr(vars(config)), copy_config(config))
        self.ours.add(id(ours))
        return ours

    def note(self, key: Hashable, config: TritonConfig, arguments: LaunchArguments) -> None:
        if key is not None and self.pinned(key) is None and not _has_mocks(arguments):
            self._autotuner.cache[key] = self.mark(config)

    def withdraw(self) -> None:
        """Leave in `cache` only what Triton and the program have put there."""
        cache = self._autotuner.cache or {}
        for key in [key for key, config in cache.items() if id(config) in self.ours]:
            if key in self._timed:
                cache[key] = self._timed[key]
            else:
                del cache[key]

    def hook_arguments(self, config: TritonConfig, args: Args, kwargs: Kwargs) -> Kwargs:
        return {**dict(zip(self._autotuner.arg_names, args, strict=False)), **kwargs, **config.all_kwargs()}

    def enter(self, key: Hashable, config: TritonConfig, tunable: Tunable, arguments: LaunchArguments) -> None:
        """Before a launch with a new key, leave its arguments as Triton's timing would."""
        autotuner, args, kwargs = self._autotuner, tuple(arguments.args), dict(arguments.kwargs)
        if key is None or key in autotuner.cache or _has_mocks(arguments):
            return
        self._timed.pop(key, None)
        if not would_time(tunable, arguments):
            return
        # A `post_hook` cleans up after a trial run, so it needs one. A subclass may have its own reasons to refuse.
        if autotuner.user_defined_post_hook or triton_internals.has_own_bench(autotuner):
            twin = twin_of(autotuner, do_bench=run_once, nargs=dict(zip(autotuner.arg_names, args, strict=False)))
            if is_refusal(triton_internals.bench(twin, config, args, kwargs)):
                raise PassedOverError(f"{tunable.name} can't be launched with {config}")
        if tunable.is_adopted or tunable.pre_hook:
            autotuner.pre_hook(self.hook_arguments(config, args, kwargs), reset_only=True)
        else:  # As Triton's own hook, which fails on a tuple, and in 3.6 on None.
            for tensor in tensors_in([arguments.get(name) for name in tunable.reset_to_zero]):
                tensor.zero_()


def would_time(tunable: Tunable, arguments: LaunchArguments) -> bool:
    """Whether Triton would time this launch's configs if its key were new."""
    candidates = tunable.candidates
    if not isinstance(candidates, ConfigList):
        return True
    if triton_internals.times_a_lone_config():
        return len(candidates.configs) > 1
    return len(candidates.pruning.allowed(candidates.configs, arguments)) > 1


def as_key(value: Any, by_identity: bool) -> Hashable:
    """A key argument as Triton has it. That keeps a tensor alive, so unless it matters, the dtype stands for it."""
    if isinstance(value, tuple | list):
        return tuple(as_key(item, by_identity) for item in value)
    if isinstance(value, Hashable) and (by_identity or not (isinstance(value, Tensor) or dtype_of(value))):
        return value
    return dtype_of(value) or spell(value)


def _has_mocks(arguments: LaunchArguments) -> bool:
    return any(isinstance(value, triton_internals.MockTensor) for value in arguments.values())


def is_refusal(times: Any) -> bool:
    """Whether this result of `_bench` is that of a config that can't run."""
    return bool(next(flattened([times])) == math.inf)


def run_once(call: Callable[[], object], quantiles: tuple[float, ...] = (0.5,), **options: Any) -> list[float]:
    """A `do_bench` that times nothing."""
    call()
    return [_Untimed("nan")] * len(quantiles)
