"""Under the same conditions, a program sees the same of our ops and patched modules as of torch's.

A condition runs one module and returns what it saw. Tensors are compared by value and strides, and errors by type
and message. So are the numbers of matrix products.
"""

import contextlib
import functools
import re
import warnings

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from support.beside_torch import LOSS, MODULES, OPS, WIDTH, Calling, Subject, on_our_kernels, quarters, with_products

SUBJECTS = [*OPS, *MODULES, LOSS]
LAYERS = [subject for subject in MODULES if subject.has_products]
CASES = []


def condition(*variants, launches="both", subjects=SUBJECTS):
    """Add a condition, once for each variant of its last argument. `launches` names the passes that must be ours."""

    def add(function):
        for variant in variants or [None]:
            run = functools.partial(function, how=variant) if variants else function
            name = f"{function.__name__}-{variant}".replace(" ", "") if variants else function.__name__
            CASES.append(pytest.param(subjects, run, launches, id=name))
        return function

    return add


def leaf(*rows):
    return quarters(*rows or (6,), WIDTH).requires_grad_()


def gradients(module, x, y, **options):
    grad = quarters(*y.shape, seed=9)
    return torch.autograd.grad(y, [x, *module.parameters()], grad, allow_unused=True, **options)


def outcome(run):
    try:
        return run()
    except RuntimeError as error:
        # What follows a colon or a full stop may name the node.
        return type(error), re.split(r"[:.] ", str(error))[0]


class Dropping(torch.autograd.Function):
    """As DistributedDataParallel does for an output that the loss doesn't use."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


@condition(launches="forward")
def one_axis(module):
    y = module(x := quarters(WIDTH).requires_grad_())
    return y, gradients(module, x, y)


@condition((6,), (2, 3))
def plain(module, how):
    y = module(x := leaf(*how))
    return y, gradients(module, x, y)


@condition(launches="forward")
def absent_gradient(module):
    x, seen = leaf(), []
    for tensor in (x, *module.parameters()):
        tensor.register_hook(seen.append)
    Dropping.apply(module(x)).sum().backward()
    return seen, [tensor.grad for tensor in (x, *module.parameters())]


@condition(launches="forward")
def partial_gradients(module):
    x, seen = leaf(), []
    for tensor in (x, *module.parameters()):
        seen.append(torch.autograd.grad(module(x).sum(), tensor, allow_unused=True))
        module(x).sum().backward(inputs=[tensor])
        seen.append([None if each.grad is None else each.grad.clone() for each in (x, *module.parameters())])
    return seen


@condition(launches="forward")
def frozen_tensors(module):
    tensors, seen = [leaf(), *module.parameters()], []
    for trained in tensors:
        for tensor in tensors:
            tensor.requires_grad_(tensor is trained)
        y = module(tensors[0])
        seen.append(y.requires_grad and torch.autograd.grad(y.sum(), trained))
    return seen


# Torch gives these a result that lies as their input does, and our kernels write rows.
NEEDING_DENSE_ROWS = [s for s in SUBJECTS if "rmsnorm" in s.name.lower().replace("_", "") or s.name == "centred"]


@condition("input", launches="neither", subjects=NEEDING_DENSE_ROWS)
@condition("input", subjects=[s for s in SUBJECTS if s not in NEEDING_DENSE_ROWS])
@condition("gradient", "parameters", "expanded")
def other_layout(module, how):
    def turned(tensor, is_turned):
        return tensor.t().contiguous().t() if is_turned else tensor

    for parameter in module.parameters():
        parameter.data = turned(parameter.data, how == "parameters")
    y = module(x := turned(quarters(6, WIDTH), how == "input").requires_grad_())
    grad = turned(quarters(*y.shape, seed=9), how == "gradient")
    grad = grad[:1].expand(y.shape) if how == "expanded" else grad
    return y, torch.autograd.grad(y, [x, *module.parameters()], grad, allow_unused=True)


@condition()
def hooks(module):
    x, seen = leaf(), []
    module.register_full_backward_hook(lambda module, inputs, outputs: seen.append((inputs, outputs)))
    y = module(x)
    y.register_hook(lambda grad: grad * 2)
    y.retain_grad()
    return gradients(module, x, y), seen, y.grad


@condition()
def second_backward(module):
    y = module(x := leaf())
    return [outcome(lambda keep=keep: gradients(module, x, y, retain_graph=keep)) for keep in (True, False, False)]


@condition("all", "parameters", launches="forward", subjects=[s for s in SUBJECTS if "norm" in s.name.lower()])
def gradients_that_need_gradients(module, how):
    """A product of a Hessian and a vector differentiates every one of them."""
    x = leaf().requires_grad_(how == "all")
    trained = [tensor for tensor in (x, *module.parameters()) if tensor.requires_grad]
    return [grad.requires_grad for grad in torch.autograd.grad(module(x).sum(), trained, create_graph=True)]


@condition(launches="forward")
def second_derivative(module):
    y = module(x := leaf())
    total = sum(grad.sum() for grad in gradients(module, x, y, create_graph=True) if grad is not None)
    return outcome(lambda: gradients(module, x, total + y.sum()))


@condition((6,), (2, 3), launches="forward")
def batch_of_gradients(module, how):
    """As `jacobian(..., vectorize=True)` asks for."""
    y = module(x := leaf(*how))
    grads = quarters(2, *y.shape, seed=9)
    found = torch.autograd.grad(y, [x, *module.parameters()], grads, allow_unused=True, is_grads_batched=True)
    return [grad if grad is None else grad.contiguous() for grad in found]


LAYER_NORMS = [s for s in SUBJECTS if s.name in ("layer_norm", "LayerNorm")]


@condition(launches="forward", subjects=LAYER_NORMS)
def cast_parameters(module):
    """Both refuse. Ours does so as it works the mean out again, and so in the words of torch's forward pass."""
    return swapped_parameters(module, "cast")[0]


