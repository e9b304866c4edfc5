"""`TunableKernel`: what `@foretune.tunable` returns. It looks a config up, and never times one."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foretune.kernels import backends, triton_internals
from foretune.kernels.config import DeviceModel, Problem
from foretune.kernels.configs.lookup import Choice
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError, warn_once
from foretune.kernels.factory.call_site import register_plan_holder
from foretune.kernels.modes import chosen_mode, current_mode
from foretune.kernels.observe import hook
from foretune.kernels.triton_kernels.attributes import AutotunerAttributes
from foretune.kernels.triton_kernels.choosing import LaunchChooser
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import Arguments, device_of, dtype_of, flattened, tensors_in
from foretune.kernels.triton_kernels.pruning import TritonConfig, outline
from foretune.kernels.triton_kernels.spelling import SCALARS, spell

# A bound on memory where every launch has a new size.
_MAX_KEYS = 4096
_MAX_PLANS_PER_KEY = 8
# Each attempt may cost a compile, and a space may have a million configs.
MAX_ATTEMPTS = 64


@dataclass(frozen=True, slots=True)
class _Plan:
    problem: Problem
    choice: Choice[TritonConfig]
    ruled_out: tuple[TritonConfig, ...]
    settings: dict[str, Any]
    cache_key: Hashable
    pinned: TritonConfig | None
    """What the program had put in the kernel's `cache` when the plan was made."""


