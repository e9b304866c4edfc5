"""What a file says of a kernel's sizes as a whole: a few configs, their times, and the table of which to use where."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foretune.kernels.config import Knob, Shape
from foretune.kernels.configs.document import Item, dump, one_line, shown
from foretune.kernels.configs.entry import Entry, Fault, ordered_config
from foretune.kernels.configs.fields import KIND_FIELDS, is_config, is_text, kind_fields, parse_kind, take
from foretune.kernels.configs.size_range import SizeRange, read_range, read_shape, spell
from foretune.kernels.configs.size_table import Row, Times
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.problem import Kind

RULES = "size_rules"
TIE = 1.01
"""Torch must be this many times faster to take a call, as in tuning."""

_FAILS = "fails"
_SIZE_LISTS = ("ranges", "outdated", "torch_wins")
_KNOWN_FIELDS = (*KIND_FIELDS, *_SIZE_LISTS, "kernel_hash", "compiler", "configs", "times", "table")


@dataclass(frozen=True)
class SizeRule:
    """`times` has each config's time as a multiple of that of the size's entry. The best all-round config is first.

    In the `table`'s orders, the number after the last config's stands for torch. It was fitted when torch won at the
    sizes in `torch_wins`. Those in `outdated` have had a new winner since. Every size in `ranges` counts as tuned.
    """

    key: Kind
    configs: tuple[dict[str, Knob], ...]
    times: dict[Shape, Times]
    table: tuple[Row, ...] = ()
    ranges: tuple[SizeRange, ...] = ()
    outdated: frozenset[Shape] = frozenset()
    torch_wins: frozenset[Shape] = frozenset()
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

    def beside_torch(self, entries: Mapping[Shape, Entry]) -> dict[Shape, Times]:
        """The times at the sizes that have one of the `entries`, with a last column for torch if it is a rival."""
        torchs = {shape: _torch_ratio(entries[shape]) for shape in self.times if shape in entries}
        is_rival = any(ratio < math.inf for ratio in torchs.values())
        return {shape: [*self.times[shape], *[ratio] * is_rival] for shape, ratio in torchs.items()}

    def won_by_torch(self, entries: Mapping[Shape, Entry]) -> frozenset[Shape]:
        return frozenset(shape for shape in self.times if entries[shape].use == "torch")

    def is_fitted_to(self, entries: Mapping[Shape, Entry]) -> bool:
        """Whether it has a table, and none of the entries behind that has been deleted or has changed its verdict."""
        is_whole = bool(self.table) and self.times.keys() <= entries.keys()
        return is_whole and self.won_by_torch(entries) == self.torch_wins

    def __str__(self) -> str:
        return f"the rule for {self.key}"


def _torch_ratio(entry: Entry) -> float:
    """Torch's time over the entry's. Where the cost of dispatch or the noise decided otherwise, it is a near tie."""
    ratio = entry.torch_us / entry.time_us if entry.torch_us and entry.time_us else None
    if entry.use == "torch":
        return max(min(ratio or 1, 1 / TIE), 1e-9)
    return max(ratio or math.inf, TIE)


def parse_rules(path: Path, items: Iterable[Item]) -> tuple[dict[Kind, SizeRule], tuple[Fault[Kind, SizeRule], ...]]:
    rules: dict[Kind, SizeRule] = {}
    faults = []
    for item in items:
        key, rule = None, None
        try:
            if not isinstance(item.value, dict):
                raise UsageError(f"it must be an object, not {shown(item.value)}")
            key = parse_kind(item.value)
            if item.flaw:
                raise UsageError(item.flaw)
            rule = _parse_rule(key, item.value, item.line)
            if rules.setdefault(key, rule) is not rule:
                raise UsageError(f"it is a duplicate, and the one on line {rules[key].line} is used")
        except UsageError as error:
            name = f"the rule for {quote(str(key))}" if key else "a rule"
            faults.append(
                Fault(located(path, item.line, f"{name}: {error}"), key, one_line(item.text), item.line, rule)
            )
    return rules, tuple(faults)


def _parse_rule(key: Kind, fields: dict[str, Any], line: int) -> SizeRule:
    configs = take(fields, "configs", "a list of configs", lambda value: _list_of(is_config)(value) and bool(value))
    times = take(fields, "times", "an object with a list for each size", lambda rows: _is_object(rows) and bool(rows))
    ranges, outdated, torch_wins = (take(fields, x, "a list of strings", _list_of(is_text), []) for x in _SIZE_LISTS)
    table = take(fields, "table", "a list of objects", _list_of(_is_object), [])
    rule = SizeRule(
        key,
        tuple(configs),
        {read_shape(text): _parse_times(text, row, len(configs)) for text, row in times.items()},
        tuple(_parse_row(row, len(configs)) for row in table),
        tuple(map(read_range, ranges)),
        frozenset(map(read_shape, outdated)),
        frozenset(map(read_shape, torch_wins)),
        take(fields, "kernel_hash", "a string", is_text, ""),
        take(fields, "compiler", "a string", is_text, ""),
        {name: value for name, value in fields.items() if name not in _KNOWN_FIELDS},
        line,
    )
    shapes = [key.axes, *rule.times, *(sizes.lows for sizes in rule.ranges)]
    shapes += (shape for row in rule.table for shape in (row.sizes.lows, row.multiple_of))
    if len({len(shape) for shape in shapes if shape}) > 1:
        raise UsageError("its sizes differ in their number of axes")
    return rule


def _parse_times(shape: str, row: Any, count: int) -> Times:
    fits = _list_of(lambda time: time in (None, _FAILS) or (type(time) in (int, float) and 1e-9 <= time <= 1e9))
    if not fits(row) or len(row) != count or all(time in (None, _FAILS) for time in row):
        wanted = f'a positive number, "{_FAILS}" or null for each of the {count} configs, and at least one number'
        raise UsageError(f"the times at {quote(shape)} must have {wanted}")
    return [math.inf if time == _FAILS else time for time in row]


def _parse_row(fields: dict[str, Any], count: int) -> Row:
    names = [*range(count), "torch"]
    wanted = f'a list of the numbers of configs, from 0 to {count - 1}, and "torch"'
    order = take(fields, "order", wanted, _list_of(names.__contains__))
    steps = take(fields, "multiple_of", 'sizes such as "1x16"', lambda x: is_text(x) and 0 not in read_shape(x), None)
    sizes = read_range(take(fields, "sizes", 'a range such as "1..512x576"', is_text))
    return Row(sizes, tuple(map(names.index, order)), read_shape(steps) if steps else ())


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(fits, value))


def _is_object(value: object) -> bool:
    return isinstance(value, dict)


def rule_fields(rule: SizeRule) -> dict[str, Any]:
    """The rule as a JSON object, with its keys in the file's order."""
    names = [*range(len(rule.configs)), "torch"]
    optional = {
        "kernel_hash": rule.kernel_hash,
        "compiler": rule.compiler,
        "ranges": list(map(str, sorted(rule.ranges))),
        "outdated": list(map(spell, sorted(rule.outdated))),
        "torch_wins": list(map(spell, sorted(rule.torch_wins))),
    }
    return {
        **kind_fields(rule.key),
        **{name: value for name, value in optional.items() if value},
        **dict(sorted(rule.extra.items())),
        "configs": list(map(ordered_config, rule.configs)),
        "times": {
            spell(shape): [_FAILS if time == math.inf else time for time in row]
            for shape, row in sorted(rule.times.items())
        },
        "table": [
            {
                "sizes": str(sizes),
                **({"multiple_of": spell(steps)} if steps else {}),
                "order": [names[n] for n in order],
            }
            for sizes, order, steps in rule.table
        ],
    }


def rule_texts(rules: Iterable[SizeRule], faults: Iterable[Fault[Kind, SizeRule]]) -> Iterator[str]:
    """The rules in order, each with a line for every config, size and row. Faulty ones go last, as they were."""

    def lines(texts: Iterable[str]) -> str:
        return ",".join(f"\n      {text}" for text in texts) + "\n    "

    for rule in sorted(rules, key=lambda rule: rule.key):
        head = rule_fields(rule)
        configs, table = (lines(map(dump, head.pop(name))) for name in ("configs", "table"))
        times = lines(f"{dump(shape)}: {dump(row)}" for shape, row in head.pop("times").items())
        yield f'{dump(head)[:-1]}, "configs": [{configs}], "times": {{{times}}}, "table": [{table}]}}'
    yield from (fault.text for fault in faults)
