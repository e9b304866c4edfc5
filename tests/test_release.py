"""A program written against a release keeps working, and its pickles keep loading."""

import json
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.ops import registry
from support import release
from support.programs import run_after_torch

SAMPLES = Path(__file__).parent / "samples"
RELEASES = ["0.1.0", "0.2.0"]
X = torch.linspace(-4, 4, 40).view(5, 8)

every_release = pytest.mark.parametrize("version", RELEASES)
every_version = pytest.mark.parametrize("version", [*RELEASES, "today"])
since_row_ops = pytest.mark.parametrize("version", [*RELEASES[1:], "today"])


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))


def load(version, name):
    if version == "today":
        torch.manual_seed(0)
        return pickle.loads(pickle.dumps(release.PICKLED[name]()))
    return pickle.loads((SAMPLES / f"release-{version}" / f"{name}.pickle").read_bytes())


def frozen(version, name):
    return json.loads((SAMPLES / f"release-{version}" / f"{name}.json").read_text())


def with_gradient(function):
    result = function(x := X.clone().requires_grad_())
    return result, torch.autograd.grad(result.sum(), x)


@every_version
@pytest.mark.parametrize("name", ["torch_modules", "foreign_modules"])
def test_pickled_modules_are_still_patched_and_can_be_unpatched(version, name, tmp_path):
    if name == "foreign_modules":
        pytest.importorskip("transformers")
    model, plain = load(version, name), load(version, name)
    assert len(foretune.unpatch(plain).swapped) == len(model) >= 8
    assert b"foretune" not in pickle.dumps(plain)
    with foretune.record(tmp_path / "w.json"):
        results = [module(X) for module in model]
    assert sum(read_workload(tmp_path / "w.json").values()) == len(model)
    torch.testing.assert_close(results, [module(X) for module in plain])
    torch.testing.assert_close(list(map(with_gradient, model)), list(map(with_gradient, plain)))
    torch.testing.assert_close(model[-1]._old_forward(X), plain[-1](X))


@since_row_ops
def test_pickled_loss_is_still_patched(version):
    loss, target = load(version, "loss"), torch.arange(5)
    assert type(loss) is foretune.nn.CrossEntropyLoss
    torch.testing.assert_close(loss(X, target), F.cross_entropy(X, target, ignore_index=2))


@every_version
def test_pickled_kernels_keep_their_configs(version):
    tuned, explicit, *_ = load(version, "kernels")
    assert (tuned.source, explicit.source, tuned.path.suffix, explicit.path) == ("exact", "explicit", ".json", None)
    assert tuned.config == explicit.config == release.CONFIG
    torch.testing.assert_close(with_gradient(tuned), with_gradient(F.silu))
    torch.testing.assert_close(explicit(X, alpha=0.5), F.elu(X, 0.5))


@since_row_ops
def test_pickled_kernels_keep_the_timings_that_earn_a_node_and_stay_the_built_ins(version):
    *_, between, untuned = load(version, "kernels")
    assert (between.source, between.config, untuned.source) == ("nearest", release.CONFIG, "default")
    assert with_gradient(between)[0].grad_fn.name() == "ForetuneOpBackward"
    torch.testing.assert_close(with_gradient(between), with_gradient(torch.tanh))
    torch.testing.assert_close(untuned(X, -1), X.softmax(-1))


def test_kernels_pickle_names_one_function_and_no_class():
    opcodes = [opcode.name for opcode, _, _ in pickletools.genops(pickle.dumps(release.kernels()))]
    assert opcodes.count("STACK_GLOBAL") == 1


@since_row_ops
def test_pickled_row_op_and_its_kernel_run_and_have_gradients(version):
    expected = with_gradient(lambda x: (x - x.mean(-1, keepdim=True)) * 3 * x * x)
    for function in load(version, "row_op"):
        torch.testing.assert_close(with_gradient(lambda x, f=function: torch.mul(*f(x, 3))), expected)


def test_old_names_resolve_in_a_process_that_has_not_imported_foretune():
    program = f"""
        import pathlib, pickle, pkgutil
        Entry, Problem = map(pkgutil.resolve_name, ["foretune.kernels.store:Entry", "foretune.kernels.config:Problem"])
        print(Entry(Problem("relu", "float16", (8,)), {{}}).problem)
        for path in sorted(pathlib.Path({str(SAMPLES)!r}).glob("*/kernels.pickle")):
            print(pickle.loads(path.read_bytes())[0].source)
    """
    assert run_after_torch(program).splitlines() == ["relu float16 8", *["exact"] * len(RELEASES)]


@every_version
def test_pickled_user_op_runs_and_has_gradients(version):
    op = load(version, "user_op")
    expected = with_gradient(lambda x: x * x[0].tanh() * 2 + x[0].relu())
    torch.testing.assert_close(with_gradient(lambda x: op(x, x[0], weight=2)), expected)
    with foretune.mode("torch"):
        torch.testing.assert_close(op(X, X[0], 2), expected[0])


@every_release
def test_pickled_functions_are_the_public_ones(version):
    functions = load(version, "functions")
    assert len(functions) >= 20
    assert functions == {name: getattr(foretune, name) for name in functions}


@every_release
def test_signatures_have_only_gained_optional_parameters(version):
    today = release.signatures()
    for name, released in frozen(version, "signatures").items():
        assert name in today
        if released is not None:
            positional = [p for p in released if p[1].startswith("POSITIONAL")]
            assert today[name][: len(positional)] == positional, name
            assert [p for p in released if p not in today[name]] == [], name
            added = [p for p in today[name] if p not in released]
            assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


@every_release
def test_commands_have_only_gained_optional_flags_and_choices(version):
    today, released = release.flags(), frozen(version, "flags")
    for flag, (count, required, choices) in released.items():
        assert flag in today
        assert today[flag][0] == count, flag
        assert today[flag][1] <= required, flag
        assert today[flag][2] is None or (choices and set(choices) <= set(today[flag][2])), flag
    commands = {flag.split()[0] for flag in released}
    added = [flag for flag in today.keys() - released.keys() if flag.split()[0] in commands]
    assert [flag for flag in added if today[flag][1] and today[flag][0] not in ("*", "...")] == []
