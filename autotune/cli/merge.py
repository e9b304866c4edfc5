"""`foretune merge`."""

import argparse
import json
from pathlib import Path

from foretune.autotune.arguments import add_options, import_modules
from foretune.autotune.review.figures import format_time, format_winner, problem_columns, time_in_force
from foretune.autotune.review.files import expand, read_configs, warn_of, warn_of_typos
from foretune.autotune.review.merge import Merged, merge_into
from foretune.autotune.tables import print_line, print_table
from foretune.kernels.configs.entry import entry_fields
from foretune.kernels.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="FILE", nargs="+", type=Path, help="config files, or folders of them")
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        required=True,
        help="where to save; a file already there takes part",
    )
    add_options(parser, "import", "json")


def run(args: argparse.Namespace) -> int:
    import_modules(args.imports)
    files = read_configs(expand(args.paths))
    if not files:
        raise UsageError("there is no config file among the paths, so there is nothing to merge")
    merged = merge_into(args.out, files)
    warn_of_typos(files)
    warn_of((*merged.file.faults, *merged.file.rule_faults), "this line is kept as it is")
    if args.json:
        conflicts = [
            {"kept": entry_fields(kept), "dropped": list(map(entry_fields, dropped))}
            for kept, *dropped in merged.conflicts.values()
        ]
        result = {"path": str(merged.file.path), "entries": len(merged.file.entries), "conflicts": conflicts}
        print(json.dumps(result, indent=2))
    else:
        _print_merged(merged)
    return 0


def _print_merged(merged: Merged) -> None:
    rows = [
        [
            *problem_columns(problem),
            "dropped" if rank else "kept",
            format_winner(entry),
            format_time(time_in_force(entry)),
            entry.compiler or "-",
        ]
        for problem, ranked in merged.conflicts.items()
        for rank, entry in enumerate(ranked)
    ]
    if rows:
        print_table(("op", "dtype", "shape", "fate", "winner", "us", "compiler"), rows)
    print_line(f"{merged.file.path}: {len(merged.file.entries)} entries, {len(merged.conflicts)} in conflict")
