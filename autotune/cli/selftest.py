"""`foretune selftest`."""

import argparse
import json
import sys
from dataclasses import asdict

from foretune.autotune import arguments
from foretune.autotune.selftest.run import HEADERS, Tally, selftest
from foretune.autotune.tables import print_line, print_table
from foretune.kernels.backends import parse_device, require_backend
from foretune.kernels.ops import all_ops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_options(parser, "op", "dtype", "device", "import", "json")


def run(args: argparse.Namespace) -> int:
    arguments.import_modules(args.imports)
    ops, dtypes = arguments.parse_ops(args.op) or all_ops(), arguments.parse_dtypes(args.dtype)
    device = parse_device(args.device)
    model, tally = require_backend(device).identify(device), Tally()
    for line in selftest(tally, ops, dtypes, device, args.imports or ()):
        print(line, file=sys.stderr, flush=True)
    if args.json:
        print(json.dumps({"device": asdict(model), **tally.as_json()}, indent=2))
    else:
        if tally.failed or tally.skipped:
            print_table(HEADERS, tally.failed + tally.skipped)
        print_line(f"{model}: {tally}")
    return 0 if tally.passed and not tally.failed else 1
