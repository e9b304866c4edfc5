"""`foretune bench`."""

import argparse
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from foretune.autotune import arguments
from foretune.autotune.benchmarks.cases import CaseFilter
from foretune.autotune.benchmarks.harness import ROUNDS, WARMUP_ROUNDS, Bench
from foretune.autotune.benchmarks.printing import heading, row_table, suite_json, summary_table
from foretune.autotune.benchmarks.results import Row
from foretune.autotune.benchmarks.suites import get_suite, linear, models, suite_names
from foretune.autotune.tables import print_line, print_table
from foretune.kernels.backends import parse_device, require_backend
from foretune.kernels.config import Shape
from foretune.kernels.errors import FileError, ForetuneError, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "suites:\n" + "\n".join(f"  {name:<13}{get_suite(name).__doc__}" for name in suite_names())
    parser.add_argument("suite", metavar="SUITE", help="one of the suites below")
    arguments.add_options(parser, "op", "dtype", "shape", "device", "import", "json")
    parser.add_argument("--plot", metavar="FILE", nargs="?", const="", help="draw a PNG (default: SUITE.png)")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--model", action="append", help=f"for the models suite: {', '.join(models.NAMES)}")
    for flag, least, default, meaning in (
        ("--iters", 1, ROUNDS, "timed rounds"),
        ("--warmup", 0, WARMUP_ROUNDS, "rounds thrown away first"),
    ):
        count = arguments.whole_number(least)
        parser.add_argument(flag, metavar="N", type=count, default=default, help=f"{meaning} ({default})")
    for axis, size in zip("mkn", linear.SHAPE, strict=True):
        parser.add_argument(f"--{axis}", type=arguments.whole_number(1), help=f"for the linear suite ({size})")


def run(args: argparse.Namespace) -> int:
    suite = get_suite(args.suite)
    picture = None if args.plot is None else _picture_path(args.plot or f"{args.suite}.png")
    arguments.import_modules(args.imports)
    dtypes = arguments.parse_dtypes(args.dtype) if args.dtype else ()
    selection = CaseFilter(arguments.parse_ops(args.op), dtypes, _shapes(args))
    device = parse_device(args.device)
    timer = require_backend(device).timer(device)
    if (named := arguments.split_names(args.model, "model")) and args.suite != "models":
        raise UsageError("--model is an option of the models suite")
    bench = Bench(device, timer, selection, not args.no_compile, args.iters, args.warmup, args.imports or (), named)
    rows: list[Row] = []
    try:
        for row in suite.measure(bench):
            rows.append(row)
            print(f"measured {row}", file=sys.stderr, flush=True)
    except BaseException:
        if rows and not args.json:
            print_table(*row_table(rows), f"{heading(args.suite, bench)} (unfinished)")
        raise
    if not rows:
        raise ForetuneError(f"the {args.suite} suite measured nothing: every case was left out")
    summary = list(suite.summarise(rows))
    if args.json:
        print(json.dumps(suite_json(args.suite, bench, rows, summary), indent=2))
    else:
        print_table(*row_table(rows), heading(args.suite, bench))
        if summary:
            print_line("")
            print_table(*summary_table(summary))
    if picture:
        from foretune.autotune.benchmarks.plot import draw

        _save(picture, draw(suite.chart(rows), rows, heading(args.suite, bench)))
    return 0


def _shapes(args: argparse.Namespace) -> Sequence[Shape]:
    sizes = (args.m, args.k, args.n)
    if not any(sizes):
        return arguments.parse_shapes(args.shape)
    if args.suite != "linear" or args.shape:
        raise UsageError("--m, --k and --n are the linear suite's way to give a shape; use them or --shape")
    return [tuple(given or usual for given, usual in zip(sizes, linear.SHAPE, strict=True))]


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


def _save(path: Path, image: bytes) -> None:
    try:
        path.write_bytes(image)
    except OSError as error:
        raise FileError(f"can't write {path}: {error.strerror}") from error
    print(f"wrote {path}", file=sys.stderr)
