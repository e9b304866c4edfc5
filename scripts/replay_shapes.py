"""Scoring the search across shapes on a table of every config's time at many shapes."""

import math
import random
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from recording import field_value, read_csv

from foretune.autotune.sampler.shapes import search_shapes
from foretune.kernels.config import Shape
from foretune.kernels.configs.shape_index import ShapeIndex
from foretune.kernels.errors import FileError, quote

_RULES = ("nearest", "all-round", "foretune", "best kept")


@dataclass(frozen=True)
class ShapeTable:
    """A config that failed at a shape has an infinite time there."""

    path: Path
    times: dict[Shape, list[float]]


def read_shape_table(path: Path) -> ShapeTable:
    """The shape is in the first columns, which have words for names and whole values. The rest are configs."""
    header, rows = read_csv(path)
    rank = _count_sizes(path, header, list(rows.values()))
    times = {}
    for line, row in rows.items():
        shape = tuple(size for size in map(field_value, row[:rank]) if isinstance(size, int) and size >= 0)
        if len(shape) < rank:
            raise FileError(f"{path}, line {line}: expected whole sizes for {', '.join(header[:rank])}")
        if shape in times:
            raise FileError(f"{path}, line {line}: an earlier row has the same {', '.join(header[:rank])}; keep one")
        try:
            found = [float(time or "inf") for time in row[rank:]]
        except ValueError:
            found = [math.nan]
        if not all(time > 0 for time in found) or min(found) == math.inf:
            raise FileError(f"{path}, line {line}: expected positive times, and none only where a config failed")
        times[shape] = found
    return ShapeTable(path, times)


def _count_sizes(path: Path, header: list[str], rows: list[list[str]]) -> int:
    def mostly(test: Callable[[str], bool]) -> list[bool]:
        """A column of sizes with a slip in it must get an error, and not pass for a config's times."""
        return [2 * sum(test(row[i]) for row in rows) > len(rows) for i in range(len(header))]

    is_whole, has_point = mostly(lambda text: isinstance(field_value(text), int)), mostly(lambda text: "." in text)
    # A word has no pattern. The names of configs, such as 64/32 and 128/32, share one.
    patterns = [
        "" if name.isidentifier() or not re.search(r"\d", name) else re.sub(r"\d+", "0", name) for name in header
    ]
    # 15.0 is a size only where the first column is spelt so too.
    fits = [whole and (has_point[0] or not point) for whole, point in zip(is_whole, has_point, strict=True)]
    rank = next((i for i, pattern in enumerate(patterns) if pattern or not fits[i]), 0)
    if not rank:
        raise FileError(f"{path}, line 1: expected columns of whole sizes, such as m,k,n, and then one for each config")
    if (fits if patterns[rank] else is_whole)[rank] and patterns[rank] != patterns[-1]:
        raise FileError(
            f"{path}, line 1: can't tell whether {quote(header[rank])} is a size or a config; give a size a name such "
            "as dim_1 and values such as 16, or move a config's column to the right"
        )
    return rank


def score_shapes(table: ShapeTable, count: int, trials: int, seed: int) -> tuple[dict[str, float], int]:
    """Tune `count` shapes. Gives each rule's geometric mean share of the best speed at the rest, and the configs kept.

    `nearest` is lookup without a rule, with the first config as the default. `best kept` is the most that any choice
    among the kept configs could reach.
    """
    times = table.times
    if count >= len(times):
        raise FileError(f"{table.path}: it has {len(times)} shapes, so tuning {count} leaves none to score")
    tuned = random.Random(seed).sample(sorted(times), count)
    space = {"column": range(len(times[tuned[0]]))}
    result = search_shapes(lambda config, shape: times[shape][config["column"]], space, tuned, trials=trials, seed=seed)
    kept, index = [config["column"] for config in result.configs], ShapeIndex(tuned)

    def nearest(shape: Shape) -> int:
        other = index.stand_in(shape)
        return 0 if other is None else times[other].index(min(times[other]))

    def share(choose: Callable[[Shape], int]) -> float:
        shares = [min(times[shape]) / times[shape][choose(shape)] for shape in sorted(times.keys() - tuned)]
        return statistics.geometric_mean(shares) if all(shares) else 0.0

    rules: list[Callable[[Shape], int]] = [
        nearest,
        lambda shape: kept[0],
        lambda shape: result.choose(shape)["column"],
        lambda shape: min(kept, key=times[shape].__getitem__),
    ]
    return dict(zip(_RULES, map(share, rules), strict=True)), len(kept)


def print_scores(tables: Sequence[ShapeTable], counts: Sequence[int], trials: int, seeds: range) -> None:
    """Print a line for each count and table, and their mean."""

    def print_row(count: int, name: str, runs: Sequence[tuple[dict[str, float], int]]) -> None:
        shares = "".join(f"{statistics.fmean(scores[rule] for scores, _ in runs):>11.3f}" for rule in _RULES)
        print(f"{count:<7}{name:<24}{shares}{max(kept for _, kept in runs):>11}", flush=True)

    print(f"{'shapes':<7}{'table':<24}{''.join(f'{name:>11}' for name in (*_RULES, 'most kept'))}")
    for count in counts:
        runs = []
        for table in tables:
            runs += [score_shapes(table, count, trials, seed) for seed in seeds]
            print_row(count, table.path.stem, runs[-len(seeds) :])
        if tables[1:]:
            print_row(count, "mean", runs)
