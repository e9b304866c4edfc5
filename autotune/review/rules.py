"""Uniting, comparing and checking the rules of config files."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from foretune.autotune.sampler.rules import Ratios, make_rule, ratios_in, rejected_configs, widest, with_table
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.config_file import ConfigFile
from foretune.kernels.configs.document import dump
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.in_force import entries_by_kind
from foretune.kernels.configs.rejection import Rejection
from foretune.kernels.configs.rule import SizeRule, rule_fields
from foretune.kernels.configs.size_range import spell
from foretune.kernels.configs.validity import EntryState, state_of
from foretune.kernels.errors import UsageError
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import knobs_key


def rule_standing(rule: SizeRule, device: DeviceModel) -> EntryState:
    """The worst standing of any config. Each won at some size, so it must be in the space of one at least."""

    def standing(column: int) -> EntryState:
        at_each_size = (state_of(rule.as_entry(column, shape), device) for shape in sorted(rule.times))
        first = next(at_each_size)
        return first if first.kind != "outside" else next((s for s in at_each_size if s.kind != "outside"), first)

    standings = map(standing, range(len(rule.configs)))
    return min(standings, key=lambda each: (not each.is_skipped, each.kind != "outside", each.kind == "current"))


def rule_notes(rule: SizeRule, entries: Mapping[Problem, Entry]) -> Iterator[str]:
    """What makes a valid rule weaker than it could be."""
    tuned = [problem.shape for problem in entries if problem.kind == rule.key]
    if lost := sorted(rule.times.keys() - tuned):
        yield f"has times for {_some(lost)} with no entry, which are ignored"
    for sizes in rule.ranges:
        if sizes.lows not in tuned or sizes.highs not in tuned:
            yield f"has the range {sizes}, which is ignored, as one of its ends has no entry"
    # A program's kernel is timed only at a launch, and so never with the configs that it prunes there.
    if not rule.key.unkeyed and (gaps := rule.gaps(tuned)):
        yield f"lacks times for {_some(gaps)}"


def _some(shapes: Sequence[Shape]) -> str:
    return spell(shapes[0]) + (f" and {len(shapes) - 1} more" if shapes[1:] else "")


def unite_rules(files: Sequence[ConfigFile], united: ConfigFile) -> dict[Kind, SizeRule]:
    """The rules for the `united` entries and rejections of `files`. The order of the files makes no difference."""
    rivals: dict[Kind, list[_Rival]] = defaultdict(list)
    for file in files:
        own = entries_by_kind(file)
        for rule in (*file.rules.values(), *(fault.duplicate for fault in file.rule_faults if fault.duplicate)):
            try:
                standing = rule_standing(rule, united.device)
            except UsageError:  # The device's compiler isn't installed.
                standing = EntryState("foreign")
            rivals[rule.key].append(_Rival(rule, own[rule.key], standing))
    entries = entries_by_kind(united)
    return {key: one for key, alike in rivals.items() if (one := _unite(alike, entries[key], united.rejections))}


class _Rival(NamedTuple):
    """A rule, with its own file's entries."""

    rule: SizeRule
    entries: Mapping[Shape, Entry]
    standing: EntryState

    def merit(self, united: Mapping[Shape, Entry]) -> tuple[Any, ...]:
        """A rule goes with its entries' code, so one whose entry lost to other code is for an old kernel."""
        rule, own, standing = self
        has_lost = any(own[s].kernel_hash != united[s].kernel_hash for s in rule.times if s in own and s in united)
        fitness = not standing.is_skipped, not has_lost, version_of(rule.compiler), standing.kind == "current"
        return *fitness, len(rule.times), dump(rule_fields(rule))

    @property
    def basis(self) -> tuple[Any, ...]:
        """What two rules must share for their times to be united."""
        return self.rule.kernel_hash, self.rule.compiler, len(min(self.rule.times)), self.standing.is_skipped


def _unite(rivals: list[_Rival], entries: Mapping[Shape, Entry], rejections: Sequence[Rejection]) -> SizeRule | None:
    rivals.sort(key=lambda rival: rival.merit(entries), reverse=True)
    best, alike = rivals[0].rule, [rival for rival in rivals if rival.basis == rivals[0].basis]
    # A row is relative to its file's entry, so it is outdated where another config's entry has won.
    rows: dict[bool, dict[Shape, Ratios]] = {True: defaultdict(dict), False: defaultdict(dict)}
    for rule, own, _ in alike:
        for shape, ratios in ratios_in(rule).items():
            if shape in entries:
                holds = shape not in rule.outdated and shape in own and own[shape].config == entries[shape].config
                row = rows[holds][shape]
                row |= {name: _either(ratio, row.get(name, ratio)) for name, ratio in ratios.items()}
    known, rejected = rows[False] | rows[True], rejected_configs(rejections, best.key, best.kernel_hash)
    names = {knobs_key(config) for rival in alike for config in rival.rule.configs}
    is_unchanged = known == ratios_in(best) and names.isdisjoint(rejected)
    united = with_table(best, entries) if is_unchanged else make_rule(best.key, known, names - rejected, entries)
    if united is None:
        return None
    ranges = (sizes for rival in rivals for sizes in rival.rule.ranges if len(sizes.lows) == len(min(united.times)))
    return replace(
        united,
        ranges=widest(ranges, entries),
        outdated=frozenset(united.times.keys() - rows[True].keys()),
        kernel_hash=best.kernel_hash,
        compiler=best.compiler,
        extra={name: value for rival in reversed(rivals) for name, value in rival.rule.extra.items()},
    )


def _either(a: float, b: float) -> float:
    return math.inf if math.inf in (a, b) else min(a, b)


def version_of(compiler: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,18}", compiler)]


@dataclass(frozen=True)
class RuleChange:
    key: Kind
    old: SizeRule | None
    new: SizeRule | None

    @property
    def kind(self) -> Literal["added", "removed", "changed"]:
        return "added" if self.old is None else "removed" if self.new is None else "changed"

    def __str__(self) -> str:
        old, new = map(_parts, (self.old, self.new))
        words = [
            f"{len(found)} {noun}{'s' * (len(found) > 1)} {verb}"
            + (f" ({', '.join(sorted(found))})" * (noun == "range"))
            for noun in new
            for verb, found in (("added", new[noun] - old[noun]), ("removed", old[noun] - new[noun]))
            if found
        ]
        before, after = map(_winners, (self.old, self.new))
        if moved := sorted(shape for shape in before.keys() & after.keys() if before[shape] != after[shape]):
            words.append(f"another kept config is fastest at {_some(moved)}")
        return ", ".join(words) or "new times, a new table or other fields"


def _parts(rule: SizeRule | None) -> dict[str, set[str]]:
    configs, sizes, ranges = (rule.configs, rule.times, rule.ranges) if rule else ((), (), ())
    return {"config": {*map(knobs_key, configs)}, "size": {*map(spell, sizes)}, "range": {*map(str, ranges)}}


def _winners(rule: SizeRule | None) -> dict[Shape, str]:
    return {shape: min(row, key=row.__getitem__) for shape, row in ratios_in(rule).items()} if rule else {}


def diff_rules(old: ConfigFile, new: ConfigFile) -> list[RuleChange]:
    keys = sorted(old.rules.keys() | new.rules.keys())
    changes = (RuleChange(key, old.rules.get(key), new.rules.get(key)) for key in keys)
    return [change for change in changes if change.old != change.new]
