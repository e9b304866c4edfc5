"""A size rule as lookup uses it: for a size with no entry, the kept configs in order, and whether torch beats each."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foretune.kernels.config import Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.rule import SizeRule
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.configs.size_table import Order, Reading, SizeTable, all_round_order
from foretune.kernels.spec import Knobs


@dataclass(frozen=True)
class RuleEntry(Entry):
    """A kept config, standing in for an entry. Its problem and its times are those of a real one nearby.

    `order` has the kept configs, and None for torch, fastest first. A size that `is_far` has neither order nor times.
    """

    order: tuple[Knobs | None, ...] = ()
    tuned_range: SizeRange | None = None

    @property
    def is_far(self) -> bool:
        return not self.order


class RuleInForce:
    """Only the sizes that still have one of the `entries` count, so deleting an entry deletes what it taught."""

    def __init__(self, rule: SizeRule, path: Path, entries: Mapping[Shape, Entry]) -> None:
        self.rule, self.path, self._entries = rule, path, entries
        self.sizes = [shape for shape in rule.times if shape in entries]
        self.ranges = [sizes for sizes in rule.ranges if sizes.lows in entries and sizes.highs in entries]

    def knows(self, entry: Entry) -> bool:
        """Whether the rule was learned with this entry."""
        shape = entry.problem.shape
        return self._entries.get(shape) is entry and shape in self.rule.times and shape not in self.rule.outdated

    def as_used(self) -> SizeRule:
        """The rule without the sizes and ranges that don't count."""
        times = {shape: self.rule.times[shape] for shape in self.sizes}
        return replace(self.rule, times=times, ranges=tuple(self.ranges))

    def read(self, shape: Shape, knows_alignment: bool = True) -> Reading:
        if len(shape) != len(self.sizes[0]) or 0 in shape:
            return Reading()
        if (reading := self._table.read(shape, knows_alignment)).order:
            return reading
        # There is no table to go by, so the times at the nearest size decide.
        return reading._replace(order=next((self._orders[near] for _, near in self._table.index.closest(shape)), ()))

    def entries(self, reading: Reading) -> Iterator[RuleEntry]:
        """The kept configs in the order that was read. Those that come after torch send the call there."""
        configs, like = (*self.rule.configs, None), self._entries.get(reading.like)
        fields = {"order": tuple(configs[column] for column in reading.order), "tuned_range": reading.tuned_range}
        times = {"time_us": like.time_us, "torch_us": like.torch_us} if like else {}
        return self._made(reading.order, reading.like, **fields, **times)

    def far_entries(self, is_alike: Callable[[Shape], bool]) -> Iterator[RuleEntry]:
        """The kept configs, the best all-round first, over those of the tuned sizes that are alike to a far one."""
        times = {shape: row for shape, row in self.rule.beside_torch(self._entries).items() if is_alike(shape)}
        return self._made(all_round_order(times), min(times)) if times else iter(())

    def _made(self, order: Order, shape: Shape, /, **fields: Any) -> Iterator[RuleEntry]:
        for column in order:
            if column == len(self.rule.configs):
                fields["use"] = "torch"
            else:
                yield RuleEntry(**vars(self.rule.as_entry(column, shape)) | fields)

    @functools.cached_property
    def _table(self) -> SizeTable:
        return SizeTable(self.rule.table if self.rule.is_fitted_to(self._entries) else (), self.sizes, self.ranges)

    @functools.cached_property
    def _orders(self) -> dict[Shape, Order]:
        return {shape: all_round_order({shape: row}) for shape, row in self.rule.beside_torch(self._entries).items()}
