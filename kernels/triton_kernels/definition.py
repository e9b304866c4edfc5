"""Triton kernels that don't know of Foretune, as specs: Triton's autotuners, and plain jit functions."""

import functools
import hashlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from foretune.kernels import catalog, triton_internals
from foretune.kernels.config import DeviceModel
from foretune.kernels.errors import CompileError, UsageError
from foretune.kernels.ops import registry
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Arguments, KernelSpec, Knobs, KnobSpace, Space, knobs_key
from foretune.kernels.triton_kernels import examples
from foretune.kernels.triton_kernels.candidates import Candidates, ConfigList, ConfigSpace, PlainOptions
from foretune.kernels.triton_kernels.keys import Args, KeyLayout, Kwargs, Launch, TritonConfig, largest, programs_in
from foretune.kernels.triton_kernels.source import host_hash, layers_of, module_of, source_hash
from foretune.kernels.triton_kernels.spelling import as_knob, spell
from foretune.kernels.triton_kernels.usage import Usage, usage_of


@dataclass(eq=False)
class TritonSpec(KernelSpec):
    """The kernel under one of Triton's autotuners. After an edit to that, `dataclasses.replace` gives its new spec."""

    name: str
    autotuner: Any
    valid: Callable[[dict[str, Any]], object] | None = None
    reference: Callable[[dict[str, Any]], Any] | None = None
    tolerance: float | None = None

    is_adopted: ClassVar[bool] = True
    is_plain: ClassVar[bool] = False
    depends_on_device = True

    def __post_init__(self) -> None:
        *above, self.jitted = layers_of(self.autotuner)
        self.heuristics = [layer for layer in above if isinstance(layer, triton_internals.Heuristics)]
        self.candidates = self._candidates()
        # What a config or a heuristic below sets is unknown when the config is chosen, so Triton leaves it out too.
        supplied = {*self.candidates.values, *(name for layer in self.heuristics for name in layer.values)}
        passed = {name: p for name, p in inspect.signature(self.jitted.fn).parameters.items() if name not in supplied}
        key = tuple(name for name in self.autotuner.keys if name in passed)
        constexprs = frozenset(_constexprs_of(self.jitted))
        self.layout = KeyLayout(self.name, key, tuple(passed), constexprs, has_sizes=not self.is_plain)
        self._defaults = {name: p.default for name, p in passed.items() if p.default is not p.empty}

    def _candidates(self) -> Candidates:
        return ConfigList(self.autotuner)

    # These wait until they are needed, since the functions that a kernel calls may be defined further down its file.

    @functools.cached_property
    def usage(self) -> Usage:
        return usage_of(self.jitted)

    @functools.cached_property
    def bounds(self) -> list[str]:
        """The parameters outside the key that limit a loop or a mask."""
        return [name for name in self.layout.parameters if name in self.usage.bounds - set(self.layout.key)]

    @functools.cached_property
    def kernel_hash(self) -> str:
        body = source_hash(self.jitted, itertools.chain(*self.candidates.values.values()))
        return f"{body}-{host_hash(self.layout.key, self._host_functions())}"

    def _host_functions(self) -> list[Any]:
        return [heuristic for layer in self.heuristics for heuristic in layer.values.values()]

    # A launch.

    def hook(self, name: str) -> Callable[..., object] | None:
        """The author's `pre_hook` or `post_hook`. Triton's own only zero and restore the arguments that it lists."""
        return getattr(self.autotuner, name) if getattr(self.autotuner, f"user_defined_{name}") else None

    def launch_of(self, args: Args, kwargs: Kwargs) -> Launch:
        return Launch(self.autotuner.arg_names, self._defaults, args, kwargs)

    def problem_of(self, launch: Arguments) -> Problem:
        """The problem of a launch, with the sizes that its key leaves out."""
        sizes = {name: launch[name] for name in self.bounds if type(launch.get(name)) is int}
        sizes |= {"numel": largest(launch.values()), "grid": programs_in(launch.get("grid"))}
        rounded = {name: 1 << (max(size, 1) - 1).bit_length() for name, size in sizes.items()}
        keyed = self.layout.problem_of(launch)
        return keyed.with_sizes(dict(zip(keyed.key, keyed.shape, strict=True)), rounded)

    def is_valid(self, config: TritonConfig, launch: Launch) -> bool:
        return self.valid is None or not launch or bool(self.valid({**launch, **config.all_kwargs()}))

    def find(self, knobs: Knobs, launch: Launch) -> TritonConfig | None:
        """Triton's config for a file's, if it is valid for `launch`."""
        config = self.candidates.find(knobs, launch)
        return config if config is not None and self.is_valid(config, launch) else None

    def configs(self, launch: Launch) -> Iterator[TritonConfig]:
        """Those that are valid for `launch`."""
        return (config for config in self.candidates.in_order(launch) if self.is_valid(config, launch))

    def defaults(self, launch: Launch) -> Iterable[TritonConfig]:
        """The default is the first of these that can be launched."""
        return self.configs(launch)

    def space_for(self, launch: Launch) -> Space:
        if isinstance(self.candidates, ConfigSpace):
            stored = {name: list(map(as_knob, values)) for name, values in self.candidates.values.items()}
            return KnobSpace(stored, self.valid and (lambda knobs: self.find(knobs, launch) is not None))
        return list({knobs_key(knobs): knobs for knobs in map(self.candidates.knobs_of, self.configs(launch))}.values())

    def default_for(self, launch: Launch) -> Knobs:
        return self.candidates.knobs_of(next(iter(self.defaults(launch))))

    def sketch(self, problem: Problem) -> Launch:
        """As much as is known of a launch that has `problem`. An empty one rules no config out."""
        return Launch((), {}, (), {})

    def tune_command(self, problem: Problem) -> str:
        return "foretune tune -- COMMAND"

    # As a `KernelSpec`. Any problem will do, since a library's next release may change its parameters.

    def check_device(self, model: DeviceModel) -> None:
        if model.backend == "cpu":
            raise UsageError("a Triton kernel is tuned on a GPU, not a CPU; tune where there is one, or give --ray")

    def with_names(self, problem: Problem) -> Problem:
        axes = tuple(self.layout.axes_of(problem))
        return replace(problem, key=axes) if len(axes) == len(problem.keyed.shape) else problem

    def space(self, problem: Problem, model: DeviceModel) -> Space:
        return self.space_for(self.sketch(problem))

    def default(self, problem: Problem, model: DeviceModel) -> Knobs:
        return self.default_for(self.sketch(problem))

    def allows(self, problem: Problem, config: Knobs, model: DeviceModel) -> bool:
        """Only a launch can tell what pruning leaves."""
        return True

    def check_config(self, problem: Problem, config: Knobs, model: DeviceModel) -> None:
        self.candidates.check(config)

    def fingerprint(self, problem: Problem, model: DeviceModel) -> str:
        return self.kernel_hash

    def prepare(self, problem: Problem, config: Knobs, device: torch.device, example: Any = None) -> None:
        if not isinstance(example, dict):
            raise UsageError(f"its entry has no example of a launch; run `{self.tune_command(problem)}` to add one")
        # An option that is text may name a file or a compiler's flags, which a config file has no say in.
        known = {name: x for name, x in example.items() if name in self.jitted.arg_names or type(x) in (int, bool)}
        self._compile(self.jitted, lambda: {"grid": (1,), **examples.rebuilt(config | known)}, device)

    def _compile(self, kernel: Any, arguments: Callable[[], Kwargs], device: torch.device) -> None:
        from foretune.kernels.backends.gpu.compiler import cause_of

        try:
            with torch.cuda.device(device.index if device.type == "cuda" else -1):
                triton_internals.load(kernel, (), arguments())
        except UsageError:
            raise
        except Exception as error:  # Triton's errors have no common base.
            raise CompileError(cause_of(error)) from error


