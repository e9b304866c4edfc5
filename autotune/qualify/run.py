"""Check, tune and measure a device inside a time budget, and leave its config file and a report."""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import foretune
from foretune.autotune import arguments
from foretune.autotune.processes.jobs import ChildJob, Ended, run_jobs
from foretune.autotune.qualify import report
from foretune.autotune.qualify.findings import Findings
from foretune.autotune.qualify.place import Place
from foretune.autotune.qualify.plan import Plan, Step, item_of
from foretune.autotune.selftest.run import processes_for
from foretune.autotune.tables import plain, print_line
from foretune.kernels.backends import parse_device
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.configs.config_file import ConfigFile, check_can_save, render_config_file
from foretune.kernels.errors import ForetuneError, UsageError
from foretune.kernels.ops import all_ops

_DTYPES = (torch.bfloat16, torch.float32, torch.float16)
# For stopping the last process, writing the report and leaving Python, on a busy machine too.
_RESERVE_SECONDS = 5.0
_SAVING_SECONDS = 2.0
# A step that hangs costs this many times its estimate, or this share of a longer budget, and no more.
_MOST_ESTIMATES, _MOST_SHARE = 2.5, 0.25


def main(program: Path, argv: Sequence[str] | None = None, started: float | None = None) -> int:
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
            findings = qualify(args, Path(scratch), time.monotonic() if started is None else started)
    except ForetuneError as error:
        print(f"error: {plain(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print(f"interrupted; what was finished is in {args.out}", file=sys.stderr)
        return 130
    if findings.place.is_rehearsal:
        print_line(report.REHEARSAL)
    print_line(f"{findings.place.model}: {findings.verdict}; {findings.selftest}; see {args.out / 'report.md'}")
    print_line("; ".join(f"{family}: {verdict}" for family, verdict, *_ in findings.families))
    print_line("; ".join(f"{item}: {findings.status_of(item)}" for item in report.ITEMS))
    for goal, figure, verdict in report.goals(findings):
        print_line(f"{goal}: {verdict}" + f" ({figure})" * (figure != "-"))
    return 1 if findings.verdict == "failed" or not findings.selftest.passed else 0


def qualify(args: argparse.Namespace, scratch: Path, started: float) -> Findings:
    """Run the rounds in child processes, and save the report as there is more to say."""
    imports = args.imports or ()
    arguments.import_modules(imports)
    modules = (sys.modules[arguments.locate_module(name)[1]] for name in imports)
    imported = sorted(Path(module.__file__) for module in modules if module.__file__)
    ops = arguments.parse_ops(args.op) or all_ops()
    dtypes = arguments.parse_dtypes(args.dtype) if args.dtype else _DTYPES
    if args.program.suffix != ".py" or not args.program.is_file():
        raise UsageError(f"--program {args.program} is no Python file; give one that defines make_step()")
    place = Place(parse_device(args.device), args.out.absolute(), imported)
    path = check_can_save(place.data_folder, place.model)
    _prepare_environment(place)
    rounds = Plan(place, ops, dtypes, args.program.absolute(), scratch, imports).rounds()
    findings, end = Findings(place, ops, rounds), started + args.budget - _RESERVE_SECONDS
    update_file(path, lambda: None if path.exists() else render_config_file(ConfigFile(path, place.model)))
    findings.outdate()

    def save() -> float:
        report.save(findings, args.budget, time.monotonic() - started)
        return time.monotonic()

    try:
        saved = save()
        for steps in rounds:
            # What a round's steps left undone gets a second try, before the next round has the rest of the time.
            for share in (1, 0.5):
                now = time.monotonic()
                for name in _run_round(steps, findings, imports, now + share * (end - now)):
                    job = findings.jobs[name]
                    line = f"[{time.monotonic() - started:4.0f} s] {name}: {job.status} {job.cause}"
                    if item_of(name) not in ("compiling", "space") or job.cause:  # Those are hundreds.
                        print(plain(line.strip()), file=sys.stderr)
                    saved = save() if time.monotonic() > saved + _SAVING_SECONDS else saved
    finally:
        save()
    return findings


def _prepare_environment(place: Place) -> None:
    os.environ["FORETUNE_CONFIG_DIR"] = str(place.data_folder)
    # `foretune run` and the program must find a Foretune that isn't installed.
    folders = [str(Path(foretune.__file__).parent.parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # Each rival is a kernel or two, and a pool of compilers would still be starting during the timings.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def _run_round(steps: Sequence[Step], findings: Findings, imports: Sequence[str], end: float) -> Iterator[str]:
    """Run what is due, a step at a time, so that nothing disturbs a timing. Yields the name of each job that ends."""
    place, names = findings.place, [job.name for step in steps for job in step.jobs]
    needs_compiling = any(findings.is_due(name) for name in names if item_of(name) in ("tuning", "space"))

    def due(step: Step) -> list[ChildJob]:
        jobs = (job for job in step.jobs if needs_compiling or item_of(job.name) != "compiling")
        return [job for job in jobs if findings.is_due(job.name)]

    for number, step in enumerate(steps):
        now = time.monotonic()
        if not due(step) or (left := end - now) <= 0:
            continue
        # Tuning may make the bandwidths due again.
        reopened = ("bandwidth",) * any(item_of(job.name) == "tuning" for job in step.jobs)
        coming = [each for each in steps[number:] if due(each) or any(item_of(j.name) in reopened for j in each.jobs)]
        share = step.seconds / sum(each.seconds for each in coming)
        deadline = now + min(share * left, max(_MOST_ESTIMATES * step.seconds, _MOST_SHARE * left))
        jobs = [_told(job, deadline) for job in due(step)]
        processes = processes_for(place.device) if step.parallel else 1
        with contextlib.closing(run_jobs(jobs, imports, processes, deadline)) as arrivals:
            for job, finding in arrivals:
                findings.add(job.name, finding)
                if isinstance(finding, Ended) and findings.jobs[job.name].status != "not started":
                    yield job.name
        findings.outdate()


def _told(job: ChildJob, deadline: float) -> ChildJob:
    """The tuner plans its work by the deadline. Other jobs are only stopped at it."""
    run: Callable[..., Iterable[object]] = job.run
    return replace(job, run=partial(run, deadline)) if item_of(job.name) == "tuning" else job
