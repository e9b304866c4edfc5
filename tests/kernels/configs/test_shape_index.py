import math
import operator
import random

import pytest

from foretune.kernels.configs.shape_index import ShapeIndex


def gap(shape, other):
    return math.prod(max(a, b) / min(a, b) for a, b in zip(shape, other, strict=True))


def by_scanning(shape, others):
    """The rule as the docs state it, applied to every shape in turn."""
    others = [other for other in others if len(other) == len(shape)]

    def is_near(other):
        pairs = [(math.prod(shape), math.prod(other)), *zip(shape, other, strict=True)]
        return all(max(pair) <= 4 * min(pair) for pair in pairs)

    if near := list(filter(is_near, others)):
        return min(near, key=lambda other: (gap(shape, other), other))
    if any(all(map(operator.le, shape, other)) for other in others):
        return None
    fitting = [other for other in others if all(b <= 4 * a for a, b in zip(shape, other, strict=True))]
    largest = max(fitting, key=lambda other: (math.prod(other), other), default=None)
    return largest if largest and math.prod(largest) >= 2**22 else None


def drawn(rng, rank, count, bits, is_round):
    """Round sizes are full of ties, and of ratios of exactly 4."""
    draw = rng.randint if is_round else rng.uniform
    return list(dict.fromkeys(tuple(int(2 ** draw(0, bits)) for _ in range(rank)) for _ in range(count)))


@pytest.mark.parametrize("is_round", [False, True])
@pytest.mark.parametrize("count", [3, 150])
@pytest.mark.parametrize(("rank", "bits"), [(1, 30), (2, 14), (3, 10), (5, 6)])
def test_index_finds_what_a_scan_would(rank, bits, count, is_round):
    rng = random.Random(rank)
    shapes = drawn(rng, rank, count, bits, is_round)
    index = ShapeIndex([*shapes[: count // 3], (0,) * rank, (7,) * (rank + 1)])
    for shape in shapes[count // 3 :]:
        index.add(shape)
    for shape in drawn(rng, rank, 100, bits + 4, is_round):
        assert index.stand_in(shape) == by_scanning(shape, shapes)
        assert index.closest(shape, 3) == sorted((gap(shape, other), other) for other in shapes)[:3]


def test_shape_with_no_axes_stands_in_for_itself_and_an_empty_one_for_nothing():
    index = ShapeIndex([(), (0,), (2**30,)])
    assert [index.stand_in(shape) for shape in [(), (0,), (1,)]] == [(), None, None]
