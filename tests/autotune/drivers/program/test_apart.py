"""Tuning leaves the program as it was, and keeps to its budget. This process is the program."""

import datetime
import gc
import logging
import os
import random
import signal
import threading
import warnings
import weakref
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from foretune.autotune.drivers.program import tuner  # noqa: E402
from foretune.autotune.drivers.program.outcomes import Outcomes  # noqa: E402
from foretune.autotune.drivers.program.session import Session  # noqa: E402
from foretune.autotune.session import budget, device  # noqa: E402
from foretune.autotune.targets.base import DeviceProblem  # noqa: E402
from foretune.autotune.verify.guarded import Guarded  # noqa: E402
from foretune.kernels.configs import lookup  # noqa: E402
from foretune.kernels.configs.config_file import save_entries  # noqa: E402
from support import user_kernels as user  # noqa: E402
from support.tuning import saved  # noqa: E402
from support.user_kernels import autotuned, blocks, launch  # noqa: E402


@pytest.fixture
def join(tmp_path_factory, config_dir, monkeypatch):
    """Makes this process a new rank of the test's session."""
    folder = tmp_path_factory.mktemp("session")
    monkeypatch.setattr(device, "_LOCK_FOLDER", folder)
    monkeypatch.setattr(DeviceProblem, "timer", lambda subject: user.ScriptedTimer(lambda knobs: 99 / knobs["BLOCK"]))

    def join(**options):
        session = Session(run=folder.name, path=str(folder), steps=str(folder), out=str(config_dir), **options)
        monkeypatch.setattr(lookup, "tuner", tuner.ProgramTuner(session))
        return session

    with user.patched():
        yield join


def statuses(session):
    return [outcome.status for results in Outcomes(session).results() for outcome in results.outcomes]


def in_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_another_threads_random_draws_are_those_of_a_run_without_tuning(join):
    def seed():
        return torch.manual_seed(0), random.seed(0), np.random.seed(0)

    def draw():
        draws.append((torch.rand(1).item(), random.random(), np.random.rand()))

    def hook(arguments):
        if arguments["x"] is not x:
            in_another_thread(draw)
            torch.randn_like(torch.rand(2).normal_()), torch.randint(5, (2,)), torch.dropout(x, 0.5, True)
            random.random(), random.gauss(0, 1), np.random.rand(), np.random.normal()

    draws, x = [], torch.ones(9)
    join(), seed()
    autotuned(blocks(32, 64, pre_hook=hook))[user.grid](x, torch.empty(9), 9)
    draw()
    tuned, draws = draws, []
    seed()
    for _ in tuned:
        draw()
    assert (len(tuned) > 3, tuned) == (True, draws)


def test_programs_settings_are_kept_and_its_profiler_sees_no_tuning(join):
    def settings():
        handlers = [*map(signal.getsignal, range(1, 32))]
        caught = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("SigCgt")]
        return handlers, int(caught[0][-8:], 16) % 2**31, [*warnings.filters], [*logging.root.handlers], {**os.environ}

    session = join()
    before = settings()
    with torch.autograd.profiler.profile() as profiler:
        launch(autotuned(), 9)
    assert (settings(), statuses(session)) == (before, ["new"])
    assert "aten::clone" not in {event.name for event in profiler.function_events}


def test_error_from_the_programs_signal_handler_reaches_it_and_blames_no_config(join, config_dir):
    def give_up(number, frame):
        raise TimeoutError

    def interrupt(arguments):
        if signals:
            signal.pthread_kill(threading.main_thread().ident, signals.pop())

    join()
    kernel, signals = autotuned([*blocks(32), *blocks(64, pre_hook=interrupt)]), [signal.SIGUSR1]
    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError):
            launch(kernel, 9)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert launch(kernel, 9) == 64


