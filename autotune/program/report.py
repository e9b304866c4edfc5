"""What tuning a command tells its user: a line for each problem as it ends, and then a table by kernel."""

import contextlib
import itertools
import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from foretune.autotune.arguments import matches
from foretune.autotune.failures import Failure
from foretune.autotune.program.exemptions import unmatched_exemptions
from foretune.autotune.program.records import Record, identity, parse_record
from foretune.autotune.program.session import Session
from foretune.autotune.review.figures import format_config, ratio
from foretune.autotune.run.agenda import Left
from foretune.autotune.run.output_file import with_outcomes
from foretune.autotune.run.summary import advice_on, outcome_fields, say, what_is_left
from foretune.autotune.run.task import TuningOutcome
from foretune.autotune.tables import print_line, print_table
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile, update_config_file
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import FileError

_SHARE_FOR_SAVING = 0.05
_EXEMPTION = re.compile(r"--exempt \S+")


class Results:
    """The outcomes that the command's processes have recorded, at this start or an earlier one."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._records: dict[str, Record] = {}
        self._results: dict[str, Record] = {}
        self._earlier: set[str] = set()
        self._save_at = 0.0
        self._read()
        self._earlier, self._saved = set(self._records), session.saved_keys()
        if done := sum(result.outcome.entry is not None for result in self._results.values()):
            say(f"resuming an interrupted run: {done} done")
        self._numbers = itertools.count(done + 1)

    @property
    def longest_s(self) -> float:
        return max((result.seconds for result in self._results.values()), default=0.0)

    def forget_failures(self) -> None:
        """Have the next start try those problems again, as memory may be free by then."""
        for key in [key for key, record in self._records.items() if record.outcome.entry is None]:
            self._session.forget_outcome(key)
            self._saved.discard(key)
            self._earlier.discard(key)
            del self._records[key]
        self._choose_results()

    def show_progress(self) -> None:
        for _, outcome, seconds, _ in self._read():
            found = f"{format_config(outcome.entry)}, {_gain([outcome])}" if outcome.entry else "not tuned"
            say(f"[{next(self._numbers)}] {outcome.problem}: {found} ({outcome.trials} configs in {seconds:.1f} s)")
        if time.monotonic() >= self._save_at:
            with contextlib.suppress(FileError):  # The last save reports it.
                self.save()

    def save(self) -> None:
        """Write the new outcomes to the config files. The longer that takes, the later it is done again."""
        started = time.monotonic()
        if unsaved := [key for key in self._records if key not in self._saved]:
            self._saved |= self._session.saved_keys()  # The same command may be running on another node.
        try:
            for model in {self._records[key].model for key in unsaved}:
                keys = [key for key in unsaved if self._records[key].model == model and key not in self._saved]
                if any(self._records[key].outcome.entry or self._records[key].outcome.rejections for key in keys):
                    update_config_file(self._session.out, model, partial(self._with_records, keys))
                for key in keys:
                    self._session.record_saved(key)
                    self._saved.add(key)
        finally:
            self._save_at = started + (time.monotonic() - started) / _SHARE_FOR_SAVING

    def _with_records(self, keys: Sequence[str], file: ConfigFile) -> ConfigFile:
        """A winner that a killed run left unsaved doesn't replace an entry that has been changed since."""
        entries, outcomes = dict(file.entries), []
        for key in keys:
            _, outcome, _, faced = self._records[key]
            if key in self._earlier and identity(entries.get(outcome.problem)) not in ("", faced):
                outcome = replace(outcome, entry=None)
            if outcome.entry:
                entries[outcome.problem] = outcome.entry
            outcomes.append(outcome)
        return with_outcomes(file, outcomes)

    def _read(self) -> list[Record]:
        if new := {key: parse_record(fields) for key, fields in self._session.outcomes(but=self._records).items()}:
            self._records |= new
            self._choose_results()
        return [record for key, record in new.items() if key in self._results]

    def _choose_results(self) -> None:
        """Each problem's latest outcome, except that one process's failure is void if another has tuned it."""
        records = self._records
        ranked = sorted(records, key=lambda key: (key not in self._earlier, records[key].outcome.entry is not None))
        chosen = {(records[key].model, records[key].outcome.problem): key for key in ranked}
        self._results = {key: records[key] for key in chosen.values()}

    def by_model(self) -> dict[DeviceModel, list[TuningOutcome]]:
        by_model: dict[DeviceModel, list[TuningOutcome]] = defaultdict(list)
        for model, outcome, *_ in sorted(self._results.values(), key=lambda result: result.outcome.problem):
            by_model[model].append(outcome)
        return by_model

    def left(self) -> Left:
        outcomes = [result.outcome for result in self._results.values()]
        untuned = [outcome.problem for outcome in outcomes if outcome.status == "left"]
        return Left(untuned, [outcome.problem for outcome in outcomes if outcome.entry and outcome.entry.is_coarse])

    def report(self, as_json: bool) -> bool:
        """Print the results and all that the user should know of them, and say whether no problem failed."""
        by_model = self.by_model()
        paths = {model: Path(self._session.out, model.file_name) for model in by_model}
        if as_json:
            files = [
                {"device": vars(model), "path": str(paths[model]), "results": [*map(outcome_fields, outcomes)]}
                for model, outcomes in by_model.items()
            ]
            print(json.dumps({"files": files}, indent=2))
        for model, outcomes in by_model.items():
            kernels: dict[str, list[TuningOutcome]] = defaultdict(list)
            for outcome in outcomes:
                kernels[outcome.problem.op].append(outcome)
            if not as_json:
                headers = ("kernel", "problems", "vs default", "rejected configs", "not tuned")
                print_table(headers, [_row(*pair) for pair in kernels.items()], title=str(model))
                if any(outcome.entry for outcome in outcomes):
                    print_line(f"saved in {paths[model]}")
            sys.stdout.flush()
            for line in (*map("warning: {}".format, _lost_configs(kernels)), *advice_on(paths[model], outcomes, False)):
                say(line)
        tuned = [result.outcome.problem for result in self._results.values() if result.outcome.entry]
        for line in (*self._unused_options(), *what_is_left(self.left(), tuned, bool(tuned))):
            say(line)
        for line in (unmatched := list(unmatched_exemptions(self._session))):
            say(f"error: {line}")
        return not unmatched and all(result.outcome.status != "failed" for result in self._results.values())

    def _unused_options(self) -> Iterator[str]:
        names = {result.outcome.problem.op for result in self._results.values()}
        if self._session.missing:
            yield from ["nothing is missing"] * (not names)
            return
        unmatched = [p for p in self._session.ops if p != "all" and not any(matches(p, name) for name in names)]
        for pattern in unmatched:
            yield f"warning: --op {pattern} matches no kernel that the command launched with configs to choose from"
        if not (names or unmatched):
            yield "warning: the command launched nothing to tune; a plain triton.jit kernel must be named with --op"