class TunableKernel(AutotunerAttributes):
    """Launched as `kernel[grid](...)`. `best_config` is the `triton.Config` of the latest launch."""

    def __init__(self, tunable: Tunable) -> None:
        super().__init__(tunable)
        self.__name__, self.__doc__ = self.base_fn.__name__, self.base_fn.__doc__
        self.forget_plans()
        register_plan_holder(self)

    def forget_plans(self) -> None:
        super().forget_plans()
        self._start_planning()

    def _start_planning(self) -> None:
        self._plans: dict[Hashable, tuple[_Plan, ...]] = {}
        candidates = self._candidates = self._tunable.candidates
        self._planned_configs, self._knobs = list(candidates.configs), list(candidates.values)
        self._key_places = [(self.arg_names.index(name), name) for name in self.keys]
        self._has_rule = candidates.rule is not None
        self._is_pruned = candidates.pruning.early_config_prune is not None

    def __repr__(self) -> str:
        return f"<tunable kernel {self._tunable.name}>"

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile what this launch would run. As in Triton, a dtype may stand for a tensor."""
        return [self.run(*map(triton_internals.MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Launch. `kwargs` includes `grid` and `warmup`."""
        if is_dynamo_compiling():
            return torch.compiler.disable(self.run)(*args, **kwargs)
        started = hook.start() if hook.active and not kwargs.get("warmup") else None
        if self._candidates.configs != self._planned_configs:
            self._list_configs(self.configs, self._pruning)
        key = self._key(args, kwargs)
        for plan in self._plans.get(key, ()):
            if not self._agrees_with_cache(plan):
                self._start_planning()
                break
            # The rule may read an argument that is no part of the key.
            if not self._has_rule or self._still_applies(plan, args, kwargs):
                # Triton compiles again when, say, alignment changes, and the new code may need more of the device.
                try:
                    return self._launch(plan, args, kwargs, started)
                except triton_internals.refusals():
                    break
        return self._choose_and_launch(key, args, kwargs, started)

    def _agrees_with_cache(self, plan: _Plan) -> bool:
        """False once the program has cleared or changed the plan's place in `cache`."""
        ours = self._cached_by_us.get(plan.cache_key)
        return self.cache.get(plan.cache_key) is (ours if plan.pinned is None else plan.pinned)

    def _still_applies(self, plan: _Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the rule still allows the plan's config, and still excludes the entries that come before it."""
        obeys, arguments = self._tunable.candidates.obeys_rule, self._tunable.named(args, kwargs)
        return obeys(plan.choice.config, arguments) and not any(obeys(config, arguments) for config in plan.ruled_out)

    def _launch(self, plan: _Plan, args: tuple[Any, ...], kwargs: dict[str, Any], started: int | None) -> Any:
        if started is not None:
            launch = functools.partial(self._launch, plan, args, kwargs, None)
            values = list(flattened((*args, *kwargs.values())))
            return hook.report(plan.problem, plan.choice.source, values, started, launch)
        config = self.best_config = plan.choice.config
        if config.pre_hook is not None:
            self._tunable.run_config_hook(config, self._tunable.named(args, kwargs))
        return self.fn.run(*args, **kwargs, **plan.settings)

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """Quicker to make than the problem, and different wherever problems, devices, modes or prunings may be."""
        values = (*args, *kwargs.values())
        key: list[Any] = [
            x.dtype if isinstance(x, Tensor) else kind if (kind := type(x)) in SCALARS else _dtypes(x) for x in values
        ]
        for place, name in self._key_places:
            value = args[place] if place < len(args) else kwargs.get(name)
            key.append(value if type(value) in SCALARS else dtype_of(value) or spell(value))
        if self._is_pruned:
            # A grid that is a function is usually made anew for each launch.
            grid = kwargs.get("grid")
            key += [outline(value) for value in values if not (value is grid and callable(grid))]
        return chosen_mode.get(), device_of(values), len(args), *kwargs, *key

    def _choose_and_launch(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], started: int | None
    ) -> Any:
        if len(self._plans) >= _MAX_KEYS:
            self.forget_plans()
        tunable, mode = self._tunable, current_mode()
        self._refuse_to_set_twice(self._knobs, args, kwargs)
        arguments, cache_key = tunable.named(args, kwargs), self._cache_key(args, kwargs)
        pinned = self._pinned(cache_key)
        chooser = LaunchChooser(tunable, arguments, _model_of(arguments), pinned)
        plans = (
            _Plan(chooser.problems[0], choice, tuple(chooser.ruled_out), choice.config.all_kwargs(), cache_key, pinned)
            for choice in chooser.choices(mode)
        )
        launch = functools.partial(self._launch_first, plans, args, kwargs, started)
        if mode == "torch" and tunable.reference:
            with torch.no_grad():
                # Copied, since a value may be a view of a tensor that the kernel writes.
                expected = {} if kwargs.get("warmup") else tunable.expected(arguments)
                expected = {output: value.clone() for output, value in expected.items()}
                # The kernel runs too, for the outputs that the reference leaves out, such as a norm's statistics.
                _, result = launch()
                for (name, index), value in expected.items():
                    tensors_in(arguments[name])[index].copy_(value)
            return result
        plan, result = launch()
        if cache_key is not None and pinned is None:
            self.cache[cache_key] = self._cached_by_us[cache_key] = plan.choice.config
        if not self._pruning.reads_beyond_outline:
            self._plans[key] = (plan, *self._plans.get(key, ())[: _MAX_PLANS_PER_KEY - 1])
        return result

    def _refuse_to_set_twice(self, knobs: Iterable[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        by_position = self.arg_names[: len(args)]
        if clashes := [name for name in knobs if name in kwargs or name in by_position]:
            raise UsageError(f"{self._tunable.name} was launched with {', '.join(clashes)}, which its configs set")

    def _launch_first(
        self, plans: Iterable[_Plan], args: tuple[Any, ...], kwargs: dict[str, Any], started: int | None
    ) -> tuple[_Plan, Any]:
        """Launch with the first plan that Triton doesn't refuse."""
        errors = []
        for plan in itertools.islice(plans, MAX_ATTEMPTS):
            self._refuse_to_set_twice(plan.settings, args, kwargs)
            try:
                return plan, self._launch(plan, args, kwargs, started)
            except triton_internals.refusals() as error:
                errors.append(error)
                _warn_of_refusal(plan.choice, plan.problem, error)
        raise errors[0]


def _dtypes(value: Any) -> object:
    if isinstance(value, (tuple, list)):
        return tuple([kind if (kind := type(item)) in SCALARS else _dtypes(item) for item in value])
    return dtype_of(value)


def _model_of(arguments: Arguments) -> DeviceModel | None:
    device = device_of(arguments.values()) or backends.parse_device(None)
    backend = backends.backend_for(device)
    return backend.identify(device) if backend else None


def _warn_of_refusal(choice: Choice[TritonConfig], problem: Problem, error: Exception) -> None:
    if choice.entry and choice.path:
        cause = f"the config can't be launched for {problem} ({type(error).__name__}); another is used"
        warn_once(located(choice.path, choice.entry.line, cause), (choice.path, choice.entry.problem))
