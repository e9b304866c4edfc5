"""Calling and compiling the Triton backend's kernels directly, with a config of the test's choice."""

import re

import torch

from foretune.autotune.verify.verifier import expect
from foretune.kernels.backends.gpu import compiler
from foretune.kernels.backends.gpu.backend import BACKEND
from foretune.kernels.backends.gpu.targets import target_of
from foretune.kernels.config import Config
from foretune.kernels.ops import Call, get_op
from foretune.kernels.ops.geometry import as_tuple
from support.expressions import define

ONE_OF_EACH = (Config("direct", 1024), Config("explicit_parallel", 256, 4), Config("register_copy", 256, 8))
_POISON, _GUARD = -12352.0, 64


def users_op(expression):
    """The op of a lambda, with the float32 math that a user's op gets."""
    expression.__name__ = "users_op"
    return define(expression)


def _op(op):
    return get_op(op) if isinstance(op, str) else op


def run(op, *tensors, config=None, scalars=None, options=(), offset=0):
    """The op's output. It starts poisoned, `offset` elements off alignment, and between guards that must hold."""
    op, dtype, device = _op(op), tensors[0].dtype, tensors[0].device
    arrangement, template, model = (
        op.arrange(tensors, options),
        BACKEND.template(op),
        BACKEND.identify(device),
    )
    config = config or template.default(op, dtype, arrangement.shape, model)
    template.validate(op, dtype, config, model)
    start, arenas, outs = _GUARD + offset, [], []
    for shape, strides, own in arrangement.outputs:
        arenas.append(tensors[0].new_full((start + torch.Size(shape).numel() + _GUARD,), _POISON, dtype=own))
        outs.append(arenas[-1].as_strided(shape, strides, start))
    out = tuple(outs) if outs[1:] else outs[0]
    launch = arrangement.around(template.prepare(op, dtype, config, arrangement.geometry, device))
    launch(out, tensors, _scalars(op, scalars))
    for arena in arenas:
        assert (torch.cat([arena[:start], arena[-_GUARD:]]) == _POISON).all(), "it wrote outside its output"
    return out


def check(op, *tensors, scalars=None, options=(), **how):
    """Assert that the kernel's output has the accuracy that Foretune promises, and return it."""
    out = run(op, *tensors, scalars=scalars, options=options, **how)
    call = Call(tensors, _scalars(_op(op), scalars), options)
    for expected, each in zip(expect(_op(op), call), as_tuple(out), strict=True):
        assert (mismatch := expected.mismatch(each)) is None, mismatch
    return out


def _scalars(op, given):
    return getattr(op, "scalars", ()) if given is None else given


def shifted(tensor, offset):
    """An equal tensor, `offset` elements past an aligned address."""
    return tensor.new_empty(tensor.numel() + offset)[offset:].view(tensor.shape).copy_(tensor)


def compiled(op, dtype, shape, model, config=None, aligned=True):
    """The main kernel for the op's example of `shape`: its instructions, and its resources."""
    op = _op(op)
    template = BACKEND.template(op)
    config = config or template.default(op, dtype, shape, model)
    variant = template.variants_for(op, dtype, config, shape, aligned)[0]
    kernel = compiler.compile_variant(variant, target_of(model))
    return Instructions(compiler.assembly(kernel)), compiler.resources(kernel)


class Instructions:
    def __init__(self, text):
        self.text = text
        self._names = re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w.:]+)[ \t;]", text, re.MULTILINE)

    def matching(self, pattern):
        return sum(1 for name in self._names if re.search(pattern, name))

    @property
    def wide_loads(self):
        return self.matching(r"^ld\.global.*\.(v4\.[bf]32|v2\.b64)|^(global|buffer)_load_dwordx4|^cp\.async\.cg")

    @property
    def wide_stores(self):
        return self.matching(r"^st\.global.*\.(v4\.[bf]32|v2\.b64)|^(global|buffer)_store_dwordx4")

    @property
    def loads(self):
        return self.matching(r"^ld\.global|^(global|buffer)_load")

    @property
    def nan_dropping(self):
        return self.matching(r"^(max|min)(?!.*\.NaN).*\.b?f(16|32)|^v_(pk_)?(max|min|med)3?_f(16|32)")
