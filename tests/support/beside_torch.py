"""Every op and every module that `patch` swaps, each with its twin in torch, and a count of our kernels' launches."""

import collections
import contextlib
import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn

import foretune
from foretune import math as fm
from foretune.kernels import backends
from foretune.kernels.factory import autograd, forget_plans
from foretune.kernels.ops import Call, all_ops, get_op, registry
from foretune.kernels.ops.rowwise import Extent
from support import release

WIDTH = 8
TORCHS = {"sum": torch.sum, "amax": torch.amax, "linear": nn.functional.linear}


class Subject(NamedTuple):
    """`build()` gives our module and torch's, with equal parameters. Both take one tensor of `WIDTH` columns."""

    name: str
    build: Callable[[], tuple[nn.Module, nn.Module]]
    kind: str
    """`op`, `user op`, `module`, or `formula` for a module that torch computes in many steps."""

    @property
    def has_products(self):
        return self.name.lower().startswith(("linear", "conv1d"))


class Calling(nn.Module):
    """An op, with parameters for its tensors after the first."""

    def __init__(self, function, shapes, rest):
        super().__init__()
        self.function, self.rest, self.names = function, rest, [f"p{index}" for index in range(len(shapes))]
        for index, shape in enumerate(shapes):
            setattr(self, f"p{index}", nn.Parameter(quarters(*shape, seed=index + 1)))

    def forward(self, x):
        return self.function(x, *[getattr(self, name) for name in self.names], *self.rest)


class Scoring(nn.Module):
    """A loss, with targets that are made of its input."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x):
        x = x.reshape(-1, x.size(-1))
        return self.loss(x, x.argmin(-1))


def quarters(*shape, seed=0):
    """Numbers with ties, values on the kinks, and exact sums."""
    return torch.randint(-14, 15, shape, generator=torch.Generator().manual_seed(seed)) / 4


def _op_pair(op, function, shapes, rest):
    ours = function or foretune.get_kernel(op.name, torch.float32, op.default_shapes[0], device="cpu")
    return Calling(ours, shapes, rest), Calling(TORCHS.get(op.name, op.reference), shapes, rest)


def module_pair(module):
    ours = copy.deepcopy(module)
    assert foretune.patch(ours).swapped
    return ours, copy.deepcopy(module)


def _row_pair(op, function):
    """One result from one tensor, with parameters for the weights. Any other input is made of that tensor."""
    example = op.example((1, WIDTH))

    def calling(finish):
        def call(x, *weights):
            x = x.reshape(-1, WIDTH) if Extent.ROW in op.extents else x
            others = {Extent.ELEMENT: lambda: x.flip(-1), Extent.ROW: lambda: x.argmin(-1)}
            tensors = (x, *[others[extent]() for extent in op.extents[1:] if extent in others], *weights)
            result = finish(Call(tensors, example.scalars, example.options))
            return result[0] + result[1] if len(op.program.results) > 1 else result

        return Calling(call, [(WIDTH,)] * op.extents.count(Extent.COLUMN), ())

    ours = calling(lambda call: function(*op.arguments(call)))
    return ours, calling(lambda call: op.reference(*call.tensors, *call.scalars, *call.options))


def _op_subjects(op, function=None, kind="op"):
    if op.family == "rowwise":
        # On a CPU, torch computes `rms_norm` in many steps.
        kind = "formula" if "rms_norm" in op.name else kind
        yield Subject(op.name, functools.partial(_row_pair, op, function or getattr(foretune, op.name)), kind)
        return
    # The last axis of each example's first tensor is `WIDTH`, or half of it for a gated op.
    example = op.example((WIDTH,) * len(op.axes))
    rest = (-1, False) if op.family == "reduction" else (*example.scalars, *example.options)
    function = function or getattr(foretune, op.name, None)
    yield Subject(op.name, functools.partial(_op_pair, op, function, example.shapes[1:], rest), kind)
    if op.family == "matmul":
        yield Subject("linear_without_bias", functools.partial(_op_pair, op, function, [(5, WIDTH)], ()), kind)


def _user_subjects():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_OPS", dict(registry._OPS))

        @foretune.elementwise
        def blend(a, b, weight: float = 0.25):
            return fm.tanh(a / 2) * b * weight + b

        @foretune.elementwise
        def masked(x, mask):
            return fm.where(mask > 0, x * x, 0)

        @foretune.rowwise
        def centred(x, weight):
            return (x - fm.mean(x * weight)) / (1 + fm.amax(abs(x)))

        return [s for f in (blend, masked, centred) for s in _op_subjects(get_op(f.__name__), f, "user op")]


def _row_modules():
    modules = [nn.Softmax(-1), nn.LogSoftmax(-1), nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)]
    if importlib.util.find_spec("transformers"):
        from transformers.models.llama.modeling_llama import LlamaRMSNorm

        modules.append(LlamaRMSNorm(WIDTH))
    for module in modules:
        for seed, parameter in enumerate(module.parameters(), 1):
            parameter.data = quarters(WIDTH, seed=seed)
    return modules


def _module_subjects():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        modules = [*release.torch_modules(), *_row_modules()]
        modules += release.foreign_modules() if importlib.util.find_spec("transformers") else []
    for module in modules:
        name = type(module).__name__
        is_formula = name in ("AccurateGELUActivation", "FastGELUActivation", "NewGELUActivation") or "RMS" in name
        yield Subject(name, functools.partial(module_pair, module), "formula" if is_formula else "module")


# A backward op is covered by the backward pass of its op.
OPS = [subject for op in all_ops() if op.backward for subject in _op_subjects(op)] + _user_subjects()
MODULES = list(_module_subjects())
# It stands apart from those, which are each a swapped module itself.
LOSS = Subject(
    "CrossEntropyLoss", functools.partial(module_pair, Scoring(nn.CrossEntropyLoss(reduction="none"))), "module"
)


@contextlib.contextmanager
def on_our_kernels():
    """Make calls of any size ours, on any processor. It gives the launches by op name."""
    launches = collections.Counter()

    def counting(prepare, op, *rest):
        launch = prepare(op, *rest)
        return lambda *arguments: launches.update([op.name]) or launch(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(autograd, "_least_size", lambda *problem: 0)
        for template in backends.backend_named("cpu").templates.values():
            patch.setitem(vars(template), "trusts_default", lambda *problem: True)
            patch.setitem(vars(template), "prepare", functools.partial(counting, template.prepare))
        forget_plans()
        try:
            yield launches
        finally:
            forget_plans()


def with_products(launches, run):
    """What `run()` returns, and how many matrix products it took, be they torch's or ours."""
    before = launches["linear"]
    # A dispatch mode would count them too, but would send our calls to torch.
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        result = run()
    called = [event for event in profile.function_events if event.name in ("aten::mm", "aten::addmm", "aten::bmm")]
    # A checkpoint may stop a call at its last save. One that goes on to multiply first resolves its operands.
    done = [event for event in called if "aten::resolve_conj" in [child.name for child in event.cpu_children]]
    return result, launches["linear"] - before + len(done)
