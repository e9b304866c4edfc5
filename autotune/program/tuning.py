"""`foretune tune -- COMMAND`, from the first start of the command to the table of results."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from foretune.autotune.program.command import Death, RunningCommand, environment_for
from foretune.autotune.program.report import Results
from foretune.autotune.program.rules import learn_rules
from foretune.autotune.program.run_folder import RunFolder
from foretune.autotune.program.session import Session
from foretune.autotune.run.journal import digest, forget_old_runs, forget_run
from foretune.autotune.run.summary import say
from foretune.autotune.targets.base import OPEN, SCREEN

_LONG_WAIT_S = 10


def tune_command(command: Sequence[str], settings: Session, restarts: int, as_json: bool) -> int:
    """`settings` is a session that has no folders yet. Gives the command's exit status, or 1 if a problem failed."""
    environment = environment_for(command)
    if (mode := environment.pop("FORETUNE_MODE", "").strip().lower()) not in ("", "tuned"):
        say(f"note: FORETUNE_MODE={mode} is not passed on to the command, since tuning needs mode tuned")
    searched = filter(None, [settings.out, os.environ.get("FORETUNE_CONFIG_DIR")])
    environment["FORETUNE_CONFIG_DIR"] = os.pathsep.join(searched)
    forget_old_runs()
    with RunFolder(Path(settings.out), digest((list(command), os.getcwd(), settings))) as folder:
        session = replace(settings, run=folder.run, folder=str(folder.path))
        status, can_resume = _tune(command, environment, session, restarts, as_json)
        if not can_resume and folder.remove():
            forget_run(session.run)
    return status


def _tune(
    command: Sequence[str], environment: dict[str, str], session: Session, restarts: int, as_json: bool
) -> tuple[int, bool]:
    """The exit status, and whether the same command has something to resume."""
    results = Results(session)
    for restarts_left in range(restarts, -1, -1):
        results.forget_failures()
        with tempfile.TemporaryDirectory(prefix="steps-", dir=session.folder, ignore_cleanup_errors=True) as steps:
            started = replace(session, steps=steps)
            program = RunningCommand(started)
            try:
                status = program.run(command, environment | started.as_variable(), as_json, results.show_progress)
            finally:
                results.show_progress()
                results.save()
        for death in program.deaths:
            say(f"{'warning' if restarts_left else 'error'}: {_describe(death)}")
        if not (program.deaths and restarts_left):
            break
        say(f"starting the command again without it ({restarts_left - 1} more restarts are allowed)")
    for model, outcomes in results.by_model().items():
        learn_rules(Path(session.out), model, outcomes, session.deadline)
    is_complete = results.report(as_json)
    if program.deaths:
        say("the same command resumes without it; with --restarts N it is started again by itself")
        return status or 1, True
    if status:
        say(f"error: the command exited with status {status}; what was tuned is saved, and the same command resumes")
        if results.longest_s > _LONG_WAIT_S:
            waited = f"tuning held a process up for as long as {results.longest_s:.0f} s at one launch"
            say(f"note: {waited}; if another gave up waiting for it, raise that timeout or run this again")
        return status, bool(results.by_model())
    return int(not is_complete), False


def _describe(death: Death) -> str:
    step = death.step
    doing = step.name
    if doing.startswith("{"):
        doing = "the config " + " ".join(f"{name}={value}" for name, value in json.loads(doing).items())
    elif doing not in (OPEN, SCREEN):
        doing = f"timing {doing}"
    return f"in {step.problem}, {doing} stopped the program ({death.failure})"