@condition("cast", launches="forward", subjects=[s for s in SUBJECTS if s not in LAYER_NORMS])
@condition("negated", launches="forward", subjects=[s for s in SUBJECTS if s.kind != "user op"])
@condition("offloaded", launches="forward")
def swapped_parameters(module, how):
    y = module(x := leaf())
    for parameter in module.parameters():
        held = parameter.data
        parameter.data = {"negated": -held, "cast": held.double(), "offloaded": torch.empty(0)}[how]
        if how == "offloaded":
            parameter.data = held.clone()
    return outcome(lambda: torch.autograd.grad(y.sum(), x))


@condition()
def storage_released_and_refilled(module):
    """As FSDP does."""
    y = module(x := leaf())
    for parameter in module.parameters():
        held = parameter.detach().clone()
        parameter.untyped_storage().resize_(0)
        parameter.untyped_storage().resize_(held.nbytes)
        parameter.data.copy_(held)
    return gradients(module, x, y)


@condition(launches="forward", subjects=[s for s in SUBJECTS if s.has_products])
def storage_released(module):
    """Only products: most of torch's other kernels crash on it."""
    y = module(x := leaf())
    for parameter in module.parameters():
        parameter.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        torch.autograd.grad(y.sum(), x)


# Torch's many steps for a formula would mix the old input with the new. `test_adjustments.py` has what holds there.
@condition((6,), (2, 3), launches="forward", subjects=[s for s in SUBJECTS if s.kind not in ("formula", "user op")])
def swapped_input(module, how):
    y = module(x := leaf(*how))
    x.data = x.data.flip(-1)
    return gradients(module, x, y)


@condition("input", "result", "parameters", launches="forward")
def overwritten(module, how):
    x = leaf()
    y = module(hidden := x * 1)
    with torch.no_grad():
        for tensor in {"input": [hidden], "result": [y], "parameters": module.parameters()}[how]:
            tensor.mul_(2)
    return outcome(lambda: gradients(module, x, y))


