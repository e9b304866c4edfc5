"""A built-in's name is refused, and what was stored while users' ops could share one still opens."""

import functools
import pickle
import pkgutil
from types import SimpleNamespace

import pytest
import torch

import foretune
from foretune.kernels.dispatch import user_ops
from foretune.kernels.errors import DefinitionError
from foretune.kernels.ops import registry
from support.beside_torch import quarters

X = quarters(6, 8)


@pytest.fixture(autouse=True)
def own_names(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    monkeypatch.setattr(user_ops, "_origins", dict(user_ops._origins))


def define(name):
    def function(x):
        return x * x

    function.__name__ = name
    return foretune.elementwise(function)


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


def test_pickles_of_the_built_in_and_of_a_users_op_of_that_name_load_as_what_they_were():
    built_in = pickle.dumps(foretune.get_kernel("softmax", X.dtype, X.shape, "cpu"))
    # In this protocol a string has no length before it.
    op = pickle.dumps(define("renamed"), protocol=0).replace(b"Vrenamed\n", b"Vsoftmax\n")
    choice = SimpleNamespace(
        config=foretune.Config("direct", 1), source="explicit", path=None, uses_torch=False, entry=None
    )
    # What a released pickle of a `Kernel` calls.
    load_kernel = functools.partial(
        pkgutil.resolve_name("foretune.kernels.factory.kernel:_restore"), "softmax", choice, "cpu"
    )
    with pytest.raises(foretune.ForetuneError, match="my_softmax"):
        load_kernel()
    torch.testing.assert_close([pickle.loads(op)(X), load_kernel()(X)], [X * X] * 2)
    torch.testing.assert_close(pickle.loads(built_in)(X, -1), X.softmax(-1))
