"""Where a config may run, by what tuning has found for it and against it.

Our own kernels are right at any size, so only what was found against a config limits it. Another's kernel needs
evidence too: an entry for the same code that was checked at the launch's key, or whose probed span holds it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from foretune.kernels.config import Knob, Problem, Shape, extra_axes
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.rejection import DISPUTED, WRONG, Rejection
from foretune.kernels.configs.shape_index import ShapeIndex, distance
from foretune.kernels.configs.size_range import SizeRange


def key_of(problem: Problem) -> Problem:
    """`problem` without the sizes that its kernel's own key leaves out."""
    extra = extra_axes(problem.dtype)
    return Problem(problem.op, problem.dtype.rpartition(":")[0], problem.shape[:-extra]) if extra else problem


def identity(knobs: Mapping[str, Knob]) -> frozenset[object]:
    """What makes two stored configs the same. None counts as absent, and 1, 1.0 and True compile differently."""
    return frozenset((name, type(value), value) for name, value in knobs.items() if value is not None)


class Objections:
    """What is known against one kernel's configs, while its code has `kernel_hash`."""

    def __init__(self, rejections: Iterable[Rejection] = (), kernel_hash: str = "") -> None:
        self._by_config: dict[object, list[Rejection]] = {}
        for each in rejections:
            if each.kernel_hash == kernel_hash:
                self._by_config.setdefault(None if each.kind == DISPUTED else identity(each.config), []).append(each)

    def __bool__(self) -> bool:
        return bool(self._by_config)

    def to(self, config: Mapping[str, Knob]) -> list[Rejection]:
        """Its failures, at any problem."""
        return self._by_config.get(identity(config), []) if self._by_config else []

    def is_wrong(self, config: Mapping[str, Knob], problem: Problem) -> bool:
        """Whether it gave a wrong result at any size, with the dtypes and flags of `problem`."""
        return any(each.kind == WRONG and key_of(each.problem)[:2] == key_of(problem)[:2] for each in self.to(config))

    def bar(self, entry: Entry, problem: Problem) -> Rejection | None:
        """What keeps `entry` from serving `problem`.

        A config that has failed keeps only what was checked apart from the failure: its entry's key, and a span that
        doesn't hold the failure. A dispute counts against every config, except at other problems where all agreed.
        """
        for each in (*self.to(entry.config), *self._by_config.get(None, ())):
            failed, wanted = key_of(each.problem), key_of(problem)
            if failed == wanted:
                is_barred = each.kind != DISPUTED or each.problem == problem or entry.problem != problem
            else:
                is_borrowed = failed[:2] == wanted[:2] and key_of(entry.problem) != wanted
                is_barred = is_borrowed and (entry.checked is None or entry.checked.holds(failed.shape))
            if is_barred:
                return each
        return None


class Evidence:
    """The entries of another's kernel for one dtype, arranged by the sizes that they were checked for."""

    def __init__(self, entries: Iterable[tuple[Entry, Path]] = ()) -> None:
        self._by_key: dict[Shape, dict[Shape, tuple[Entry, Path]]] = defaultdict(dict)
        by_config = defaultdict(list)
        for entry, path in entries:
            self.add(entry, path)
            if entry.checked:
                by_config[identity(entry.config), entry.kernel_hash].append((entry.problem.shape, entry.checked))
        self._spans = list(map(_Spans, map(dict, by_config.values())))

    def add(self, entry: Entry, path: Path) -> None:
        """For its own key alone. It takes the place of any earlier one for its problem."""
        self._by_key[key_of(entry.problem).shape][entry.problem.shape] = entry, path

    def covering(self, problem: Problem) -> list[tuple[Entry, Path]]:
        """The entries that were checked for `problem`, whatever the kernel's code was then. The nearest is first."""
        shape, found = problem.shape, dict(self._by_key.get(key_of(problem).shape, {}))
        for other in (other for spans in self._spans for other in spans.holding(shape)):
            found |= self._by_key.get(other, {})
        alike = [other for other in found if len(other) == len(shape) and 0 not in other]
        return [found[other] for other in sorted(alike, key=lambda other: (distance(shape, other), other))]


class _Spans:
    """Those of one config, by their entries' shapes. Finding one doesn't mean looking at them all."""

    def __init__(self, spans: Mapping[Shape, SizeRange]) -> None:
        self._spans, self._index, self._widest = spans, ShapeIndex(spans), list[Shape]()
        for shape in sorted(spans, key=lambda shape: spans[shape].highs, reverse=True):
            if not any(all(map(spans[wide].holds, spans[shape])) for wide in self._widest):
                self._widest.append(shape)

    def holding(self, shape: Shape) -> list[Shape]:
        nearest = (other for _, other in self._index.closest(shape))
        return [other for other in (*nearest, *self._widest) if self._spans[other].holds(shape)]
