"""Converting between a dtype's bits in memory and float32 in registers."""

from dataclasses import dataclass

import torch

from foretune.kernels.backends.cpu.host import has_half_conversions
from foretune.kernels.backends.cpu.ir import Reg, vector


@dataclass(frozen=True)
class Storage:
    """One dtype on one instruction set. Every method takes scalars or vectors of any length."""

    dtype: torch.dtype
    arch: str

    @property
    def element(self) -> str:
        """The IR type of an element in memory."""
        return "float" if self.dtype == torch.float32 else "i16"

    def load(self, pointer: Reg, lanes: int) -> Reg:
        return self.widen(pointer.load(vector(lanes, self.element)))

    def store(self, pointer: Reg, values: Reg) -> None:
        pointer.store(self.narrow(values))

    def widen(self, bits: Reg) -> Reg:
        if self.dtype == torch.float32:
            return bits
        if self.dtype == torch.bfloat16:
            return _as_float(bits.cast("zext", "i32") << 16)
        if has_half_conversions(self.arch):
            return bits.cast("bitcast", "half").cast("fpext", "float")
        return _widen_half(bits.cast("zext", "i32"))

    def narrow(self, values: Reg) -> Reg:
        """Round to nearest, ties to even."""
        if self.dtype == torch.float32:
            return values
        if self.dtype == torch.bfloat16:
            return (_round_to_bfloat16(values) >> 16).cast("trunc", "i16")
        if has_half_conversions(self.arch):
            return values.cast("fptrunc", "half").cast("bitcast", "i16")
        return _narrow_half(values).cast("trunc", "i16")

    def zero_negatives(self, bits: Reg) -> Reg:
        """`0 if x < 0 else x` on a half type's bits, keeping NaN and -0.0."""
        # As integers, the negative numbers run from just after -0.0, which is the least, up to -inf.
        negative_infinity = -0x400 if self.dtype == torch.float16 else -0x80
        return (bits - 1 >= negative_infinity).select(bits, 0)


def widen_pairs(pairs: Reg) -> tuple[Reg, Reg]:
    """The even and the odd bfloat16 values of a vector of 32-bit pairs. It takes no shuffle, unlike `widen`."""
    return _as_float(pairs << 16), _as_float(pairs & -0x10000)


def add_pair_products(sums: Reg, a: Reg, b: Reg) -> Reg:
    """Add to each float32 lane the dot product of the bfloat16 pairs there. Subnormal numbers count as zero."""
    f, values = sums.function, vector(2 * sums.lanes, "bfloat")
    factors = [f.emit(values, f"bitcast {pairs} to {values}") for pairs in (a, b)]
    return f.call(sums.type, f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.lanes}", sums, *factors)


def narrow_pairs(even: Reg, odd: Reg) -> Reg:
    """The inverse of `widen_pairs`, as 16-bit lanes."""
    low, high = _round_to_bfloat16(even), _round_to_bfloat16(odd)
    lanes = 2 * even.lanes
    halves = [x.function.emit(f"<{lanes} x i16>", f"bitcast {x} to <{lanes} x i16>") for x in (low >> 16, high)]
    return halves[0].shuffle([lane + lanes * (lane % 2) for lane in range(lanes)], halves[1])


def _round_to_bfloat16(values: Reg) -> Reg:
    """Bits whose upper half is the result.

    NaN needs no case of its own: one that came from a bfloat16, or from arithmetic, has a lower half of zero.
    """
    bits = _as_bits(values)
    return bits + 0x7FFF + ((bits >> 16) & 1)


def _widen_half(bits: Reg) -> Reg:
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + (112 << 23)
    subnormal = _as_bits(magnitude.cast("sitofp", "float") * 2.0**-24)
    finite = (magnitude < 0x400).select(subnormal, normal)
    return _as_float((magnitude >= 0x7C00).select(normal | 0x7F800000, finite) | ((bits & 0x8000) << 16))


def _narrow_half(values: Reg) -> Reg:
    magnitude = values.intrinsic("fabs")
    bits = _as_bits(magnitude)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Beside 0.5, float32's last place is float16's least subnormal, so the addition does the rounding.
    subnormal = _as_bits(magnitude + 0.5) - 0x3F000000
    number = (magnitude < 2.0**-14).select(subnormal, normal.intrinsic("smin", 0x7C00))
    return values.compare("eq", values).select(number, 0x7E00) | ((_as_bits(values) >> 16) & 0x8000)


def _as_float(bits: Reg) -> Reg:
    return bits.cast("bitcast", "float")


def _as_bits(values: Reg) -> Reg:
    return values.cast("bitcast", "i32")
