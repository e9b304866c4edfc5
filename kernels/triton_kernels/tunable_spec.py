"""A `tunable` kernel as a spec. With `inputs`, it can build a launch for any problem."""

import contextlib
import functools
import gc
import os
import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from foretune.kernels import triton_internals
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.lookup import selecting_words
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.errors import DefinitionError, ForetuneWarning, UsageError, quote, unknown
from foretune.kernels.ops import Op, registry
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Arguments, Knobs
from foretune.kernels.triton_kernels.candidates import Candidates, ConfigList, ConfigSpace, TunableList, describe
from foretune.kernels.triton_kernels.definition import TritonSpec, under_heuristics
from foretune.kernels.triton_kernels.keys import Kwargs, Launch, TritonConfig, flattened, tensors_in
from foretune.kernels.triton_kernels.source import layers_of, with_heuristics
from foretune.kernels.triton_kernels.spelling import spell

Result = TypeVar("Result")


@dataclass(eq=False)
class TunableSpec(TritonSpec):
    """The fields are the decorator's. Making one registers it, in place of any from the same origin."""

    inputs: Callable[[dict[str, Any], Any, Any], Arguments] | None = None
    knob_space: ConfigSpace | None = None
    default_knobs: Knobs | None = None
    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[str, ...] = ()

    is_adopted = depends_on_device = False

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            for dtype in self.dtypes:
                self.layout.parse_kind(Kind.parse(self.name, dtype))
        except UsageError as error:
            raise DefinitionError(f"dtypes: {error}") from None
        old, function = registry.find(self.name), self.jitted.fn
        # Unlike the module's name, this stays the same when the file is run as a script.
        origin = f"{function.__qualname__} in {os.path.realpath(function.__code__.co_filename)}"
        self._origins: list[str] = old._origins if isinstance(old, TunableSpec) else []
        if origin not in self._origins:
            self._origins.append(origin)
            if self._clash:  # Not an error: they may be in two libraries, and both must go on running.
                warnings.warn(self._clash, ForetuneWarning, stacklevel=5)
        if not isinstance(old, Op):
            registry.register(self)

    @property
    def _clash(self) -> str | None:
        origins = " and ".join(self._origins)
        message = f"kernels share the name {quote(self.name)}: {origins}; give one of them another with name="
        return message if self._origins[1:] else None

    def _candidates(self) -> Candidates:
        if self.autotuner.configs:
            return TunableList(self.autotuner, self.valid)
        if self.knob_space is None or self.autotuner.early_config_prune or self.autotuner.perf_model:
            raise DefinitionError(f"{self.name} needs a list of configs, or a space with valid= in place of pruning")
        return self.knob_space

    def _host_functions(self) -> list[Any]:
        # Probes skip the sizes that these exclude.
        rules = [self.valid, self.autotuner.early_config_prune, self.autotuner.perf_model] if self.inputs else []
        return [*super()._host_functions(), *rules]

    def defaults(self, launch: Launch) -> Iterator[TritonConfig]:
        named = None if self.default_knobs is None else self.find(self.default_knobs, launch)
        if named is not None:
            yield named
        yield from (config for config in self.configs(launch) if named is None or config != named)

    def tune_command(self, problem: Problem) -> str:
        if self.inputs is None:
            return super().tune_command(problem)
        function = self.jitted.fn
        source = function.__code__.co_filename if function.__module__ == "__main__" else function.__module__
        return shlex.join(["foretune", "tune", "--import", source, *selecting_words(problem.keyed)])

    def check_problem(self, problem: Problem) -> None:
        if not self._clash:  # Otherwise the line may be either kernel's.
            self.layout.parse(problem)

    def fingerprint(self, problem: Problem, model: DeviceModel) -> str:
        if self._clash:
            raise UsageError(self._clash)
        return self.kernel_hash

    def problems(self, dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Problem]:
        if self._clash:
            raise UsageError(self._clash)
        if self.inputs is None:
            raise UsageError(
                f"{self.name} can't be tuned without inputs=, a function that builds its arguments, "
                "or inside a program that launches it: foretune tune -- COMMAND"
            )
        found = []
        for dtype in dtypes or self.dtypes or map(dtype_name, DTYPES):
            self.layout.parse_kind(kind := Kind.parse(self.name, dtype))
            axes = self.layout.axes_of(kind)
            if axes and not (shapes or self.shapes):
                ways = f"--shape {'x'.join(axes)}, --workload FILE, or shapes= in its decorator"
                raise UsageError(f"say which sizes of {self.name} to tune: {ways}")
            for shape in shapes or (self.shapes if axes else [()]):
                self.layout.parse(asked := self.with_names(kind.at(shape)))
                found.append(self._as_launched(asked, bool(dtypes or self.dtypes)))
        return list(dict.fromkeys(found))

    def _as_launched(self, asked: Problem, is_dtype_meant: bool) -> Problem:
        """`asked`, with what its inputs add: `--dtype float16` needn't spell out that the indices are int32."""
        # Whatever is wrong, tuning the problem as it was asked will meet it again and report it.
        with contextlib.suppress(Exception):
            built = without_the_device(lambda device: self.layout.problem_of(self._build(asked, device)))
            (first, settings), (built_first, built_settings) = map(self.layout.parse_kind, (asked, built))
            follows = all(spell(built_settings.get(n, built_first)) == spell(v) for n, v in settings.items())
            if follows and built.shape == asked.shape and (first == built_first or not is_dtype_meant):
                return built
        return asked

    def prepare(self, problem: Problem, config: Knobs, device: torch.device, example: Any = None) -> None:
        if self.inputs is None or problem.unkeyed:
            return super().prepare(problem, config, device, example)

        def arguments() -> Kwargs:
            if (found := self.find(config, launch := self.arguments(problem, device))) is None:
                raise UsageError(f"{describe(config)} is not valid for its inputs")
            if found.pre_hook:  # It may change what is compiled, such as a descriptor's block.
                found.pre_hook(launch.for_hooks(found))
            return launch.for_hooks(found)

        return self._compile(self.autotuner.fn, arguments, device)

    def sketch(self, problem: Problem) -> Launch:
        """Its tensors may hold no values."""

        def attempt(device: torch.device) -> Launch:
            if next(self.defaults(launch := self.arguments(problem, device)), None) is None:
                raise DefinitionError("no config is valid; `valid` and `early_config_prune` must leave one")
            return launch

        return without_the_device(attempt) if self.inputs and not problem.unkeyed else super().sketch(problem)

    def arguments(self, problem: Problem, device: torch.device) -> Launch:
        """What `inputs` builds, alike each time. It is an error unless such a launch would look up `problem`."""
        if (built := self.layout.problem_of(launch := self._build(problem, device))) != problem:
            cause = f"asked for {problem}, inputs= built {built}"
            raise DefinitionError(f"{cause}; it must follow every item of `key`, and `dtype`")
        return launch

    def made_up(self, kwargs: Kwargs) -> Launch:
        launch = self.launch_of((), kwargs)
        launch.is_made_up = True
        return launch

    def _build(self, problem: Problem, device: torch.device) -> Launch:
        if self.inputs is None:
            raise DefinitionError(f"{self.name} has no inputs=, a function that builds its arguments for a key")
        gpus = [device.index or 0] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            # Not `torch.manual_seed`, which would reseed the other GPUs for good.
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(0)
            given = self.inputs(*self.layout.parse(problem), device)
        what = f"the inputs of {self.name}"
        if not isinstance(given, Mapping) or "grid" not in given:
            raise DefinitionError(f'{what} must be a dict of its arguments by name, with its grid under "grid"')
        launch = self.made_up(with_heuristics(self._heuristics_above, self._defaults, {**given, "warmup": False}))
        knobs = set(self.candidates.values)
        missing = [name for name in self.layout.parameters if name not in launch]
        if missing and isinstance(self.candidates, ConfigList):
            # The pruning rule may supply them. If it fails, that is most likely for want of them.
            with contextlib.suppress(Exception):
                knobs |= set.intersection(*(set(config.all_kwargs()) for config in self.candidates.in_order(launch)))
        if clashes := [name for name in given if name in knobs]:
            raise DefinitionError(f"{what} include {clashes[0]}, which its configs set")
        if missing := [name for name in missing if name not in knobs]:
            strays = [name for name in given if name != "grid" and name not in self.autotuner.arg_names]
            hint = f"; {unknown('argument', str(strays[0]), missing)}" if strays else ""
            raise DefinitionError(f"{what} lack {', '.join(missing)}{hint}")
        return launch

    @functools.cached_property
    def _heuristics_above(self) -> list[Any]:
        """The `triton.heuristics` around the kernel, outermost first."""
        function, kind = self.jitted.fn, triton_internals.Heuristics
        wrappers = [function.__globals__.get(function.__name__)]
        if under_heuristics(wrappers[0]) is not self.autotuner:
            # A wrapper knows what it wraps, and not the reverse. A kernel made in a function has no name to go by.
            wrappers = [x for x in all_objects() if type(x) is kind and under_heuristics(x) is self.autotuner]
        layers = max(map(layers_of, wrappers), key=len, default=[self.autotuner])
        return layers[: layers.index(self.autotuner)]


def expected_of(spec: TritonSpec, arguments: Arguments) -> dict[tuple[str, int], Tensor]:
    """A copy of what the reference says that each output must hold, by its argument's name and its place in that."""
    assert spec.reference is not None
    with torch.no_grad():
        results = spec.reference(dict(arguments))
    what = f"the reference of {spec.name}"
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
            expected[name, index] = value.detach().clone()  # It may be a view of a tensor that the kernel writes.
    return expected


def without_the_device(attempt: Callable[[torch.device], Result]) -> Result:
    """`attempt(device)` on the cheapest device that it works on, since the GPU is for the worker."""
    with contextlib.suppress(Exception):  # It may need values, which meta tensors lack.
        return attempt(torch.device("meta"))
    try:
        return attempt(torch.device("cpu"))
    except Exception as error:
        if torch.cuda.is_available():
            return attempt(torch.device("cuda", torch.cuda.current_device()))
        if isinstance(error, DefinitionError):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise DefinitionError(f"building the kernel's arguments and configs failed: {cause}") from error


def all_objects() -> list[Any]:
    """The collector doesn't list what `gc.freeze` has hidden."""
    is_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    objects = gc.get_objects()
    if is_frozen:
        gc.freeze()
    return objects
