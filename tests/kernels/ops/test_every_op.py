"""What holds for each built-in op of any family, so that a new one is tested by being defined."""

import inspect

import pytest
import torch

import foretune
from foretune.autotune.verify.verifier import make_case
from foretune.kernels.backends import backend_named
from foretune.kernels.ops import FORWARD_OPS, Call
from foretune.kernels.ops.geometry import as_tuple
from support.beside_torch import on_our_kernels

CPU = torch.device("cpu")
every_op = pytest.mark.parametrize("op", FORWARD_OPS, ids=lambda op: op.name)


def small_shape(op):
    return tuple(range(5, 5 + 3 * len(op.axes), 3))


def example_call(op):
    example = op.example(small_shape(op))
    tensors = op.random_inputs(small_shape(op), torch.float32, torch.Generator().manual_seed(0))
    return Call(tensors, example.scalars, example.options)


@every_op
def test_arguments_of_an_example_bind_to_that_example(op):
    call = example_call(op)
    args, kwargs = op.parameters.arguments(*call.tensors, *call.scalars, *call.options)
    assert op.bind(*args, **kwargs) == call


@every_op
def test_function_and_registered_op_run_our_kernel_and_have_torchs_values_and_gradients(op):
    def both_passes(function):
        call = example_call(op)
        inputs = [x.requires_grad_() for x in call.tensors if x.is_floating_point()]
        args, kwargs = op.parameters.arguments(*call.tensors, *call.scalars, *call.options)
        with torch.no_grad():
            alone = function(*args, **kwargs)
        results = as_tuple(function(*args, **kwargs))
        return alone, results, torch.autograd.grad(results, inputs, [y.detach().cos() for y in results])

    def in_torch(*args, **kwargs):
        call = op.bind(*args, **kwargs)
        return op.reference(*call.tensors, *call.scalars, *call.options)

    for home in (foretune, torch.ops.foretune) if op.has_function else (torch.ops.foretune,):
        with on_our_kernels() as launches:
            torch.testing.assert_close(both_passes(getattr(home, op.name)), both_passes(in_torch))
        assert bool(launches[op.name]) == (op.family in backend_named("cpu").templates)


@pytest.mark.usefixtures("never_torch")
@every_op
def test_default_config_passes_the_tuners_check(op):
    if op.family not in backend_named("cpu").templates:
        pytest.skip("this family has no template for CPUs")
    with on_our_kernels():
        kernel = foretune.get_kernel(op.name, torch.float32, small_shape(op), CPU)
        make_case(op, torch.float32, small_shape(op), CPU, special=True).check(kernel.call)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm", "cross_entropy", "elu"])
def test_function_has_torchs_parameters_and_out(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    expected = parameters(getattr(torch.nn.functional, name))
    assert parameters(getattr(foretune, name)) == [*expected, ("out", None)]
    assert name in foretune.__all__
    assert getattr(foretune, name).__doc__
