"""`foretune check`."""

import argparse
import contextlib
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from foretune.autotune.arguments import add_options, import_modules
from foretune.autotune.review.check import Checker
from foretune.autotune.review.files import expand
from foretune.autotune.selection import Selection
from foretune.autotune.tables import print_json, print_line, print_warning
from foretune.kernels.configs.fields import problem_fields
from foretune.kernels.errors import FileError, UsageError
from foretune.kernels.folders import own_folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="*", type=Path, help="files or folders (default: your config folders)")
    add("--workload", metavar="FILE", type=Path, action="append", help="also fail where this isn't covered")
    add("--exact", action="store_true", help="fail unless each of its problems has an entry of its own")
    add("--measure", action="store_true", help="time the entries here; fail if one loses to the default or torch")
    add_options(parser, "op", "dtype", "shape", "device", "import", "json")


def run(args: argparse.Namespace) -> int:
    if not args.measure and (args.op or args.dtype or args.shape or args.device):
        raise UsageError("--op, --dtype, --shape and --device say what to measure; add --measure")
    if args.exact and not args.workload:
        raise UsageError("--exact is about the problems of a workload; add --workload FILE")
    checker = Checker(imports=args.imports or ())
    import_modules(checker.imports)
    if not (paths := expand(args.paths, own_folders())):
        raise FileError(f"there is no file to check in {', '.join(map(str, args.paths or own_folders()))}")
    for path in paths:
        checker.check_file(path, in_folder=path not in args.paths)
    if not (workloads := expand(args.workload or ())) and args.workload:
        raise FileError(f"there is no workload file in {', '.join(map(str, args.workload))}")
    for workload in workloads:
        checker.check_coverage(workload, args.exact)
    if args.measure:
        # Only now, since it loads the tuner.
        from foretune.autotune.drivers.listed.audit import measure_files

        with contextlib.redirect_stdout(sys.stderr):
            measure_files(checker, Selection.parse(args.op, args.dtype, args.shape), args.device)
    for note in checker.notes:
        print_warning(note)
    (_print_json if args.json else _print_findings)(checker, paths)
    return 1 if checker.findings else 0


def _print_findings(checker: Checker, paths: list[Path]) -> None:
    for mend, findings in groupby(checker.findings, lambda finding: finding.mend):
        for finding in findings:
            print_line(finding.message)
        print_line(f"  to mend: {mend}")
    for each in checker.coverage:
        print_line(f"{each.workload} on {each.device}: {each.exact} exact, {each.near} near, {each.missing} missing")
    measured = f", measured: {checker.entries_measured}" if checker.entries_measured else ""
    counts = f"entries checked: {checker.entries_checked}{measured}, faults: {len(checker.findings)}"
    print_line(f"files: {len(paths)}, {counts}")


def _print_json(checker: Checker, paths: list[Path]) -> None:
    faults = [vars(each) | {"problem": each.problem and problem_fields(each.problem)} for each in checker.findings]
    counts = {"entries_checked": checker.entries_checked, "entries_measured": checker.entries_measured}
    print_json(
        {
            "files": paths,
            **counts,
            "coverage": [*map(asdict, checker.coverage)],
            "faults": faults,
            "warnings": checker.notes,
        }
    )
