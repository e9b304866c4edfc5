import math

import pytest

from foretune.kernels.ops import Op, get_op


@pytest.mark.parametrize(("name", "shape"), [("linear", (128, 2, 768)), ("sum", (4, 64, 8))])
def test_default_traffic_counts_a_result_that_is_unlike_the_first_input(name, shape):
    op = get_op(name)
    inputs = sum(map(math.prod, op.example(shape).shapes))
    assert Op.traffic(op, shape) == inputs + shape[0] * shape[2]