def test_queued_work_is_finished_before_any_lock_is_taken(join, monkeypatch):
    """That work may be a receive, whose sender has to tune before it sends."""

    def synchronize(device=None):
        if not sender:
            sender.append(threading.Thread(target=launch, args=[kernel, 9], daemon=True))
            sender[0].start()
            sender[0].join(20)
            sender.append(sender[0].is_alive())

    join()
    kernel, sender = autotuned(), []
    device_of = lambda values: torch.device("cpu" if sender else "cuda:0")  # noqa: E731
    monkeypatch.setattr("foretune.kernels.triton_kernels.choosing.device_of", device_of)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert (launch(kernel, 9), sender[1]) == (128, False)


@pytest.mark.parametrize("runs_out", [True, False])
def test_copies_are_freed_without_the_garbage_collector(join, monkeypatch, runs_out):
    def copy(guarded):
        arenas = real(guarded)
        copies.extend(map(weakref.ref, arenas))
        return arenas

    def hook(arguments):
        if runs_out:
            raise torch.OutOfMemoryError("CUDA out of memory")

    join()
    copies, real = [], Guarded.copy
    monkeypatch.setattr(Guarded, "copy", copy)
    # The scripted timer's mock would hold them.
    monkeypatch.setattr(user.ScriptedTimer, "sampler", lambda timer, call, tensors: lambda: len((call, tensors)))
    gc.disable()
    try:
        launch(autotuned([*blocks(32), *blocks(64, pre_hook=hook)]), 9)
        assert (len(copies) > 2, [copy for copy in copies if copy() is not None]) == (True, [])
    finally:
        gc.enable()


def test_one_ranks_trouble_keeps_no_other_from_tuning(join, monkeypatch):
    session, kernel = join(), autotuned()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (10, 10))
        assert (launch(kernel, 100), statuses(session)) == (32, ["failed"])
    join()
    user.forget_plans()
    assert (launch(kernel, 100), statuses(session)) == (128, ["new"])


def test_node_that_cannot_see_the_output_folder_says_so_at_once(tmp_path, monkeypatch, capsys):
    gone = str(tmp_path / "elsewhere")
    monkeypatch.setenv(*Session(path=gone, steps=gone, out=gone).as_variable().popitem())
    monkeypatch.setattr(tuner.torch_overrides, "raise_timeouts", lambda least: None)
    with user.patched():
        tuner.start()
    assert (lookup.tuner, f"can't write to {gone}" in capsys.readouterr().err) == (None, True)


def test_timeouts_are_raised_wherever_they_are_given(monkeypatch):
    from foretune.kernels.torch_overrides import raise_timeouts

    c10d, second, day = torch.distributed.distributed_c10d, datetime.timedelta(seconds=1), datetime.timedelta(days=1)
    given = []
    monkeypatch.setattr("foretune.kernels.torch_overrides._TIMED_METHODS", {})
    monkeypatch.setattr("foretune.kernels.torch_overrides._TIMED_FUNCTIONS", ("split_group",))
    split_group = lambda *args, timeout=None: given.append([*args, timeout])  # noqa: E731
    for module in (c10d, torch.distributed):
        monkeypatch.setattr(module, "split_group", split_group)
    raise_timeouts(day)
    torch.distributed.split_group(None, [[0]], second), c10d.split_group(timeout=second), c10d.split_group(2 * day)
    assert given == [[None, [[0]], day, None], [day], [2 * day, None]]


@pytest.mark.parametrize("held", ["device", "problem"])
def test_budget_ends_a_wait_for_another_tuner(join, monkeypatch, held):
    def acquire(lock, *args, **kwargs):
        if lock.lock_file == str(path) and kwargs.get("blocking") is not False:
            clock.append(100.0)
        return real(lock, *args, **kwargs | {"timeout": 20})

    session, clock, real = join(deadline=50.0), [0.0], filelock.FileLock.acquire
    path = device.lock_path(torch.device("cpu")) if held == "device" else Path(session.path, "problem.lock")
    monkeypatch.setattr("foretune.autotune.drivers.program.call.digest", lambda key: "problem")
    monkeypatch.setattr(budget, "now", lambda: clock[-1])
    with filelock.FileLock(path):
        monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
        assert (launch(autotuned(), 9), statuses(session)) == (32, ["left"])


