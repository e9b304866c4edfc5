"""What a run tells its user: a line on stderr as each task ends, and then the results on stdout."""

import contextlib
import functools
import math
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from foretune.autotune.failures import Failure
from foretune.autotune.review.figures import ENTRY_HEADERS, RULE_HEADERS, entry_row, format_config, ratio, rule_row
from foretune.autotune.session import budget
from foretune.autotune.session.task import TuningOutcome, outcome_fields
from foretune.autotune.session.workload import Recorded, print_workload, workload_fields
from foretune.autotune.tables import counted, print_json, print_line, print_table, say
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import read_config_file
from foretune.kernels.configs.fields import kind_fields, problem_fields
from foretune.kernels.configs.rule import SizeRule, rule_fields
from foretune.kernels.errors import FileError
from foretune.kernels.folders import config_folders
from foretune.kernels.problem import Kind, Problem

# A rival might be this much faster than the winner, for all that the samples can tell.
_TOO_NOISY = 0.10
_TOO_CROWDED = 0.25
_KERNEL_HEADERS = ("kernel", "problems", "vs default", "rejected configs", "not tuned")

say_once = functools.cache(say)


class Progress:
    """Says how each task ended. `resumed` counts the problems that an interrupted run has finished."""

    def __init__(self, deadline: float, resumed: int) -> None:
        self._deadline, self._warnings, self._done = deadline, {""}, resumed
        if resumed:
            say(f"resuming an interrupted run: {resumed} done")

    def show(self, outcome: TuningOutcome, total: int | None = None) -> None:
        """`total` is how many tasks are known so far. A device's warning is said only once."""
        if outcome.warning not in self._warnings:
            self._warnings.add(outcome.warning)
            say(f"warning: {outcome.warning}")
        self._done += 1
        line = f"[{self._done}{f'/{total}' if total else ''}] {outcome.problem}: {_status(outcome)}"
        if outcome.entry:
            line += f", {format_config(outcome.entry.config)}, {_gain([outcome])} vs default"
        if outcome.trials:
            line += f" ({counted(outcome.trials, 'config')} in {outcome.seconds:.1f} s)"
        say(line + (f" ({max(self._deadline - budget.now(), 0):.0f} s left)" if self._deadline < math.inf else ""))


@dataclass
class Results:
    """What a run came to for one device model. `untuned`, `coarse` and `unlearned` are what a budget has left."""

    model: DeviceModel
    path: Path
    outcomes: Sequence[TuningOutcome]
    rules: Sequence[SizeRule] = ()
    comparisons: Sequence[TuningOutcome] = ()
    untuned: Sequence[Problem] = ()
    coarse: Sequence[Problem] = ()
    unlearned: Sequence[Kind] = ()
    errors: list[str] = field(default_factory=list)

    @property
    def tuned(self) -> list[TuningOutcome]:
        return [outcome for outcome in self.outcomes if outcome.entry]

    @property
    def is_unfinished(self) -> bool:
        return bool(self.untuned or self.coarse or self.unlearned)


def report(
    files: Sequence[Results],
    errors: Sequence[str],
    as_json: bool,
    by_kernel: bool = False,
    recorded: Recorded | None = None,
) -> bool:
    """Print the results, what the `recorded` calls gain, and any advice. False if anything failed."""
    gains = [workload_fields(recorded, each.model, each.path) if recorded and recorded.calls else {} for each in files]
    if as_json:
        print_json({"files": [*map(_file_fields, files, gains)]})
    errors = list(errors)
    for results, gain in zip(files, gains, strict=True):
        if not as_json:
            _print_tables(results, by_kernel)
            if gain:
                print_workload(gain)
        sys.stdout.flush()
        notes = dict.fromkeys(f"note: {each.problem.op}: {each.remark}" for each in results.tuned if each.remark)
        for line in (*notes, *(f"warning: {warning}" for warning in _warnings(results)), *_what_is_left(results)):
            say(line)
        errors += [*_failures(results.outcomes), *results.errors]
    for error in errors:
        say(f"error: {error}")
    return not errors


def _file_fields(results: Results, gain: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "device": asdict(results.model),
        "path": str(results.path),
        "results": [*map(outcome_fields, results.outcomes)],
        **({"workload": gain} if gain else {}),
        "rules": [*map(rule_fields, results.rules)],
        "left": {
            "untuned": [*map(problem_fields, results.untuned)],
            "coarse": [*map(problem_fields, results.coarse)],
            "rules": [*map(kind_fields, results.unlearned)],
        },
    }


