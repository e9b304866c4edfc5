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
from foretune.kernels import backends, folders
from foretune.kernels.config import Problem
from foretune.kernels.dispatch import user_ops
from foretune.kernels.factory import forget_plans
from foretune.kernels.ops import registry
from foretune.kernels.store import Entry, read_workload, save_entries
from support.beside_torch import on_our_kernels, quarters
from support.tuning import InProcessWorker, saved

pytestmark = pytest.mark.filterwarnings("error::foretune.ForetuneWarning")

X = quarters(6, 8)
MINE, BUILT_INS = foretune.Config("register_copy", 1, 16), foretune.Config("register_copy", 1, 32)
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


def save(folder, op, shape, config):
    model = backends.backend_named("cpu").identify(torch.device("cpu"))
    knobs = config if isinstance(config, dict) else config.as_dict()
    save_entries(folder, model, [Entry(Problem(op, "float32", shape), knobs)])
    forget_plans()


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


@pytest.mark.parametrize("name", NAMES)
def test_strict_program_passes_with_the_file_that_it_had(name, config_dir):
    save(config_dir, name, (48,), MINE)
    with foretune.mode("strict"):
        trained(foretune.nn.Softmax(-1)), trained(foretune.nn.RMSNorm(8))
        mine = define(name)
        trained(foretune.nn.Softmax(-1)), trained(foretune.nn.RMSNorm(8))
        torch.testing.assert_close(mine(X), X.tanh() * X)
        assert foretune.get_kernel(name, X.dtype, 48, "cpu").config == MINE
        with pytest.raises(foretune.NotTunedError, match=rf"--op foretune\.{name} "):
            foretune.get_kernel(f"foretune.{name}", X.dtype, X.shape, "cpu")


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


def test_both_are_tuned_with_import_and_checked_with_or_without_it(module, config_dir, capsys):
    with own_names():
        assert main([*TUNE, "--import", module, "--op", "softmax,foretune.softmax", "--shape", "6x8"]) == 0
        assert {entry.problem[::2] for entry in saved(config_dir)} == {("softmax", (48,)), ("foretune.softmax", (6, 8))}
        assert main(["check", "--import", module]) == 0
        assert "entries checked: 2, faults: 0" in capsys.readouterr().out
        with foretune.mode("strict"):
            sys.modules[module].softmax(X), foretune.softmax(X, -1)
    assert main(["check"]) == 0
    said = capsys.readouterr()
    assert "entries checked: 1, faults: 0" in said.out
    assert "--import" in said.err
    with foretune.mode("strict"):
        assert foretune.get_kernel("softmax", X.dtype, X.shape, "cpu").source == "exact"


TRITONS = {"BLOCK": 8, "num_warps": 4, "num_ctas": 1, "num_stages": 3}


@pytest.mark.parametrize(("shape", "config"), [((48,), MINE), ((6, 8), TRITONS), ((6, 8, 2), TRITONS)])
def test_entry_of_a_namesake_that_is_not_imported_is_no_fault_and_no_obstacle(shape, config, config_dir, capsys):
    save(config_dir, "softmax", shape, config)
    save(config_dir, "softmax", (6, 16), BUILT_INS)
    assert foretune.get_kernel("softmax", X.dtype, X.shape, "cpu").config == BUILT_INS
    foretune.warmup(ops=["softmax"], dtypes=["float32"], device="cpu")
    main(["check", "--json"])
    said = capsys.readouterr().out
    assert "--import" in said
    assert not [kind for kind in ('"invalid"', '"unusable"') if kind in said]
    assert main(["show", "--device", "cpu"]) == 0


def test_bad_entry_of_the_built_in_is_still_one_and_takes_no_other_with_it(config_dir):
    save(config_dir, "softmax", (6, 8), BUILT_INS.as_dict() | {"strategy": "regster_copy"})
    save(config_dir, "softmax", (6, 16), TRITONS)
    with pytest.warns(foretune.ForetuneWarning, match="regster_copy.*the entry is ignored$"):
        foretune.softmax(X, -1)
    assert main(["check"]) == 1


def test_built_in_keeps_its_shipped_entries_which_the_users_op_never_meets(config_dir):
    save(folders.SHIPPED, "softmax", (6, 8), BUILT_INS)
    save(config_dir, "softmax", (48,), MINE)
    define("softmax")
    assert foretune.get_kernel("softmax", X.dtype, 48, "cpu").config == MINE
    kernel = foretune.get_kernel("foretune.softmax", X.dtype, X.shape, "cpu")
    assert (kernel.config, kernel.source) == (BUILT_INS, "exact")


@pytest.mark.triton
def test_triton_kernel_never_meets_the_built_ins_entries(user, config_dir):
    from support.recording_driver import interpreting

    user.save(folders.SHIPPED, {Problem("softmax", "float32", (100, 6)): BUILT_INS.as_dict()})
    user.save(config_dir, {Problem("softmax", "float32", (128, 6)): user.stored(64)})
    with interpreting():
        kernel = user.define(name="softmax", key=["n", "FAULT"])
        kernel[user.grid](x := torch.ones(100), torch.empty_like(x), 100, FAULT=6)
    assert kernel.best_config.kwargs["BLOCK"] == 64


def test_tuning_the_built_in_never_overwrites_a_namesakes_entry(module, config_dir):
    save(config_dir, "softmax", (6, 8), TRITONS)
    assert main([*TUNE, "--op", "softmax", "--shape", "6x8"]) == 0
    assert {e.problem.op: "BLOCK" in e.config for e in saved(config_dir)} == {
        "softmax": True,
        "foretune.softmax": False,
    }


def test_saving_a_namesakes_entry_never_overwrites_the_built_ins(config_dir):
    save(config_dir, "softmax", (6, 8), BUILT_INS)
    save(config_dir, "softmax", (6, 8), TRITONS)
    assert {e.problem.op: e.config for e in saved(config_dir)} == {
        "softmax": TRITONS,
        "foretune.softmax": BUILT_INS.as_dict(),
    }
