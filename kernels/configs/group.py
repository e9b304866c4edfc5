"""The entries and the size rule in force for one kind of problem, and which of them apply at a size."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from foretune.kernels.config import Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import Evidence
from foretune.kernels.configs.rule_in_force import RuleInForce
from foretune.kernels.configs.shape_index import NEAR_RATIO, ShapeIndex
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.configs.size_table import Order
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError
from foretune.kernels.problem import Problem

Filed = tuple[Entry, Path]


class Place(NamedTuple):
    """All that matters about a size to a kernel that is right at any size. Sizes in one place get the same config."""

    nearest: Shape | None
    is_own: bool
    is_near: bool
    """Whether the nearest entry is near enough to stand in."""
    order: Order
    is_far: bool
    tuned_range: SizeRange | None

    @property
    def is_tuned(self) -> bool:
        return self.is_near or self.tuned_range is not None


class Group:
    """`by_shape` has each size's first entry. `bad` has the files whose bad entries hide those in later folders.

    `after_rule` are the files that come later in lookup than the rule's. `for_other_code` are entries that one in an
    earlier file hides, though it has another hash and so may serve nothing.
    """

    def __init__(self) -> None:
        self.by_shape: dict[Shape, Filed] = {}
        self.bad: dict[Shape, Path] = {}
        self.rule: RuleInForce | None = None
        self.after_rule: set[Path] = set()
        self.for_other_code: list[Filed] = []
        self.is_checked = False

    def place(self, shape: Shape, elements: Callable[[Shape], int]) -> Place:
        if shape in self.bad:  # Nothing stands in, so that `strict` notices.
            return Place(None, True, False, (), False, None)
        is_own = shape in self.by_shape
        near = shape if is_own else self._index.stand_in(shape, elements)
        order, is_far, tuned_range = self.rule.read(shape) if self.rule else ((), False, None)
        if near is None and order and not is_far:
            nearest = next((other for _, other in self._index.closest(shape)), None)
            return Place(nearest, False, False, order, False, tuned_range)
        return Place(near, is_own, near is not None, order, is_far and near is None, tuned_range)

    def ranked(self, shape: Shape, place: Place) -> Iterator[Filed]:
        """What applies to a size that isn't far, best first.

        First comes its own entry, or the nearest if the rule wasn't learned with that, though within a tuned range a
        later file's doesn't count. Then come the rule's configs, and then all near entries.
        """
        if place.nearest is None:
            return
        rule, (entry, path) = self.rule, self.by_shape[place.nearest]
        is_ruled = rule and place.order and (rule.knows(entry) or (place.tuned_range and path in self.after_rule))
        if place.is_own or (place.is_near and not is_ruled):
            yield entry, path
        if rule:
            yield from ((each, rule.path) for each in rule.entries(place.order, place.nearest, place.tuned_range))
        yield from (self.by_shape[other] for _, other in self._index.closest(shape, len(self.by_shape), NEAR_RATIO))

    def checked_for(self, problem: Problem, knows_alignment: bool = True) -> list[Filed]:
        """For another's kernel, the entries that were checked for `problem`: its own, and then by the rule."""
        found = [] if problem.shape in self.bad else self.evidence.covering(problem)
        if (rule := self.rule) and found[1:]:
            kept, nearest = rule.rule.configs, found[0][0]
            order = [kept[column] for column in rule.read(problem.shape, knows_alignment)[0] if column < len(kept)]
            leads = nearest if nearest.problem == problem or not rule.knows(nearest) else None
            found.sort(key=lambda pair: (pair[0] is not leads, [*order, pair[0].config].index(pair[0].config)))
        return found

    def add(self, entry: Entry, path: Path) -> None:
        """Put an entry in force that `path` is yet to hold."""
        shape, index = entry.problem.shape, self._index
        is_new = self.bad.pop(shape, None) or shape not in self.by_shape
        self.by_shape[shape] = entry, path
        if is_new:
            index.add(shape)
        self.evidence.add(entry, path)

    def drop_bad(self, validate: Callable[[Entry], object]) -> list[str]:
        """Drop every entry for which `validate` raises a `UsageError`, and say why."""
        faults = []
        for shape, (entry, path) in list(self.by_shape.items()):
            try:
                validate(entry)
            except UsageError as error:
                self.bad[shape] = path
                faults.append(f"{located(path, entry.line, str(error))}; the entry is ignored")
        # The entries stay in `by_shape`, where another thread may be about to look for one.
        self._index, self.is_checked = ShapeIndex(self.by_shape.keys() - self.bad.keys()), True
        return faults

    @functools.cached_property
    def evidence(self) -> Evidence:
        return Evidence([*reversed(self.for_other_code), *self.by_shape.values()])

    @functools.cached_property
    def _index(self) -> ShapeIndex:
        return ShapeIndex(self.by_shape)
