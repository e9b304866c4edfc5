"""`foretune report`."""

import argparse
import importlib.util
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foretune.autotune.arguments import matches, split_names
from foretune.autotune.review.files import entries_by_device, expand, read_configs, rules_of, warn_of, warn_of_typos
from foretune.autotune.review.report import DeviceReport, render_report, speed_up, winning_strategy
from foretune.autotune.tables import print_line, print_text
from foretune.kernels.configs.fields import problem_fields
from foretune.kernels.configs.rule import rule_fields
from foretune.kernels.configs.text import located
from foretune.kernels.errors import FileError, UsageError, quote
from foretune.kernels.folders import config_folders, warn_of_lost_folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="*",
        type=Path,
        help="config files or folders (default: lookup's folders)",
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="write pages and charts here (default: print the pages)"
    )
    parser.add_argument("--op", action="append", help="only these kernels; patterns such as 'fla.*' work")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if not args.paths:
        warn_of_lost_folders()
    files = read_configs(expand(args.paths or filter(os.path.isdir, config_folders())))
    warn_of_typos(files)
    if not files:
        raise UsageError("there is no config file to report on; name one, or run `foretune tune` first")
    for file in files:
        warn_of((*file.faults, *file.rule_faults), "this line is left out")
    reports = [
        DeviceReport(model, entries, rules_of(model, files)) for model, entries in entries_by_device(files).items()
    ]
    if patterns := [name for name in split_names(args.op, "op") if name != "all"]:
        reports = [narrowed for report in reports if (narrowed := _narrowed(report, patterns)).entries]
        if not reports:
            raise UsageError(f"--op {quote(','.join(patterns))} matches no entry in these files")
    pages = _write_reports(reports, args.out) if args.out else []
    if args.json:
        print(json.dumps({"devices": list(map(_as_json, reports)), "pages": list(map(str, pages))}, indent=2))
    elif args.out:
        for page in pages:
            print_line(page)
    else:
        print_text("\n".join(render_report(report, {}) for report in reports).rstrip("\n"))
    return 0


def _narrowed(report: DeviceReport, patterns: Sequence[str]) -> DeviceReport:
    ops = {problem.op for problem in report.entries if any(matches(pattern, problem.op) for pattern in patterns)}
    entries = {problem: entry for problem, entry in report.entries.items() if problem.op in ops}
    return DeviceReport(report.device, entries, {key: rule for key, rule in report.rules.items() if key.op in ops})


def _write_reports(reports: Sequence[DeviceReport], folder: Path) -> list[Path]:
    can_draw = importlib.util.find_spec("matplotlib") is not None
    if not can_draw:
        print("The charts are left out: they need `pip install matplotlib`.", file=sys.stderr)
    pages: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for report in reports:
            # The device's file name is safe, whatever its own name holds.
            page = (folder / report.device.file_name).with_suffix(".md")
            if page in pages:
                page = page.with_suffix(f".{len(pages)}.md")
            charts = _write_charts(report, page) if can_draw else {}
            page.write_bytes(render_report(report, charts).encode())
            pages.append(page)
    except OSError as error:
        raise FileError(located(folder, 0, f"the report can't be written: {error.strerror}")) from error
    return pages


def _write_charts(report: DeviceReport, page: Path) -> dict[str, list[str]]:
    from foretune.autotune.review.charts import draw_charts

    names: dict[str, list[str]] = {}
    counts = Counter[str]()
    for topic, images in draw_charts(report).items():
        # A topic may hold a kernel's name, which comes from a file.
        slug = re.sub(r"[^a-z0-9]+", "-", topic.lower())[:80].strip("-")
        for image in images:
            counts[slug] += 1
            path = page.with_suffix(f".{slug}-{counts[slug]}.png")
            path.write_bytes(image)
            names.setdefault(topic, []).append(path.name)
    return names


def _as_json(report: DeviceReport) -> dict[str, Any]:
    entries = [
        {**problem_fields(problem), "winner": winning_strategy(entry), "speed_up": speed_up(entry)}
        for problem, entry in sorted(report.entries.items())
    ]
    coverage = [
        {"op": op, "dtype": dtype, "tuned": tuned, "default_shapes": total}
        for op, dtypes in report.coverage().items()
        for dtype, (tuned, total) in dtypes.items()
    ]
    return {
        "device": asdict(report.device),
        "entries": entries,
        "coverage": coverage,
        "rules": [rule_fields(rule) for _, rule in sorted(report.rules.items())],
    }
