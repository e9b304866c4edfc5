"""A launch of a Triton kernel: it looks its config up once, remembers it, and never times one."""

import functools
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels import triton_internals
from foretune.kernels.config import Problem
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError, warn_once
from foretune.kernels.factory.call_site import register_plan_holder
from foretune.kernels.modes import chosen_mode, current_mode
from foretune.kernels.observe import hook
from foretune.kernels.triton_kernels.choosing import LaunchChooser, model_of
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import device_of, dtype_of, flattened, largest, programs_in, tensors_in
from foretune.kernels.triton_kernels.pruning import TritonConfig, outline
from foretune.kernels.triton_kernels.spelling import SCALARS, spell

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# A bound on memory where every launch has a new size.
_MAX_KEYS = 4096
_MAX_PLANS_PER_KEY = 8
# Each attempt may cost a compile, and a space may have a million configs.
MAX_ATTEMPTS = 64

_get_mode = chosen_mode.get


@dataclass(frozen=True, slots=True)
class LaunchPlan:
    problem: Problem
    choice: Choice[TritonConfig]
    ruled_out: tuple[TritonConfig, ...]
    settings: Kwargs
    cache_key: Hashable
    pinned: TritonConfig | None
    """What the program had put in the kernel's `cache` when the plan was made."""


