"""Which sizes of a range to tune: a coarse grid, and then more between neighbours that no one config serves."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping

from foretune.autotune.selection import grid
from foretune.kernels.catalog import get_spec
from foretune.kernels.config import DeviceModel, Shape
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.errors import UsageError, quote
from foretune.kernels.problem import Kind

_MOST_PER_GRID_SIZE = 4
_LONGEST_CALL_S = 5
# Neighbours are left as they are once they are this close, or one config loses less than this share at both.
_CLOSE_RATIO, _SMALL_LOSS = 1.25, 0.04


def sizes_to_add(sizes: SizeRange, losses: Mapping[Shape, list[float]]) -> list[Shape]:
    """A size halfway between each pair of neighbours that differ in their winner, the costliest difference first."""
    rows = {shape: row for shape, row in losses.items() if sizes.holds(shape)}
    stakes: dict[Shape, float] = {}
    for axis in range(len(sizes.lows)):
        lines = defaultdict(list)
        for shape in sorted(rows):
            lines[shape[:axis], shape[axis + 1 :]].append(shape)
        for a, b in (pair for line in lines.values() for pair in itertools.pairwise(line)):
            low, high, loss = a[axis], b[axis], min(map(max, rows[a], rows[b]))
            if high - low > 1 and high > low * _CLOSE_RATIO and loss > _SMALL_LOSS:
                middle = max(round(math.sqrt(low * high)), low + 1)
                stakes[(*a[:axis], middle, *a[axis + 1 :])] = loss * math.log(high / low)
    room = _MOST_PER_GRID_SIZE * len(grid(sizes)) - len(rows)
    return sorted(stakes, key=lambda shape: -stakes[shape])[: max(room, 0)]


def refuse_if_too_slow(kind: Kind, sizes: SizeRange, model: DeviceModel) -> None:
    """A search makes hundreds of calls, so on a CPU a size can fit the memory and still take hours."""
    if model.backend == "cpu":
        call_s = get_spec(kind.op).cost(kind.at(sizes.highs)) / 1e6 / max(model.units / 2, 1)
        if call_s > _LONGEST_CALL_S:
            raise UsageError(
                f"range {quote(str(sizes))} of {kind.op} is too large for this CPU: at its upper end one call would "
                f"take about {call_s:,.0f} s, and tuning makes hundreds; lower that end"
            )
