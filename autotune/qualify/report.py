"""The files that say what a qualifying run has found."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from foretune.autotune.benchmarks.cases import FILLS_A_GPU, elements
from foretune.autotune.benchmarks.printing import row_table
from foretune.autotune.benchmarks.results import Row
from foretune.autotune.qualify.findings import Findings
from foretune.autotune.qualify.folder import SIGNATURE, save_new
from foretune.autotune.qualify.plan import item_of
from foretune.autotune.qualify.work import Found
from foretune.autotune.selftest.run import HEADERS
from foretune.autotune.tables import markdown_table, markdown_text
from foretune.kernels.configs.atomic import update_file
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.ops.activations import ACTIVATIONS

ITEMS = ("selftest", "tuning", "bandwidth", "space", "program")
REHEARSAL = "A rehearsal on a stand-in for a GPU, at small sizes. No figure here is a measurement."
_SHARE_OF_COPY = 0.95
_SHOWN_FIGURES = ("time_us", "gb_per_s", "gflop_per_s", "of_copy", "vs_torch", "vs_compiled")


class Goal(NamedTuple):
    goal: str
    figure: str
    verdict: str


def save(findings: Findings, budget: float, seconds: float) -> None:
    """Replace each file in one step, so that whenever the run is killed they are whole."""
    place = findings.place
    config_file, space_file = place.config_file, _save_space(findings)
    facts = {
        "verdict": findings.verdict,
        **place.conditions,
        "budget_s": budget,
        "elapsed_s": round(seconds, 1),
        "config_file": str(config_file.relative_to(place.folder)),
        "entries": len(read_config_file(config_file).entries),
        "space_file": space_file and str(space_file.relative_to(place.folder)),
    }
    # The next run may find another compile cache.
    jobs = {
        name: asdict(job)
        for name, job in findings.jobs.items()
        if job.status != "not started" and item_of(name) != "compiling"
    }
    data = facts | {
        "items": {item: findings.status_of(item) for item in ITEMS},
        "goals": [goal._asdict() for goal in goals(findings)],
        "families": [verdict._asdict() for verdict in findings.families],
        "selftest": findings.selftest.as_json(),
        "jobs": findings.other_jobs | jobs,
        "note": SIGNATURE,
    }
    page = "\n\n".join(_paragraphs(findings, facts))
    update_file(place.folder / "report.json", f"{json.dumps(data, indent=2)}\n".encode)
    update_file(place.folder / "report.md", f"{page}\n\n{SIGNATURE}\n".encode)


def goals(findings: Findings) -> list[Goal]:
    bandwidth = f"Activations at 64M elements reach {_SHARE_OF_COPY:.0%} of a copy's bandwidth"
    step = "A step is no slower than with Triton's autotuner"
    if findings.place.is_rehearsal or not findings.place.is_gpu:
        verdict = "not measured" if findings.place.is_gpu else "not applicable"
        return [Goal(bandwidth, "-", verdict), Goal(step, "-", verdict)]
    return [Goal(bandwidth, *_bandwidth_goal(findings.bandwidths)), Goal(step, *_step_goal(findings.program))]


def _bandwidth_goal(rows: Sequence[Row]) -> tuple[str, str]:
    large = [row for row in rows if row.labels["op"] in ACTIVATIONS and elements(row.labels["shape"]) >= FILLS_A_GPU]
    if not large:
        return "-", "not measured"
    worst = min(large, key=lambda row: row.figures["of_copy"])
    reached = sum(row.figures["of_copy"] >= _SHARE_OF_COPY for row in large)
    figure = f"{reached} of the {len(large)} measured do; the lowest is {worst.figures['of_copy']:.1%}, for {worst}"
    return figure, "met" if reached == len(large) else "missed"


def _step_goal(found: Found) -> tuple[str, str]:
    if "vs_triton" not in found:
        return "-", "not measured"
    figure = f"{found['vs_triton']:.3f}x as fast, with {found['noise']:.1%} of noise"
    return figure, "missed" if found["is_slower"] else "met"


def _save_space(findings: Findings) -> Path | None:
    """To a reader of the file, a config with no row is invalid. So there is no file until all have been timed."""
    beside, rows = findings.place.config_file, findings.space
    if not rows:
        return None
    knobs, times = list(dict.fromkeys(knob for row in rows for knob in row["config"])), ["time_ms", "stdev_ms"]
    writer = csv.DictWriter(text := io.StringIO(), knobs + times, lineterminator="\n")
    writer.writeheader()
    writer.writerows(row["config"] | {name: f"{row[name]:.6g}" for name in times if name in row} for row in rows)
    name = "-".join([beside.stem, *rows[0]["problem"].split(), "space.csv"])
    return save_new(beside.with_name(name), text.getvalue().encode())


def _paragraphs(findings: Findings, facts: dict[str, Any]) -> Iterator[str]:
    place, tally = findings.place, findings.selftest
    caveat = " (rehearsed, not measured)" * place.is_rehearsal
    yield f"# {markdown_text(place.model)}{caveat}"
    if place.is_rehearsal:
        yield f"**{REHEARSAL}**"
    yield markdown_table(Goal._fields, goals(findings))
    yield markdown_table(("item", "status", "jobs done"), [_item_row(findings, item) for item in ITEMS])
    shown = {name: value for name, value in facts.items() if name not in ("device", "rehearsal") and value is not None}
    yield markdown_table(("fact", "value"), shown.items())
    if count := len(findings.other_jobs):
        yield f"`report.json` also has {count} jobs from runs with other options. A run with those options shows them."
    if stopped := [
        (n, job.status, job.cause) for n, job in findings.jobs.items() if job.status not in ("done", "not started")
    ]:
        yield markdown_table(("job", "status", "cause"), stopped)
    yield f"## Selftest\n\n{tally}."
    yield markdown_table(("family", "verdict", "ops that passed every check", "ops"), findings.families)
    if notable := tally.failed + tally.skipped:
        yield markdown_table(HEADERS, notable)
    if rows := findings.bandwidths:
        yield f"## Bandwidth{caveat}"
        yield markdown_table(*row_table(list(map(_shown, rows))))
    if findings.program:
        yield f"## The program{caveat}"
        yield _program_table(findings.program)
    if tried := [job.found for job in findings.of_item("space").values() if job.status == "done"]:
        yield f"## The search space{caveat}"
        failed = [(" ".join(map(str, row["config"].values())), row["failure"]) for row in tried if "failure" in row]
        count = len(findings.of_item("space"))
        yield f"Of the {count} configs of {tried[0]['problem']}, {len(tried)} have been tried and {len(failed)} failed."
        if failed:
            yield markdown_table(("config", "cause"), failed)


def _item_row(findings: Findings, item: str) -> tuple[str, str, str]:
    statuses = [job.status for job in findings.of_item(item).values()]
    return item, findings.status_of(item), f"{statuses.count('done')} of {len(statuses)}"


def _shown(row: Row) -> Row:
    figures = {name: row.figures[name] for name in _SHOWN_FIGURES if name in row.figures}
    return Row({**row.labels, "config from": str(row.details["source"])}, figures)


def _program_table(found: Found) -> str:
    headers = ("configs chosen by", "configs timed", "first step s", "start to first result s", "step ms")
    rows = [
        (
            name.title(),
            side["configs_timed"],
            f"{side['first_step_s']:.2f}",
            f"{side['start_s']:.2f}",
            f"{found['step_ms'][name]:.3f}" if "step_ms" in found else "-",
        )
        for name in ("foretune", "triton")
        if (side := found.get(name))
    ]
    return markdown_table(headers, rows)
