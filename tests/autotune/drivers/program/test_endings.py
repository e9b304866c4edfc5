"""What `foretune tune -- COMMAND` makes of the ways in which a process can end. The programs are forks of this one."""

import ctypes
import faulthandler
import functools
import os
import signal
import time

import pytest

from foretune.autotune.cli import main
from foretune.autotune.drivers.program import command
from foretune.autotune.drivers.program.session import Session
from foretune.autotune.drivers.program.steps import ProgramSteps
from support.forking import forking

KEY = "0" * 20
killed, faults, exits = lambda: os.kill(os.getpid(), 9), lambda: ctypes.string_at(0), lambda: os._exit(1)


def die(end):
    session = Session.from_variable()
    session.lookup_mark.touch()
    if not session.deaths(KEY):
        steps = ProgramSteps(session, lambda: False)
        with steps.about(KEY, "a problem"), steps.noting_signals():
            steps.write('{"BLOCK": 64}', 99)
            end()


def in_a_worker(end):
    if not os.fork():
        die(end)
        os._exit(0)
    os.wait()


@pytest.fixture
def tune(monkeypatch):
    def tune(program, *options):
        with monkeypatch.context() as patch:
            patch.setattr(command, "subprocess", forking(lambda arguments: (os.write(1, b"started"), program())))
            return main(["tune", *options, "--", "true", "forked"])

    return tune


@pytest.mark.parametrize(
    ("program", "status", "starts", "is_blamed"),
    [
        (lambda: in_a_worker(killed), 0, 1, False),
        (lambda: in_a_worker(faults), 0, 2, True),
        (lambda: (in_a_worker(exits), in_a_worker(exits)), 0, 2, True),
        (lambda: (faulthandler.enable(), die(faults)), 0, 2, True),
        (lambda: die(exits), 0, 3, True),
    ],
)
def test_config_is_blamed_only_with_evidence(tune, capfd, program, status, starts, is_blamed):
    found = tune(program, "--restarts", "5")
    out, err = capfd.readouterr()
    assert (found, out.count("started"), "BLOCK=64 stopped the program" in err) == (status, starts, is_blamed), err
    assert is_blamed or "died for no known reason" in err


@pytest.mark.parametrize("status", [0, 7])
def test_program_that_is_told_to_end_keeps_its_status_and_gets_its_report(config_dir, capfd, status):
    script = f"trap 'kill $!; exit {status}' TERM; sleep 60 & kill -{signal.SIGTERM} $PPID; wait"
    assert main(["tune", "--", "sh", "-c", script]) == status
    assert ("launched nothing to tune" in capfd.readouterr().err, list(config_dir.iterdir())) == (True, [])


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_file_that_somebody_put_in_a_runs_folder_stays(tune, config_dir, is_abandoned):
    tune(lambda: ((Session.from_variable().folder.path / "notes.txt").touch(), is_abandoned and die(killed)))
    [folder] = config_dir.iterdir()
    assert (folder / ".gitignore").exists() == is_abandoned
    os.utime(folder, (time.time() - 8 * 24 * 3600,) * 2)
    main(["tune", "--", "true"])
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_signals_reach_the_programs_latest_handler_though_a_compiler_set_its_own_while_tuning(tmp_path, request):
    heard, by_compiler, by_program = [], signal.SIGUSR1, signal.SIGUSR2
    for number in (by_compiler, by_program):
        before = signal.signal(number, lambda *_: heard.append("the old one"))
        request.addfinalizer(functools.partial(signal.signal, number, before))
    with ProgramSteps(Session(out="", steps=str(tmp_path)), lambda: False).noting_signals():
        ctypes.CDLL(None).signal(int(by_compiler), ctypes.c_void_p(signal.SIG_IGN))
        signal.signal(by_program, lambda *_: heard.append("the new one"))
    signal.raise_signal(by_compiler), signal.raise_signal(by_program)
    assert heard == ["the old one", "the new one"]
