"""A report's pictures. Importing this needs matplotlib, from the `plot` extra."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter, NullLocator

from foretune.autotune.review.figures import format_config, format_range
from foretune.autotune.review.report import speed_up, winners
from foretune.kernels.catalog import find_spec
from foretune.kernels.config import STRATEGIES, Shape
from foretune.kernels.configs.config_file import ConfigFile
from foretune.kernels.configs.rule import SizeRule
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.configs.size_table import Times, slowdowns
from foretune.kernels.dtypes import DTYPES, dtype_name

T = TypeVar("T")

_BARS_PER_CHART, _PANELS_PER_CHART, _COLUMNS, _RULES_PER_CHART = 48, 12, 3, 3
_MOST_SLOWDOWN_SHOWN = 2.0
_MOST_SERIES, _LEAST_IN_SERIES = 8, 3
# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#b8a800", "#000000")
_COLOUR_OF = {"torch": "#999999", "other": _COLOURS[4]}
_COLOUR_OF |= dict(zip([*STRATEGIES, *map(dtype_name, DTYPES)], _COLOURS[:3] * 2, strict=True))
_STYLE: Any = {"font.size": 9, "lines.markersize": 4, "legend.frameon": False, "figure.constrained_layout.use": True}
# Labels come from a file, so they must reach neither mathtext nor LaTeX.
_STYLE |= {"text.parse_math": False, "text.usetex": False}


def draw_charts(file: ConfigFile) -> Iterator[tuple[str, bytes]]:
    """Each PNG image, after its topic."""
    topics = {"winners": _winner_charts(file), "speed-up": _speed_up_charts(file)}
    topics |= {f"sizes of {kind.op}": _kept_charts(file, kind.op) for kind in sorted(file.rules)}
    with matplotlib.rc_context(_STYLE):
        for topic, figures in topics.items():
            for figure in figures:
                figure.savefig(image := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
                yield topic, image.getvalue()


def _label(name: str, most: int = 40) -> str:
    text = ascii(name)[1:-1]
    return text if len(text) <= most else text[: most - 3] + "..."


def _pages(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _group(name: str) -> str:
    return name if name in _COLOUR_OF else "other"


def _show_whole_decades(axes: Axes, axis: Axis) -> None:
    """Between two powers of ten a log axis would have no label, and its usual formatter writes mathtext."""
    name, (low, high) = "x" if axis is axes.xaxis else "y", np.log10(np.clip(axis.get_data_interval(), 1e-30, 1e30))
    axes.set(**{f"{name}scale": "log", f"{name}lim": (10 ** np.floor(low) / 1.2, 10 ** np.ceil(high) * 1.2)})
    axis.set(major_formatter=EngFormatter(sep=""), minor_locator=NullLocator())


def _winner_charts(file: ConfigFile) -> Iterator[Figure]:
    for page in _pages(list(winners(file).items()), _BARS_PER_CHART):
        figure = Figure(figsize=(9, 1.2 + 0.2 * len(page)))
        axes, ends = figure.subplots(), np.zeros(len(page))
        for group in sorted({_group(name) for _, counts in page for name in counts}):
            widths = [sum(count for name, count in counts.items() if _group(name) == group) for _, counts in page]
            axes.barh(range(len(page)), widths, left=ends, color=_COLOUR_OF[group], label=group)
            ends = ends + widths
        axes.set_yticks(range(len(page)), [_label(" ".join(key)) for key, _ in page])
        axes.set(xlabel="entries won", ylim=(len(page) - 0.5, -0.5))
        axes.locator_params("x", integer=True)
        figure.legend(loc="outside upper center", ncols=5)
        yield figure


def _speed_up_charts(file: ConfigFile) -> Iterator[Figure]:
    curves: dict[str, dict[str, list[tuple[int, float, bool]]]] = defaultdict(lambda: defaultdict(list))
    for problem, entry in sorted(file.entries.items()):
        gain, size = speed_up(entry), math.prod(problem.shape[:64])
        if gain and gain < 1e9 and 0 < size < 2**63:  # Past these bounds it is no measurement, and overflows the axes.
            curves[problem.op][problem.types].append((size, gain, entry.use == "torch"))
    for page in _pages(list(curves), _PANELS_PER_CHART):
        rows, columns = math.ceil(len(page) / _COLUMNS), min(len(page), _COLUMNS)
        figure = Figure(figsize=(9, 1.2 + 2.1 * rows))
        for number, op in enumerate(page, 1):
            _draw_panel(figure.add_subplot(rows, columns, number), op, curves[op])
        keys = {str(line.get_label()): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
        labels = sorted(keys, key=lambda label: label not in _COLOUR_OF)
        figure.legend([keys[label] for label in labels], labels, loc="outside upper center", ncols=len(labels))
        figure.supxlabel("size (product of the shape)")
        figure.supylabel("speed-up over torch")
        yield figure


def _draw_panel(axes: Axes, op: str, curves: Mapping[str, Sequence[tuple[int, float, bool]]]) -> None:
    for dtype, points in curves.items():
        sizes, gains, to_torch = zip(*sorted(points), strict=True)
        axes.plot(sizes, gains, "o-", color=_COLOUR_OF[_group(dtype)], label=_group(dtype))
        axes.plot(sizes, gains, "kx", markevery=list(to_torch), markersize=7, label="calls go to torch")
    _show_whole_decades(axes, axes.xaxis)
    axes.axhline(1, color="black", linewidth=0.7, linestyle="--")
    axes.set(title=_label(op), ylim=(0, axes.get_ylim()[1] * 1.05))


def _kept_charts(file: ConfigFile, op: str) -> Iterator[Figure]:
    rules = [rule for kind, rule in sorted(file.rules.items()) if kind.op == op]
    tables = [(rule, table) for rule in rules for table in _series(_kept_times(file, rule)) if len(table) > 1]
    for page in _pages(tables, _RULES_PER_CHART):
        figure = Figure(figsize=(9, 3.8 * len(page)))
        for part, (rule, table) in zip(figure.subfigures(len(page), squeeze=False).flat, page, strict=True):
            _draw_kept(part, rule, table)
        yield figure


def _kept_times(file: ConfigFile, rule: SizeRule) -> dict[Shape, Times]:
    """At each size, the microseconds of each kept config and then of torch."""
    return {
        shape: [*(ratio and ratio * entry.time_us for ratio in row), entry.torch_us or None]
        for shape, row in sorted(rule.times.items())
        if (entry := file.entries.get(rule.key.at(shape))) and entry.time_us and 1e-9 < entry.time_us < 1e18
    }


def _series(table: Mapping[Shape, Times]) -> list[dict[Shape, Times]]:
    """The longest runs of sizes that differ along one axis, such as the batches of one layer, and then the rest."""
    rest, found = dict(table), list[dict[Shape, Times]]()
    while rest and len(found) < _MOST_SERIES:
        lines: dict[tuple[Shape, Shape], list[Shape]] = defaultdict(list)
        for shape in rest:
            for axis in range(len(shape)):
                lines[shape[:axis], shape[axis + 1 :]].append(shape)
        if len(longest := max(lines.values(), key=len, default=[])) < _LEAST_IN_SERIES:
            break
        found.append({shape: rest.pop(shape) for shape in longest})
    return [*found, rest]


def _draw_kept(figure: SubFigure, rule: SizeRule, table: Mapping[Shape, Times]) -> None:
    """Times span orders of magnitude, which hides who wins, so a second panel has each over the best."""
    span = SizeRange.around(list(table))
    varying = [axis for axis, low in enumerate(span.lows) if low < span.highs[axis]]
    names = dict(enumerate(rule.key.axes or (spec.axes if (spec := find_spec(rule.key.op)) else ())))
    sizes = [min(max(math.prod(shape[axis] for axis in varying), 1), 1e30) for shape in table]
    panels, labels = figure.subplots(1, 2), [*map(format_config, rule.configs), "torch"]
    for axes, rows in zip(panels, (table.values(), map(slowdowns, table.values())), strict=True):
        axes.set_prop_cycle(color=_COLOURS, marker=list("osD^vP<>"))
        for label, column in zip(labels, zip(*rows, strict=True), strict=True):
            points = [time if time and time < 1e30 else math.nan for time in column]
            style: Any = {"color": _COLOUR_OF["torch"], "marker": "x"} if label == "torch" else {}
            if not all(map(math.isnan, points)):
                # Shapes that differ along several axes lie on no one curve.
                axes.plot(sizes, points, linestyle="" if varying[1:] else "-", label=_label(label, 60), **style)
        axes.set_xlabel(_label(" x ".join(names.get(axis, f"axis {axis + 1}") for axis in varying), 60))
        _show_whole_decades(axes, axes.xaxis)
    panels[0].set(ylabel="microseconds")
    _show_whole_decades(panels[0], panels[0].yaxis)
    panels[1].set(ylabel="time over the best", ylim=(0.98, min(panels[1].get_ylim()[1], _MOST_SLOWDOWN_SHOWN) + 0.02))
    figure.suptitle(_label(f"{rule.key} {format_range(rule.key, span)}", 90))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
