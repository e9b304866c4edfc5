"""What a run tunes, what it starts from, where it saves, and how it resumes."""

import errno
import os
from dataclasses import replace

import pytest
import torch

from foretune.autotune.session import output_file
from foretune.kernels.backends import backend_named
from foretune.kernels.configs.config_file import read_config_file, save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.folders import cache_folder
from foretune.kernels.problem import Problem
from support.scripted import ScriptedProblem
from support.tuning import saved

pytestmark = pytest.mark.usefixtures("in_process")

HERE = backend_named("cpu").identify(torch.device("cpu"))
SHAPES = ("--shape", 1, "--shape", 2, "--shape", 3)


def problem(size, op="scripted", dtype="float32"):
    return Problem(op, dtype, (size,))


def opened(script):
    sizes = list(dict.fromkeys(shape for shape, *_ in script.steps("open")))
    script.log.unlink(missing_ok=True)
    return sizes


def test_missing_tunes_only_what_is_absent_or_stale(script, tune, config_dir):
    script.write({1: 10, 2: 5})
    tune("--shape", 1, "--shape", 2)
    save_entries(config_dir, HERE, [replace(saved(config_dir)[1], compiler="older")])
    opened(script)
    tune(*SHAPES, "--missing")
    assert opened(script) == [2, 3]
    assert tune(*SHAPES, "--missing").results == []


def test_missing_alone_renews_stale_entries_and_keeps_unknown_ones(script, tune, cli, config_dir):
    script.write({1: 10})
    tune(*SHAPES)
    save_entries(config_dir, HERE, [Entry(problem(5, "theirs"), {})])
    script.write({1: 10}, hash="second")
    ran = cli("tune", "--missing", "--device", "cpu")
    assert ran.status == 0
    assert "--import" in ran.err
    assert [entry.kernel_hash for entry in saved(config_dir)] == ["second"] * 3 + [""]


def test_missing_alone_fails_where_the_device_has_no_file(cli, tmp_path):
    ran = cli("tune", "--missing", "--device", "cpu", "--out", tmp_path / "misspelt")
    assert (ran.status, ran.out) == (1, "")
    assert f"there is no {tmp_path / 'misspelt' / HERE.file_name} to renew" in ran.err


def test_tuning_mends_a_duplicated_entry(script, tune, config_dir):
    script.write({1: 10})
    tune("--shape", 1, "--shape", 2)
    path = config_dir / HERE.file_name
    clean = path.read_text()
    line = next(line for line in clean.splitlines(keepends=True) if '"op"' in line)
    path.write_text(clean.replace(line, line * 2))
    tune("--shape", 1, "--missing")
    assert path.read_text() == clean


def test_search_starts_from_neighbours_and_other_devices(script, tune, config_dir):
    script.write({block: 100 - block for block in range(1, 60)})
    save_entries(config_dir, HERE, [Entry(problem(120), {"block": 17}, kernel_hash="old")])
    save_entries(config_dir, replace(HERE, name="Another"), [Entry(problem(100), {"block": 41})])
    save_entries(config_dir, replace(HERE, name="Odd"), [Entry(problem(100), {"block": 999})])
    tune("--trials", 4)
    assert script.blocks("verify")[:3] == ["1", "17", "41"]
    assert len(script.blocks("verify")) == 4


def test_workload_is_grouped_and_tuned_costliest_first(script, tune, tmp_path):
    script.write({1: 10})
    calls = {problem(10): 5, problem(10**6): 60, problem(1_100_000): 50, problem(10**7): 10}
    add_to_workload(tmp_path / "w.json", calls | {problem(10, "relu"): 10**9})
    tune("--workload", tmp_path / "w.json")
    assert opened(script) == [10**6, 10**7, 10]
    add_to_workload(tmp_path / "w.json", {problem(1_100_000): 500, problem(50): 1})
    tune("--workload", tmp_path / "w.json", "--missing")
    assert opened(script) == [50]


def test_kernel_that_is_no_op_may_have_any_dtype_and_filters_see_through_its_key(script, tune, tmp_path):
    script.write({1: 10})
    assert tune("--dtype", "int8:CAUSAL=True").result["flags"] == {"CAUSAL": True}
    recorded = [problem(5, dtype="int8:CAUSAL=False"), problem(5), problem(50, dtype="int8")]
    add_to_workload(tmp_path / "w.json", dict.fromkeys(recorded, 1))
    results = tune("--workload", tmp_path / "w.json", "--dtype", "int8", "--shape", 5).results
    assert [(result["dtype"], result["flags"]) for result in results] == [("int8", {"CAUSAL": False})]


