"""Sizes and ranges of sizes, as files spell them."""

import operator
import re
from collections.abc import Iterable
from typing import NamedTuple

from foretune.kernels.config import Shape
from foretune.kernels.errors import UsageError, quote

_AXIS = re.compile(r"([0-9]{1,18})(?:\.\.([0-9]{1,18}))?")


class SizeRange(NamedTuple):
    """Every shape from `lows` to `highs`, along each axis."""

    lows: Shape
    highs: Shape

    @staticmethod
    def around(shapes: Iterable[Shape]) -> "SizeRange":
        """The smallest range that holds all of `shapes`."""
        axes = list(zip(*shapes, strict=True))
        return SizeRange(tuple(map(min, axes)), tuple(map(max, axes)))

    def holds(self, shape: Shape) -> bool:
        is_within = all(map(operator.le, self.lows, shape)) and all(map(operator.le, shape, self.highs))
        return is_within and len(shape) == len(self.lows)

    def __str__(self) -> str:
        return "x".join(f"{low}..{high}" if low < high else str(low) for low, high in zip(*self, strict=True))


def spell(shape: Shape) -> str:
    return "x".join(map(str, shape))


def read_range(text: str) -> SizeRange:
    axes = [match.groups(match[1]) for part in text.split("x") if (match := _AXIS.fullmatch(part))]
    if len(axes) <= text.count("x") or any(int(low) > int(high) for low, high in axes):
        raise UsageError(f"{quote(text)} is not a size such as 64x576, or a range such as 1..512x576")
    return SizeRange(*(tuple(map(int, ends)) for ends in zip(*axes, strict=True)))


def read_shape(text: str) -> Shape:
    lows, highs = read_range(text)
    if lows != highs:
        raise UsageError(f'{quote(text)} is a range, and belongs under "ranges"')
    return lows
