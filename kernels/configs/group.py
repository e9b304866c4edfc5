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
from foretune.kernels.configs.size_table import Reading
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError
from foretune.kernels.problem import Problem

Filed = tuple[Entry, Path]


class Place(NamedTuple):
    """All that matters about a size to a kernel that is right at any size. Sizes in one place get the same config."""

    near: Shape | None
    """The shape of its own entry, or of the one that stands in."""
    is_own: bool
    reading: Reading

    @property
    def is_tuned(self) -> bool:
        return self.near is not None or self.reading.tuned_range is not None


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
        self.is_checked = self._is_all_ruled = False

    def place(self, shape: Shape, elements: Callable[[Shape], int]) -> Place:
        if shape in self.bad:  # Nothing stands in, so that `strict` notices.
            return Place(None, True, Reading())
        is_own = shape in self.by_shape
        near = shape if is_own else self._index.stand_in(shape, elements)
        return Place(near, is_own, self.rule.read(shape) if self.rule else Reading())

    def rough_place(self, shape: Shape, elements: Callable[[Shape], int]) -> Place | Reading:
        """A quicker `place`, for when it doesn't matter whether a size counts as tuned. Mostly the table says all."""
        if self._is_all_ruled and self.rule and shape not in self.by_shape:
            reading = self.rule.read(shape)
            if reading.order and (reading.is_short or not reading.is_far):
                return reading
        return self.place(shape, elements)

    def ranked(self, shape: Shape, place: Place) -> Iterator[Filed]:
        """What applies to a size that is tuned or isn't far, best first.

        First comes its own entry, or the nearest if the rule wasn't learned with that, though within a tuned range a
        later file's doesn't count. Then come the rule's configs, and then all near entries.
        """
        rule, (near, is_own, reading) = self.rule, place
        if near is not None:
            entry, path = self.by_shape[near]
            is_ruled = rule and (rule.knows(entry) or (reading.tuned_range and path in self.after_rule))
            if is_own or not (is_ruled and reading.order):
                yield entry, path
        if rule:
            yield from ((entry, rule.path) for entry in rule.entries(reading))
        if near is not None:
            yield from (self.by_shape[other] for _, other in self._index.closest(shape, len(self.by_shape), NEAR_RATIO))

    def checked_for(self, problem: Problem, knows_alignment: bool = True) -> list[Filed]:
        """For another's kernel, the entries that were checked for `problem`: its own, and then by the rule."""
        found = [] if problem.shape in self.bad else self.evidence.covering(problem)
        if (rule := self.rule) and found[1:]:
            kept, nearest = rule.rule.configs, found[0][0]
            order = [kept[column] for column in rule.read(problem.shape, knows_alignment).order if column < len(kept)]
            leads = nearest if nearest.problem == problem or not rule.knows(nearest) else None
            found.sort(key=lambda pair: (pair[0] is not leads, [*order, pair[0].config].index(pair[0].config)))
        return found

    def add(self, entry: Entry, path: Path) -> None:
        """Put an entry in force that `path` is yet to hold."""
        shape, index = entry.problem.shape, self._index
        is_new = self.bad.pop(shape, None) or shape not in self.by_shape
        self.by_shape[shape], self._is_all_ruled = (entry, path), False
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
        rule = None if self.bad else self.rule
        self._is_all_ruled = rule is not None and all(rule.knows(entry) for entry, _ in self.by_shape.values())
        return faults

    @functools.cached_property
    def evidence(self) -> Evidence:
        return Evidence([*reversed(self.for_other_code), *self.by_shape.values()])

    @functools.cached_property
    def _index(self) -> ShapeIndex:
        return ShapeIndex(self.by_shape)
