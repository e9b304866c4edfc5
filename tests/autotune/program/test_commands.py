"""`foretune tune -- COMMAND` and `foretune run -- COMMAND`, with real processes."""

import itertools
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.importorskip("triton")

from foretune.autotune.cli import main
from foretune.autotune.program.command import environment_for
from support import pretend_gpu
from support.tuning import loopback_only, saved, spawn

PROGRAMS = Path(__file__).parents[2] / "programs"
ON_A_GPU = (sys.executable, pretend_gpu.__file__, sys.executable)


@pytest.fixture
def tune(capfd, tmp_path, monkeypatch):
    """Tunes a program of `PROGRAMS` on the stand-in GPU, and gives the status and all that was printed."""
    monkeypatch.setenv("PRETEND_GPU_LOG", str(tmp_path / "launches"))

    def tune(*options, program, before=()):
        name, *arguments = program
        status = main(["tune", *options, "--", *before, *ON_A_GPU, str(PROGRAMS / name), *map(str, arguments)])
        return status, "".join(capfd.readouterr())

    return tune


def take_launches(folder):
    launches = [json.loads(line) for line in (folder / "launches").read_text().splitlines()]
    (folder / "launches").unlink()
    return launches


def test_crash_is_recorded_and_only_the_same_command_starts_the_program_again(tune, tmp_path, config_dir):
    program = ["faulty.py", "crash", starts := tmp_path / "starts"]
    status, said = tune(program=program)
    assert (status, starts.read_text(), len(saved(config_dir))) == (128 + signal.SIGSEGV, "1", 1)
    assert "the config BLOCK=64 num_ctas=1 num_stages=3 num_warps=4 stopped the program (crash" in said
    take_launches(tmp_path)
    status, said = tune(program=program)
    assert (status, "1 config rejected (crash)" in said) == (0, True), said
    assert [entry.problem.shape[0] for entry in saved(config_dir)] == [10, 100]
    timed = {launch["settings"]["BLOCK"] for launch in take_launches(tmp_path) if launch["timed"]}
    assert timed == {32, 128}


@pytest.mark.parametrize("fault", ["hang", "illegal access"])
def test_restarts_outlast_a_config_that_stops_the_program(tune, tmp_path, config_dir, fault):
    status, said = tune("--restarts", "3", program=["faulty.py", fault, starts := tmp_path / "starts"])
    assert (status, starts.read_text(), len(saved(config_dir))) == (0, "2", 2), said
    assert f"1 config rejected ({fault})" in said


def test_two_ranks_tune_each_problem_once_and_outwait_each_other(tune, tmp_path, config_dir):
    status, said = tune(program=["two_ranks.py", tmp_path / "store"], before=loopback_only())
    assert status == 0, said
    assert [entry.problem.shape[0] for entry in saved(config_dir)] == [10, 100, 1000]
    timed = [launch["pid"] for launch in take_launches(tmp_path) if launch["timed"]]
    assert len(set(timed)) == 2
    assert len(list(itertools.groupby(timed))) <= 3, "the ranks timed at once"
    assert said.count("(3 configs in") == 3


@pytest.mark.triton
@pytest.mark.parametrize(
    ("library", "program", "options"),
    [("fla", "fla_l2norm.py", ()), ("liger_kernel", "liger_softmax.py", ("--op", "*softmax*"))],
)
def test_library_is_tuned_and_then_served_with_its_winners(tune, tmp_path, config_dir, library, program, options):
    if not find_spec(library):
        pytest.skip(f"needs {library}, which `make install` fetches")
    status, said = tune(*options, program=[program])
    assert (status, len(saved(config_dir)), "warning:" in said) == (0, 2, False), said
    times = defaultdict(set)
    for launch in take_launches(tmp_path):
        times[launch["kernel"]].add(pretend_gpu.scripted_time(launch["kernel"], launch["settings"]))
    assert min(map(len, times.values())) > 3
    environment = environment_for(ON_A_GPU, {"FORETUNE_MODE": "strict"})
    subprocess.run([*ON_A_GPU, PROGRAMS / program], env=environment, check=True)
    served = [
        (each["kernel"], pretend_gpu.scripted_time(each["kernel"], each["settings"]))
        for each in take_launches(tmp_path)
    ]
    assert sorted(served) == sorted((kernel, min(alike)) for kernel, alike in times.items())


def test_run_keeps_a_sitecustomize_imports_nothing_early_and_leaves_signals_to_the_command(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code = """if True:
        import signal, sitecustomize, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        early = {"torch", "triton", "foretune"} & set(sys.modules)
        import triton
        print(sitecustomize.MARK, early, triton.runtime.Autotuner.run.__code__.co_filename.endswith("patching.py"))
        print("foretune.autotune" in sys.modules, flush=True)
        signal.pause()
    """
    process = spawn(
        "-c",
        "import sys; from foretune.autotune.cli import main; main(sys.argv[1:])",
        "run",
        "--",
        sys.executable,
        "-c",
        code,
    )
    said = [process.stdout.readline().strip() for _ in range(2)]
    process.terminate()
    assert (said, process.wait()) == (["theirs set() True", "False"], 7), process.stderr.read()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["run"], 2, "give the command after --"),
        (["tune", "--"], 2, "give the command after --"),
        (["run", "--", "train.py"], 2, "did you mean `-- python train.py`?"),
        (["tune", "relu"], 2, "unexpected argument 'relu'"),
        (["tune", "--restarts", "1", "--op", "relu"], 2, "are for tuning a program"),
        (["tune", "--shape", "4", "--", "true"], 2, "--shape can't go with a command"),
        (["tune", "--", "true"], 0, "launched nothing to tune"),
        (["tune", "--restarts", "2", "--", "sh", "-c", "exit 5"], 5, "exited with status 5"),
    ],
)
def test_command_that_is_wrong_or_fails_is_explained(words, status, message, capsys):
    assert (main(words), message in capsys.readouterr().err) == (status, True)
