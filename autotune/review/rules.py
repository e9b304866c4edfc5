"""Uniting, comparing and checking the rules of config files."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from foretune.autotune.sampler.rules import Ratios, make_rule, ratios_in, widest
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.config_file import ConfigFile
from foretune.kernels.configs.document import dump
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import body_hash
from foretune.kernels.configs.rule import Rule, rule_fields
from foretune.kernels.configs.size_range import spell
from foretune.kernels.configs.validity import EntryState, state_of
from foretune.kernels.errors import UsageError
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import knobs_key

_Entries = Mapping[Problem, Entry]


def rule_standing(rule: Rule, device: DeviceModel) -> EntryState:
    """The worst standing of any config. Each won at some size, so it must be in the space of one at least."""

    def standing(column: int) -> EntryState:
        at_each_size = (state_of(rule.as_entry(column, shape), device) for shape in sorted(rule.times))
        first = next(at_each_size)
        return first if first.kind != "outside" else next((s for s in at_each_size if s.kind != "outside"), first)

    standings = map(standing, range(len(rule.configs)))
    return min(standings, key=lambda each: (not each.is_skipped, each.kind != "outside", each.kind == "current"))


def rule_notes(rule: Rule, entries: _Entries) -> Iterator[str]:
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


def unite_rules(files: Sequence[ConfigFile], united: ConfigFile) -> dict[Kind, Rule]:
    """The rules for the `united` entries and rejections of `files`. The order of the files makes no difference."""
    rivals: dict[Kind, list[tuple[Rule, _Entries]]] = defaultdict(list)
    for file in files:
        for rule in (*file.rules.values(), *(fault.duplicate for fault in file.rule_faults if fault.duplicate)):
            rivals[rule.key].append((rule, file.entries))
    return {key: one for key, alike in rivals.items() if (one := _unite(alike, united))}


def _unite(rivals: list[tuple[Rule, _Entries]], file: ConfigFile) -> Rule | None:
    entries, device = file.entries, file.device
    rivals.sort(key=lambda rival: (_merit(rival[0], rival[1], file), dump(rule_fields(rival[0]))), reverse=True)
    best = rivals[0][0]
    alike = [(rule, own) for rule, own in rivals if _comparable(rule, device) == _comparable(best, device)]
    # A row is relative to its file's entry, so it is outdated where another config's entry has won.
    rows: dict[bool, dict[Shape, Ratios]] = {True: defaultdict(dict), False: defaultdict(dict)}
    for rule, own in alike:
        for shape, ratios in ratios_in(rule).items():
            if entry := entries.get(problem := rule.key.at(shape)):
                holds = shape not in rule.outdated and problem in own and own[problem].config == entry.config
                row = rows[holds][shape]
                row |= {name: _either(ratio, row.get(name, ratio)) for name, ratio in ratios.items()}
    known = rows[False] | rows[True]
    code = best.key, body_hash(best.kernel_hash)
    rejected = {knobs_key(each.config) for each in file.rejections if (each.problem.kind, each.kernel_hash) == code}
    names = {knobs_key(config) for rule, _ in alike for config in rule.configs}
    is_unchanged = known == ratios_in(best) and names.isdisjoint(rejected)
    united = best if is_unchanged else make_rule(best.key, known, names - rejected)
    if united is None:
        return None
    ranges = (sizes for rule, _ in rivals for sizes in rule.ranges if len(sizes.lows) == len(min(united.times)))
    return replace(
        united,
        ranges=widest(s for s in ranges if all(best.key.at(end) in entries for end in s)),
        outdated=frozenset(united.times.keys() - rows[True].keys()),
        kernel_hash=best.kernel_hash,
        compiler=best.compiler,
        extra={name: value for rule, _ in reversed(rivals) for name, value in rule.extra.items()},
    )


def _either(a: float, b: float) -> float:
    return math.inf if math.inf in (a, b) else min(a, b)


def _standing_if_known(rule: Rule, device: DeviceModel) -> EntryState:
    try:
        return rule_standing(rule, device)
    except UsageError:  # The device's compiler isn't installed.
        return EntryState("foreign")


def _merit(rule: Rule, own: _Entries, file: ConfigFile) -> tuple[Any, ...]:
    """A rule goes with its entries' code, so one whose entry lost to other code is for an old kernel."""
    standing, problems = _standing_if_known(rule, file.device), (rule.key.at(shape) for shape in rule.times)
    has_lost = any(
        p in own and p in file.entries and own[p].kernel_hash != file.entries[p].kernel_hash for p in problems
    )
    return not standing.is_skipped, not has_lost, version_of(rule.compiler), standing.kind == "current", len(rule.times)


def _comparable(rule: Rule, device: DeviceModel) -> tuple[Any, ...]:
    return rule.kernel_hash, rule.compiler, len(min(rule.times)), _standing_if_known(rule, device).is_skipped


def version_of(compiler: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,18}", compiler)]


@dataclass(frozen=True)
class RuleChange:
    key: Kind
    old: Rule | None
    new: Rule | None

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
        return ", ".join(words) or "new times or other fields"


def _parts(rule: Rule | None) -> dict[str, set[str]]:
    configs, sizes, ranges = (rule.configs, rule.times, rule.ranges) if rule else ((), (), ())
    return {"config": {*map(knobs_key, configs)}, "size": {*map(spell, sizes)}, "range": {*map(str, ranges)}}


def _winners(rule: Rule | None) -> dict[Shape, str]:
    return {shape: min(row, key=row.__getitem__) for shape, row in ratios_in(rule).items()} if rule else {}


def diff_rules(old: ConfigFile, new: ConfigFile) -> list[RuleChange]:
    keys = sorted(old.rules.keys() | new.rules.keys())
    changes = (RuleChange(key, old.rules.get(key), new.rules.get(key)) for key in keys)
    return [change for change in changes if change.old != change.new]
