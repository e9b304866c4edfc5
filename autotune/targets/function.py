"""A `tunable` function as a thing to tune: on what `inputs` builds, or on copies of a running program's arguments."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from foretune.autotune.failures import Failure, failure_of
from foretune.autotune.targets.base import DeviceProblem, Timed
from foretune.autotune.targets.function_case import FunctionCase
from foretune.autotune.targets.triton_kernel import with_extreme_ends
from foretune.autotune.verify.agreement import nudge
from foretune.autotune.verify.guarded import Guarded, without_repeats
from foretune.autotune.verify.tolerance import poison
from foretune.kernels.config import Shape
from foretune.kernels.errors import DefinitionError
from foretune.kernels.functions.spec import FunctionSpec
from foretune.kernels.observe import hook
from foretune.kernels.problem import Problem
from foretune.kernels.spec import Arguments, Knobs, knobs_key
from foretune.kernels.torch_internals import PLAIN_TYPES
from foretune.kernels.torch_overrides import on_trial, storages_among
from foretune.kernels.triton_kernels.tunable_spec import all_objects


@dataclass(eq=False)
class FunctionProblem(DeviceProblem):
    """`arguments` are a program's, of which the `exempt` go unchecked. The case guards the random generators."""

    spec: FunctionSpec
    arguments: Arguments | None = None
    exempt: Collection[str] = ()

    # It may have to compile what it launches.
    time_limit_s = 180.0

    def _new_case(self, **options: Any) -> FunctionCase:
        with on_trial({}, poison):
            arguments = self.spec.arguments(self.problem, self.device) if self.arguments is None else self.arguments
        return FunctionCase(self.spec, self, arguments, self.exempt, self._programs, **options)

    @functools.cached_property
    def _programs(self) -> dict[int, Any]:
        objects = () if self.arguments is None else all_objects()
        return storages_among(x for x in objects if type(x) in PLAIN_TYPES)

    def open(self) -> None:
        self._case = self._new_case()

    def verify(self, config: Knobs) -> None:
        self._case.check(config)

    def confirm(self, config: Knobs) -> None:
        """Check it on other values too, since a program's output may hold the answer already.

        That is with grad on if it can be, since the entry serves such calls, and tensors that it captured may need it.
        """
        for has_grad in (True, False) if config != self.default() else ():
            try:
                case = self._new_case(has_grad=has_grad, alter=_nudged)
            except Exception as error:  # The default can't take such a call.
                if failure_of(error).spoils_process:
                    raise
            else:
                return case.check(config)
        return None

    def timed(self, config: Knobs) -> Timed:
        return self._case.timed(config)

    def example(self, config: Knobs) -> Any:
        """What `foretune export` must know of a function that it hasn't imported."""
        return {"default": self.default()} | ({"valid": True} if self.spec.valid else {})

    def launched(self, config: Knobs) -> tuple[Problem, ...]:
        """In a program there is no need to ask, since the real call follows."""
        if self.arguments is not None:
            return ()
        (call, tensors), observer = self.timed(config), _Launches()
        hook.active.add(observer)
        try:
            call(*tensors)
        finally:
            hook.active.discard(observer)
        return tuple(sorted(observer.problems))

    def free_axes(self) -> list[int]:
        probed = self.problem.axes if self.spec.probe is None else self.spec.probe
        axes = enumerate(self.problem.axes if self.spec.inputs and self.arguments is None else ())
        return [axis for axis, name in axes if name in probed or name.rpartition("_")[0] in probed]

    def probe(self, shape: Shape, configs: Sequence[Knobs]) -> dict[str, Failure | None]:
        other, default = replace(self, problem=self.problem.at(shape)), self.default()
        if configs[0] != default and not other.allows(configs[0]):
            return {}
        # The first two are enough, as either the reference or the default has settled what is right.
        allowed = list(filter(other.allows, configs[:2]))
        with contextlib.suppress(DefinitionError):
            if None in (results := _check_all(other._new_case(alter=with_extreme_ends), allowed)).values():
                return results
        return _check_all(other._new_case(), allowed)  # The function or its reference can't take such values.


def _nudged(tensors: Arguments) -> Arguments:
    memory = Guarded(tensors)
    for place, tensor in enumerate((copies := memory.bind(memory.copy())).values()):
        # Unalike, or an output that is a multiple of an input would stay right.
        nudge(without_repeats(tensor), 0.9 - 0.1 * (place % 5))
    return copies


def _check_all(case: FunctionCase, configs: Sequence[Knobs]) -> dict[str, Failure | None]:
    results: dict[str, Failure | None] = dict.fromkeys(map(knobs_key, configs))
    for config in configs:
        try:
            case.check(config)
        except Exception as error:
            if (failure := failure_of(error)).spoils_process:
                raise
            results[knobs_key(config)] = failure
    return results


class _Launches(hook.Observer):
    def __init__(self) -> None:
        self.problems: set[Problem] = set()

    def note(self, problem: Problem) -> None:
        self.problems.add(problem)
