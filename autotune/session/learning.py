"""One device model's size rules during a run: which winners have yet to be timed at which sizes, and saving."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from foretune.autotune.review.rules import unite_rules
from foretune.autotune.sampler.keeping import losses
from foretune.autotune.sampler.rules import Ratios, make_rule, ratios_in, rejected_configs, widest
from foretune.autotune.sampler.shapes import shortlist
from foretune.autotune.session.task import TuningOutcome
from foretune.kernels.config import Shape
from foretune.kernels.configs.config_file import ConfigFile, with_rule
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.in_force import entries_by_kind
from foretune.kernels.configs.rule import SizeRule
from foretune.kernels.configs.size_range import SizeRange, read_range
from foretune.kernels.errors import UsageError, quote, warn
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Knobs, knobs_key

_NOISE = 0.1


class Learner:
    """`rules` are those in the file, and `learned` those that this run has saved. One thread at a time may call it."""

    def __init__(self, file: ConfigFile, update: Callable[[Callable[[ConfigFile], ConfigFile]], object]) -> None:
        self._path, self._update, self.rejections = file.path, update, file.rejections
        self.rules, self.learned = dict(file.rules), dict[Kind, SizeRule]()
        self._faults, self._entries = file.rule_faults, entries_by_kind(file)
        self._unsaved = {fault.problem for fault in file.rule_faults}
        self._code: dict[Kind, tuple[str, str]] = {}
        self._current: set[Problem] = set()
        self._unmeasurable: set[Problem] = set()
        self._ratios: dict[Kind, dict[Shape, Ratios]] = defaultdict(dict)

    def note_current(self, entries: Iterable[Entry]) -> None:
        """These were tuned with today's kernel and compiler."""
        for entry in entries:
            key = entry.problem.kind
            if key not in self._code:
                self._code[key] = entry.kernel_hash, entry.compiler
                if (rule := self.rules.get(key)) and self._is_current(key, rule):
                    self._ratios[key] = {s: row for s, row in ratios_in(rule).items() if s not in rule.outdated}
            self._entries[key][entry.problem.shape] = entry
            self._current.add(entry.problem)

    def note_tuned(self, entry: Entry) -> None:
        key, shape = entry.problem.kind, entry.problem.shape
        rule, old = self.rules.get(key), self._entries[key].get(shape)
        self.note_current([entry])
        # Even if the entry held its own, so that tuning again mends times that were taken on a busy machine.
        self._ratios[key].pop(shape, None)
        self._unsaved.add(key)
        if rule and shape in rule.times and not (old and old.config == entry.config):
            self.rules[key] = replace(rule, outdated=rule.outdated | {shape})  # As saving the entry did in the file.

    def note_compared(self, outcome: TuningOutcome) -> None:
        problem, failed = outcome.problem, {knobs_key(config): math.inf for config, _ in outcome.failures}
        self._ratios[problem.kind].setdefault(problem.shape, {}).update(outcome.ratios | failed)
        self._unsaved.add(problem.kind)
        if not outcome.ratios:
            self._unmeasurable.add(problem)

    def is_due(self, key: Kind, ranges: Iterable[SizeRange] = ()) -> bool:
        """Whether the file lacks a complete rule for today's kernel that has these ranges."""
        if key not in self._code:
            return False
        if (rule := self.rules.get(key)) is None:
            return len(self._sizes(key)) > 1 or any(fault.problem == key for fault in self._faults)
        return key in self._unsaved or not self._is_whole(rule, ranges)

    def comparisons(self, key: Kind) -> dict[Problem, tuple[Knobs, ...]]:
        """For each size, the other sizes' winners that have no time there yet. The rule's gaps come first."""
        candidates = self._candidates(key)
        lacking = {shape: [name for name in candidates if name not in row] for shape, row in self._known(key).items()}
        shapes = [*(self.rules[key].gaps(lacking) if key in self.rules else ()), *lacking]
        return {key.at(shape): tuple(map(json.loads, lacking[shape])) for shape in shapes if lacking[shape]}

    def save(self, key: Kind, ranges: Iterable[SizeRange] = ()) -> None:
        """Save the rule that the times so far give. `ranges` have been covered."""
        old, entries, known = self.rules.get(key), self._entries[key], self._known(key)
        is_faulty = any(fault.problem == key for fault in self._faults)
        ranges = widest([*ranges, *(old.ranges if old else ()), *self._salvage_ranges(key)], entries)
        if rule := make_rule(key, known, self._candidates(key), entries):
            rule = replace(rule, ranges=ranges, kernel_hash=self._code[key][0], compiler=self._code[key][1])
        # New times that differ only by noise would churn the file.
        if is_faulty or not (old and rule and self._is_whole(old, ranges) and _is_within_noise(old, rule, known)):
            self._write(key, rule)
        self._unsaved.discard(key)

    def losses(self, key: Kind) -> dict[Shape, list[float]]:
        """At each of the rule's sizes, the share of the best speed that each kept config loses, and torch."""
        return losses(self.rules[key].beside_torch(self._entries[key])) if key in self.rules else {}

    def _salvage_ranges(self, key: Kind) -> list[SizeRange]:
        """Those of the faulty rules that a new one replaces. Any that can't be kept gets a warning."""
        kept: list[SizeRange] = []
        for fault in (fault for fault in self._faults if fault.problem == key):
            listed = json.loads(fault.text, parse_int=str).get("ranges") or []
            for text in map(str, listed if isinstance(listed, list) else [listed]):
                with contextlib.suppress(UsageError):
                    if sizes := widest([read_range(text)], self._entries[key]):
                        kept += sizes
                        continue
                warn(f"{self._path}: the faulty rule for {key} had the range {quote(text)}; tune it again")
        self._faults = tuple(fault for fault in self._faults if fault.problem != key)
        return kept

    def _write(self, key: Kind, rule: SizeRule | None) -> None:
        """Save `rule`, united with any that another run has saved in the meantime."""

        def change(file: ConfigFile) -> ConfigFile:
            nonlocal rule
            if (theirs := file.rules.get(key)) and theirs != self.rules.get(key):
                own = {entry.problem: entry for entry in self._entries[key].values()}
                ours = replace(file, entries=own, rules={key: rule} if rule else {}, rule_faults=())
                rule = unite_rules([ours, replace(file, rules={key: theirs}, rule_faults=())], file).get(key)
                self.note_current(e for e in entries_by_kind(file)[key].values() if self._is_current(key, e))
                if rule and self._is_current(key, rule):
                    rows = {shape: row for shape, row in ratios_in(rule).items() if shape not in rule.outdated}
                    self._ratios[key] = rows | self._ratios[key]
            file = with_rule(file, key, rule)
            rule = file.rules.get(key)
            return file

        self._update(change)
        for rules in (self.rules, self.learned):
            rules.pop(key, None)
            rules |= {key: rule} if rule else {}

    def _is_current(self, key: Kind, made: SizeRule | Entry) -> bool:
        return (made.kernel_hash, made.compiler) == self._code[key]

    def _is_whole(self, rule: SizeRule, ranges: Iterable[SizeRange]) -> bool:
        """Whether it is for today's code, has every time and range and its table, and keeps no rejected config."""
        key, sizes = rule.key, self._sizes(rule.key)
        return (
            self._is_current(key, rule)
            and rule.is_fitted_to(sizes)
            and not rule.gaps(sizes)
            and widest([*rule.ranges, *ranges], self._entries[key]) == tuple(sorted(rule.ranges))
            and self._rejected(key).isdisjoint(map(knobs_key, rule.configs))
        )

    def _rejected(self, key: Kind) -> set[str]:
        return rejected_configs(self.rejections, key, self._code[key][0])

    def _sizes(self, key: Kind) -> dict[Shape, Entry]:
        """The current entries, and the stale ones that the rule has, lest tuning one size undo the rest."""
        entries, ruled = self._entries[key], self.rules[key].times if key in self.rules else {}
        current = [shape for shape, entry in entries.items() if entry.problem in self._current]
        return {
            shape: entries[shape]
            for shape in sorted(entries.keys() & {*current, *ruled})
            if len(shape) == len(current[0]) and entries[shape].problem not in self._unmeasurable
        }

    def _candidates(self, key: Kind) -> list[str]:
        winners = {shape: knobs_key(entry.config) for shape, entry in self._sizes(key).items()}
        rejected = self._rejected(key)
        return shortlist({shape: name for shape, name in winners.items() if name not in rejected})

    def _known(self, key: Kind) -> dict[Shape, Ratios]:
        ratios = self._ratios[key]
        return {shape: ratios.get(shape, {}) | {knobs_key(e.config): 1.0} for shape, e in self._sizes(key).items()}


def _is_within_noise(old: SizeRule, new: SizeRule, known: dict[Shape, Ratios]) -> bool:
    """Whether the `old` times are all still about right, and the `new` configs serve no size much better."""
    before, after = ratios_in(old), ratios_in(new)
    return before.keys() == after.keys() and all(
        min(row.values()) <= min(after[shape].values()) * (1 + _NOISE)
        and all(math.isclose(time, known[shape].get(name, 0), rel_tol=_NOISE) for name, time in row.items())
        for shape, row in before.items()
    )
