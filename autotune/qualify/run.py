"""Check, tune and measure a device inside a time budget, and leave its config file and a report."""

import argparse
import contextlib
import os
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import foretune
from foretune.autotune import arguments
from foretune.autotune.benchmarks.harness import Bench
from foretune.autotune.benchmarks.results import row_table
from foretune.autotune.processes.jobs import Ended, run_jobs
from foretune.autotune.qualify import report
from foretune.autotune.qualify.plan import Step, plan
from foretune.autotune.qualify.progress import Found, Progress, item_of
from foretune.autotune.selftest.run import ops_to_check, processes_for
from foretune.autotune.tables import print_line, print_table, say
from foretune.kernels.backends import parse_device
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.configs.config_file import ConfigFile, check_can_save, render_config_file
from foretune.kernels.errors import ForetuneError, UsageError

_DTYPES = (torch.bfloat16, torch.float32, torch.float16)
# For stopping the last process, writing the report and leaving Python, on a busy machine too.
_RESERVE_SECONDS = 5.0
_SAVING_SECONDS = 2.0
# A step that hangs costs this many times its estimate, or this share of a longer budget, and no more.
_MOST_ESTIMATES, _MOST_SHARE = 2.5, 0.25


def main(program: Path, started: float, argv: Sequence[str] | None = None) -> int:
    """The script. `program` is the default for that option, and `started` is on `time.monotonic`'s clock."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, required=True, help="where the files go; a second run goes on from them")
    add("--budget", metavar="SECONDS", type=arguments.whole_number(1), default=540, help="for the whole run (540)")
    add("--program", metavar="FILE", type=Path, default=program, help=f"a file with a make_step() ({program.name})")
    arguments.add_options(parser, "op", "dtype", "device", "import")
    args = parser.parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="foretune-qualify-", ignore_cleanup_errors=True) as scratch:
            found = _qualify(args, Path(scratch), started)
    except (ForetuneError, OSError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        say(f"interrupted; what was finished is in {args.out}")
        return 130
    for table in ("goals", "items", "families"):
        print_table(*row_table(found[table]))
        print_line("")
    if found["conditions"]["rehearsal"]:
        print_line(report.REHEARSAL)
    print_line(f"verdict: {found['verdict']}; checks passed: {found['checks_passed']}; see {args.out / 'report.md'}")
    return 1 if found["verdict"] == "failed" or not found["checks_passed"] else 0


def _qualify(args: argparse.Namespace, scratch: Path, started: float) -> Found:
    if args.program.suffix != ".py" or not args.program.is_file():
        raise UsageError(f"--program {args.program} is no Python file; give one that defines make_step()")
    arguments.import_modules(args.imports)
    device, dtypes = parse_device(args.device), arguments.parse_dtypes(args.dtype) if args.dtype else _DTYPES
    bench = Bench(device, ops_to_check(args.op, device), dtypes, imports=args.imports or ())
    progress, end = Progress(bench, args.out.absolute()), started + args.budget - _RESERVE_SECONDS
    path = check_can_save(progress.data_folder, bench.model)
    update_file(path, lambda: None if path.exists() else render_config_file(ConfigFile(path, bench.model)))
    os.environ["FORETUNE_CONFIG_DIR"] = str(progress.data_folder)
    # `foretune run` and the program must find a Foretune that isn't installed.
    folders = [str(Path(foretune.__file__).parent.parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # Each rival is a kernel or two, and a pool of compilers would still be starting during the timings.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    rounds = plan(progress, args.program.absolute(), scratch)

    def save() -> Found:
        return report.save(progress, rounds, budget_s=args.budget, elapsed_s=round(time.monotonic() - started, 1))

    try:
        found = save()
        # What a round left undone gets a second try, before the next round has the rest of the time.
        for steps, share in ((steps, share) for steps in rounds for share in (1, 0.5)):
            for name in _run_round(steps, progress, time.monotonic() + share * (end - time.monotonic())):
                job, elapsed = progress.jobs[name], time.monotonic() - started
                if item_of(name) not in ("compiling", "space") or job["cause"]:  # Those are hundreds.
                    say(f"[{elapsed:4.0f} s] {name}: {job['status']} {job['cause']}".strip())
                if elapsed > found["elapsed_s"] + _SAVING_SECONDS:
                    found = save()
    finally:
        found = save()
    return found


def _run_round(steps: Sequence[Step], progress: Progress, end: float) -> Iterator[str]:
    """Run what is due, a step at a time, so that nothing disturbs a timing. Yields the name of each job that ends."""
    names, bench = [job.name for step in steps for job in step.jobs], progress.bench
    needs_compiling = any(progress.is_due(name) for name in names if item_of(name) in ("tuning", "space"))

    def is_due(name: str) -> bool:
        return progress.is_due(name) and (needs_compiling or item_of(name) != "compiling")

    for number, step in enumerate(steps):
        jobs, left = [job for job in step.jobs if is_due(job.name)], end - time.monotonic()
        if not jobs or left <= 0:
            continue
        if is_tuning := item_of(jobs[0].name) == "tuning":
            progress.outdate(name for name in names if item_of(name) == "bandwidth")
        share = step.seconds / sum(each.seconds for each in steps[number:] if any(is_due(j.name) for j in each.jobs))
        deadline = time.monotonic() + min(share * left, max(_MOST_ESTIMATES * step.seconds, _MOST_SHARE * left))
        if is_tuning:  # The tuner plans its work by the deadline. Other jobs are only stopped at it.
            jobs = [replace(job, run=partial(job.run, deadline)) for job in jobs]  # type: ignore[call-arg]
        found: dict[str, Found] = defaultdict(dict)
        processes = processes_for(bench.device) if step.parallel else 1
        with contextlib.closing(run_jobs(jobs, bench.imports, processes, deadline)) as arrivals:
            for job, finding in arrivals:
                if isinstance(finding, dict):
                    found[job.name] |= finding
                elif isinstance(finding, Ended):
                    progress.record(job.name, found[job.name], finding)
                    yield job.name
