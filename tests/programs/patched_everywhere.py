"""Each call gives what it gave before the whole program was patched, and runs the kernel that it should."""

import contextlib
import io
import pickle
import sys
import threading
import time
import traceback
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import autograd_would_have_decomposed

import foretune
from foretune.kernels.backends.cpu.families.attention import AttentionTemplate
from foretune.kernels.backends.cpu.families.matmul import MatmulTemplate
from foretune.kernels.nn.everywhere import patch_everywhere
from foretune.kernels.ops import get_op
from foretune.kernels.torch_internals import torchs_own_kernels

MatmulTemplate.trusts_default = AttentionTemplate.trusts_default = lambda *_: True
torch.manual_seed(0)
W, B, LABELS = torch.randn(72, 80) / 9, torch.randn(80), torch.randint(80, (24,))
layer = nn.Linear(80, 72)


def attention(x, **options):
    heads = x.view(1, 6, 8, 40).transpose(1, 2)
    return F.scaled_dot_product_attention(heads[:, :4], heads[:, 4:6], heads[:, 6:], enable_gqa=True, **options)


OURS = [
    ("linear", lambda x: F.linear(x, W)),
    ("linear", lambda x: F.linear(x.view(2, 12, 80), W, B[:72])),
    ("linear", lambda x: x.t() @ x[:, :4]),
    ("linear", layer),
    *[(name, getattr(F, name)) for name in ("relu", "gelu", "silu", "mish", "selu", "elu", "hardswish", "hardsigmoid")],
    *[(name, getattr(torch, name)) for name in ("erf", "sigmoid", "tanh")],
    ("relu", lambda x: F.relu(x * 1, inplace=True)),
    ("relu", lambda x: F.relu((x * 1)[:, ::2], inplace=True)),
    ("silu", lambda x: F.silu(x.t())),
    ("silu", lambda x: F.silu(x * 1, inplace=True)),
    ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    ("elu", lambda x: F.elu(x, 0.5)),
    ("leaky_relu", lambda x: F.leaky_relu(x, 0.2)),
    ("hardtanh", F.relu6),
    ("softplus", lambda x: F.softplus(x, 2, 1)),
    ("scaled_dot_product_attention", lambda x: attention(x, is_causal=True)),
    ("scaled_dot_product_attention", lambda x: attention(x, attn_mask=W[:6, :6] > 0, scale=0.2)),
    ("softmax", lambda x: x.softmax(-1)),
    ("log_softmax", lambda x: F.log_softmax(x, 1)),
    ("layer_norm", lambda x: F.layer_norm(x, [80], B, B, 0.1)),
    ("rms_norm", lambda x: F.rms_norm(x, [80], B)),
    ("cross_entropy", lambda x: F.cross_entropy(x, LABELS, reduction="sum", ignore_index=int(LABELS[0]))),
]
OTHERS = [
    lambda x: torch.addmm(B[:72], x, W.t(), beta=2),
    lambda x: torch.addmm(B[:72], x, W.t(), alpha=2),
    lambda x: torch.addmm(x[:, :72], x, W.t()),
    lambda x: x.double() @ W.t().double(),
    lambda x: x[:0] @ W.t(),
    lambda x: x.softmax(0),
    lambda x: F.celu(x, 2.0),
    lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1),
    lambda x: F.cross_entropy(x, x.softmax(0)),
    lambda x: torch.vmap(lambda row: F.rms_norm(F.silu(row), [80]))(x),
    lambda x: torch.func.grad(lambda x: F.layer_norm(x, [80]).pow(3).sum())(x),
    lambda x: torch.sigmoid(x.long()) + x,
]
BAD = [
    lambda x: torch.mm(x[None], W.t()),
    lambda x: torch.mm(x, W),
    lambda x: torch.mm(x, W.t().half()),
    lambda x: torch.addmm(B, x, W.t()),
    lambda x: F.gelu(x, approximate="cubic"),
    lambda x: F.layer_norm(x, [79]),
    lambda x: F.relu(x[:1].expand(24, 80), inplace=True),
    lambda x: F.cross_entropy(x, LABELS + 80),
]
X = torch.randn(24, 80)


def results(call):
    """With no gradient, in inference mode, and with first and second derivatives."""
    x = X.clone().requires_grad_()
    with torch.no_grad():
        found = [call(x)]
    with torch.inference_mode():
        found.append(call(X.clone()))
    found += torch.autograd.grad((call(x) + 1).square().sum(), x)
    (slope,) = torch.autograd.grad((call(x) + 1).square().sum(), x, create_graph=True)
    with contextlib.suppress(RuntimeError):  # Torch has no second derivative of some.
        found += torch.autograd.grad(slope.square().sum(), x)
    return found


