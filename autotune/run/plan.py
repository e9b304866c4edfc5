"""Which problems a command asks for, and in what order."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from foretune.autotune.arguments import parse_dtypes, parse_range, parse_shapes, split_names, warn_of_grouped_digits
from foretune.autotune.run.ranges import grid
from foretune.autotune.targets.triton_kernel import is_launched_as
from foretune.kernels.backends import backend_named
from foretune.kernels.catalog import all_specs, find_spec, get_spec
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.configs.validity import typo_in, why_undefined
from foretune.kernels.dtypes import dtype_name
from foretune.kernels.errors import ForetuneWarning, UsageError, quote, warn
from foretune.kernels.op_spec import OpSpec
from foretune.kernels.ops import find_op
from foretune.kernels.ops.registry import base_name
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import KernelSpec
from foretune.kernels.triton_kernels.definition import Tunable

NEAR = 1.5
"""Shapes within this ratio of each other share a winner, so a workload tunes only the costliest of them."""
_MOST_TYPOS_TOLD = 5


@dataclass(frozen=True)
class Selection:
    """What `--op`, `--dtype` and `--shape` say. An empty field means that its option wasn't given.

    The ends of the `ranges` are among the `shapes`.
    """

    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    shapes: Sequence[Shape] = ()
    ranges: Sequence[SizeRange] = ()

    @classmethod
    def parse(cls, ops: list[str] | None, dtypes: list[str] | None, shapes: list[str] | None) -> "Selection":
        """Read the options as they were typed, or raise a `UsageError`."""
        names = [name if name == "all" else get_spec(name).name for name in split_names(ops, "op")]
        targets = all_specs() if not names or "all" in names else [*map(get_spec, names)]
        only_ops = all(isinstance(target, OpSpec) for target in targets)
        stored = [name for typed in split_names(dtypes, "dtype") for name in dtype_names(typed, only_ops)]
        ranges = list(dict.fromkeys(parse_range(text) for text in shapes or () if ".." in text))
        singles = parse_shapes(text for text in shapes or () if ".." not in text)
        ends = dict.fromkeys([*singles, *(end for sizes in ranges for end in sizes)])
        selection = cls(names, list(dict.fromkeys(stored)), list(ends), ranges)
        pieces = [piece for text in shapes or () for piece in text.split("..")]
        warn_of_grouped_digits(pieces, [target.op for target in targets if isinstance(target, OpSpec)])
        return selection

    def problems(self) -> list[Problem]:
        """Every problem of the named ops. Under `all`, an op takes only the shapes that fit it."""
        problems: list[Problem] = []
        for name in self.ops:
            if name == "all":
                problems += (problem for target in all_specs() for problem in self._under_all(target))
            else:
                problems += get_spec(name).problems(self.dtypes, self.shapes)
        inside = [key.at(shape) for key, sizes in self.stored_ranges() for shape in grid(sizes)]
        return list(dict.fromkeys([*inside, *problems]))

    def stored_ranges(self) -> list[tuple[Kind, SizeRange]]:
        """The ranges of each op and dtype that they fit, in the form of its entries' shapes."""
        names = self.ops if self.ranges else ()
        targets = [target for name in names for target in (all_specs() if name == "all" else [get_spec(name)])]
        return list(dict.fromkeys(pair for target in targets for pair in self._ranges_of(target)))

    def _ranges_of(self, target: KernelSpec) -> Iterator[tuple[Kind, SizeRange]]:
        for sizes, dtypes in product(self.ranges, [[name] for name in self.dtypes] or [[]]):
            for low, high in zip(*(_problems_or_none(target, dtypes, [end]) for end in sizes), strict=False):
                stored = SizeRange(low.shape, high.shape)
                if low.kind != high.kind or len(low.shape) != len(high.shape) or not stored.holds(low.shape):
                    raise UsageError(
                        f"range {quote(str(sizes))} runs from {low} to {high}, which differ in kind; split it"
                    )
                if low != high:
                    yield low.kind, stored

    def _under_all(self, target: KernelSpec) -> list[Problem]:
        problems = self._fitting(target)
        if not problems and not self.shapes:
            try:
                target.problems(self.dtypes, [])
            except UsageError as error:
                if not isinstance(target, OpSpec):  # An op is only ever left out by the dtype that was asked for.
                    warnings.warn(f"{target.name} is left out: {error}", ForetuneWarning, stacklevel=1)
        return problems

    def _fitting(self, target: KernelSpec) -> list[Problem]:
        dtypes, shapes = [[name] for name in self.dtypes] or [[]], [[shape] for shape in self.shapes] or [[]]
        return [problem for pair in product(dtypes, shapes) for problem in _problems_or_none(target, *pair)]

    def admits(self, problem: Problem) -> bool:
        """Whether `problem` passes the options, taken as filters."""
        if self.ops and not {"all", problem.op, base_name(problem.op)}.intersection(self.ops):
            return False
        if self.dtypes and not any(
            Kind.parse(problem.op, typed) in (Kind(problem.op, problem.dtype), problem.keyed.kind)
            for typed in self.dtypes
        ):
            return False
        target = find_spec(problem.op)
        if self.shapes and target:
            own = replace(self, dtypes=[problem.typed])
            is_in_range = any(sizes.holds(problem.shape) for _, sizes in own._ranges_of(target))
            return is_in_range or problem.shape in {other.shape for other in own._fitting(target)}
        return not self.shapes or problem.shape in self.shapes


