"""A call of a `tunable` function: it looks its knobs up once, remembers them, and never times any."""

import functools
import inspect
import uuid
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import SymInt, Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from foretune.kernels import torch_internals
from foretune.kernels.configs import lookup
from foretune.kernels.errors import quote, warn
from foretune.kernels.factory.call_site import register_plan_holder
from foretune.kernels.functions import tracing
from foretune.kernels.functions.keys import tensors_of
from foretune.kernels.functions.spec import FunctionSpec
from foretune.kernels.modes import chosen_mode, current_mode
from foretune.kernels.observe import hook
from foretune.kernels.ops import registry
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Arguments
from foretune.kernels.torch_internals import is_any_autocast_on, never_compiled_alone
from foretune.kernels.triton_kernels.keys import Args, Kwargs
from foretune.kernels.triton_kernels.spelling import SCALARS

# A bound on memory where every call has a new size.
_MAX_KEYS = 4096
_ABSENT, _NO_PLACE = object(), 2**29
_get_mode = chosen_mode.get
_Plan = tuple[Kwargs, Problem | None, str]
"""The values of the knobs that a call leaves out, its problem if an entry could apply, and the values' source."""


def tunable_function(spec: FunctionSpec) -> Callable[..., Any]:
    """Register `spec`, and give what stands in for its function. It is a function too, so it binds and pickles."""
    old = registry.find(spec.name)
    if isinstance(old, FunctionSpec) and _origin(old) != _origin(spec):
        origins = f"{_origin(old)} and {_origin(spec)}"
        warn(f"functions share the name {quote(spec.name)}: {origins}; give one of them another with name=")
    function, site = spec.function, FunctionSite(registry.register(spec))

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and hook.active and not hook.thread.is_unseen:
            return site.report(args, kwargs)
        return function(*args, **kwargs, **site.plan(args, kwargs)[0])

    # `torch.compile` keeps its graphs by code object, and allows each only a few.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.update_wrapper(call, function, updated=())


def _origin(spec: FunctionSpec) -> str:
    return f"{spec.function.__qualname__} in {inspect.getabsfile(inspect.unwrap(spec.function))}"


class FunctionSite:
    """Remembers the knobs for each form of call. Compiled graphs know its spec by `token`."""

    def __init__(self, spec: FunctionSpec) -> None:
        self.spec, self.token = spec, uuid.uuid4().hex
        places = {name: place for place, name in enumerate(spec.positional)}
        self._knobs = frozenset(spec.default_values)
        self._watched = [(places.get(name, _NO_PLACE), name) for name in (*spec.key.axes, *spec.key.options)]
        self._watched_with_knobs = self._watched + [(places.get(name, _NO_PLACE), name) for name in self._knobs]
        self._first_knob = min(places.get(name, _NO_PLACE) for name in self._knobs)
        self._is_key_variadic = spec.variadic in spec.key.axes
        self.forget_plans()
        register_plan_holder(self)
        tracing.specs[self.token] = spec

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionSite, (self.spec,)

    def forget_plans(self) -> None:
        self._plans: dict[Hashable, _Plan] = {}
        tracing.forget_answers()

    @never_compiled_alone
    def report(self, args: Args, kwargs: Kwargs) -> Any:
        """Do the call in sight of the observers."""
        started, (knobs, problem, source) = hook.start(), self.plan(args, kwargs)
        run = functools.partial(self.spec.function, *args, **kwargs, **knobs)
        return hook.report(problem, source, [*args, *kwargs.values()], started, run) if problem else run()

    @never_compiled_alone
    def plan(self, args: Args, kwargs: Kwargs) -> _Plan:
        if is_dynamo_compiling():
            return tracing.traced_knobs(self.token, self.spec, self.spec.bind(args, kwargs)), None, ""
        # Quicker to make than the problem, and different wherever problems, devices or modes may be.
        count, values, watched = len(args), args, self._watched
        key: list[Any] = [_get_mode(), is_grad_enabled(), is_any_autocast_on() and _autocasts(), count]
        if kwargs:
            key += kwargs
            values += tuple(kwargs.values())
        if count > self._first_knob or (kwargs and not self._knobs.isdisjoint(kwargs)):
            watched = self._watched_with_knobs
        try:
            for value in values:
                if isinstance(value, Tensor):
                    key += value.dtype, value.is_cpu or value.device, value.requires_grad, value.is_contiguous()
                elif type(value) in SCALARS:
                    key.append(value if type(value) is bool else type(value))
                else:
                    key.append(_outline(value))
            for place, name in watched:
                value = args[place] if place < count else kwargs.get(name, _ABSENT)
                key.append(value.shape if isinstance(value, Tensor) else _outline(value, True))
            if self._is_key_variadic:
                key.append(_outline(args[len(self.spec.positional) :], True))
            plan = self._plans.get(known := tuple(key))
        except (TypeError, RuntimeError):  # A symbolic size has no hash, and a nested tensor no shape.
            plan = known = None
        return plan or self._new_plan(known, self.spec.bind(args, kwargs))

    def _new_plan(self, key: Hashable, arguments: Arguments) -> _Plan:
        spec, tensors = self.spec, tensors_of(arguments)
        facts, sizes, device = spec.key.describe(arguments)
        if any(isinstance(size, SymInt) for size in sizes.values()):
            return tracing.traced_knobs(self.token, spec, arguments), None, ""
        problem = spec.key.kind_of(facts).with_sizes({name: int(size) for name, size in sizes.items()})
        is_real = all(torch_internals.is_strided(x) and torch_internals.is_plain(x) for x in tensors)
        choice = spec.choose(problem, device, current_mode(), arguments if is_real else None)
        plan: _Plan = (spec.knobs.settings(choice.config), problem, choice.source) if choice else ({}, None, "")
        if key is not None and (is_real or lookup.tuner is None):
            if len(self._plans) >= _MAX_KEYS:
                self._plans = {}
            self._plans[key] = plan
        return plan


def _autocasts() -> tuple[object, ...]:
    return tuple([torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")])


def _outline(value: Any, is_keyed: bool = False) -> object:
    """All that a problem may depend on in an argument."""
    if isinstance(value, Tensor):
        return value.shape if is_keyed else (value.dtype, value.device, value.requires_grad, value.is_contiguous())
    if type(value) not in SCALARS and isinstance(value, tuple | list | Mapping):
        return tuple([_outline(item, is_keyed) for item in (value.items() if isinstance(value, Mapping) else value)])
    return type(value), value if is_keyed or type(value) is torch.device else None
