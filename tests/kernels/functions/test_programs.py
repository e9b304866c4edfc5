"""Tuning a function inside a program: what counts as the same result, and what must stay untouched."""

import dataclasses
import itertools
import random
import threading

import numpy as np
import pytest
import torch

import foretune
from foretune.kernels import torch_internals
from support.functions import takes
from support.tuning import saved


def either(default, other, **options):
    """A function whose other way is faster, and so wins unless it is rejected."""

    @foretune.tunable(space={"way": [0, 1]}, name="either", **options)
    def function(*args, way=0):
        takes(2 - way)
        return (other if way else default)(*args)

    return function


def winners(folder):
    return [entry.config["way"] for entry in saved(folder)]


@dataclasses.dataclass(slots=True)
class Output:
    value: object


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, gradient: gradient * 0)


@pytest.mark.parametrize(
    ("default", "other", "cause"),
    [
        (lambda x: {"a": [Output(x * 2)]}, lambda x: {"a": [Output(x + x)]}, None),
        (lambda x: {"a": [Output(x * 2)]}, lambda x: {"a": [Output(x * 3)]}, "its result['a'][0].value: element"),
        (lambda x: x.sum().item(), lambda x: x.flip(0).sum().item(), None),
        (lambda x: x.sum().item(), lambda x: x[1:].sum().item(), "its result: element 0"),
        (lambda x: (x + 1, "yes"), lambda x: (x + 1, "no"), "its result[1] is no, not yes"),
        (lambda x: x.numpy() + 1, lambda x: x.numpy() + 2, "its result: element"),
        (lambda x: torch.fft.fft(x), lambda x: torch.fft.fft(x.cdouble()).cfloat(), None),
        (lambda x: x + 1, lambda x: x.double() + 1, "is torch.float64"),
        (lambda x: x.clone(), lambda x: x, "a view of args[0]"),
        (lambda x: x + 1, lambda x: (x.T.contiguous() + 1).T, "not contiguous"),
        (lambda x: (x.T.contiguous() + 1).T, lambda x: x + 1, None),
        (lambda x: x + 1, lambda x: x.add_(1).clone(), "args[0]: element"),
        (lambda x: x.mul_(2), lambda x: x.add_(x), None),
        (lambda x: x.mul_(2).sum(), lambda x: (x * 2).sum(), "args[0]: element"),
        (lambda x: x + 1, torch.empty_like, "was never written"),
        (lambda x: x + torch.rand(3), lambda x: torch.rand(3) + x, None),
        (lambda x: x * random.random() * np.random.rand(), lambda x: x * (random.random() * np.random.rand()), None),
        (lambda x: torch.native_dropout(x, 0.5, True), lambda x: torch.native_dropout(x + 0, 0.5, True), None),
        (lambda x: x + torch.rand(3), lambda x: x + torch.rand(6)[3:], "its result: element"),
        (lambda x: x + torch.rand(3), lambda x: x + torch.rand(6)[:3], "more or fewer random numbers"),
    ],
)
def test_a_config_must_do_all_that_the_default_does_and_tuning_leaves_no_trace(
    tuning, config_dir, default, other, cause
):
    def run(function):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        result = function(x := torch.randn(4, 3))
        return repr((result, x, torch.rand(1), random.random(), np.random.rand()))

    with tuning():
        tuned = run(either(default, other))
    assert (winners(config_dir), tuned) == ([int(not cause)], run(default if cause else other)), tuning.said
    assert (cause or "") in tuning.said


@pytest.mark.parametrize(
    ("default", "other", "cause"),
    [
        (lambda x: x * 2, lambda x: x + x, None),
        (lambda x: x * 2, NoGradient.apply, "the gradient of args[0]"),
        (lambda x: x * 2, lambda x: x.detach() * 2, "with a gradient"),
        (lambda x: x.mul_(2) is None, lambda x: x.add_(x) is None, None),
        (lambda x: x.mul_(2) is None, lambda x: x.add_(x.detach()) is None, "the gradient of args[0]"),
    ],
)
def test_gradients_are_part_of_a_call_with_grad_on(tuning, config_dir, default, other, cause):
    leaf = torch.randn(5, requires_grad=True)
    with tuning():
        result = either(default, other)(x := leaf + 0)
    assert leaf.grad is None
    (result if torch.is_tensor(result) else x).sum().backward()
    assert (winners(config_dir), leaf.grad.tolist()) == ([int(not cause)], [2] * 5), tuning.said
    assert (cause or "") in tuning.said


def test_a_config_may_not_drop_the_gradient_of_a_tensor_that_it_captured(tuning, config_dir):
    weight = torch.ones(3, requires_grad=True)
    with tuning():
        assert either(lambda x: x * weight, lambda x: x * weight.detach())(torch.ones(3)).requires_grad
    assert winners(config_dir) == [0]


def test_gradients_are_checked_for_tensors_within_an_object(tuning, config_dir):
    with tuning():
        either(lambda x: x.value * 2, lambda x: NoGradient.apply(x.value))(Output(torch.ones(3, requires_grad=True)))
    assert (winners(config_dir), "the gradient of args[0].value" in tuning.said) == ([0], True), tuning.said


