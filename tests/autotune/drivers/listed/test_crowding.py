import itertools

import pytest


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("waited_s", "warns"), [(0.05, False), (1000, True)])
def test_steady_times_on_a_crowded_cpu_get_a_warning(script, tune, monkeypatch, waited_s, warns):
    monkeypatch.setattr("foretune.autotune.measure.crowding.waited_s", itertools.count(7, waited_s).__next__)
    script.write({1: 10, 2: 5})
    ran = tune()
    assert (ran.status, "other work held the CPU during 1 of 1" in ran.err) == (0, warns)


@pytest.mark.parametrize(("cores", "gpus", "claimed"), [(64, 8, 1), (2, 3, 0.66), (0, 1, 0)])
def test_each_ray_gpu_reserves_a_core_and_all_fit_on_their_node(monkeypatch, cores, gpus, claimed):
    ray = pytest.importorskip("ray")
    from foretune.autotune.drivers.listed import cluster

    resources = {"GPU": gpus} | ({"CPU": cores} if cores else {})
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": resources}])
    monkeypatch.setattr(cluster, "RayTuner", lambda node, device, claim, imports: claim)
    assert cluster._tuners("all", ()) == [{"num_gpus": 1, "num_cpus": claimed}] * gpus
