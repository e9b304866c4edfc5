"""`check --measure`: timing a file's entries again, beside the default and torch."""

import contextlib
import functools
import json
import statistics
from collections.abc import Callable, Iterator, Sequence

from foretune.autotune.arguments import parse_devices
from foretune.autotune.drivers.listed.local import LocalTuner
from foretune.autotune.drivers.listed.plan import tunable
from foretune.autotune.measure.race import TORCH
from foretune.autotune.review.check import Checker
from foretune.autotune.review.figures import format_config
from foretune.autotune.selection import Selection
from foretune.autotune.session.report import noise_warnings
from foretune.autotune.session.task import Audit, TuningOutcome, TuningTask
from foretune.autotune.tables import say
from foretune.kernels.backends import require_backend
from foretune.kernels.configs.entry import Entry
from foretune.kernels.errors import ForetuneError

_PASSES = 5


def measure_files(checker: Checker, selection: Selection, device: str | None) -> None:
    """Add to `checker` the selected entries that lose, of the files that it has read whose device is here."""
    present = parse_devices(device or "all")
    if device is None and any(file.device.backend == "cpu" for file in checker.servable):
        present += parse_devices("cpu")
    devices = {require_backend(each).identify(each): each for each in reversed(present)}
    for file in checker.servable:
        if file.device not in devices:
            checker.notes.append(f"{file.path} is not measured, since there is no {file.device} here")
            continue
        problems = tunable(file.entries, file.path, selection)
        checker.entries_measured += len(problems)
        outcomes: list[TuningOutcome] = []
        new_tuner = functools.partial(LocalTuner, devices[file.device], checker.imports)
        for entry, kind, cause in _losses([file.entries[problem] for problem in problems], new_tuner, outcomes):
            checker.note_loss(file, entry, kind, cause)
        checker.notes += [*noise_warnings(outcomes), *{outcome.warning for outcome in outcomes if outcome.warning}]
    if not (checker.entries_measured or checker.findings):
        cause = f"there is no file for {' or '.join(map(str, devices))}"
        if any(file.device in devices for file in checker.servable):
            cause = "none is selected that can run without its program; for your own kernels, give --import"
        raise ForetuneError(f"no entry can be measured on this machine: {cause}")


def _losses(
    entries: Sequence[Entry], new_tuner: Callable[[], LocalTuner], outcomes: list[TuningOutcome]
) -> Iterator[tuple[Entry, str, str]]:
    """The entries that fail, or that lose to one rival in every pass.

    A single loss may be a busy moment's, or due to where one process's tensors and threads happen to lie. So each pass
    has a process of its own.
    """
    suspects: list[tuple[Entry, list[dict[str, float]]]] = [(entry, []) for entry in entries]
    for number in range(_PASSES):
        earlier, suspects = suspects, []
        with contextlib.closing(new_tuner()) as tuner:
            for place, (entry, passes) in enumerate(earlier, 1):
                task = TuningTask(entry.problem, "", on_file=entry, audit=Audit(0.0, checks_results=True))
                outcomes.append(outcome := tuner.tune(task))
                say(f"[{place}/{len(earlier)}] {entry.problem}: measured{' again' * bool(number)}")
                if outcome.cause:
                    yield entry, "failed", outcome.cause
                elif _always_lost([*passes, outcome.losses]):
                    suspects.append((entry, [*passes, outcome.losses]))
    for entry, passes in suspects:
        ratio, rival = max((statistics.median(each[name] for each in passes), name) for name in _always_lost(passes))
        yield entry, "slower", f"a call takes {ratio:.2f}x as long as with {_describe(rival, entry)}"


def _always_lost(passes: Sequence[dict[str, float]]) -> set[str]:
    return set(passes[0]).intersection(*passes)


def _describe(rival: str, entry: Entry) -> str:
    if rival == TORCH:
        return "torch"
    config = json.loads(rival)
    whose = "its own" if config == entry.config else "the default"
    return f"{whose} config, {format_config(config)}"
