"""Selftest, tune and benchmark a device inside a time budget, and leave its config file and a report."""

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Generator, Sequence
from pathlib import Path

import torch

from foretune.autotune import arguments
from foretune.autotune.benchmarks.results import Row
from foretune.autotune.processes.jobs import ChildJob, Ended, run_jobs
from foretune.autotune.qualify.report import JobProgress, QualifyingReport
from foretune.autotune.qualify.stages import bench_jobs, by_importance, compiling_jobs, tuning_jobs
from foretune.autotune.selftest.run import processes_for, selftest
from foretune.autotune.tables import plain, print_line
from foretune.kernels.backends import parse_device, require_backend
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.configs.config_file import ConfigFile, check_can_save, render_config_file
from foretune.kernels.errors import ForetuneError, UsageError
from foretune.kernels.ops import all_ops

# The share of the budget by which each stage must end. What one leaves over goes to the next.
_SELFTEST_ENDS, _COMPILING_ENDS, _TUNING_ENDS = 0.3, 0.45, 0.85
# For stopping the last process, writing the report and leaving Python, on a busy machine too.
_RESERVE_SECONDS = 5.0


def main(argv: Sequence[str] | None = None, started: float | None = None) -> int:
    """The script. `started` is when it began, on `time.monotonic`'s clock."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where the files go")
    parser.add_argument(
        "--budget",
        metavar="SECONDS",
        type=arguments.whole_number(1),
        default=480,
        help="for the whole run (480)",
    )
    arguments.add_options(parser, "op", "dtype", "device", "import")
    args = parser.parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = qualify(args, time.monotonic() if started is None else started)
    except ForetuneError as error:
        print(f"error: {plain(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print(f"interrupted; what was finished is in {args.out}", file=sys.stderr)
        return 130
    print_line(f"{report.model}: {report.verdict}; {report.selftest}; see {args.out / 'report.md'}")
    print_line("; ".join(f"{family}: {verdict}" for family, verdict, *_ in report.families))
    return 1 if report.verdict == "failed" or not report.selftest.passed else 0


def qualify(args: argparse.Namespace, started: float) -> QualifyingReport:
    """Run the stages in child processes, and save the report whenever there is more to say."""
    imports, folder = args.imports or (), args.out.absolute()
    arguments.import_modules(imports)
    named, dtypes = arguments.parse_ops(args.op), arguments.parse_dtypes(args.dtype)
    device = parse_device(args.device)
    backend, ops = require_backend(device), by_importance(named or all_ops())
    report = QualifyingReport(folder, backend.identify(device), backend.compiler(), args.budget, ops)
    path = check_can_save(folder, report.model)
    update_file(path, lambda: None if path.exists() else render_config_file(ConfigFile(path, report.model)))
    # The benchmarks then find this run's entries first.
    os.environ["FORETUNE_CONFIG_DIR"] = str(folder)

    options = ["--out", str(folder), *(f"--import={name}" for name in imports)]
    tuning = tuning_jobs(ops, dtypes, device, options)
    benchmarks = bench_jobs([op.name for op in named], dtypes if args.dtype else (), device, imports)
    report.tuning = {job.name: JobProgress() for job in tuning}
    report.benchmarks = {job.name: JobProgress() for job in benchmarks}

    now = time.monotonic()
    span = started + args.budget - _RESERVE_SECONDS - now
    stages = {
        "selftest": selftest(report.selftest, ops, dtypes, device, imports, now + span * _SELFTEST_ENDS),
        "compile": _compile(compiling_jobs(ops, dtypes, device), device, imports, now + span * _COMPILING_ENDS),
        "tune": _follow(tuning, report.tuning, imports, now + span * _TUNING_ENDS),
        "bench": _follow(benchmarks, report.benchmarks, imports, now + span),
    }
    try:
        for name, stage in stages.items():
            report.save(time.monotonic() - started)
            with contextlib.closing(stage):
                for line in stage:
                    print(f"[{time.monotonic() - started:4.0f} s] {name} {plain(line)}", file=sys.stderr)
                    report.save(time.monotonic() - started)
    finally:
        report.save(time.monotonic() - started)
    return report


def _compile(
    jobs: Sequence[ChildJob], device: torch.device, imports: Sequence[str], deadline: float
) -> Generator[str, None, None]:
    # No part of the verdict: tuning compiles whatever is left, and reports whatever fails.
    for job, finding in run_jobs(jobs, imports, processes_for(device), deadline) if jobs else ():
        if isinstance(finding, Ended):
            yield f"{job.name}: {finding.status}"


def _follow(
    jobs: Sequence[ChildJob], progress: dict[str, JobProgress], imports: Sequence[str], deadline: float
) -> Generator[str, None, None]:
    for job, finding in run_jobs(jobs, imports, deadline=deadline):
        state = progress[job.name]
        if isinstance(finding, Row):
            state.status = "unfinished"
            state.rows.append(finding)
        elif isinstance(finding, Ended):
            state.status, state.cause = finding
            yield f"{job.name}: {finding.status} {finding.cause}".strip()
