"""One line of a config file: what tuning found for a problem."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from foretune.kernels.config import OP_KNOBS, Knob
from foretune.kernels.configs.document import Item, dump, one_line
from foretune.kernels.configs.fields import (
    PROBLEM_FIELDS,
    is_config,
    is_name,
    is_text,
    parse_problem,
    problem_fields,
    take,
)
from foretune.kernels.configs.size_range import SizeRange, read_range
from foretune.kernels.configs.text import located
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.problem import Problem

TIMES = ("time_us", "default_us", "torch_us")
_OPTIONAL = (*TIMES, "kernel_hash", "compiler", "torch_version", "example")
_KNOWN_FIELDS = frozenset((*PROBLEM_FIELDS, "config", "use", "coarse", "checked", *_OPTIONAL))


@dataclass(frozen=True)
class Entry:
    """The winner for one problem.

    `config` is unchecked: whoever runs the kernel knows which knobs it has. `extra` holds the fields that
    this version doesn't know, and `line` is 0 unless the entry was read from a file. `is_coarse` marks
    the winner of a search that a time budget kept short. `checked` is the span of sizes over which the config of
    another's kernel was probed and found right. `example` is whatever the kernel needs, beside the problem, to be
    compiled with no call at hand.
    """

    problem: Problem
    config: dict[str, Knob]
    use: Literal["kernel", "torch"] = "kernel"
    time_us: float | None = None
    default_us: float | None = None
    torch_us: float | None = None
    kernel_hash: str = ""
    compiler: str = ""
    extra: dict[str, Any] = field(default_factory=dict)
    line: int = field(default=0, compare=False)
    is_coarse: bool = False
    checked: SizeRange | None = None
    example: Any = None
    torch_version: Any = ""
    """That of the torch which `use` was decided against. It may be anything, as older files left the name to users."""


AKey = TypeVar("AKey", default=Problem)
ALine = TypeVar("ALine", default=Entry)


@dataclass(frozen=True)
class Fault(Generic[AKey, ALine]):
    """An entry or a size rule that is not in force. Its `text` is written back as it was.

    `problem` is a rule's kind, and None where it can't be told. `duplicate` is the entry or rule itself, if all that
    is wrong with it is that an earlier one has the same problem.
    """

    message: str
    problem: AKey | None
    text: str
    line: int
    duplicate: ALine | None = None

    def __str__(self) -> str:
        return self.message


def fault_in(path: Path, item: Item, cause: object, duplicate: Entry | None = None) -> Fault:
    try:
        problem = parse_problem(item.value)
    except UsageError:
        problem = None
    return Fault(located(path, item.line, str(cause)), problem, one_line(item.text), item.line, duplicate)


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < float("inf")


def parse_entry(fields: Any, line: int = 0) -> Entry:
    """The entry that a JSON object describes, or a `UsageError`."""
    problem = parse_problem(fields)
    config = take(fields, "config", "an object of numbers, strings and booleans", is_config)
    use = take(fields, "use", '"kernel" or "torch"', lambda use: use in ("kernel", "torch"), "kernel")
    times = {name: take(fields, name, "a number of 0 or more", _is_time, None) for name in TIMES}
    span = take(fields, "checked", 'a range such as "1..4096"', is_name, None)
    checked = read_range(span) if span else None
    if checked and not checked.holds(problem.shape):
        raise UsageError(f'"checked" is {quote(span)}, which does not hold the shape; delete it')
    optional: dict[str, Any] = {name: float(time) for name, time in times.items() if time is not None}
    return Entry(
        problem,
        config,
        use,
        kernel_hash=take(fields, "kernel_hash", "a string", is_text, ""),
        compiler=take(fields, "compiler", "a string", is_text, ""),
        extra={name: value for name, value in fields.items() if name not in _KNOWN_FIELDS},
        line=line,
        is_coarse=take(fields, "coarse", "true or false", lambda value: isinstance(value, bool), False),
        checked=checked,
        example=fields.get("example"),
        torch_version=fields.get("torch_version", ""),
        **optional,
    )


def ordered_config(config: Mapping[str, Knob]) -> dict[str, Knob]:
    """The knobs in the order in which files and tables show them."""
    return {name: config[name] for name in (*OP_KNOBS, *sorted(config)) if name in config}


def entry_fields(entry: Entry) -> dict[str, Any]:
    """The entry as a JSON object, with its keys in the file's order. `parse_entry` is the inverse."""
    optional = {name: getattr(entry, name) for name in _OPTIONAL}
    return {
        **problem_fields(entry.problem),
        "config": ordered_config(entry.config),
        "use": entry.use,
        **({"coarse": True} if entry.is_coarse else {}),
        **({"checked": str(entry.checked)} if entry.checked else {}),
        **{name: value for name, value in optional.items() if value not in (None, "")},
        **{name: entry.extra[name] for name in sorted(entry.extra) if name not in _KNOWN_FIELDS},
    }


def sorted_lines(objects: Mapping[Problem, Mapping[str, Any]], faults: Iterable[Fault]) -> list[str]:
    """A file's lines in order of problem. A faulty one follows its problem's good one, or goes last."""
    lines = [(problem, dump(fields)) for problem, fields in objects.items()]
    unplaced = []
    for fault in faults:
        if fault.problem is None:
            unplaced.append(fault.text)
        else:
            lines.append((fault.problem, fault.text))
    return [text for _, text in sorted(lines, key=lambda line: line[0])] + unplaced
