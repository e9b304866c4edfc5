"""A built-in's name is refused, and what was stored while users' ops could share one still opens."""

import pickle
from dataclasses import replace

import pytest
import torch

import foretune
from foretune.autotune.cli import main
from foretune.kernels import backends
from foretune.kernels.configs.config_file import ConfigFile, read_config_file, with_rule
from foretune.kernels.configs.rule import Rule
from foretune.kernels.configs.workload import add_to_workload
from foretune.kernels.dispatch import user_ops
from foretune.kernels.errors import DefinitionError
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops import registry
from foretune.kernels.problem import Problem
from foretune.kernels.store import Entry, save_entries
from support.beside_torch import quarters
from support.tuning import InProcessWorker

X = quarters(6, 8)
SOFTMAX = Problem("softmax", "float32", (6, 8))
OURS = foretune.Config("register_copy", 1, 32).as_dict()
TRITONS = {"BLOCK": 8, "num_warps": 4, "num_ctas": 1, "num_stages": 3}


@pytest.fixture(autouse=True)
def own_names(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    monkeypatch.setattr(user_ops, "_origins", dict(user_ops._origins))


def define(name):
    def function(x):
        return x * x

    function.__name__ = name
    return foretune.elementwise(function)


def cpu():
    return backends.backend_named("cpu").identify(torch.device("cpu"))


def save(folder, *entries):
    path = save_entries(folder, cpu(), entries)
    forget_plans()
    return path


@pytest.mark.parametrize("name", ["softmax", "rms_norm_backward", "silu_and_mul_backward", "linear_no_bias"])
def test_op_with_a_built_ins_name_is_refused(name):
    built_in = registry.get_op(name)
    with pytest.raises(DefinitionError, match=f'"{name}" is taken by a built-in op.*my_{name}'):
        define(name)
    assert (registry.get_op(name), built_in.name) == (built_in, name)


@pytest.mark.triton
def test_triton_kernel_with_a_built_ins_name_is_refused():
    pytest.importorskip("triton")
    from support import user_kernels

    with pytest.raises(DefinitionError, match=r'"softmax" is taken.*my_softmax'):
        user_kernels.define(name="softmax")


def test_entry_and_workload_with_the_prefix_are_the_built_ins(config_dir, tmp_path):
    stored = replace(SOFTMAX, op="foretune.softmax")
    save(config_dir, Entry(stored, OURS), Entry(SOFTMAX.at((48,)), OURS), Entry(SOFTMAX, TRITONS))
    with foretune.mode("strict"), pytest.warns(foretune.ForetuneWarning, match="ignored"):
        kernel = foretune.get_kernel("softmax", X.dtype, X.shape, "cpu")
    assert (kernel.config.as_dict(), kernel.source) == (OURS, "exact")
    add_to_workload(tmp_path / "w.json", {stored: 1})
    assert foretune.warmup(workload=tmp_path / "w.json", device="cpu") == 1


@pytest.mark.parametrize("config", [OURS, TRITONS], ids=["row op", "Triton kernel"])
def test_tuning_the_built_in_keeps_the_entry_of_a_users_op_of_that_name(config, config_dir, monkeypatch):
    monkeypatch.setattr("foretune.autotune.run.device_tuner.ChildWorker", InProcessWorker)
    path = save(config_dir, Entry(SOFTMAX, config, time_us=7.0, kernel_hash="users"))
    for _ in range(2):
        command = "tune --device cpu --trials 1 --dtype float32 --op softmax --shape 6x8"
        assert main(command.split()) == 0
    entries, moved = read_config_file(path).entries, replace(SOFTMAX, op="my_softmax")
    assert set(entries) == {SOFTMAX, moved}
    assert entries[moved] == Entry(moved, config, time_us=7.0, kernel_hash="users")


def test_rule_of_the_built_in_does_not_overwrite_that_of_a_users_op(tmp_path):
    users, ours = (Rule(SOFTMAX.kind, (OURS,), {}, (), kernel_hash=owner) for owner in ("users", "ours"))
    with pytest.warns(foretune.ForetuneWarning, match="kept as .my_softmax"):
        file = with_rule(ConfigFile(tmp_path, cpu(), rules={users.key: users}), ours.key, ours)
    assert {key[0]: rule.kernel_hash for key, rule in file.rules.items()} == {"softmax": "ours", "my_softmax": "users"}


def test_pickles_of_the_built_in_and_of_a_users_op_of_that_name_load_as_what_they_were():
    built_in = pickle.dumps(foretune.get_kernel("softmax", X.dtype, X.shape, "cpu"))
    assert b"foretune.softmax" in built_in
    # In this protocol a string has no length before it.
    op = pickle.dumps(define("renamed"), protocol=0).replace(b"Vrenamed\n", b"Vsoftmax\n")
    kernel = pickle.dumps(foretune.get_kernel("renamed", X.dtype, 48, "cpu"), protocol=0)
    kernel = kernel.replace(b"Vrenamed\n", b"Vsoftmax\n")
    with pytest.raises(foretune.ForetuneError, match="my_softmax"):
        pickle.loads(kernel)
    torch.testing.assert_close([pickle.loads(op)(X), pickle.loads(kernel)(X)], [X * X] * 2)
    torch.testing.assert_close(pickle.loads(built_in)(X, -1), X.softmax(-1))
