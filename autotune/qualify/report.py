"""The files that say what a qualifying run has found."""

import csv
import io
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from foretune.autotune.benchmarks.results import Row, row_table, title
from foretune.autotune.benchmarks.suites.ops import fills_a_gpu
from foretune.autotune.qualify.plan import Step
from foretune.autotune.qualify.progress import SIGNATURE, Found, Progress, item_of
from foretune.autotune.tables import markdown_table, markdown_text
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.ops.activations import ACTIVATIONS

ITEMS = ("selftest", "tuning", "bandwidth", "space", "program")
REHEARSAL = "A rehearsal on a stand-in for a GPU, at small sizes. No figure here is a measurement."
_SHARE_OF_COPY = 0.95

Jobs = dict[str, Found]


def save(progress: Progress, rounds: Sequence[Sequence[Step]], **facts: object) -> Found:
    """Replace each file in one step, so that whenever the run is killed they are whole. Returns the report."""
    names = [[job.name for step in steps for job in step.jobs] for steps in rounds]
    # Compiling counts for nothing: tuning compiles whatever is left, and the next run may find another cache.
    kept = {name: job for name, job in progress.jobs.items() if item_of(name) != "compiling"}
    by_item: dict[str, Jobs] = {item: {} for item in ITEMS}
    for name in (name for own in names for name in own if item_of(name) in ITEMS):
        by_item[item_of(name)][name] = kept.get(name, {"status": "not started"})
    jobs = {name: job for own in by_item.values() for name, job in own.items()}
    items = {item: _status(item, own, names[0]) for item, own in by_item.items()}
    checks, program = by_item["selftest"].values(), next(iter(by_item["program"].values()), {})
    # A case's row is the one with `torch.compile`, unless only the other is up to date.
    measured = sorted(by_item["bandwidth"].values(), key=lambda job: job["status"] == "done")
    bandwidths = list({title(job["row"]): job["row"] for job in measured if "row" in job}.values())
    is_complete = all(job["status"] == "done" for job in jobs.values())
    config_file = progress.data_folder / progress.bench.model.file_name
    space_file = _save_space(config_file, list(by_item["space"].values())) if items["space"] == "done" else None
    facts = {
        "verdict": "failed" if "failed" in items.values() else "passed" if is_complete else "incomplete",
        "checks_passed": sum(sum(job.get("passed", {}).values()) for job in checks),
        "config_file": str(config_file.relative_to(progress.folder)),
        "space_file": space_file and str(space_file.relative_to(progress.folder)),
        **facts,
    }
    tables: dict[str, list[Row]] = {
        "goals": _goals(progress, bandwidths, program),
        "items": [{"item": item, "status": items[item], "jobs": _counts(own)} for item, own in by_item.items()],
        "families": list(_families(progress, by_item["selftest"])),
        "failed and skipped checks": [row for job in checks for row in job.get("failed", []) + job.get("skipped", [])],
        "trouble": [
            {"job": name, "status": job["status"], "cause": job["cause"]}
            for name, job in jobs.items()
            if job.get("cause") or job["status"] not in ("done", "not started")
        ],
        "bandwidth": [row | {"config_from": row["source"]} for row in bandwidths],
        "program": program.get("rows", []),
    }
    caveat = " (rehearsed, not measured)" * progress.is_rehearsal
    page = [f"# {markdown_text(progress.bench.model)}{caveat}", *[f"**{REHEARSAL}**"] * progress.is_rehearsal]
    page += (f"## {name.capitalize()}{caveat}\n\n{markdown_table(*row_table(t))}" for name, t in tables.items() if t)
    page += (f"## The run{caveat}", markdown_table(("fact", "value"), (facts | progress.conditions).items()), SIGNATURE)
    report = {**facts, **tables, "conditions": progress.conditions, "jobs": kept, "note": SIGNATURE}
    update_file(progress.folder / "report.json", f"{json.dumps(report, indent=2)}\n".encode)
    update_file(progress.folder / "report.md", ("\n\n".join(page) + "\n").encode)
    return report


def _status(item: str, jobs: Jobs, first_round: Sequence[str]) -> str:
    """An item is `done` once its jobs of the first round are, and none has failed."""
    is_done = all(jobs[name]["status"] == "done" for name in first_round if name in jobs)
    has_no_times = item == "space" and is_done and not any("time_ms" in job for job in jobs.values())
    if has_no_times or any(job["status"] == "failed" for job in jobs.values()):
        return "failed"
    return "not applicable" if not jobs else "done" if is_done else "incomplete"


def _counts(jobs: Jobs) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(job["status"] for job in jobs.values()).items())


def _families(progress: Progress, checks: Jobs) -> Iterator[Row]:
    """A family's ops share their kernels' templates, so one op that passes every check speaks for the templates."""
    for family in sorted({op.family for op in progress.bench.ops}):
        ops = [op.name for op in progress.bench.ops if op.family == family]
        statuses = [{job["status"] for name, job in checks.items() if name.split()[1] == op} for op in ops]
        passed = statuses.count({"done"})
        verdict = "failed" if "failed" in set().union(*statuses) else "passed" if passed else "incomplete"
        yield {"family": family, "verdict": verdict, "ops_passed": passed, "ops": len(ops)}


def _goals(progress: Progress, bandwidths: Sequence[Row], program: Found) -> list[Row]:
    unknown = {"figure": "-", "verdict": "not measured" if progress.is_gpu else "not applicable"}
    copy = {"goal": f"Activations at 64M elements reach {_SHARE_OF_COPY:.0%} of a copy's bandwidth", **unknown}
    step = {"goal": "A step is no slower than with Triton's autotuner", **unknown}
    is_real = progress.is_gpu and not progress.is_rehearsal
    if is_real and (large := [row for row in bandwidths if row["op"] in ACTIVATIONS and fills_a_gpu(row)]):
        worst = min(large, key=lambda row: row["of_copy"])
        copy["figure"] = f"the lowest of {len(large)} is {worst['of_copy']:.1%}, for {title(worst)}"
        copy["verdict"] = "met" if worst["of_copy"] >= _SHARE_OF_COPY else "missed"
    if is_real and "vs_triton" in program:
        step["figure"] = f"{program['vs_triton']:.3f}x as fast, with {program['noise']:.1%} of noise"
        step["verdict"] = "missed" if program["is_slower"] else "met"
    return [copy, step]


def _save_space(config_file: Path, rows: Sequence[Found]) -> Path:
    """Only for a whole space, since a reader takes a config with no row for invalid. No file is ever replaced."""
    knobs, times = list(dict.fromkeys(knob for row in rows for knob in row["config"])), ["time_ms", "stdev_ms"]
    writer = csv.DictWriter(text := io.StringIO(), knobs + times, lineterminator="\n")
    writer.writeheader()
    writer.writerows(row["config"] | {name: f"{row[name]:.6g}" for name in times if name in row} for row in rows)
    stem, content = "-".join([config_file.stem, *rows[0]["problem"].split(), "space"]), text.getvalue().encode()
    paths = (config_file.with_name(f"{stem}{f'-{n}' * (n > 1)}.csv") for n in itertools.count(1))
    path = next(p for p in paths if not os.path.lexists(p) or (p.is_file() and p.read_bytes() == content))
    update_file(path, lambda: None if path.exists() else content)
    return path
