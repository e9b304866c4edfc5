"""Which problems `--op`, `--dtype` and `--shape` name, or let through as filters."""

import contextlib
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from foretune.autotune.arguments import GROUPED_DIGITS, Sizes, matches, parse_range, parse_shape, split_names
from foretune.kernels.catalog import all_specs, find_spec, get_spec
from foretune.kernels.config import Shape
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.dtypes import DTYPES, dtype_name, parse_dtype, torch_dtype
from foretune.kernels.errors import UsageError, quote, warn
from foretune.kernels.ops.registry import base_name
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import KernelSpec

_GRID_STEP, _MOST_IN_GRID = 4, 128


@dataclass(frozen=True)
class Selection:
    """An empty field means that its option wasn't given. The ends of the `ranges` are among the `shapes`."""

    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    shapes: Sequence[Sizes] = ()
    ranges: Sequence[tuple[Sizes, Sizes]] = ()

    @classmethod
    def parse(
        cls, ops: list[str] | None, dtypes: list[str] | None, shapes: list[str] | None, on_file: Collection[str] = ()
    ) -> "Selection":
        """Read the options as they were typed. `--op` may also be a pattern for the names `on_file`."""
        names = []
        for typed in split_names(ops, "op"):
            matched = [] if find_spec(typed) else [name for name in on_file if matches(typed, name)]
            names += [typed] if typed == "all" else matched or [get_spec(typed).name]
        kinds = dict.fromkeys(kind for typed in dtypes or () for kind in _parse_kinds(typed))
        ranges = [parse_range(text) for text in shapes or () if ".." in text]
        singles = [parse_shape(text) for text in shapes or () if ".." not in text]
        # A kernel of one axis multiplies the axes out, so nothing else would show this slip.
        for text in (end.strip() for whole in shapes or () for end in whole.split("..")):
            if GROUPED_DIGITS.fullmatch(text) and any(len(spec.axes) == 1 for spec in _specs(names or ["all"])):
                warn(f"shape {quote(text)} is read as several axes; did you mean {''.join(filter(str.isdigit, text))}?")
        return cls(names, list(kinds), [*singles, *(end for ends in ranges for end in ends)], ranges)

    def problems(self) -> list[Problem]:
        """Every problem of the named kernels. Under `all`, each takes only the dtypes and shapes that fit it."""
        found = [kind.at(shape) for kind, sizes in self.stored_ranges() for shape in grid(sizes)]
        for name in self.ops:
            for spec in _specs([name]):
                found += self._fitting(spec) if name == "all" else _problems(spec, self.dtypes, self.shapes)
        return list(dict.fromkeys(found))

    def stored_ranges(self) -> list[tuple[Kind, SizeRange]]:
        """The ranges of each kernel and dtype that they fit, in the form of its entries' shapes."""
        return list(dict.fromkeys(pair for spec in _specs(self.ops) for pair in self._ranges_of(spec)))

    def admits(self, problem: Problem) -> bool:
        """Whether `problem` passes the options, taken as filters."""
        if self.ops and not {"all", problem.op, base_name(problem.op)}.intersection(self.ops):
            return False
        kinds = Kind(problem.op, problem.dtype), problem.keyed.kind
        if self.dtypes and not any(Kind.parse(problem.op, typed) in kinds for typed in self.dtypes):
            return False
        if not self.shapes or any(resized(problem, sizes) == problem for sizes in self.shapes):
            return True
        spec, own = find_spec(problem.op), replace(self, dtypes=[problem.typed])
        return spec is not None and (
            any(sizes.holds(problem.shape) for _, sizes in own._ranges_of(spec))
            or any(other.shape == problem.shape for other in own._fitting(spec))
        )

    def _ranges_of(self, spec: KernelSpec) -> Iterator[tuple[Kind, SizeRange]]:
        for ends in self.ranges:
            for low, high in zip(*(replace(self, shapes=[end])._fitting(spec) for end in ends), strict=False):
                stored = SizeRange(low.shape, high.shape)
                if low.kind != high.kind or len(low.shape) != len(high.shape) or not stored.holds(low.shape):
                    raise UsageError(f"a range runs from {low} to {high}, which differ in kind; split it")
                if low != high:
                    yield low.kind, stored

    def _fitting(self, spec: KernelSpec) -> list[Problem]:
        found, refusal = [], None
        for dtypes, shapes in product([[x] for x in self.dtypes] or [[]], [[x] for x in self.shapes] or [[]]):
            try:
                found += _problems(spec, dtypes, shapes)
            except UsageError as error:
                refusal = error
        # One that has its own axes also has usual shapes, so only the dtype that was asked for leaves it out.
        if refusal and not (found or self.shapes or spec.axes):
            warn(f"{spec.name} is left out: {refusal}")
        return found


