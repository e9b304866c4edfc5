"""A suite's rows and summary as tables and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import Row, SummaryFigure

Table = tuple[list[str], list[list[str]]]

# In the order of the columns. A figure that isn't listed follows these, under its own name.
_HEADERS = {
    "time_us": "us",
    "time_ns": "ns",
    "spread": "spread",
    "gb_per_s": "GB/s",
    "gflop_per_s": "GFLOP/s",
    "out_us": "out= us",
    "copy_us": "copy us",
    "of_copy": "of copy",
    "fill_us": "fill us",
    "torch_us": "torch us",
    "torch_ns": "torch ns",
    "compiled_us": "compiled us",
    "onnx_us": "ONNX us",
    "time_compiled_us": "both us",
    "vs_torch_untuned": "untuned vs torch",
    "vs_torch": "vs torch",
    "vs_compiled": "vs compiled",
    "vs_best": "vs best",
}


def row_table(rows: Sequence[Row]) -> Table:
    """Headers and cells. A figure named `vs_*` is a ratio, and `of_*` or `*_cost` a share."""
    labels = list(dict.fromkeys(name for row in rows for name in row.labels))
    present = dict.fromkeys(name for row in rows for name in row.figures)
    figures = [name for name in {**_HEADERS, **present} if name in present]
    cells = [
        [row.labels.get(name, "") for name in labels]
        + [_format_figure(row.figures[name], _unit(name)) if name in row.figures else "-" for name in figures]
        for row in rows
    ]
    return labels + [_HEADERS.get(name, name.replace("_", " ")) for name in figures], cells


def summary_table(summary: Sequence[SummaryFigure]) -> Table:
    return ["summary", "figure", "from"], [[f.name, _format_figure(f.value, f.unit), f.basis] for f in summary]


def conditions(bench: Bench) -> dict[str, Any]:
    """What a reader needs to know of the run, to compare its figures with another's."""
    return {
        "device": asdict(bench.model),
        "compiler": bench.backend.compiler(),
        "torch": str(torch.__version__),
        "torch_threads": torch.get_num_threads(),
        "rounds": bench.rounds,
    }


def heading(suite: str, bench: Bench) -> str:
    return f"{suite} on {bench.model}, torch {torch.__version__}, {bench.backend.compiler()}"


def row_json(row: Row) -> dict[str, Any]:
    return {**row.labels, **row.figures, **row.details}


def suite_json(suite: str, bench: Bench, rows: Sequence[Row], summary: Sequence[SummaryFigure]) -> dict[str, Any]:
    return {
        "suite": suite,
        **conditions(bench),
        "rows": list(map(row_json, rows)),
        "summary": list(map(asdict, summary)),
    }


def _unit(figure: str) -> str:
    if figure.startswith("vs_"):
        return "ratio"
    return "share" if figure.startswith("of_") or figure.endswith(("spread", "_cost")) else ""


def _format_figure(value: float, unit: str) -> str:
    if unit == "share":
        return f"{value:.1%}"
    if unit == "ratio":
        return f"{value:.2f}x"
    return (f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}") + " s" * (unit == "seconds")