def test_unreadable_file_is_refused_before_any_tuning(script, tune, config_dir):
    script.write({1: 10})
    (config_dir / HERE.file_name).write_text('{"format": 1, "entr')
    ran = tune()
    assert (ran.status, opened(script)) == (1, [])
    assert (config_dir / HERE.file_name).read_text() == '{"format": 1, "entr'


def test_user_is_told_when_lookup_would_miss_the_new_entries(script, tune, config_dir, tmp_path, monkeypatch):
    script.write({1: 10})
    assert "warning" not in tune().err
    assert "lookup doesn't search" in tune("--out", tmp_path / "out").err
    assert len(saved(tmp_path / "out")) == 1
    monkeypatch.setenv("FORETUNE_CONFIG_DIR", f"{config_dir}{os.pathsep}{tmp_path / 'out'}")
    assert f"{config_dir / HERE.file_name} comes first" in tune("--out", tmp_path / "out").err


@pytest.mark.parametrize("damage", [b"", b'{"op_code": 4, "wor'])
def test_interrupted_run_measures_nothing_finished_again(script, tune, config_dir, damage):
    script.write({1: 10, 2: 5, 3: 7}, faults={"2 verify 3": "interrupt"})
    assert tune(*SHAPES).status == 130
    assert len(saved(config_dir)) == 1
    for journal in cache_folder().glob("journals/*/*.log"):
        journal.write_bytes(journal.read_bytes() + damage)
    script.log.unlink()
    script.write({1: 10, 2: 5, 3: 7})
    assert [result["status"] for result in tune(*SHAPES).results] == ["resumed", "new", "new"]
    assert [step[:2] for step in script.steps("verify")] == [(2, "3"), (3, "1"), (3, "2"), (3, "3")]
    opened(script)
    tune(*SHAPES)
    assert opened(script) == [1, 2, 3]


@pytest.mark.parametrize("change", ["kernel", "journal"])
def test_journal_of_other_code_or_of_garbage_is_not_trusted(script, tune, change):
    script.write({1: 10, 2: 5}, faults={"verify 2": "interrupt"})
    tune()
    script.write({1: 10, 2: 5}, **({"hash": "second"} if change == "kernel" else {}))
    for journal in cache_folder().glob("journals/*/*.log") if change == "journal" else ():
        journal.write_bytes(b'\xff\x00\n{"op_code": 99}\n')
    script.log.unlink()
    assert tune().status == 0
    assert script.blocks("verify") == ["1", "2"]


def test_unwritable_cache_only_costs_the_journal(script, tune, tmp_path, monkeypatch, recwarn):
    script.write({1: 10})
    monkeypatch.setenv("FORETUNE_CACHE_DIR", str(script.path))
    ran = tune()
    assert ran.status == 0
    assert "can't resume" in ran.err


def test_full_disk_loses_nothing_saved_and_the_run_resumes(script, tune, config_dir, monkeypatch):
    script.write({1: 10, 2: 5})
    path = config_dir / HERE.file_name

    def sync(descriptor):
        if path.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        ran = tune(*SHAPES)
    assert ran.status == 1
    assert "No space left" in ran.err
    assert list(read_config_file(path).entries) == [problem(1)]
    script.log.unlink()
    assert tune(*SHAPES).status == 0
    assert {shape for shape, *_ in script.steps("verify")} == {3}


def test_budget_ends_the_wait_for_another_writer_of_the_file(script, tune, monkeypatch):
    waits, update = [], output_file.update_config_file
    monkeypatch.setattr(output_file, "update_config_file", lambda *given: waits.append(given[3]) or update(*given))
    script.write({1: 10, 2: 20}, slopes={1: 1})
    assert tune("--shape", 1, "--shape", 100, "--budget", "60s").status == 0
    assert (len(waits) > 3, max(waits) < 60) == (True, True)


def test_entry_holds_the_winners_example_and_gains_one_that_it_lacked(script, tune, config_dir, monkeypatch):
    script.write({1: 10, 2: 5})
    tune()
    monkeypatch.setattr(ScriptedProblem, "example", lambda subject, config: {"sizes": (config["block"],)})
    assert [tune().result["status"] for _ in range(2)] == ["changed", "kept"]
    assert saved(config_dir)[0].example == {"sizes": [2]}


def test_each_task_gets_a_line_as_it_ends(script, tune):
    script.write({1: 10})
    assert "[1/1] scripted float32 100: new, block=1, 1.00x vs default (1 config in " in tune().err
