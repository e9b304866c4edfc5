"""Triton's interpreter, in this process, mended where it departs from a GPU. It checks values and never times.

`interpret(kernel, grid, *args)` runs an ordinary `@triton.jit` function on CPU memory, so `TRITON_INTERPRET` and a
process of its own aren't needed. To run code that launches kernels, see `recording_driver`.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

# If the interpreter is the first to import this, the compiler ignores `tl.static_assert` from then on.
import triton.compiler.code_generator  # noqa: F401
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

_BUILDER = interpreter.interpreter_builder
_SEMANTIC = TritonSemantic(_BUILDER)
_FUNCTIONS = {}
_PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
# Outside debug mode Triton works out its overflow checks and then drops them, which takes a fifth of the time.
_OPTIONS = dataclasses.replace(_BUILDER.options, allowed_dot_input_precisions=_PRECISIONS, sanitize_overflow=False)
_SMALLEST_NORMAL = 2.0**-126
_numpy_type = functools.cache(interpreter._get_np_dtype)


def interpret(kernel, grid, *args, **kwargs):
    """Run `kernel[grid](*args, **kwargs)`."""
    with _mended(), np.errstate(all="ignore"):
        _interpreted(kernel).run(*args, grid=grid, warmup=False, **kwargs)


def typed(value, type_name):
    """An argument as a compiled kernel gets it. Left alone, the interpreter picks a type by the value."""
    if not isinstance(type_name, str) or type_name == "constexpr" or isinstance(value, torch.Tensor):
        return value
    kind = tl.str_to_ty(type_name, None)
    with np.errstate(over="ignore"):
        return tl.tensor(TensorHandle(np.array([value], dtype=interpreter._get_np_dtype(kind)), kind), kind)


def _interpreted(kernel):
    """Triton would parse the function's source three times over, and again for each module that has a copy of it."""
    if (function := _FUNCTIONS.get(kernel.fn)) is None:
        function = _FUNCTIONS[kernel.fn] = interpreter.InterpretedFunction(kernel.fn)
        rewriter = function.rewriter
        rewriter.filename = f"<{kernel.fn.__name__}>"
        rewriter.rewrite_ast = lambda: rewriter._compile_and_exec(_tree_of(kernel.src))
    return function


@functools.cache
def _tree_of(source):
    return ast.fix_missing_locations(interpreter.ASTTransformer().visit(ast.parse(source)))


def _numpy_type_of(kind):
    return np.dtype(np.uint64) if kind.scalar.is_ptr() else _numpy_type(kind.scalar)


@functools.cache
def _builtin_names(owner):
    return [name for name, member in inspect.getmembers(owner) if tl.core.is_builtin(member)]


def _patch_builtins(owner, builder, scope):
    """As Triton's, which searches for them at each launch and copies the keywords at each call."""

    def bound(function):
        return lambda *args, _semantic=None, **kwargs: function(*args, **kwargs, _semantic=_SEMANTIC)

    for name in _builtin_names(owner):
        if tl.core.is_builtin(member := getattr(owner, name)):
            scope.set_attr(owner, name, bound(member))


@contextlib.contextmanager
def _mended():
    patches = [
        (JITFunction, "__call__", lambda self, *a, **k: _interpreted(self).rewrite()(*a, **k)),
        (interpreter, "_patch_lang", functools.partial(_patch_language, interpreter._patch_lang)),
        (interpreter, "_patch_builtin", _patch_builtins),
        (interpreter, "_get_np_dtype", _numpy_type_of),
        (interpreter.ReduceOps, "generic_reduce", _reduce_as_tree(interpreter.ReduceOps.generic_reduce)),
        (_BUILDER, "cast_impl", functools.partial(_cast, _BUILDER.cast_impl)),
        (_BUILDER, "create_dot", functools.partial(_dot, _BUILDER.create_dot)),
        (_BUILDER, "options", _OPTIONS),
        (_BUILDER, "create_fma", _fma),
        (_BUILDER, "create_exp2", _exp2),
        (_BUILDER, "create_log", lambda x: TensorHandle(np.log(_flush(x.data)), x.dtype.scalar)),
        (_BUILDER, "create_precise_sqrt", lambda x: TensorHandle(np.sqrt(_flush(x.data)), x.dtype.scalar)),
        (libdevice, "fast_dividef", _fast_divide),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


def _patch_language(original, _):
    # Once for the whole launch, and for Triton's own library too, so that the scope undoes all of it.
    scope = original(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    # 3.6 can't take a loop bound from a run-time value with numpy 2.4.
    scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
    return scope


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(original, source, kind):
    """The interpreter truncates to bfloat16, and misreads its subnormals."""
    if source.dtype.scalar == tl.float32 and kind.scalar == tl.bfloat16:
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    return original(_widen(source), kind)


def _dot(original, a, b, *rest):
    return original(_widen(a), _widen(b), *rest)


def _fma(a, b, c):
    return TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)


def _flush(x):
    return np.where(np.abs(x) < _SMALLEST_NORMAL, x * 0, x) if x.dtype == np.float32 else x


def _roughly(exact, ulps):
    """As a GPU's approximate instruction may give it: off by `ulps` in either direction, and never subnormal."""
    rounded = exact.astype(np.float32)
    direction = (rounded.view(np.int32) >> 1 & 1) * 2 - 1
    # Rounding adds the last half ulp. Powers of two come out exactly, and so does zero.
    error = np.where(np.abs(np.frexp(exact)[0]) == 0.5, 0, direction * (ulps - 0.5) * np.spacing(rounded))
    return _flush(np.where(np.isfinite(rounded) & (rounded != 0), exact + error, exact).astype(np.float32))


def _exp2(x):
    exact = np.exp2(x.data.astype(np.float64))
    return TensorHandle(_roughly(exact, 2) if x.data.dtype == np.float32 else exact, x.dtype.scalar)


def _fast_divide(a, b):
    reciprocal = _roughly(1 / _flush(b.handle.data).astype(np.float64), 1)
    return a * tl.tensor(TensorHandle(reciprocal, tl.float32), b.type)


def _reduce_as_tree(original):
    """The interpreter calls a custom combining function once per element, which takes minutes."""

    def reduce(self, inputs):
        if len(inputs) > 1 or self.axis is None or self.keep_dims:
            return original(self, inputs)
        data, dtype = inputs[0].handle.data, inputs[0].dtype
        while data.shape[self.axis] > 1:
            halves = (self.to_tensor(half, dtype) for half in np.split(data, 2, self.axis))
            data = self.combine_fn(*halves).handle.data
        return [self.to_tensor(data.squeeze(self.axis), dtype)]

    return reduce
