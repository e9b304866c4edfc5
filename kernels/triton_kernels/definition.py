"""All that is known of a Triton kernel that has configs to choose from."""

import functools
import importlib
import inspect
import os
import shlex
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from foretune.kernels import triton_internals
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.lookup import selecting_words
from foretune.kernels.errors import DefinitionError, ForetuneWarning, UsageError, quote, unknown
from foretune.kernels.ops import Op, registry
from foretune.kernels.problem import Problem
from foretune.kernels.spec import KernelSpec, Space
from foretune.kernels.triton_kernels.candidates import Candidates, Knobs
from foretune.kernels.triton_kernels.keys import Arguments, KeyLayout, flattened, tensors_in
from foretune.kernels.triton_kernels.pruning import LaunchArguments, TritonConfig
from foretune.kernels.triton_kernels.source import host_hash, python_function, source_hash
from foretune.kernels.triton_kernels.usage import Usage, usage_of

Inputs = Callable[[dict[str, Any], Any, Any], Mapping[str, Any]]
"""`inputs(key, dtype, device)` gives a launch's arguments by name, and its `grid`."""

Reference = Callable[[dict[str, Any]], Mapping[str, Any]]
"""`reference(arguments)` gives the value of each output by name."""

Output = tuple[str, int]
"""An argument's name, and which of its tensors."""


@dataclass(frozen=True, eq=False)
class Tunable(KernelSpec):
    """`kernel` is what the decorator was put on: a jit function, perhaps under `triton.heuristics`."""

    is_adopted: ClassVar[bool] = False

    name: str
    kernel: Any
    layout: KeyLayout
    candidates: Candidates
    reset_to_zero: tuple[str, ...] = ()
    restore_value: tuple[str, ...] = ()
    pre_hook: Callable[..., object] | None = None
    post_hook: Callable[..., object] | None = None
    inputs: Inputs | None = None
    reference: Reference | None = None
    tolerance: float | None = None
    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[str, ...] = ()

    @functools.cached_property
    def function(self) -> Any:
        return python_function(self.kernel)

    @functools.cached_property
    def jitted(self) -> Any:
        """What `triton.jit` returned."""
        return layers_of(self.kernel)[-1]

    @functools.cached_property
    def usage(self) -> Usage:
        return usage_of(self.jitted)

    @functools.cached_property
    def bounds(self) -> tuple[str, ...]:
        """The parameters outside the key that limit a loop or a mask."""
        return tuple(name for name in self.layout.parameters if name in self.usage.bounds - set(self.layout.key))

    @functools.cached_property
    def kernel_hash(self) -> str:
        # Not before it is needed: the functions that a kernel calls may be defined further down its file.
        knob_values = (value for values in self.candidates.values.values() for value in values)
        layers = (layer for layer in layers_of(self.kernel) if isinstance(layer, triton_internals.Heuristics))
        functions = [heuristic for layer in layers for heuristic in layer.values.values()]
        if self.inputs:  # Probes skip the sizes that these exclude.
            pruning = self.candidates.pruning
            functions += [self.candidates.rule, *(pruning.functions if pruning else ())]
        return f"{source_hash(self.jitted, knob_values)}-{host_hash(self.layout.key, functions)}"

    @functools.cached_property
    def parameter_defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters
        defaults = {name: parameters[name].default for name in self.layout.parameters}
        return {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty}

    @property
    def origin(self) -> str:
        """Where it is defined. Unlike the module's name, this stays the same when the file is run as a script."""
        return f"{self.function.__qualname__} in {os.path.realpath(self.function.__code__.co_filename)}"

    @functools.cached_property
    def origins(self) -> dict[str, None]:
        """Those of all the kernels that have this name. They share the dict."""
        return {}

    @property
    def clash(self) -> str | None:
        if len(self.origins) < 2:
            return None
        origins = " and ".join(self.origins)
        return f"kernels share the name {quote(self.name)}: {origins}; give one of them another with name="

    def named(self, args: Sequence[Any], kwargs: Arguments) -> LaunchArguments:
        """A launch's arguments by name, with the defaults of those that it leaves out."""
        launch = LaunchArguments(
            {**self.parameter_defaults, **dict(zip(self.kernel.arg_names, args, strict=False)), **kwargs}
        )
        launch.args, launch.kwargs = args, kwargs
        return launch

    def check_device(self, model: DeviceModel) -> None:
        if model.backend == "cpu":
            raise UsageError("a Triton kernel can't be tuned for a CPU")

    def check_problem(self, problem: Problem) -> None:
        if not self.clash:  # Otherwise the line may be either kernel's.
            self.layout.parse(problem)

    def fingerprint(self, problem: Problem, model: DeviceModel) -> str:
        if self.clash:
            raise UsageError(self.clash)
        return self.kernel_hash

    def problems(self, dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Problem]:
        return importlib.import_module("foretune.autotune.targets.triton_kernel").problems(self, dtypes, shapes)

    def space(self, problem: Problem, model: DeviceModel) -> Space:
        return (
            importlib.import_module("foretune.autotune.targets.registry").on_device(problem, model, None).candidates()
        )

    def default(self, problem: Problem, model: DeviceModel) -> Knobs:
        sketch = importlib.import_module("foretune.autotune.targets.triton_kernel")._sketch(self, problem)
        return self.candidates.knobs_of(next(self.candidates.defaults(sketch)))

    def allows(self, problem: Problem, config: Knobs, model: DeviceModel) -> bool:
        """Only a launch can tell what pruning leaves."""
        return True

    def check_config(self, problem: Problem, config: Knobs, model: DeviceModel) -> None:
        self.validate_config(config)

    def validate_config(self, knobs: Knobs) -> None:
        self.candidates.validate(knobs, self.kernel.arg_names)

    def run_config_hook(self, config: TritonConfig, arguments: Arguments) -> None:
        if config.pre_hook is not None:
            config.pre_hook({**arguments, **config.all_kwargs()})

    def expected(self, arguments: Arguments) -> dict[Output, Tensor]:
        """What the reference says that each output must hold after a launch."""
        assert self.reference is not None
        results = self.reference(dict(arguments))
        what = f"the reference of {self.name}"
        if not isinstance(results, Mapping) or not results:
            raise DefinitionError(f'{what} must return each output by name, as in {{"out": a @ b}}')
        tensors = {name: found for name, value in arguments.items() if (found := tensors_in(value))}
        expected = {}
        for name, result in results.items():
            if name not in tensors:
                raise DefinitionError(f"{what}: {unknown('tensor argument', str(name), tensors)}")
            # An argument that is a tuple of tensors gets a tuple of values.
            values = [value for value in flattened([result]) if value is not None] or [None]
            if len(values) != len(tensors[name]):
                raise DefinitionError(f"{what} must give {name} {len(tensors[name])} tensors, not {len(values)}")
            for index, (value, tensor) in enumerate(zip(values, tensors[name], strict=True)):
                if not isinstance(value, Tensor) or value.shape != tensor.shape:
                    given = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
                    raise DefinitionError(f"{what} must give {name} the shape {list(tensor.shape)}, not {given}")
                expected[name, index] = value
        return expected

    def tune_command(self, problem: Problem) -> str:
        if self.inputs is None:
            return "foretune tune -- COMMAND"
        module = self.function.__module__
        source = self.function.__code__.co_filename if module == "__main__" else module
        return shlex.join(["foretune", "tune", "--import", source, *selecting_words(problem)])


