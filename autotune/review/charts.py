"""A report's pictures. Importing this needs matplotlib, from the `plot` extra."""

import io
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from foretune.autotune.review.figures import kept_configs
from foretune.autotune.review.report import DeviceReport, speed_up
from foretune.autotune.tables import markdown_text
from foretune.kernels.config import STRATEGIES, Shape
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.predictor import Times, slowdowns
from foretune.kernels.configs.rule import Rule
from foretune.kernels.configs.size_range import SizeRange
from foretune.kernels.dtypes import DTYPES, dtype_name
from foretune.kernels.ops import find_op

T = TypeVar("T")

_COLUMNS = 3
_PANELS_PER_CHART = 12
_BARS_PER_CHART = 48
# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS = ("#0072b2", "#e69f00", "#009e73")
_DTYPE_COLOURS = dict(zip(map(dtype_name, DTYPES), _COLOURS, strict=True))
_KEPT_COLOURS = (*_COLOURS, "#d55e00", "#cc79a7", "#56b4e9", "#b8a800", "#000000")
_RULES_PER_CHART = 3
_MOST_SLOWDOWN_SHOWN = 2.0
_MOST_SERIES, _LEAST_IN_SERIES = 8, 3
_OTHER_COLOUR = "#cc79a7"
_WINNER_COLOURS = {**dict(zip(STRATEGIES, _COLOURS, strict=True)), "torch": "#999999", "other": _OTHER_COLOUR}


def draw_charts(report: DeviceReport) -> dict[str, list[bytes]]:
    """PNG images, by topic."""
    # Labels come from a file, so they must reach neither mathtext nor LaTeX.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        return {
            "winners": list(map(_png, _winner_charts(report))),
            "speed-up": list(map(_png, _speed_up_charts(report))),
            **{
                f"sizes of {markdown_text(op)}": list(map(_png, _kept_charts(report, op)))
                for op in sorted({kind.op for kind in report.rules})
            },
        }


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()


def _label(name: str, most: int = 40) -> str:
    text = ascii(name)[1:-1]
    return text if len(text) <= most else text[: most - 3] + "..."


