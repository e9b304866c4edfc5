"""A program written against a release keeps working, and its pickles keep loading."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune.kernels.configs.workload import read_workload
from foretune.kernels.ops import registry
from support import release

FROZEN = Path(__file__).parent / "samples" / "release-0.1.0"
X = torch.linspace(-4, 4, 40).view(5, 8)


def load(name):
    return pickle.loads((FROZEN / f"{name}.pickle").read_bytes())


def with_gradient(function):
    result = function(x := X.clone().requires_grad_())
    return result, torch.autograd.grad(result.sum(), x)


@pytest.mark.parametrize(("name", "count"), [("torch_modules", 15), ("foreign_modules", 8)])
def test_pickled_modules_are_still_patched_and_can_be_unpatched(name, count, tmp_path):
    if name == "foreign_modules":
        pytest.importorskip("transformers")
    model, plain = load(name), load(name)
    assert len(foretune.unpatch(plain).swapped) == count
    assert b"foretune" not in pickle.dumps(plain)
    with foretune.record(tmp_path / "w.json"):
        results = [module(X) for module in model]
    assert sum(read_workload(tmp_path / "w.json").values()) == count
    torch.testing.assert_close(results, [module(X) for module in plain])
    torch.testing.assert_close(list(map(with_gradient, model)), list(map(with_gradient, plain)))
    torch.testing.assert_close(model[-1]._old_forward(X), plain[-1](X))


def test_pickled_kernels_keep_their_configs():
    tuned, explicit = load("kernels")
    assert (tuned.source, explicit.source) == ("exact", "explicit")
    assert tuned.config == explicit.config == release.CONFIG
    torch.testing.assert_close(with_gradient(tuned), with_gradient(F.silu))
    torch.testing.assert_close(explicit(X, alpha=0.5), F.elu(X, 0.5))


def test_pickled_user_op_runs_and_has_gradients(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    op = load("user_op")
    expected = with_gradient(lambda x: x * x[0].tanh() * 2 + x[0].relu())
    torch.testing.assert_close(with_gradient(lambda x: op(x, x[0], weight=2)), expected)
    with foretune.mode("torch"):
        torch.testing.assert_close(op(X, X[0], 2), expected[0])


def test_pickled_functions_are_the_public_ones():
    functions = load("functions")
    assert len(functions) == 20
    assert functions == {name: getattr(foretune, name) for name in functions}


def test_signatures_have_only_gained_optional_parameters():
    today = release.signatures()
    for name, released in json.loads((FROZEN / "signatures.json").read_text()).items():
        assert name in today
        if released is not None:
            positional = [p for p in released if p[1].startswith("POSITIONAL")]
            assert today[name][: len(positional)] == positional, name
            assert [p for p in released if p not in today[name]] == [], name
            added = [p for p in today[name] if p not in released]
            assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def test_commands_have_only_gained_optional_flags_and_choices():
    today, released = release.flags(), json.loads((FROZEN / "flags.json").read_text())
    for flag, (count, required, choices) in released.items():
        assert flag in today
        assert today[flag][0] == count, flag
        assert today[flag][1] <= required, flag
        assert today[flag][2] is None or (choices and set(choices) <= set(today[flag][2])), flag
    commands = {flag.split()[0] for flag in released}
    added = [flag for flag in today.keys() - released.keys() if flag.split()[0] in commands]
    assert [flag for flag in added if today[flag][1] and today[flag][0] not in ("*", "...")] == []