@condition()
def reentrant_checkpoint(module):
    checkpoint(module, x := leaf(), use_reentrant=True).sum().backward()
    return [tensor.grad for tensor in (x, *module.parameters())]


def _selective(*saved):
    return functools.partial(create_selective_checkpoint_contexts, [getattr(torch.ops.aten, n).default for n in saved])


# Both runs of a checkpoint must save the same tensors, whatever the mode of each, so these go to torch.
@condition("plain", "selective", launches="neither", subjects=[s for s in SUBJECTS if s not in LAYERS])
def other_checkpoint(module, how):
    options = {"context_fn": _selective("mm", "addmm")} if how == "selective" else {}
    y = checkpoint(module, x := leaf(), use_reentrant=False, **options)
    return y, gradients(module, x, y)


# Torch saves the tensors of a layer, whose kernels are ours below autograd.
@condition("plain", subjects=LAYERS)
@condition("selective", subjects=[s for s in LAYERS if s.name == "Linear"])
def other_checkpoint_of_a_layer(module, how):
    return other_checkpoint(module, how)


# Under any dispatch mode, a class of transformers runs its own `forward`.
@condition(launches="neither", subjects=[s for s in LAYERS if s.name == "Conv1D"])
def selective_checkpoint_of_a_foreign_layer(module):
    return other_checkpoint(module, "selective")


@contextlib.contextmanager
def noting_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        yield (kinds := set())
    kinds.update(warning.category for warning in caught)


class Together(nn.Module):
    """Many subjects as one, since each run of a compiler has a large fixed cost."""

    def __init__(self, modules):
        super().__init__()
        self.parts = nn.ModuleList(modules)

    def forward(self, x):
        return torch.cat([part(x).reshape(x.size(0), -1) for part in self.parts], 1)


def together(name, subjects):
    return Subject(name, lambda: tuple(map(Together, zip(*[s.build() for s in subjects], strict=True))), "many")


FEW = [s for s in SUBJECTS if s.name in ("silu", "linear", "sum", "Linear", "SiLU", "Conv1D", "NewGELUActivation")]
# A tracer sees the other biased activations as the same add and then an activation that is here already.
TRACED_OPS = [s for s in OPS if not s.name.startswith("bias_add_") or s.name in ("bias_add_relu", "bias_add_softplus")]
GROUPS = [together("ops", TRACED_OPS), together("modules", [*MODULES, LOSS])]
TRACERS = {
    "fx": lambda module, x: torch.fx.symbolic_trace(module),
    "make_fx": lambda module, x: make_fx(module)(x),
    "make_fx_before_dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
    "jit_trace": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "strict_export": lambda module, x: torch.export.export(module, (x,), strict=True).module(),
}


# A traced graph has torch's ops. A strict export traces as `compiled` does, which has every subject.
@condition(*[name for name in TRACERS if name != "strict_export"], launches="neither", subjects=GROUPS)
@condition("strict_export", launches="neither", subjects=[together("some", FEW)])
def traced(module, how):
    with noting_warnings() as warned:
        graph = TRACERS[how](module, quarters(6, WIDTH, seed=5))
    y = graph(x := leaf())
    return y, torch.autograd.grad(y.sum(), x), warned


MANY_STEPS = [s for s in MODULES if s.name in ("RMSNorm", "NewGELUActivation", "Conv1D")]


# The other exports turn a function mode on, to which every module gives way.
@condition(launches="neither", subjects=MANY_STEPS)
def strictly_exported_calls(module):
    """The same ops with the same arguments, so that an `eps` of None still follows the dtype."""
    graph = TRACERS["strict_export"](module, quarters(6, WIDTH)).graph
    return [f"{node.target}{node.args}{node.kwargs}" for node in graph.nodes if node.op == "call_function"]