def _pages(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _winner_charts(report: DeviceReport) -> Iterator[Figure]:
    for page in _pages(list(report.winners().items()), _BARS_PER_CHART):
        figure = Figure(figsize=(9, 1.2 + 0.2 * len(page)), layout="constrained")
        axes = figure.subplots()
        starts = [0] * len(page)
        for winner, colour in _WINNER_COLOURS.items():
            widths = [
                sum(count for name, count in counts.items() if _winner_kind(name) == winner) for _, counts in page
            ]
            if any(widths):
                axes.barh(range(len(page)), widths, left=starts, color=colour, label=winner)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        axes.set_yticks(range(len(page)), [_label(" ".join(key)) for key, _ in page])
        axes.set(xlabel="entries won", ylim=(len(page) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(loc="outside upper center", ncols=len(_WINNER_COLOURS), frameon=False)
        yield figure


def _winner_kind(name: str) -> str:
    return name if name in _WINNER_COLOURS else "other"


def _point(entry: Entry) -> tuple[int, float, bool] | None:
    shape, gain = entry.problem.shape, speed_up(entry)
    # Past these bounds a figure is no measurement, and would overflow the axes.
    if gain is None or gain > 1e9 or len(shape) > 64 or not 0 < math.prod(shape) < 2**63:
        return None
    return math.prod(shape), gain, entry.use == "torch"


def _speed_up_charts(report: DeviceReport) -> Iterator[Figure]:
    curves: dict[str, dict[str, list[tuple[int, float, bool]]]] = defaultdict(dict)
    for (op, dtype), entries in report.groups().items():
        if points := sorted(filter(None, map(_point, entries))):
            curves[op][dtype] = points
    for page in _pages(list(curves), _PANELS_PER_CHART):
        rows, columns = math.ceil(len(page) / _COLUMNS), min(len(page), _COLUMNS)
        figure = Figure(figsize=(9, 1.2 + 2.1 * rows), layout="constrained")
        for number, op in enumerate(page, 1):
            _draw_panel(figure.add_subplot(rows, columns, number), op, curves[op])
        dtypes = {dtype if dtype in _DTYPE_COLOURS else "other" for op in page for dtype in curves[op]}
        keys = [Line2D([], [], color=_dtype_colour(dtype), marker="o", label=dtype) for dtype in sorted(dtypes)]
        keys.append(Line2D([], [], color="black", marker="x", linestyle="", label="calls go to torch"))
        figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
        figure.supxlabel("size (product of the shape)")
        figure.supylabel("speed-up over torch")
        yield figure


def _dtype_colour(dtype: str) -> str:
    return _DTYPE_COLOURS.get(dtype, _OTHER_COLOUR)


def _draw_panel(axes: Axes, op: str, curves: Mapping[str, Sequence[tuple[int, float, bool]]]) -> None:
    axes.set(title=_label(op), xscale="log")
    axes.axhline(1, color="black", linewidth=0.7, linestyle="--")
    for dtype, points in curves.items():
        sizes, gains, to_torch = zip(*points, strict=True)
        axes.plot(sizes, gains, color=_dtype_colour(dtype), marker="o", markersize=4)
        axes.plot(sizes, gains, "kx", markevery=list(to_torch), markersize=7)
    # Between two powers of ten, the axis would have no label.
    left, right = map(math.log10, axes.dataLim.intervalx)
    axes.set_xlim(10.0 ** math.floor(left) / 1.2, 10.0 ** math.ceil(right) * 1.2)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    # The usual formatter of a log axis writes mathtext.
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_locator(NullLocator())


def _kept_charts(report: DeviceReport, op: str) -> Iterator[Figure]:
    rules = [rule for key, rule in sorted(report.rules.items()) if key.op == op]
    tables = [(rule, table) for rule in rules for table in _series(report.kept_times(rule)) if len(table) > 1]
    for page in _pages(tables, _RULES_PER_CHART):
        figure = Figure(figsize=(9, 3.8 * len(page)), layout="constrained")
        for part, (rule, table) in zip(figure.subfigures(len(page), squeeze=False).flat, page, strict=True):
            _draw_kept(part, rule, table)
        yield figure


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


def _draw_kept(figure: SubFigure, rule: Rule, table: Mapping[Shape, Sequence[float | None]]) -> None:
    """Times span orders of magnitude, which hides who wins, so a second panel has each over the best."""
    op, rank = find_op(rule.key.op), len(min(table))
    varying = [axis for axis in range(rank) if len({shape[axis] for shape in table}) > 1]
    names = [op.axes[axis] if op and len(op.axes) == rank else f"axis {axis + 1}" for axis in varying]
    sizes = [min(max(math.prod(shape[axis] for axis in varying), 1), 1e30) for shape in table]
    # Shapes that differ along several axes lie on no one curve.
    line = "-" if len(varying) == 1 else ""
    panels = figure.subplots(1, 2)
    views: tuple[list[Times], ...] = list(table.values()), list(map(slowdowns, table.values()))
    styles = [
        *zip(kept_configs(rule), itertools.cycle(_KEPT_COLOURS), itertools.cycle("osD^vP<>")),
        ("torch", "#999999", "x"),
    ]
    for axes, rows in zip(panels, views, strict=True):
        axes.set(xscale="log", xlabel=" x ".join(names))
        for (name, colour, marker), column in zip(styles, zip(*rows, strict=True), strict=True):
            if any(values := [time if time and time < 1e30 else None for time in column]):
                points = [time or math.nan for time in values]
                axes.plot(
                    sizes, points, color=colour, marker=marker, markersize=4, linestyle=line, label=_label(name, 60)
                )
    panels[0].set(yscale="log", ylabel="microseconds")
    panels[1].set(ylabel="time over the best", ylim=(0.98, min(panels[1].get_ylim()[1], _MOST_SLOWDOWN_SHOWN) + 0.02))
    for axis in (panels[0].xaxis, panels[0].yaxis, panels[1].xaxis):
        low, high = axis.get_view_interval()
        # Under a decade, the axis might have no label.
        axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5) if high > 4 * low else "all"))
        axis.set_major_formatter(EngFormatter(sep=""))
        axis.set_minor_locator(NullLocator())
    span = SizeRange(*(tuple(map(end, zip(*table, strict=True))) for end in (min, max)))
    figure.suptitle(_label(f"{rule.key} {span}", 90))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
