"""Triton kernels with an `inputs` function, as things to tune."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from foretune.autotune.failures import Failure, failure_of
from foretune.autotune.targets.base import DeviceProblem, Timed
from foretune.autotune.targets.triton_case import LaunchCase
from foretune.autotune.targets.triton_inputs import arguments_of, build_arguments, with_extreme_ends, without_the_device
from foretune.kernels import triton_internals
from foretune.kernels.config import Shape
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.errors import DefinitionError, UsageError
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Knobs, KnobSpace, knobs_key
from foretune.kernels.triton_kernels.candidates import ConfigSpace, describe
from foretune.kernels.triton_kernels.definition import Tunable
from foretune.kernels.triton_kernels.keys import Arguments
from foretune.kernels.triton_kernels.pruning import TritonConfig
from foretune.kernels.triton_kernels.spelling import spell


def problems(tunable: Tunable, dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Problem]:
    if tunable.clash:
        raise UsageError(tunable.clash)
    if tunable.inputs is None:
        raise UsageError(
            f"{tunable.name} can't be tuned without inputs=, a function that builds its arguments, "
            "or inside a program that launches it: foretune tune -- COMMAND"
        )
    found = []
    for dtype in dtypes or tunable.dtypes or map(dtype_name, DTYPES):
        tunable.layout.parse_kind(kind := Kind.parse(tunable.name, dtype))
        axes = tunable.layout.axes_of(kind)
        if axes and not (shapes or tunable.shapes):
            raise UsageError(
                f"say which sizes of {tunable.name} to tune: --shape {'x'.join(axes)}, --workload FILE, "
                "or shapes= in its decorator"
            )
        for shape in shapes or (tunable.shapes if axes else [()]):
            tunable.layout.parse(kind.at(shape))
            asked = kind.with_sizes(dict(zip(axes, shape, strict=True)))
            found.append(_as_launched(tunable, asked, bool(dtypes or tunable.dtypes)))
    return list(dict.fromkeys(found))


def is_launched_as(tunable: Tunable, problem: Problem) -> bool:
    """Whether a launch with the problem's inputs would look it up, if only by its older name."""
    with contextlib.suppress(Exception):
        without_the_device(lambda device: arguments_of(tunable, problem, device))
        return True
    return False


@functools.lru_cache(maxsize=4096)
def _as_launched(tunable: Tunable, asked: Problem, is_dtype_meant: bool) -> Problem:
    """`asked`, with what its inputs add: `--dtype float16` needn't spell out that the indices are int32."""
    layout = tunable.layout
    # Whatever is wrong, tuning the problem as it was asked will meet it again and report it.
    with contextlib.suppress(Exception):
        built: Problem = without_the_device(lambda d: layout.problem_of(build_arguments(tunable, asked, d)))
        (first, settings), (built_first, built_settings) = (layout.parse_kind(p) for p in (asked, built))
        follows = all(spell(built_settings.get(n, built_first)) == spell(v) for n, v in settings.items())
        if follows and built.shape == asked.shape and (first == built_first or not is_dtype_meant):
            return built
    return asked


def _sketch(tunable: Tunable, problem: Problem) -> dict[str, Any]:
    """Arguments that the kernel's rules can judge configs by. Their tensors may hold no values."""

    def attempt(device: torch.device) -> dict[str, Any]:
        arguments = arguments_of(tunable, problem, device)
        if next(tunable.candidates.defaults(arguments), None) is None:
            raise DefinitionError("no config is valid; `valid` and `early_config_prune` must leave one")
        return arguments

    arguments: dict[str, Any] = without_the_device(attempt)
    return arguments


@dataclass(eq=False)
class TritonProblem(DeviceProblem):
    spec: Tunable

    # A large tile may take ptxas minutes.
    time_limit_s = 180.0

    @property
    def tunable(self) -> Tunable:
        return self.spec

    @property
    def _arguments(self) -> Arguments:
        return self._sketch

    @functools.cached_property
    def _sketch(self) -> Arguments:
        if self.model.backend == "cpu":
            raise UsageError(
                "a Triton kernel is tuned on a GPU, and this device is the CPU; "
                "run this where there is one, or give --ray ADDRESS"
            )
        return _sketch(self.tunable, self.problem)

    def candidates(self) -> list[Knobs] | KnobSpace:
        candidates = self.tunable.candidates
        if isinstance(candidates, ConfigSpace):
            find = candidates.finder(self._arguments)
            rule = (lambda knobs: find(knobs) is not None) if candidates.rule else None
            return KnobSpace(candidates.stored_space, rule)
        listed = map(candidates.knobs_of, candidates.worth_timing(self._arguments))
        return list({knobs_key(knobs): knobs for knobs in listed}.values())

    def default(self) -> Knobs:
        candidates = self.tunable.candidates
        return candidates.knobs_of(next(candidates.defaults(self._arguments)))

    def remark(self) -> str:
        if self.tunable.reference:
            return ""
        return "there is no reference, so candidates were only checked against each other"

    def _refuse_the_interpreter(self) -> None:
        # `triton.jit` reads the variable once, so the kernel stays interpreted if it is unset later.
        if triton_internals.knobs.runtime.interpret or not isinstance(
            self.tunable.jitted, triton_internals.JITFunction
        ):
            raise UsageError("TRITON_INTERPRET is set, and the interpreter's times say nothing of a GPU's; unset it")

    def open(self) -> None:
        self._refuse_the_interpreter()
        self._case = LaunchCase(self.tunable, arguments_of(self.tunable, self.problem, self.device))
        self._find = self.tunable.candidates.finder(self._case.arguments)

    def _config(self, knobs: Knobs) -> TritonConfig:
        if (config := self._find(knobs)) is None:
            raise UsageError(f"{describe(knobs)} is not valid for these arguments")
        return config

    def verify(self, config: Knobs) -> None:
        self._case.check(self._config(config))

    def timed(self, config: Knobs) -> Timed:
        return self._case.timed(self._config(config))

    def free_axes(self) -> list[int]:
        """Each value of a `tl.constexpr` is another kernel, of which no probe says anything."""
        if self.tunable.inputs is None or self.problem.unkeyed:
            return []
        layout = self.tunable.layout
        return [axis for axis, name in enumerate(layout.axes_of(self.problem)) if name not in layout.constexprs]

    def probe(self, shape: Shape, configs: Sequence[Knobs]) -> dict[str, Failure | None]:
        arguments = arguments_of(self.tunable, self.problem.at(shape), self.device)
        if self.tunable.candidates.finder(arguments)(configs[0]) is None:
            return {}
        with contextlib.suppress(DefinitionError):
            results = self._check_all(with_extreme_ends(arguments), configs)
            if None in results.values():
                return results
        return self._check_all(arguments, configs)  # The kernel or its reference can't take such values.

    def _check_all(self, arguments: Arguments, configs: Sequence[Knobs]) -> dict[str, Failure | None]:
        find = self.tunable.candidates.finder(arguments)
        # With room for a kernel that has no masks to run to the end of its last tile.
        case = LaunchCase(self.tunable, arguments, slack=0.25)
        results: dict[str, Failure | None] = {}
        for place, knobs in enumerate(configs):
            is_settled = self.tunable.reference and place > 1 and None in results.values()
            if is_settled or (config := find(knobs)) is None:
                continue
            try:
                case.check(config)
                results[knobs_key(knobs)] = None
            except Exception as error:
                if (failure := failure_of(error)).spoils_process:
                    raise
                # A launch passes over a config that Triton refuses.
                if not isinstance(error.__cause__, triton_internals.refusals()):
                    results[knobs_key(knobs)] = failure
        return results
