"""A rule as lookup uses it: for a size with no entry, the kept configs in order, and whether torch beats each."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from foretune.kernels.config import Shape
from foretune.kernels.configs.config_file import ConfigFile
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.predictor import Predictor, Times
from foretune.kernels.configs.rule import Rule
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.problem import Kind

TIE = 1.01
"""Torch must be this many times faster to take a call, as in tuning."""


@dataclasses.dataclass(frozen=True)
class RuleEntry(Entry):
    """A kept config, standing in for an entry. Its problem and any times are those of the nearest real one."""

    column: int = 0
    is_far: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled kernel holds its entry, and must load whatever becomes of this class."""
        return Entry, tuple(getattr(self, each.name) for each in dataclasses.fields(Entry))


def torch_ratio(entry: Entry) -> float:
    """Torch's time over the entry's. Where the cost of dispatch or the noise decided otherwise, it is a near tie."""
    ratio = entry.torch_us / entry.time_us if entry.torch_us and entry.time_us else None
    if entry.use == "torch":
        return max(min(ratio or 1, 1 / TIE), 1e-9)
    return max(ratio or math.inf, TIE)


class RuleInForce:
    """Only the sizes that still have one of the `entries` count, so deleting an entry deletes what it taught."""

    def __init__(self, rule: Rule, path: Path, entries: Mapping[Shape, Entry]) -> None:
        self.rule, self.path, self._entries = rule, path, entries
        self.sizes = [shape for shape in rule.times if shape in entries]
        self.ranges = [sizes for sizes in rule.ranges if sizes.lows in entries and sizes.highs in entries]
        self._made: dict[tuple[int, Shape, bool, bool], RuleEntry] = {}

    def knows(self, entry: Entry) -> bool:
        """Whether the rule was learned with this entry."""
        shape = entry.problem.shape
        return self._entries.get(shape) is entry and shape in self.rule.times and shape not in self.rule.outdated

    def as_used(self) -> Rule:
        """The rule without the sizes and ranges that don't count."""
        times = {shape: self.rule.times[shape] for shape in self.sizes}
        return dataclasses.replace(self.rule, times=times, ranges=tuple(self.ranges))

    def range_of(self, shape: Shape) -> SizeRange | None:
        return next((sizes for sizes in self.ranges if sizes.holds(shape)), None)

    def is_far(self, shape: Shape) -> bool:
        return self.fits(shape) and self.predictor.is_far(shape)

    def fits(self, shape: Shape) -> bool:
        return len(shape) == len(self.sizes[0])

    def entries(self, shape: Shape, nearest: Shape, is_far: bool) -> Iterator[RuleEntry]:
        """The kept configs, fastest first. Those that come after torch send the call there."""
        if not self.fits(shape):
            return
        to_torch = False
        for column in self.predictor.all_round if is_far else self.predictor.order(shape):
            if column == len(self.rule.configs):
                to_torch = True
                continue
            if (key := (column, nearest, to_torch, is_far)) not in self._made:
                fields: dict[str, Any] = vars(self.rule.as_entry(column, nearest)) | {
                    "use": "torch" if to_torch else "kernel"
                }
                if not is_far and (entry := self._entries.get(nearest)):
                    fields |= {"time_us": entry.time_us, "torch_us": entry.torch_us}
                self._made[key] = RuleEntry(**fields, column=column, is_far=is_far)
            yield self._made[key]

    def table(self) -> dict[Shape, Times]:
        """The rule's times, with a last column for torch if it is a rival."""
        torchs = {shape: torch_ratio(self._entries[shape]) for shape in self.sizes}
        has_torch = any(ratio < math.inf for ratio in torchs.values())
        return {shape: [*self.rule.times[shape], *[ratio] * has_torch] for shape, ratio in torchs.items()}

    @functools.cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.table(), self.rule.weights)


def rules_in_force(file: ConfigFile) -> dict[Kind, RuleInForce]:
    """The file's rules that still have entries at two sizes or more."""
    entries: dict[Kind, dict[Shape, Entry]] = {key: {} for key in file.rules}
    for problem, entry in file.entries.items():
        entries.get(problem.kind, {})[problem.shape] = entry
    rules = {key: RuleInForce(rule, file.path, entries[key]) for key, rule in file.rules.items()}
    return {key: rule for key, rule in rules.items() if len(rule.sizes) > 1}
