"""A user's op or Triton kernel with the name of a built-in that came later. Both keep working, with their entries."""

import contextlib
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune import math as fm
from foretune.autotune.cli import main
from foretune.kernels.config import Problem
from foretune.kernels.dispatch import user_ops
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops import registry
from foretune.kernels.store import read_workload
from support.beside_torch import on_our_kernels, quarters
from support.tuning import InProcessWorker, saved

pytestmark = pytest.mark.filterwarnings("error::foretune.ForetuneWarning")

X = quarters(6, 8)
NAMES = ("softmax", "rms_norm", "softmax_backward")


@contextlib.contextmanager
def own_names():
    """Whatever is defined inside is forgotten, and the built-ins get their names back."""
    names = {op: op.name for op in registry.all_ops()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_OPS", dict(registry._OPS))
        patch.setattr(user_ops, "_origins", dict(user_ops._origins))
        try:
            yield
        finally:
            for op, name in names.items():
                object.__setattr__(op, "name", name)
            forget_plans()


@pytest.fixture(autouse=True)
def launches():
    with own_names(), on_our_kernels() as counts:
        yield counts


def define(name):
    def function(x):
        return fm.tanh(x) * x

    function.__name__ = name
    return foretune.elementwise(function)


def trained(function):
    result = function(x := X.clone().requires_grad_())
    return result, torch.autograd.grad(result, x, X.flip(0))


def run_built_ins():
    """By way of a module, a function and `torch.ops`."""
    expected = trained(lambda x: F.rms_norm(x.softmax(-1), [8]))
    model = torch.nn.Sequential(torch.nn.Softmax(-1), torch.nn.RMSNorm(8))
    foretune.patch(model)
    torch.testing.assert_close(trained(model), expected)
    for home in (foretune, torch.ops.foretune):
        torch.testing.assert_close(trained(lambda x, home=home: home.rms_norm(home.softmax(x, -1), [8])), expected)


@pytest.mark.parametrize("name", NAMES)
def test_both_run_and_are_recorded_apart(name, launches, tmp_path):
    run_built_ins()
    mine = define(name)
    launches.clear()
    with foretune.record(tmp_path / "w.json"):
        run_built_ins()
        torch.testing.assert_close(trained(mine), trained(lambda x: x.tanh() * x))
    assert (launches[name], launches[f"foretune.{name}"]) == (1, 3)
    shapes = {problem.op: problem.shape for problem in read_workload(tmp_path / "w.json")}
    assert (shapes[name], shapes[f"foretune.{name}"]) == ((48,), (6, 8))


def test_pickled_kernel_of_the_built_in_loads_as_that_whoever_has_the_name():
    before = pickle.dumps(foretune.get_kernel("softmax", X.dtype, X.shape, "cpu"))
    with own_names():
        define("softmax")
        after = pickle.dumps(foretune.get_kernel("foretune.softmax", X.dtype, X.shape, "cpu"))
        torch.testing.assert_close(pickle.loads(before)(X, -1), X.softmax(-1))
    torch.testing.assert_close(pickle.loads(after)(X, -1), X.softmax(-1))


def test_pickled_kernel_of_the_users_op_is_never_taken_for_the_built_in():
    with own_names():
        mine = define("softmax")
        op, kernel = pickle.dumps(mine), pickle.dumps(foretune.get_kernel("softmax", X.dtype, 48, "cpu"))
    with pytest.raises(foretune.ForetuneError, match="import the module that defines it"):
        pickle.loads(kernel)
    torch.testing.assert_close([pickle.loads(op)(X), pickle.loads(kernel)(X)], [X.tanh() * X] * 2)
    run_built_ins()


@pytest.fixture
def user():
    pytest.importorskip("triton")
    from support import user_kernels

    return user_kernels


@pytest.mark.triton
@pytest.mark.parametrize("name", NAMES)
def test_triton_kernel_takes_the_name_and_keeps_its_entries(name, user, launches, config_dir, tmp_path):
    from support.recording_driver import interpreting

    run_built_ins()
    user.save(config_dir, {Problem(name, "float32", (100,)): user.stored(64)})
    run_built_ins()
    with interpreting(), foretune.mode("strict"):
        kernel = user.define(name=name)
        assert user.launch(kernel, 100) == 64
    assert registry.find_user_kernel(name)
    with foretune.record(tmp_path / "w.json"):
        run_built_ins()
    assert {f"foretune.{name}", name} & {p.op for p in read_workload(tmp_path / "w.json")} == {f"foretune.{name}"}


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The name of a user's module with an op called `softmax`. The tuner runs in this process."""
    source = "import foretune\n\n@foretune.elementwise\ndef softmax(x):\n    return x * foretune.math.tanh(x)\n"
    (tmp_path / "my_softmax.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("foretune.autotune.run.device_tuner.ChildWorker", InProcessWorker)
    yield "my_softmax"
    sys.modules.pop("my_softmax", None)


TUNE = ("tune", "--device", "cpu", "--trials", "1", "--dtype", "float32")


def test_both_are_tuned_and_checked_with_import(module, config_dir, capsys):
    with own_names():
        assert main([*TUNE, "--import", module, "--op", "softmax,foretune.softmax", "--shape", "6x8"]) == 0
        assert {entry.problem[::2] for entry in saved(config_dir)} == {("softmax", (48,)), ("foretune.softmax", (6, 8))}
        assert main(["check", "--import", module]) == 0
        assert "entries checked: 2, faults: 0" in capsys.readouterr().out
        with foretune.mode("strict"):
            sys.modules[module].softmax(X), foretune.softmax(X, -1)
