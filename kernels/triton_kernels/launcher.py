"""A launch of a Triton kernel: it looks its config up once, remembers it, and never times one."""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels import triton_internals
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError, warn_once
from foretune.kernels.factory.call_site import register_plan_holder
from foretune.kernels.modes import chosen_mode, current_mode
from foretune.kernels.observe import hook
from foretune.kernels.problem import Problem
from foretune.kernels.triton_kernels import keys
from foretune.kernels.triton_kernels.autotuner_state import AutotunerState, PassedOverError
from foretune.kernels.triton_kernels.candidates import copy_config
from foretune.kernels.triton_kernels.choosing import LaunchChooser
from foretune.kernels.triton_kernels.definition import TritonSpec
from foretune.kernels.triton_kernels.keys import Args, Kwargs, Launch, TritonConfig, programs_in
from foretune.kernels.triton_kernels.spelling import SCALARS, plain_value
from foretune.kernels.triton_kernels.tunable_spec import expected_of

# A bound on memory where every launch has a new size.
_MAX_KEYS = 4096
_MAX_PLANS_PER_KEY = 8
# Each attempt may cost a compile, and a space may have a million configs.
MAX_ATTEMPTS = 64

_get_mode = chosen_mode.get


class SetTwiceError(UsageError, TypeError):
    """A launch gave what its config sets. Triton raises a `ValueError` or a `TypeError`, as it happens."""


@dataclass(frozen=True, slots=True)
class LaunchPlan:
    problem: Problem
    choice: Choice[TritonConfig]
    ruled_out: tuple[TritonConfig, ...]
    settings: Kwargs
    fields: Kwargs
    """The config's attributes when the plan was made. The program may edit them."""
    cache_key: Hashable
    pinned: TritonConfig | None
    """What the program had put in the kernel's `cache` when the plan was made."""


