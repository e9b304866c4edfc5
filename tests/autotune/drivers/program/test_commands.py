"""`foretune tune -- COMMAND` and `foretune run -- COMMAND`, with real processes."""

import itertools
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.importorskip("triton")

import foretune
from foretune.autotune.cli import main
from foretune.autotune.drivers.program import command, tuner
from support import pretend_gpu
from support.forking import fork_foretune, forking
from support.tuning import loopback_only, saved

PROGRAMS = Path(__file__).parents[3] / "programs"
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


def forked_program(patch):
    """For `subprocess`. The program is a fork of this process, in which `patch` stands in for our `sitecustomize`."""

    def start(arguments):
        sys.argv[:] = map(str, arguments[len(ON_A_GPU) :])
        pretend_gpu.pretend()
        patch()
        runpy.run_path(sys.argv[0])

    return forking(start)


@pytest.fixture
def _forked(monkeypatch):
    monkeypatch.setattr(command, "subprocess", forked_program(tuner.start))


def take_launches(folder):
    launches = [json.loads(line) for line in (folder / "launches").read_text().splitlines()]
    (folder / "launches").unlink()
    return launches


@pytest.mark.usefixtures("_forked")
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
@pytest.mark.usefixtures("_forked")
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


def test_program_keeps_its_forks_signals_and_status_and_no_config_is_blamed_for_its_end(tune, config_dir):
    status, said = tune(program=["busy_threads.py"])
    assert (status, "stopped the program" in said, "Traceback" in said) == (3, False, False), said
    assert (said.count("a child ended with 0"), "Stack (most recent call first)" in said) == (3, True), said
    assert not list(config_dir.glob("*/*.deaths"))
    subprocess.run(["git", "init", "-q", config_dir], check=True)
    seen = subprocess.check_output(["git", "-C", config_dir, "ls-files", "--others", "--exclude-standard"], text=True)
    assert {Path(name).suffix for name in seen.split()} == {".json"}


def test_compiled_functions_compute_what_they_would_and_their_kernels_are_tuned(tune, config_dir):
    status, said = tune(program=["compiled.py"])
    assert status == 0, said
    assert sorted(entry.problem.shape[0] for entry in saved(config_dir)) == [10, 100]
    assert [path.suffix for path in config_dir.iterdir()] == [".json"]


def test_node_that_shares_only_the_output_folder_takes_part(tune, tmp_path, config_dir, monkeypatch):
    for name in ("TMPDIR", "FORETUNE_CACHE_DIR"):
        (tmp_path / "local" / name).mkdir(parents=True)
        monkeypatch.setenv(name, str(tmp_path / "local" / name))
    monkeypatch.setattr("tempfile.tempdir", None)
    # Its own disk, process ids and uptime. The last command keeps the program from being process 1.
    node = ("unshare", "--mount", "--pid", "--fork", "--time", "--monotonic=100000", "sh", "-c")
    node += (f'mount -t tmpfs none {tmp_path / "local"} && mkdir "$TMPDIR" && "$@"; exit $?', "sh")
    if not shutil.which("unshare") or subprocess.run([*node, "true"], capture_output=True).returncode:
        pytest.skip("needs namespaces")
    options, program = ("--budget", "1h", "--restarts", "1"), ["faulty.py", "hang", tmp_path / "starts"]
    status, said = tune(*options, program=program, before=node)
    assert (status, len(saved(config_dir)), "1 config rejected (hang)" in said) == (0, 2, True), said


def test_command_gets_our_open_files_and_a_schedulers_warning(tmp_path, capfd):
    with (tmp_path / "kept").open("w") as file:
        os.set_inheritable(file.fileno(), True)
        script = f"echo hello > /dev/fd/{file.fileno()}; trap 'kill $!; exit 9' USR1; sleep 60 & kill -USR1 $PPID; wait"
        before = signal.signal(signal.SIGUSR1, lambda *_: None)
        try:
            status = main(["tune", "--", "sh", "-c", script])
        finally:
            signal.signal(signal.SIGUSR1, before)
    assert (status, (tmp_path / "kept").read_text()) == (9, "hello\n")


def test_signal_that_comes_as_the_command_starts_is_passed_on(monkeypatch, request):
    class SignalledAtOnce(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            if command[0] == "sleep":
                signal.raise_signal(signal.SIGUSR1)

    monkeypatch.setattr(subprocess, "Popen", SignalledAtOnce)
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    assert main(["tune", "--", "sleep", "10"]) == 128 + signal.SIGUSR1


@pytest.mark.triton
@pytest.mark.parametrize(
    ("library", "program", "options"),
    [("fla", "fla_l2norm.py", ()), ("liger_kernel", "liger_softmax.py", ("--op", "*softmax*"))],
)
@pytest.mark.usefixtures("_forked")
def test_library_is_tuned_and_then_served_with_its_winners(tune, tmp_path, config_dir, library, program, options):
    if not find_spec(library):
        pytest.skip(f"needs {library}, which `make install` fetches")
    status, said = tune(*options, program=[program])
    assert (status, len(saved(config_dir)), "warning:" in said) == (0, 2, False), said
    times = defaultdict(set)
    for launch in take_launches(tmp_path):
        times[launch["kernel"]].add(pretend_gpu.scripted_time(launch["kernel"], launch["settings"]))
    assert min(map(len, times.values())) > 3
    serving = forked_program(foretune.patch_triton)
    assert serving.Popen([*ON_A_GPU, PROGRAMS / program], env={"FORETUNE_MODE": "strict"}).wait() == 0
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
    process = fork_foretune("run", "--", sys.executable, "-c", code)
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
        (["tune", "--", "true"], 1, "error: the command launched nothing to tune; none of its processes"),
        (["tune", "--missing", "--", "true"], 1, "launched nothing to tune"),
        (["tune", "--budget", "1m", "--", "true"], 1, "launched nothing to tune"),
        (["tune", "--restarts", "2", "--", "sh", "-c", "exit 5"], 5, "exited with status 5"),
    ],
)
def test_command_that_is_wrong_or_fails_is_explained(words, status, message, capsys):
    assert (main(words), message in capsys.readouterr().err) == (status, True)
