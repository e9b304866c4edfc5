"""One device model's rules during a run: which winners still have to be timed at which sizes, and saving the result."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from foretune.autotune.review.rules import unite_rules
from foretune.autotune.sampler.rules import Ratios, make_rule, ratios_in, widest
from foretune.autotune.sampler.shapes import MOST_COMPARED, shortlist
from foretune.autotune.session.task import TuningOutcome
from foretune.kernels.config import Shape
from foretune.kernels.configs.config_file import ConfigFile, update_config_file, with_rule
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import body_hash
from foretune.kernels.configs.predictor import Times
from foretune.kernels.configs.rule import Rule
from foretune.kernels.configs.rule_in_force import RuleInForce
from foretune.kernels.configs.size_range import SizeRange, read_range
from foretune.kernels.errors import UsageError, quote, warn
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Knobs, knobs_key

_NOISE = 0.1


class Learner:
    """`rules` are those in the file, and `learned` those that this run has saved. One thread at a time may call it."""

    def __init__(self, file: ConfigFile) -> None:
        self._path, self._model = file.path, file.device
        self.rules, self.learned = dict(file.rules), dict[Kind, Rule]()
        self.rejections, self._faults = file.rejections, file.rule_faults
        self._faulty = {fault.key for fault in file.rule_faults}
        self._entries: dict[Kind, dict[Shape, Entry]] = defaultdict(dict)
        for problem, entry in file.entries.items():
            self._entries[problem.kind][problem.shape] = entry
        self._current: dict[Kind, dict[Shape, Entry]] = defaultdict(dict)
        self._ratios: dict[Problem, Ratios] = {}
        self._changed: set[Kind] = set()
        self._tuned: set[Problem] = set()
        self._unsaved: set[Kind] = set()
        self._unmeasurable: set[Problem] = set()

    def note_current(self, entries: Iterable[Entry]) -> None:
        """These were tuned with today's kernel and compiler."""
        for entry in entries:
            key, shape = entry.problem.kind, entry.problem.shape
            self._entries[key][shape] = self._current[key][shape] = entry

    def note_tuned(self, entry: Entry) -> None:
        problem = entry.problem
        old = self._entries[problem.kind].get(problem.shape)
        self.note_current([entry])
        # Even if the entry held its own, so that tuning again mends times that were taken on a busy machine.
        self._ratios.pop(problem, None)
        self._tuned.add(problem)
        self._unsaved.add(problem.kind)
        if old is None or old.config != entry.config:
            self._changed.add(problem.kind)

    def note_compared(self, outcome: TuningOutcome) -> None:
        self._unsaved.add(outcome.problem.kind)
        failed = {knobs_key(config): math.inf for config, _ in outcome.failures}
        self._ratios.setdefault(outcome.problem, {}).update(outcome.ratios | failed)
        if not outcome.ratios:
            self._unmeasurable.add(outcome.problem)

    def _rejected(self, key: Kind) -> set[str]:
        """The configs that have failed at any size."""
        code = body_hash(self._provenance(key)[0])
        return {knobs_key(r.config) for r in self.rejections if (r.problem.kind, r.kernel_hash) == (key, code)}

    def is_due(self, key: Kind, ranges: Collection[SizeRange] = ()) -> bool:
        """Whether the file lacks a complete rule for today's kernel that has these ranges."""
        rule, entries = self.rules.get(key), self._sizes(key)
        if not self._current[key] or (len(entries) < 2 and not rule and key not in self._faulty):
            return False
        if rule is None or key in self._unsaved or key in self._faulty or not self._is_current(rule):
            return True
        if not self._rejected(key).isdisjoint(map(knobs_key, rule.configs)):
            return True
        is_whole = rule.times.keys() <= entries.keys() and not rule.gaps(entries)
        return not is_whole or widest([*rule.ranges, *ranges]) != widest(rule.ranges)

    def comparisons(self, key: Kind) -> dict[Problem, tuple[Knobs, ...]]:
        """For each size, the other sizes' winners that have no time there yet. The rule's gaps come first."""
        candidates = self._candidates(key)
        lacking = {shape: [name for name in candidates if name not in row] for shape, row in self._known(key).items()}
        shapes = [*(self.rules[key].gaps(lacking) if key in self.rules else ()), *lacking]
        return {key.at(shape): tuple(map(json.loads, lacking[shape])) for shape in shapes if lacking[shape]}

    def save(self, key: Kind, ranges: Iterable[SizeRange] = ()) -> None:
        """Save the rule that the times so far give. `ranges` have been covered."""
        old, entries, salvaged = self.rules.get(key), self._entries[key], self._salvaged_ranges(key)
        rule = make_rule(key, self._known(key), self._candidates(key))
        if rule:
            known = (*(old.ranges if old else ()), *ranges, *filter(None, salvaged.values()))
            kept = widest(sizes for sizes in known if sizes.lows in entries and sizes.highs in entries)
            kernel_hash, compiler = self._provenance(key)
            rule = replace(rule, ranges=kept, kernel_hash=kernel_hash, compiler=compiler)
            # A config that wasn't kept may be a candidate again, once there are more sizes.
            self._ratios |= {key.at(shape): row for shape, row in self._known(key).items()}
        if not (old and rule and self._holds(old, rule)):
            rule = self._write(key, rule)
            for rules in (self.rules, self.learned):
                rules.pop(key, None)
                rules |= {key: rule} if rule else {}
        for text, sizes in salvaged.items():
            if not (sizes and rule and widest([*rule.ranges, sizes]) == widest(rule.ranges)):
                warn(f"{self._path}: the faulty rule for {key} had the range {quote(text)}; tune it again")
        for keys in (self._unsaved, self._changed, self._faulty):
            keys.discard(key)

    def _salvaged_ranges(self, key: Kind) -> dict[str, SizeRange | None]:
        """Those of the faulty rules that a new one replaces, by their text."""
        found: dict[str, SizeRange | None] = {}
        faults = [fault for fault in self._faults if fault.key == key] if key in self._faulty else []
        for text in (text for fault in faults for text in fault.ranges):
            try:
                found[text] = read_range(text)
            except UsageError:
                found[text] = None
        return found

    def _write(self, key: Kind, rule: Rule | None) -> Rule | None:
        """Save `rule`, united with any that another run has saved in the meantime, and return what was saved."""

        def change(file: ConfigFile) -> ConfigFile:
            nonlocal rule
            if (theirs := file.rules.get(key)) and theirs != self.rules.get(key):
                own = {entry.problem: entry for entry in self._entries[key].values()}
                ours = replace(file, entries=own, rules={key: rule} if rule else {}, rule_faults=())
                rule = unite_rules([ours, replace(file, rules={key: theirs}, rule_faults=())], file).get(key)
                self.note_current(e for p, e in file.entries.items() if p.kind == key and self._is_current(e))
            return with_rule(file, key, rule)

        update_config_file(self._path.parent, self._model, change)
        return rule

    def _holds(self, old: Rule, new: Rule) -> bool:
        """Whether today's times differ from the file's by no more than noise, which would only churn the file."""
        key, known = old.key, self._known(old.key)
        if key in self._changed or key in self._faulty or old.gaps(known) or not self._is_current(old):
            return False
        if old.ranges != new.ranges or old.times.keys() != new.times.keys():
            return False
        rows = ratios_in(old)
        if any(min(rows[shape].values()) > min(row.values()) * (1 + _NOISE) for shape, row in ratios_in(new).items()):
            return False
        cells = ((name, time, known[shape].get(name, 0)) for shape in rows for name, time in rows[shape].items())
        rejected = self._rejected(key)
        return all(math.isclose(a, b, rel_tol=_NOISE) and name not in rejected for name, a, b in cells)

    def table(self, key: Kind) -> dict[Shape, Times]:
        """The times by which lookup will choose."""
        return RuleInForce(self.rules[key], Path(), self._entries[key]).table() if key in self.rules else {}

    def _provenance(self, key: Kind) -> tuple[str, str]:
        entry = next(iter(self._current[key].values()))
        return entry.kernel_hash, entry.compiler

    def _is_current(self, made: Rule | Entry) -> bool:
        key = made.key if isinstance(made, Rule) else made.problem.kind
        return (made.kernel_hash, made.compiler) == self._provenance(key)

    def _sizes(self, key: Kind) -> dict[Shape, Entry]:
        """The current entries, and the stale ones that the rule has, lest tuning one size undo the rest."""
        current, ruled = self._current[key], self.rules[key].times if key in self.rules else {}
        rank = len(next(iter(current), ()))
        return {
            shape: entry
            for shape, entry in sorted(self._entries[key].items())
            if (shape in current or shape in ruled) and len(shape) == rank and entry.problem not in self._unmeasurable
        }

    def _candidates(self, key: Kind) -> list[str]:
        winners = {shape: knobs_key(entry.config) for shape, entry in self._sizes(key).items()}
        rejected = self._rejected(key)
        return shortlist({shape: name for shape, name in winners.items() if name not in rejected}, MOST_COMPARED)

    def _known(self, key: Kind) -> dict[Shape, Ratios]:
        rule = self.rules.get(key)
        on_file = ratios_in(rule) if rule and self._is_current(rule) else {}
        known = {}
        for shape, entry in self._sizes(key).items():
            holds = rule and shape not in rule.outdated and entry.problem not in self._tuned
            earlier = on_file.get(shape, {}) if holds else {}
            known[shape] = earlier | self._ratios.get(entry.problem, {}) | {knobs_key(entry.config): 1.0}
        return known
