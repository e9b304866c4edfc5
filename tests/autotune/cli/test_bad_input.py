"""Typos, grouped digits and failing streams, in each command that can meet them."""

import os
import sys
from dataclasses import replace

import pytest

from foretune.autotune.cli import main
from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.config import Config
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.problem import Problem
from support.tuning import spawn

RELU = Problem("relu", "float32", (4096,))
TYPOS = {replace(RELU, op="ReLU"): '"relu"', replace(RELU, dtype="flaot32"): '"float32"'}
TYPOS[replace(RELU, shape=(64, 64))] = "[4096]"

needs_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.mark.parametrize(
    "command",
    [
        "tune --device cpu --workload {workload}",
        "tune --device cpu --workload {workload} --op relu --dtype float32 --shape 4096",
        "tune --device cpu --missing",
        "check {workload}",
        "check {configs}",
        "show --device cpu",
        "show --device cpu --op relu --dtype float32 --shape 4096",
        "report",
        "merge {configs} --out {out}",
    ],
)
def test_each_typo_in_a_file_gets_its_correction(command, config_dir, tmp_path, capsys):
    if "{workload}" in command:
        add_to_workload(tmp_path / "w.json", dict.fromkeys(TYPOS, 1))
    else:
        save_entries(config_dir, host_model(), [Entry(problem, Config("direct", 1).as_dict()) for problem in TYPOS])
    main([word.format(workload=tmp_path / "w.json", configs=config_dir, out=tmp_path) for word in command.split()])
    said = "".join(capsys.readouterr())
    assert [meant for meant in TYPOS.values() if f"did you mean {meant}?" not in said] == []
    assert "--import" not in said


def test_typo_on_many_lines_gets_one_warning(config_dir, capsys):
    save_entries(config_dir, host_model(), [Entry(Problem("ReLU", "float32", (size,)), {}) for size in (1, 2, 3)])
    assert main(["report"]) == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert "line 5: lookup ignores the entry and 2 more" in warning


def test_op_that_is_merely_unknown_only_warns(config_dir, capsys):
    save_entries(config_dir, host_model(), [Entry(replace(RELU, op="relu6"), {})])
    assert main(["check"]) == 0
    assert "--import" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["check", "report", "show --device cpu"])
def test_lost_folder_is_named_once(command, config_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORETUNE_CONFIG_DIR", f"{tmp_path / 'lost'}{os.pathsep}{config_dir}")
    main(command.split())
    assert capsys.readouterr().err.count("lost, which doesn't exist") == 1


@pytest.mark.parametrize(
    ("op", "shape", "stored", "meant"),
    [
        ("relu", "4,194,304", "235904", "4194304"),
        ("relu", "1\N{NARROW NO-BREAK SPACE}280", "280", "1280"),
        ("linear", "64,768,768", "64x768x768", None),
        ("relu", "(64, 128)", "8192", None),
        ("relu", "1024,512", "524288", None),
    ],
)
def test_grouped_digits_are_still_axes_with_a_warning(op, shape, stored, meant, capsys):
    assert main(["show", "--device", "cpu", "--op", op, "--dtype", "float32", "--shape", shape]) == 0
    out, err = capsys.readouterr()
    assert f"{op} float32 {stored}\n" in out
    assert err.count(f"did you mean {meant}?") == len(err.splitlines()) == (meant is not None)


@pytest.mark.parametrize(
    ("shape", "advice"),
    [("1 048 576", "write 1048576"), ("8x1,024", "write 1024"), ("8 x 1 280", "as several"), ("4.000", "whole sizes")],
)
def test_grouped_digits_that_cannot_be_axes_are_refused(shape, advice, capsys):
    assert main(["show", "--device", "cpu", "--op", "bias_add", "--shape", shape]) == 2
    assert advice in capsys.readouterr().err


@needs_full
def test_full_stdout_is_one_line_of_error_to_the_end_of_the_process():
    with open("/dev/full", "w") as full, spawn("-m", "foretune", "show", "--device", "cpu", stdout=full) as process:
        assert process.stderr.read() == "error: can't write the output: No space left on device\n"
    assert process.returncode == 1


@needs_full
@pytest.mark.parametrize("command", ["--help", "show --help", "show --device cpu --json"])
@pytest.mark.parametrize("buffering", [1, -1, None])
def test_stdout_that_is_full_or_closed_is_one_line_of_error(command, buffering, monkeypatch, capsys):
    with open("/dev/full", "w", buffering=buffering or 1) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", buffering and full)
        assert main(command.split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: can't write the output")


@needs_full
def test_full_stderr_stops_no_command_and_changes_no_status(monkeypatch, capsys):
    with open("/dev/full", "w", buffering=1) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", full)
        assert main(["show", "--device", "cpu", "--op", "relu", "--shape", "4,194,304"]) == 0
        assert main(["tnue"]) == 2
    assert "source: default" in capsys.readouterr().out


def test_working_folder_that_is_gone_is_one_line_of_error(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert main(["tune", "--op", "relu", "--out", "here"]) == 1
    assert capsys.readouterr().err.startswith("error: the working folder is gone")
