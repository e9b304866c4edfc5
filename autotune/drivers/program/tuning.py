"""`foretune tune -- COMMAND`, from the first start of the command to the table of results."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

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
from foretune.autotune.tables import say
from foretune.autotune.targets.base import OPEN, SCREEN
from foretune.kernels.errors import FileError

_PREFIX = ".foretune-run-"
_LONG_WAIT_S = 10


def tune_command(command: Sequence[str], session: Session, restarts: int, as_json: bool) -> int:
    """`session` has no folders yet. Gives the command's exit status, or 1 if a problem failed."""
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
        program = _run(command, environment, session, outcomes, restarts, as_json)
        results = outcomes.results()
        is_complete = conclude(session, results, as_json)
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
) -> RunningCommand:
    """Start the command, and again for as long as a config ends it and `restarts` allows. Gives the last start."""
    outcomes.save()
    while True:
        outcomes.forget_failures()
        with tempfile.TemporaryDirectory(
            prefix=f"{session.run}-", dir=session.path, ignore_cleanup_errors=True
        ) as steps:
            program = RunningCommand(replace(session, steps=steps))
            try:
                program.run(command, environment, as_json, outcomes.poll)
            finally:
                outcomes.poll()
                outcomes.save()
        goes_on = (program.deaths or (program.suspects and program.status)) and restarts and not program.is_interrupted
        for step, failure in program.deaths.items():
            level = "warning" if goes_on else "error"
            say(f"{level}: in {step.problem}, {_describe(step)} stopped the program ({failure})")
        for step in program.suspects:
            blame = "which is blamed only if that happens again"
            say(f"warning: in {step.problem}, a process died for no known reason during {_describe(step)}, {blame}")
        if not goes_on:
            return program
        restarts -= 1
        say(f"starting the command again{' without it' * bool(program.deaths)} ({restarts} more restarts are allowed)")


def conclude(session: Session, files: Sequence[Results], as_json: bool) -> bool:
    """Learn the rules and print the results. False if anything failed."""
    for results in files:
        learn_rules(session, results)
    is_complete = report(files, [*unmatched_exemptions(session)], as_json, by_kernel=True)
    for line in _unused_options(session, {outcome.problem.op for results in files for outcome in results.outcomes}):
        say(line)
    return is_complete


def _unused_options(session: Session, kernels: set[str]) -> Iterator[str]:
    if session.missing:
        yield from ["nothing is missing"] * (not kernels)
        return
    unmatched = [op for op in session.ops if op != "all" and not any(matches(op, name) for name in kernels)]
    for pattern in unmatched:
        yield f"warning: --op {pattern} matches no kernel that the command launched with configs to choose from"
    if not (kernels or unmatched):
        yield "warning: the command launched nothing to tune; a plain triton.jit kernel must be named with --op"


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
