"""`foretune selftest`."""

import argparse
from collections import Counter
from dataclasses import asdict

from foretune.autotune import arguments
from foretune.autotune.processes.jobs import Ended, run_jobs
from foretune.autotune.selftest.checks import Outcome
from foretune.autotune.selftest.run import ops_to_check, processes_for, selftest_jobs, tally
from foretune.autotune.tables import print_json, print_line, print_table, say
from foretune.kernels.backends import parse_device, require_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_options(parser, "op", "dtype", "device", "import", "json")


def run(args: argparse.Namespace) -> int:
    arguments.import_modules(args.imports)
    device, outcomes = parse_device(args.device), []
    jobs = selftest_jobs(ops_to_check(args.op, device), arguments.parse_dtypes(args.dtype), device)
    for job, finding in run_jobs(jobs, args.imports or (), processes_for(device)):
        if isinstance(finding, Outcome):
            outcomes.append(finding)
        elif isinstance(finding, Ended):
            op, dtype = job.name.split()[:2]
            if finding.status == "failed":
                outcomes.append(Outcome(op, dtype, "", "the rest", "failed", finding.cause))
            has_failed = any((o.op, o.dtype, o.status) == (op, dtype, "failed") for o in outcomes)
            say(f"{job.name}: {'FAILED' if has_failed else 'ok'}")
    model, counts = require_backend(device).identify(device), Counter(outcome.status for outcome in outcomes)
    if args.json:
        print_json({"device": asdict(model), **tally(outcomes)})
    else:
        if notable := [outcome for outcome in outcomes if outcome.status != "passed"]:
            print_table(Outcome._fields, notable)
        print_line(f"{model}: {counts['passed']} checks passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 0 if counts["passed"] and not counts["failed"] else 1
