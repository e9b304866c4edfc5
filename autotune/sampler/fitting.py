"""Fitting a size table: the configs' losses are interpolated at many sizes, and a decision tree cuts those in boxes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretune.autotune.sampler.interpolation import ALIGNMENT, Sizes, interpolate
from foretune.autotune.sampler.keeping import losses
from foretune.kernels.config import Shape
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.configs.size_table import Row, Times, all_round_order

# A box ends at one of four round sizes in each doubling, so a small change in the times seldom changes the file.
_ENDS = sorted({count << shift for count in range(8) for shift in range(60)})
_SAMPLES = 8192
# A further row must gain this share of the speed at one tuned size, or as much in all.
_LEAST_GAIN = 0.002


class _Cut(NamedTuple):
    """Parts the shapes whose `axis` is at most `number`, or with `by_multiple` a multiple of it, from the others."""

    axis: int
    number: int
    by_multiple: bool

    def passes(self, shapes: Sizes) -> NDArray[Any]:
        sizes = shapes[:, self.axis]
        return np.equal(sizes % self.number, 0) if self.by_multiple else sizes <= self.number

    def halves(self, row: Row) -> tuple[Row, Row]:
        def put(shape: Shape, size: int) -> Shape:
            return (*shape[: self.axis], size, *shape[self.axis + 1 :])

        lows, highs = row.sizes
        if self.by_multiple:  # The first row that fits counts, so the second needs no condition.
            return row._replace(multiple_of=put(row.multiple_of or (1,) * len(lows), self.number)), row
        below, above = SizeRange(lows, put(highs, self.number)), SizeRange(put(lows, self.number + 1), highs)
        return row._replace(sizes=below), row._replace(sizes=above)


def fit_table(times: Mapping[Shape, Times], heeds_alignment: bool = True) -> tuple[Row, ...]:
    """Rows that cover the span of the shapes in `times`, and order its columns."""
    shapes, lost = zip(*sorted(losses(times).items()), strict=True)
    tuned, all_round = np.array(shapes), all_round_order(times)
    sample, cuts = _likely_shapes(tuned), [cut for cut in _cuts(tuned) if heeds_alignment or not cut.by_multiple]
    expected = interpolate(tuned, np.array(lost), sample)
    regrets = (expected - expected.min(1, keepdims=True)) * len(tuned) / len(sample)
    passes = np.array([cut.passes(sample) for cut in cuts], bool).reshape(len(cuts), len(sample))

    def divide(row: Row, inside: NDArray[Any]) -> tuple[float, list[Row]]:
        """The rows for a box that holds these samples, after their cost: the speed lost, and the lines taken."""
        totals = regrets[inside].sum(0).round(9)
        whole = totals.min(), [row._replace(order=tuple(sorted(all_round, key=totals.__getitem__)))]
        if totals.min() < _LEAST_GAIN or (best := _best_cut(passes[:, inside], regrets[inside])) is None:
            return whole
        parts = inside[passes[best, inside]], inside[~passes[best, inside]]
        costs, (first, second) = zip(*map(divide, cuts[best].halves(row), parts), strict=True)
        return min(whole, (sum(costs) + _LEAST_GAIN, [*first[:-1], *_joined(first[-1], second[0]), *second[1:]]))

    return tuple(divide(Row(SizeRange.around(shapes), ()), np.arange(len(sample)))[1])


def _best_cut(passes: NDArray[Any], regrets: NDArray[Any]) -> int | None:
    counts, totals = passes.sum(1), regrets.sum(0)
    if not (usable := np.flatnonzero(counts % len(regrets))).size:
        return None
    passes, counts = passes[usable], counts[usable]
    passing = passes @ regrets
    merits = totals.min() - passing.min(1) - (totals - passing).min(1)
    if merits.max() < _LEAST_GAIN:
        # A config that wins only in the middle takes two cuts. The first parts where it gains from where it doesn't.
        gains = np.maximum(regrets[:, [totals.argmin()]] - regrets, 0)
        merits = ((passes @ (gains - gains.mean(0))) ** 2).sum(1) / (counts * (len(regrets) - counts))
    return int(usable[merits.argmax()])


def _joined(first: Row, second: Row) -> list[Row]:
    """One row for two that say the same and together fill a box."""
    box = SizeRange.around([*first.sizes, *second.sizes])
    a, b, both = (math.prod(hi - lo + 1 for lo, hi in zip(*x, strict=True)) for x in (first.sizes, second.sizes, box))
    return [first._replace(sizes=box)] if first[1:] == second[1:] and a + b == both else [first, second]


def _cuts(tuned: Sizes) -> Iterator[_Cut]:
    for axis, sizes in enumerate(tuned.T):
        low, high = sizes.min(), sizes.max()
        yield from (_Cut(axis, end, False) for end in _ENDS if low <= end < high)
        # Small powers of two would make alignment pass for size, so it counts only where larger sizes differ in it.
        steps = (step for step in (ALIGNMENT, 8, 4, 2) if len(set(sizes[sizes >= step] % step == 0)) > 1)
        yield from (_Cut(axis, step, True) for step in steps)


def _likely_shapes(tuned: Sizes) -> Sizes:
    """Most lie around the tuned shapes, and the rest anywhere in their span. Most are aligned as those are."""
    rng, logs, dimensions = np.random.default_rng(0), np.log2(np.maximum(tuned, 0.5)), (_SAMPLES, tuned.shape[1])
    around = rng.choice(logs, _SAMPLES) + rng.normal(0, 0.7, dimensions)
    anywhere = rng.uniform(logs.min(0), logs.max(0), dimensions)
    sizes = 2 ** np.where(rng.random((_SAMPLES, 1)) < 0.6, around, anywhere)
    steps = np.gcd(rng.choice(tuned, _SAMPLES), ALIGNMENT)
    steps[(steps > sizes) | (rng.random(dimensions) < 0.1)] = 1
    return np.array(np.clip(np.round(sizes / steps) * steps, tuned.min(0), tuned.max(0)), np.int64)
