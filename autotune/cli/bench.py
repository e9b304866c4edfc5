"""`foretune bench`."""

import argparse
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from foretune.autotune import arguments
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import SUITES, Row, formatted, row_table, title
from foretune.autotune.benchmarks.suites import models, ops
from foretune.autotune.tables import print_json, print_line, print_table, say
from foretune.kernels.backends import parse_device
from foretune.kernels.config import Shape
from foretune.kernels.errors import ForetuneError, UsageError, unknown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "suites:\n" + "\n".join(f"  {name:<13}{SUITES[name].measure.__doc__}" for name in sorted(SUITES))
    add, count = parser.add_argument, arguments.whole_number
    add("suite", metavar="SUITE", help="one of the suites below")
    arguments.add_options(parser, "op", "dtype", "shape", "device", "import", "json")
    add("--plot", metavar="FILE", nargs="?", const="", help="draw a PNG (default: SUITE.png)")
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--model", action="append", help=f"for the models suite: {', '.join(models.NAMES)}")
    add("--iters", metavar="N", type=count(1), default=Bench.rounds, help="timed rounds (%(default)s)")
    add("--warmup", metavar="N", type=count(0), default=Bench.warmup, help="rounds thrown away first (%(default)s)")
    for axis, size in zip("mkn", ops.LINEAR_SHAPE, strict=True):
        add(f"--{axis}", type=count(1), help=f"for the linear suite ({size})")


def run(args: argparse.Namespace) -> int:
    if not (suite := SUITES.get(args.suite.replace("_", "-"))):
        raise UsageError(unknown("suite", args.suite, SUITES))
    if args.model and args.suite != "models":
        raise UsageError("--model is an option of the models suite")
    picture = None if args.plot is None else _picture_path(args.plot or f"{args.suite}.png")
    arguments.import_modules(args.imports)
    bench = Bench(
        parse_device(args.device),
        arguments.parse_ops(args.op),
        arguments.parse_dtypes(args.dtype) if args.dtype else (),
        _shapes(args),
        arguments.split_names(args.model, "model"),
        args.imports or (),
        not args.no_compile,
        args.iters,
        args.warmup,
    )
    heading = f"{args.suite} on {bench.model}, torch {torch.__version__}, {bench.backend.compiler()}"
    rows: list[Row] = []
    try:
        for row in suite.measure(bench):
            rows.append(row)
            say(f"measured {title(row)}")
    except BaseException:
        if rows and not args.json:
            print_table(*row_table(rows), f"{heading} (unfinished)")
        raise
    if not rows:
        raise ForetuneError(f"the {args.suite} suite measured nothing: every case was left out")
    summary = suite.summarise(rows)
    if args.json:
        versions = {"device": asdict(bench.model), "compiler": bench.backend.compiler(), "torch": torch.__version__}
        settings = {"torch_threads": torch.get_num_threads(), "rounds": bench.rounds}
        found = {"rows": rows, "summary": [finding._asdict() for finding in summary]}
        print_json({"suite": args.suite, **versions, **settings, **found})
    else:
        print_table(*row_table(rows), heading)
        print_line("")
        print_table(("summary", "figure", "from"), [(f.name, formatted(f.value, f.unit), f.basis) for f in summary])
    if picture:
        from foretune.autotune.benchmarks.plot import draw

        draw(suite.chart, rows, heading, picture)
        say(f"wrote {picture}")
    return 0


def _shapes(args: argparse.Namespace) -> Sequence[Shape]:
    sizes = (args.m, args.k, args.n)
    if not any(sizes):
        return arguments.parse_shapes(args.shape)
    if args.suite != "linear" or args.shape:
        raise UsageError("--m, --k and --n are the linear suite's way to give a shape; use them or --shape")
    return [tuple(given or usual for given, usual in zip(sizes, ops.LINEAR_SHAPE, strict=True))]


def _picture_path(name: str) -> Path:
    """Whatever would stop the chart is found now, and not after minutes of timing."""
    path = Path(name)
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs the `plot` extra: pip install matplotlib")
    if path.suffix.lower() != ".png" or path.is_dir():
        raise UsageError(f"--plot writes a PNG; name a file that ends in .png, not {name}")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"can't write {name}: {path.parent} is not a folder that can be written to")
    return path
