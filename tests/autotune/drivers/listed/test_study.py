"""A problem's stored study is the record of its trials, and a later run goes on from it."""

import optuna
import pytest
import torch
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from foretune.autotune.sampler.space import Space
from foretune.autotune.sampler.study import Study
from foretune.autotune.session.search import tune_problem
from foretune.autotune.session.task import TuningTask
from foretune.kernels.backends import backend_named
from foretune.kernels.folders import cache_folder
from foretune.kernels.problem import Problem
from support.scripted import ScriptedProblem, ScriptedSpec
from support.tuning import EndedProcess, StepsInMemory

PROBLEM, CPU = Problem("scripted", "float32", (100,)), torch.device("cpu")


def tune(trials=None):
    subject = ScriptedProblem(ScriptedSpec(), PROBLEM, backend_named("cpu").identify(CPU), CPU)
    return tune_problem(TuningTask(PROBLEM, "run", trials), lambda mark: subject, StepsInMemory())


def test_optuna_reads_each_trials_knobs_time_state_and_failure(script):
    script.write(
        {8: 20, 16: 1, 32: 1, 64: 5, 128: 10}, spills=[16], faults={"verify 32": "error", "confirm 64": "wrong"}
    )
    assert tune().entry.config == {"block": 128}
    (path,) = cache_folder().glob("journals/run/*.log")
    study = optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(path))))
    assert [(t.params["block"], t.value, t.state.name, t.user_attrs.get("kind")) for t in study.trials] == [
        (16, None, "PRUNED", "dropped"),
        (8, 20, "COMPLETE", None),
        (32, None, "FAIL", "error"),
        (64, 5, "COMPLETE", None),
        (128, 10, "COMPLETE", None),
        (64, None, "FAIL", "wrong"),
    ]


def test_later_run_with_more_trials_adds_only_new_ones(script):
    script.write({block: 10 + abs(block - 700) for block in range(1, 1000)}, as_space=True)
    assert tune(15).trials == 15
    outcome = tune(30)
    measured = [int(block) for block in script.blocks("verify")]
    assert outcome.trials == len(measured) == len(set(measured)) == 30


def test_sampler_goes_by_the_trials_that_the_study_has_and_opens_no_second_time():
    def next_block(best):
        space, storage = Space({"block": range(1000)}), optuna.storages.InMemoryStorage()
        for block in range(50, 1000, 100):
            Study(space, storage).add((block,), abs(block - best))
        study = Study(space, storage)
        study.extend(lambda point: abs(point[0] - best), 50, 0, None, ())
        return list(study.results())[10][0]

    assert next_block(200) < 500 < next_block(800)


def test_study_of_another_space_is_not_resumed(script):
    script.write({1: 10, 2: 5})
    tune()
    script.write({1: 10, 3: 7})
    assert tune().entry.config == {"block": 3}


def test_leader_that_fails_beside_a_candidate_takes_the_blame(script):
    script.write({1: [10, 10, 10, float("nan")], 2: 20})
    outcome = tune()
    assert (outcome.entry.config, [config for config, _ in outcome.failures]) == ({"block": 2}, [{"block": 1}])


def test_gpu_that_a_fault_has_spoilt_ends_the_worker_and_not_every_later_problem(script, monkeypatch):
    def spoilt(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    script.write({1: 10})
    monkeypatch.setattr(torch.cuda, "set_device", spoilt)
    subject = ScriptedProblem(ScriptedSpec(), PROBLEM, backend_named("cpu").identify(CPU), torch.device("cuda", 0))
    with pytest.raises(EndedProcess, match="illegal access"):
        tune_problem(TuningTask(PROBLEM, "run"), lambda mark: subject, StepsInMemory())