def grid(sizes: SizeRange) -> list[Shape]:
    """The ends of each axis and the powers of 4 between them, less those that all but repeat an end."""
    axes = [
        sorted({low, high, *(size for size in (_GRID_STEP**i for i in range(32)) if low * 1.5 < size < high / 1.5)})
        for low, high in zip(*sizes, strict=True)
    ]
    if (count := math.prod(map(len, axes))) > _MOST_IN_GRID:
        raise UsageError(
            f"range {quote(str(sizes))} is too wide: covering it takes {count:,} sizes, and the limit is "
            f"{_MOST_IN_GRID}; narrow it, or give single sizes for some axes"
        )
    return list(product(*axes))


def resized(known: Problem, sizes: Sizes) -> Problem | None:
    """The problem that a call like that of `known` has at `sizes`, or None if they are for other axes."""
    with contextlib.suppress(UsageError):
        if len(shape := _in_order(sizes, known.axes, known.op)) == len(known.shape):
            keyed = len(known.keyed.shape)
            return known.at((*shape[:keyed], *(1 << (size - 1).bit_length() for size in shape[keyed:])))
    return None


def _specs(names: Sequence[str]) -> list[KernelSpec]:
    return [spec for name in names for spec in (all_specs() if name == "all" else [find_spec(name)]) if spec]


def _problems(spec: KernelSpec, dtypes: Sequence[str], shapes: Sequence[Sizes]) -> list[Problem]:
    # Which of a Triton kernel's arguments are sizes depends on the flags, so only a problem can name them.
    named = [tuple(sizes.values()) for sizes in shapes if isinstance(sizes, dict)]
    axes = spec.axes or (spec.problems(dtypes, named)[0].axes if named else ())
    return spec.problems(dtypes, [_in_order(sizes, axes, spec.name) for sizes in shapes])


def _in_order(sizes: Sizes, axes: Sequence[str], op: str) -> Shape:
    if not isinstance(sizes, dict):
        return sizes
    if sizes.keys() != set(axes):
        raise UsageError(f"the sizes of {op} are {', '.join(axes) or 'unnamed'}, not {quote(', '.join(sizes))}")
    return tuple(sizes[name] for name in axes)


def _parse_kinds(text: str) -> list[str]:
    """One `--dtype`: names, each perhaps as in `float16:CAUSAL=True`, or one with its flags as tables print them."""
    head, *flags = re.split(r"\s+(?=\w+=)", text.strip())
    kinds = []
    for typed in split_names([head], "dtype"):
        for kind in (Kind.parse("", each) for each in (map(dtype_name, DTYPES) if typed == "all" else [typed])):
            # A Triton kernel may have no tensor, or a dtype that torch lacks.
            if not (torch_dtype(kind.dtype) or kind.dtype == "none" or kind.dtype.startswith("tl.")):
                parse_dtype(kind.dtype)
            kinds.append(Kind.of("", kind.dtype, kind.settings | dict(flag.split("=", 1) for flag in flags)).typed)
    return kinds
