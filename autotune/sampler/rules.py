"""Making a file's rule from whatever is known of a kernel's configs at its sizes."""

import json
import math
from collections.abc import Iterable, Mapping

from foretune.autotune.sampler.keeping import fit_weights, keep, only
from foretune.kernels.config import Shape
from foretune.kernels.configs.predictor import Times
from foretune.kernels.configs.rule import Rule
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.problem import Kind
from foretune.kernels.spec import knobs_key

Ratios = dict[str, float]
"""By `knobs_key`, configs' times over that of one size's entry. One that can't run there has an infinite time."""


def ratios_in(rule: Rule) -> dict[Shape, Ratios]:
    names = list(map(knobs_key, rule.configs))
    return {
        shape: {name: time for name, time in zip(names, row, strict=True) if time is not None}
        for shape, row in rule.times.items()
    }


def make_rule(key: Kind, known: Mapping[Shape, Ratios], candidates: Iterable[str]) -> Rule | None:
    """Keep a few of the `candidates`. There is no rule unless they have times at two sizes or more."""
    names = sorted(set(candidates))
    table = _timed({shape: [_rounded(row.get(name)) for name in names] for shape, row in sorted(known.items())})
    kept = keep(table) if table else []
    table = _timed(only(table, kept))
    if len(table) < 2:
        return None
    return Rule(key, tuple(json.loads(names[column]) for column in kept), table, fit_weights(table))


def widest(ranges: Iterable[SizeRange]) -> tuple[SizeRange, ...]:
    """Those that lie within no other, in order."""
    ranges = sorted(set(ranges))
    return tuple(a for a in ranges if not any(b != a and b.holds(a.lows) and b.holds(a.highs) for b in ranges))


def _timed(table: Mapping[Shape, Times]) -> dict[Shape, Times]:
    return {shape: row for shape, row in table.items() if any(time and time < math.inf for time in row)}


def _rounded(ratio: float | None) -> float | None:
    return ratio if ratio is None or ratio == math.inf else float(f"{min(max(ratio, 1e-6), 1e6):.4g}")
