"""`foretune tune`."""

import argparse
import contextlib
import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from foretune.autotune.arguments import (
    add_options,
    command_of,
    duration,
    import_modules,
    parse_devices,
    split_names,
    whole_number,
)
from foretune.autotune.run import budget
from foretune.autotune.run.device_tuner import DeviceTuner, LocalTuner
from foretune.autotune.run.output_file import TuningRequest
from foretune.autotune.run.plan import group_workload, tunable
from foretune.autotune.run.scheduler import TuningRun
from foretune.autotune.run.summary import progress, report, say
from foretune.autotune.selection import Selection
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.errors import UsageError
from foretune.kernels.folders import output_folder
from foretune.kernels.problem import Problem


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
    deadline = budget.deadline_of(args.budget) if args.budget else math.inf
    args.missing |= bool(args.budget)
    if args.command:
        return _tune_program(args, deadline)
    if args.restarts is not None or args.exempt:
        raise UsageError("--restarts and --exempt are for tuning a program; give its command after --")
    imports = args.imports or ()
    with contextlib.ExitStack() as stack:
        # Stdout is for the results, whatever Ray or the user's modules print.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        import_modules(imports)
        request, calls = _request(args)
        tuners: Sequence[DeviceTuner]
        errors: list[str] = []
        if args.ray is None:
            tuners = [LocalTuner(device, imports, say) for device in parse_devices(args.device)]
        else:
            from foretune.autotune.run.cluster import cluster_tuners

            tuners, errors = stack.enter_context(cluster_tuners(args.ray, args.device, imports))
        tuning = TuningRun(request, tuners, deadline)
        if resumed := sum(map(len, tuning.outcomes.values())):
            say(f"resuming an interrupted run: {resumed} done, {tuning.total} to go")
        with progress(tuning) as advance:
            tuning.execute(advance)
    report(tuning, args.json, calls)
    errors += (file.error for file in tuning.files.values() if file.error)
    errors += (error for agenda in tuning.agendas.values() for error in agenda.errors)
    for error in errors:
        say(f"error: {error}")
    failed = any(outcome.entry is None for outcomes in tuning.outcomes.values() for outcome in outcomes)
    return int(failed or bool(errors))


def _request(args: argparse.Namespace) -> tuple[TuningRequest, Counter[Problem]]:
    """What to tune, and the calls of any workload."""
    selection = Selection.parse(args.op, args.dtype, args.shape)
    problems: list[Problem] | None = None
    calls = _recorded(args.workload or [], selection)
    grouped = {head: sum(calls[each] for each in members) for head, members in group_workload(calls).items()}
    if args.workload:
        problems = list(grouped)
    elif selection.ops:
        problems = selection.problems()
    elif not args.missing:
        raise UsageError(
            "say what to tune: --op relu, --op all, --workload FILE, -- COMMAND, or --missing for stale entries"
        )
    if problems == []:
        raise UsageError("there is nothing to tune: no problem that can be tuned matches the options")
    ranges = () if args.workload else selection.stored_ranges()
    devices = f"{args.device} {args.ray}"
    request = TuningRequest(
        _folder(args),
        selection,
        problems,
        args.missing,
        bool(args.workload),
        args.trials,
        args.seed,
        devices,
        ranges=ranges,
        calls=grouped,
        recorded=list(calls),
    )
    return request, calls


def _tune_program(args: argparse.Namespace, deadline: float) -> int:
    # Here, since these need POSIX.
    from foretune.autotune.program.exemptions import parse_exemptions
    from foretune.autotune.program.session import Session
    from foretune.autotune.program.tuning import tune_command

    if args.command[0] != "--":
        raise UsageError(
            f"unexpected argument {args.command[0]!r}; a command goes after --; see `foretune tune --help`"
        )
    others = {"dtype": args.dtype, "shape": args.shape, "workload": args.workload, "import": args.imports}
    for name, value in (others | {"device": args.device, "ray": args.ray}).items():
        if value is not None:
            raise UsageError(f"--{name} can't go with a command, which decides what is launched and where")
    ops, exempt = split_names(args.op, "op"), [*map(":".join, parse_exemptions(args.exempt or ()))]
    settings = Session("", "", "", str(_folder(args)), ops, exempt, args.missing, args.trials, args.seed, deadline)
    return tune_command(command_of(args), settings, args.restarts or 0, args.json)


def _folder(args: argparse.Namespace) -> Path:
    if args.out == "":
        raise UsageError("--out is empty; give a folder")
    folder = Path(os.path.abspath(os.path.expanduser(args.out))) if args.out else output_folder()
    if folder.suffix == ".json" and not folder.is_dir():
        raise UsageError(f"--out takes a folder, as the file is named after the device; try {folder.parent}")
    return folder


def _recorded(paths: list[Path], selection: Selection) -> Counter[Problem]:
    calls: Counter[Problem] = Counter()
    for path in paths:
        recorded = read_workload(path)
        calls.update({problem: recorded[problem] for problem in tunable(recorded, path, selection)})
    return calls
