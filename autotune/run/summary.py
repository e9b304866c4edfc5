"""What a run tells its user: progress on stderr, then the results on stdout."""

import contextlib
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from foretune.autotune.review.figures import ENTRY_HEADERS, RULE_HEADERS, entry_row, format_config, rule_row
from foretune.autotune.run import budget
from foretune.autotune.run.agenda import Left
from foretune.autotune.run.scheduler import TuningRun
from foretune.autotune.run.task import TuningOutcome
from foretune.autotune.run.workload_report import print_workload, workload_fields
from foretune.autotune.tables import plain, print_line, print_table
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.configs.entry import Entry, entry_fields
from foretune.kernels.configs.fields import kind_fields, problem_fields
from foretune.kernels.configs.rule import rule_fields
from foretune.kernels.errors import FileError
from foretune.kernels.folders import config_folders
from foretune.kernels.problem import Problem

# A rival might be this much faster than the winner, for all that the samples can tell.
_TOO_NOISY = 0.10
_TOO_CROWDED = 0.25


def say(text: object) -> None:
    """Print one line to stderr."""
    print(plain(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(run: TuningRun) -> Iterator[Callable[[TuningOutcome], None]]:
    """A bar on a terminal, and a line for each job in a log. The total grows as the run finds more to do."""
    # Only here, since importing it draws from Python's global generator, and a program that is tuned imports `say`.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    def describe(outcome: TuningOutcome) -> str:
        coarse = ", coarse" if outcome.entry and outcome.entry.is_coarse else ""
        left = f" ({max(run.deadline - budget.now(), 0):.0f} s left)" if run.deadline < math.inf else ""
        return f"{outcome.problem}: {outcome.status}{coarse}{left}"

    if not sys.stderr.isatty():
        done = count(1)
        yield lambda outcome: say(f"[{next(done)}/{run.total}] {describe(outcome)}")
        return
    label = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), label
    # A thread that redraws the bar would compete with the kernels being timed.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=run.total)
        yield lambda outcome: bar.update(
            task, advance=1, total=run.total, description=plain(describe(outcome)), refresh=True
        )


def report(run: TuningRun, as_json: bool, calls: Mapping[Problem, int] | None = None) -> None:
    """Print the results, what a workload's `calls` gain by them, and then whatever the user should know."""
    gains = {model: workload_fields(calls, run.files[model].path) for model in run.outcomes} if calls else {}
    if as_json:
        files = [
            {
                "device": asdict(model),
                "path": str(run.files[model].path),
                "results": [*map(outcome_fields, outcomes)],
                **({"workload": gains[model]} if gains else {}),
                "rules": [*map(rule_fields, run.files[model].learner.learned.values())],
                "left": _left_fields(run.agendas[model].left()),
            }
            for model, outcomes in run.outcomes.items()
        ]
        print(json.dumps({"files": files}, indent=2))
    for model, outcomes in run.outcomes.items():
        path, tuned = run.files[model].path, [outcome for outcome in outcomes if outcome.entry]
        left, rules = run.agendas[model].left(), run.files[model].learner.learned.values()
        if not as_json:
            if tuned:
                rows = [
                    [*entry_row(o.entry, o.bytes_moved), o.status + ", coarse" * o.entry.is_coarse]
                    for o in tuned
                    if o.entry
                ]
                print_table((*ENTRY_HEADERS, "entry"), rows, title=str(model))
            if rules:
                print_table(RULE_HEADERS, list(map(rule_row, rules)), title="rules for other sizes")
            if rules or any(outcome.status != "kept" for outcome in tuned):
                print_line(f"saved in {path}")
            elif tuned or (not outcomes and not left and path.exists()):
                print_line(f"{'every entry held its own' if tuned else 'nothing is missing'} in {path}")
            if gains:
                print_workload(gains[model])
        sys.stdout.flush()
        for line in (
            *advice_on(path, outcomes),
            *_comparison_warnings(run.agendas[model].comparisons, outcomes),
            *what_is_left(left, [outcome.problem for outcome in tuned], bool(tuned or rules)),
        ):
            say(line)


def _comparison_warnings(compared: Sequence[TuningOutcome], searched: Sequence[TuningOutcome]) -> Iterator[str]:
    told = {outcome.problem: outcome.failures for outcome in searched}
    news = [replace(o, failures=tuple(f for f in o.failures if f not in told.get(o.problem, ()))) for o in compared]
    # One warning that the device was busy is enough, and a size may have been compared more than once.
    busy = (
        ()
        if any(noise_warnings(searched))
        else noise_warnings([*{outcome.problem: outcome for outcome in compared}.values()])
    )
    yield from (f"warning: among other sizes' winners, {line}" for line in (*_rejections(news), *busy))
    if failed := [outcome for outcome in compared if outcome.cause]:
        more = f" and {len(failed) - 1} more are" if failed[1:] else " is"
        yield f"warning: {failed[0].problem}{more} left out of the rule for other sizes: {failed[0].cause}"


def what_is_left(left: Left, tuned: Sequence[Problem], has_gained: bool) -> Iterator[str]:
    if not left:
        return
    if has_gained:
        yield "the budget is spent, and the same command goes on from here"
    else:
        yield "the budget is spent, and nothing was finished; give a larger one"
    untouched = {problem.op for problem in left.untuned} - {problem.op for problem in (*tuned, *left.coarse)}
    parts = {
        "not tuned": Counter(problem.op for problem in left.untuned),
        "tuned only coarsely": Counter(problem.op for problem in left.coarse),
        "rules not learned": Counter(kind.op for kind in left.rules),
    }
    for title, ops in parts.items():
        if ops:
            yield f"  {title} ({ops.total()}): {', '.join(f'{op} ({number})' for op, number in ops.items())}"
    if untouched:
        yield f"  ops that this run didn't reach: {', '.join(sorted(untouched))}"


def _left_fields(left: Left) -> Mapping[str, Any]:
    return {
        "untuned": [problem_fields(problem) for problem in left.untuned],
        "coarse": [problem_fields(problem) for problem in left.coarse],
        "rules": list(map(kind_fields, left.rules)),
    }


def advice_on(path: Path, outcomes: Sequence[TuningOutcome], with_rejections: bool = True) -> Iterator[str]:
    """The notes, warnings and errors that one file's outcomes call for."""
    tuned = [outcome for outcome in outcomes if outcome.entry]
    yield from dict.fromkeys(f"note: {outcome.problem.op}: {outcome.remark}" for outcome in tuned if outcome.remark)
    warnings = *_rejections(tuned if with_rejections else ()), *noise_warnings(tuned), *_shadows(path, tuned)
    yield from (f"warning: {warning}" for warning in warnings)
    yield from (f"error: {error}" for error in _failures(outcomes))


def outcome_fields(outcome: TuningOutcome) -> Mapping[str, Any]:
    return {
        **(
            entry_fields(outcome.entry)
            if outcome.entry
            else {**problem_fields(outcome.problem), "cause": outcome.cause}
        ),
        "status": outcome.status,
        "trials": outcome.trials,
        "failures": [{"config": config, **failure._asdict()} for config, failure in outcome.failures],
    }


def _failures(outcomes: Sequence[TuningOutcome]) -> Iterator[str]:
    """One line for each cause. Causes that differ only in their figures are one."""
    alike: dict[str, list[TuningOutcome]] = {}
    for outcome in outcomes:
        if outcome.status == "failed":
            alike.setdefault(re.sub(r"[0-9][0-9.,]*", "0", outcome.cause), []).append(outcome)
    for first, *others in alike.values():
        subject = f"{first.problem} and {len(others)} more were" if others else f"{first.problem} was"
        yield f"{subject} not tuned: {first.cause}"


def _rejections(outcomes: Sequence[TuningOutcome]) -> Iterator[str]:
    """One line for each kind of failure, with its first case. Being dropped is routine."""
    cases = [(o.problem, config, failure) for o in outcomes for config, failure in o.failures]
    for kind, total in Counter(failure.kind for *_, failure in cases if failure.kind != "dropped").items():
        problem, config, failure = next(case for case in cases if case[2].kind == kind)
        example = f"{problem} with {format_config(Entry(problem, config))}: {failure.cause}"
        yield f"{total} candidate{'s' * (total > 1)} rejected ({kind}), such as {example}"


def noise_warnings(outcomes: Sequence[TuningOutcome]) -> Iterator[str]:
    if noisy := [outcome for outcome in outcomes if outcome.doubt > _TOO_NOISY]:
        worst = max(noisy, key=lambda outcome: outcome.doubt)
        yield (
            f"the device was too noisy to tell the finalists apart in {len(noisy)} of {len(outcomes)} problems "
            f"(for {worst.problem}, by {worst.doubt:.0%}); tune again when it is idle"
        )
    if crowded := [outcome for outcome in outcomes if outcome.crowding > _TOO_CROWDED]:
        yield (
            f"other work held the CPU during {len(crowded)} of {len(outcomes)} problems, such as "
            f"{crowded[0].problem}, so their times and winners may be far off; tune again when it is idle"
        )


def _shadows(path: Path, outcomes: Sequence[TuningOutcome]) -> Iterator[str]:
    """Say if lookup will find other entries than those just saved."""
    folders = [os.path.realpath(folder) for folder in config_folders()]
    own = os.path.realpath(path.parent)
    if outcomes and own not in folders:
        yield f"lookup doesn't search {path.parent}; to use these entries, name it in FORETUNE_CONFIG_DIR"
    for folder in folders[: folders.index(own)] if own in folders else ():
        with contextlib.suppress(FileError):
            first = read_config_file(Path(folder, path.name))
            if hidden := sum(outcome.problem in first.entries for outcome in outcomes):
                yield f"{first.path} comes first in lookup, and shadows {hidden} of these entries"