class Launcher:
    """Launches for `kernel`, which has the `configs`, `cache` and `best_config` of Triton's autotuner.

    `cache` gets the config of each key that was launched, under Triton's form of the key. A config that the program
    puts there is used in place of an entry's.
    """

    def __init__(self, kernel: Any, tunable: Tunable) -> None:
        self.kernel = kernel
        self._cached_by_us: dict[Hashable, TritonConfig] = {}
        self.define(tunable)
        register_plan_holder(self)

    def define(self, tunable: Tunable) -> None:
        """Launch by this definition from now on."""
        self.tunable, candidates = tunable, tunable.candidates
        self._planned_configs, self._knobs = list(candidates.configs), list(candidates.values)
        self._inner, self._has_rule = tunable.kernel, candidates.rule is not None
        self._is_outlined = candidates.pruning.early_config_prune is not None
        self._key_places, self._bound_places = self._places(tunable.layout.key), self._places(())
        self.forget_plans()

    def forget_plans(self) -> None:
        """Make later launches choose afresh. What the program put in `cache` stays."""
        self._plans: dict[Hashable, tuple[LaunchPlan, ...]] = {}
        ours, self._cached_by_us = self._cached_by_us, {}
        for key, config in list(ours.items()):
            if self.kernel.cache.get(key) is config:
                self.kernel.cache.pop(key, None)

    def follow_edits(self) -> None:
        """Take in a change to `kernel.configs`."""
        self.kernel.configs = self.kernel.configs

    def follow_edits_if_any(self) -> None:
        if self.kernel.configs != self._planned_configs:
            self.follow_edits()

    def launch(self, args: Args, kwargs: Kwargs) -> Any:
        """`kwargs` includes `grid` and `warmup`."""
        if is_dynamo_compiling():  # Only after a graph break. See `compiling`.
            return torch.compiler.disable(self.launch)(args, kwargs)
        started = hook.start() if hook.active and not kwargs.get("warmup") else None
        kernel = self.kernel
        if kernel.configs != self._planned_configs:
            self.follow_edits()
        key = self._key(args, kwargs)
        for plan in self._plans.get(key, ()):
            cached = self._cached_by_us.get(plan.cache_key) if plan.pinned is None else plan.pinned
            if kernel.cache.get(plan.cache_key) is not cached:  # The program has cleared or changed it.
                self._plans = {}
                break
            # The rule may read an argument that is no part of the key.
            if not self._has_rule or self._still_applies(plan, args, kwargs):
                # Triton compiles again when, say, alignment changes, and the new code may need more of the device.
                try:
                    return self._launch(plan, args, kwargs, started)
                except triton_internals.refusals():
                    break
        return self._choose_and_launch(args, kwargs, started)

    def _key(self, args: Args, kwargs: Kwargs) -> Hashable:
        """Quicker to make than the problem, and different wherever problems, devices, modes or prunings may be."""
        key: list[Any] = [_get_mode(), len(args), *kwargs]
        add, device, most, grid = key.append, None, 1, kwargs.get("grid")
        for value in (*args, *kwargs.values()):
            if (kind := type(value)) in SCALARS:
                add(kind)
            elif value is grid:
                add((programs_in(grid) - 1).bit_length())
            elif isinstance(value, Tensor):
                add(value.dtype)
                if (count := value.numel()) > most:
                    most = count
                if device is None and not value.is_cpu:
                    device = value.device
            else:
                add((_dtypes(value), device_of([value])))
                most = max(most, largest([value]))
        count = len(args)
        for place, name in self._key_places:
            value = args[place] if place < count else kwargs.get(name)
            add(value if type(value) in SCALARS else dtype_of(value) or spell(value))
        for place, name in self._bound_places:
            value = args[place] if place < count else kwargs.get(name)
            add((value - 1).bit_length() if type(value) is int and value > 0 else 0)
        if self._is_outlined:
            # A grid that is a function is usually made anew for each launch.
            key += [outline(value) for value in (*args, *kwargs.values()) if not (value is grid and callable(grid))]
        return device, (most - 1).bit_length(), *key

    def _places(self, names: Iterable[str]) -> list[tuple[int, str]]:
        known = self.tunable.kernel.arg_names
        return [(known.index(name) if name in known else len(known), name) for name in names]

    def _still_applies(self, plan: LaunchPlan, args: Args, kwargs: Kwargs) -> bool:
        """Whether the rule still allows the plan's config, and still excludes the entries that come before it."""
        obeys, arguments = self.tunable.candidates.obeys_rule, self.tunable.named(args, kwargs)
        return obeys(plan.choice.config, arguments) and not any(obeys(config, arguments) for config in plan.ruled_out)

    def _launch(self, plan: LaunchPlan, args: Args, kwargs: Kwargs, started: int | None) -> Any:
        if started is not None:
            launch = functools.partial(self._launch, plan, args, kwargs, None)
            values = list(flattened((*args, *kwargs.values())))
            return hook.report(plan.problem, plan.choice.source, values, started, launch)
        config = self.kernel.best_config = plan.choice.config
        if config.pre_hook is not None:
            self.tunable.run_config_hook(config, self.tunable.named(args, kwargs))
        return self._inner.run(*args, **(kwargs | plan.settings))

    def chooser(self, args: Args, kwargs: Kwargs) -> LaunchChooser:
        arguments = self.tunable.named(args, kwargs)
        return LaunchChooser(self.tunable, arguments, model_of(arguments), self.pinned(self._cache_key(args, kwargs)))

    def _choose_and_launch(self, args: Args, kwargs: Kwargs, started: int | None) -> Any:
        if len(self._plans) >= _MAX_KEYS:
            self._plans = {}
            if len(self._cached_by_us) >= _MAX_KEYS:
                self.forget_plans()
        tunable, mode = self.tunable, current_mode()
        # Only now, since the functions that a kernel calls may be defined further down its file.
        self._bound_places = self._places(tunable.bounds)
        self._refuse_to_set_twice(self._knobs, args, kwargs)
        chooser, cache_key = self.chooser(args, kwargs), self._cache_key(args, kwargs)
        pinned = self.pinned(cache_key)
        plans = (
            LaunchPlan(chooser.problem, choice, tuple(chooser.ruled_out), choice.config.all_kwargs(), cache_key, pinned)
            for choice in chooser.choices(mode)
        )
        launch = functools.partial(self._launch_first, plans, args, kwargs, started)
        if mode == "torch" and tunable.reference:
            with torch.no_grad():
                # Copied, since a value may be a view of a tensor that the kernel writes.
                expected = {} if kwargs.get("warmup") else tunable.expected(chooser.arguments)
                expected = {output: value.clone() for output, value in expected.items()}
                # The kernel runs too, for the outputs that the reference leaves out, such as a norm's statistics.
                _, result = launch()
                for (name, index), value in expected.items():
                    tensors_in(chooser.arguments[name])[index].copy_(value)
            return result
        plan, result = launch()
        if not kwargs.get("warmup"):  # The first real launch may have more to do, such as tuning or warning.
            if cache_key is not None and pinned is None:
                self.kernel.cache[cache_key] = self._cached_by_us[cache_key] = plan.choice.config
            if not tunable.candidates.pruning.reads_beyond_outline:
                key = self._key(args, kwargs)
                self._plans[key] = (plan, *self._plans.get(key, ())[: _MAX_PLANS_PER_KEY - 1])
        return result

    def _refuse_to_set_twice(self, knobs: Iterable[str], args: Args, kwargs: Kwargs) -> None:
        by_position = self._inner.arg_names[: len(args)]
        if clashes := [name for name in knobs if name in kwargs or name in by_position]:
            raise UsageError(f"{self.tunable.name} was launched with {', '.join(clashes)}, which its configs set")

    def _launch_first(
        self, plans: Iterable[LaunchPlan], args: Args, kwargs: Kwargs, started: int | None
    ) -> tuple[LaunchPlan, Any]:
        """Launch with the first plan that Triton doesn't refuse."""
        errors = []
        for plan in itertools.islice(plans, MAX_ATTEMPTS):
            self._before_first_launch(plan, args, kwargs)
            try:
                return plan, self._launch(plan, args, kwargs, started)
            except triton_internals.refusals() as error:
                errors.append(error)
                _warn_of_refusal(plan.choice, plan.problem, error)
        raise errors[0]

    def _before_first_launch(self, plan: LaunchPlan, args: Args, kwargs: Kwargs) -> None:
        self._refuse_to_set_twice(plan.settings, args, kwargs)

    def _cache_key(self, args: Args, kwargs: Kwargs) -> Hashable:
        """The key under which Triton would cache this launch. None for a lone config, which it never caches."""
        if len(self.kernel.configs) == 1:
            return None
        names = self._inner.arg_names
        passed = dict(zip(names, args, strict=False)) | {name: kwargs[name] for name in kwargs if name in names}
        values = (_as_key(passed[name]) for name in self.tunable.layout.key if name in passed)
        return (*values, *(str(value.dtype) for value in passed.values() if hasattr(value, "dtype")))

    def pinned(self, cache_key: Hashable) -> TritonConfig | None:
        """The config that the program has put in `cache` for a launch, if it has."""
        config = self.kernel.cache.get(cache_key)
        return None if config is self._cached_by_us.get(cache_key) else config


def _dtypes(value: Any) -> object:
    if isinstance(value, (tuple, list)):
        return tuple([kind if (kind := type(item)) in SCALARS else _dtypes(item) for item in value])
    return dtype_of(value)


def _as_key(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_as_key, value))
    # Triton would keep a tensor alive here.
    return value if isinstance(value, Hashable) and not isinstance(value, Tensor) else spell(value)


def _warn_of_refusal(choice: Choice[TritonConfig], problem: Problem, error: Exception) -> None:
    if choice.entry and choice.path:
        cause = f"the config can't be launched for {problem} ({type(error).__name__}); another is used"
        warn_once(located(choice.path, choice.entry.line, cause), (choice.path, choice.entry.problem))