def dtype_names(typed: str, only_ops: bool) -> list[str]:
    try:
        return [dtype_name(dtype) for dtype in parse_dtypes([typed])]
    except UsageError:
        if only_ops:
            raise
        return [typed]  # A user's kernel may take any dtype, and its target will judge this one.


def tunable(problems: Iterable[Problem], source: object, selection: Selection) -> list[Problem]:
    """Those of a file's problems that are selected and can be tuned here. The rest get one warning."""
    kept: list[Problem] = []
    typos: list[tuple[Problem, str]] = []
    others: list[tuple[Problem, str]] = []
    for problem in problems:
        if typo := typo_in(problem):
            # Only the op can filter it, since the typo may be in what the other options look at.
            if not selection.ops or {"all", typo.op}.intersection(selection.ops):
                typos.append((problem, typo.cause))
        elif selection.admits(problem):
            if cause := _why_untunable(problem):
                others.append((problem, cause))
            else:
                kept.append(problem)
    if skipped := typos + others:
        # Each typo has its own mend, so none may hide behind another.
        told = list({cause: problem for problem, cause in typos or others[:1]}.items())[:_MOST_TYPOS_TOLD]
        causes = "; ".join(f"{quote(str(problem))} is skipped: {cause}" for cause, problem in told)
        warn(f"{source}: {causes}" + (f" (and {len(skipped) - len(told)} more)" if skipped[len(told) :] else ""))
    return kept


def _why_untunable(problem: Problem) -> str | None:
    if problem.unkeyed:
        return "only a program that launches it can tune it: foretune tune --missing -- COMMAND"
    target = find_spec(problem.op)
    if target is None:
        return why_undefined(problem.op)
    try:
        spellings = target.problems([problem.typed], [problem.shape])
    except UsageError as error:
        return str(error)
    if problem in spellings or (isinstance(target, Tunable) and is_launched_as(target, problem)):
        return None
    return f"no call has this problem; did you mean {quote(str(spellings[0]))}?"


def _problems_or_none(target: KernelSpec, dtypes: Sequence[str], shapes: Sequence[Shape]) -> list[Problem]:
    try:
        return target.problems(dtypes, shapes)
    except UsageError:
        return []


def with_filling_shapes(problems: Sequence[Problem], model: DeviceModel) -> list[Problem]:
    """Problems at their ops' default shapes, and then at the larger ones that it takes to keep this device busy."""
    backend = backend_named(model.backend)
    larger = (
        problem.at(op.stored_shape(shape))
        for problem in problems
        if (op := find_op(problem.op))
        for shape in backend.filling_shapes(op)
    )
    return list(dict.fromkeys([*problems, *larger]))


def near_shape(shape: Shape, shapes: ShapeIndex) -> Shape | None:
    """The nearest of `shapes`, if it is near enough to share its winner with `shape`."""
    return next((other for gap, other in shapes.closest(shape, 1, NEAR) if gap <= NEAR), None)


def group_workload(calls: Mapping[Problem, int]) -> dict[Problem, list[Problem]]:
    """Groups of near sizes, each by the problem that is tuned for it. The group that costs the most time is first."""
    costs = {problem: count * get_spec(problem.op).cost(problem) for problem, count in calls.items()}
    heads: dict[Kind, ShapeIndex] = defaultdict(ShapeIndex)
    groups: dict[Problem, list[Problem]] = defaultdict(list)
    for problem in sorted(costs, key=lambda problem: (-costs[problem], problem)):
        shape = near_shape(problem.shape, heads[problem.kind])
        if shape is None:
            heads[problem.kind].add(shape := problem.shape)
        groups[problem.at(shape)].append(problem)
    return dict(sorted(groups.items(), key=lambda group: (-sum(map(costs.__getitem__, group[1])), group[0])))
