"""`foretune tune -- COMMAND`, from the first start of the command to the table of results."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from foretune.autotune.arguments import matches
from foretune.autotune.drivers.program.command import RunningCommand, environment_for
from foretune.autotune.drivers.program.exemptions import unmatched_exemptions
from foretune.autotune.drivers.program.outcomes import Outcomes
from foretune.autotune.drivers.program.rules import learn_rules
from foretune.autotune.drivers.program.session import Session
from foretune.autotune.processes.steps import Step
from foretune.autotune.review.figures import format_config
from foretune.autotune.session.folder import digest, forget_run, remove_abandoned
from foretune.autotune.session.report import Results, report
from foretune.autotune.session.workload import Recorded
from foretune.autotune.tables import say
from foretune.autotune.targets.base import OPEN, SCREEN
from foretune.kernels.configs.workload import WorkloadFile, calls_in, read_workload_file
from foretune.kernels.errors import FileError
from foretune.kernels.ops.registry import find_op

_PREFIX = ".foretune-run-"
_LONG_WAIT_S = 10


class Seen(NamedTuple):
    """What a start of the command did. `workload` is None if none of its processes imported torch."""

    has_kernels: bool
    workload: WorkloadFile | None

    @classmethod
    def after(cls, session: Session) -> "Seen":
        with contextlib.suppress(FileError):
            return cls(session.lookup_mark.exists(), read_workload_file(session.calls_path))
        return cls(session.lookup_mark.exists(), None)


def tune_command(command: Sequence[str], session: Session, restarts: int, as_json: bool) -> int:
    """`session` has no folders yet. Gives the command's exit status, or 1 if a problem failed or none was seen."""
    environment = environment_for(command, session.patches)
    if (mode := environment.pop("FORETUNE_MODE", "").strip().lower()) not in ("", "tuned"):
        say(f"note: FORETUNE_MODE={mode} is not passed on to the command, since tuning needs mode tuned")
    searched = filter(None, [session.out, os.environ.get("FORETUNE_CONFIG_DIR")])
    environment["FORETUNE_CONFIG_DIR"] = os.pathsep.join(searched)
    remove_abandoned()
    remove_abandoned(Path(session.out), _PREFIX)
    # The same command, given on several nodes at once, shares the folder.
    session = replace(session, path=os.path.join(session.out, _PREFIX + digest((list(command), os.getcwd(), session))))
    try:
        os.makedirs(session.path, exist_ok=True)
        mark = session.folder.claim()
    except OSError as error:
        raise FileError(f"can't write to {session.out}: {error.strerror}; choose another --out") from error
    with mark:
        # The name is new with each folder, since a run that has finished can't remove its studies from other nodes.
        session = replace(session, run=digest(mark.readlines()[:2]))
        outcomes = Outcomes(session)
        program, seen = _run(command, environment, session, outcomes, restarts, as_json)
        results = outcomes.results()
        is_complete = conclude(session, results, as_json, seen)
        if not (seen.has_kernels or results):
            # A command that has failed or was told to end may not have got that far, and keeps its status.
            is_cut_short = bool(program.status) or program.is_interrupted
            is_complete &= is_cut_short
            say(f"{'warning' if is_cut_short else 'error'}: {_nothing_seen(session, seen)}")
        _explain_ending(program, results)
        has_suspect = any(not session.folder.recorded(step.key) for step in program.suspects)
    if not (program.deaths or has_suspect or (program.status and results)) and session.folder.remove():
        forget_run(session.run)
    return program.status or int(bool(program.deaths) or not is_complete)


def _run(
    command: Sequence[str],
    environment: dict[str, str],
    session: Session,
    outcomes: Outcomes,
    restarts: int,
    as_json: bool,
) -> tuple[RunningCommand, Seen]:
    """Start the command, and again for as long as a config ends it and `restarts` allows. Gives the last start."""
    outcomes.save()
    while True:
        outcomes.forget_failures()
        with tempfile.TemporaryDirectory(
            prefix=f"{session.run}-", dir=session.path, ignore_cleanup_errors=True
        ) as steps:
            program = RunningCommand(start := replace(session, steps=steps))
            try:
                program.run(command, environment, as_json, outcomes.poll)
            finally:
                outcomes.poll()
                outcomes.save()
            seen = Seen.after(start)
        goes_on = (program.deaths or (program.suspects and program.status)) and restarts and not program.is_interrupted
        for step, failure in program.deaths.items():
            level = "warning" if goes_on else "error"
            say(f"{level}: in {step.problem}, {_describe(step)} stopped the program ({failure})")
        for step in program.suspects:
            blame = "which is blamed only if that happens again"
            say(f"warning: in {step.problem}, a process died for no known reason during {_describe(step)}, {blame}")
        if not goes_on:
            return program, seen
        restarts -= 1
        say(f"starting the command again{' without it' * bool(program.deaths)} ({restarts} more restarts are allowed)")


def conclude(session: Session, files: Sequence[Results], as_json: bool, seen: Seen | None = None) -> bool:
    """Learn the rules, and print the results and what the command's calls of our ops gain. False if anything failed."""
    for results in files:
        learn_rules(session, results)
    kernels = {outcome.problem.op for results in files for outcome in results.outcomes}
    workload = (seen and seen.workload) or WorkloadFile()
    if calls := {problem: count for problem, count in calls_in(workload).items() if find_op(problem.op)}:
        # Where nothing was missing, there is still a gain to tell.
        others = [model for model in workload.devices if all(results.model != model for results in files)]
        files = [*files, *(Results(model, Path(session.out, model.file_name), []) for model in others)]
    errors = [*unmatched_exemptions(session)]
    is_complete = report(files, errors, as_json, by_kernel=True, recorded=Recorded(calls, workload.gradients))
    if kernels or seen is None or seen.has_kernels:
        for line in _unused_options(session, kernels, bool(files)):
            say(line)
    return is_complete


def _unused_options(session: Session, kernels: set[str], has_tables: bool) -> Iterator[str]:
    if session.missing:
        yield from ["nothing is missing"] * (not has_tables)
        return
    for pattern in session.ops:
        if pattern != "all" and not any(matches(pattern, name) for name in kernels):
            yield f"warning: --op {pattern} matches no kernel that the command launched with configs to choose from"


def _nothing_seen(session: Session, seen: Seen) -> str:
    advice = "a plain triton.jit kernel must be named with --op"
    if seen.workload is None:
        advice = "none of its processes imported torch or Triton in a Python that has Foretune and reads PYTHONPATH"
    elif not session.patches:
        advice = f"to tune its calls of torch, add --patch; {advice}"
    return f"the command launched nothing to tune; {advice}"


def _explain_ending(program: RunningCommand, files: Sequence[Results]) -> None:
    if program.deaths:
        say("the same command resumes without it; with --restarts N it is started again by itself")
    elif status := program.status:
        say(f"error: the command exited with status {status}; what was tuned is saved, and the same command resumes")
        if (longest_s := max((o.seconds for results in files for o in results.outcomes), default=0)) > _LONG_WAIT_S:
            waited = f"tuning held a process up for as long as {longest_s:.0f} s at one launch"
            say(f"note: {waited}; if another gave up waiting for it, raise that timeout or run this again")


def _describe(step: Step) -> str:
    if step.name.startswith("{"):
        return f"the config {format_config(json.loads(step.name))}"
    return step.name if step.name in (OPEN, SCREEN) else f"timing {step.name}"
