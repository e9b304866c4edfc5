"""What Triton's autotuner leaves behind when it times a key: an entry in its `cache`, and its hooks' effects.

We time nothing, and a program may rely on both.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

from foretune.kernels import triton_internals
from foretune.kernels.errors import UsageError
from foretune.kernels.spec import Arguments
from foretune.kernels.triton_kernels.candidates import copy_config, twin_of
from foretune.kernels.triton_kernels.definition import TritonSpec
from foretune.kernels.triton_kernels.keys import Launch, TritonConfig, dtype_of, flattened, tensors_in
from foretune.kernels.triton_kernels.spelling import SCALARS, spell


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
        # Where in doubt, a config counts as the program's, and is used as Triton would use it.
        timings = getattr(autotuner, "configs_timings", None)
        timed = () if timings is None else set(map(id, (*autotuner.configs, *timings)))
        self._timed = {key: config for key, config in (autotuner.cache or {}).items() if id(config) in timed}
        for key, config in self._timed.items():
            autotuner.cache[key] = self.mark(config)

    def as_key(self, value: Any) -> Hashable:
        """A key argument as Triton has it. That keeps a tensor alive, so unless it matters, the dtype stands for it."""
        if type(value) in SCALARS:
            return value  # type: ignore[no-any-return]
        if isinstance(value, tuple | list):
            return tuple(map(self.as_key, value))
        autotuner = self._autotuner
        resets = autotuner.reset_to_zero or autotuner.user_defined_pre_hook or autotuner.user_defined_post_hook
        if isinstance(value, Hashable) and (resets or not dtype_of(value)):
            return value
        return dtype_of(value) or spell(value)

    def key(self, launch: Launch) -> Hashable:
        """The key under which Triton would cache a launch. None for a lone config, which it never caches."""
        autotuner = self._autotuner
        if autotuner.cache is None or len(autotuner.configs) == 1:
            return None
        passed = {name: launch[name] for name in (*launch.positional, *launch.kwargs) if name in autotuner.arg_names}
        values = (self.as_key(passed[name]) for name in autotuner.keys if name in passed)
        return (*values, *(str(value.dtype) for value in passed.values() if hasattr(value, "dtype")))

    def pinned(self, launch: Launch) -> TritonConfig | None:
        """The config that the program has put in `cache` for a launch's key, if it has."""
        config = None if (key := self.key(launch)) is None else self._autotuner.cache.get(key)
        return None if id(config) in self.ours else config

    def mark(self, config: TritonConfig) -> TritonConfig:
        """A copy of `config` that is known for ours if it turns up in `cache`."""
        ours = self._copies.setdefault(repr(vars(config)), copy_config(config))
        self.ours.add(id(ours))
        return ours

    def note(self, config: TritonConfig, launch: Launch) -> None:
        if (key := self.key(launch)) is not None and self.pinned(launch) is None and not _has_mocks(launch):
            self._autotuner.cache[key] = self.mark(config)

    def withdraw(self) -> None:
        """Leave in `cache` only what Triton and the program have put there."""
        cache = self._autotuner.cache or {}
        for key in [key for key, config in cache.items() if id(config) in self.ours]:
            if key in self._timed:
                cache[key] = self._timed[key]
            else:
                del cache[key]

    def enter(self, spec: TritonSpec, config: TritonConfig, launch: Launch) -> None:
        """Before a launch with a new key, leave its arguments as Triton's timing would."""
        autotuner, key = self._autotuner, self.key(launch)
        if key is None or key in autotuner.cache or _has_mocks(launch):
            return
        self._timed.pop(key, None)
        if not would_time(spec, launch):
            return
        # A `post_hook` cleans up after a trial run, so it needs one. A subclass may have its own reasons to refuse.
        if spec.hook("post_hook") or triton_internals.has_own_bench(autotuner):
            twin = twin_of(autotuner, do_bench=run_once, nargs=dict(launch.positional))
            if is_refusal(triton_internals.bench(twin, config, launch.args, launch.kwargs)):
                raise PassedOverError(f"{spec.name} can't be launched with {config}")
        if spec.is_adopted or spec.hook("pre_hook"):
            autotuner.pre_hook(launch.for_hooks(config), reset_only=True)
        else:
            reset_to_zero(spec, launch)


def reset_to_zero(spec: TritonSpec, arguments: Arguments) -> None:
    """As Triton's own hook, which fails on a tuple, and in 3.6 on None."""
    for tensor in tensors_in(*map(arguments.get, spec.autotuner.reset_to_zero)):
        tensor.zero_()


def would_time(spec: TritonSpec, launch: Launch) -> bool:
    """Whether Triton would time this launch's configs if its key were new. A space counts as many."""
    if not (configs := spec.autotuner.configs):
        return True
    return len(configs if triton_internals.times_a_lone_config() else list(spec.candidates.in_order(launch))) > 1


def _has_mocks(launch: Launch) -> bool:
    return any(isinstance(value, triton_internals.MockTensor) for value in launch.values())


def is_refusal(times: Any) -> bool:
    """Whether this result of `_bench` is that of a config that can't run."""
    return bool(next(flattened([times])) == math.inf)


def run_once(call: Callable[[], object], quantiles: tuple[float, ...] = (0.5,), **options: Any) -> list[float]:
    """A `do_bench` that times nothing."""
    call()
    return [_Untimed("nan")] * len(quantiles)