def test_a_generator_that_it_captured_is_untouched(tuning, config_dir):
    def noisy(x):
        return x + torch.rand(3, generator=generator)

    generator = torch.Generator().manual_seed(1)
    with tuning():
        tuned = either(noisy, noisy)(torch.zeros(3))
    generator.manual_seed(1)
    assert (winners(config_dir), tuned.tolist()) == ([1], noisy(torch.zeros(3)).tolist()), tuning.said


def test_a_winner_is_kept_from_other_options_and_layouts(tuning, config_dir):
    @foretune.tunable(space={"way": [0, 1]}, key=["x"])
    def total(x, negate=False, reduction="sum", way=0):
        takes(2 - way)
        return x.view(-1).sum() if way else getattr(x, reduction)() * (-1 if negate else 1)

    x = torch.ones(2, 2)
    with tuning():
        total(x, False, "sum")
    calls = [(x, False, "sum"), (x.T, False, "sum"), (x, True, "sum"), (x, False, "mean")]
    assert (winners(config_dir), [total(*call) for call in calls]) == ([1], [4, 4, -4, 1])


def test_an_idle_config_is_found_though_the_output_already_holds_the_answer(tuning, config_dir):
    x = torch.randn(8)
    with tuning():
        either(lambda x, out: out.copy_(2 * x), lambda x, out: out)(x, 2 * x)
    assert winners(config_dir) == [0]


def test_configs_are_checked_under_the_callers_autocast(tuning, config_dir):
    function, x = either(lambda x: x @ x, lambda x: (x @ x).float()), torch.randn(4, 4)
    with tuning():
        function(x)
        with torch.autocast("cpu"):
            assert function(x).dtype == torch.bfloat16
    assert {entry.problem.settings.get("autocast"): entry.config["way"] for entry in saved(config_dir)} == {
        None: 1,
        "bfloat16": 0,
    }


def test_a_method_is_tuned_on_a_copy_of_its_module(tuning, config_dir):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls, self.history = torch.nn.BatchNorm1d(3), 0, []

        @foretune.tunable(space={"way": [0, 1, 2, 3]}, key=["x"])
        def forward(self, x, way=0):
            takes(4 - way)
            self.calls += way != 2
            self.history.append(x.sum() * (1 + (way == 3)))
            return self.norm(x)

    block = Block()
    with tuning():
        block(torch.randn(8, 3))
    assert (block.calls, len(block.history), block.norm.num_batches_tracked, block.norm.weight.grad) == (1, 1, 1, None)
    assert [(entry.problem.op, entry.config) for entry in saved(config_dir)] == [("Block.forward", {"way": 1})]
    assert "self.calls is 0, not 1" in tuning.said


def test_a_function_that_cannot_be_checked_fails_and_runs_as_written(tuning, config_dir):
    total, mean, count, x = torch.zeros(3), torch.zeros(3), itertools.count(), torch.ones(2, 3)
    weight = torch.ones(3, requires_grad=True)
    cases = {
        "would change a tensor": (torch.enable_grad()(lambda x: (x * weight).sum().backward()), x),
        "not among its arguments": (lambda x: total.add_(x[0]), x),
        "batch_norm": (lambda x: torch.batch_norm(x, None, None, mean, torch.ones(3), True, 0.5, 1e-5, False), x),
        "differs from run to run": (lambda x: x * next(count), x),
        "can't be copied": (lambda lock: lock.locked(), threading.Lock()),
    }
    for cause, (body, argument) in cases.items():
        function = either(body, body)
        with tuning():
            function(argument)
        assert (cause in tuning.said, saved(config_dir)) == (True, []), tuning.said
    assert (total.tolist(), mean.tolist(), weight.grad.tolist()) == ([1] * 3, [0.5] * 3, [2] * 3)


def test_a_parameter_comes_with_its_gradient(tuning, config_dir):
    def descend(rate):
        return lambda weight: None if weight.grad is None else weight.sub_(weight.grad, alpha=rate)

    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    with tuning(), torch.no_grad():
        either(descend(0.5), descend(0.25))(weight)
    assert (winners(config_dir), weight.tolist()) == ([0], [0.5] * 3)


def test_scratch_space_can_be_exempted(tuning, config_dir):
    @foretune.tunable(space={"way": [0, 1]})
    def scribble(x, scratch, way=0):
        takes(2 - way), scratch.fill_(way)
        return x + 1

    with tuning(exempt=[("scribble", "scratch")]):
        scribble(torch.ones(2), torch.zeros(2))
    assert winners(config_dir) == [1]


def test_inner_kernels_are_tuned_once_for_the_winner_and_nothing_is_timed_under_a_mode(tuning, config_dir):
    modes = []

    @foretune.tunable(space={"way": [0, 1]}, key=["x"])
    def inner(x, way=0):
        takes(2 - way)
        return x + 1

    @foretune.tunable(space={"way": [2, 4, 8]}, key=["x"])
    def outer(x, way=2):
        result = torch.cat([inner(part) for part in x.split(way)])
        takes(1 + abs(way - 4)), modes.append(torch_internals.dispatch_modes())
        return result

    with tuning(), foretune.mode("strict"):
        outer(torch.ones(16))
    assert [(entry.problem.shape, entry.config["way"]) for entry in saved(config_dir)] == [((4,), 1), ((16,), 4)]
    assert modes.count(0) > 3
