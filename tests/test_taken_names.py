"""A built-in's name is refused, and what was stored while users' ops could share one still opens."""

import pickle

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
    assert b"foretune.softmax" in built_in
    # In this protocol a string has no length before it.
    op = pickle.dumps(define("renamed"), protocol=0).replace(b"Vrenamed\n", b"Vsoftmax\n")
    kernel = pickle.dumps(foretune.get_kernel("renamed", X.dtype, 48, "cpu"), protocol=0)
    kernel = kernel.replace(b"Vforetune.renamed\n", b"Vsoftmax\n")
    with pytest.raises(foretune.ForetuneError, match="my_softmax"):
        pickle.loads(kernel)
    torch.testing.assert_close([pickle.loads(op)(X), pickle.loads(kernel)(X)], [X * X] * 2)
    torch.testing.assert_close(pickle.loads(built_in)(X, -1), X.softmax(-1))
