"""A launch of a Triton kernel: it looks its config up once, remembers it, and never times one."""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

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
from foretune.kernels.triton_kernels.autotuner_state import Args, AutotunerState, Kwargs, PassedOverError, as_key
from foretune.kernels.triton_kernels.choosing import LaunchChooser, model_of
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import device_of, dtype_of, flattened, largest, programs_in, tensors_in
from foretune.kernels.triton_kernels.pruning import LaunchArguments, TritonConfig, copy_config, outline
from foretune.kernels.triton_kernels.spelling import SCALARS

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
    """Launches in place of `kernel`, which is one of Triton's autotuners. `define()` describes it as it is now.

    For a plain jit function, `kernel` is a stand-in with no configs, and our options replace the caller's.
    """

    def __init__(self, kernel: Any, define: Callable[[], Tunable]) -> None:
        self.kernel, self._define, self.state = kernel, define, AutotunerState(kernel)
        self.is_plain = not isinstance(kernel, triton_internals.Autotuner)
        self.follow_edits()
        register_plan_holder(self)

    def follow_edits(self) -> None:
        """Take in a change to the autotuner's attributes."""
        kernel, tunable = self.kernel, self._define()
        self.tunable, self._inner, self._has_rule = tunable, tunable.kernel, tunable.candidates.rule is not None
        self._planned_configs, self._planned_keys = copy.copy(kernel.configs), copy.copy(kernel.keys)
        self._is_outlined = not tunable.is_adopted and kernel.early_config_prune is not None
        self._key_places = self._bound_places = self._outline_places = self._places(())
        self.forget_plans()

    def follow_edits_if_any(self) -> None:
        if self.kernel.configs != self._planned_configs or self.kernel.keys != self._planned_keys:
            self.follow_edits()

    def forget_plans(self) -> None:
        """Make later launches choose afresh."""
        self._plans: dict[Hashable, tuple[LaunchPlan, ...]] = {}

    def launch(self, args: Args, kwargs: Kwargs) -> Any:
        """`kwargs` includes `grid` and `warmup`."""
        if is_dynamo_compiling():  # Only after a graph break. See `compiling`.
            return torch.compiler.disable(self.launch)(args, kwargs)
        started = hook.start() if hook.active and not kwargs.get("warmup") else None
        kernel = self.kernel
        if kernel.configs != self._planned_configs or kernel.keys != self._planned_keys:
            self.follow_edits()
        for plan in self._plans.get(self._key(args, kwargs), ()):
            if plan.cache_key is not None:
                cached = kernel.cache.get(plan.cache_key)
                if cached is not plan.pinned if plan.pinned else id(cached) not in self.state.ours:
                    break  # The program has cleared or changed it.
            if plan.choice.config.__dict__ != plan.fields:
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
        is_outlined = self._is_outlined
        for value in (*args, *kwargs.values()):
            if (kind := type(value)) in SCALARS:
                add((kind, value) if is_outlined else kind)
            elif value is grid:
                # One that is a function is usually made anew for each launch.
                add(grid if is_outlined and kind is tuple else (programs_in(grid) - 1).bit_length())
            elif isinstance(value, Tensor):
                add(value.dtype)
                if (count := value.numel()) > most:
                    most = count
                if device is None and not value.is_cpu:
                    device = value.device
            else:
                add((_dtypes(value), getattr(value, "dtype", None), device_of([value]), is_outlined and outline(value)))
                most = max(most, largest([value]))
        count = len(args)
        for place, name in self._key_places:
            value = args[place] if place < count else kwargs.get(name)
            add(value if type(value) in SCALARS else as_key(value, self.state.resets))
        for place, name in self._bound_places:
            value = args[place] if place < count else kwargs.get(name)
            add((value - 1).bit_length() if type(value) is int and value > 0 else 0)
        for place, name in self._outline_places:
            add(outline(args[place] if place < count else kwargs.get(name)))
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
        # Not by assignment, which a `tunable` kernel watches.
        config = self.kernel.__dict__["best_config"] = plan.choice.config
        if config.pre_hook is not None:
            config.pre_hook(self.state.hook_arguments(config, args, kwargs))
        return self._inner.run(*args, **(kwargs | plan.settings))

    def chooser(self, args: Args, kwargs: Kwargs) -> LaunchChooser:
        arguments, pinned = self.tunable.named(args, kwargs), self.state.pinned(self.state.key(args, kwargs))
        return LaunchChooser(self.tunable, arguments, model_of(arguments), pinned)

    def compile(self, args: Args, kwargs: Kwargs) -> Any:
        """The compiled kernel of the first choice that the device accepts. No hook runs, and nothing is launched."""
        self.follow_edits_if_any()
        plans = self._plans_for(self.chooser(args, kwargs), args, kwargs)
        plan, compiled = _first_accepted(plans, lambda p: triton_internals.load(self._inner, args, kwargs | p.settings))
        self.kernel.best_config = plan.choice.config
        return compiled

    def _choose_and_launch(self, args: Args, kwargs: Kwargs, started: int | None) -> Any:
        if len(self._plans) >= _MAX_KEYS:
            self.forget_plans()
        tunable, chooser = self.tunable, self.chooser(args, kwargs)
        arguments = cast(LaunchArguments, chooser.arguments)
        pruning = tunable.candidates.pruning
        # Only now, since the functions that a kernel calls may be defined further down its file.
        self._bound_places = self._places(tunable.bounds)
        # Triton prunes once for each key. Here each length is pruned for too, in case the key leaves it out.
        is_pruned = pruning and (pruning.makes_configs or self.kernel.perf_model)
        self._key_places = self._places([*self.kernel.keys, *(tunable.bounds if is_pruned else ())])
        by_reference = current_mode() == "torch" and tunable.reference and not kwargs.get("warmup")

        def launch(plan: LaunchPlan) -> Any:
            self.state.enter(plan.cache_key, plan.choice.config, tunable, arguments)
            if not by_reference:
                return self._launch(plan, args, kwargs, started)
            with torch.no_grad():
                # Copied, since a value may be a view of a tensor that the kernel writes.
                expected = {output: value.clone() for output, value in tunable.expected(arguments).items()}
                # The kernel runs too, for the outputs that the reference leaves out, such as a norm's statistics.
                result = self._launch(plan, args, kwargs, started)
                for (name, index), value in expected.items():
                    tensors_in(arguments[name])[index].copy_(value)
            return result

        plan, result = _first_accepted(self._plans_for(chooser, args, kwargs), launch)
        self.state.note(plan.cache_key, plan.choice.config, arguments)
        # After a warm-up, the first real launch may have more to do, such as tuning or warning.
        if not (by_reference or kwargs.get("warmup") or (pruning and pruning.reads_beyond_outline)):
            self._outline_places = self._places(sorted(pruning.outlines_read) if pruning else ())
            key = self._key(args, kwargs)
            self._plans[key] = (plan, *self._plans.get(key, ())[: _MAX_PLANS_PER_KEY - 1])
        return result

    def _plans_for(self, chooser: LaunchChooser, args: Args, kwargs: Kwargs) -> Iterator[LaunchPlan]:
        given, cache_key = {*self._inner.arg_names[: len(args)], *kwargs}, self.state.key(args, kwargs)
        pinned = self.state.pinned(cache_key)
        for choice in chooser.choices(current_mode()):
            settings, fields = choice.config.all_kwargs(), dict(vars(copy_config(choice.config)))
            if not self.is_plain and (clashes := ", ".join(name for name in settings if name in given)):
                raise SetTwiceError(f"{self.tunable.name} was launched with {clashes}, which its configs set")
            problem = chooser.problem if self.tunable.is_adopted else chooser.problem.keyed
            yield LaunchPlan(problem, choice, tuple(chooser.ruled_out), settings, fields, cache_key, pinned)


def _first_accepted(plans: Iterable[LaunchPlan], attempt: Callable[[LaunchPlan], Any]) -> tuple[LaunchPlan, Any]:
    """The first plan that Triton doesn't refuse, and what came of it."""
    errors = []
    refusals: tuple[type[Exception], ...] = (*triton_internals.refusals(), PassedOverError)
    for plan in itertools.islice(plans, MAX_ATTEMPTS):
        try:
            return plan, attempt(plan)
        except refusals as error:
            errors.append(error)
            _warn_of_refusal(plan.choice, plan.problem, error)
    raise errors[0]


def _dtypes(value: Any) -> object:
    if isinstance(value, (tuple, list)):
        return tuple([kind if (kind := type(item)) in SCALARS else _dtypes(item) for item in value])
    return dtype_of(value)


def _warn_of_refusal(choice: Choice[TritonConfig], problem: Problem, error: Exception) -> None:
    if choice.entry and choice.path:
        cause = f"the config can't be launched for {problem} ({type(error).__name__}); another is used"
        warn_once(located(choice.path, choice.entry.line, cause), (choice.path, choice.entry.problem))
