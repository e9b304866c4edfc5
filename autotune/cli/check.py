"""`foretune check`."""

import argparse
import contextlib
import json
import os
import sys
from itertools import groupby
from pathlib import Path

from foretune.autotune.arguments import add_options, import_modules
from foretune.autotune.review.check import Checker
from foretune.autotune.review.files import expand
from foretune.autotune.tables import plain, print_line
from foretune.kernels.configs.fields import problem_fields
from foretune.kernels.errors import FileError, UsageError
from foretune.kernels.folders import own_folders, warn_of_lost_folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", metavar="PATH", nargs="*", type=Path, help="files or folders (default: your config folders)"
    )
    parser.add_argument(
        "--workload", metavar="FILE", type=Path, action="append", help="also fail where this isn't covered"
    )
    parser.add_argument(
        "--measure",
        action="store_true",
        help="time the entries here; fail if one loses to the default or torch",
    )
    add_options(parser, "op", "dtype", "shape", "device", "import", "json")


def run(args: argparse.Namespace) -> int:
    if not args.measure and (args.op or args.dtype or args.shape or args.device):
        raise UsageError("--op, --dtype, --shape and --device say what to measure; add --measure")
    checker = Checker(imports=args.imports or ())
    import_modules(checker.imports)
    if not args.paths:
        warn_of_lost_folders()
    places = args.paths or own_folders()
    paths = expand(places if args.paths else filter(os.path.isdir, places))
    if not paths:
        raise FileError(f"there is no file to check in {plain(', '.join(map(str, places)))}")
    for path in paths:
        checker.check_file(path, in_folder=path not in args.paths)
    for workload in expand(args.workload or ()):
        checker.check_coverage(workload)
    if args.measure:
        # Only now, since it loads the tuner.
        from foretune.autotune.run.audit import measure_files
        from foretune.autotune.selection import Selection

        with contextlib.redirect_stdout(sys.stderr):
            measure_files(checker, Selection.parse(args.op, args.dtype, args.shape), args.device)
    for note in checker.notes:
        print(f"warning: {plain(note)}", file=sys.stderr)
    if args.json:
        _print_json(checker, paths)
    else:
        _print_findings(checker, paths)
    return 1 if checker.findings else 0


def _print_findings(checker: Checker, paths: list[Path]) -> None:
    for mend, findings in groupby(checker.findings, lambda finding: finding.mend):
        for finding in findings:
            print_line(finding.message)
        print_line(f"  to mend: {mend}")
    counts = f"entries checked: {checker.entries_checked}"
    counts += f", measured: {checker.entries_measured}" * bool(checker.entries_measured)
    print_line(f"files: {len(paths)}, {counts}, faults: {len(checker.findings)}")


def _print_json(checker: Checker, paths: list[Path]) -> None:
    faults = [
        {**vars(finding), "problem": finding.problem and problem_fields(finding.problem)}
        for finding in checker.findings
    ]
    result = {
        "files": paths,
        "entries_checked": checker.entries_checked,
        "entries_measured": checker.entries_measured,
        "faults": faults,
        "warnings": checker.notes,
    }
    print(json.dumps(result, indent=2, default=str))
