"""`foretune tune -- COMMAND`, from the first start of the command to the table of results."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from foretune.autotune.program.command import RunningCommand, environment_for
from foretune.autotune.program.report import Results
from foretune.autotune.program.rules import learn_rules
from foretune.autotune.program.session import Session, TuningStep
from foretune.autotune.run import run_folder
from foretune.autotune.run.journal import forget_old_runs, forget_run
from foretune.autotune.run.summary import say
from foretune.autotune.targets.base import OPEN, SCREEN
from foretune.kernels.errors import FileError

_PREFIX = ".foretune-run-"
_LONG_WAIT_S = 10


def tune_command(command: Sequence[str], settings: Session, restarts: int, as_json: bool) -> int:
    """`settings` is a session that has no folders yet. Gives the command's exit status, or 1 if a problem failed."""
    environment = environment_for(command)
    if (mode := environment.pop("FORETUNE_MODE", "").strip().lower()) not in ("", "tuned"):
        say(f"note: FORETUNE_MODE={mode} is not passed on to the command, since tuning needs mode tuned")
    searched = filter(None, [settings.out, os.environ.get("FORETUNE_CONFIG_DIR")])
    environment["FORETUNE_CONFIG_DIR"] = os.pathsep.join(searched)
    forget_old_runs()
    run_folder.remove_abandoned(Path(settings.out), _PREFIX)
    # The same command, given on several nodes at once, shares it.
    folder = Path(settings.out, _PREFIX + run_folder.digest((list(command), os.getcwd(), settings)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        mark = run_folder.claim(folder)
    except OSError as error:
        raise FileError(f"can't write to {settings.out}: {error.strerror}; choose another --out") from error
    with mark:
        # The run names the studies in each node's cache, where a run that has finished can't remove them.
        session = replace(settings, run=run_folder.run_of(mark), folder=str(folder))
        status, can_resume = _tune(command, environment, session, restarts, as_json)
    if not can_resume and run_folder.remove(folder):
        forget_run(session.run)
    return status


def _tune(
    command: Sequence[str], environment: dict[str, str], session: Session, restarts: int, as_json: bool
) -> tuple[int, bool]:
    """The exit status, and whether the same command has something to resume."""
    results = Results(session)
    results.save()
    for restarts_left in range(restarts, -1, -1):
        results.forget_failures()
        with tempfile.TemporaryDirectory(
            prefix=f"{session.run}-", dir=session.folder, ignore_cleanup_errors=True
        ) as steps:
            started = replace(session, steps=steps)
            program = RunningCommand(started)
            try:
                status = program.run(command, environment | started.as_variable(), as_json, results.show_progress)
            finally:
                results.show_progress()
                results.save()
        restarts_now = (
            (program.deaths or (program.suspects and status)) and restarts_left and not program.is_interrupted
        )
        for step, failure in program.deaths:
            level = "warning" if restarts_now else "error"
            say(f"{level}: in {step.problem}, {_describe(step)} stopped the program ({failure})")
        for step in program.suspects:
            blame = "which is blamed only if that happens again"
            say(f"warning: in {step.problem}, a process died for no known reason during {_describe(step)}, {blame}")
        if not restarts_now:
            break
        without = " without it" * bool(program.deaths)
        say(f"starting the command again{without} ({restarts_left - 1} more restarts are allowed)")
    for model, outcomes in results.by_model().items():
        learn_rules(Path(session.out), model, outcomes, session.deadline)
    is_complete = results.report(as_json)
    if program.deaths:
        say("the same command resumes without it; with --restarts N it is started again by itself")
        return status or 1, True
    has_suspect = any(not session.outcome(step.key) for step in program.suspects)
    if status:
        say(f"error: the command exited with status {status}; what was tuned is saved, and the same command resumes")
        if results.longest_s > _LONG_WAIT_S:
            waited = f"tuning held a process up for as long as {results.longest_s:.0f} s at one launch"
            say(f"note: {waited}; if another gave up waiting for it, raise that timeout or run this again")
        return status, has_suspect or bool(results.by_model())
    return int(not is_complete), has_suspect


def _describe(step: TuningStep) -> str:
    if step.name.startswith("{"):
        return "the config " + " ".join(f"{name}={value}" for name, value in json.loads(step.name).items())
    return step.name if step.name in (OPEN, SCREEN) else f"timing {step.name}"
