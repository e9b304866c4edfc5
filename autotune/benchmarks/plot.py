"""A suite's chart. Importing this needs matplotlib, from the `plot` extra."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from foretune.autotune.benchmarks.results import Chart, Row, grouped, value_of

# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999")
_COLUMNS = 3
_MOST_INCHES = 60


def draw(chart: Chart, rows: Sequence[Row], title: str, path: Path) -> None:
    series = list(grouped(rows, chart.series))
    colours = {name: _COLOURS[number % len(_COLOURS)] for number, name in enumerate(series)}
    panels = grouped(rows, chart.panels)
    bars = [list(grouped(group, chart.bars)) for group in panels.values()]
    lines, columns = math.ceil(len(panels) / _COLUMNS), min(len(panels), _COLUMNS)
    height = 1.2 + lines * (0.5 + max(map(len, bars)) * (0.1 + 0.115 * len(series)))
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = Figure(figsize=(10, min(height, _MOST_INCHES)), layout="constrained")
        grid = figure.subplots(lines, columns, squeeze=False, sharex=True, sharey=bars[1:] == bars[:-1])
        for axes, (name, group) in zip(grid.flat, panels.items(), strict=False):
            axes.set_title(name, fontsize=10)
            _draw_panel(axes, chart, group, colours)
        for axes in grid.flat[len(panels) :]:
            axes.set_visible(False)
        figure.suptitle(f"{chart.caption}\n{title}", fontsize=10)
        keys = [Patch(color=colour, label=name) for name, colour in colours.items()]
        figure.legend(handles=keys, loc="outside lower center", ncols=min(len(keys), 7), frameon=False)
        figure.savefig(path, format="png", dpi=130, metadata={"Software": None})


def _draw_panel(axes: Axes, chart: Chart, rows: Sequence[Row], colours: dict[str, str]) -> None:
    groups = grouped(rows, chart.bars)
    thickness = 0.82 / len(colours)
    # On a log axis a bar has no zero to start from, so it grows from parity, to either side.
    base = chart.parity if chart.logarithmic and chart.parity else 0.0
    for place, group in enumerate(groups.values()):
        for name, (row, *_) in grouped(group, chart.series).items():
            value = value_of(row, chart.figure)
            height = place - 0.41 + thickness * (list(colours).index(name) + 0.5)
            axes.barh(height, value - base, thickness, left=base, color=colours[name])
            text = f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3}f}"
            axes.annotate(text, (max(value, base), height), (2, 0), textcoords="offset points", va="center", size=7)
    if chart.logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if base else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_locator(NullLocator())
    if chart.parity is not None:
        axes.axvline(chart.parity, color="black", linewidth=0.8)
    axes.use_sticky_edges = not base
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.margins(x=0.12)
    axes.grid(axis="x", color="#dddddd", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