def _rejected(outcomes: Sequence[TuningOutcome]) -> list[tuple[TuningOutcome, dict[str, Any], Failure]]:
    return [(o, config, failure) for o in outcomes for config, failure in o.failures if failure.kind != "dropped"]


def _row(name: str, outcomes: Sequence[TuningOutcome]) -> list[object]:
    failed = sum(outcome.entry is None for outcome in outcomes)
    return [name, len(outcomes), _gain(outcomes), len(_rejected(outcomes)), failed]


def _gain(outcomes: Sequence[TuningOutcome]) -> str:
    gains = [gain for o in outcomes if o.entry and (gain := ratio(o.entry.default_us, o.entry.time_us))]
    return f"{geometric_mean(gains):.2f}x" if gains else "-"


def _lost_configs(kernels: dict[str, list[TuningOutcome]]) -> Iterator[str]:
    """A line for each kernel and kind of failure, with every output that an exemption would have to name."""
    for name, outcomes in kernels.items():
        rejected = _rejected(outcomes)
        for kind in dict.fromkeys(failure.kind for *_, failure in rejected):
            (outcome, config, failure), *others = alike = [case for case in rejected if case[2].kind == kind]
            example = (
                f"{format_config(Entry(outcome.problem, config))}: {failure.cause.partition('; if the layout')[0]}"
            )
            line = f"{name}: {len(alike)} config{'s' * bool(others)} rejected ({kind}), such as {example}"
            if flags := dict.fromkeys(flag for *_, each in alike for flag in _EXEMPTION.findall(each.cause)):
                line += f"; if the layout of that output depends on the config, give {' '.join(flags)}"
            yield line
