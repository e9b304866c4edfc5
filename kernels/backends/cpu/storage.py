"""Converting between a dtype's bits in memory and float32 in registers."""

from typing import NamedTuple

import torch

from foretune.kernels.backends.cpu.ir import Reg, vector
from foretune.kernels.backends.cpu.pieces import halves


class Storage(NamedTuple):
    """One dtype on one instruction set. Every method takes scalars or vectors of any length."""

    dtype: torch.dtype
    arch: str

    @property
    def element(self) -> str:
        """The IR type of an element in memory."""
        return "float" if self.dtype == torch.float32 else "i16"

    @property
    def _converts_halves(self) -> bool:
        """Whether float16 converts in one instruction. Elsewhere LLVM would call a library for each element."""
        return "avx" in self.arch or self.arch.startswith("aarch64")

    def load(self, pointer: Reg, lanes: int) -> Reg:
        return self.widen(pointer.load(vector(lanes, self.element)))

    def in_pairs(self, lanes: int) -> bool:
        """Whether a tile holds its even elements and then its odd ones, which spares bfloat16 every shuffle."""
        return self.dtype == torch.bfloat16 and lanes >= 16

    def load_tile(self, pointer: Reg, lanes: int, one_by_one: bool = False) -> Reg:
        """Neighbouring elements. They are in order if they are loaded `one_by_one`, and otherwise may be `in_pairs`."""
        if one_by_one:
            elements = [pointer.at(lane, self.element).load(self.element) for lane in range(lanes)]
            return self.widen(pointer.function.pack(elements))
        if not self.in_pairs(lanes):
            return self.load(pointer, lanes)
        even, odd = widen_pairs(pointer.load(vector(lanes // 2, "i32")))
        return even.shuffle(range(lanes), odd)

    def narrow_tile(self, values: Reg) -> Reg:
        """The bits of a tile that may be `in_pairs`, in the order that they have in memory."""
        lanes = values.lanes
        if not self.in_pairs(lanes):
            return self.narrow(values)
        low, high = map(_round_to_bfloat16, halves(values))
        even, odd = (bits.cast("bitcast", "i16", lanes) for bits in (low >> 16, high))
        return even.shuffle([lane + lanes * (lane % 2) for lane in range(lanes)], odd)

    def widen(self, bits: Reg) -> Reg:
        if self.dtype == torch.float32:
            return bits
        if self.dtype == torch.bfloat16:
            return _as_float(bits.cast("zext", "i32") << 16)
        if self._converts_halves:
            return bits.cast("bitcast", "half").cast("fpext", "float")
        return _widen_half(bits.cast("zext", "i32"))

    def narrow(self, values: Reg) -> Reg:
        """Round to nearest, ties to even."""
        if self.dtype == torch.float32:
            return values
        if self.dtype == torch.bfloat16:
            return (_round_to_bfloat16(values) >> 16).cast("trunc", "i16")
        if self._converts_halves:
            return values.cast("fptrunc", "half").cast("bitcast", "i16")
        return _narrow_half(values).cast("trunc", "i16")


def widen_pairs(pairs: Reg) -> tuple[Reg, Reg]:
    """The even and the odd bfloat16 values of a vector of 32-bit pairs. It takes no shuffle, unlike `widen`."""
    return _as_float(pairs << 16), _as_float(pairs & -0x10000)


def add_pair_products(sums: Reg, a: Reg, b: Reg) -> Reg:
    """Add to each float32 lane the dot product of the bfloat16 pairs there. Subnormal numbers count as zero."""
    factors = [pairs.cast("bitcast", "bfloat", 2 * sums.lanes) for pairs in (a, b)]
    return sums.function.call(sums.type, f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.lanes}", sums, *factors)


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
    number = (magnitude < 2.0**-14).select(subnormal, normal.min(0x7C00))
    return values.compare("eq", values).select(number, 0x7E00) | ((_as_bits(values) >> 16) & 0x8000)


def _as_float(bits: Reg) -> Reg:
    return bits.cast("bitcast", "float")


def _as_bits(values: Reg) -> Reg:
    return values.cast("bitcast", "i32")
