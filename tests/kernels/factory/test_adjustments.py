"""A program may do to a call's tensors, between the passes, all that torch's own graph allows."""

import importlib
import importlib.util
import itertools

import pytest
import torch
import torch.nn.functional as F

import foretune
from foretune import math as fm
from foretune.kernels.ops import registry
from support.beside_torch import LOSS, MODULES, OPS, WIDTH, Subject, module_pair, on_our_kernels, quarters


def of_transformers(path, name, *arguments):
    def build():
        return module_pair(getattr(importlib.import_module(f"transformers.{path}"), name)(*arguments))

    return Subject(f"{name}{arguments}", build, "formula")


SUBJECTS = [s for s in (*OPS, *MODULES, LOSS) if s.kind in ("user op", "formula") or "cross" in s.name.lower()]
if importlib.util.find_spec("transformers"):
    SUBJECTS += [
        of_transformers("models.t5.modeling_t5", "T5LayerNorm", WIDTH),
        of_transformers("models.moshi.modeling_moshi", "MoshiRMSNorm", WIDTH),
        of_transformers("activations", "GELUActivation", True),
    ]

EDITS = {
    "in place": lambda x: x.detach().mul_(3).add_(1),
    "through data": lambda x: x.data.mul_(3).add_(1),
}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    with on_our_kernels() as counts:
        yield counts


def gradients(module, dtype, trained, edited=None, edit=None):
    x, parameters = quarters(6, WIDTH).to(dtype), list(module.to(dtype).parameters())
    wanted = {"all": [x, *parameters], "input": [x], "parameters": parameters}[trained]
    for tensor in (x, *parameters):
        tensor.requires_grad_(any(tensor is each for each in wanted))
    y = module(hidden := x * 1)
    for tensor in {"input": [hidden], "result": [y], "parameters": parameters, None: []}[edited]:
        edit(tensor)
    return y.requires_grad and torch.autograd.grad(y, wanted, quarters(*y.shape, seed=9).to(dtype), allow_unused=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)
def test_edit_that_torch_allows_leaves_the_gradients_as_they_were(subject, dtype, launches):
    for trained, edited in itertools.product(["all", "input", "parameters"], ["input", "result", "parameters"]):
        try:
            gradients(subject.build()[1], dtype, trained, edited, EDITS["in place"])
        except RuntimeError:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                gradients(subject.build()[0], dtype, trained, edited, EDITS["in place"])
            continue
        expected = gradients(subject.build()[0], dtype, trained)
        for edit in EDITS.values():
            found = gradients(subject.build()[0], dtype, trained, edited, edit)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=f"{edited} edited, {trained} trained")
    assert launches


DATA_EDITS = {"written": lambda x: x.data.zero_(), "swapped": lambda x: setattr(x, "data", x.data.flip(-1) + 1)}


@pytest.mark.parametrize("edit", DATA_EDITS.values(), ids=DATA_EDITS)
@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)
def test_gradient_that_an_edit_through_data_leaves_true_in_torch_is_true(subject, edit, launches):
    for trained, edited in itertools.product(["all", "input", "parameters"], ["input", "result", "parameters"]):
        true = gradients(subject.build()[1], torch.float32, trained) or ()
        ours, torchs = (gradients(side, torch.float32, trained, edited, edit) or () for side in subject.build())
        for expected, found, in_torch in zip(true, ours, torchs, strict=True):
            if expected is None or torch.equal(in_torch, expected):
                torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, msg=f"{edited}, {trained}")
    assert launches


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("home", [foretune, torch.ops.foretune], ids=["function", "torch.ops"])
def test_weight_of_add_rms_norm_gets_its_gradient_though_the_sum_is_edited(home, create_graph, launches):
    def gradient(edit):
        x, weight = quarters(6, WIDTH).requires_grad_(), quarters(WIDTH).requires_grad_()
        normed, total = home.add_rms_norm(x, x.flip(0), weight)
        edit(total)
        (found,) = torch.autograd.grad(normed.sum(), weight, create_graph=create_graph)
        return found, create_graph and torch.autograd.grad(found.square().sum(), x)

    torch.testing.assert_close(gradient(DATA_EDITS["written"]), gradient(id), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(EDITS["in place"])
    assert launches["add_rms_norm"] == 3


@pytest.mark.parametrize("function", [foretune.cross_entropy, torch.ops.foretune.cross_entropy])
def test_loss_keeps_the_logits_and_the_count_of_targets_that_it_met(function, launches):
    def gradient(loss_of):
        x, target = quarters(6, WIDTH).requires_grad_(), torch.tensor([0, 7, 2, -100, 2, 5])
        memory, loss = x.detach().numpy(), loss_of(x, target)
        memory[:] = 0
        target.data[0] = -100
        return torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x), x

    torch.testing.assert_close(gradient(function), gradient(F.cross_entropy))
    assert launches == {"cross_entropy": 1, "cross_entropy_backward": 2}


def test_sum_of_add_rms_norm_in_a_half_type_may_be_added_to_in_place(launches):
    def gradient(is_in_place):
        x = quarters(6, WIDTH).bfloat16().requires_grad_()
        normed, total = foretune.add_rms_norm(x, x.flip(0))
        return torch.autograd.grad(total.add_(normed) if is_in_place else total + normed, x, x.detach().flip(1))

    torch.testing.assert_close(gradient(True), gradient(False), rtol=0, atol=0)
    assert launches["add_rms_norm_backward"] == 2


def gate_and_product(x, y):
    return fm.tanh(x), x * y


def mean_and_masked(x, y):
    return x - fm.mean(x), fm.where(y > 0, x, 0) * fm.sum(y)


def masked(x, y):
    return fm.where(y > 0, x, 0) - fm.mean(x)


@pytest.mark.parametrize(
    "define",
    [
        lambda: lambda x, y: torch.ops.foretune.add_rms_norm(x, x, y[0]),
        lambda: lambda x, y: foretune.add_rms_norm(x, x, y[0]),
        lambda: foretune.elementwise(gate_and_product),
        lambda: foretune.rowwise(mean_and_masked),
        lambda: foretune.rowwise(masked),
    ],
)
def test_result_needs_a_gradient_only_where_torchs_does(define, launches):
    function, x, y = define(), quarters(6, WIDTH), quarters(6, WIDTH, seed=1).requires_grad_()
    results = function(x, y)
    assert launches
    with foretune.mode("torch"), torch.autocast("cpu"):
        expected = function(x, y)
    needs = [[each.requires_grad for each in found] for found in (results, expected)]
    assert needs[0] == needs[1]
    assert not all(needs[0])
    if any(needs[0]):
        torch.testing.assert_close(*(torch.autograd.grad(sum(found).sum(), y) for found in (results, expected)))


def test_op_whose_reference_has_no_gradients_keeps_those_of_its_expression():
    @foretune.elementwise(reference=lambda x: x.detach().square())
    def squared(x):
        return x * x

    x = quarters(6, WIDTH).requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(squared(x).sum(), x)[0], 2 * x.detach())
