"""What a file says of a kernel's sizes as a whole: the few configs kept, and their times at each tuned size."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foretune.kernels.config import Knob, Shape
from foretune.kernels.configs.document import Item, dump, one_line, shown
from foretune.kernels.configs.entry import Entry, ordered_config
from foretune.kernels.configs.fields import KIND_FIELDS, is_config, kind_fields, parse_kind, take
from foretune.kernels.configs.predictor import NOISE, Times, Weights, features
from foretune.kernels.configs.size_range import SizeRange, read_range, read_shape, spell
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.problem import Kind

RULES = "size_rules"
_FAILS = "fails"
_OPTIONAL_FIELDS = ("kernel_hash", "compiler", "ranges", "outdated", "weights", "noise")
_KNOWN_FIELDS = (*KIND_FIELDS, "configs", "times", *_OPTIONAL_FIELDS)


@dataclass(frozen=True)
class Rule:
    """`times` has each config's time as a multiple of that of the size's entry. The best all-round config is first.

    The sizes in `outdated` have had a new winner since. Every size in `ranges` counts as tuned.
    """

    key: Kind
    configs: tuple[dict[str, Knob], ...]
    times: dict[Shape, Times]
    weights: Weights
    ranges: tuple[SizeRange, ...] = ()
    outdated: frozenset[Shape] = frozenset()
    kernel_hash: str = ""
    compiler: str = ""
    extra: dict[str, Any] = field(default_factory=dict)
    line: int = field(default=0, compare=False)

    def as_entry(self, column: int, shape: Shape) -> Entry:
        """An entry with one of the configs, for whatever judges entries."""
        provenance: dict[str, Any] = {"kernel_hash": self.kernel_hash, "compiler": self.compiler, "line": self.line}
        return Entry(self.key.at(shape), self.configs[column], **provenance)

    def gaps(self, tuned: Iterable[Shape]) -> list[Shape]:
        """Those of the `tuned` sizes at which some config has yet to be timed."""
        return [shape for shape in tuned if shape in self.outdated or None in self.times.get(shape, [None])]

    def __str__(self) -> str:
        return f"the rule for {self.key}"


@dataclass(frozen=True)
class RuleFault:
    """A rule that is not in force, as a `Fault` is an entry. `ranges` are what it has under that name."""

    message: str
    key: Kind | None
    text: str
    duplicate: Rule | None = None
    ranges: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.message


def parse_rules(path: Path, items: Iterable[Item]) -> tuple[dict[Kind, Rule], tuple[RuleFault, ...]]:
    rules: dict[Kind, Rule] = {}
    faults = []
    for item in items:
        key, duplicate = None, None
        try:
            if not isinstance(item.value, dict):
                raise UsageError(f"it must be an object, not {shown(item.value)}")
            key = parse_kind(item.value)
            if item.flaw:
                raise UsageError(item.flaw)
            rule = _parse_rule(key, item.value, item.line)
            if rules.setdefault(key, rule) is not rule:
                duplicate = rule
                raise UsageError(f"it is a duplicate, and the one on line {rules[key].line} is used")
        except UsageError as error:
            name = f"the rule for {quote(str(key))}" if key else "a rule"
            message, ranges = located(path, item.line, f"{name}: {error}"), item.value.get("ranges") if key else None
            listed = ranges if isinstance(ranges, list) else filter(None, [ranges])
            faults.append(RuleFault(message, key, one_line(item.text), duplicate, tuple(map(str, listed))))
    return rules, tuple(faults)


def _parse_rule(key: Kind, fields: dict[str, Any], line: int) -> Rule:
    configs = take(fields, "configs", "a list of configs", lambda value: _is_list(value, is_config) and bool(value))
    rows = take(
        fields, "times", "an object with a list for each size", lambda value: isinstance(value, dict) and bool(value)
    )
    times = {read_shape(text): _parse_times(text, row, len(configs)) for text, row in rows.items()}
    ranges, outdated = (
        take(fields, name, "a list of strings", lambda value: _is_list(value, _is_text), [])
        for name in ("ranges", "outdated")
    )
    rule = Rule(
        key,
        tuple(configs),
        times,
        _parse_weights(fields, len(features(next(iter(times))))),
        tuple(map(read_range, ranges)),
        frozenset(map(read_shape, outdated)),
        take(fields, "kernel_hash", "a string", _is_text, ""),
        take(fields, "compiler", "a string", _is_text, ""),
        {name: value for name, value in fields.items() if name not in _KNOWN_FIELDS},
        line,
    )
    if len({len(shape) for shape in (*times, *(sizes.lows for sizes in rule.ranges), *filter(None, [key.axes]))}) > 1:
        raise UsageError("its sizes differ in their number of axes")
    return rule


def _parse_times(shape: str, row: Any, count: int) -> Times:
    fits = _is_list(row, lambda time: time in (None, _FAILS) or _is_within(time, 1e-9, 1e9))
    if not fits or len(row) != count or all(time in (None, _FAILS) for time in row):
        wanted = f'a positive number, "{_FAILS}" or null for each of the {count} configs, and at least one number'
        raise UsageError(f"the times at {quote(shape)} must have {wanted}")
    return [math.inf if time == _FAILS else time for time in row]


def _parse_weights(fields: dict[str, Any], count: int) -> Weights:
    def fits(value: Any) -> bool:
        return _is_list(value, lambda weight: weight == 0 or _is_within(weight, 1e-3, 1e3)) and len(value) == count

    weights = take(fields, "weights", f"a list of {count} numbers, each 0 or from 0.001 to 1000", fits, [1.0] * count)
    noise = take(fields, "noise", "a number from 0.0001 to 1000", lambda noise: _is_within(noise, 1e-4, 1e3), NOISE)
    return Weights(tuple(weights), noise)


def _is_list(value: Any, fits: Any) -> bool:
    return isinstance(value, list) and all(map(fits, value))


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_within(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and bool(least <= value <= most)


def rule_fields(rule: Rule) -> dict[str, Any]:
    """The rule as a JSON object, with its keys in the file's order."""
    optional = {
        "kernel_hash": rule.kernel_hash,
        "compiler": rule.compiler,
        "ranges": list(map(str, sorted(rule.ranges))),
        "outdated": list(map(spell, sorted(rule.outdated))),
    }
    return {
        **kind_fields(rule.key),
        **{name: value for name, value in optional.items() if value},
        "weights": list(rule.weights.features),
        "noise": rule.weights.noise,
        **dict(sorted(rule.extra.items())),
        "configs": list(map(ordered_config, rule.configs)),
        "times": {
            spell(shape): [_FAILS if time == math.inf else time for time in row]
            for shape, row in sorted(rule.times.items())
        },
    }


def rule_texts(rules: Iterable[Rule], faults: Iterable[RuleFault]) -> Iterator[str]:
    """The rules in order, each with a line for every config and every size. Faulty ones go last, as they were."""
    for rule in sorted(rules, key=lambda rule: rule.key):
        head = rule_fields(rule)
        configs = ",".join(f"\n      {dump(config)}" for config in head.pop("configs"))
        times = ",".join(f"\n      {dump(shape)}: {dump(row)}" for shape, row in head.pop("times").items())
        yield f'{dump(head)[:-1]}, "configs": [{configs}\n    ], "times": {{{times}\n    }}}}'
    yield from (fault.text for fault in faults)
