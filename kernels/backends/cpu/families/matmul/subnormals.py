"""Keeping a product right although AVX512-BF16 takes subnormal numbers for zero.

A term that is lost so is below 2^-62 unless its other factor is huge. One of its two factors is in `x`, so a look at
`x` clears nearly every call, and the weight is not read again.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from foretune.kernels.backends.base import Launch
from foretune.kernels.backends.cpu import compiler
from foretune.kernels.backends.cpu.ir import Function, Reg, module_of
from foretune.kernels.ops.geometry import Product, Tensors

_SUBNORMAL, _HUGE = 1, 2
# As the bits of a bfloat16: 2^-126 and 2^64.
_LEAST_NORMAL, _LEAST_HUGE = 0x0080, 0x5F80


def with_subnormals(paired: Launch, widening: Callable[[], Launch], product: Product) -> Launch:
    """`paired`, but a row that may have lost a term comes from the launch that `widening` makes."""
    m, k, n, kinds_in = product.m, product.k, product.n, _scanner()

    def launch(out: Tensor, tensors: Tensors, scalars: tuple[float, ...]) -> None:
        paired(out, tensors, scalars)
        if not (found := kinds_in(x := tensors[0].data_ptr(), m * k)):
            return
        risky = _HUGE | _SUBNORMAL if kinds_in(tensors[1].data_ptr(), n * k) & _HUGE else _HUGE
        if found & risky:
            widening()(whole := torch.empty_like(out), tensors, scalars)
            # Only these rows, so that no row's bits depend on another's.
            for row in range(m):
                if kinds_in(x + 2 * k * row, k) & risky:
                    ctypes.memmove(out.data_ptr() + 2 * n * row, whole.data_ptr() + 2 * n * row, 2 * n)

    return launch


def may_lose_terms(numbers: Reg) -> Reg:
    """Whether any of a vector of bfloat16 numbers is subnormal or huge."""
    magnitudes = numbers & 0x7FFF
    found = (magnitudes - 1).compare("ult", _LEAST_NORMAL - 1) | (magnitudes >= _LEAST_HUGE)
    return found.cast("bitcast", f"i{numbers.lanes}", 1).compare("ne", 0)


@functools.cache
def scanner_source() -> compiler.Source:
    """`kinds_in(address, count)`: which of `_SUBNORMAL` and `_HUGE` occur among bfloat16 numbers."""
    f = Function("kinds_in", "i16", "ptr", "i64")
    numbers, count = f.parameters
    least, greatest = f.variable(f.constant("i16", -1)), f.variable(f.constant("i16", 0))
    with f.loop(0, count) as index:
        magnitude = numbers.at(index, "i16").load("i16") & 0x7FFF
        least.set(least.get().intrinsic("umin", magnitude - 1))  # Zero wraps round, and so doesn't count.
        greatest.set(greatest.get().intrinsic("umax", magnitude))
    has_subnormal = least.get().compare("ult", _LEAST_NORMAL - 1).cast("zext", "i16")
    f.give_back(has_subnormal * _SUBNORMAL | (greatest.get() >= _LEAST_HUGE).cast("zext", "i16") * _HUGE)
    return compiler.Source(module_of(f), optimise=True)


@functools.cache
def _scanner() -> Callable[[int, int], int]:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int16, ctypes.c_void_p, ctypes.c_int64)
    return prototype(compiler.load(scanner_source(), "kinds_in"))
