"""`foretune tune`."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from foretune.autotune import arguments
from foretune.autotune.arguments import add_options, duration, whole_number
from foretune.autotune.drivers.listed.local import DeviceTuner, LocalTuner
from foretune.autotune.drivers.listed.plan import plan
from foretune.autotune.drivers.listed.scheduler import tune_listed
from foretune.autotune.selection import Selection
from foretune.autotune.session import budget
from foretune.autotune.session.folder import digest
from foretune.autotune.session.report import report
from foretune.autotune.session.task import Settings
from foretune.autotune.session.workload import Recorded
from foretune.kernels.errors import UsageError
from foretune.kernels.folders import output_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "op", "dtype")
    add = parser.add_argument
    add("--shape", action="append", help="such as 1024x4096, 4M, or the range 1..512x4096; repeat it for more")
    add("--workload", metavar="FILE", type=Path, action="append", help="tune what a program recorded")
    add("--missing", action="store_true", help="tune only what is absent from the file, or stale")
    add("--budget", metavar="TIME", type=duration, help="end within this time, such as 10m; implies --missing")
    add("--device", help="cpu, cuda, cuda:1, several with commas, or all (default: the GPU if there is one)")
    add("--ray", metavar="ADDRESS", help="use a Ray cluster's devices; local starts one")
    add("--trials", type=whole_number(1), help="the most configs to measure for each problem")
    add("--seed", type=whole_number(0), default=0, help="the search's seed (default: 0)")
    add("--out", metavar="DIR", help="the folder to save in (default: where lookup will find it)")
    add_options(parser, "import", "json")
    group = parser.add_argument_group(
        "tuning a program", "With a command, all that it launches is tuned, and --op takes patterns such as 'fla.*'."
    )
    add_options(group, "patch")
    add = group.add_argument
    add("--restarts", metavar="N", type=whole_number(0), help="start it again up to N times after a config crashed it")
    add(
        "--exempt",
        metavar="KERNEL:OUTPUT,...",
        action="append",
        help="don't check an output whose layout follows the config",
    )
    add("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="such as python train.py --steps 1")


def run(args: argparse.Namespace) -> int:
    settings = Settings(
        out=str(_folder(args.out)),
        missing=args.missing or bool(args.budget),
        trials=args.trials,
        seed=args.seed,
        deadline=budget.deadline_of(args.budget) if args.budget else math.inf,
    )
    return _tune_program(args, settings) if args.command else _tune_listed(args, settings)


def _tune_listed(args: argparse.Namespace, settings: Settings) -> int:
    if args.restarts is not None or args.exempt or args.patch:
        raise UsageError("--patch, --restarts and --exempt are for tuning a program; give its command after --")
    # Stdout is for the results, whatever Ray or the user's modules print.
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        arguments.import_modules(imports := args.imports or ())
        request = plan(settings, Selection.parse(args.op, args.dtype, args.shape), args.workload or ())
        request = replace(request, run=digest((request, args.device, args.ray)))
        tuners: Sequence[DeviceTuner]
        errors: list[str] = []
        if args.ray is None:
            tuners = [LocalTuner(device, imports) for device in arguments.parse_devices(args.device)]
        else:
            from foretune.autotune.drivers.listed.cluster import cluster_tuners

            tuners, errors = stack.enter_context(cluster_tuners(args.ray, args.device, imports))
        results = tune_listed(request, tuners)
    return int(not report(results, errors, args.json, recorded=Recorded(request.calls, request.gradients)))


def _tune_program(args: argparse.Namespace, settings: Settings) -> int:
    # Here, since these need POSIX.
    from foretune.autotune.drivers.program.exemptions import parse_exemptions
    from foretune.autotune.drivers.program.session import Session
    from foretune.autotune.drivers.program.tuning import tune_command

    if (word := args.command[0]) != "--":
        raise UsageError(f"unexpected argument {word!r}; a command goes after --; see `foretune tune --help`")
    for name in ("dtype", "shape", "workload", "imports", "device", "ray"):
        if getattr(args, name) is not None:
            raise UsageError(f"--{name.rstrip('s')} can't go with a command, which decides what is launched and where")
    ops, exempt = arguments.split_names(args.op, "op"), parse_exemptions(args.exempt)
    session = Session(**vars(settings), ops=ops, exempt=exempt, patches=args.patch)
    return tune_command(arguments.command_of(args), session, args.restarts or 0, args.json)


def _folder(out: str | None) -> Path:
    if out == "":
        raise UsageError("--out is empty; give a folder")
    folder = Path(os.path.abspath(os.path.expanduser(out))) if out else output_folder()
    if folder.suffix == ".json" and not folder.is_dir():
        raise UsageError(f"--out takes a folder, as the file is named after the device; try {folder.parent}")
    return folder