def fields_of(autotuner: Any, name: str, candidates: Candidates) -> dict[str, Any]:
    """The fields of a `Tunable` that Triton's autotuner holds."""
    key = [parameter for parameter in autotuner.keys if parameter in autotuner.arg_names]
    return {
        "name": name,
        "kernel": autotuner.fn,
        "layout": layout_of(autotuner.fn, name, key, candidates.values),
        "candidates": candidates,
        "reset_to_zero": tuple(autotuner.reset_to_zero),
        "restore_value": tuple(autotuner.restore_value),
        # Its own hooks zero and restore the arguments that it lists, unless the author replaced them.
        "pre_hook": autotuner.pre_hook if autotuner.user_defined_pre_hook else None,
        "post_hook": autotuner.post_hook if autotuner.user_defined_post_hook else None,
    }


def layers_of(kernel: Any) -> list[Any]:
    """A kernel's decorators, from the outermost to what `triton.jit` returned."""
    layers = [kernel]
    while not inspect.isfunction(layers[-1].fn):
        layers.append(layers[-1].fn)
    return layers


def layout_of(kernel: Any, name: str, key: Sequence[str], knobs: Collection[str]) -> KeyLayout:
    """What a config or a heuristic below sets is unknown when the config is chosen, so Triton leaves it out too."""
    heuristics = (layer for layer in layers_of(kernel) if isinstance(layer, triton_internals.Heuristics))
    supplied = {*knobs, *(parameter for layer in heuristics for parameter in layer.values)}
    parameters = inspect.signature(python_function(kernel)).parameters
    return KeyLayout(
        name,
        key=tuple(parameter for parameter in key if parameter not in supplied),
        parameters=tuple(parameter for parameter in parameters if parameter not in supplied),
        constexprs=frozenset(p.name for p in parameters.values() if "constexpr" in str(p.annotation)),
    )


def argument_names(option: str, names: Sequence[str] | None, kernel: Any) -> list[str]:
    """The distinct `names`, which `option` gave and which must be the kernel's arguments."""
    listed = as_list(names or ())
    for name in listed:
        if name not in kernel.arg_names:
            raise DefinitionError(f"{option}: {unknown('argument', str(name), kernel.arg_names)}")
    return list(dict.fromkeys(listed))


def as_list(values: Any) -> list[Any]:
    return [values] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)


def register(tunable: Tunable) -> None:
    """A kernel takes the place of one from the same origin, as when its file is run again."""
    old = registry.find(tunable.name)
    if isinstance(old, Op):
        return
    known = old.origins if isinstance(old, Tunable) else {}
    is_new = tunable.origin not in known
    known[tunable.origin] = None
    vars(tunable)["origins"] = known
    registry.register(tunable)
    if is_new and tunable.clash:
        # Not an error: they may be in two libraries, and both must go on running.
        warnings.warn(tunable.clash, ForetuneWarning, stacklevel=7)