class Launcher:
    """Launches in place of a spec's autotuner. For a plain jit function, our options replace the caller's."""

    def __init__(self, spec: TritonSpec) -> None:
        self.autotuner, self.state = spec.autotuner, AutotunerState(spec.autotuner)
        self.redefine(spec)
        register_plan_holder(self)

    def redefine(self, spec: TritonSpec | None = None) -> None:
        """Take in a change to the autotuner's attributes."""
        self.spec: TritonSpec = spec or replace(self.spec)
        self._configs, self._keys = copy.copy(self.autotuner.configs), copy.copy(self.autotuner.keys)
        self._is_outlined = not self.spec.is_adopted and self.autotuner.early_config_prune is not None
        self._watched: list[tuple[int, str, Callable[[Any], object]]] = []
        self.forget_plans()

    def follow_edits(self) -> TritonSpec:
        if self.autotuner.configs != self._configs or self.autotuner.keys != self._keys:
            self.redefine()
        return self.spec

    def forget_plans(self) -> None:
        """Make later launches choose afresh."""
        self._plans: dict[Hashable, tuple[LaunchPlan, ...]] = {}

    def launch(self, args: Args, kwargs: Kwargs) -> Any:
        """`kwargs` includes `grid` and `warmup`."""
        if is_dynamo_compiling():  # Only after a graph break. See `compiling`.
            return torch.compiler.disable(self.launch)(args, kwargs)
        started = hook.start() if hook.active and not (hook.thread.is_unseen or kwargs.get("warmup")) else None
        spec = self.follow_edits()
        for plan in self._plans.get(self._key(args, kwargs), ()):
            if plan.cache_key is not None:
                cached = self.autotuner.cache.get(plan.cache_key)
                if cached is not plan.pinned if plan.pinned else id(cached) not in self.state.ours:
                    break  # The program has cleared or changed it.
            if plan.choice.config.__dict__ != plan.fields:
                break
            # `valid` may read an argument that is no part of the key.
            if spec.valid is None or self._still_applies(plan, spec.launch_of(args, kwargs)):
                # Triton compiles again when, say, alignment changes, and the new code may need more of the device.
                try:
                    return self._run(plan, args, kwargs, started)
                except triton_internals.refusals():
                    break
        return self._choose_and_run(spec.launch_of(args, kwargs), started)

    def _key(self, args: Args, kwargs: Kwargs) -> Hashable:
        """Quicker to make than the problem, and different wherever problems, devices, modes or prunings may be."""
        key: list[Any] = [_get_mode(), len(args), *kwargs]
        add, device, most, grid = key.append, None, 1, kwargs.get("grid")
        is_outlined, count = self._is_outlined, len(args)
        for value in (*args, *kwargs.values()):
            if (kind := type(value)) in SCALARS:
                add((kind, value) if is_outlined else kind)
            elif value is grid:
                # One that is a function is usually made anew for each launch.
                add(grid if is_outlined and kind is tuple else (programs_in(grid) - 1).bit_length())
            elif isinstance(value, Tensor):
                add(value.dtype)
                if (size := value.numel()) > most:
                    most = size
                if device is None and not value.is_cpu:
                    device = value.device
            else:
                add((_types(value), keys.device_of([value]), is_outlined and _outline(value)))
                most = max(most, keys.largest([value]))
        for place, name, describe in self._watched:
            add(describe(args[place] if place < count else kwargs.get(name)))
        return device, (most - 1).bit_length(), *key

    def _remember(self, plan: LaunchPlan, launch: Launch) -> None:
        spec, names = self.spec, self.autotuner.arg_names
        watched = [
            *((name, self.state.as_key) for name in self.autotuner.keys),
            # Triton prunes once for each key. Here each length is pruned for too, in case the key leaves it out.
            *((name, self.state.as_key if spec.candidates.is_pruned else _magnitude) for name in spec.bounds),
            *((name, _outline) for name in sorted(spec.candidates.tensors_read)),
        ]
        self._watched = [(names.index(name) if name in names else len(names), name, how) for name, how in watched]
        if len(self._plans) >= _MAX_KEYS:
            self.forget_plans()
        key = self._key(launch.args, launch.kwargs)
        self._plans[key] = (plan, *self._plans.get(key, ())[: _MAX_PLANS_PER_KEY - 1])

    def _still_applies(self, plan: LaunchPlan, launch: Launch) -> bool:
        """Whether `valid` still allows the plan's config, and still excludes the entries that come before it."""
        is_valid = self.spec.is_valid
        return is_valid(plan.choice.config, launch) and not any(is_valid(other, launch) for other in plan.ruled_out)

    def _run(self, plan: LaunchPlan, args: Args, kwargs: Kwargs, started: int | None, is_first: bool = False) -> Any:
        if started is not None:
            run = functools.partial(self._run, plan, args, kwargs, None)
            values = list(keys.flattened((*args, *kwargs.values())))
            return hook.report(plan.problem, plan.choice.source, values, started, run, may_compile=is_first)
        # Not by assignment, which a `tunable` kernel watches.
        config = self.autotuner.__dict__["best_config"] = plan.choice.config
        if config.pre_hook is not None:
            config.pre_hook({**dict(zip(self.autotuner.arg_names, args, strict=False)), **kwargs, **plan.settings})
        return self.autotuner.fn.run(*args, **(kwargs | plan.settings))

    def chooser(self, launch: Launch) -> LaunchChooser:
        return LaunchChooser(self.spec, launch, self.state.pinned(launch))

    def compile(self, args: Args, kwargs: Kwargs) -> Any:
        """The compiled kernel of the first choice that the device accepts. No hook runs, and nothing is launched."""
        launch, load = self.follow_edits().launch_of(args, kwargs), triton_internals.load
        plan, compiled = self._first_accepted(launch, lambda p: load(self.autotuner.fn, args, kwargs | p.settings))
        self.autotuner.best_config = plan.choice.config
        return compiled

    def _choose_and_run(self, launch: Launch, started: int | None) -> Any:
        spec, is_warm_up = self.spec, launch.get("warmup")
        by_reference = current_mode() == "torch" and spec.reference and not is_warm_up

        def attempt(plan: LaunchPlan) -> Any:
            self.state.enter(spec, plan.choice.config, launch)
            expected = expected_of(spec, launch) if by_reference else {}
            # The kernel runs even then, for the outputs that the reference leaves out, such as a norm's statistics.
            result = self._run(plan, launch.args, launch.kwargs, started, is_first=True)
            for (name, index), value in expected.items():
                keys.tensors_in(launch[name])[index].detach().copy_(value)
            return result

        plan, result = self._first_accepted(launch, attempt)
        self.state.note(plan.choice.config, launch)
        # After a warm-up, the first real launch may have more to do, such as tuning or warning.
        if not (by_reference or is_warm_up or spec.candidates.reads_values):
            self._remember(plan, launch)
        return result

    def _first_accepted(self, launch: Launch, attempt: Callable[[LaunchPlan], Any]) -> tuple[LaunchPlan, Any]:
        """The first plan that Triton doesn't refuse, and what came of it."""
        spec, chooser, errors = self.spec, self.chooser(launch), []
        # A workload can name a `tunable` kernel's problem, which `inputs` then builds.
        problem = chooser.problem if spec.is_adopted else chooser.problem.keyed
        in_cache = self.state.key(launch), self.state.pinned(launch)
        refusals: tuple[type[Exception], ...] = (*triton_internals.refusals(), PassedOverError)
        for choice in itertools.islice(chooser.choices(current_mode()), MAX_ATTEMPTS):
            settings, fields = choice.config.all_kwargs(), copy_config(choice.config).__dict__
            if not spec.is_plain and (clashes := sorted(settings.keys() & {*launch.positional, *launch.kwargs})):
                raise SetTwiceError(f"{spec.name} was launched with {', '.join(clashes)}, which its configs set")
            plan = LaunchPlan(problem, choice, tuple(chooser.ruled_out), settings, fields, *in_cache)
            try:
                return plan, attempt(plan)
            except refusals as error:
                errors.append(error)
                if choice.entry and choice.path:
                    cause = f"the config can't be launched for {problem} ({type(error).__name__}); another is used"
                    warn_once(located(choice.path, choice.entry.line, cause), (choice.path, choice.entry.problem))
        raise errors[0]


def _magnitude(bound: Any) -> int:
    return (bound - 1).bit_length() if type(bound) is int and bound > 0 else 0


def _types(value: Any) -> object:
    """What decides the dtypes of an argument that is no scalar or tensor. A jit function goes by its own code."""
    if isinstance(value, tuple | list):
        return tuple([kind if (kind := type(item)) in SCALARS else _types(item) for item in value])
    return keys.dtype_of(value), getattr(value, "dtype", None), getattr(getattr(value, "fn", None), "__code__", None)


def _outline(value: Any) -> object:
    """All that a pruning rule can read of an argument, short of a tensor's values and address.

    A rule may query the driver and take far longer than a launch, so it is asked only when an outline is new.
    """
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.device
    if isinstance(getattr(value, "base", None), Tensor):  # A tensor descriptor or a reinterpreted tensor.
        value = list(vars(value).values())
    if isinstance(value := plain_value(value), tuple):
        return tuple(map(_outline, value))
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return type(value), value
