"""A report's pictures. Importing this needs matplotlib, from the `plot` extra."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from foretune.autotune.review.report import DeviceReport, speed_up
from foretune.kernels.config import STRATEGIES
from foretune.kernels.configs.entry import Entry
from foretune.kernels.dtypes import DTYPES, dtype_name

T = TypeVar("T")

_COLUMNS = 3
_PANELS_PER_CHART = 12
_BARS_PER_CHART = 48
# Okabe and Ito's colours, which stay distinct under colour blindness.
_COLOURS = ("#0072b2", "#e69f00", "#009e73")
_DTYPE_COLOURS = dict(zip(map(dtype_name, DTYPES), _COLOURS, strict=True))
_OTHER_COLOUR = "#cc79a7"
_WINNER_COLOURS = {**dict(zip(STRATEGIES, _COLOURS, strict=True)), "torch": "#999999", "other": _OTHER_COLOUR}


def draw_charts(report: DeviceReport) -> dict[str, list[bytes]]:
    """PNG images, by topic."""
    # Labels come from a file, so they must reach neither mathtext nor LaTeX.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        return {
            "winners": list(map(_png, _winner_charts(report))),
            "speed-up": list(map(_png, _speed_up_charts(report))),
        }


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()


def _label(name: str) -> str:
    text = ascii(name)[1:-1]
    return text if len(text) <= 40 else text[:37] + "..."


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