class PlainSpec(TritonSpec):
    """A jit function. Its key is all its constexprs, which must match exactly, as its caller's options suit them."""

    is_plain = True

    @classmethod
    def of(cls, name: str, jitted: Any) -> "PlainSpec":
        """Its autotuner is ours. It has one config, so it caches and resets nothing."""
        import triton

        autotuner = triton.autotune([triton.Config({})], [])(jitted)
        autotuner.keys = [*_constexprs_of(jitted), *PlainOptions(jitted.arg_names).values]
        return cls(name, autotuner)

    def _candidates(self) -> Candidates:
        return PlainOptions(self.jitted.arg_names)

    def defaults(self, launch: Launch) -> Iterable[TritonConfig]:
        return itertools.islice(self.configs(launch), 1)


def _constexprs_of(jitted: Any) -> list[str]:
    return [name for name, p in inspect.signature(jitted.fn).parameters.items() if "constexpr" in str(p.annotation)]


def name_of(kernel: Any) -> str:
    """The kernel's module, and the variable that holds it there. One that none holds is told apart by a digest."""
    jitted = layers_of(kernel)[-1]
    function = jitted.fn
    for variable in (function.__name__, *function.__globals__):
        if under_heuristics(function.__globals__.get(variable)) is kernel:
            return f"{module_of(function)}.{variable}"
    configs = [sorted(map(spell, config.all_kwargs().items())) for config in getattr(kernel, "configs", ())]
    identity = source_hash(jitted), sorted(configs), list(getattr(kernel, "keys", ()))
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:6]
    return f"{module_of(function)}.{function.__qualname__.replace('.<locals>', '')}-{digest}"


def under_heuristics(kernel: Any) -> Any:
    heuristics = triton_internals.Heuristics
    while issubclass(type(kernel), heuristics):
        kernel = kernel.fn
    return kernel


@catalog.finders.append
def _find_if_imported(name: str) -> TritonSpec | None:
    """The kernel that `name_of` calls `name`. Nothing is imported."""
    module, _, variable = name.rpartition(".")
    if module in sys.modules and "triton" in sys.modules:
        kernel = under_heuristics(vars(sys.modules[module]).get(variable))
        if isinstance(kernel, triton_internals.JITFunction):
            return registry.register(PlainSpec.of(name, kernel))
        if isinstance(kernel, triton_internals.Autotuner) and not hasattr(kernel, "launcher"):
            return registry.register(TritonSpec(name, kernel))
    return None
