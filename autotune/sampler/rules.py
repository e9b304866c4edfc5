"""Making a file's size rule from whatever is known of a kernel's configs at its sizes."""

import json
import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from foretune.autotune.sampler.fitting import fit_table
from foretune.autotune.sampler.keeping import keep
from foretune.kernels.catalog import find_spec
from foretune.kernels.config import Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.evidence import body_hash
from foretune.kernels.configs.rejection import Rejection
from foretune.kernels.configs.rule import SizeRule
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.problem import Kind
from foretune.kernels.spec import knobs_key

Ratios = dict[str, float]
"""By `knobs_key`, configs' times over that of one size's entry. One that can't run there has an infinite time."""


def ratios_in(rule: SizeRule) -> dict[Shape, Ratios]:
    names = list(map(knobs_key, rule.configs))
    return {
        shape: {name: time for name, time in zip(names, row, strict=True) if time is not None}
        for shape, row in rule.times.items()
    }


def make_rule(
    key: Kind, known: Mapping[Shape, Ratios], candidates: Iterable[str], entries: Mapping[Shape, Entry]
) -> SizeRule | None:
    """Keep a few of the `candidates`. There is no rule unless they have times at two sizes or more."""
    names = sorted(set(candidates))
    kept, times = keep({shape: [_rounded(row.get(name)) for name in names] for shape, row in known.items()})
    configs = tuple(json.loads(names[column]) for column in kept)
    return with_table(SizeRule(key, configs, times), entries) if len(times) > 1 else None


def with_table(rule: SizeRule, entries: Mapping[Shape, Entry]) -> SizeRule:
    """`rule` with a table that is fitted to its times and to torch's in its `entries`. One that is already stays."""
    if rule.is_fitted_to(entries):
        return rule
    spec = find_spec(rule.key.op)
    table = fit_table(rule.beside_torch(entries), spec is None or spec.heeds_alignment)
    return replace(rule, table=table, torch_wins=rule.won_by_torch(entries))


def rejected_configs(rejections: Iterable[Rejection], key: Kind, kernel_hash: str) -> set[str]:
    """By `knobs_key`, the configs of this code that have failed at any size."""
    code = key, body_hash(kernel_hash)
    return {knobs_key(each.config) for each in rejections if (each.problem.kind, each.kernel_hash) == code}


def widest(ranges: Iterable[SizeRange], tuned: Container[Shape]) -> tuple[SizeRange, ...]:
    """In order, those whose ends are `tuned` and that lie within no other."""
    ranges = sorted({sizes for sizes in ranges if sizes.lows in tuned and sizes.highs in tuned})
    return tuple(a for a in ranges if not any(b != a and b.holds(a.lows) and b.holds(a.highs) for b in ranges))


def _rounded(ratio: float | None) -> float | None:
    return ratio if ratio is None or ratio == math.inf else float(f"{min(max(ratio, 1e-6), 1e6):.4g}")
