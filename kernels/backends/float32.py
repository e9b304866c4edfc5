"""Rounding a constant for generated code.

A cast would follow the thread's floating-point settings. After `torch.set_flush_denormal(True)` it would write a zero
into code that is cached, and that other threads run.
"""

import math
import struct

SMALLEST_NORMAL = 2.0**-126
_LAST_PLACE, _DIGITS = -149, 24


def rounded(number: float) -> float:
    """The nearest float32, with ties to even. Every step is exact."""
    if not math.isfinite(number):
        return number
    place = max(math.frexp(number)[1] - _DIGITS, _LAST_PLACE)
    steps = round(math.ldexp(abs(number), -place))
    return math.copysign(math.ldexp(steps, place) if steps.bit_length() + place <= 128 else math.inf, number)


def bits(number: float) -> int:
    """The encoding of `rounded(number)`."""
    number = rounded(number)
    if abs(number) < SMALLEST_NORMAL:
        return int(math.ldexp(abs(number), -_LAST_PLACE)) | (math.copysign(1, number) < 0) << 31
    return int.from_bytes(struct.pack(">f", number), "big")
