"""Where a config may run, by what tuning has found for it and against it.

Our own kernels are right at any size, so only what was found against a config limits it. Another's kernel needs
evidence too: an entry for the same code that was checked at the launch's key, or whose probed span holds it.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from foretune.kernels.config import Knob, Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.rejection import DISPUTED, TOO_LARGE, WRONG, Rejection
from foretune.kernels.configs.shape_index import ShapeIndex, distance
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.problem import Problem


def identity(knobs: Mapping[str, Knob]) -> frozenset[object]:
    """What makes two stored configs the same. None counts as absent, and 1, 1.0 and True compile differently."""
    return frozenset((name, type(value), value) for name, value in knobs.items() if value is not None)


def body_hash(kernel_hash: str) -> str:
    """A Triton kernel's hash has a part for its body, and then one for its key and the functions around it."""
    return kernel_hash.partition("-")[0]


def is_for_code(stored: str, kernel_hash: str) -> bool:
    """Whether what was `stored` with this hash is for the code that has `kernel_hash`. It may name only the body."""
    return stored in (kernel_hash, body_hash(kernel_hash))


class Objections:
    """What is known against one kernel's configs, while its body is that of `kernel_hash`."""

    def __init__(self, rejections: Iterable[Rejection] = (), kernel_hash: str = "") -> None:
        self.rejections = [each for each in rejections if each.kernel_hash == body_hash(kernel_hash)]
        self._by_config: dict[object, list[Rejection]] = {}
        for each in self.rejections:
            self._by_config.setdefault(None if each.kind == DISPUTED else identity(each.config), []).append(each)

    def __bool__(self) -> bool:
        return bool(self.rejections)

    def to_default(self, config: Mapping[str, Knob], problem: Problem) -> Literal["", "doubtful", "wrong"]:
        """A config that was wrong at any size with these dtypes and flags is no default. Other failures are doubts.

        One that was right at a tuned size and only outgrown above it is still the default below that.
        """
        key, found = problem.keyed, self._by_config.get(identity(config), [])
        for each in (each for each in found if each.problem.keyed.kind == key.kind):
            if each.kind == WRONG or (each.kind == TOO_LARGE and all(map(operator.ge, key.shape, each.problem.shape))):
                return "wrong"
        return "doubtful" if any(each.kind != TOO_LARGE for each in found) else ""

    def narrow(self, entry: Entry) -> Entry:
        """`entry`, without its span if that holds a failure."""
        span, key = entry.checked, entry.problem.keyed
        failed = (each.problem.keyed for each in self._against(entry))
        is_void = span and any(other.kind == key.kind and span.holds(other.shape) for other in failed)
        return replace(entry, checked=None) if is_void else entry

    def bar(self, entry: Entry, problem: Problem) -> Rejection | None:
        """What keeps `entry` from serving `problem`.

        A config that has failed keeps only what was checked apart from the failure: its entry's key, and a span that
        doesn't hold the failure. A dispute counts against every config, except at other problems where all agreed.
        """
        wanted = problem.keyed
        for each in self._against(entry):
            if (failed := each.problem.keyed) == wanted:
                is_barred = each.kind != DISPUTED or each.problem == problem or entry.problem != problem
            else:
                is_borrowed = failed.kind == wanted.kind and entry.problem.keyed != wanted
                is_barred = is_borrowed and (entry.checked is None or entry.checked.holds(failed.shape))
            if is_barred:
                return each
        return None

    def _against(self, entry: Entry) -> list[Rejection]:
        return [*self._by_config.get(identity(entry.config), ()), *self._by_config.get(None, ())]


class Evidence:
    """The entries of another's kernel for one dtype, arranged by the sizes that they were checked for."""

    def __init__(self, entries: Iterable[tuple[Entry, Path]] = ()) -> None:
        self._by_key: dict[Shape, dict[tuple[Shape, str], tuple[Entry, Path]]] = defaultdict(dict)
        by_config: dict[object, dict[Shape, SizeRange]] = defaultdict(dict)
        for entry, path in entries:
            self.add(entry, path)
            if entry.checked:
                by_config[identity(entry.config), entry.kernel_hash][entry.problem.shape] = entry.checked
        self._spans = list(map(_Spans, by_config.values()))

    def add(self, entry: Entry, path: Path) -> None:
        """For its own key alone. It takes the place of any earlier one for its problem and code."""
        self._by_key[entry.problem.keyed.shape][entry.problem.shape, entry.kernel_hash] = entry, path

    def covering(self, problem: Problem) -> list[tuple[Entry, Path]]:
        """The entries that were checked for `problem`, whatever the kernel's code was then. The nearest is first."""
        shape, found = problem.shape, dict(self._by_key.get(problem.keyed.shape, {}))
        for other in (other for spans in self._spans for other in spans.holding(shape)):
            filed = self._by_key.get(other, {}).items()
            found |= {place: pair for place, pair in filed if pair[0].checked and pair[0].checked.holds(shape)}
        alike = [place for place in found if len(place[0]) == len(shape) and 0 not in place[0]]
        return [found[place] for place in sorted(alike, key=lambda place: (distance(shape, place[0]), place[0]))]

    def serves(self, problem: Problem, rejections: Sequence[Rejection]) -> bool:
        """Whether an entry applies to `problem`, if it is for the kernel's current code."""
        return any(not Objections(rejections, e.kernel_hash).bar(e, problem) for e, _ in self.covering(problem))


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