# Torch can't script the `functools.partial` in GELUTanh.
@condition("fx", "script", launches="neither", subjects=[s for s in (*MODULES, LOSS) if s.name != "GELUTanh"])
def traced_alone(module, how):
    with noting_warnings() as warned:
        graph = (torch.jit.script if how == "script" else torch.fx.symbolic_trace)(module)
    return graph(leaf()), warned


def counting(graphs):
    torch.compiler.reset()
    return lambda graph, inputs: graphs.append(graph) or graph


def in_one_graph(run, module):
    """What `run(compiler)` gives with one graph and no warning. Torch's side needs no compiler for that."""
    if not module.is_ours:
        return run(None)
    graphs = []
    with noting_warnings() as warned:
        result = run(functools.partial(torch.compile, backend=counting(graphs), fullgraph=True))
    assert (len(graphs), warned) == (1, set())
    return result


@condition(launches="neither", subjects=[*GROUPS, *[s for s in FEW if s.name in ("SiLU", "NewGELUActivation")]])
def compiled(module):
    def run(compiler):
        function = compiler(module, dynamic=True) if compiler else module
        return [function(leaf(rows)) for rows in (6, 3, 7)]

    return in_one_graph(run, module)


@condition(subjects=[together("some", FEW)])
def graph_break_in_a_loop(module):
    """The compiler gives up on the loop's function, and meets each function that it calls as a new one."""
    calls = [(p.function, (*p.parameters(), *p.rest)) if isinstance(p, Calling) else (p, ()) for p in module.parts]

    def step(x):
        results = []
        for part, rest in calls:
            torch._dynamo.graph_break()
            results.append(part(x, *rest))
            results[-1].sum().backward()
        return results, x.grad

    graphs = []
    function = torch.compile(step, backend=counting(graphs))
    with noting_warnings() as warned:
        results = [function(leaf(rows)) for rows in (6, 3)]
    return results, len(graphs), warned


# Each compile of a backward pass takes a third of a second, so this has one subject for each kind of backward pass.
ONE_OF_EACH = ("elu", "bias_add_silu", "silu_and_mul", "sum", "amax", "blend", "Linear", "softmax", "layer_norm")


@condition(launches="forward", subjects=[together(s.name, [s]) for s in SUBJECTS if s.name in ONE_OF_EACH])
def compiled_autograd(module):
    loss = module(x := leaf()).sum()

    def run(compiler):
        with torch._dynamo.compiled_autograd._enable(compiler()) if compiler else contextlib.nullcontext():
            loss.backward()
        return [tensor.grad for tensor in (x, *module.parameters())]

    return in_one_graph(run, module)


def assert_alike(subject, run, passes, launches):
    launches.clear()
    ours, torchs = subject.build()
    ours.is_ours, torchs.is_ours = True, False
    # Counting is slow, so it is kept to the subjects that have products.
    observe = functools.partial(with_products, launches) if subject.has_products else lambda run: run()
    expected = observe(lambda: run(torchs))
    assert not launches
    got = observe(lambda: run(ours))
    (got, structure), (expected, expected_structure) = tree_flatten(got), tree_flatten(expected)
    assert structure == expected_structure
    for mine, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(mine, theirs, rtol=1e-5, atol=1e-5, check_stride=True)
        else:
            assert mine is theirs or (not isinstance(mine, torch.Tensor) and mine == theirs)
    assert bool(launches) == (passes != "neither")
    # The gradients of the two reductions are torch's ops.
    if passes == "both" and subject.name not in ("sum", "amax"):
        assert launches.total() > 1


@pytest.mark.parametrize(("subjects", "run", "passes"), CASES)
def test_ours_does_what_torchs_does(subjects, run, passes):
    assert subjects
    with on_our_kernels() as launches:
        for subject in subjects:
            print(subject.name)  # The last line of a failure's output then names the subject.
            assert_alike(subject, run, passes, launches)
