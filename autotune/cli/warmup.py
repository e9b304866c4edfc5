"""`foretune warmup`."""

import argparse

from foretune.autotune.arguments import add_options, import_modules, parse_devices, split_names
from foretune.autotune.tables import print_json, print_line
from foretune.kernels.folders import cache_folder
from foretune.kernels.warmup import warmup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "op", "dtype", "device", "import", "json")
    parser.add_argument("--workload", metavar="FILE", help="compile only what these recorded problems select")


def run(args: argparse.Namespace) -> int:
    import_modules(args.imports)
    given = split_names(args.op, "op"), split_names(args.dtype, "dtype")
    ops, dtypes = (names if names and "all" not in names else None for names in given)
    counts = {str(d): warmup(d, ops=ops, dtypes=dtypes, workload=args.workload) for d in parse_devices(args.device)}
    if args.json:
        print_json({"cache": cache_folder(), "configs": counts})
    else:
        for device, count in counts.items():
            print_line(f"configs compiled for {device}: {count}; the cache is {cache_folder()}")
    return 0
