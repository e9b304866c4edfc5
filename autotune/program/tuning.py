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
from foretune.autotune.program.session import Session
from foretune.autotune.run.journal import digest, folder_of, forget_old_runs, forget_run
from foretune.autotune.run.summary import say
from foretune.autotune.targets.base import OPEN, SCREEN
from foretune.kernels.errors import FileError

_LONG_WAIT_S = 10


def tune_command(command: Sequence[str], settings: Session, restarts: int, as_json: bool) -> int:
    """`settings` is a session that has no folders yet. Gives the command's exit status, or 1 if a problem failed."""
    environment = environment_for(command)
    environment.pop("FORETUNE_MODE", None)
    searched = filter(None, [settings.out, os.environ.get("FORETUNE_CONFIG_DIR")])
    environment["FORETUNE_CONFIG_DIR"] = os.pathsep.join(searched)
    forget_old_runs()
    run = digest((list(command), os.getcwd(), settings))
    session = replace(settings, run=run, folder=str(folder_of(run)))
    for folder, advice in ((session.out, "choose another --out"), (session.folder, "set FORETUNE_CACHE_DIR")):
        _check_can_write(Path(folder), advice)
    results = Results(session)
    for restarts_left in range(restarts, -1, -1):
        results.forget_failures()
        with tempfile.TemporaryDirectory(prefix="foretune-steps-") as steps:
            started = replace(session, steps=steps)
            program = RunningCommand(started)
            status = program.run(command, environment | started.as_variable(), as_json, results.show_progress)
        results.show_progress()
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
        return status or 1
    if status:
        say(f"error: the command exited with status {status}; what was tuned is saved, and the same command resumes")
        if results.longest_s > _LONG_WAIT_S:
            waited = f"tuning held a process up for as long as {results.longest_s:.0f} s at one launch"
            say(f"note: {waited}; if another gave up waiting for it, raise that timeout or run this again")
        return status
    forget_run(run)
    return int(not is_complete)


def _describe(death: Death) -> str:
    step = death.step
    doing = step.name
    if doing.startswith("{"):
        doing = "the config " + " ".join(f"{name}={value}" for name, value in json.loads(doing).items())
    elif doing not in (OPEN, SCREEN):
        doing = f"timing {doing}"
    return f"in {step.problem}, {doing} stopped the program ({death.failure})"


def _check_can_write(folder: Path, advice: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise FileError(f"can't write to {folder}: {error.strerror}; {advice}") from error
