import json
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import foretune
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.errors import FileError, UsageError
from foretune.kernels.observe import hook, recording
from foretune.kernels.problem import Problem
from support.programs import run_after_torch

X = torch.ones(4, 8)
RELU = Problem("relu", "float32", (32,))

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "workload.json"


def relus(count):
    for _ in range(count):
        foretune.relu(X)


def test_calls_inside_the_block_are_counted_once_each_in_a_versioned_file(path):
    relus(1)
    with foretune.record(path):
        relus(2)
        foretune.relu(X.clone(), inplace=True)
        foretune.relu(X, out=torch.empty(0))
        foretune.silu_and_mul(X.bfloat16())
    relus(1)
    assert not hook.active
    assert read_workload(path) == {RELU: 4, Problem("silu_and_mul", "bfloat16", (4, 4)): 1}
    assert json.loads(path.read_text())["format"] == 2


def test_calls_that_go_to_torch_are_recorded_unless_no_entry_could_apply(path):
    fixed = foretune.get_kernel("relu", "float32", 32, "cpu", config=foretune.Config("direct", 1))
    with foretune.record(path):
        with foretune.mode("torch"):
            relus(1)
        foretune.relu(X.double())
        fixed(X)
    assert read_workload(path) == {RELU: 1}


def test_backward_ops_are_recorded(path):
    with foretune.record(path):
        foretune.silu(X.clone().requires_grad_()).backward(X)
    assert {problem.op: calls for problem, calls in read_workload(path).items()} == {
        "silu": 1,
        "silu_backward": 1,
    }


def test_later_and_nested_blocks_add_each_call_once_to_each_file(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with foretune.record(path):
        relus(1)
    with foretune.record(path.name):
        with foretune.record(path), foretune.record("other.json"):
            monkeypatch.chdir(tmp_path.parent)
            relus(2)
        relus(4)
    assert read_workload(path) == {RELU: 7}
    assert read_workload(tmp_path / "other.json") == {RELU: 2}


def test_block_that_raises_keeps_its_counts_and_its_error(path):
    def fail():
        relus(3)
        raise KeyError

    with pytest.raises(KeyError), foretune.record(path):
        fail()
    assert read_workload(path) == {RELU: 3}


def test_threads_lose_no_calls(path):
    with foretune.record(path), ThreadPoolExecutor(4) as pool:
        list(pool.map(relus, [200] * 4))
    assert read_workload(path) == {RELU: 800}


@forks
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forked_workers_add_their_own_calls_and_not_their_parents(path):
    with foretune.record(path):
        relus(5)
        workers = [multiprocessing.get_context("fork").Process(target=relus, args=(10,)) for _ in range(3)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    assert read_workload(path) == {RELU: 35}


def test_process_that_is_killed_has_saved_each_problem_and_all_but_its_last_seconds(path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(hook, "now", lambda: clock[0])
    with foretune.record(path):
        relus(3)
        assert read_workload(path) == {RELU: 1}
        clock[0] += 6 * 10**9
        relus(1)
        assert read_workload(path) == {RELU: 4}


def test_slow_saves_are_put_off(path, monkeypatch):
    clock, add = [0], recording.add_to_workload

    def slowly(*args):
        clock[0] += 2 * 10**9
        add(*args)

    monkeypatch.setattr(hook, "now", lambda: clock[0])
    monkeypatch.setattr(recording, "add_to_workload", slowly)
    with foretune.record(path):
        for size in range(1, 6):
            foretune.relu(torch.ones(size))
        assert len(read_workload(path)) == 1
    assert len(read_workload(path)) == 5


def test_file_that_holds_something_else_is_refused_up_front_and_kept(path):
    path.write_text("notes")
    with pytest.raises(FileError, match=path.name), foretune.record(path):
        pytest.fail("the block ran")
    assert path.read_text() == "notes"
    assert not hook.active


@pytest.mark.parametrize("bad", ["", None, 3, b"w.json", "a\0b"])
def test_what_is_not_a_path_is_refused(bad):
    with pytest.raises(UsageError, match="path of a file"), foretune.record(bad):
        pytest.fail("the block ran")


def test_file_that_is_broken_for_a_while_stops_no_call_and_loses_none(path):
    with foretune.record(path):
        path.write_text("{")
        relus(2)
        path.unlink()
    assert read_workload(path) == {RELU: 2}


def test_bad_path_in_the_environment_is_only_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("FORETUNE_RECORD", str(tmp_path))
    with pytest.warns(foretune.ForetuneWarning, match="FORETUNE_RECORD.*nothing is recorded"):
        recording._follow_environment()
    assert not hook.active


def test_environment_records_a_program_that_never_imports_the_tuner_or_transformers(path):
    program = (
        "import sys, torch, foretune; m = torch.nn.ReLU(); foretune.patch(m); [m(torch.ones(32)) for _ in 'abc'];"
        "assert not {'transformers', 'foretune.autotune'} & set(sys.modules)"
    )
    with foretune.record(path):
        relus(2)
        run_after_torch(program, FORETUNE_RECORD=path)
    assert read_workload(path) == {RELU: 5}


@pytest.mark.parametrize("last_save", [False, True])
@pytest.mark.parametrize(
    ("step", "is_done"), [("fsync", False), ("replace", False), ("replace", True), ("open", False)]
)
def test_interrupt_anywhere_in_a_save_loses_no_call_and_counts_none_twice(path, monkeypatch, step, is_done, last_save):
    real = getattr(os, step)

    def interrupt(*args):
        monkeypatch.setattr(os, step, real)
        if is_done:
            real(*args)
        raise KeyboardInterrupt

    def program():
        relus(100)
        monkeypatch.setattr(os, step, interrupt)
        if not last_save:
            foretune.relu(torch.ones(5))  # A new problem is saved at once.

    with pytest.raises(KeyboardInterrupt), foretune.record(path):
        program()
    assert read_workload(path) == {RELU: 100} | ({} if last_save else {replace(RELU, shape=(5,)): 1})
    assert not hook.active


def test_calls_whose_last_save_is_interrupted_twice_are_saved_at_exit(path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    def program(patch):
        relus(3)
        patch.setattr(os, "fsync", interrupt)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), foretune.record(path):
        program(patch)
    recording._save_all()
    assert read_workload(path) == {RELU: 3}


def test_call_that_comes_back_from_below_autograd_is_counted_once_with_no_backward_pass_of_ours(path):
    followed = []
    with foretune.record(path):
        hook.report(RELU, "torch", [X], hook.start(), lambda: relus(1), "relu", followed.append, backward=(RELU,))
    assert (read_workload(path), followed, "with_gradients" in path.read_text()) == ({RELU: 1}, [], False)