def error_of(call):
    try:
        call(X.clone())
    except Exception as error:
        return type(error), str(error)
    raise AssertionError("it raised nothing")


def ran(call):
    foretune.profile.reset()
    foretune.profile.enable()
    call()
    foretune.profile.disable()
    return {row["op"] for row in foretune.profile.collect() if row["sources"].keys() - {"torch"}}


calls = [*(call for _, call in OURS), *OTHERS]
expected, errors, saved = list(map(results, calls)), list(map(error_of, BAD)), pickle.dumps(nn.ReLU())
with warnings.catch_warnings():
    warnings.simplefilter("error")
    patch_everywhere()

for number, (call, before) in enumerate(zip(calls, expected, strict=True)):
    for ours, torchs in zip(results(call), before, strict=True):
        assert (ours.dtype, ours.stride()) == (torchs.dtype, torchs.stride()), number
        assert (ours - torchs).norm() <= 2e-5 * torchs.norm(), number
assert list(map(error_of, BAD)) == errors
with torch.no_grad():
    for name, call in OURS:
        assert ran(lambda: call(X)) == {name}, name  # noqa: B023
assert {"silu", "silu_backward"} == ran(lambda: F.silu(X.clone().requires_grad_()).backward(X))

# A node of ours may leave its gradient to torch. If that made a node of ours in turn, it would never end.
gradient = get_op("layer_norm_backward")
tensors, scalars = gradient.example((512, 80))[:2]
with foretune.mode("default"):
    assert not ran(lambda: gradient.reference(*map(torch.randn, tensors), *scalars))

with torch.device("cpu"):
    assert ran(lambda: X @ W.t()) == {"linear"}

# Export asks this, and leaves the op in a graph of core ops if the answer is no.
assert autograd_would_have_decomposed(torch.ops.aten.layer_norm.default, [X])
assert not autograd_would_have_decomposed(torch.ops.aten.silu_backward.default, [X])


class OnlyMultiplies(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not torch.mm:
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args)


torch.mm(X.as_subclass(OnlyMultiplies), W.t().requires_grad_()).sum().backward()


def lets_other_threads_run(call):
    """While torch has a call that we handed back. No thread is made to give the GIL up."""
    main, done, interval = threading.get_ident(), threading.Event(), sys.getswitchinterval()

    def watch():
        while not done.is_set():
            if any(frame.f_code.co_name == "kernel" for frame, _ in traceback.walk_stack(sys._current_frames()[main])):
                done.set()
            time.sleep(0)

    sys.setswitchinterval(60)
    threading.Thread(target=watch).start()
    try:
        with torchs_own_kernels():
            return any(call() is not None and done.is_set() for _ in range(5000))
    finally:
        done.set()
        sys.setswitchinterval(interval)


square = torch.randn(1, 1, 256, 256)
assert lets_other_threads_run(lambda: square[0, 0] @ square[0, 0])
assert lets_other_threads_run(lambda: F.layer_norm(square, [256]))
assert lets_other_threads_run(lambda: F.scaled_dot_product_attention(square, square, square))

# Modules keep their types, and what is saved of them needs no Foretune.
assert type(layer) is nn.Linear
assert pickle.dumps(nn.ReLU()) == saved
torch.jit.save(torch.jit.script(layer), file := io.BytesIO())
assert b"foretune" not in file.getvalue()

# The program may wrap a forward that is already ours.
inner = nn.Linear.forward
nn.Linear.forward = lambda self, x: inner(self, x) + 1
torch.testing.assert_close(layer(X), expected[3][0] + 1)
nn.Linear.forward = inner


def foreign(name, forward):
    def init(self):
        nn.Module.__init__(self)
        self.weight, self.eps = nn.Parameter(B.clone()), 1e-3

    return type(name, (nn.Module,), {"__module__": "transformers.models.toy", "__init__": init, "forward": forward})


def normed(self, x):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype) * self.weight


normed.__qualname__ = "ToyRMSNorm.forward"
normed.__globals__["__name__"] = "transformers.models.toy"
norm = foreign("ToyRMSNorm", normed)()
with torch.no_grad():
    assert ran(lambda: norm(X)) == {"rms_norm"}, "a class that is defined later"
    torch.testing.assert_close(norm(X), normed(norm, X))
    norm.register_buffer("gain", B)
    assert not ran(lambda: norm(X)), "it may read that buffer"
print("done")
