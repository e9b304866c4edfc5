"""A `tunable` function as a spec."""

import contextlib
import functools
import inspect
import itertools
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from foretune.kernels import backends
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.lookup import Choice, ConfigChooser, selecting_words
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.errors import DefinitionError, UsageError, quote, unknown
from foretune.kernels.functions.keys import (
    AUTOCAST,
    BACKWARD,
    RESERVED,
    STRIDED,
    FunctionKey,
    flag_text,
    is_size,
    tensors_of,
)
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Arguments, KernelSpec, Knobs, KnobSpace
from foretune.kernels.torch_overrides import own_random_stream
from foretune.kernels.triton_kernels.candidates import ConfigSpace
from foretune.kernels.triton_kernels.keys import Args, Kwargs
from foretune.kernels.triton_kernels.source import host_hash, python_hash
from foretune.kernels.triton_kernels.spelling import as_knob, read
from foretune.kernels.triton_kernels.tunable_spec import without_the_device


@dataclass(eq=False)
class FunctionSpec(KernelSpec):
    """The fields are the decorator's. A problem's configs lack the knobs that its callers give."""

    name: str
    function: Callable[..., Any]
    knob_space: ConfigSpace
    key_items: Sequence[str] = ()
    probe: Sequence[str] | None = None
    valid: Callable[[Kwargs], object] | None = None
    inputs: Callable[[Kwargs, Any, torch.device], Arguments] | None = None
    reference: Callable[..., Any] | None = None
    tolerance: float | None = None
    shapes: tuple[Shape, ...] = ()
    dtypes: tuple[str, ...] = ()

    launches_kernels = True
    heeds_alignment = False

    def __post_init__(self) -> None:
        parameters = [p for p in inspect.signature(self.function).parameters.values() if p.kind != p.VAR_KEYWORD]
        self.parameters = [p.name for p in parameters]
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.variadic = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        keywords, values = [p.name for p in parameters if p.kind != p.POSITIONAL_ONLY], {}
        for name, listed in self.knob_space.values.items():
            if name not in keywords:
                raise DefinitionError(f"space: {unknown(f'keyword argument of {self.name}', str(name), keywords)}")
            if name not in self._defaults:
                raise DefinitionError(f"knob {quote(name)} has no default; give it one in the signature of {self.name}")
            values[name] = {repr(as_knob(value)): value for value in (*listed, self._defaults[name])}.values()
            if any(value not in values[name] for value in listed):
                raise DefinitionError(f"values of knob {quote(name)} share a name, so a file can't tell them apart")
        self.knobs = ConfigSpace(values)
        self.default_values = {name: self._defaults.pop(name) for name in values}
        self.key = FunctionKey(self.name, self.key_items, {p.name: p.default for p in parameters}, values)
        named = {axis for name, axes in self.key.axes.items() for axis in (name, *axes)}
        for axis in self.probe or ():
            if named.isdisjoint((axis, axis.rstrip("0123456789").removesuffix("_"))):
                raise DefinitionError(f"probe: {unknown('size', axis, named)}")

    # A call.

    def bind(self, args: Args, kwargs: Arguments) -> Kwargs:
        """The arguments in the signature's order. Of the knobs, it has only those that were given."""
        given = {**self._defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}
        if self.variadic:
            given.setdefault(self.variadic, args[len(self.positional) :])
        return {**{name: given[name] for name in self.parameters if name in given}, **given}

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        """The inverse of `bind`."""
        kwargs = dict(arguments)
        args = [kwargs.pop(name) for name in itertools.takewhile(arguments.__contains__, self.positional)]
        return function(*args, *kwargs.pop(self.variadic or "", ()), **kwargs)

    def run(self, config: Knobs, arguments: Arguments) -> Any:
        return self.call(self.function, {**arguments, **self.knobs.settings(config)})

    def run_reference(self, problem: Problem, model: DeviceModel, arguments: Arguments) -> Any:
        if self.reference is None:
            return super().run_reference(problem, model, arguments)
        return self.call(self.reference, {name: x for name, x in arguments.items() if name not in self.knobs.values})

    def choose(
        self, problem: Problem, device: torch.device, mode: str, arguments: Arguments | None = None
    ) -> Choice[Knobs] | None:
        """None if there is nothing to choose. Under `tune -- COMMAND`, a call is first tuned on its `arguments`."""
        backend = backends.backend_for(device)
        if backend is None or 0 in problem.shape or not self._free(problem):
            return None
        chooser = ConfigChooser[Knobs](
            self, problem, backend.identify(device), arguments or {}, device, arguments is not None
        )
        return next(chooser.choices(mode))

    # Configs.

    def _free(self, problem: Problem) -> dict[str, Sequence[Any]]:
        return {name: values for name, values in self.knobs.values.items() if name not in problem.settings}

    def space(self, problem: Problem, model: DeviceModel) -> KnobSpace:
        stored = {name: list(map(as_knob, values)) for name, values in self._free(problem).items()}
        return KnobSpace(stored, self.valid and functools.partial(self.suits, problem))

    def default(self, problem: Problem, model: DeviceModel) -> Knobs:
        return {name: as_knob(self.default_values[name]) for name in self._free(problem)}

    def suits(self, problem: Problem, config: Knobs) -> bool:
        return self.valid is None or bool(self.valid(self.key.values_of(problem) | self.knobs.settings(config)))

    def check_config(self, problem: Problem, config: Knobs, model: DeviceModel) -> None:
        ConfigSpace(self._free(problem) or self.knobs.values).check(config)

    def fingerprint(self, problem: Problem, model: DeviceModel) -> str:
        return self._hash

    @functools.cached_property
    def _hash(self) -> str:
        """Not before it is needed, since the functions that this one calls may be defined further down its file."""
        key = [f"{name}{axes}" for name, axes in self.key.axes.items()]
        body = python_hash(self.function, itertools.chain(*self.knobs.values.values()))
        return f"{body}-{host_hash(key, [self.valid])}"

    # Problems.

    def tune_command(self, problem: Problem) -> str:
        if self.inputs is None:
            return "foretune tune -- COMMAND"
        function = inspect.unwrap(self.function)
        source = inspect.getfile(function) if function.__module__ == "__main__" else function.__module__
        return shlex.join(["foretune", "tune", "--import", source, *selecting_words(problem)])

    def problems(self, dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Problem]:
        if self.inputs is None:
            raise UsageError(
                f"{self.name} can't be tuned without inputs=, a function that builds its arguments, "
                "or inside a program that calls it: foretune tune -- COMMAND"
            )
        if self.key.axes and not (shapes or self.shapes):
            raise UsageError(
                f"say which sizes of {self.name} to tune: --shape, --workload, or shapes= in its decorator"
            )
        kinds = [Kind.parse(self.name, typed) for typed in dtypes or self.dtypes or map(dtype_name, DTYPES)]
        asked = [self._asked(kind, shape) for kind in kinds for shape in shapes or self.shapes or [()]]
        return list(dict.fromkeys(self._as_called(problem, bool(dtypes or self.dtypes)) for problem in asked))

    def _asked(self, kind: Kind, shape: Shape) -> Problem:
        """A flag of the key that isn't named has its default."""
        unnamed = [name for name, axes in self.key.axes.items() if not (axes or f"{name}_ndim" in kind.settings)]
        usual = {name: flag_text(name, x) for name, x in self._defaults.items() if name in unnamed and not is_size(x)}
        return self.key.problem_at(Kind.of(self.name, kind.dtype, usual | kind.settings), shape)

    def _as_called(self, asked: Problem, is_dtype_meant: bool) -> Problem:
        """`asked`, with what its inputs add: `--dtype float16` needn't spell out that the indices are int64."""
        # Whatever is wrong, tuning the problem as it was asked will meet it again and report it.
        with contextlib.suppress(Exception):
            built = without_the_device(lambda device: self._build(asked, device)[1])
            follows = all(built.settings.get(name, built.dtype) == text for name, text in asked.settings.items())
            if follows and built.shape == asked.shape and (built.dtype == asked.dtype or not is_dtype_meant):
                return built
        return asked

    def arguments(self, problem: Problem, device: torch.device) -> Arguments:
        """What `inputs` builds, alike each time. It is an error unless such a call would look up `problem`."""
        arguments, built = self._build(problem, device)
        if built != problem:
            cause = f"asked for {problem}, inputs= built {built}"
            raise DefinitionError(f"{cause}; it must follow every item of `key`, and `dtype`")
        return arguments

    def _build(self, problem: Problem, device: torch.device) -> tuple[Arguments, Problem]:
        assert self.inputs is not None
        values, trained = self.key.values_of(problem), problem.settings.get(BACKWARD, "")
        with torch.random.fork_rng([device.index or 0] if device.type == "cuda" else []), own_random_stream():
            given = self.inputs(values, None if problem.dtype == "none" else read(problem.dtype), device)
        if not isinstance(given, Mapping):
            raise DefinitionError(f"the inputs of {self.name} must be a dict of its arguments by name")
        # It needn't repeat the flags and numbers that it was given.
        names = set(self.parameters).difference(RESERVED, dict(problem.dtypes))
        known = {name: x for name, x in values.items() if name in names}
        arguments = self.bind((), known | dict(given))
        for name, value in arguments.items() if trained else ():
            for tensor in tensors_of(value):
                tensor.requires_grad_(name in trained.split("+") and tensor.is_floating_point())
        with torch.set_grad_enabled(trained != "False"):
            facts, sizes, _ = self.key.describe(arguments)
        kind = self.key.kind_of(facts)
        # With one row, even a transposed matrix is contiguous.
        taken = (AUTOCAST, STRIDED) if 1 in problem.shape and STRIDED not in kind.settings else (AUTOCAST,)
        asked = {name: text for name, text in problem.settings.items() if name in taken}
        return arguments, Kind.of(self.name, kind.dtype, kind.settings | asked).with_sizes(sizes)

    def prepare(self, problem: Problem, config: Knobs, device: torch.device, example: Any = None) -> None:
        """One call compiles whatever it launches. Without `inputs`, that is left to those kernels' own entries."""
        if self.inputs:
            arguments = self.arguments(problem, device)
            with own_random_stream():
                self.run(config, arguments)
