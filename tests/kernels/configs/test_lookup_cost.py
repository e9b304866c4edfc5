"""A lookup costs about the same however many entries there are."""

import os
import random

import pytest
import torch

from foretune.kernels.backends.cpu.host import host_model
from foretune.kernels.config import Config
from foretune.kernels.configs import lookup
from foretune.kernels.configs.config_file import save_entries
from foretune.kernels.configs.entry import Entry
from foretune.kernels.ops import get_op
from foretune.kernels.problem import Problem
from support.work import calls_made


def shapes(op, count, seed, bits=24):
    rng, rank = random.Random(seed), len(op.axes)
    return {tuple(int(2 ** rng.uniform(2, 2 + bits / rank)) for _ in range(rank)) for _ in range(count)}


def save(folder, op, tuned, config=None):
    knobs = (config or Config("direct", 1)).as_dict()
    save_entries(folder, host_model(), [Entry(Problem(op.name, "float32", shape), knobs) for shape in tuned])


@pytest.mark.parametrize("name", ["relu", "bias_add", "sum", "linear"])
def test_new_shape_costs_about_the_same_among_a_hundred_times_the_entries(config_dir, name):
    op = get_op(name)

    def look_up(seed):
        # Some of these lie beyond every entry.
        for shape in shapes(op, 40, seed, bits=33):
            lookup.choose(op, torch.float32, shape, host_model())

    work = []
    for count in (10, 1000):
        save(config_dir, op, shapes(op, count, seed=0))
        look_up(1)
        work.append(calls_made(lambda: look_up(2)))
    assert work[1] < 3 * work[0]


def test_sizes_that_one_entry_serves_share_one_choice(config_dir):
    relu = get_op("relu")
    save(config_dir, relu, [(4096,)])
    first, second = (lookup.choose(relu, torch.float32, (size,), host_model()) for size in (4000, 5000))
    assert first is second


def test_many_bad_entries_give_one_warning(config_dir):
    relu = get_op("relu")
    save(config_dir, relu, [(size,) for size in range(100, 150)], Config("register_copy", 1, 24))
    with pytest.warns(Warning, match="and 49 more") as caught:
        assert lookup.choose(relu, torch.float32, (99,), host_model()).source == "default"
    assert len(caught) == 1


def test_only_a_long_run_of_lookups_that_may_lag_stops_looking_at_the_files(config_dir, monkeypatch):
    relu, clock, looks, stat = get_op("relu"), [0.0], [], os.stat
    save(config_dir, relu, [(4096,)])
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def source(**options):
        return lookup.choose(relu, torch.float32, (9,), host_model(), **options).source

    for _ in range(300):
        source(may_lag=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda *args, **kwargs: looks.append(args) or stat(*args, **kwargs))
        assert (source(may_lag=True), looks) == ("default", [])
        source()
        assert looks
    save(config_dir, relu, [(9,)])
    clock[0] += 1
    assert source(may_lag=True) == "exact"
