"""What `foretune tune -- COMMAND` makes of the ways in which a process can end. The programs import no torch."""

import os
import signal
import sys
import time

import pytest

from foretune.autotune.cli import main

# The modules that would import torch are stand-ins.
IN_A_STEP = """
import ctypes, os, signal, sys, types
import importlib.util
root = importlib.util.find_spec("foretune").submodule_search_locations[0]
for name in ("", ".autotune", ".autotune.failures", ".autotune.run", ".kernels", ".kernels.errors"):
    sys.modules["foretune" + name] = module = types.ModuleType(name)
    module.__path__ = [root + name.replace(".", "/")]
    module.Failure = module.suggestion = module.warn_once = type("Any", (), {"__init__": lambda *_: None})
from foretune.autotune.program.session import Session
from foretune.autotune.program.steps import StepFile

def die(end):
    session = Session.from_variable()
    if not session.deaths("0" * 20):
        (steps := StepFile(session)).write("0" * 20, "a problem", '{"BLOCK": 64}', 99)
        with steps.noting_signals():
            end()

def in_a_worker(end):
    if not os.fork():
        die(end)
        os._exit(0)
    os.wait()

killed, faults, exits = lambda: os.kill(os.getpid(), 9), lambda: ctypes.string_at(0), lambda: os._exit(1)
print("started")
sys.stdout.flush()
"""


@pytest.mark.parametrize(
    ("code", "status", "starts", "is_blamed"),
    [
        ("in_a_worker(killed)", 0, 1, False),
        ("in_a_worker(faults)", 0, 2, True),
        ("in_a_worker(exits); in_a_worker(exits)", 0, 2, True),
        ("import faulthandler; faulthandler.enable(); die(faults)", 0, 2, True),
        ("die(exits)", 0, 3, True),
    ],
)
def test_config_is_blamed_only_with_evidence(config_dir, capfd, code, status, starts, is_blamed):
    found = main(["tune", "--restarts", "5", "--", sys.executable, "-c", IN_A_STEP + code])
    out, err = capfd.readouterr()
    assert (found, out.count("started"), "BLOCK=64 stopped the program" in err) == (status, starts, is_blamed), err
    assert is_blamed or "died for no known reason" in err


@pytest.mark.parametrize("status", [0, 7])
def test_program_that_is_told_to_end_keeps_its_status_and_gets_its_report(config_dir, capfd, status):
    script = f"trap 'kill $!; exit {status}' TERM; sleep 60 & kill -{signal.SIGTERM} $PPID; wait"
    assert main(["tune", "--", "sh", "-c", script]) == status
    assert ("launched nothing to tune" in capfd.readouterr().err, list(config_dir.iterdir())) == (True, [])


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_file_that_somebody_put_in_a_runs_folder_stays(config_dir, is_abandoned):
    code = f"{IN_A_STEP}open(Session.from_variable().folder + '/notes.txt', 'w')\n"
    main(["tune", "--", sys.executable, "-c", code + "die(killed)" * is_abandoned])
    [folder] = config_dir.iterdir()
    assert (folder / ".gitignore").exists() == is_abandoned
    os.utime(folder, (time.time() - 8 * 24 * 3600,) * 2)
    main(["tune", "--", "true"])
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