def _print_tables(results: Results, by_kernel: bool) -> None:
    tuned, path, title = results.tuned, results.path, str(results.model)
    if by_kernel:
        kernels: dict[str, list[TuningOutcome]] = defaultdict(list)
        for outcome in results.outcomes:
            kernels[outcome.problem.op].append(outcome)
        print_table(_KERNEL_HEADERS, [_kernel_row(*pair) for pair in kernels.items()], title)
    elif rows := [[*entry_row(each.entry), _status(each)] for each in tuned if each.entry]:
        print_table((*ENTRY_HEADERS, "entry"), rows, title)
    if results.rules and not by_kernel:
        print_table(RULE_HEADERS, [*map(rule_row, results.rules)], "rules for other sizes")
    if results.rules or any(outcome.status != "kept" for outcome in tuned):
        print_line(f"saved in {path}")
    elif tuned or (not results.outcomes and not results.is_unfinished and path.exists()):
        print_line(f"{'every entry held its own' if tuned else 'nothing is missing'} in {path}")


def _kernel_row(name: str, outcomes: Sequence[TuningOutcome]) -> list[object]:
    rejected = sum(failure.kind != "dropped" for outcome in outcomes for _, failure in outcome.failures)
    return [name, len(outcomes), _gain(outcomes), rejected, sum(outcome.entry is None for outcome in outcomes)]


def _status(outcome: TuningOutcome) -> str:
    return outcome.status + (", coarse" if outcome.entry and outcome.entry.is_coarse else "")


def _gain(outcomes: Sequence[TuningOutcome]) -> str:
    gains = [gain for o in outcomes if o.entry and (gain := ratio(o.entry.default_us, o.entry.time_us))]
    return f"{geometric_mean(gains):.2f}x" if gains else "-"


def _what_is_left(results: Results) -> Iterator[str]:
    if not results.is_unfinished:
        return
    if results.tuned or results.rules:
        yield "the budget is spent, and the same command goes on from here"
    else:
        yield "the budget is spent, and nothing was finished; give a larger one"
    parts = {
        "not tuned": results.untuned,
        "tuned only coarsely": results.coarse,
        "rules not learned": results.unlearned,
    }
    for title, kinds in parts.items():
        if ops := Counter(kind.op for kind in kinds):
            yield f"  {title} ({ops.total()}): {', '.join(f'{op} ({number})' for op, number in ops.items())}"
    reached = {problem.op for problem in (*results.coarse, *(outcome.problem for outcome in results.tuned))}
    if untouched := {problem.op for problem in results.untuned} - reached:
        yield f"  ops that this run didn't reach: {', '.join(sorted(untouched))}"


def _failures(outcomes: Sequence[TuningOutcome]) -> Iterator[str]:
    """One line for each cause. Causes that differ only in their figures are one."""
    alike: dict[str, list[TuningOutcome]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.status == "failed":
            alike[re.sub(r"[0-9][0-9.,]*", "0", outcome.cause)].append(outcome)
    for first, *others in alike.values():
        subject = f"{first.problem} and {len(others)} more were" if others else f"{first.problem} was"
        yield f"{subject} not tuned: {first.cause}"


def _warnings(results: Results) -> Iterator[str]:
    yield from _rejections([*results.outcomes, *results.comparisons])
    # One warning that the device was busy is enough, and a size may have been compared more than once.
    compared = {outcome.problem: outcome for outcome in results.comparisons}.values()
    yield from [*noise_warnings(results.tuned)] or noise_warnings(compared)
    if failed := [outcome for outcome in compared if outcome.cause]:
        more = f" and {len(failed) - 1} more are" if failed[1:] else " is"
        yield f"{failed[0].problem}{more} left out of the rule for other sizes: {failed[0].cause}"
    yield from _shadows(results.path, results.tuned)


def _rejections(outcomes: Sequence[TuningOutcome]) -> Iterator[str]:
    """A line for each kernel and kind of failure, with every output that an exemption would have to name."""
    alike: dict[tuple[str, str], dict[str, Failure]] = defaultdict(dict)
    for outcome in outcomes:
        for config, failure in outcome.failures:
            if failure.kind != "dropped":  # That is routine.
                case = f"{format_config(config)} at {outcome.problem.types}"
                alike[outcome.problem.op, failure.kind].setdefault(f"{case} {outcome.problem.sizes}", failure)
    for (op, kind), cases in alike.items():
        case, first = next(iter(cases.items()))
        cause = first.cause.partition("; if the layout")[0]
        line = f"{op}: {counted(len(cases), 'config')} rejected ({kind}), such as {case}: {cause}"
        if flags := dict.fromkeys(re.findall(r"--exempt \S+", " ".join(each.cause for each in cases.values()))):
            line += f"; if the layout of that output depends on the config, give {' '.join(flags)}"
        yield line


def noise_warnings(outcomes: Collection[TuningOutcome]) -> Iterator[str]:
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
