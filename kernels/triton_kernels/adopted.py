"""Kernels that don't know of Foretune, defined by what they show: Triton's autotuners, and plain jit functions."""

import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foretune.kernels import catalog, triton_internals
from foretune.kernels.errors import UsageError
from foretune.kernels.ops import registry
from foretune.kernels.problem import Problem
from foretune.kernels.triton_kernels.candidates import Candidates, ConfigList, Finder, Knobs, describe
from foretune.kernels.triton_kernels.definition import Tunable, fields_of, layers_of, layout_of
from foretune.kernels.triton_kernels.keys import Arguments, KeyLayout
from foretune.kernels.triton_kernels.pruning import Pruning, TritonConfig
from foretune.kernels.triton_kernels.source import python_function, source_hash
from foretune.kernels.triton_kernels.spelling import spell

_LAUNCH_OPTIONS = {"num_warps": (1, 2, 4, 8, 16, 32), "num_stages": (1, 2, 3, 4)}
_USUAL_WARPS = 4


@dataclass(frozen=True, eq=False)
class Adopted(Tunable):
    is_adopted = depends_on_device = True

    def check_problem(self, problem: Problem) -> None:
        """Any will do, since a library's next release may change its parameters, and no user typed them."""


def define_autotuned(autotuner: Any, name: str | None = None) -> Adopted:
    candidates = ConfigList(list(autotuner.configs), Pruning(autotuner), None)
    return Adopted(**fields_of(autotuner, name or name_of(autotuner), candidates))


def define_plain(jitted: Any, name: str) -> Adopted:
    """Its key is all its constexprs, which must match exactly, as the caller chose its options to suit them."""
    plain = layout_of(jitted, name, (), ())
    key = tuple(parameter for parameter in plain.parameters if parameter in plain.constexprs)
    layout = KeyLayout(name, key, plain.parameters, plain.constexprs, has_sizes=False)
    return Adopted(name, jitted, layout, _LaunchOptions(plain.parameters))


def name_of(kernel: Any) -> str:
    """The kernel's module, and the variable that holds it there. One that none holds is told apart by a digest."""
    function = python_function(kernel)
    module, scope = function.__module__, function.__globals__
    if module in ("__main__", "__mp_main__"):  # The name that it has when it is imported.
        module = getattr(scope.get("__spec__"), "name", None) or Path(function.__code__.co_filename).stem
    for variable in (function.__name__, *scope):
        if _under_heuristics(scope.get(variable)) is kernel:
            return f"{module}.{variable}"
    configs = [sorted(map(spell, config.all_kwargs().items())) for config in getattr(kernel, "configs", ())]
    identity = source_hash(layers_of(kernel)[-1]), sorted(configs), list(getattr(kernel, "keys", ()))
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:6]
    return f"{module}.{function.__qualname__.replace('.<locals>', '')}-{digest}"


@catalog.finders.append
def _find_if_imported(name: str) -> Adopted | None:
    """The kernel that `name_of` calls `name`, so that its entries can be judged. Nothing is imported."""
    module, _, variable = name.rpartition(".")
    if module in sys.modules and "triton" in sys.modules:
        kernel = _under_heuristics(vars(sys.modules[module]).get(variable))
        if isinstance(kernel, triton_internals.JITFunction):
            return registry.register(define_plain(kernel, name))
        if isinstance(kernel, triton_internals.Autotuner) and not hasattr(kernel, "launcher"):
            return registry.register(define_autotuned(kernel, name))
    return None


def _under_heuristics(kernel: Any) -> Any:
    heuristics = triton_internals.Heuristics
    while issubclass(type(kernel), heuristics):
        kernel = kernel.fn
    return kernel


class _LaunchOptions(Candidates):
    """A kernel that has a parameter for one of the options computes with it, so that one stays as it is given."""

    def __init__(self, parameters: Sequence[str]) -> None:
        super().__init__(None)
        self._values = {name: values for name, values in _LAUNCH_OPTIONS.items() if name not in parameters}

    @property
    def values(self) -> dict[str, tuple[int, ...]]:
        return self._values

    def validate(self, knobs: Knobs, parameters: Iterable[str] = ()) -> None:
        counts = [value for name, value in knobs.items() if name in self.values and type(value) is int and value >= 0]
        if len(counts) < len(knobs) or knobs.get("num_warps", _USUAL_WARPS) not in _LAUNCH_OPTIONS["num_warps"]:
            raise UsageError(f"{describe(knobs)} is not a choice of {' and '.join(self.values)}")

    def knobs_of(self, config: TritonConfig) -> dict[str, Any]:
        return dict(config.all_kwargs())

    def finder_before_rule(self, arguments: Arguments) -> Finder:
        def find(knobs: Knobs) -> TritonConfig | None:
            try:
                self.validate(knobs)
            except UsageError:
                return None
            return _config(knobs)

        return find

    def worth_timing(self, arguments: Arguments) -> list[TritonConfig]:
        choices: list[dict[str, int]] = [{}]
        for name, values in self.values.items():
            choices = [choice | {name: value} for choice in choices for value in values]
        return [*self._in_order(arguments), *map(_config, choices)]

    def _in_order(self, arguments: Arguments) -> Iterator[TritonConfig]:
        given = {"num_warps": _USUAL_WARPS, **arguments}
        yield _config({name: int(given[name]) for name in self.values if given.get(name) is not None})


def _config(options: Knobs) -> TritonConfig:
    import triton

    return triton.Config({}, **{"num_warps": None, "num_stages": None, "num_ctas": None, **options})


def is_plain(kernel: Any) -> bool:
    """Whether `kernel` is a jit function under nothing but heuristics."""
    inner = _under_heuristics(kernel)
    return isinstance(inner, triton_internals.JITFunction) and inspect.isfunction(inner.fn)
