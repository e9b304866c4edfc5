"""What an entry means for a call, as numbers and as text for tables."""

import math

from foretune.kernels.catalog import find_spec
from foretune.kernels.configs.entry import Entry, ordered_config
from foretune.kernels.configs.rule import SizeRule
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.problem import Kind, Problem
from foretune.kernels.spec import Knobs

ENTRY_HEADERS = ("op", "dtype", "shape", "config", "us", "GB/s", "vs default", "vs torch", "use")
RULE_HEADERS = ("op", "dtype", "sizes", "configs kept", "best all-round", "ranges")


def time_in_force(entry: Entry) -> float | None:
    """The time of whichever a call runs, our kernel or torch's."""
    return entry.torch_us if entry.use == "torch" else entry.time_us


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    """The ratio of two times, or None if either is missing or zero."""
    if not numerator or not denominator:
        return None
    value = numerator / denominator
    return value if 0 < value < math.inf else None


def with_names(problem: Problem) -> Problem:
    """`problem` with the names that its kernel has for its sizes, if the kernel is defined."""
    return spec.with_names(problem) if (spec := find_spec(problem.op)) else problem


def format_range(kind: Kind, sizes: SizeRange) -> str:
    """In the way of `Problem.sizes`."""
    return " ".join(map("{}={}".format, kind.axes, str(sizes).split("x"))) or str(sizes)


def problem_columns(problem: Problem) -> list[str]:
    return [problem.op, problem.types, problem.sizes or "()"]


def format_config(config: Knobs) -> str:
    """`register_copy 256x8` is a strategy, threads and elements per thread. Other knobs follow by name."""
    knobs = ordered_config(config)
    words = [str(knobs.pop("strategy"))] if "strategy" in knobs else []
    if "threads" in knobs and "elements_per_thread" in knobs:
        words.append(f"{knobs.pop('threads')}x{knobs.pop('elements_per_thread')}")
    return " ".join([*words, *(f"{name}={value}" for name, value in knobs.items())])


def format_winner(entry: Entry | None) -> str:
    if entry is None:
        return "-"
    return f"torch (ours: {format_config(entry.config)})" if entry.use == "torch" else format_config(entry.config)


def format_time(time: float | None) -> str:
    if time is None:
        return "-"
    return f"{time:.0f}" if 1e4 <= time < 1e12 else f"{time:.4g}"


def format_ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def entry_row(entry: Entry, is_valid: bool = True) -> list[str]:
    """A row of the tables of `tune` and `show`. The figures are our own kernel's, also where calls go to torch."""
    bytes_moved = spec.bytes_moved(entry.problem) if is_valid and (spec := find_spec(entry.problem.op)) else None
    bandwidth = ratio(bytes_moved and bytes_moved / 1e3, entry.time_us)
    speed = format_time(entry.time_us), f"{bandwidth:.1f}" if bandwidth else "-"
    gains = (format_ratio(ratio(other, entry.time_us)) for other in (entry.default_us, entry.torch_us))
    return [*problem_columns(entry.problem), format_config(entry.config), *speed, *gains, entry.use]


def rule_row(rule: SizeRule) -> list[object]:
    ranges = ", ".join(format_range(rule.key, sizes) for sizes in rule.ranges) or "-"
    return [rule.key.op, rule.key.types, len(rule.times), len(rule.configs), format_config(rule.configs[0]), ranges]
