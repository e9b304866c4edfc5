"""The profiler's rows as tables of plain text."""

from collections import defaultdict
from collections.abc import Sequence

from foretune.kernels.observe.profiler import StageRow, Tally

_HEADERS = ("module", "op", "stage", "calls", "total us", "mean us", "bytes", "GB/s", "share", "config")
_FIGURES = range(3, 9)


def profile_table(rows: Sequence[StageRow], most: int | None = None) -> str:
    """Totals by op, and then the rows: with `most`, only that many of the first, and their parts."""
    starts = [index for index, row in enumerate(rows) if "/" not in row["stage"]]
    shown = rows if most is None or len(starts) <= most else rows[: starts[most]]
    tables = [_table(each) for each in (_totals([rows[index] for index in starts]), shown) if each]
    if most is not None and len(starts) > most:
        tables[-1] += f"\nand {len(starts) - most:,} more; format(collect()) shows them all"
    return "\n\n".join(tables) or _table([])


def _totals(rows: Sequence[StageRow]) -> list[StageRow]:
    groups, totals = defaultdict(list), []
    for row in rows:
        groups[row["op"], row["stage"]].append(row)
    for (op, stage), group in groups.items():
        tally, module = Tally(), f"all {len(group):,}" if group[1:] else group[0]["module"]
        for row in group:
            tally.add(row["total_us"], row["bytes"], row["sources"])
        totals.append(tally.row(module, op, stage, sum(row["share"] for row in group)))
    return sorted(totals, key=lambda row: -row["total_us"])


def _table(rows: Sequence[StageRow]) -> str:
    lines = [_HEADERS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    columns = [f"{{:{'>' if index in _FIGURES else '<'}{width}}}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(columns).format(*line).rstrip() for line in lines)


def _cells(row: StageRow) -> tuple[str, ...]:
    _, _, part = row["stage"].partition("/")
    sources = row["sources"]
    config = ", ".join(f"{name} {calls}" if len(sources) > 1 else name for name, calls in sources.items())
    return (
        *(("", "", f"  {part}") if part else (row["module"] or "-", row["op"], row["stage"])),
        f"{row['calls']:,}",
        f"{row['total_us']:,.1f}",
        f"{row['mean_us']:,.1f}",
        f"{row['bytes']:,}" if row["bytes"] else "",
        "" if row["gb_per_s"] is None else f"{row['gb_per_s']:.2f}",
        f"{row['share']:.1%}",
        "" if part else config,
    )
