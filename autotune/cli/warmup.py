"""`foretune warmup`."""

import argparse
import json

from foretune.autotune import arguments
from foretune.autotune.tables import print_line
from foretune.kernels.folders import cache_folder
from foretune.kernels.warmup import warmup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_options(parser, "op", "dtype", "device", "import", "json")
    parser.add_argument("--workload", metavar="FILE", help="compile only what these recorded problems select")


def run(args: argparse.Namespace) -> int:
    arguments.import_modules(args.imports)
    ops = [op.name for op in arguments.parse_ops(args.op)] or None
    dtypes, devices = arguments.parse_dtypes(args.dtype), arguments.parse_devices(args.device)
    counts = {str(device): warmup(device, ops=ops, dtypes=dtypes, workload=args.workload) for device in devices}
    if args.json:
        print(json.dumps({"cache": str(cache_folder()), "configs": counts}, indent=2))
    else:
        for device, count in counts.items():
            print_line(f"configs compiled for {device}: {count}; the cache is {cache_folder()}")
    return 0