@pytest.mark.parametrize("stalls", [False, True])
def test_budget_ends_a_search_and_the_program_waits_for_no_long_step(join, monkeypatch, config_dir, stalls):
    def spend(arguments):
        clock.append(100.0)
        waits.append(went_on.wait(20 * stalls))

    session, clock, went_on, waits = join(deadline=50.0), [0.0], threading.Event(), []
    monkeypatch.setattr(budget, "now", lambda: clock[-1])
    monkeypatch.setattr("foretune.autotune.drivers.program.own_thread._STOP_LIMIT_S", 0)
    assert launch(autotuned([*blocks(32), *blocks(64, pre_hook=spend)]), 9) == 32
    went_on.set()
    for thread in threading.enumerate():
        if thread.name == "foretune-tuning":
            thread.join()
    assert (waits, statuses(session), saved(config_dir)) == ([stalls], ["left"], [])


def test_after_the_budget_a_new_problem_takes_no_lock_and_reads_no_file_again(join, monkeypatch):
    kernel, used = autotuned(), []
    join()
    launch(kernel, 9)
    session = join(deadline=0.0)
    user.forget_plans()
    launch(kernel, 9)
    monkeypatch.setattr(filelock.FileLock, "acquire", used.append)
    monkeypatch.setattr("foretune.autotune.session.output_file.read_config_file", used.append)
    launch(kernel, 10**3)
    assert (used, sorted(statuses(session))) == ([], ["left", "new"])


def start_again(session, monkeypatch):
    """As `foretune tune` does when it resumes, with this process as the program."""
    (results := Outcomes(session)).save()
    monkeypatch.setattr(lookup, "tuner", tuner.ProgramTuner(session))
    monkeypatch.setattr("foretune.autotune.drivers.program.call._files", {})
    user.forget_plans()
    return results


@pytest.mark.parametrize("was_saved", [True, False])
def test_resuming_keeps_an_entry_that_was_changed_since(join, monkeypatch, config_dir, was_saved):
    session, kernel = join(), autotuned()
    assert launch(kernel, 100) == 128
    [file] = (results := Outcomes(session)).results()
    model, [outcome] = file.model, file.outcomes
    if was_saved:
        results.save()
    save_entries(config_dir, model, [replace(outcome.entry, config=outcome.entry.config | {"BLOCK": 64})])
    results = start_again(session, monkeypatch)
    assert launch(kernel, 100) == 64
    results.poll(), results.save()
    assert [entry.config["BLOCK"] for entry in saved(config_dir)] == [64]


@pytest.mark.parametrize("fate", ["gone", "stale"])
def test_resuming_tunes_again_if_the_saved_entry_is_of_no_use(join, monkeypatch, config_dir, fate):
    session, kernel = join(), autotuned()
    launch(kernel, 100)
    [model] = (file.model for file in start_again(session, monkeypatch).results())
    [entry] = saved(config_dir)
    (config_dir / model.file_name).unlink()
    if fate == "stale":
        save_entries(config_dir, model, [replace(entry, kernel_hash="0" * len(entry.kernel_hash))])
    assert launch(kernel, 100) == 128
    for _ in range(2):
        start_again(session, monkeypatch)
        assert ([each.kernel_hash for each in saved(config_dir)], len(statuses(session))) == ([entry.kernel_hash], 1)


def test_files_that_took_our_closed_descriptors_are_left_alone(join, tmp_path):
    session, kernel, mine = join(), autotuned(), tmp_path / "mine"
    launch(kernel, 9)
    links = [link for link in Path("/proc/self/fd").iterdir() if link.resolve().parent == Path(session.steps)]
    mine.write_text("precious")
    with mine.open("r+") as file:
        taken = [os.dup2(file.fileno(), int(link.name)) for link in links]
    assert launch(kernel, 1000) == 128
    for descriptor in taken:
        os.close(descriptor)
    assert (len(taken), mine.read_text(), statuses(session)) == (2, "precious", ["new", "new"])
