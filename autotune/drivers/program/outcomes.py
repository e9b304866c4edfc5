"""In `foretune tune`: the outcomes that the command's processes record, as they are shown and saved."""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from foretune.autotune.drivers.program.session import SAVED, Session
from foretune.autotune.session.output_file import change_file, with_outcomes
from foretune.autotune.session.report import Progress, Results
from foretune.autotune.session.task import TuningOutcome
from foretune.kernels.config import DeviceModel
from foretune.kernels.configs.config_file import ConfigFile
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import FileError
from foretune.kernels.problem import Problem

_SHARE_FOR_SAVING = 0.05


def identity(entry: Entry | None) -> str:
    return json.dumps([entry.config, entry.use, entry.kernel_hash, entry.compiler], sort_keys=True) if entry else ""


class Outcomes:
    """Those of this start of the command, and of earlier ones."""

    def __init__(self, session: Session) -> None:
        self._session, self._folder = session, session.folder
        self._records, self._saved, self._save_at = self._folder.records(), self._folder.keys(SAVED), 0.0
        self._earlier = set(self._records)
        self._progress = Progress(session.deadline, resumed=sum(len(each.tuned) for each in self.results()))

    def forget_failures(self) -> None:
        """Have the next start try those problems again, as memory may be free by then."""
        for key in [key for key, record in self._records.items() if record.outcome.entry is None]:
            for suffix in (".outcome", SAVED):
                (self._folder.path / f"{key}{suffix}").unlink(missing_ok=True)
            self._saved.discard(key)
            self._earlier.discard(key)
            del self._records[key]

    def poll(self) -> None:
        for key, record in self._folder.records(but=self._records).items():
            self._records[key] = record
            self._progress.show(record.outcome)
        if time.monotonic() >= self._save_at:
            with contextlib.suppress(FileError):  # The last save reports it.
                self.save()

    def save(self) -> None:
        """Write the new outcomes to the config files. The longer that takes, the later it is done again."""
        started = time.monotonic()
        if self._records.keys() - self._saved:
            self._saved |= self._folder.keys(SAVED)  # The same command may be running on another node.
        unsaved = {key: record for key, record in self._records.items() if key not in self._saved}
        try:
            for model in {record.model for record in unsaved.values()}:
                keys = [key for key, record in unsaved.items() if record.model == model]
                if any(unsaved[key].outcome.entry or unsaved[key].outcome.rejections for key in keys):
                    change_file(self._session, model, partial(self._with_records, keys))
                self._saved.update(keys)
                for key in keys:
                    with contextlib.suppress(OSError):  # It is then like one that a killed `foretune tune` left.
                        (self._folder.path / f"{key}{SAVED}").touch()
        finally:
            self._save_at = started + (time.monotonic() - started) / _SHARE_FOR_SAVING

    def _with_records(self, keys: Sequence[str], file: ConfigFile) -> ConfigFile:
        """A winner that a killed run left unsaved doesn't replace an entry that has been changed since."""
        outcomes = []
        for key in keys:
            _, outcome, faced, _ = self._records[key]
            is_outdated = key in self._earlier and identity(file.entries.get(outcome.problem)) not in ("", faced)
            outcomes.append(replace(outcome, entry=None) if is_outdated else outcome)
        return with_outcomes(file, outcomes)

    def results(self) -> list[Results]:
        """Each problem's latest outcome, except that one process's failure is void if another has tuned it."""
        latest: dict[DeviceModel, dict[Problem, TuningOutcome]] = defaultdict(dict)
        records = self._records
        for key in sorted(records, key=lambda key: (key not in self._earlier, records[key].outcome.entry is not None)):
            latest[records[key].model][records[key].outcome.problem] = records[key].outcome
        files = []
        for model, outcomes in latest.items():
            in_order = [outcomes[problem] for problem in sorted(outcomes)]
            results = Results(model, Path(self._session.out, model.file_name), in_order)
            if self._session.has_budget:
                results.untuned = [each.problem for each in results.outcomes if each.status == "left"]
                results.coarse = [each.problem for each in results.outcomes if each.entry and each.entry.is_coarse]
            files.append(results)
        return files
